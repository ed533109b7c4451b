"""A plan as two tensors, since an operator has a fixed number of results.

All of a plan's maps go into one tensor of words. Their shapes follow from the dispatcher, the
plan's form and its counts of tokens and rows. Where the host had to learn more, `sizes` has that:
the tokens that came, the rounds, and `splits`.
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from moe_comm.context import Local
from moe_comm.parcels import Parcels, hop_sizes
from moe_comm.plan import (
    Arrangement,
    Incoming,
    Layout,
    Outgoing,
    Packed,
    Plan,
    Summary,
    Unwrapped,
    Wrapped,
)

_ALIGN = 4  # Words. Kernels are compiled again for a map that is not aligned to 16 bytes.

Size = tuple[int, ...] | None


class Form(NamedTuple):
    """What the compiler may treat as constant."""

    layout: Layout
    align: int
    fixed: bool  # Whether the compiler knows the sizes.
    weighted: bool
    roomy: bool = False  # Whether the batch may have spare rows, if that saves a host sync.

    def text(self) -> str:
        return (
            f"{self.layout} {self.align} {int(self.fixed)} {int(self.weighted)} {int(self.roomy)}"
        )

    @staticmethod
    @cache
    def of(text: str) -> "Form":
        layout, align, *choices = text.split()
        return Form(cast(Layout, layout), int(align), *(choice == "1" for choice in choices))


def _maps(plan: Plan) -> Iterator[Tensor | None]:
    yield from (*plan.outgoing, *plan.incoming)
    for wrapped, unwrapped in plan.hops:
        yield from (*wrapped, *unwrapped)


def _sizes(local: Local, form: Form, tokens: int, came: int, rounds: int) -> Iterator[Size]:
    """The shape of each of `_maps`."""
    shape, seats = local.shape, local.seats
    slots, rank_layout = (tokens, shape.top_k), form.layout == "rank"
    yield from ((tokens, shape.fanout), (tokens,), slots, slots if form.weighted else None)
    entries = came, 1 if rank_layout else shape.top_k
    yield from ((rounds + 1,), *[(came,)] * 5, entries, entries)
    yield entries if form.weighted and not rank_layout else None
    for round_ in range(0 if seats is None else rounds):
        part = shape.round_tokens(round_, tokens)
        yield from hop_sizes(Parcels(shape, seats or 1), part.stop - part.start)


def _room(size: Size) -> int:
    return 0 if size is None else (math.prod(size) + _ALIGN - 1) // _ALIGN * _ALIGN


def _fixed_sizes(local: Local) -> tuple[int, int]:
    """The tokens that may come, and the rounds."""
    return local.shape.ranks * local.shape.max_tokens, local.shape.fixed_rounds


def fixed_words(local: Local, form: Form, tokens: int) -> int:
    """The words of a plan whose sizes were fixed. `tokens` may be symbolic."""
    return sum(map(_room, _sizes(local, form, tokens, *_fixed_sizes(local))))


def marks(like: Tensor, tokens: int, rows: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """`Packed.tokens` and `Packed.rows`."""
    return like.new_empty(tokens, 0), like.new_empty(*rows, 0, dtype=torch.float32)


def blank(local: Local, form: Form, tokens: int, rows: int, summary: Summary) -> Plan:
    """A plan of fixed sizes, for kernels to fill. Its maps are views of its words."""
    words = summary.counts.new_empty(fixed_words(local, form, tokens))
    size = Arrangement(form.layout, form.align, rows, True).batch_shape(local.shape)
    with torch.inference_mode(False):  # Later plans share these, and may be saved for backward.
        empty = words.new_empty(0, dtype=torch.int64), *marks(words, tokens, size)
    return unpack(local, Packed(words, empty[0], form.text(), *empty[1:], None), summary)


def pack(plan: Plan) -> tuple[Tensor, Tensor]:
    """`Packed.words` and `Packed.sizes` of a plan whose sizes the host has learnt."""
    assert plan.splits is not None
    parts, padding = [], plan.outgoing.visits.new_zeros(_ALIGN)
    for part in _maps(plan):
        if part is not None:
            parts.append(part.view(torch.int32).view(-1))
            if spare := -part.numel() % _ALIGN:
                parts.append(padding[:spare])
    counts = plan.splits.new_tensor([plan.incoming.owners.shape[0], plan.rounds])
    return torch.cat(parts), torch.cat([counts, plan.splits.view(-1)])


def folded(name: str, packed: Packed, summary: Summary) -> Plan:
    """A plan whose maps stay in its words until something needs them."""
    absent: Any = None
    return Plan(name, absent, absent, absent, summary, None, (), packed)


def unpack(local: Local, packed: Packed, summary: Summary) -> Plan:
    shape, form, splits = local.shape, Form.of(packed.form), None
    came, rounds = _fixed_sizes(local)
    if packed.sizes.numel():
        came, rounds = packed.sizes[:2].tolist()
        splits = packed.sizes[2:].view(rounds, 2, shape.ranks)
    words, at = packed.words, int(packed.words.storage_offset())
    maps: list[Tensor | None] = []
    for size in _sizes(local, form, packed.tokens.shape[0], came, rounds):
        maps.append(None if size is None else words.as_strided(size, (*size[1:], 1), at))
        at += _room(size)
    for index in 3, 12:  # The weights.
        if (weights := maps[index]) is not None:
            maps[index] = weights.view(torch.float32)
    hops = tuple(
        (Wrapped._make(maps[at : at + 4]), Unwrapped._make(maps[at + 4 : at + 8]))
        for at in range(13, len(maps), 8)
    )
    arrangement = Arrangement(form.layout, form.align, packed.rows.shape[-2], splits is None)
    outgoing, incoming = Outgoing._make(maps[:4]), Incoming._make(maps[4:13])
    return Plan(local.name, arrangement, outgoing, incoming, summary, splits, hops, packed)
