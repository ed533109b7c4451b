"""The layout of the hop between nodes (see `parcels`).

SP, GP, NP, VP and WP are S, G, N, `visits` and a record's words, rounded up to a power of two.
"""

import triton
import triton.language as tl
from torch import Tensor

from moe_comm import routing
from moe_comm.parcels import Parcels, Seating, Slots
from moe_comm.plan import Unwrapped, Wrapped
from moe_comm.routing import Mail
from moe_comm.shape import Target, power_of_two
from moe_comm.triton_kernels.addressing import LINE_BITS, moved
from moe_comm.triton_kernels.launch import launch, take_turn
from moe_comm.triton_kernels.wire import (
    HEADERS,
    PARCEL_RECORDS,
    PARCEL_ROWS,
    RECORDS,
    START,
    TOKEN,
    VISIT,
)

_WARPS = 8
_CELLS = 4096  # In a step.


@triton.jit(do_not_specialize=["tokens", "slot_lines", "round_size", "records_at", "header_words"])
def _wrap(
    visited: tl.tensor,
    block: tl.tensor,
    words: tl.tensor,
    table: tl.tensor,
    wrapped: Wrapped,
    seating: Seating,
    tokens: tl.tensor,
    slot_lines: tl.tensor,
    round_size: tl.tensor,
    records_at: tl.tensor,
    header_words: tl.tensor,
    N: tl.constexpr,
    G: tl.constexpr,
    GP: tl.constexpr,
    S: tl.constexpr,
    SP: tl.constexpr,
    WORDS: tl.constexpr,
    WP: tl.constexpr,
    B: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A unit of work is one rank's header and records. Seat 0 also does what its node shares."""
    take_turn(CHAINED)
    seats, lane = tl.arange(0, GP), tl.arange(0, B)
    visit, word = tl.arange(0, SP)[None, :], tl.arange(0, WP)[None, :]
    head_words = HEADERS + G * header_words
    for position in range(tl.program_id(0), N * G, tl.num_programs(0)):
        distance, seat = position // G, position % G
        rank = tl.load(seating.ranks + position)
        node = tl.load(seating.ranks + distance * G + seats, seats < G, other=0)
        runs = tl.load(block + node * header_words + RECORDS, seats < G, other=0)
        records = tl.sum(runs)
        start = tl.sum(tl.where(seats < seat, runs, 0)) - records
        origin = moved(words, tl.load(table) + slot_lines.to(tl.int64) * distance)
        head, header = origin - head_words, block + rank * header_words
        for at in range(0, header_words, B):
            cell = at + lane
            copied = tl.where(cell == START, start, tl.load(header + cell, cell < header_words))
            tl.store(head + HEADERS + seat * header_words + cell, copied, cell < header_words)

        source = block + records_at + tl.load(header + START).to(tl.int64) * WORDS
        depths = head - records.to(tl.int64) * WORDS - 1
        arrival = tl.where(distance == 0, 0, N - 1 + distance)
        rows_done, records_done = tokens * 0, tokens * 0
        for first in range(0, tokens, B):
            token = (first + lane)[:, None]
            real, cells = token < tokens, token.to(tl.int64) * S + visit
            peer = tl.load(visited + cells, real & (visit < S), other=-1)
            hits = tl.load(seating.positions + peer, peer >= 0, other=-G) // G == distance
            # Triton 3.6 cannot compile a cumsum down a single column, so these are vectors.
            depth = tl.sum(hits.to(tl.int32), 1)
            carried = ((first + lane < tokens) & ((depth > 0) | (distance == 0))).to(tl.int32)
            comes = tl.sum((peer == rank).to(tl.int32), 1)
            row = (rows_done + tl.cumsum(carried) - 1)[:, None]
            number = (records_done + tl.cumsum(comes) - 1).to(tl.int64)[:, None]

            within = tl.sum((hits & (peer < rank)).to(tl.int32), 1, keep_dims=True)
            wanted = (comes > 0)[:, None] & (word < WORDS)
            record = tl.load(source + number * WORDS + word, wanted)
            record = tl.where(word == TOKEN, row, tl.where(word == VISIT, within, record))
            tl.store(head + (start + number) * WORDS + word, record, wanted)

            if seat == 0:
                tl.store(depths - row, depth[:, None], (carried > 0)[:, None])
                leads = hits & (visit == tl.min(tl.where(hits, visit, SP), 1, keep_dims=True))
                mine = hits | ((distance == 0) & real & (visit < S) & (peer < 0))
                sent = tl.where(leads & (distance > 0), distance * round_size + row, -1)
                tl.store(wrapped.sent + cells, sent, mine)
                returned = tl.where(leads, arrival * round_size + row, -1)
                tl.store(wrapped.returned + cells, returned, mine)
            rows_done += tl.sum(carried)
            records_done += tl.sum(comes)

        if seat == 0:
            tl.store(head + PARCEL_ROWS, rows_done)
            tl.store(head + PARCEL_RECORDS, records)
            tl.store(wrapped.counts + 1 + distance, rows_done)
            lines = tl.cdiv(head_words + records * WORDS + rows_done, LINE_BITS // 32)
            tl.store(wrapped.leads + distance, lines * (LINE_BITS // 8))
    if tl.program_id(0) == 0:
        tl.store(wrapped.counts, 0)


def wrap(
    visited: Tensor,
    block: Tensor,
    slots: Slots,
    wrapped: Wrapped,
    seating: Seating,
    parcels: Parcels,
    target: Target,
) -> None:
    """Turns a round's routing block and `Outgoing.ranks` into the front of each node's parcel."""
    shape, words = parcels.shape, routing.record_words(parcels.shape)
    formats = shape.round_size, routing.records_start(shape), routing.header_words(shape)
    sizes = (size for n in (parcels.seats, shape.fanout, words) for size in (n, power_of_two(n)))
    launch(
        _wrap,
        target,
        shape.ranks,
        _WARPS,
        (visited, block, slots.words, slots.table, wrapped, seating),
        (visited.shape[0], slots.lines, *formats),
        (parcels.nodes, *sizes, min(_CELLS // power_of_two(words), 128)),
    )


@triton.jit(do_not_specialize=["head_at", "round_size", "record_words"])
def _unwrap(
    words: tl.tensor,
    table: tl.tensor,
    owners: tl.tensor,
    unwrapped: Unwrapped,
    head_at: tl.tensor,
    round_size: tl.tensor,
    record_words: tl.tensor,
    N: tl.constexpr,
    NP: tl.constexpr,
    VISITS: tl.constexpr,
    VP: tl.constexpr,
    B: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    take_turn(CHAINED)
    every, term = tl.arange(0, NP), tl.arange(0, VP)[None, :]
    lines = tl.load(table + tl.load(owners + every, every < N, other=0))
    counts = tl.load(moved(words, lines) + head_at + PARCEL_ROWS, every < N, other=0)
    if tl.program_id(0) == 0:
        tl.store(unwrapped.counts, 0)
        tl.store(unwrapped.counts + 1, tl.sum(counts))
        tl.store(unwrapped.counts + 2 + every, counts, every < N)
    if unwrapped.depths is not None:
        for distance in range(tl.program_id(0), N, tl.num_programs(0)):
            head = moved(words, tl.load(table + tl.load(owners + distance))) + head_at
            depths = head - tl.load(head + PARCEL_RECORDS).to(tl.int64) * record_words - 1
            count, before = (
                tl.load(head + PARCEL_ROWS),
                tl.sum(tl.where(every < distance, counts, 0)),
            )
            for first in range(0, count, B):
                row = (first + tl.arange(0, B))[:, None]
                item, real, place = before + row, row < count, distance * round_size + row
                tl.store(unwrapped.depths + item, tl.load(depths - row, real), real)
                tl.store(unwrapped.sums + item, place, real)
                cells = unwrapped.terms + item * VISITS + term
                tl.store(cells, place * VISITS + term, real & (term < VISITS))


def unwrap(
    mail: Mail, owners: Tensor, unwrapped: Unwrapped, parcels: Parcels, target: Target
) -> None:
    """Notes what a relay needs of the parcels from `owners`, who are listed by distance."""
    nodes, visits = parcels.nodes, parcels.visits
    launch(
        _unwrap,
        target,
        1 if unwrapped.depths is None else nodes,
        _WARPS,
        (mail.words, mail.table, owners, unwrapped),
        (mail.records_at, parcels.shape.round_size, routing.record_words(parcels.shape)),
        (nodes, power_of_two(nodes), visits, power_of_two(visits), 256),
    )
