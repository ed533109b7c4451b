"""The owner's half of the layout: from top-k ids to a routing block (see `routing`).

Every position is a count of the ids that come earlier, so none depends on a race. A small batch
takes one launch, in which each id is compared with every other. In a large one, an id is compared
within its segment, and the histogram supplies the rest.
"""

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.formats import routing
from moe_comm.formats.config import EPConfig, ceil_div, power_of_two
from moe_comm.formats.maps import NOWHERE, Destinations, SendMaps
from moe_comm.formats.routing import Segments, SendRouting
from moe_comm.triton_kernels.addressing import Plane, moved, plane
from moe_comm.triton_kernels.constants import (
    COUNTS,
    DST_INDEX,
    EARLIER,
    ORIGIN,
    RECORDS,
    SLOTS,
    START,
    TOKEN,
    TOKENS,
    TOTAL,
)
from moe_comm.triton_kernels.ids import (
    first_expert,
    load_slots,
    rank_of,
    read_ids,
    report_bad_ids,
    slots_of,
    targets,
)
from moe_comm.triton_kernels.launch import checked, launch, pdl_wait
from moe_comm.utils.device import DeviceLimits

# By whether SMs are bounded: warps, and slots placed in a step.
SMALL = {True: (16, 32), False: (8, 8)}
LARGE = {True: (16, 512), False: (8, 256)}
_MOST_CELLS = 4096  # A step writes KP cells for each of its slots.
_MOST_PAIRS = 16384  # Of ids that are compared at once.


@triton.jit
def header_of(
    block: SendRouting, rank: tl.tensor, R: tl.constexpr, HEADER: tl.constexpr
) -> tl.tensor:
    if block.table is not None:
        header = moved(block.words, tl.load(block.table + rank, rank < R, other=0))
    else:
        header = block.words + rank * HEADER
    return header


@triton.jit
def _write_records(
    ids: Plane,
    weights: Plane,
    block: SendRouting,
    maps: SendMaps,
    destinations: Destinations,
    status: tl.tensor,
    places: tl.tuple,
    E: tl.constexpr,
    R: tl.constexpr,
    K: tl.constexpr,
    KP: tl.constexpr,
    RECORDS_AT: tl.constexpr,
    BY_LAST_SLOT: tl.constexpr,
) -> None:
    """Writes the records and the `SendMaps` rows of the tokens from `first` on."""
    flat_record, flat_place, first, begin, end = places
    B: tl.constexpr = flat_place.shape[0] // KP
    S: tl.constexpr = K if K < R else R
    # Axis 0 is the token, axis 1 the slot that may lead a record, axis 2 a slot of that record.
    token = (first + tl.arange(0, B)).to(tl.int64)[:, None, None]
    lead = tl.arange(0, KP)[None, :, None]
    slot = tl.arange(0, KP)[None, None, :]
    real = (token < end) & (slot < K)
    expert, rank = targets(ids, token, slot, real, E, R)
    _, lead_rank = targets(ids, token, lead, (token < end) & (lead < K), E, R)
    same = rank == lead_rank
    leads = (tl.sum((same & (slot < lead)).to(tl.int32), 2, keep_dims=True) == 0) & (lead_rank < R)
    is_first = (tl.sum((same & (lead < slot)).to(tl.int32), 1, keep_dims=True) == 0) & (rank < R)
    if BY_LAST_SLOT:
        last = tl.max(tl.where(same, lead, 0), 1, keep_dims=True)
        comes_before = last < tl.max(tl.where(same, slot, 0), 2, keep_dims=True)
    else:
        comes_before = rank < lead_rank
    dst_index = tl.sum((is_first & comes_before).to(tl.int32), 2, keep_dims=True)
    num_dst_ranks = tl.sum(is_first.to(tl.int32), 2, keep_dims=True)

    number = tl.reshape(flat_record, (B, KP, 1))
    unused = real & (slot >= num_dst_ranks) & (slot < S)
    record = header_of(block, lead_rank, R, 0) + RECORDS_AT + number.to(tl.int64) * (SLOTS + 3 * K)
    tl.store(record + TOKEN, (token - begin).to(tl.int32), leads)
    tl.store(record + ORIGIN, (token - begin).to(tl.int32), leads)
    tl.store(record + DST_INDEX, dst_index, leads)
    local = tl.where(same, expert - first_expert(rank, E, R), -1)
    tl.store(record + SLOTS + slot, local, leads & real)
    tl.store(record + SLOTS + K + slot, tl.reshape(flat_place, (B, 1, KP)), leads & real)
    if weights.base is not None:
        weight = load_slots(weights, token, slot, real).to(tl.float32)
        tl.store(record + SLOTS + 2 * K + slot, weight.to(tl.int32, bitcast=True), leads & real)
        tl.store(maps.slot_weights + token * K + slot, weight, real)

    tl.store(maps.ranks + token * S + dst_index, lead_rank, leads)
    tl.store(maps.ranks + token * S + slot, -1, unused)
    tl.store(maps.num_dst_ranks + token, num_dst_ranks, token < end)
    if destinations.rows is not None:
        tl.store(destinations.rows + token * S + dst_index, destinations.first_row + number, leads)
    tl.store(maps.slot_ranks + token * K + slot, tl.where(rank < R, rank, -1), real)
    if maps.slot_ids is not None:
        tl.store(maps.slot_ids + token * K + slot, expert, real)

    raw = slots_of(ids, token, load_slots(ids, token, slot, real), E)
    report_bad_ids(status, raw, token * K + slot, real, E)


@triton.jit
def _count_in_batch(
    ids: Plane,
    tokens: tl.tensor,
    expert: tl.tensor,
    rank: tl.tensor,
    position: tl.tensor,
    of_ranks: tl.tensor,
    E: tl.constexpr,
    R: tl.constexpr,
    K: tl.constexpr,
    KP: tl.constexpr,
    COMPARE_BLOCK: tl.constexpr,
    PUSHED: tl.constexpr,
    SHARED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Counts slots before `position` that name `expert`, and records ahead of one for `rank`.

    With `of_ranks`, `expert` is a rank, and the first count is of its leaders. A pushed record has
    only its own rank's ahead of it.
    """
    both = position * 0
    for start in range(0, tokens * KP, COMPARE_BLOCK):
        other = start + tl.arange(0, COMPARE_BLOCK)
        other_expert, leader = read_ids(ids, other // KP, other % KP, tokens, E, R, K, SHARED)
        earlier = other[None, :] < position[:, None]
        if SHARED:  # No slot of a leader's own token is a leader for the same rank.
            earlier = other[None, :] < (position // KP * KP)[:, None]
        alike = earlier & (tl.where(of_ranks, leader, other_expert)[None, :] == expert[:, None])
        ahead = (leader * 0x10000 + other)[None, :] < (rank * 0x10000 + position)[:, None]
        if PUSHED:
            ahead = earlier & (leader[None, :] == rank[:, None])
        # Two counts share one sum. A small batch has fewer than 2^15 slots.
        both += tl.sum(alike.to(tl.int32) + tl.where(ahead, 0x10000, 0), axis=1)
    return both & 0xFFFF, both >> 16


@triton.jit
def _count_in_segment(
    ids: Plane,
    first_token: tl.tensor,
    expert: tl.tensor,
    rank: tl.tensor,
    position: tl.tensor,
    E: tl.constexpr,
    R: tl.constexpr,
    K: tl.constexpr,
    KP: tl.constexpr,
    SEGMENT: tl.constexpr,
    SHARED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Counts slots before `position` that name `expert`, and tokens that go to `rank`."""
    low, high = first_expert(rank, E, R), first_expert(rank + 1, E, R)
    slots, tokens = position * 0, position * 0
    row = ids.base + first_token.to(tl.int64) * ids.row_stride
    for token in range(SEGMENT):
        goes, before = position < 0, slots
        for slot in tl.range(K, loop_unroll_factor=8):
            cell = row + tl.cast(slot, tl.int64) * ids.col_stride
            other = tl.load(cell, position > token * KP + slot, other=-1)
            slots += (other == expert).to(tl.int32)
            goes |= (other >= low) & (other < high)
        if SHARED:  # An earlier token counts once, and a slot's own token not at all.
            slots = tl.minimum(slots, before + (position // KP > token).to(tl.int32))
        tokens += goes.to(tl.int32)
        row += ids.row_stride
    return slots, tokens


@triton.jit
def _round_starts(
    this_round: tl.tensor, next_round: tl.tensor, rank: tl.tensor, R: tl.constexpr, RP: tl.constexpr
) -> tl.tensor:
    """How many records of this round go to ranks below each of `rank`."""
    every = tl.arange(0, RP)
    records = tl.load(next_round + every, every < R, other=0)
    records -= tl.load(this_round + every, every < R, other=0)
    return tl.gather(tl.cumsum(records) - records, tl.minimum(rank, RP - 1), 0)


@triton.jit(do_not_specialize=["tokens", "begin", "end", "first_segment", "end_segment", "total"])
def _route(
    ids: Plane,
    weights: Plane,
    histogram: tl.tensor,
    block: SendRouting,
    maps: SendMaps,
    destinations: Destinations,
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
    SEGMENT: tl.constexpr,
    COMPARE_BLOCK: tl.constexpr,
    SHARED: tl.constexpr,
    BY_LAST_SLOT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A segment has SEGMENT tokens. With no histogram, COMPARE_BLOCK ids are compared at once."""
    pdl_wait(USE_PDL)
    PUSHED: tl.constexpr = block.table is not None
    if histogram is not None:
        this_round = histogram + first_segment.to(tl.int64) * (E + R) + E
        next_round = histogram + end_segment.to(tl.int64) * (E + R) + E
        totals = histogram + total.to(tl.int64) * (E + R)
    lane = tl.arange(0, MINE)

    # The first work units place MINE slots each. The rest write MINE ranks' or experts' counts.
    chunks = tl.cdiv(end - begin, MINE // KP)
    RANK_UNITS: tl.constexpr = (R + MINE - 1) // MINE
    HEADER_UNITS: tl.constexpr = RANK_UNITS + (E + MINE - 1) // MINE
    for unit in range(tl.program_id(0), chunks + HEADER_UNITS, tl.num_programs(0)):
        position = unit * MINE + lane
        token = begin + position // KP
        expert, rank = targets(ids, token, lane % KP, (token < end) & (lane % KP < K), E, R)
        peer = (unit - chunks) * MINE + lane
        counted = peer - RANK_UNITS * MINE
        if histogram is not None:
            place, record = lane * 0, lane * 0
            if unit < chunks:
                segment = position // (SEGMENT * KP)
                within = tl.where(expert < E, position % (SEGMENT * KP), 0)
                place, record = _count_in_segment(
                    ids, begin + segment * SEGMENT, expert, rank, within,
                    E, R, K, KP, SEGMENT, SHARED,
                )  # fmt: skip
                row = histogram + (first_segment + segment).to(tl.int64) * (E + R)
                place += tl.load(row + expert, expert < E, other=0)
                record += tl.load(row + E + rank, rank < R, other=0)
                record -= tl.load(this_round + rank, rank < R, other=0)
            else:
                rank = peer
            if not PUSHED:
                record += _round_starts(this_round, next_round, rank, R, RP)
        else:
            # A header's counts are the places that a slot would get if it came last.
            if unit >= chunks:
                expert, rank, position = counted, tl.minimum(peer, R), lane * 0 + tokens * KP
            of_ranks = (unit >= chunks) & (unit < chunks + RANK_UNITS)
            expert = tl.where(of_ranks, peer, expert)
            place, record = _count_in_batch(
                ids, tokens, expert, rank, position, of_ranks,
                E, R, K, KP, COMPARE_BLOCK, PUSHED, SHARED,
            )  # fmt: skip

        if unit < chunks:
            places = record, place, begin + unit * (MINE // KP), begin, end
            _write_records(
                ids, weights, block, maps, destinations, status, places,
                E, R, K, KP, RECORDS_AT, BY_LAST_SLOT,
            )  # fmt: skip
        elif unit < chunks + RANK_UNITS:
            if histogram is not None:
                earlier = tl.load(this_round + peer, peer < R, other=0)
                now = tl.load(next_round + peer, peer < R, other=0) - earlier
                whole = tl.load(totals + E + peer, peer < R, other=0)
                start = record
            else:
                whole, start = place, record - place
                now, start = tl.where(begin < end, whole, 0), tl.where(begin < end, start, 0)
                earlier = whole - now
            header = header_of(block, peer, R, HEADER)
            tl.store(header + START, start, peer < R)
            tl.store(header + RECORDS, now, peer < R)
            tl.store(header + EARLIER, earlier, peer < R)
            tl.store(header + TOTAL, whole, peer < R)
            tl.store(header + TOKENS, tokens, peer < R)
        else:
            if histogram is not None:
                place = tl.load(totals + counted, counted < E)
            home = rank_of(counted, E, R)
            cell = header_of(block, home, R, HEADER) + COUNTS + counted - first_expert(home, E, R)
            tl.store(cell, place, counted < E)


@checked
def route(
    ids: Tensor,
    weights: Tensor | None,
    histogram: Tensor | None,
    round_: int,
    block: SendRouting,
    maps: SendMaps,
    status: Tensor,
    config: EPConfig,
    limits: DeviceLimits,
    destinations: Destinations = NOWHERE,
) -> None:
    """Writes one round's routing, and that round's rows of `maps` and of `destinations`."""
    tokens, slots = ids.shape[0], power_of_two(config.top_k)
    part, segments = config.round_tokens(round_, tokens), Segments.of(config, tokens)
    warps, mine = (SMALL if histogram is None else LARGE)[limits.sm_limited]
    mine = max(min(mine, _MOST_CELLS // slots), slots)
    steps = segments.tokens, min(_MOST_PAIRS // mine, 1024)
    marks = segments.first_of(round_), segments.first_of(round_ + 1), segments.total
    sizes = (part.stop - part.start) * slots, config.ranks, config.experts
    ranks, header = power_of_two(config.ranks), routing.header_words(config)
    dimensions = config.experts, config.ranks, config.top_k, ranks, slots
    units = sum(ceil_div(size, mine) for size in sizes)
    operands = plane(ids), plane(weights), histogram, block, maps, destinations, status
    numbers = tokens, part.start, part.stop, *marks
    conventions = config.shares_rows, config.by_last_slot
    constants = *dimensions, header, block.records_at(config), mine, *steps, *conventions
    launch(_route, limits, units, warps, operands, numbers, constants)
