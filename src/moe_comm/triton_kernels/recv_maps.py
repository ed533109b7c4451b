"""The receiver's half of the layout: from every owner's routing to the row maps of a plan.

KP, RP and LP are K, R and L rounded up to a power of two.
"""

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.formats.config import EPConfig, ceil_div, power_of_two
from moe_comm.formats.maps import BatchLayout, KeptMeta, RecvMaps
from moe_comm.formats.routing import RecvRouting
from moe_comm.formats.rows import Span
from moe_comm.formats.waves import RoundOrder
from moe_comm.plan import BatchMeta
from moe_comm.triton_kernels.addressing import moved
from moe_comm.triton_kernels.constants import (
    COUNTS,
    DST_INDEX,
    EARLIER,
    ORIGIN,
    OVERFLOW,
    RECORDS,
    SLOTS,
    START,
    TOKEN,
    TOKENS,
    TOTAL,
)
from moe_comm.triton_kernels.launch import checked, launch, pdl_wait
from moe_comm.utils.device import DeviceLimits

# By whether SMs are bounded: warps, and slots placed in a step.
TILES = {True: (16, 2048), False: (4, 256)}
# Single warps start and end sooner. They serve up to this many slots, and counts in the headers.
_FEW_SLOTS, _FEW_COUNTS = 2**14, 512
_COUNTED_SLOTS = 8192  # In a step of `count_round`.


@triton.jit
def _read_headers(
    words: tl.tensor,
    table: tl.tensor,
    header_at: tl.tensor,
    local: tl.tensor,
    R: tl.constexpr,
    RP: tl.constexpr,
    LP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The address of each owner's header, and its rows for each local expert, `[RP, LP]`."""
    owner = tl.arange(0, RP)
    expert = tl.arange(0, LP)[None, :]
    headers = moved(words, tl.load(table + owner, owner < R, other=0)) + header_at
    real = (owner < R)[:, None] & (expert < local)
    return headers, tl.load(headers[:, None] + COUNTS + expert, real, other=0)


@triton.jit(do_not_specialize=["header_at", "local", "align"])
def _recv_counts(
    words: tl.tensor,
    table: tl.tensor,
    sizes: tl.tensor,
    header_at: tl.tensor,
    local: tl.tensor,
    align: tl.tensor,
    R: tl.constexpr,
    RP: tl.constexpr,
    LP: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    headers, counts = _read_headers(words, table, header_at, local, R, RP, LP)
    real = tl.arange(0, RP) < R
    per_expert = tl.sum(counts.to(tl.int64), axis=0)
    tl.store(sizes, tl.sum(tl.cdiv(per_expert, align) * align))
    tl.store(sizes + 1, tl.sum(tl.load(headers + TOTAL, real, other=0).to(tl.int64)))
    tl.store(sizes + 2, tl.max(tl.load(headers + TOKENS, real, other=0)))
    tl.store(sizes + 3 + tl.arange(0, LP), per_expert, tl.arange(0, LP) < local)


def _padded_sizes(config: EPConfig) -> tuple[int, int, int]:
    return config.ranks, power_of_two(config.ranks), power_of_two(config.most_local_experts)


@checked
def recv_counts(
    received: RecvRouting, align: int, sizes: Tensor, config: EPConfig, limits: DeviceLimits
) -> None:
    """Writes int64s: rows in the expert layout, tokens, any rank's largest batch, and counts."""
    numbers = received.header_at, config.local_experts, align
    operands = received.words, received.table, sizes
    launch(_recv_counts, limits, 1, 4, operands, numbers, _padded_sizes(config))


@triton.jit(do_not_specialize=["header_at", "records_at", "local", "round_"])
def _count_round(
    words: tl.tensor,
    table: tl.tensor,
    counts: tl.tensor,
    header_at: tl.tensor,
    records_at: tl.tensor,
    local: tl.tensor,
    round_: tl.tensor,
    R: tl.constexpr,
    LP: tl.constexpr,
    K: tl.constexpr,
    B: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    experts = tl.arange(0, LP)
    for owner in range(tl.program_id(0), R, tl.num_programs(0)):
        block = moved(words, tl.load(table + owner))
        start = tl.load(block + header_at + START).to(tl.int64)
        ids = block + records_at + start * (SLOTS + 3 * K) + SLOTS
        end, now = tl.load(block + header_at + RECORDS) * K, tl.zeros((LP,), tl.int32)
        for first in range(0, end, B):
            cell = first + tl.arange(0, B)
            at = (cell // K).to(tl.int64) * (SLOTS + 3 * K) + cell % K
            expert = tl.load(ids + at, cell < end, other=-1)
            now += tl.histogram(tl.where(expert < 0, LP - 1, expert), LP)
        earlier, real = counts + owner * local + experts, experts < local
        known = experts < tl.where(round_ > 0, local, 0)
        before = tl.load(earlier, known, other=0) + tl.load(earlier + R * local, known, other=0)
        tl.debug_barrier()  # A cell may be written by another thread than has read it.
        tl.store(earlier, before, real)
        tl.store(earlier + R * local, now, real)


@checked
def count_round(
    received: RecvRouting, round_: int, counts: Tensor, config: EPConfig, limits: DeviceLimits
) -> None:
    """Moves `RoundOrder.counts` on from the last round to this one."""
    operands = received.words, received.table, counts
    numbers = received.header_at, received.records_at, config.local_experts, round_
    bins = max(power_of_two(config.most_local_experts + 1), 32)  # The last takes unused slots.
    constants = config.ranks, bins, config.top_k, _COUNTED_SLOTS
    launch(_count_round, limits, config.ranks, 32, operands, numbers, constants)


@triton.jit
def _store_twice(
    one: tl.tensor, other: tl.tensor, cell: tl.tensor, values: tl.tensor, wanted: tl.tensor
) -> None:
    if one is not None:
        tl.store(one + cell, values, wanted)
        tl.store(other + cell, values, wanted)


@triton.jit
def _write_meta(
    meta: BatchMeta,
    kept: KeptMeta,
    seen: tl.tensor,
    status: tl.tensor,
    totals: tl.tuple,
    local: tl.tensor,
    capacity: tl.tensor,
    R: tl.constexpr,
    LAYOUT: tl.constexpr,
    PITCH: tl.constexpr,
) -> None:
    """Writes the counts and offsets. They stop at the capacity, so that experts stay in bounds."""
    per_expert, starts, padded, per_owner = totals
    expert = tl.arange(0, per_expert.shape[0])
    if LAYOUT == "rank":
        needed = tl.sum(per_owner)
        counts = per_expert
        owner = tl.arange(0, per_owner.shape[0])
        ends = owner * PITCH + per_owner if PITCH else tl.cumsum(per_owner)
        _store_twice(meta.offsets, kept.offsets, owner, tl.minimum(ends, capacity), owner < R)
    elif LAYOUT == "expert":
        needed = tl.sum(padded)
        counts = tl.minimum(per_expert, tl.maximum(capacity - starts, 0))
        ends = tl.minimum(starts + padded, capacity)
        _store_twice(meta.offsets, kept.offsets, expert, ends, expert < local)
    else:
        needed = tl.max(per_expert)
        counts = tl.minimum(per_expert, capacity)
    _store_twice(meta.counts, kept.counts, expert, counts, expert < local)
    tl.store(kept.overflowed, (needed > capacity).to(tl.int32))
    tl.atomic_add(seen + expert, per_expert.to(tl.int64), expert < local, sem="relaxed")
    tl.store(status + OVERFLOW, needed.to(tl.int64) << 32 | capacity, needed > capacity)


@triton.jit(do_not_specialize=["header_at", "records_at", "local", "align", "capacity", "round_"])
def _build_recv_maps(
    words: tl.tensor,
    table: tl.tensor,
    maps: RecvMaps,
    meta: BatchMeta,
    kept: KeptMeta,
    seen: tl.tensor,
    status: tl.tensor,
    order: RoundOrder,
    sources: tl.tensor,
    header_at: tl.tensor,
    records_at: tl.tensor,
    local: tl.tensor,
    align: tl.tensor,
    capacity: tl.tensor,
    round_: tl.tensor,
    R: tl.constexpr,
    RP: tl.constexpr,
    LP: tl.constexpr,
    K: tl.constexpr,
    KP: tl.constexpr,
    FANOUT: tl.constexpr,
    LAYOUT: tl.constexpr,
    PITCH: tl.constexpr,
    B: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    headers, counts = _read_headers(words, table, header_at, local, R, RP, LP)
    owners = tl.arange(0, RP)
    this_round = tl.load(headers + RECORDS, owners < R, other=0)
    per_owner = tl.load(headers + TOTAL, owners < R, other=0)
    begin = tl.load(maps.bounds + round_, round_ > 0, other=0)
    per_expert = tl.sum(counts, axis=0)
    padded = tl.cdiv(per_expert, align) * align
    if LAYOUT == "expert":
        starts = tl.cumsum(padded) - padded
    else:
        starts = padded * 0

    # The last program has the fewest tokens to place.
    if tl.program_id(0) == tl.num_programs(0) - 1:
        tl.store(maps.bounds + round_ + 1, begin + tl.sum(this_round))
        if round_ == 0:
            tl.store(maps.bounds, 0)
            totals = per_expert, starts, padded, per_owner
            _write_meta(meta, kept, seen, status, totals, local, capacity, R, LAYOUT, PITCH)

    if order.counts is not None:
        experts = tl.arange(0, LP)
        at = order.counts + owners[:, None] * local + experts[None, :]
        counted = (owners < R)[:, None] & (experts < local)[None, :]
        earlier, counts = tl.load(at, counted, other=0), tl.load(at + R * local, counted, other=0)
        stops = tl.sum(earlier) + tl.cumsum(tl.sum(counts, axis=0))
        starts = stops - tl.sum(counts, axis=0)
        if tl.program_id(0) == 0:
            tl.store(order.ends + experts, tl.minimum(stops, capacity), experts < local)

    slot = tl.arange(0, KP)[None, :]
    tiles = tl.cdiv(tl.max(this_round), B)
    for unit in range(tl.program_id(0), R * tiles, tl.num_programs(0)):
        owner = unit // tiles
        block = moved(words, tl.load(table + owner))
        header = block + header_at
        number = (unit % tiles * B + tl.arange(0, B))[:, None]
        real = number < tl.load(header + RECORDS)
        inside = real & (slot < K)
        index = (tl.load(header + START) + number).to(tl.int64)
        record = block + records_at + index * (SLOTS + 3 * K)
        token = tl.load(record + TOKEN, real)
        dst_index = tl.load(record + DST_INDEX, real)
        origin = tl.load(record + ORIGIN, real)
        expert = tl.load(record + SLOTS + slot, inside, other=-1)
        here = expert >= 0
        weight = tl.load(record + SLOTS + 2 * K + slot, inside).to(tl.float32, bitcast=True)

        item = (begin + tl.sum(tl.where(owners < owner, this_round, 0)) + number).to(tl.int64)
        tl.store(maps.owners + item, owner, real)
        tl.store(maps.tokens + item, token, real)
        tl.store(maps.origins + item, origin, real)
        tl.store(maps.inbox_rows + item, token * FANOUT + dst_index, real)
        if LAYOUT == "rank":
            first = owner * PITCH if PITCH else tl.sum(tl.where(owners < owner, per_owner, 0))
            row = first + tl.load(header + EARLIER) + number
            tl.store(maps.num_valid + item, 1, real)
            tl.store(maps.rows + item, tl.where(row < capacity, row, -1), real)
            tl.store(maps.slots + item, dst_index, real)
            cell, fits = row.to(tl.int64) * K + slot, inside & (row < capacity)
            _store_twice(meta.topk_idx, kept.topk_idx, cell, expert, fits)
            weight = tl.where(here, weight, 0.0)
            _store_twice(meta.topk_weights, kept.topk_weights, cell, weight, fits)
        else:
            firsts = starts + tl.sum(tl.where(owners[:, None] < owner, counts, 0), axis=0)
            if order.counts is not None:  # A record's place counts the earlier rounds' rows.
                firsts -= tl.sum(tl.where(owners[:, None] == owner, earlier, 0), axis=0)
            first = tl.gather(firsts, tl.reshape(tl.maximum(expert, 0), (B * KP,)), 0)
            row = tl.reshape(first, (B, KP)) + tl.load(record + SLOTS + K + slot, inside)
            fits = here & (row < capacity)
            if LAYOUT == "batched":
                row += expert * capacity
            # Used entries move to the front, in slot order, and the others follow.
            used = tl.cumsum(here.to(tl.int32), axis=1)
            depth = tl.sum(here.to(tl.int32), axis=1, keep_dims=True)
            cell = item * K + tl.where(here, used - 1, depth + slot - used)
            tl.store(maps.num_valid + item, depth, real)
            tl.store(maps.rows + cell, tl.where(fits, row, -1), inside)
            tl.store(maps.slots + cell, slot, inside)
            if maps.weights is not None:
                tl.store(maps.weights + cell, weight, inside)
            if sources is not None:
                tl.store(sources + row, item, fits)

    if LAYOUT == "rank":
        # Rows that a fixed capacity leaves over select no expert.
        spare = (0 if PITCH else tl.sum(per_owner)) + tl.program_id(0) * B
        for start in range(spare, capacity, tl.num_programs(0) * B):
            unused = (start + tl.arange(0, B)).to(tl.int64)[:, None]
            blank = (unused < capacity) & (slot < K)
            if PITCH:
                source = tl.minimum((start + tl.arange(0, B)) // PITCH, RP - 1)
                blank &= unused % PITCH >= tl.gather(per_owner, source, 0)[:, None]
            _store_twice(meta.topk_idx, kept.topk_idx, unused * K + slot, -1, blank)
            _store_twice(meta.topk_weights, kept.topk_weights, unused * K + slot, 0.0, blank)


@checked
def build_recv_maps(
    received: RecvRouting,
    maps: RecvMaps,
    meta: BatchMeta,
    kept: KeptMeta,
    batch: BatchLayout,
    span: Span,
    seen: Tensor,
    status: Tensor,
    config: EPConfig,
    limits: DeviceLimits,
    order: RoundOrder | None = None,
    sources: Tensor | None = None,
) -> None:
    """Fills one round's part of `maps`. Round 0 also fills the counts, and adds to `seen`.

    An `order` is for the expert layout with no alignment. So is `sources`, which gets each row's
    received token.
    """
    slots, (warps, tile) = power_of_two(config.top_k), TILES[limits.sm_limited]
    most, sizes = config.ranks * config.round_size, _padded_sizes(config)
    if not limits.sm_limited and most * slots <= _FEW_SLOTS and sizes[1] * sizes[2] <= _FEW_COUNTS:
        warps, tile = 1, max(32, slots)
    units = ceil_div(span.most, tile // slots) + config.ranks + 1
    layout, align, rows, pitch = batch
    by_round = order or RoundOrder._make((None, None))
    operands = received.words, received.table, maps, meta, kept, seen, status, by_round, sources
    numbers = received.header_at, received.records_at, config.local_experts, align, rows, span.round
    constants = *sizes, config.top_k, slots, received.fanout, layout, pitch, tile // slots
    launch(_build_recv_maps, limits, units, warps, operands, numbers, constants)
