"""A plan as two tensors, since an operator has a fixed number of results.

All of a plan's maps go into one tensor of words. Their shapes follow from the dispatcher, the
plan's form and its counts of tokens and rows. Where the host had to learn more, `sizes` has that:
the room for incoming tokens, the rounds, and any `splits`.
"""

import math
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from moe_comm.context import Local
from moe_comm.parcels import Parcels, hop_sizes
from moe_comm.plan import (
    Arrangement,
    Counted,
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
_WEIGHTS = 3, 12  # The maps that are float32.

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


def _padded(size: Size) -> int:
    return 0 if size is None else (math.prod(size) + _ALIGN - 1) // _ALIGN * _ALIGN


def _fixed_sizes(local: Local, batches: int = 1) -> tuple[int, int]:
    """The tokens that may come in so many batches of M, and their rounds."""
    shape = local.shape
    return batches * shape.ranks * shape.max_tokens, batches * shape.fixed_rounds


def fixed_words(local: Local, form: Form, tokens: int, batches: int = 1) -> int:
    """The words of a plan whose sizes were fixed. `tokens` may be symbolic."""
    return sum(map(_padded, _sizes(local, form, tokens, *_fixed_sizes(local, batches))))


def marks(like: Tensor, tokens: int, rows: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """`Packed.tokens` and `Packed.rows`."""
    return like.new_empty(tokens, 0), like.new_empty(*rows, 0, dtype=torch.float32)


def new_words(local: Local, form: Form, tokens: int) -> Tensor:
    return torch.empty(fixed_words(local, form, tokens), dtype=torch.int32, device=local.device)


def grown(local: Local, words: Tensor, form: Form, tokens: int, batches: int) -> Tensor:
    """Words with room for more batches, and with the same `Outgoing`, which comes first."""
    larger = words.new_empty(fixed_words(local, form, tokens, batches))
    larger[: len(words)] = words
    return larger


def around(
    local: Local, words: Tensor, form: Form, tokens: int, rows: int, batches: int = 1
) -> Packed:
    """For the words of a plan of fixed sizes."""
    size = Arrangement(form.layout, form.align, rows, True).batch_shape(local.shape)
    with torch.inference_mode(False):  # Later plans share these, and may be saved for backward.
        sizes = torch.empty(0, dtype=torch.int64, device=local.device if form.fixed else "cpu")
        if batches > 1:
            sizes = sizes.new_tensor(_fixed_sizes(local, batches))
        return Packed(words, sizes, form.text(), *marks(words, tokens, size), None)


def room(local: Local, packed: Packed) -> tuple[int, int]:
    """The incoming tokens that a plan has room for, and its rounds."""
    came, rounds = packed.sizes[:2].tolist() if packed.sizes.numel() else _fixed_sizes(local)
    return came, rounds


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


def folded(name: str, packed: Packed, summary: Summary, counted: Counted | None = None) -> Plan:
    """A plan whose maps stay in its words until something needs them."""
    absent: Any = None
    return Plan(name, absent, absent, absent, summary, None, (), packed, counted)


def _views(words: Tensor, sizes: Iterable[Size]) -> list[Tensor | None]:
    at = int(words.storage_offset())
    maps: list[Tensor | None] = []
    for index, size in enumerate(sizes):
        view = None if size is None else words.as_strided(size, (*size[1:], 1), at)
        maps.append(view.view(torch.float32) if view is not None and index in _WEIGHTS else view)
        at += _padded(size)
    return maps


def outgoing(local: Local, words: Tensor, form: Form, tokens: int) -> Outgoing:
    return Outgoing._make(_views(words, islice(_sizes(local, form, tokens, 0, 0), 4)))


def unpack(local: Local, packed: Packed, summary: Summary) -> Plan:
    form, tokens = Form.of(packed.form), packed.tokens.shape[0]
    maps = _views(packed.words, _sizes(local, form, tokens, *room(local, packed)))
    hops = tuple(
        (Wrapped._make(maps[at : at + 4]), Unwrapped._make(maps[at + 4 : at + 8]))
        for at in range(13, len(maps), 8)
    )
    splits = packed.sizes[2:].view(-1, 2, local.shape.ranks) if len(packed.sizes) > 2 else None
    arrangement = Arrangement(form.layout, form.align, packed.rows.shape[-2], splits is None)
    ends = Outgoing._make(maps[:4]), Incoming._make(maps[4:13])
    return Plan(local.name, arrangement, *ends, summary, splits, hops, packed)
