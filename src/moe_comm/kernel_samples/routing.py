"""Samples for the kernels that read top-k ids on their owner."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moe_comm import reference_kernels
from moe_comm.formats import routing
from moe_comm.formats.config import EPConfig, ceil_div, power_of_two
from moe_comm.formats.maps import NOWHERE, SORTED_PARTS, Destinations, SendMaps, SortedIds
from moe_comm.formats.node_message import DirectPuts, NodeMessageLayout
from moe_comm.formats.placement import CHOICES, Replicas
from moe_comm.formats.routing import SendRouting
from moe_comm.formats.rows import Rows
from moe_comm.formats.spares import Costs, Fetch, Spares
from moe_comm.fp8_format import Cast
from moe_comm.kernel_samples.casts import global_scale_like, values_to_cast
from moe_comm.kernel_samples.draw import (
    Draw,
    blank,
    blank_like,
    filled,
    like,
    number_like,
    rows_for,
    status,
)
from moe_comm.kernel_samples.sample import Sample
from moe_comm.reference_kernels.addressing import words_at
from moe_comm.utils.device import DeviceLimits

__all__ = [
    "choose_replicas",
    *("compare_tags", "dispatch_layout", "histogram", "match_slots", "route", "route_and_pack"),
    *("sort_ids", "split_batch", "to_slots"),
]

_SLOTS = 2048  # In a sample's ids.
_LARGE_SLOTS = 8192  # In those of a batch that has a histogram.


def _tokens(config: EPConfig, slots: int = _SLOTS) -> int:
    """A count that leaves the last tile partly empty. Many ranks get fewer, to save memory."""
    return max(min(slots // power_of_two(config.top_k), 2**16 // config.ranks) - 3, 5)


def in_rounds(config: EPConfig, tokens: int) -> EPConfig:
    return replace(config, max_tokens=tokens, pipeline_depth=1, round_groups=1)


def _routed(
    draw: Draw, ids: Tensor, weights: Tensor | None, tokens: int, experts: int
) -> tuple[Tensor, Tensor | None]:
    """Ids, of which one is out of range, and their weights."""
    values = draw.ids(tokens, top_k := ids.shape[1], experts)
    values[-1, -1] = experts + 5
    return like(ids, values), like(weights, draw.quarters(tokens, top_k))


def send_maps(config: EPConfig, tokens: int, given: SendMaps | None = None) -> SendMaps:
    slots, new = (tokens, config.top_k), torch.int32
    optional = (None, None) if given is None else (blank_like(part, *slots) for part in given[3:])
    return SendMaps(
        blank(new, tokens, config.fanout), blank(new, tokens), blank(new, *slots), *optional
    )


def _pushed_block(draw: Draw, config: EPConfig, tokens: int, in_front: bool) -> SendRouting:
    """A place for each rank's header and records, or for those `in_front` of a node message."""
    words = NodeMessageLayout(config, 1).head_words + tokens * routing.record_words(config)
    lines = ceil_div(words, routing.LINE_WORDS) + 1
    memory = blank(torch.int32, (config.ranks * lines + 1) * routing.LINE_WORDS)
    return SendRouting(memory[:1], draw.table(config.ranks, lines).add_(lines * in_front))


def _forget_unused(
    block: SendRouting, maps: SendMaps, config: EPConfig, at: int, count: int
) -> None:
    """Nothing reads the place of a slot that goes elsewhere, or a weight if there are none."""
    size = routing.record_words(config)
    for lines in [0] if block.table is None else block.table.tolist():
        records = words_at(block.words, lines, at, count * size).view(count, size)
        local, place, weights = records[:, routing.SLOTS :].split(config.top_k, dim=1)
        place.masked_fill_(local < 0, 0)
        weights *= maps.slot_weights is not None


def histogram(
    draw: Draw, ids: Tensor, _: object, config: EPConfig, limits: DeviceLimits
) -> Iterator[Sample]:
    tokens = _tokens(config, _LARGE_SLOTS)
    config = in_rounds(config, tokens * 2 // 3)
    table = blank(torch.int32, *routing.histogram_shape(config, tokens))
    yield Sample((_routed(draw, ids, None, tokens, config.experts)[0], table, config, limits))


def route(
    draw: Draw,
    ids: Tensor,
    weights: Tensor | None,
    counted: Tensor | None,
    _round: int,
    block: SendRouting,
    maps: SendMaps,
    _status: object,
    config: EPConfig,
    limits: DeviceLimits,
    destinations: Destinations = NOWHERE,
) -> Iterator[Sample]:
    """A whole batch, and then a later round: of a large batch, or else an empty one."""
    tokens = _tokens(config, _SLOTS if counted is None else _LARGE_SLOTS)
    for round_ in range(2 if destinations.rows is None else 1):
        size = tokens * 2 // 3 if round_ and counted is not None else tokens
        small, table = in_rounds(config, size), None
        routed = _routed(draw, ids, weights, tokens, config.experts)
        if counted is not None:
            table = blank(torch.int32, *routing.histogram_shape(small, tokens))
            reference_kernels.histogram(routed[0], table, small, limits)
        own = SendRouting(blank(torch.int32, routing.block_words(small, size)))
        records = size * config.fanout
        if block.table is not None:
            own, records = _pushed_block(draw, small, size, False), size
        first_row = number_like(destinations.first_row, 40)
        to = Destinations(first_row, blank_like(destinations.rows, tokens, config.fanout))

        def forget(*args: Any, records: int = records) -> None:
            _forget_unused(args[4], args[5], config, args[4].records_at(config), records)

        written = own, send_maps(small, tokens, maps), status()
        yield Sample((*routed, table, round_, *written, small, limits, to), forget=forget)


def _choices_like(draw: Draw, choices: Tensor | None, config: EPConfig) -> tuple[Any, int]:
    """A placement's flattened choices, and the number of experts."""
    if choices is None:
        return None, config.experts
    cells = torch.Size(choices.shape).numel()
    return filled(draw.ints(0, config.experts, cells)), cells // CHOICES


def route_and_pack(
    draw: Draw,
    ids: Tensor,
    choices: Tensor | None,
    weights: Tensor | None,
    block: SendRouting,
    maps: SendMaps,
    puts: DirectPuts,
    _status: object,
    src: Rows,
    dst: Rows,
    cast: Cast | None,
    global_scale: Tensor | None,
    first_row: int | None,
    config: EPConfig,
    limits: DeviceLimits,
) -> Iterator[Sample]:
    direct, pushes = puts.distances is not None, first_row is not None
    width = src.data.shape[-1] * (config.ranks if pushes else 1)
    tokens = min(_tokens(config), config.round_size, rows_for(ceil_div(width, 64)))
    table, experts = _choices_like(draw, choices, config)
    routed, weighted = _routed(draw, ids, weights, tokens, experts)
    block, maps = _pushed_block(draw, config, tokens, direct), send_maps(config, tokens, maps)
    if direct:
        distances = filled(torch.arange(config.ranks).roll(config.rank), torch.int32)
        sizes = (1 + config.ranks,), (config.ranks,), maps.ranks.shape, maps.ranks.shape
        puts = DirectPuts(distances, *(blank(torch.int32, *size) for size in sizes))
    if first_row is not None:
        first_row = 0 if direct else number_like(first_row, 2)
    rows = draw.rows_like(src, tokens)
    for plane in rows[:2]:
        if plane is not None:
            values_to_cast(draw, plane) if cast else draw.fill(plane, 0, 100)
    places = draw.rows_like(dst, tokens + (first_row or 0), config.ranks if pushes else 2)

    def forget(*args: Any) -> None:
        at = block.records_at(config)
        if direct:
            at = -NodeMessageLayout(config, 1).head_words - tokens * routing.record_words(config)
        _forget_unused(args[3], args[4], config, at, tokens)

    given = routed, table, weighted, block, maps, puts, status(), rows, places, cast
    rest = global_scale_like(global_scale), first_row, config, limits
    yield Sample((*given, *rest), forget=forget)


def dispatch_layout(
    draw: Draw, ids: Tensor, _: object, per_rank: Tensor, per_expert: Tensor, limits: DeviceLimits
) -> Iterator[Sample]:
    tokens, (ranks,), (experts,) = 600, per_rank.shape, per_expert.shape
    totals = (filled(draw.ints(0, 9, count)) for count in (ranks, experts))
    routed = _routed(draw, ids, None, tokens, experts)[0]
    yield Sample((routed, blank(torch.uint8, tokens, ranks), *totals, limits))


def to_slots(
    draw: Draw,
    ids: Tensor,
    keep: Tensor | None,
    choices: Tensor,
    out: Tensor | None,
    per_expert: Tensor | None,
    per_slot: Tensor | None,
    config: EPConfig,
    limits: DeviceLimits,
) -> Iterator[Sample]:
    tokens, (table, experts) = _tokens(config, _LARGE_SLOTS), _choices_like(draw, choices, config)
    routed = _routed(draw, ids, None, tokens, experts)[0]
    given = routed, like(keep, draw.ints(0, 2, *routed.shape)), table.view(CHOICES, -1)
    counts = blank_like(per_expert, experts), blank_like(per_slot, config.experts)
    yield Sample((*given, blank_like(out, *routed.shape), *counts, config, limits))


def sort_ids(
    draw: Draw,
    ids: Tensor,
    weights: Tensor,
    out: SortedIds,
    counts: Tensor | None,
    seen: tuple[Tensor, ...],
    _status: object,
    limits: DeviceLimits,
) -> Iterator[Sample]:
    """A large batch has parts of several steps, and empty ones."""
    slots, top_k = 1100 if counts is None else 35_000, ids.shape[1]
    experts, size = out.ends.shape[0], (max(slots // top_k, 3), top_k)
    shapes = (experts,), (size[0] * top_k,), (2,), size[:1], size, size, size
    written = SortedIds._make(blank_like(part, *n) for part, n in zip(out, shapes, strict=True))
    given = *_routed(draw, ids, weights, size[0], experts), written
    scratch = blank_like(counts, 2 * SORTED_PARTS, experts)
    yield Sample(
        (*given, scratch, tuple(blank(torch.int64, experts) for _ in seen), status(), limits),
        forget=None if counts is None else lambda *args: args[3].zero_(),
    )


def split_batch(
    draw: Draw,
    _counts: object,
    _replicas: object,
    choices: Tensor,
    config: EPConfig,
    limits: DeviceLimits,
) -> Iterator[Sample]:
    """Rounding may move a token to another replica, so only each choice's expert is compared."""
    experts = choices.shape[1]
    spares = draw.ints(-1, experts, config.experts - experts)
    placement = torch.cat([torch.arange(experts), spares])[draw.order(config.experts)]
    nodes = [range(half, config.ranks, 2) for half in range(min(config.ranks, 2))]
    replicas = Replicas.of(placement.tolist(), config, nodes)

    def forget(_counts: object, _replicas: object, chosen: Tensor, *_: object) -> None:
        chosen[:] = placement[chosen.clamp(0, config.experts - 1)].where(chosen >= 0, -1)

    counts, written = (
        filled(draw.ints(0, 99, config.ranks, experts)),
        blank_like(choices, *choices.shape),
    )
    yield Sample((counts, replicas, written.fill_(-1), config, limits), forget=forget)


def choose_replicas(
    draw: Draw,
    _counts: object,
    nodes: Tensor | None,
    choices: Tensor,
    fetch: Tensor,
    spares: Spares,
    _costs: Costs,
    config: EPConfig,
    limits: DeviceLimits,
) -> Iterator[Sample]:
    """A few busy experts, and then one so busy that its rank runs out of sends."""
    for sends, steep in (spares.total, 3), (2, 9):
        skew = 1 + draw.ints(0, 4, spares.experts) ** 2 * (draw.ints(0, steep, spares.experts) == 0)
        skew[draw.ints(0, spares.experts, 1)] *= steep
        counts = filled(draw.ints(0, 999, spares.ranks, spares.experts) * skew)
        where = None if nodes is None else filled(draw.ints(0, 2, spares.ranks))
        outs = (
            blank_like(choices, *choices.shape),
            blank_like(fetch, Fetch.words(spares.most, sends)),
        )
        yield Sample((counts, where, *outs, spares, Costs(32, 96), config, limits))


def match_slots(
    draw: Draw,
    ids: Tensor,
    weights: Tensor,
    maps: SendMaps,
    _ranks: object,
    _weights: object,
    _status: object,
    config: EPConfig,
    limits: DeviceLimits,
    skip_wait: bool = False,
) -> Iterator[Sample]:
    size = (tokens := _tokens(config)), config.top_k
    sent, maps = draw.ids(*size, config.experts), send_maps(config, tokens, maps)
    maps.slot_ranks.copy_(draw.ints(0, config.ranks, *size).where(sent >= 0, -1))
    maps = maps._replace(slot_ids=filled(sent.where(sent >= 0, config.experts)))
    given = draw.some_missing(sent)
    given[::3], given[-1, -1] = given[::3].flip(1), config.experts
    written = blank(torch.int32, *size), blank(torch.float32, *size), status()
    routed = like(ids, given), like(weights, draw.quarters(*size))
    args = *routed, maps, *written, config, limits, skip_wait
    # Any bad id may be the one shown.
    yield Sample(args, forget=lambda *args: args[5].clamp_(max=1))


def compare_tags(
    draw: Draw, words: Tensor, _own: int, _backward: bool, _status: object, limits: DeviceLimits
) -> Iterator[Sample]:
    for backward, odd in (False, 2**24), (True, 2**24), (False, 9):
        said = blank(torch.int32, 300, number_like(words.stride(0), 2))[:, 0].fill_(2**21 + 5)
        said[1 if backward else int(draw.ints(2, 300))] += odd
        yield Sample((said, 1, backward, status(), limits))
