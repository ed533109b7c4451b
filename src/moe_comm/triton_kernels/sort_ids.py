"""All the routing of a lone rank: one launch for a small batch, and two for a large one.

A large batch is cut into parts. Each counts its ids, and then numbers its rows from the counts of
all parts.
"""

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.formats.config import ceil_div
from moe_comm.formats.maps import SORTED_PARTS, SortedIds
from moe_comm.triton_kernels.addressing import Plane, plane
from moe_comm.triton_kernels.ids import load_slots, report_bad_ids
from moe_comm.triton_kernels.launch import checked, launch, pdl_wait
from moe_comm.utils.device import DeviceLimits
from moe_comm.utils.symbolic import minimum

_UNIT, _STEP = tl.constexpr(8), tl.constexpr(1024)  # Slots or experts; the slots compared at once.
_PARTS, _RUN, _BINS = tl.constexpr(SORTED_PARTS), tl.constexpr(256), tl.constexpr(64)


@triton.jit
def _rows_before(
    ids: Plane, slots: tl.tensor, expert: tl.tensor, slot: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    """How many slots name a lower expert, or the same one and come before `slot`."""
    before = tl.zeros((_UNIT, _STEP), tl.int32)
    for first in range(0, slots, _STEP):
        others = first + tl.arange(0, _STEP)[None, :]
        theirs = load_slots(ids, others // K, others % K, others < slots)
        earlier = (theirs < expert) | ((theirs == expert) & (others < slot))
        before += ((theirs >= 0) & earlier).to(tl.int32)
    return tl.sum(before, 1, keep_dims=True)


@triton.jit
def _write_maps(
    out: SortedIds,
    weights: Plane,
    slot: tl.tensor,
    row: tl.tensor,
    real: tl.tensor,
    K: tl.constexpr,
) -> None:
    tl.store(out.rows + slot, row, real)
    tl.store(out.weights + slot, load_slots(weights, slot // K, slot % K, real), real)
    tl.store(out.slots + slot, slot % K, real)
    tl.store(out.num_valid + slot // K, K, real & (slot % K == 0))
    tl.store(out.sources + row, slot // K, row >= 0)


@triton.jit
def _count(seen: tl.tuple, experts: tl.tensor, counts: tl.tensor, wanted: tl.tensor) -> None:
    for n in tl.static_range(len(seen)):
        tl.atomic_add(seen[n] + experts, counts, wanted, "relaxed")


@triton.jit
def _write_bounds(out: SortedIds, tokens: tl.tensor) -> None:
    if tl.program_id(0) == 0:
        tl.store(out.bounds + tl.arange(0, 2), tl.arange(0, 2) * tokens)


@triton.jit(do_not_specialize=["tokens"])
def _sort_ids(
    ids: Plane,
    weights: Plane,
    out: SortedIds,
    seen: tl.tuple,
    status: tl.tensor,
    tokens: tl.tensor,
    E: tl.constexpr,
    K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    FOR_ENDS: tl.constexpr = (E + _UNIT - 1) // _UNIT
    slots, lanes = tokens * K, tl.arange(0, _UNIT)[:, None]
    _write_bounds(out, tokens)
    for unit in range(tl.program_id(0), tl.cdiv(slots, _UNIT) + FOR_ENDS, tl.num_programs(0)):
        if unit < FOR_ENDS:
            experts = unit * _UNIT + lanes
            tl.store(out.ends + experts, _rows_before(ids, slots, experts, slots, K), experts < E)
        else:
            slot = (unit - FOR_ENDS) * _UNIT + lanes
            given = load_slots(ids, slot // K, slot % K, slot < slots)
            row, chosen = _rows_before(ids, slots, given, slot, K), (given >= 0) & (given < E)
            _write_maps(out, weights, slot, tl.where(chosen, row, -1), slot < slots, K)
            _count(seen, given, 1, chosen)
            report_bad_ids(status, given, slot, slot < slots, E)


@triton.jit
def _slots_of(part: tl.tensor, parts: tl.tensor, slots: tl.tensor) -> tl.tuple:
    each = tl.cdiv(slots, parts * _RUN) * _RUN
    return part * each, tl.minimum(part * each + each, slots)


@triton.jit(do_not_specialize=["tokens", "parts"])
def _count_parts(
    ids: Plane,
    counts: tl.tensor,
    tokens: tl.tensor,
    parts: tl.tensor,
    E: tl.constexpr,
    K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    lanes = tl.arange(0, _STEP)
    for part in range(tl.program_id(0), parts, tl.num_programs(0)):
        for at in range(0, E, _STEP):
            tl.store(counts + part * E + at + lanes, 0, at + lanes < E)
        tl.debug_barrier()
        first, end = _slots_of(part, parts, tokens * K)
        for start in range(first, end, _STEP):
            slot = start + lanes
            given = load_slots(ids, slot // K, slot % K, slot < end)
            tl.atomic_add(counts + part * E + given, 1, (given >= 0) & (given < E), "relaxed")


@triton.jit(do_not_specialize=["tokens", "parts"])
def _sort_parts(
    ids: Plane,
    weights: Plane,
    out: SortedIds,
    counts: tl.tensor,
    seen: tl.tuple,
    status: tl.tensor,
    tokens: tl.tensor,
    parts: tl.tensor,
    E: tl.constexpr,
    K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    _write_bounds(out, tokens)
    lanes, others = tl.arange(0, _RUN), tl.arange(0, _PARTS)[:, None]
    for part in range(tl.program_id(0), parts, tl.num_programs(0)):
        next_rows, lower = counts + (_PARTS + part) * E, 0
        for at in range(0, E, _BINS):
            experts = at + tl.arange(0, _BINS)
            cells, known = counts + others * E + experts[None, :], experts < E
            by_part = tl.load(cells, (others < parts) & known[None, :], other=0)
            totals, later = tl.sum(by_part, 0), tl.sum(tl.where(others >= part, by_part, 0), 0)
            ends = lower + tl.cumsum(totals)
            tl.store(next_rows + experts, ends - later, known)
            tl.store(out.ends + experts, ends, known & (part == 0))
            _count(seen, experts, totals, known & (part == 0))
            lower += tl.sum(totals)
        first, end = _slots_of(part, parts, tokens * K)
        for start in range(first, end, _RUN):
            slot = start + lanes
            given = load_slots(ids, slot // K, slot % K, slot < end)
            chosen = (given >= 0) & (given < E)
            expert = tl.where(chosen, given, -1).to(tl.int32)
            # Down the columns, each thread adds up its own values.
            earlier = (expert[:, None] == expert[None, :]) & (lanes[:, None] < lanes[None, :])
            tl.debug_barrier()
            row = tl.load(next_rows + expert, chosen) + tl.sum(earlier.to(tl.int32), 0)
            _write_maps(out, weights, slot, tl.where(chosen, row, -1), slot < end, K)
            report_bad_ids(status, given, slot, slot < end, E)
            tl.debug_barrier()
            tl.atomic_add(next_rows + expert, 1, chosen, "relaxed")


@checked
def sort_ids(
    ids: Tensor,
    weights: Tensor,
    out: SortedIds,
    counts: Tensor | None,
    seen: tuple[Tensor, ...],
    status: Tensor,
    limits: DeviceLimits,
) -> None:
    """Orders rows by expert and then by slot, and adds each expert's count to all of `seen`.

    A large batch needs `counts`, int32 `[2 SORTED_PARTS, E]`, as scratch memory.
    """
    (tokens, top_k), experts = ids.shape, out.ends.shape[0]
    given, sizes = (plane(ids), plane(weights), out), (experts, top_k)
    if counts is None:
        units = ceil_div(experts, _UNIT.value) + ceil_div(tokens * top_k, _UNIT.value)
        launch(_sort_ids, limits, units, 8, (*given, seen, status), (tokens,), sizes)
    else:
        parts = minimum(ceil_div(tokens * top_k, _RUN.value), SORTED_PARTS)
        launch(_count_parts, limits, parts, 8, (given[0], counts), (tokens, parts), sizes)
        operands = *given, counts, seen, status
        launch(_sort_parts, limits, parts, 8, operands, (tokens, parts), sizes)
