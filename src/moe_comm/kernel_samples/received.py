"""Samples for the kernels that read routing on an expert rank or a relay."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moe_comm import reference_kernels
from moe_comm.formats import routing
from moe_comm.formats.config import EPConfig, ceil_div, power_of_two
from moe_comm.formats.maps import BatchLayout, KeptMeta, NodeRecvMaps, NodeSendMaps, RecvMaps
from moe_comm.formats.node_message import MessageBanks, NodeMessageLayout, RankMap
from moe_comm.formats.routing import RecvRouting, SendRouting
from moe_comm.formats.rows import LINE, Span
from moe_comm.formats.waves import RoundOrder
from moe_comm.kernel_samples.draw import Draw, blank, blank_like, filled, status
from moe_comm.kernel_samples.routing import in_rounds, send_maps
from moe_comm.kernel_samples.sample import Sample
from moe_comm.plan import BatchMeta
from moe_comm.reference_kernels.route import places_of
from moe_comm.utils.device import DeviceLimits

__all__ = [
    "build_recv_maps",
    "count_round",
    "pack_node_messages",
    "recv_counts",
    "unpack_node_messages",
]

_OWNERS = 5  # That send tokens. The others send only a header.
_SLOTS = 2500  # From each, at most: a little over the largest tile.


def _received(
    draw: Draw, config: EPConfig, fanout: int, most: int, earlier: int, placed: Tensor | None = None
) -> tuple[RecvRouting, int]:
    """A round of up to `most` tokens from each owner, after `earlier` ones. Also its size.

    `placed`, `[R, L]`, has the rows of the earlier rounds, which a record's places count too.
    """
    local, top_k, size = config.local_experts, config.top_k, routing.record_words(config)
    header_at, records_at = 3, 3 + routing.header_words(config)
    lines = ceil_div(records_at + (most + 2) * size, routing.LINE_WORDS)
    owners = {0, config.ranks - 1, *draw.order(config.ranks)[: _OWNERS - 2].tolist()}
    blocks = blank(torch.int32, 1 + len(owners), lines * routing.LINE_WORDS)
    blocks[:, header_at:records_at] = 0
    table, total = blank(torch.int64, config.ranks).zero_(), 0
    for number, owner in enumerate(sorted(owners), 1):
        count, table[owner] = most if number == 1 else int(draw.ints(0, most + 1)), number * lines
        experts, total = draw.ids(count, top_k, local), total + count
        records = blocks[number, records_at + 2 * size :][: count * size].view(count, size)
        records[:, : routing.SLOTS] = draw.ints(0, 999, count, routing.SLOTS)
        weights = draw.quarters(count, top_k).view(torch.int32)
        places = places_of(experts) + (0 if placed is None else placed[owner, experts.clamp(0)])
        records[:, routing.SLOTS :] = torch.cat([experts, places, weights], 1)
        header = blocks[number, header_at:records_at]
        header[: routing.COUNTS] = torch.tensor([2, count, earlier, earlier + count, 9 + owner])
        header[routing.COUNTS :] = experts[experts >= 0].bincount(minlength=local)
    return RecvRouting(blocks.view(-1), table, header_at, records_at, fanout), total


def _most(config: EPConfig) -> int:
    return _SLOTS // power_of_two(config.top_k)


def recv_counts(
    draw: Draw,
    received: RecvRouting,
    _align: int,
    _sizes: object,
    config: EPConfig,
    limits: DeviceLimits,
) -> Iterator[Sample]:
    config = replace(config, rank=0)  # It has the most experts.
    arrived, _ = _received(draw, config, received.fanout, _most(config), 0)
    yield Sample((arrived, 4, blank(torch.int64, 3 + config.local_experts), config, limits))


def count_round(
    draw: Draw,
    received: RecvRouting,
    _round: int,
    _counts: object,
    config: EPConfig,
    limits: DeviceLimits,
) -> Iterator[Sample]:
    config = replace(config, rank=0)
    for round_ in 0, 1:
        arrived, _ = _received(draw, config, received.fanout, 4 * _most(config), 0)
        counts = filled(draw.ints(0, 9, 2, config.ranks, config.local_experts))
        yield Sample((arrived, round_, counts, config, limits))


def build_recv_maps(
    draw: Draw,
    received: RecvRouting,
    maps: RecvMaps,
    meta: BatchMeta,
    kept: KeptMeta,
    batch: BatchLayout,
    _span: Span,
    _seen: object,
    _status: object,
    config: EPConfig,
    limits: DeviceLimits,
    order: RoundOrder | None = None,
    sources: Tensor | None = None,
) -> Iterator[Sample]:
    """With rows to spare, with too few, and a later round."""
    config, (layout, _, _, pitch) = replace(config, rank=0), batch
    local, top_k, align = config.local_experts, config.top_k, 4 if layout == "expert" else 1
    for round_, share in (0, 1.0), (0, 0.4), (1, 1.0):
        earlier = round_ * min(2, pitch - 1 if pitch else 2)
        most = min(_most(config), pitch - earlier if pitch else _SLOTS)
        counts = filled(draw.ints(0, 2, 2, config.ranks, local))
        before = counts.sum(0) if round_ and order is not None else None
        arrived, tokens = _received(draw, config, received.fanout, most, earlier, before)
        rows = {"rank": tokens + 20, "expert": tokens * top_k + align * local}.get(layout)
        rows = config.ranks * pitch or int(share * (rows or tokens * top_k // local + 9))
        rows += 0 if before is None else int(before.sum())
        room, fan = tokens + 7, 1 if layout == "rank" else top_k
        per_token = (blank_like(part, room) for part in maps[1:6])
        entries = (blank_like(part, room, fan) for part in maps[6:])
        own = RecvMaps(blank(torch.int32, 3).fill_(7), *per_token, *entries)
        sizes = (local,), (config.ranks if layout == "rank" else local,), (rows, top_k)
        public, private = (
            [blank_like(part, *size) for part, size in zip(of[:4], (*sizes, sizes[2]), strict=True)]
            for of in (meta, kept)
        )
        written = own, BatchMeta._make(public), KeptMeta._make([*private, blank(torch.int32, 1)])
        placed = BatchLayout(layout, align, rows, pitch), Span(tokens, None, round_)
        if round_:  # The first round has blanked the spare rows.
            for copy in public, private:
                for part, value in zip(copy[2:], (-1, 0), strict=True):
                    if part is not None:
                        part.fill_(value)
        totals = blank(torch.int64, local), status()
        if order is not None:
            reference_kernels.count_round(arrived, round_, counts, config, limits)
            order = RoundOrder(counts, blank(torch.int32, local))
        rest = config, limits, order, blank_like(sources, rows)
        yield Sample((arrived, *written, *placed, *totals, *rest))


def _packed(draw: Draw, messages: NodeMessageLayout, limits: DeviceLimits) -> tuple[Any, ...]:
    """The arguments of `pack_node_messages`."""
    tokens = min(max(2048 // power_of_two(messages.config.top_k), 40), 150)
    config, nodes = in_rounds(messages.config, tokens + 3), messages.nodes
    messages, maps = messages._replace(config=config), send_maps(config, tokens)
    block = blank(torch.int32, routing.block_words(config, config.round_size))
    ids = draw.ids(tokens, config.top_k, config.experts)
    reference_kernels.route(ids, None, None, 0, SendRouting(block), maps, status(), config, limits)
    lines = messages.front_room // LINE
    words = blank(torch.int32, (nodes * lines + 1) * routing.LINE_WORDS)[:1]
    sizes = (1 + nodes,), (nodes,), maps.ranks.shape, maps.ranks.shape
    sent = NodeSendMaps(*(blank(torch.int32, *size) for size in sizes))
    members = tuple(tuple(range(node, config.ranks, nodes)) for node in range(nodes))
    rank_map = RankMap.of(members, config.rank, torch.device("cpu"))
    slots = MessageBanks(words, filled(torch.tensor([lines])), lines)
    return maps.ranks, block, slots, sent, rank_map, messages, limits


def pack_node_messages(draw: Draw, *given: Any) -> Iterator[Sample]:
    yield Sample(_packed(draw, *given[-2:]))


def unpack_node_messages(
    draw: Draw,
    _received: object,
    _owners: object,
    maps: NodeRecvMaps,
    messages: NodeMessageLayout,
    limits: DeviceLimits,
) -> Iterator[Sample]:
    """A rank's own messages stand in for those that arrive."""
    packed = _packed(draw, messages, limits)
    reference_kernels.pack_node_messages(*packed)
    slots, messages, nodes = packed[2], packed[5], messages.nodes
    table = filled((torch.arange(nodes) + 1) * slots.lines)
    arrived, most = (
        RecvRouting(slots.words, table, 0, -messages.head_words, 0),
        nodes * len(packed[0]),
    )
    sizes = (2 + nodes,), (most,), (most, messages.fanout), (most,)
    written = NodeRecvMaps(*(blank_like(t, *size) for t, size in zip(maps, sizes, strict=True)))
    yield Sample((arrived, filled(draw.order(nodes)), written, messages, limits))
