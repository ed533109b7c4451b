"""The owner's half of the layout: from top-k ids to a routing block (see `routing`).

Every position is a count of the ids that come earlier, so none depends on a race.
KP and RP are K and R rounded up to a power of two. A token's *leader* for a rank is its first
slot that goes there; counting leaders counts tokens.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_comm import routing
from moe_comm.plan import Outgoing
from moe_comm.routing import Block, Segments
from moe_comm.shape import Shape, Target, ceil_div, power_of_two
from moe_comm.triton_kernels.addressing import Plane, moved, my_share, plane
from moe_comm.triton_kernels.tiling import grid
from moe_comm.triton_kernels.wire import (
    BAD_ID,
    COUNTS,
    EARLIER,
    RECORDS,
    SLOTS,
    START,
    TOKEN,
    TOKENS,
    TOTAL,
    VISIT,
)

# Without a survey, by whether SMs are bounded: warps, ids placed in a step, ids they meet at once.
DIRECT = {True: (16, 32, 512), False: (8, 8, 1024)}
SEGMENT_WARPS = 8


@triton.jit
def _first_expert(rank: tl.tensor, E: tl.constexpr, R: tl.constexpr) -> tl.tensor:
    return rank * (E // R) + tl.minimum(rank, E % R)


@triton.jit
def _rank_of(expert: tl.tensor, E: tl.constexpr, R: tl.constexpr) -> tl.tensor:
    if E % R == 0:
        rank = expert // (E // R)
    elif E < R:
        rank = expert
    else:
        rank = tl.maximum(expert // (E // R + 1), (expert - E % R) // (E // R))
    return rank


@triton.jit
def _load_slots(side: Plane, token: tl.tensor, slot: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    offset = token.to(tl.int64) * side.row_stride + slot.to(tl.int64) * side.col_stride
    return tl.load(side.base + offset, wanted, other=-1)


@triton.jit
def _targets(
    ids: Plane,
    token: tl.tensor,
    slot: tl.tensor,
    wanted: tl.tensor,
    E: tl.constexpr,
    R: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The expert and the rank of each slot; E and R for a slot that selects nothing."""
    raw = _load_slots(ids, token, slot, wanted)
    chosen = (raw >= 0) & (raw < E)
    expert = tl.where(chosen, raw, E).to(tl.int32)
    return expert, tl.where(chosen, _rank_of(expert, E, R), R)


@triton.jit
def _read_ids(
    ids: Plane,
    first: tl.tensor,
    end: tl.tensor,
    E: tl.constexpr,
    R: tl.constexpr,
    K: tl.constexpr,
    KP: tl.constexpr,
    N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """N slots from token `first` on: each one's expert, and its rank if it leads, else R."""
    token = first + tl.arange(0, N) // KP
    slot = tl.arange(0, N) % KP
    real = (token < end) & (slot < K)
    expert, rank = _targets(ids, token, slot, real, E, R)
    low, high = _first_expert(rank, E, R), _first_expert(rank + 1, E, R)
    first_slot = ids.base + token.to(tl.int64) * ids.row_stride
    for sibling in tl.range(K - 1, loop_unroll_factor=4):
        cell = first_slot + tl.cast(sibling, tl.int64) * ids.col_stride
        other = tl.load(cell, real & (slot > sibling), other=-1)
        rank = tl.where((other >= low) & (other < high), R, rank)
    return expert, rank


@triton.jit(do_not_specialize=["tokens", "round_tokens", "per_round", "segments"])
def _count(
    ids: Plane,
    table: tl.tensor,
    tokens: tl.tensor,
    round_tokens: tl.tensor,
    per_round: tl.tensor,
    segments: tl.tensor,
    E: tl.constexpr,
    R: tl.constexpr,
    K: tl.constexpr,
    KP: tl.constexpr,
    SEGMENT: tl.constexpr,
) -> None:
    """Row `s + 1` of the table counts segment `s`: ids by expert, then tokens by rank."""
    first, last = my_share(segments)
    mine = table + (first + 1).to(tl.int64) * (E + R)
    size = (last - first).to(tl.int64) * (E + R)
    for at in range(0, size, 2048):
        cell = at + tl.arange(0, 2048)
        tl.store(mine + cell, 0, cell < size)
    tl.debug_barrier()  # No other program touches these rows.
    for segment in range(first, last):
        round_start = segment // per_round * round_tokens
        start = round_start + segment % per_round * SEGMENT
        end = tl.minimum(round_start + round_tokens, tokens)
        expert, rank = _read_ids(ids, start, end, E, R, K, KP, SEGMENT * KP)
        row = mine + (segment - first).to(tl.int64) * (E + R)
        tl.atomic_add(row + expert, 1, expert < E, sem="relaxed")
        tl.atomic_add(row + E + rank, 1, rank < R, sem="relaxed")


@triton.jit(do_not_specialize=["rows"])
def _accumulate(
    table: tl.tensor, rows: tl.tensor, BINS: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
) -> None:
    for first in range(tl.program_id(0) * COLS, BINS, tl.num_programs(0) * COLS):
        col = (first + tl.arange(0, COLS))[None, :]
        carry = tl.zeros((1, COLS), tl.int32)
        for start in range(0, rows, ROWS):
            row = (start + tl.arange(0, ROWS))[:, None]
            cell = table + row.to(tl.int64) * BINS + col
            inside = (row < rows) & (col < BINS)
            counts = tl.load(cell, inside & (row > 0), other=0)
            tl.store(cell, carry + tl.cumsum(counts, axis=0), inside)
            carry += tl.sum(counts, axis=0, keep_dims=True)


def survey(ids: Tensor, shape: Shape, target: Target) -> Tensor | None:
    """Counts what precedes each segment of a large batch: int32 `[segments + 1, E + R]`."""
    segments = Segments.of(shape, ids.shape[0])
    if segments is None:
        return None
    bins = shape.experts + shape.ranks
    table = ids.new_empty(segments.total + 1, bins, dtype=torch.int32)
    _count[grid(segments.total, 4, target)](
        plane(ids),
        table,
        ids.shape[0],
        shape.max_tokens,
        segments.per_round,
        segments.total,
        shape.experts,
        shape.ranks,
        shape.top_k,
        power_of_two(shape.top_k),
        segments.tokens,
        num_warps=4,
    )
    _accumulate[grid(ceil_div(bins, 32), 8, target)](
        table, segments.total + 1, bins, 128, 32, num_warps=8
    )
    return table


@triton.jit
def _round_starts(
    survey: tl.tensor,
    this_round: tl.tensor,
    next_round: tl.tensor,
    rank: tl.tensor,
    R: tl.constexpr,
    RP: tl.constexpr,
) -> tl.tensor:
    """How many records of this round go to ranks below each of `rank`."""
    every = tl.arange(0, RP)
    records = tl.load(survey + next_round + every, every < R, other=0)
    records -= tl.load(survey + this_round + every, every < R, other=0)
    return tl.gather(tl.cumsum(records) - records, tl.minimum(rank, RP - 1), 0)


@triton.jit
def _write_records(
    ids: Plane,
    weights: Plane,
    records: tl.tensor,
    outgoing: Outgoing,
    status: tl.tensor,
    flat_record: tl.tensor,
    flat_place: tl.tensor,
    first: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    E: tl.constexpr,
    R: tl.constexpr,
    K: tl.constexpr,
    KP: tl.constexpr,
) -> None:
    """Writes the records and the `Outgoing` rows of the tokens from `first` on."""
    B: tl.constexpr = flat_place.shape[0] // KP
    S: tl.constexpr = K if K < R else R
    # Axis 0 is the token, axis 1 the slot that may lead a record, axis 2 a slot of that record.
    token = (first + tl.arange(0, B)).to(tl.int64)[:, None, None]
    lead = tl.arange(0, KP)[None, :, None]
    slot = tl.arange(0, KP)[None, None, :]
    real = (token < end) & (slot < K)
    expert, rank = _targets(ids, token, slot, real, E, R)
    _, lead_rank = _targets(ids, token, lead, (token < end) & (lead < K), E, R)
    same = rank == lead_rank
    leads = (tl.sum((same & (slot < lead)).to(tl.int32), 2, keep_dims=True) == 0) & (lead_rank < R)
    is_first = (tl.sum((same & (lead < slot)).to(tl.int32), 1, keep_dims=True) == 0) & (rank < R)
    visit = tl.sum((is_first & (rank < lead_rank)).to(tl.int32), 2, keep_dims=True)
    visits = tl.sum(is_first.to(tl.int32), 2, keep_dims=True)

    record = records + tl.reshape(flat_record, (B, KP, 1)).to(tl.int64) * (SLOTS + 3 * K)
    tl.store(record + TOKEN, (token - begin).to(tl.int32), leads)
    tl.store(record + VISIT, visit, leads)
    local = tl.where(same, expert - _first_expert(rank, E, R), -1)
    tl.store(record + SLOTS + slot, local, leads & real)
    tl.store(record + SLOTS + K + slot, tl.reshape(flat_place, (B, 1, KP)), leads & real)
    if weights.base is not None:
        weight = _load_slots(weights, token, slot, real).to(tl.float32)
        tl.store(record + SLOTS + 2 * K + slot, weight.to(tl.int32, bitcast=True), leads & real)
        tl.store(outgoing.slot_weights + token * K + slot, weight, real)

    tl.store(outgoing.ranks + token * S + visit, lead_rank, leads)
    tl.store(outgoing.ranks + token * S + slot, -1, real & (slot >= visits) & (slot < S))
    tl.store(outgoing.visits + token, visits, token < end)
    tl.store(outgoing.slot_ranks + token * K + slot, tl.where(rank < R, rank, -1), real)

    raw = _load_slots(ids, token, slot, real).to(tl.int64)
    shown = tl.minimum(tl.maximum(raw, -0x80000000), 0x7FFFFFFF) & 0xFFFFFFFF
    fault = (token * K + slot + 1) << 32 | shown
    tl.store(status + BAD_ID + raw * 0, fault, (raw < -1) | (raw >= E))


@triton.jit(do_not_specialize=["tokens", "begin", "end", "first_segment", "end_segment", "total"])
def _route(
    ids: Plane,
    weights: Plane,
    survey: tl.tensor,
    block: Block,
    outgoing: Outgoing,
    status: tl.tensor,
    tokens: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    first_segment: tl.tensor,
    end_segment: tl.tensor,
    total: tl.tensor,
    E: tl.constexpr,
    R: tl.constexpr,
    K: tl.constexpr,
    RP: tl.constexpr,
    KP: tl.constexpr,
    HEADER: tl.constexpr,
    RECORDS_AT: tl.constexpr,
    MINE: tl.constexpr,
    OTHERS: tl.constexpr,
) -> None:
    words = block.words
    if block.table is not None:
        words = moved(words, tl.load(block.table))
    this_round = first_segment.to(tl.int64) * (E + R) + E
    next_round = end_segment.to(tl.int64) * (E + R) + E
    lane = tl.arange(0, MINE)
    other = tl.arange(0, OTHERS)[None, :]

    # The first work units place MINE ids each. The rest write MINE ranks' or experts' counts.
    chunks = tl.cdiv(end - begin, MINE // KP)
    RANK_UNITS: tl.constexpr = (R + MINE - 1) // MINE
    HEADER_UNITS: tl.constexpr = RANK_UNITS + (E + MINE - 1) // MINE
    for unit in range(tl.program_id(0), chunks + HEADER_UNITS, tl.num_programs(0)):
        if unit < chunks:
            first = begin + unit * (MINE // KP)
            token = first + lane // KP
            expert, rank = _targets(ids, token, lane % KP, (token < end) & (lane % KP < K), E, R)
            if survey is not None:
                row = survey + (first_segment + unit).to(tl.int64) * (E + R)
                place = tl.load(row + expert, expert < E, other=0)
                record = tl.load(row + E + rank, rank < R, other=0)
                record -= tl.load(survey + this_round + rank, rank < R, other=0)
                record += _round_starts(survey, this_round, next_round, rank, R, RP)
                seen_from, seen_to = first, first + 1
            else:
                place, record = lane * 0, lane * 0
                seen_from, seen_to = begin, end
            for start in range(seen_from, seen_to, OTHERS // KP):
                other_expert, leader = _read_ids(ids, start, end, E, R, K, KP, OTHERS)
                earlier = other < (lane + (first - start) * KP)[:, None]
                ahead = (leader[None, :] == rank[:, None]) & earlier
                if survey is None:
                    ahead = ahead | (leader[None, :] < rank[:, None])
                alike = (other_expert[None, :] == expert[:, None]) & earlier
                # Two counts share one sum; neither can reach 2^16.
                both = tl.sum(alike.to(tl.int32) + (ahead.to(tl.int32) << 16), axis=1)
                place += both & 0xFFFF
                record += both >> 16
            records = words + RECORDS_AT
            _write_records(
                ids,
                weights,
                records,
                outgoing,
                status,
                record,
                place,
                first,
                begin,
                end,
                E,
                R,
                K,
                KP,
            )
        elif unit < chunks + RANK_UNITS:
            peer = (unit - chunks) * MINE + lane
            if survey is not None:
                before = tl.load(survey + this_round + peer, peer < R, other=0)
                now = tl.load(survey + next_round + peer, peer < R, other=0) - before
                whole = tl.load(survey + total.to(tl.int64) * (E + R) + E + peer, peer < R, other=0)
                below = _round_starts(survey, this_round, next_round, peer, R, RP)
            else:
                before, whole, below = lane * 0, lane * 0, lane * 0
                for start in range(0, tokens, OTHERS // KP):
                    _expert, leader = _read_ids(ids, start, tokens, E, R, K, KP, OTHERS)
                    whole += tl.sum((leader[None, :] == peer[:, None]).to(tl.int32), axis=1)
                    below += tl.sum((leader[None, :] < peer[:, None]).to(tl.int32), axis=1)
                now = tl.where(begin < end, whole, 0)
                before = whole - now
                below = tl.where(begin < end, below, 0)
            header = words + peer * HEADER
            tl.store(header + START, below, peer < R)
            tl.store(header + RECORDS, now, peer < R)
            tl.store(header + EARLIER, before, peer < R)
            tl.store(header + TOTAL, whole, peer < R)
            tl.store(header + TOKENS, tokens, peer < R)
        else:
            counted = (unit - chunks - RANK_UNITS) * MINE + lane
            if survey is not None:
                count = tl.load(survey + total.to(tl.int64) * (E + R) + counted, counted < E)
            else:
                count = lane * 0
                for start in range(0, tokens, OTHERS // KP):
                    other_expert, _leader = _read_ids(ids, start, tokens, E, R, K, KP, OTHERS)
                    count += tl.sum((other_expert[None, :] == counted[:, None]).to(tl.int32), 1)
            home = _rank_of(counted, E, R)
            cell = words + home * HEADER + COUNTS + counted - _first_expert(home, E, R)
            tl.store(cell, count, counted < E)


def route(
    ids: Tensor,
    weights: Tensor | None,
    surveyed: Tensor | None,
    round_: int,
    block: Block,
    outgoing: Outgoing,
    status: Tensor,
    shape: Shape,
    target: Target,
) -> None:
    """Writes one round's routing block, and that round's rows of `outgoing`."""
    tokens, slots = ids.shape[0], power_of_two(shape.top_k)
    part, segments = shape.round_tokens(round_, tokens), Segments.of(shape, tokens)
    if segments is None:
        warps, mine, others = DIRECT[target.bounded]
        mine, marks = max(mine, slots), (0, 0, 0)
    else:
        warps, mine, others = SEGMENT_WARPS, segments.tokens * slots, segments.tokens * slots
        marks = segments.first_of(round_), segments.first_of(round_ + 1), segments.total
    units = sum(
        ceil_div(n, mine) for n in ((part.stop - part.start) * slots, shape.ranks, shape.experts)
    )
    _route[grid(units, warps, target)](
        plane(ids),
        plane(weights),
        surveyed,
        block,
        outgoing,
        status,
        tokens,
        part.start,
        part.stop,
        *marks,
        shape.experts,
        shape.ranks,
        shape.top_k,
        power_of_two(shape.ranks),
        slots,
        routing.header_words(shape),
        routing.records_start(shape),
        mine,
        others,
        num_warps=warps,
    )
