"""A plan as two tensors, since an operator has a fixed number of results.

All of a plan's maps go into one tensor of words. Their shapes follow from the dispatcher, the
plan's form and its counts of tokens and rows. Where the host had to learn more, `sizes` has that:
the tokens that came, the rounds, and `splits`.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple, cast

import torch
from torch import Tensor

from moe_comm.context import Local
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
    fixed: bool
    weighted: bool

    def text(self) -> str:
        return f"{self.layout} {self.align} {int(self.fixed)} {int(self.weighted)}"

    @staticmethod
    def of(text: str) -> "Form":
        layout, align, fixed, weighted = text.split()
        return Form(cast(Layout, layout), int(align), fixed == "1", weighted == "1")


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
    yield from ((rounds + 1,), *[(came,)] * 4, entries, entries)
    yield entries if form.weighted and not rank_layout else None
    if seats is None:
        return
    nodes = shape.ranks // seats
    most = nodes * shape.round_size
    for round_ in range(rounds):
        part = shape.round_tokens(round_, tokens)
        yield from ((1 + nodes,), (nodes,), *[(part.stop - part.start, shape.fanout)] * 2)
        yield (2 + nodes,)
        yield from [None] * 3 if seats == 1 else ((most,), (most, min(shape.top_k, seats)), (most,))


def _room(size: Size) -> int:
    return 0 if size is None else (math.prod(size) + _ALIGN - 1) // _ALIGN * _ALIGN


def fixed_words(local: Local, form: Form, tokens: int) -> int:
    """The words of a plan whose sizes were fixed. `tokens` may be symbolic."""
    shape = local.shape
    return sum(map(_room, _sizes(local, form, tokens, shape.ranks * shape.max_tokens, shape.waves)))


def pack(plan: Plan) -> tuple[Tensor, Tensor]:
    parts, padding = [], plan.outgoing.visits.new_zeros(_ALIGN)
    for part in _maps(plan):
        if part is not None:
            parts.append(part.view(torch.int32).view(-1))
            if spare := -part.numel() % _ALIGN:
                parts.append(padding[:spare])
    if plan.splits is None:
        return torch.cat(parts), padding.new_empty(0, dtype=torch.int64)
    counts = plan.splits.new_tensor([plan.incoming.owners.shape[0], plan.rounds])
    return torch.cat(parts), torch.cat([counts, plan.splits.view(-1)])


def unpack(local: Local, packed: Packed, summary: Summary) -> Plan:
    shape, form, splits = local.shape, Form.of(packed.form), None
    came, rounds = shape.ranks * shape.max_tokens, shape.waves
    if not form.fixed:
        came, rounds = packed.sizes[:2].tolist()
        splits = packed.sizes[2:].view(rounds, 2, shape.ranks)
    words, at = packed.words, int(packed.words.storage_offset())
    maps: list[Tensor | None] = []
    for size in _sizes(local, form, packed.tokens.shape[0], came, rounds):
        maps.append(None if size is None else words.as_strided(size, (*size[1:], 1), at))
        at += _room(size)
    for index in 3, 11:  # The weights.
        if (weights := maps[index]) is not None:
            maps[index] = weights.view(torch.float32)
    hops = tuple(
        (Wrapped._make(maps[at : at + 4]), Unwrapped._make(maps[at + 4 : at + 8]))
        for at in range(12, len(maps), 8)
    )
    arrangement = Arrangement(form.layout, form.align, packed.rows.shape[-2], form.fixed)
    outgoing, incoming = Outgoing._make(maps[:4]), Incoming._make(maps[4:12])
    return Plan(local.name, arrangement, outgoing, incoming, summary, splits, hops)
