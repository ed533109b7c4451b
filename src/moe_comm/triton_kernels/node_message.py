"""Writes and reads the routing of node messages (see `formats.node_message`).

SP, GP, NP, FP and WP are S, G, N, min(K, G) and a record's words, rounded up to a power of two.
"""

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.formats import routing
from moe_comm.formats.config import power_of_two
from moe_comm.formats.maps import NodeRecvMaps, NodeSendMaps
from moe_comm.formats.node_message import MessageBanks, NodeMessageLayout, RankMap
from moe_comm.formats.routing import RecvRouting
from moe_comm.triton_kernels.addressing import LINE_BITS, moved
from moe_comm.triton_kernels.constants import (
    DST_INDEX,
    HEADERS,
    MESSAGE_RECORDS,
    MESSAGE_ROWS,
    RECORDS,
    START,
    TOKEN,
)
from moe_comm.triton_kernels.launch import checked, launch, pdl_wait
from moe_comm.utils.device import DeviceLimits

_WARPS = 8
_CELLS = 4096  # In a step.


@triton.jit(do_not_specialize=["tokens", "slot_lines", "round_size", "records_at", "header_words"])
def _pack_node_messages(
    dst_ranks: tl.tensor,
    block: tl.tensor,
    words: tl.tensor,
    table: tl.tensor,
    maps: NodeSendMaps,
    rank_map: RankMap,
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
    USE_PDL: tl.constexpr,
) -> None:
    """A unit of work is one rank's header and records. Local rank 0's writes the head too."""
    pdl_wait(USE_PDL)
    peers, lane = tl.arange(0, GP), tl.arange(0, B)
    dst_index, word = tl.arange(0, SP)[None, :], tl.arange(0, WP)[None, :]
    head_words = HEADERS + G * header_words
    for position in range(tl.program_id(0), N * G, tl.num_programs(0)):
        distance, local_rank = position // G, position % G
        rank = tl.load(rank_map.ranks + position)
        node = tl.load(rank_map.ranks + distance * G + peers, peers < G, other=0)
        runs = tl.load(block + node * header_words + RECORDS, peers < G, other=0)
        records = tl.sum(runs)
        start = tl.sum(tl.where(peers < local_rank, runs, 0)) - records
        origin = moved(words, tl.load(table) + slot_lines.to(tl.int64) * distance)
        head, header = origin - head_words, block + rank * header_words
        for at in range(0, header_words, B):
            cell = at + lane
            copied = tl.where(cell == START, start, tl.load(header + cell, cell < header_words))
            tl.store(head + HEADERS + local_rank * header_words + cell, copied, cell < header_words)

        source = block + records_at + tl.load(header + START).to(tl.int64) * WORDS
        num_valid = head - records.to(tl.int64) * WORDS - 1
        arrival = tl.where(distance == 0, 0, N - 1 + distance)
        rows_done, records_done = tokens * 0, tokens * 0
        for first in range(0, tokens, B):
            token = (first + lane)[:, None]
            real, cells = token < tokens, token.to(tl.int64) * S + dst_index
            peer = tl.load(dst_ranks + cells, real & (dst_index < S), other=-1)
            hits = tl.load(rank_map.positions + peer, peer >= 0, other=-G) // G == distance
            # Triton 3.6 cannot compile a cumsum down a single column, so these are vectors.
            depth = tl.sum(hits.to(tl.int32), 1)
            carried = ((first + lane < tokens) & ((depth > 0) | (distance == 0))).to(tl.int32)
            comes = tl.sum((peer == rank).to(tl.int32), 1)
            row = (rows_done + tl.cumsum(carried) - 1)[:, None]
            number = (records_done + tl.cumsum(comes) - 1).to(tl.int64)[:, None]

            within = tl.sum((hits & (peer < rank)).to(tl.int32), 1, keep_dims=True)
            wanted = (comes > 0)[:, None] & (word < WORDS)
            record = tl.load(source + number * WORDS + word, wanted)
            record = tl.where(word == TOKEN, row, tl.where(word == DST_INDEX, within, record))
            tl.store(head + (start + number) * WORDS + word, record, wanted)

            if local_rank == 0:
                tl.store(num_valid - row, depth[:, None], (carried > 0)[:, None])
                lowest = tl.min(tl.where(hits, dst_index, SP), 1, keep_dims=True)
                leads = hits & (dst_index == lowest)
                mine = hits | ((distance == 0) & real & (dst_index < S) & (peer < 0))
                sent = tl.where(leads & (distance > 0), distance * round_size + row, -1)
                tl.store(maps.sent + cells, sent, mine)
                returned = tl.where(leads, arrival * round_size + row, -1)
                tl.store(maps.returned + cells, returned, mine)
            rows_done += tl.sum(carried)
            records_done += tl.sum(comes)

        if local_rank == 0:
            tl.store(head + MESSAGE_ROWS, rows_done)
            tl.store(head + MESSAGE_RECORDS, records)
            tl.store(maps.counts + 1 + distance, rows_done)
            lines = tl.cdiv(head_words + records * WORDS + rows_done, LINE_BITS // 32)
            tl.store(maps.header_bytes + distance, lines * (LINE_BITS // 8))
    if tl.program_id(0) == 0:
        tl.store(maps.counts, 0)


@checked
def pack_node_messages(
    dst_ranks: Tensor,
    block: Tensor,
    slots: MessageBanks,
    maps: NodeSendMaps,
    rank_map: RankMap,
    messages: NodeMessageLayout,
    limits: DeviceLimits,
) -> None:
    """Turns a round's routing block and `SendMaps.ranks` into the front of each node message."""
    config, words = messages.config, routing.record_words(messages.config)
    formats = config.round_size, routing.records_start(config), routing.header_words(config)
    sizes = [m for n in (messages.node_size, config.fanout, words) for m in (n, power_of_two(n))]
    operands = dst_ranks, block, slots.words, slots.table, maps, rank_map
    numbers = dst_ranks.shape[0], slots.lines, *formats
    constants = messages.nodes, *sizes, min(_CELLS // power_of_two(words), 128)
    launch(_pack_node_messages, limits, config.ranks, _WARPS, operands, numbers, constants)


@triton.jit(do_not_specialize=["head_at", "round_size", "record_words"])
def _unpack_node_messages(
    words: tl.tensor,
    table: tl.tensor,
    owners: tl.tensor,
    maps: NodeRecvMaps,
    head_at: tl.tensor,
    round_size: tl.tensor,
    record_words: tl.tensor,
    N: tl.constexpr,
    NP: tl.constexpr,
    FANOUT: tl.constexpr,
    FP: tl.constexpr,
    B: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    every, term = tl.arange(0, NP), tl.arange(0, FP)[None, :]
    lines = tl.load(table + tl.load(owners + every, every < N, other=0))
    counts = tl.load(moved(words, lines) + head_at + MESSAGE_ROWS, every < N, other=0)
    if tl.program_id(0) == 0:
        tl.store(maps.counts, 0)
        tl.store(maps.counts + 1, tl.sum(counts))
        tl.store(maps.counts + 2 + every, counts, every < N)
    if maps.num_valid is not None:
        for distance in range(tl.program_id(0), N, tl.num_programs(0)):
            head = moved(words, tl.load(table + tl.load(owners + distance))) + head_at
            num_valid = head - tl.load(head + MESSAGE_RECORDS).to(tl.int64) * record_words - 1
            count = tl.load(head + MESSAGE_ROWS)
            before = tl.sum(tl.where(every < distance, counts, 0))
            for first in range(0, count, B):
                row = (first + tl.arange(0, B))[:, None]
                item, real, place = before + row, row < count, distance * round_size + row
                tl.store(maps.num_valid + item, tl.load(num_valid - row, real), real)
                tl.store(maps.sums + item, place, real)
                cells = maps.terms + item * FANOUT + term
                tl.store(cells, place * FANOUT + term, real & (term < FANOUT))


@checked
def unpack_node_messages(
    received: RecvRouting,
    owners: Tensor,
    maps: NodeRecvMaps,
    messages: NodeMessageLayout,
    limits: DeviceLimits,
) -> None:
    """Fills a relay's maps from the node messages of `owners`, who are listed by distance."""
    nodes, fanout = messages.nodes, messages.fanout
    units = 1 if maps.num_valid is None else nodes
    operands = received.words, received.table, owners, maps
    numbers = received.records_at, messages.config.round_size, routing.record_words(messages.config)
    constants = nodes, power_of_two(nodes), fanout, power_of_two(fanout), 256
    launch(_unpack_node_messages, limits, units, _WARPS, operands, numbers, constants)
