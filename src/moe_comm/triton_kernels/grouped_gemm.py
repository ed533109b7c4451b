"""Grouped GEMMs over a batch in the expert layout, which read the experts' row counts on the GPU.

Rows are contiguous. Those from `ends[-1]` on are neither read nor written.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from moe_comm.formats.config import MAX_ROWS, ceil_div, power_of_two
from moe_comm.formats.experts import Activated, Activation
from moe_comm.triton_kernels.activation import gated, store_pairs
from moe_comm.triton_kernels.launch import checked, launch, pdl_wait
from moe_comm.utils.device import DeviceLimits

_BAND = tl.constexpr(8)  # Tiles of rows that run together, and so share the weights in L2.
_ROOMY = 90, 100, 103  # The architectures with 227 KiB of shared memory for a block, and not 99.


class GemmTile(NamedTuple):
    rows: int
    cols: int
    depth: int  # Of a step, in 16-bit elements.
    stages: int
    warps: int


_LARGE = GemmTile(128, 256, 64, 4, 8)


def _tile_for(rows_each: int, itemsize: int, arch: int) -> GemmTile:
    """For experts with about this many rows. A few are bound by reading the weights."""
    if rows_each <= 12:
        return GemmTile(16, 64, 64, 5, 4)
    if rows_each <= 56 or itemsize == 4:
        return GemmTile(64, 128, 64, 3, 4)
    return _LARGE if arch in _ROOMY else GemmTile(128, 128, 32, 4, 8)


@cache
def _fitted(tile: GemmTile, rows: int, cols: int, depth: int, itemsize: int) -> GemmTile:
    """No larger than the problem, and no smaller than the tensor cores take."""
    most = tile.rows, tile.cols, tile.depth * 2 // itemsize
    sizes = zip((rows, cols, depth), most, strict=True)
    rows, cols, depth = (max(min(power_of_two(size), limit), 16) for size, limit in sizes)
    return GemmTile(rows, cols, depth, tile.stages, 4 if rows * cols < 2**14 else tile.warps)


def _precision(x: Tensor) -> str:
    fast = x.dtype != torch.float32 or torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if fast else "ieee"


@triton.jit
def _find_tile(
    unit: tl.tensor, starts: tl.tensor, stops: tl.tensor, ROWS: tl.constexpr, ACROSS: tl.constexpr
) -> tl.tuple:
    """A unit's expert, its first row, the end of the expert's rows, and its tile of columns."""
    heights = tl.cdiv(stops - starts, ROWS)
    earlier = tl.cumsum(heights, 0) * ACROSS <= unit
    expert = tl.sum(earlier.to(tl.int32))
    mine = tl.arange(0, starts.shape[0]) == expert
    start, stop = tl.sum(tl.where(mine, starts, 0)), tl.sum(tl.where(mine, stops, 0))
    unit -= tl.sum(tl.where(earlier, heights, 0)) * ACROSS
    top, within = unit // (_BAND * ACROSS) * _BAND, unit % (_BAND * ACROSS)
    height = tl.minimum(tl.cdiv(stop - start, ROWS) - top, _BAND)
    return expert, start + (top + within % height) * ROWS, stop, within // height


@triton.jit
def _by_pointers(
    x: tl.tensor,
    weight: tl.tensor,
    real: tl.tensor,
    inside: tl.tensor,
    DEPTH: tl.constexpr,
    DEPTH_STRIDE: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """A tile of the product. `x` points at its rows, `[n, 1]`, and `weight` at its columns."""
    steps, total = tl.arange(0, STEP), tl.zeros((x.shape[0], weight.shape[1]), tl.float32)
    left, right = x + steps[None, :], weight + steps.to(tl.int64)[:, None] * DEPTH_STRIDE
    for done in range(0, DEPTH, STEP):
        if DEPTH % STEP:
            a = tl.load(left, real & (steps < DEPTH - done)[None, :], other=0)
            b = tl.load(right, inside & (steps < DEPTH - done)[:, None], other=0)
        else:
            a, b = tl.load(left, real, other=0), tl.load(right, inside, other=0)
        total = tl.dot(a, b, total, input_precision=PRECISION)
        left += STEP
        right += STEP * DEPTH_STRIDE
    return total


@triton.jit
def _by_tma(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    at: tl.tuple,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
    BY_COLUMN: tl.constexpr,
) -> tl.tensor:
    """The same from `_descriptors`. Rows of other experts are multiplied too, and not stored."""
    expert, first, across = at
    total = tl.zeros((ROWS, COLS), tl.float32)
    for done in range(0, DEPTH, STEP):
        if BY_COLUMN:
            b = weight.load([expert, 0, across * weight.block_shape[2], done]).reshape(COLS, STEP).T
        else:
            b = weight.load([expert, done, across * COLS]).reshape(STEP, COLS)
        total = tl.dot(x.load([first, done]), b, total)
    return total


@triton.jit
def _halves(tile: tl.tensor) -> tl.tuple:
    return tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))


@triton.jit
def _grouped_gemm(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    activated: tl.tensor,
    ends: tl.tensor,
    EXPERTS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    DEPTH_STRIDE: tl.constexpr,
    COL_STRIDE: tl.constexpr,
    EXPERTS_POW2: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
    TMA: tl.constexpr,
    PRECISION: tl.constexpr,
    ALPHA: tl.constexpr,
    SHIFT: tl.constexpr,
    LIMIT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    HALF: tl.constexpr = COLS // 2
    numbers = tl.arange(0, EXPERTS_POW2)
    stops = tl.load(ends + numbers, numbers < EXPERTS, other=0)
    starts = tl.load(ends + numbers - 1, (numbers > 0) & (numbers < EXPERTS), other=0)
    units = tl.sum(tl.cdiv(stops - starts, ROWS)) * ACROSS
    # Flattened, the loop loads the next tile's operands while it stores this one.
    for unit in tl.range(tl.program_id(0), units, tl.num_programs(0), flatten=TMA):
        expert, first, stop, across = _find_tile(unit, starts, stops, ROWS, ACROSS)
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        lanes, real = tl.arange(0, COLS)[None, :], rows < stop
        cols = across * COLS + lanes
        inside = cols < WIDTH
        if activated is not None and not INTERLEAVED:  # Half from the gate, and half from `up`.
            cols = across * HALF + lanes % HALF
            cols, inside = cols + lanes // HALF * (WIDTH // 2), cols < WIDTH // 2
        if TMA:
            total = _by_tma(
                x, weight, (expert, first, across), DEPTH, ROWS, COLS, STEP, DEPTH_STRIDE == 1
            )
        else:
            left = x + rows * DEPTH
            right = weight + expert.to(tl.int64) * EXPERT_STRIDE + cols.to(tl.int64) * COL_STRIDE
            total = _by_pointers(left, right, real, inside, DEPTH, DEPTH_STRIDE, STEP, PRECISION)
        if bias is not None:
            total += tl.load(bias + expert * WIDTH + cols, inside, other=0).to(tl.float32)
        if activated is None:
            parts = _halves(total.to(out.dtype.element_ty))  # A half needs less shared memory.
            for part in tl.static_range(2):
                half = across * COLS + part * HALF + tl.arange(0, HALF)[None, :]
                tl.store(out + rows * WIDTH + half, parts[part], real & (half < WIDTH))
        else:
            both = total.to(activated.dtype.element_ty)  # As the backward pass will see them.
            gate, up = tl.split(both.reshape(ROWS, HALF, 2)) if INTERLEAVED else _halves(both)
            if out is not None:
                at = out + rows * WIDTH
                store_pairs(at, real, across * HALF, gate, up, WIDTH // 2, INTERLEAVED)
            half = across * HALF + tl.arange(0, HALF)[None, :]
            values = gated(gate, up, ALPHA, SHIFT, LIMIT)
            tl.store(activated + rows * (WIDTH // 2) + half, values, real & (half < WIDTH // 2))


def _descriptors(x: Tensor, weight: Tensor, tile: GemmTile, parts: int) -> tuple[Any, Any] | None:
    """For TMA, if it can serve. A tile's columns come from so many equal `parts` of the weights."""
    (experts, depth, width), (each, down, across) = weight.shape, weight.stride()
    aligned = not (x.data_ptr() | weight.data_ptr()) % 16 and not (depth | each) % 8
    if aligned and down == 1 and not across % 8:
        shape, strides = (
            [experts, parts, width // parts, depth],
            [each, width // parts * across, across, 1],
        )
        block = [1, parts, tile.cols // parts, tile.depth]
    elif aligned and across == parts == 1 and not down % 8:
        shape, strides, block = [experts, depth, width], [each, down, 1], [1, tile.depth, tile.cols]
    else:
        return None
    rows = TensorDescriptor(x, [*x.shape], [depth, 1], [tile.rows, tile.depth])
    return rows, TensorDescriptor(weight, shape, strides, block)


@checked
def grouped_gemm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor | None,
    activated: Activated | None,
    ends: Tensor,
    rows_each: int,
    shares_gpu: bool,
    limits: DeviceLimits,
) -> None:
    """`[rows, in]` times `[L, in, out]` of any strides, plus `[L, out]`.

    `rows_each` is a guess of an expert's rows, which only the speed depends on. `shares_gpu` keeps
    blocks short, so that another stream's kernels need not wait for the whole GEMM.
    """
    experts, (depth, width), rows = ends.shape[0], weight.shape[1:], x.shape[0]
    tile = _fitted(
        _tile_for(rows_each, x.itemsize, limits.arch), MAX_ROWS, width, depth, x.itemsize
    )
    units = min(rows, experts + rows // tile.rows) * ceil_div(width, tile.cols)
    (form, second), described = activated or (Activation(), None), None
    if units and tile == _LARGE:
        described = _descriptors(x, weight, tile, 1 if second is None or form.interleaved else 2)
    if described and not shares_gpu:
        units = min(units, limits.sms)
    sizes = experts, depth, width, *weight.stride(), power_of_two(experts)
    constants = *sizes, *tile[:3], described is not None, _precision(x), *form
    operands = *(described or (x, weight)), bias, out, second, ends
    launch(_grouped_gemm, limits, units, tile.warps, operands, (), constants, tile.stages)


@triton.jit(do_not_specialize=["experts"])
def _grouped_outer(
    parts: tl.tuple,
    out: tl.tensor,
    experts: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    TILES: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS * ACROSS
    for unit in range(tl.program_id(0), experts * TILES, tl.num_programs(0)):
        expert, steps = unit // TILES, tl.arange(0, STEP)
        rows = (unit % TILES // ACROSS * ROWS + tl.arange(0, ROWS))[:, None]
        cols = (unit % ACROSS * COLS + tl.arange(0, COLS))[None, :]
        total = tl.zeros((ROWS, COLS), tl.float32)
        for part in tl.static_range(len(parts)):
            left, right, ends = parts[part]
            start, stop = tl.load(ends + expert - 1, expert > 0, other=0), tl.load(ends + expert)
            left = left + start.to(tl.int64) * HEIGHT + steps[None, :] * HEIGHT + rows
            right = right + start.to(tl.int64) * WIDTH + steps[:, None] * WIDTH + cols
            for done in range(start, stop, STEP):
                a = tl.load(left, (rows < HEIGHT) & (steps < stop - done)[None, :], other=0)
                b = tl.load(right, (cols < WIDTH) & (steps < stop - done)[:, None], other=0)
                total = tl.dot(a, b, total, input_precision=PRECISION)
                left += STEP * HEIGHT
                right += STEP * WIDTH
        cell = out + (tl.cast(expert, tl.int64) * HEIGHT + rows) * WIDTH + cols
        tl.store(cell, total, (rows < HEIGHT) & (cols < WIDTH))


@checked
def grouped_outer(
    parts: tuple[tuple[Tensor, Tensor, Tensor], ...], out: Tensor, limits: DeviceLimits
) -> None:
    """For each expert, the transpose of its rows of `left` times its rows of `right`.

    Each part is a batch's `(left, right, ends)`. `out` is contiguous, and gets their sum.
    """
    (experts, height, width), like = out.shape, parts[0][0]
    tile = _tile_for(MAX_ROWS, like.itemsize, limits.arch)
    tile = _fitted(tile, height, width, MAX_ROWS, like.itemsize)
    units = experts * ceil_div(height, tile.rows) * ceil_div(width, tile.cols)
    operands, constants = (parts, out), (height, width, *tile[:3], _precision(like))
    launch(_grouped_outer, limits, units, tile.warps, operands, (experts,), constants, tile.stages)
