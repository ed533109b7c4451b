"""The routing of a decode batch (see `routing`), as work units of `route_and_pack`.

It writes what `route` does, and is made for latency: a unit has few instructions and no barrier.
Its tensors are flat, with a row of W lanes for each top-k slot or expert. All loads and stores then
have one layout, and a row is summed within a warp.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from moe_comm.formats.maps import SendMaps
from moe_comm.formats.node_message import DirectPuts
from moe_comm.formats.routing import SendRouting
from moe_comm.triton_kernels.addressing import LINE_BITS, Plane
from moe_comm.triton_kernels.constants import (
    COUNTS,
    DST_INDEX,
    HEADERS,
    MESSAGE_RECORDS,
    MESSAGE_ROWS,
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
    held_by,
    load_slots,
    report_bad_ids,
    slots_of,
    target_of,
    targets,
)
from moe_comm.triton_kernels.route import header_of


class Sizes(NamedTuple):
    """What the routing is compiled for. The capitals are those of `formats.config`."""

    E: int
    R: int
    K: int
    KP: int
    B: int  # Tokens in a unit.
    EXPERTS: int  # That a unit counts for a header.
    W: int  # Lanes in a row, and so the tokens that are counted at a time. At least KP.
    M: int  # Only for direct puts.
    RECORDS_AT: int
    SHARED: bool  # `EPConfig.shares_rows`
    BY_LAST_SLOT: bool


@triton.jit
def _row_sums(values: tl.tensor, W: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.reshape(values, (values.shape[0] // W, W)), axis=1)


@triton.jit
def _across(values: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """Gives each row's value to its lanes."""
    return tl.ravel(tl.broadcast_to(values[:, None], (values.shape[0], W)))


@triton.jit
def _id_of(ids: Plane, token: tl.tensor, slot: tl.tensor, E: tl.constexpr) -> tl.tensor:
    row = ids.base + token.to(tl.int64) * ids.row_stride
    return slots_of(ids, token, tl.load(row + tl.cast(slot, tl.int64) * ids.col_stride), E)


@triton.jit
def _count(
    ids: Plane,
    both: tl.tensor,
    expert: tl.tensor,
    rank: tl.tensor,
    below: tl.tensor,
    end: tl.tensor,
    N: tl.constexpr,
) -> tl.tensor:
    """Counts the slots that name `expert`, and the tokens that go to `rank`, in the tokens `below`.

    It looks at tokens up to `end`. The counts are added to the low and the high half of each row's
    sum of `both`. A small batch has fewer than 2^15 slots.
    """
    lane = tl.arange(0, both.shape[0])
    for start in range(0, end, N.W):
        token = start + lane % N.W
        slots, goes = both * 0, both < 0
        for slot in tl.range(N.K, loop_unroll_factor=8):
            other = _id_of(ids, tl.minimum(token, end - 1), slot, N.E)
            goes |= held_by(other, rank, N.E, N.R)
            if expert is not None:
                slots += (other == expert).to(tl.int32)
        if N.SHARED:
            slots = tl.minimum(slots, 1)
        both += tl.where(token < below, slots + tl.where(goes, 0x10000, 0), 0)
    return _row_sums(both, N.W)


@triton.jit
def _lanes(first: tl.tensor, N: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For B tokens: each lane's token, the slot of its row, and one more slot of that token."""
    lane = tl.arange(0, N.B * N.KP * N.W)
    return first + lane // (N.KP * N.W), lane // N.W % N.KP, lane % N.W


@triton.jit
def pushed_rows(
    ids: Plane,
    table: tl.tensor,
    puts: DirectPuts,
    first: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For each slot of B tokens: its row on its rank, and that rank's entry of `table`.

    The row is -1 if an earlier slot has that rank too.
    """
    token, mine, slot = _lanes(first, N)
    real = (token < tokens) & (mine < N.K)
    _, rank = targets(ids, token, mine, real, N.E, N.R)
    _, its_rank = targets(ids, token, slot, real & (slot < mine), N.E, N.R)
    lines = tl.load(table + rank, (rank < N.R) & (slot == 0), other=0)
    both, below = (its_rank == rank).to(tl.int32), token
    if puts.distances is not None:  # A rank's message to itself has a row for every token.
        own = tl.load(puts.distances + rank, rank < N.R, other=0) == 0
        both, below = both + tl.where(own & (slot == 0), token << 16, 0), tl.where(own, 0, token)
    both = _count(ids, both, None, rank, below, tl.minimum(first + N.B, tokens) - 1, N)
    return tl.where(both & 0xFFFF == 0, both >> 16, -1), _row_sums(lines, N.W)


@triton.jit
def write_header(
    ids: Plane,
    block: SendRouting,
    puts: DirectPuts,
    peer: tl.tensor,
    part: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
) -> None:
    """Writes the counts of some of a peer's experts, and with the first ones the other words."""
    header, lane = header_of(block, peer, N.R, 0), tl.arange(0, N.EXPERTS * N.W)
    rank, local, once = lane * 0 + peer, lane // N.W + part * N.EXPERTS, lane % N.W == 0
    expert = first_expert(rank, N.E, N.R) + local
    both = _across(_count(ids, lane * 0, expert, rank, tokens, tokens, N), N.W)
    records = both >> 16
    word = tl.where((local == RECORDS) | (local == TOTAL), records, 0)
    if puts.distances is not None:
        distance, first = tl.load(puts.distances + rank), once & (local == 0)
        head = header + N.RECORDS_AT + lane * 0
        header, word = header + N.RECORDS_AT + HEADERS, tl.where(local == START, -records, word)
        rows = tl.where(distance == 0, tokens, records)
        lines = tl.cdiv(records * (SLOTS + 3 * N.K) - N.RECORDS_AT, LINE_BITS // 32)
        tl.store(head + MESSAGE_ROWS, rows, first)
        tl.store(head + MESSAGE_RECORDS, records, first)
        tl.store(puts.counts + lane * 0, 0, first & (distance == 0))
        tl.store(puts.counts + (1 + distance), rows, first)
        tl.store(puts.header_bytes + distance, lines * (LINE_BITS // 8), first)
    held = expert < first_expert(rank + 1, N.E, N.R)
    tl.store(header + COUNTS + local, both & 0xFFFF, once & held)
    tl.store(header + local, tl.where(local == TOKENS, tokens, word), once & (local < COUNTS))


@triton.jit
def write_records(
    ids: Plane,
    weights: Plane,
    block: SendRouting,
    maps: SendMaps,
    puts: DirectPuts,
    status: tl.tensor,
    first: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
) -> None:
    """Writes the records and the `SendMaps` rows of B tokens."""
    S: tl.constexpr = N.K if N.K < N.R else N.R
    token, mine, slot = _lanes(first, N)
    real = (token < tokens) & (slot < N.K)
    expert, rank = targets(ids, token, mine, (token < tokens) & (mine < N.K), N.E, N.R)
    raw = slots_of(ids, token, load_slots(ids, token, slot, real), N.E)
    its_expert, its_rank = target_of(raw, N.E, N.R)
    if weights.base is not None:
        weight = load_slots(weights, token, slot, real)
    # Of a token's slots that go to one rank, the first leads the record, or else the last.
    leader = its_rank < N.R
    for sibling in tl.range(N.K, loop_unroll_factor=8):
        other = _id_of(ids, tl.minimum(token, tokens - 1), sibling, N.E)
        ahead = sibling > slot if N.BY_LAST_SLOT else sibling < slot
        leader &= ~(ahead & held_by(other, its_rank, N.E, N.R))
    header = header_of(block, rank, N.R, 0)

    own = slot * 0 if N.SHARED else ((slot < mine) & (its_expert == expert)).to(tl.int32)
    both = _count(ids, own, expert, rank, token, tl.minimum(first + N.B, tokens) - 1, N)
    place, number = _across(both, N.W) & 0xFFFF, _across(both, N.W) >> 16
    comes_before = slot < mine if N.BY_LAST_SLOT else its_rank < rank
    three = 1 + tl.where(comes_before, 0x100, 0) + tl.where(slot == mine, 0x10000, 0)
    three = _across(_row_sums(tl.where(leader, three, 0), N.W), N.W)
    num_dst_ranks, dst_index, leads = three & 0xFF, three >> 8 & 0xFF, three >= 0x10000

    per_record, per_slot = leads & (slot == 0), real & (mine == 0)
    led_at, unused_at = token * S + dst_index, token * S + slot
    row, index, unused = token, dst_index, per_slot & (slot >= num_dst_ranks) & (slot < S)
    if puts.distances is not None:
        distance = tl.load(puts.distances + rank, rank < N.R, other=0)
        row, index = tl.where(distance == 0, token, number), 0
        sent, returned = distance * N.M + row, (N.R - 1 + distance) * N.M + row
        tl.store(puts.sent + led_at, tl.where(distance > 0, sent, -1), per_record)
        tl.store(puts.returned + led_at, tl.where(distance > 0, returned, row), per_record)
        tl.store(puts.sent + unused_at, -1, unused)
        tl.store(puts.returned + unused_at, -1, unused)
        # A message's records end at its head.
        number -= _across(_count(ids, slot * 0, None, rank, tokens, tokens, N), N.W) >> 16
    record = header + (N.RECORDS_AT + number * (SLOTS + 3 * N.K))
    tl.store(record + TOKEN, row, per_record)
    tl.store(record + ORIGIN, token, per_record)
    tl.store(record + DST_INDEX, index, per_record)
    local = tl.where(its_rank == rank, its_expert - first_expert(rank, N.E, N.R), -1)
    tl.store(record + SLOTS + slot, local, leads & real)
    # Nothing reads the place of a slot that goes elsewhere.
    tl.store(record + SLOTS + N.K + slot, place, (slot == mine) & (rank < N.R))
    cell = token * N.K + slot
    if weights.base is not None:
        weight = weight.to(tl.float32)
        tl.store(record + SLOTS + 2 * N.K + slot, weight.to(tl.int32, bitcast=True), leads & real)
        tl.store(maps.slot_weights + cell, weight, per_slot)

    tl.store(maps.ranks + led_at, rank, per_record)
    tl.store(maps.ranks + unused_at, -1, unused)
    tl.store(maps.num_dst_ranks + token, num_dst_ranks, per_slot & (slot == 0))
    tl.store(maps.slot_ranks + cell, tl.where(its_rank < N.R, its_rank, -1), per_slot)
    if maps.slot_ids is not None:
        tl.store(maps.slot_ids + cell, its_expert, per_slot)
    report_bad_ids(status, raw, cell, per_slot, N.E)
