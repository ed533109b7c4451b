"""`Rows` and `Span`, as kernels see them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.formats import rows
from moe_comm.utils.symbolic import same

LINE_BITS = tl.constexpr(rows.LINE * 8)


class Plane(NamedTuple):
    """The data or the scales of a `Rows`. Members that are None are compiled out."""

    base: Any
    row_stride: Any
    col_stride: Any
    group_rows: Any
    group_stride: Any
    row_map: Any
    table: Any
    peers: Any
    map_table: Any
    limit: Any


def plane(tensor: Tensor | None, maps: rows.Rows | None = None) -> Plane:
    """An absent plane has no `base`; Triton cannot compare a whole tuple with None."""
    if tensor is None:
        return Plane._make([None] * len(Plane._fields))
    groups = rows.grouping(tensor) or (None, None)
    lookups = maps[2:] if maps else (None,) * 4
    limit = None if lookups[-1] is None else tensor.shape[0]
    row_stride, col_stride = tensor.stride()[-2:]
    if same(row_stride, 1) and same(col_stride, 1) and same(tensor.shape[-2], 1):
        row_stride = tensor.shape[-1]  # A lone row's stride may be 1. More rows would overlap.
    return Plane._make((tensor, row_stride, col_stride, *groups, *lookups, limit))


@triton.jit
def moved(pointer: tl.tensor, lines: tl.tensor) -> tl.tensor:
    return pointer + lines * (LINE_BITS // pointer.dtype.element_ty.primitive_bitwidth)


@triton.jit
def locate(side: Plane, position: tl.tensor, wanted: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the address of each wanted row, and whether there is such a row."""
    row = position.to(tl.int64)
    found = wanted
    if side.row_map is not None:
        row_map = side.row_map
        if side.map_table is not None:
            row_map = moved(row_map, tl.load(side.map_table))
        row = tl.load(row_map + position, wanted, other=-1).to(tl.int64)
        found = found & (row >= 0)
        if side.limit is not None:
            found = found & (row < side.limit)
    if side.group_rows is not None:
        group = row.to(tl.int32) // side.group_rows
        offset = group.to(tl.int64) * side.group_stride
        start = side.base + offset + (row - group * side.group_rows) * side.row_stride
    else:
        start = side.base + row * side.row_stride
    if side.peers is not None:
        peer = tl.load(side.peers + position, wanted, other=-1)
        found = found & (peer >= 0)
        start = moved(start, tl.load(side.table + peer, peer >= 0, other=0))
    elif side.table is not None:
        start = moved(start, tl.load(side.table))
    return start, found


@triton.jit
def cells(side: Plane, start: tl.tensor, cols: tl.tensor) -> tl.tensor:
    return start[:, None] + cols[None, :].to(tl.int64) * side.col_stride


@triton.jit
def span_limits(
    most: tl.tensor, bounds: tl.tensor, round_: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    if bounds is not None:
        begin = tl.load(bounds + round_)
        end = tl.load(bounds + round_ + 1)
    else:
        begin = most * 0
        end = most
    return begin, end


@triton.jit
def my_share(units: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's run of work units.

    Items are ordered by peer. Runs, unlike strides, keep every peer's link busy at once.
    """
    each = units // tl.num_programs(0)
    spare = units % tl.num_programs(0)
    me = tl.program_id(0)
    first = me * each + tl.minimum(me, spare)
    return first, first + each + (me < spare).to(tl.int32)


@triton.jit
def tile_of(
    unit: tl.tensor, begin: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The items of a work unit, and its first column."""
    STRIPS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    items = (begin + unit // STRIPS * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    return items, unit % STRIPS * COLS


@triton.jit
def my_tiles(
    items: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    return my_share(tl.cdiv(items, ROWS) * ((WIDTH + COLS - 1) // COLS))
