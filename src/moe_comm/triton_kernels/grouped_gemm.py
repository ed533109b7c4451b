"""Grouped GEMMs over a batch in the expert layout, which read the experts' row counts on the GPU.

Rows are contiguous. Those from `ends[-1]` on are neither read nor written.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_comm.formats.config import ceil_div, power_of_two
from moe_comm.formats.experts import Activated, Activation
from moe_comm.triton_kernels.activation import gated, store_pairs
from moe_comm.triton_kernels.launch import launch, pdl_wait
from moe_comm.utils.device import DeviceLimits

_BAND = tl.constexpr(8)  # Tiles of rows that run together, and so share the weights in L2.
_ROOMY = 90, 100, 103  # The architectures with 227 KiB of shared memory for a block, and not 99.


class GemmTile(NamedTuple):
    rows: int
    cols: int
    depth: int  # Of a step, in 16-bit elements.
    stages: int
    warps: int

    def fitted(self, rows: int, cols: int, depth: int, itemsize: int) -> "GemmTile":
        """No larger than the problem, and no smaller than the tensor cores take."""
        most = self.rows, self.cols, self.depth * 2 // itemsize
        sizes = zip((rows, cols, depth), most, strict=True)
        rows, cols, depth = (max(min(power_of_two(size), limit), 16) for size, limit in sizes)
        return GemmTile(rows, cols, depth, self.stages, 4 if rows * cols < 2**14 else self.warps)


def choose_tile(rows_each: int, itemsize: int, arch: int) -> GemmTile:
    """For experts with about this many rows. A few are bound by reading the weights."""
    if rows_each <= 12:
        return GemmTile(16, 64, 128, 4, 4)
    if rows_each <= 96 or itemsize == 4:
        return GemmTile(64, 128, 64, 3, 4)
    return GemmTile(128, 256, 64, 4, 8) if arch in _ROOMY else GemmTile(128, 128, 32, 4, 8)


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
    return expert.to(tl.int64), start + (top + within % height) * ROWS, stop, within // height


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
    STAGES: tl.constexpr,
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
    for unit in range(tl.program_id(0), units, tl.num_programs(0)):
        expert, first, stop, across = _find_tile(unit, starts, stops, ROWS, ACROSS)
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        lanes, steps, real = tl.arange(0, COLS)[None, :], tl.arange(0, STEP), rows < stop
        cols = across * COLS + lanes
        inside = cols < WIDTH
        if activated is not None and not INTERLEAVED:  # Half from the gate, and half from `up`.
            cols = across * HALF + lanes % HALF
            cols, inside = cols + lanes // HALF * (WIDTH // 2), cols < WIDTH // 2
        left = x + rows * DEPTH + steps[None, :]
        right = weight + expert * EXPERT_STRIDE + cols.to(tl.int64) * COL_STRIDE
        right += steps.to(tl.int64)[:, None] * DEPTH_STRIDE
        total = tl.zeros((ROWS, COLS), tl.float32)
        for done in tl.range(0, DEPTH, STEP, num_stages=STAGES):
            if DEPTH % STEP:
                a = tl.load(left, real & (steps < DEPTH - done)[None, :], other=0)
                b = tl.load(right, inside & (steps < DEPTH - done)[:, None], other=0)
            else:
                a, b = tl.load(left, real, other=0), tl.load(right, inside, other=0)
            total = tl.dot(a, b, total, input_precision=PRECISION)
            left += STEP
            right += STEP * DEPTH_STRIDE
        if bias is not None:
            total += tl.load(bias + expert * WIDTH + cols, inside, other=0).to(tl.float32)
        if activated is None:
            tl.store(out + rows * WIDTH + cols, total, real & inside)
        else:
            both = total.to(activated.dtype.element_ty)  # As the backward pass will see them.
            if INTERLEAVED:
                gate, up = tl.split(tl.reshape(both, (ROWS, HALF, 2)))
            else:
                gate, up = tl.split(tl.permute(tl.reshape(both, (ROWS, 2, HALF)), (0, 2, 1)))
            if out is not None:
                at = out + rows * WIDTH
                store_pairs(at, real, across * HALF, gate, up, WIDTH // 2, INTERLEAVED)
            half = across * HALF + tl.arange(0, HALF)[None, :]
            values = gated(gate, up, ALPHA, SHIFT, LIMIT)
            tl.store(activated + rows * (WIDTH // 2) + half, values, real & (half < WIDTH // 2))


def grouped_gemm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor | None,
    activated: Activated | None,
    ends: Tensor,
    rows_each: int,
    limits: DeviceLimits,
) -> None:
    """`[rows, in]` times `[L, in, out]` of any strides, plus `[L, out]`.

    `rows_each` is a guess of an expert's rows, which only the speed depends on.
    """
    (experts, depth, width), rows = weight.shape, x.shape[0]
    tile = choose_tile(rows_each, x.itemsize, limits.arch).fitted(2**30, width, depth, x.itemsize)
    units = min(rows, experts + rows // tile.rows) * ceil_div(width, tile.cols)
    form, second = activated or (Activation(), None)
    sizes = *weight.shape, *weight.stride(), power_of_two(experts)
    constants = *sizes, *tile[:4], _precision(x), *form
    operands = x, weight, bias, out, second, ends
    launch(_grouped_gemm, limits, units, tile.warps, operands, (), constants)


@triton.jit
def _grouped_outer(
    parts: tl.tuple,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    TILES: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS * ACROSS
    for unit in range(tl.program_id(0), EXPERTS * TILES, tl.num_programs(0)):
        expert, steps = unit // TILES, tl.arange(0, STEP)
        rows = (unit % TILES // ACROSS * ROWS + tl.arange(0, ROWS))[:, None]
        cols = (unit % ACROSS * COLS + tl.arange(0, COLS))[None, :]
        total = tl.zeros((ROWS, COLS), tl.float32)
        for part in tl.static_range(len(parts)):
            left, right, ends = parts[part]
            start, stop = tl.load(ends + expert - 1, expert > 0, other=0), tl.load(ends + expert)
            left = left + start.to(tl.int64) * HEIGHT + steps[None, :] * HEIGHT + rows
            right = right + start.to(tl.int64) * WIDTH + steps[:, None] * WIDTH + cols
            for done in tl.range(start, stop, STEP, num_stages=STAGES):
                a = tl.load(left, (rows < HEIGHT) & (steps < stop - done)[None, :], other=0)
                b = tl.load(right, (cols < WIDTH) & (steps < stop - done)[:, None], other=0)
                total = tl.dot(a, b, total, input_precision=PRECISION)
                left += STEP * HEIGHT
                right += STEP * WIDTH
        cell = out + (tl.cast(expert, tl.int64) * HEIGHT + rows) * WIDTH + cols
        tl.store(cell, total, (rows < HEIGHT) & (cols < WIDTH))


def grouped_outer(
    parts: tuple[tuple[Tensor, Tensor, Tensor], ...], out: Tensor, limits: DeviceLimits
) -> None:
    """For each expert, the transpose of its rows of `left` times its rows of `right`.

    Each part is a batch's `(left, right, ends)`. `out` is contiguous, and gets their sum.
    """
    (experts, height, width), like = out.shape, parts[0][0]
    tile = choose_tile(2**30, like.itemsize, limits.arch).fitted(
        height, width, 2**30, like.itemsize
    )
    units = experts * ceil_div(height, tile.rows) * ceil_div(width, tile.cols)
    constants = *out.shape, *tile[:4], _precision(like)
    launch(_grouped_outer, limits, units, tile.warps, (parts, out), (), constants)
