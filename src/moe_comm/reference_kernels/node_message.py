import torch
from torch import Tensor

from moe_comm.formats import routing
from moe_comm.formats.config import round_up
from moe_comm.formats.maps import NodeRecvMaps, NodeSendMaps
from moe_comm.formats.node_message import (
    HEADERS,
    RECORDS,
    ROWS,
    MessageBanks,
    NodeMessageLayout,
    RankMap,
)
from moe_comm.formats.routing import RecvRouting
from moe_comm.formats.rows import LINE
from moe_comm.reference_kernels.addressing import words_at
from moe_comm.utils.device import DeviceLimits


def pack_node_messages(
    dst_ranks: Tensor,
    block: Tensor,
    slots: MessageBanks,
    maps: NodeSendMaps,
    rank_map: RankMap,
    messages: NodeMessageLayout,
    limits: DeviceLimits,
) -> None:
    config, size = messages.config, routing.record_words(messages.config)
    headers = block[: config.ranks * routing.header_words(config)].view(config.ranks, -1)
    distances = torch.where(dst_ranks < 0, -1, rank_map.positions[dst_ranks] // messages.node_size)
    maps.counts[0], maps.sent[:], maps.returned[:] = 0, -1, -1
    for distance, node in enumerate(rank_map.ranks.view(-1, messages.node_size)):
        hits = distances == distance
        carried = hits.any(1) | (distance == 0)
        rows, within = carried.cumsum(0) - 1, hits.cumsum(1) - 1
        token, dst_index = (hits & (within == 0)).nonzero(as_tuple=True)
        first = messages.arrival_slot(distance) * config.round_size
        maps.returned[token, dst_index] = (first + rows[token]).int()
        if distance:
            maps.sent[token, dst_index] = (distance * config.round_size + rows[token]).int()

        own_headers, all_records = headers[node], block[routing.records_start(config) :]
        runs = own_headers[:, [routing.START, routing.RECORDS]]
        records = torch.cat([all_records[at * size :][: n * size] for at, n in runs.tolist()])
        records = records.view(-1, size)
        token, dst_index = records[:, routing.TOKEN].long(), records[:, routing.DST_INDEX].long()
        records[:, routing.TOKEN] = rows[token]
        records[:, routing.DST_INDEX] = within[token, dst_index]
        own_headers[:, routing.START] = runs[:, 1].cumsum(0) - runs[:, 1] - len(records)
        head = torch.cat([block.new_zeros(HEADERS), own_headers.flatten()])
        head[ROWS], head[RECORDS] = carried.sum(), len(records)
        front = torch.cat([hits.sum(1)[carried].flip(0), records.flatten(), head])
        origin = slots.table[0] + distance * slots.lines
        words_at(slots.words, origin, -len(front), len(front))[:] = front
        maps.counts[1 + distance] = head[ROWS]
        maps.header_bytes[distance] = round_up(4 * len(front), LINE)


def unpack_node_messages(
    received: RecvRouting,
    owners: Tensor,
    maps: NodeRecvMaps,
    messages: NodeMessageLayout,
    limits: DeviceLimits,
) -> None:
    counts, num_valid, terms, sums = maps
    done, size = 0, routing.record_words(messages.config)
    for distance, origin in enumerate(received.table[owners]):
        head = words_at(received.words, origin, received.records_at, HEADERS)
        count, records = int(head[ROWS]), int(head[RECORDS])
        counts[2 + distance], items = count, slice(done, done + count)
        if num_valid is not None and terms is not None and sums is not None:
            start = received.records_at - records * size - count
            num_valid[items] = words_at(received.words, origin, start, count).flip(0)
            sums[items] = torch.arange(count) + distance * messages.config.round_size
            terms[items] = sums[items, None] * messages.fanout + torch.arange(messages.fanout)
        done += count
    counts[0], counts[1] = 0, done
