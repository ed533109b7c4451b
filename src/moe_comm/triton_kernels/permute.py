"""Copying rows by a map, and the small jobs of the same kind."""

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.formats.config import ceil_div, power_of_two
from moe_comm.formats.maps import RecvMaps
from moe_comm.formats.rows import Rows, Span
from moe_comm.triton_kernels.addressing import (
    Plane,
    cells,
    locate,
    moved,
    my_share,
    my_tiles,
    plane,
    span_limits,
    tile_of,
)
from moe_comm.triton_kernels.launch import Tile, Tiling, checked, launch, pdl_finish, pdl_wait
from moe_comm.utils.device import DeviceLimits

SM_LIMITED = Tiling(warps=32, bytes_per_thread=64, widest=1024)
WHOLE_GPU = Tiling(warps=4, bytes_per_thread=32, widest=1024)


def _tile(tensor: Tensor, limits: DeviceLimits) -> Tile:
    return (SM_LIMITED if limits.sm_limited else WHOLE_GPU).tile(tensor.shape[-1], tensor.itemsize)


@triton.jit(do_not_specialize=["most", "round_"])
def _permute(
    src: Plane,
    dst: Plane,
    bounds: tl.tensor,
    most: tl.tensor,
    round_: tl.tensor,
    FAN: tl.constexpr,
    SRC_FAN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    SKIP_WAIT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL, SKIP_WAIT)
    begin, end = span_limits(most, bounds, round_)
    first, last = my_tiles(end - begin, WIDTH, ROWS, COLS)
    for unit in range(first, last):
        items, first_col = tile_of(unit, begin, WIDTH, ROWS, COLS)
        cols = first_col + tl.arange(0, COLS)
        inside = (cols < WIDTH)[None, :]
        source, readable = locate(src, items * SRC_FAN, items < end)
        values = tl.load(cells(src, source, cols), readable[:, None] & inside, other=0)
        for copy in range(FAN):
            place, writable = locate(dst, items * FAN + copy, items < end)
            tl.store(cells(dst, place, cols), values, writable[:, None] & inside)
    pdl_finish(USE_PDL, SKIP_WAIT)


@checked
def permute(
    src: Rows,
    dst: Rows,
    span: Span,
    fan: int,
    limits: DeviceLimits,
    skip_wait: bool = False,
    src_fan: int = 1,
) -> None:
    """Copies each item's row of `src` to its `fan` rows of `dst`, scales included.

    If an item has `src_fan` rows of `src`, it is the first that is copied.
    """
    for source, place in (src.data, dst.data), (src.scales, dst.scales):
        if source is not None and place is not None:
            width, tile = source.shape[-1], _tile(source, limits)
            units = tile.units(span.most, width)
            operands = plane(source, src), plane(place, dst), span.bounds
            numbers = span.most, span.round
            constants = fan, src_fan, width, tile.rows, tile.cols, skip_wait
            launch(_permute, limits, units, tile.warps, operands, numbers, constants)


@triton.jit(do_not_specialize=["most", "round_"])
def _scatter_by_topk(
    src: Plane,
    dst: Plane,
    maps: RecvMaps,
    most: tl.tensor,
    round_: tl.tensor,
    FAN: tl.constexpr,
    PITCH: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    begin, end = span_limits(most, maps.bounds, round_)
    first, last = my_tiles(end - begin, WIDTH, ROWS, COLS)
    for unit in range(first, last):
        items, first_col = tile_of(unit, begin, WIDTH, ROWS, COLS)
        cols = first_col + tl.arange(0, COLS)
        inside = (cols < WIDTH)[None, :]
        depth = tl.load(maps.num_valid + items, items < end, other=0)
        place, _ = locate(dst, items, items < end)
        for entry in range(tl.max(depth)):
            used = entry < depth
            source, found = locate(src, items * FAN + entry, used)
            slot = tl.load(maps.slots + items * FAN + entry, used, other=0).to(tl.int64)
            values = tl.load(cells(src, source, cols), found[:, None] & inside, other=0)
            tl.store(cells(dst, place + slot * PITCH, cols), values, used[:, None] & inside)


@checked
def scatter_by_topk(y: Tensor, dst: Rows, maps: RecvMaps, span: Span, limits: DeviceLimits) -> None:
    """Copies each of an item's rows of `y` to row `K * row_map[item] + slot` of `dst`."""
    fan, width, tile = maps.rows.shape[1], y.shape[-1], _tile(y, limits)
    units = tile.units(span.most, width)
    operands = plane(y, Rows(y, row_map=maps.rows)), plane(dst.data[::fan], dst), maps
    numbers = span.most, span.round
    constants = fan, dst.data.stride(0), width, tile.rows, tile.cols
    launch(_scatter_by_topk, limits, units, tile.warps, operands, numbers, constants)


@triton.jit(do_not_specialize=["experts", "gap"])
def _zero_gaps(
    dst: Plane,
    counts: tl.tensor,
    ends: tl.tensor,
    experts: tl.tensor,
    gap: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    first, last = my_tiles(experts * gap, WIDTH, ROWS, COLS)
    for unit in range(first, last):
        items, first_col = tile_of(unit, 0, WIDTH, ROWS, COLS)
        cols = first_col + tl.arange(0, COLS)
        expert = items.to(tl.int32) // gap
        real = expert < experts
        start = tl.load(ends + expert - 1, real & (expert > 0), other=0)
        row = start + tl.load(counts + expert, real, other=0) + items.to(tl.int32) % gap
        place, writable = locate(dst, row, row < tl.load(ends + expert, real, other=0))
        tl.store(cells(dst, place, cols), 0, writable[:, None] & (cols < WIDTH)[None, :])


@checked
def zero_gaps(rows: Tensor, counts: Tensor, ends: Tensor, align: int, limits: DeviceLimits) -> None:
    """Zeroes the padding after each expert's rows."""
    experts, width, tile = counts.shape[0], rows.shape[-1], _tile(rows, limits)
    units = tile.units(experts * (align - 1), width)
    operands = plane(rows), counts, ends
    constants = width, tile.rows, tile.cols
    launch(_zero_gaps, limits, units, tile.warps, operands, (experts, align - 1), constants)


@triton.jit(do_not_specialize=["most", "round_", "first_row"])
def _send_row_indices(
    maps: RecvMaps,
    inbox: tl.tensor,
    table: tl.tensor,
    first_row: tl.tensor,
    most: tl.tensor,
    round_: tl.tensor,
    FAN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    begin, end = span_limits(most, maps.bounds, round_)
    first, last = my_share(tl.cdiv(end - begin, ROWS))
    entry = tl.arange(0, COLS)[None, :]
    for unit in range(first, last):
        item = (begin + unit * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        real = item < end
        inside = real & (entry < FAN)
        row = tl.load(maps.rows + item * FAN + entry, inside)
        slot = tl.load(maps.slots + item * FAN + entry, inside)
        used = entry < tl.load(maps.num_valid + item, real, other=0)
        lines = tl.load(table + tl.load(maps.owners + item, real, other=0))
        place = moved(inbox, lines) + tl.load(maps.tokens + item, real) * WIDTH + slot
        tl.store(place, tl.where(row >= 0, row + first_row, -1), used)


@checked
def send_row_indices(
    maps: RecvMaps, first_row: int, inbox: Tensor, table: Tensor, span: Span, limits: DeviceLimits
) -> None:
    """Tells each owner in which rows its results lie: `inbox[token, slot] = first_row + row`."""
    fan, warps = maps.rows.shape[1], 16 if limits.sm_limited else 4
    cols = power_of_two(fan)
    rows = warps * 64 // cols
    units = ceil_div(span.most, rows)
    numbers = first_row, span.most, span.round
    constants = fan, inbox.shape[1], rows, cols
    launch(_send_row_indices, limits, units, warps, (maps, inbox, table), numbers, constants)
