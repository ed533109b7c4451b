"""Samples for the kernels that copy and add rows by a plan's maps."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from moe_comm.formats.config import ceil_div
from moe_comm.formats.experts import RowWeights
from moe_comm.formats.maps import RecvMaps
from moe_comm.formats.rows import LINE, Rows, Span, Terms
from moe_comm.formats.waves import MOST_CUTS, SORTED_TOGETHER, Cuts
from moe_comm.kernel_samples.draw import (
    PEERS,
    Draw,
    blank,
    blank_like,
    filled,
    laid_like,
    like,
    misalignment,
    rows_for,
    shape_like,
    strided,
)
from moe_comm.kernel_samples.sample import Sample
from moe_comm.utils.device import DeviceLimits

__all__ = [
    *("combine_backward", "cut_waves", "permute", "reduce", "row_weights", "scatter_by_topk"),
    *("send_row_indices", "sort_by_wave", "zero_gaps"),
]


def _span_like(span: Span, items: int) -> Span:
    if span.bounds is None:
        return Span(items)
    return Span(items, filled(torch.tensor([0, 1, items - 1]), torch.int32), 1)


def _recv_maps(draw: Draw, given: RecvMaps, items: int) -> RecvMaps:
    """Those of two rounds, whose rows are below `items` times the fan-out."""
    fan = given.rows.shape[1]
    num_valid = draw.ints(1, fan + 1, items)
    rows = draw.some_missing(draw.order(items * fan)).view(items, fan)
    rows = rows.where(torch.arange(fan) < num_valid[:, None], -1)
    slots, bounds = draw.normal(items, fan).argsort(1), torch.tensor([0, 1, items - 1])
    per_token = draw.ints(0, PEERS, items), *(draw.order(items) for _ in range(3)), num_valid
    maps = [filled(part, torch.int32) for part in (bounds, *per_token, rows, slots)]
    weights = None if given.weights is None else filled(draw.quarters(items, fan))
    return RecvMaps._make((*maps, weights))


def _values_like(draw: Draw, tensor: Tensor | None, rows: int) -> Any:
    """Small integers, whose sums and products are exact."""
    if tensor is None:
        return None
    return draw.fill(laid_like(tensor, (*shape_like(tensor, rows), tensor.shape[-1])), -4, 5)


def permute(
    draw: Draw,
    src: Rows,
    dst: Rows,
    span: Span,
    fan: int,
    limits: DeviceLimits,
    skip_wait: bool = False,
    src_fan: int = 1,
) -> Iterator[Sample]:
    items = rows_for(src.data.shape[-1] * ceil_div(fan * src_fan, 4))
    source = draw.rows_like(src, items * src_fan)
    for plane in source[:2]:
        if plane is not None:
            draw.fill(plane, 0, 70)
    place = draw.rows_like(dst, items * fan)
    yield Sample((source, place, _span_like(span, items), fan, limits, skip_wait, src_fan))


def reduce(
    draw: Draw, src: Rows, dst: Rows, span: Span, fan: int, terms: Terms, limits: DeviceLimits
) -> Iterator[Sample]:
    items = rows_for(src.data.shape[-1] * ceil_div(fan, 4))
    source = draw.rows_like(src, items * fan)
    if source.scales is None:
        draw.fill(source.data, -8, 9)
    else:  # Values from 1 to 15, and scales of 1 and 2, or their exponents in each byte.
        draw.fill(source.data, 0x38, 0x58)
        if source.scales.dtype == torch.int32:
            draw.fill_bytes(source.scales, 127, 129)
        else:
            draw.fill(source.scales, 1, 3)
    own = Terms(
        None if terms.num_valid is None else filled(draw.ints(0, fan + 1, items)),
        None if terms.weights is None else filled(draw.quarters(items, fan)),
        None if terms.ranks is None else filled(draw.ints(-1, 5, items, fan)),
        None if terms.silent is None else filled(torch.tensor([0, 0, 1, 0, 0])),
        tuple(_values_like(draw, bias, items) for bias in terms.biases),
        terms.scale,
    )
    place = draw.rows_like(dst, items)
    yield Sample((source, place, _span_like(span, items), fan, own, limits), rounds=True)


def scatter_by_topk(
    draw: Draw, y: Tensor, dst: Rows, maps: RecvMaps, span: Span, limits: DeviceLimits
) -> Iterator[Sample]:
    """The stride of `dst` is compiled in."""
    fan, width, stride = maps.rows.shape[1], y.shape[-1], dst.data.stride(0)
    items = rows_for(stride * ceil_div(fan, 4))
    own, lines = _recv_maps(draw, maps, items), ceil_div(items * fan * stride * y.itemsize, LINE)
    spare = (PEERS - 1) * lines * LINE
    data = strided(y.dtype, (items * fan, width), (stride, 1), misalignment(dst.data), spare)
    table = None if dst.table is None else draw.table(PEERS, lines)
    place = Rows(data, None, own.tokens, table, None if dst.peers is None else own.owners)
    yield Sample(
        (_values_like(draw, y, items * fan), place, own, Span(items, own.bounds, 1), limits)
    )


def send_row_indices(
    draw: Draw,
    maps: RecvMaps,
    _first_row: int,
    inbox: Tensor,
    _table: object,
    _span: Span,
    limits: DeviceLimits,
) -> Iterator[Sample]:
    items, width = rows_for(16 * maps.rows.shape[1]), inbox.shape[1]
    own, lines = _recv_maps(draw, maps, items), ceil_div(4 * items * width, LINE)
    place = strided(torch.int32, (items, width), (width, 1), 0, (PEERS - 1) * lines * LINE)
    yield Sample((own, 11, place, draw.table(PEERS, lines), Span(items, own.bounds, 1), limits))


def zero_gaps(
    draw: Draw, rows: Tensor, _counts: object, _ends: object, _align: int, limits: DeviceLimits
) -> Iterator[Sample]:
    counts = draw.ints(0, 20, ceil_div(rows_for(rows.shape[-1]), 14) + 2)
    ends = (counts + -counts % 8).cumsum(0)
    batch = like(rows, draw.ints(1, 9, int(ends[-1]) + 1, rows.shape[-1]))
    yield Sample((batch, filled(counts), filled(ends, torch.int32), 8, limits))


def combine_backward(
    draw: Draw,
    grads: Tensor,
    y: Tensor | None,
    dots: Tensor | None,
    maps: RecvMaps,
    scale: float,
    limits: DeviceLimits,
) -> Iterator[Sample]:
    fan = maps.rows.shape[1]
    items = rows_for(grads.shape[-1] * ceil_div(fan, 4))
    rows = (_values_like(draw, tensor, items * fan) for tensor in (grads, y))
    args = *rows, blank_like(dots, items, fan), _recv_maps(draw, maps, items), scale, limits
    yield Sample(args, rounds=True)


def row_weights(
    draw: Draw, maps: RecvMaps, _out: object, limits: DeviceLimits, sources: Tensor | None = None
) -> Iterator[Sample]:
    items, fan = rows_for(8 * maps.rows.shape[1]), maps.rows.shape[1]
    per_row = (blank(dtype, items * fan) for dtype in (torch.float32, torch.int64))
    out = RowWeights._make((*per_row, blank(torch.float32, items, fan)))
    yield Sample((_recv_maps(draw, maps, items), out, limits, blank_like(sources, items * fan)))


def cut_waves(
    draw: Draw,
    ends: Tensor,
    _round: int,
    _wanted: object,
    _cuts: object,
    _edges: object,
    limits: DeviceLimits,
) -> Iterator[Sample]:
    experts = ends.shape[1]
    for round_, pulled, pushed in (0, 3, 2), (1, 0, 4), (1, 0, 0):
        counts = draw.ints(-300, 2000, 2 * experts).clamp(min=0)
        own = filled(counts.cumsum(0).view(2, experts), torch.int32)
        shares = filled(draw.ints(0, experts + 1, 5).sort().values)
        written = blank(torch.int32, 7), blank(torch.int32, 5)
        yield Sample(
            (own, round_, Cuts(shares, pulled, pushed, experts // 2, 3, 14), *written, limits)
        )


def sort_by_wave(
    draw: Draw,
    maps: RecvMaps,
    _span: Span,
    _edges: object,
    by_last: bool,
    _out: object,
    _totals: object,
    limits: DeviceLimits,
) -> Iterator[Sample]:
    items, fan = 6 * SORTED_TOGETHER + 9, maps.rows.shape[1]
    own, waves = _recv_maps(draw, maps, items), MOST_CUTS + 1
    edges = filled(draw.ints(0, items * fan, 4).sort().values)
    likes: Any = own[1:]
    out = RecvMaps(blank(torch.int32, waves + 1), *(blank_like(t, *t.shape) for t in likes))
    args = own, Span(items, own.bounds, 1), edges, by_last, out, blank(torch.int32, 7 * waves)
    yield Sample((*args, limits), forget=lambda *given: given[-2].zero_())
