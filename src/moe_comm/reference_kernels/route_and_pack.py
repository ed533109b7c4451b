from typing import Any

import torch
from torch import Tensor

from moe_comm.formats import node_message, routing
from moe_comm.formats.config import EPConfig, round_up
from moe_comm.formats.maps import Destinations, SendMaps
from moe_comm.formats.node_message import DirectPuts, NodeMessageLayout
from moe_comm.formats.routing import SendRouting
from moe_comm.formats.rows import LINE, Rows, Span
from moe_comm.fp8_format import Cast
from moe_comm.reference_kernels.addressing import words_at
from moe_comm.reference_kernels.block_quant import encode_blocks
from moe_comm.reference_kernels.permute import permute
from moe_comm.reference_kernels.placement import slots_of
from moe_comm.reference_kernels.quant import encode
from moe_comm.reference_kernels.route import route
from moe_comm.utils.device import DeviceLimits


def _write_messages(
    routed: Tensor, block: SendRouting, puts: Any, ranks: Tensor, rows: Tensor, config: EPConfig
) -> None:
    """Moves a block of routing to the front of each rank's message, and fills in the maps."""
    size, head_words = routing.record_words(config), NodeMessageLayout(config, 1).head_words
    headers = routed[: config.ranks * routing.header_words(config)].view(config.ranks, -1)
    rows[:] = torch.where(ranks == config.rank, torch.arange(len(rows))[:, None], rows)
    first_rows = puts.distances[ranks] * config.round_size
    remote = (ranks >= 0) & (ranks != config.rank)
    puts.counts[0], puts.sent[:] = 0, torch.where(remote, first_rows + rows, -1)
    puts.returned[:] = torch.where(remote, puts.sent + (config.ranks - 1) * config.round_size, rows)
    assert block.table is not None
    for rank, (header, distance) in enumerate(zip(headers, puts.distances.tolist(), strict=True)):
        start, count = header[[routing.START, routing.RECORDS]].tolist()
        records = routed[routing.records_start(config) + start * size :][: count * size]
        records.view(-1, size)[:, routing.TOKEN] = rows[ranks == rank]
        records.view(-1, size)[:, routing.DST_INDEX] = 0
        head = routed.new_zeros(node_message.HEADERS)
        head[node_message.ROWS] = puts.counts[1 + distance] = count if distance else len(rows)
        head[node_message.RECORDS], header[routing.START] = count, -count
        used = routing.COUNTS + config.first_expert(rank + 1) - config.first_expert(rank)
        front, words = torch.cat([records, head, header[:used]]), len(records) + head_words
        words_at(block.words, block.table[rank], -words, len(front))[:] = front
        puts.header_bytes[distance] = round_up(4 * words, LINE)


def route_and_pack(
    ids: Tensor,
    choices: Tensor | None,
    weights: Tensor | None,
    block: SendRouting,
    maps: SendMaps,
    puts: DirectPuts,
    status: Tensor,
    src: Rows,
    dst: Rows,
    cast: Cast | None,
    global_scale: Tensor | None,
    first_row: int | None,
    config: EPConfig,
    limits: DeviceLimits,
) -> None:
    ids = ids if choices is None else slots_of(ids, choices, config)
    to = Destinations(first_row or 0, places := torch.full_like(maps.ranks, -1))
    if puts.distances is None:
        route(ids, weights, None, 0, block, maps, status, config, limits, to)
    else:
        routed = block.words.new_zeros(routing.block_words(config, config.round_size))
        route(ids, weights, None, 0, SendRouting(routed), maps, status, config, limits, to)
        _write_messages(routed, block, puts, maps.ranks, places, config)
    if first_row is not None:
        dst = dst._replace(row_map=places, peers=maps.ranks)
    if len(ids):
        if cast in ("mxfp8", "nvfp4"):
            src = Rows(*encode_blocks(src.data, cast, global_scale, status))
        elif cast:
            src = Rows(*encode(src.data, cast))
        permute(src, dst, Span(len(ids)), 1 if first_row is None else config.fanout, limits)
