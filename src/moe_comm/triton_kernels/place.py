"""The receiver's half of the layout: from every owner's routing to the row maps of a plan.

KP, RP and LP are K, R and L rounded up to a power of two.
"""

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.plan import Incoming, Plan, Summary
from moe_comm.routing import Mail
from moe_comm.shape import Shape, Target, ceil_div, power_of_two
from moe_comm.triton_kernels.addressing import moved
from moe_comm.triton_kernels.launch import launch, take_turn
from moe_comm.triton_kernels.wire import (
    COUNTS,
    EARLIER,
    ORIGIN,
    OVERFLOW,
    RECORDS,
    SLOTS,
    START,
    TOKEN,
    TOKENS,
    TOTAL,
    VISIT,
)

# By whether SMs are bounded: warps, and slots placed in a step.
TILES = {True: (16, 2048), False: (4, 256)}
# Single warps start and end sooner. They serve up to this many slots, and counts in the headers.
_FEW_SLOTS, _FEW_COUNTS = 2**14, 512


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
def _tally(
    words: tl.tensor,
    table: tl.tensor,
    sizes: tl.tensor,
    header_at: tl.tensor,
    local: tl.tensor,
    align: tl.tensor,
    R: tl.constexpr,
    RP: tl.constexpr,
    LP: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    take_turn(CHAINED)
    headers, counts = _read_headers(words, table, header_at, local, R, RP, LP)
    real = tl.arange(0, RP) < R
    per_expert = tl.sum(counts.to(tl.int64), axis=0)
    tl.store(sizes, tl.sum(tl.cdiv(per_expert, align) * align))
    tl.store(sizes + 1, tl.sum(tl.load(headers + TOTAL, real, other=0).to(tl.int64)))
    tl.store(sizes + 2, tl.max(tl.load(headers + TOKENS, real, other=0)))
    tl.store(sizes + 3 + tl.arange(0, LP), per_expert, tl.arange(0, LP) < local)


def _padded_sizes(shape: Shape) -> tuple[int, int, int]:
    return shape.ranks, power_of_two(shape.ranks), power_of_two(shape.most_local_experts)


def tally(mail: Mail, align: int, sizes: Tensor, shape: Shape, target: Target) -> None:
    """Writes int64s: rows in the expert layout, tokens, any rank's largest batch, and counts."""
    numbers = mail.header_at, shape.local_experts, align
    launch(_tally, target, 1, 4, (mail.words, mail.table, sizes), numbers, _padded_sizes(shape))


@triton.jit
def _write_summary(
    summary: Summary,
    seen: tl.tensor,
    status: tl.tensor,
    per_expert: tl.tensor,
    starts: tl.tensor,
    padded: tl.tensor,
    per_owner: tl.tensor,
    local: tl.tensor,
    capacity: tl.tensor,
    R: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """What is reported never reaches past the capacity, so that experts stay in bounds."""
    expert = tl.arange(0, per_expert.shape[0])
    if LAYOUT == "rank":
        needed = tl.sum(per_owner)
        kept = per_expert
        owner = tl.arange(0, per_owner.shape[0])
        tl.store(summary.offsets + owner, tl.minimum(tl.cumsum(per_owner), capacity), owner < R)
    elif LAYOUT == "expert":
        needed = tl.sum(padded)
        kept = tl.minimum(per_expert, tl.maximum(capacity - starts, 0))
        tl.store(summary.offsets + expert, tl.minimum(starts + padded, capacity), expert < local)
    else:
        needed = tl.max(per_expert)
        kept = tl.minimum(per_expert, capacity)
    tl.store(summary.counts + expert, kept, expert < local)
    tl.atomic_add(seen + expert, per_expert.to(tl.int64), expert < local, sem="relaxed")
    tl.store(status + OVERFLOW, needed.to(tl.int64) << 32 | capacity, needed > capacity)


@triton.jit(do_not_specialize=["header_at", "records_at", "local", "align", "capacity", "round_"])
def _place(
    words: tl.tensor,
    table: tl.tensor,
    incoming: Incoming,
    summary: Summary,
    seen: tl.tensor,
    status: tl.tensor,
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
    VISITS: tl.constexpr,
    LAYOUT: tl.constexpr,
    B: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    take_turn(CHAINED)
    headers, counts = _read_headers(words, table, header_at, local, R, RP, LP)
    owners = tl.arange(0, RP)
    this_round = tl.load(headers + RECORDS, owners < R, other=0)
    per_owner = tl.load(headers + TOTAL, owners < R, other=0)
    begin = tl.load(incoming.bounds + round_, round_ > 0, other=0)
    per_expert = tl.sum(counts, axis=0)
    padded = tl.cdiv(per_expert, align) * align
    if LAYOUT == "expert":
        starts = tl.cumsum(padded) - padded
    else:
        starts = padded * 0

    # The last program has the fewest tokens to place.
    if tl.program_id(0) == tl.num_programs(0) - 1:
        tl.store(incoming.bounds + round_ + 1, begin + tl.sum(this_round))
        if round_ == 0:
            tl.store(incoming.bounds, 0)
            _write_summary(
                summary,
                seen,
                status,
                per_expert,
                starts,
                padded,
                per_owner,
                local,
                capacity,
                R,
                LAYOUT,
            )

    slot = tl.arange(0, KP)[None, :]
    tiles = tl.cdiv(tl.max(this_round), B)
    for unit in range(tl.program_id(0), R * tiles, tl.num_programs(0)):
        owner = unit // tiles
        block = moved(words, tl.load(table + owner))
        header = block + header_at
        number = (unit % tiles * B + tl.arange(0, B))[:, None]
        real = number < tl.load(header + RECORDS)
        inside = real & (slot < K)
        record = (
            block + records_at + (tl.load(header + START) + number).to(tl.int64) * (SLOTS + 3 * K)
        )
        token = tl.load(record + TOKEN, real)
        visit = tl.load(record + VISIT, real)
        origin = tl.load(record + ORIGIN, real)
        expert = tl.load(record + SLOTS + slot, inside, other=-1)
        here = expert >= 0
        weight = tl.load(record + SLOTS + 2 * K + slot, inside).to(tl.float32, bitcast=True)

        item = (begin + tl.sum(tl.where(owners < owner, this_round, 0)) + number).to(tl.int64)
        tl.store(incoming.owners + item, owner, real)
        tl.store(incoming.tokens + item, token, real)
        tl.store(incoming.origins + item, origin, real)
        tl.store(incoming.inbox_rows + item, token * VISITS + visit, real)
        if LAYOUT == "rank":
            first = tl.sum(tl.where(owners < owner, per_owner, 0)) + tl.load(header + EARLIER)
            row = first + number
            tl.store(incoming.depths + item, 1, real)
            tl.store(incoming.rows + item, tl.where(row < capacity, row, -1), real)
            tl.store(incoming.slots + item, visit, real)
            cell = row.to(tl.int64) * K + slot
            tl.store(summary.topk_idx + cell, expert, inside & (row < capacity))
            if summary.topk_weights is not None:
                kept = tl.where(here, weight, 0.0)
                tl.store(summary.topk_weights + cell, kept, inside & (row < capacity))
        else:
            firsts = starts + tl.sum(tl.where(owners[:, None] < owner, counts, 0), axis=0)
            first = tl.gather(firsts, tl.reshape(tl.maximum(expert, 0), (B * KP,)), 0)
            row = tl.reshape(first, (B, KP)) + tl.load(record + SLOTS + K + slot, inside)
            fits = here & (row < capacity)
            if LAYOUT == "batched":
                row += expert * capacity
            # Used entries move to the front, in slot order, and the others follow.
            used = tl.cumsum(here.to(tl.int32), axis=1)
            depth = tl.sum(here.to(tl.int32), axis=1, keep_dims=True)
            cell = item * K + tl.where(here, used - 1, depth + slot - used)
            tl.store(incoming.depths + item, depth, real)
            tl.store(incoming.rows + cell, tl.where(fits, row, -1), inside)
            tl.store(incoming.slots + cell, slot, inside)
            if incoming.weights is not None:
                tl.store(incoming.weights + cell, weight, inside)

    if LAYOUT == "rank":
        # Rows that a fixed capacity leaves over select no expert.
        spare = tl.sum(per_owner) + tl.program_id(0) * B
        for start in range(spare, capacity, tl.num_programs(0) * B):
            unused = (start + tl.arange(0, B)).to(tl.int64)[:, None]
            blank = (unused < capacity) & (slot < K)
            tl.store(summary.topk_idx + unused * K + slot, -1, blank)
            if summary.topk_weights is not None:
                tl.store(summary.topk_weights + unused * K + slot, 0.0, blank)


def place(
    mail: Mail, plan: Plan, round_: int, seen: Tensor, status: Tensor, shape: Shape, target: Target
) -> None:
    """Fills one round's part of the plan. Round 0 also fills its summary and adds to `seen`."""
    slots, (warps, tile) = power_of_two(shape.top_k), TILES[target.bounded]
    most, sizes = plan.span(round_, shape).most, _padded_sizes(shape)
    if not target.bounded and most * slots <= _FEW_SLOTS and sizes[1] * sizes[2] <= _FEW_COUNTS:
        warps, tile = 1, max(32, slots)
    units = ceil_div(most, tile // slots) + shape.ranks + 1
    layout, align, rows, _ = plan.arrangement
    launch(
        _place,
        target,
        units,
        warps,
        (mail.words, mail.table, plan.incoming, plan.summary, seen, status),
        (mail.header_at, mail.records_at, shape.local_experts, align, rows, round_),
        (*sizes, shape.top_k, slots, mail.visits, layout, tile // slots),
    )
