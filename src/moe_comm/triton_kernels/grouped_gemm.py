"""A grouped GEMM over a batch in the expert layout, which reads the experts' row counts on the GPU.

Rows are contiguous. Those from `ends[-1]` on, and those outside any `window`, are not written.
"""

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.formats.config import MAX_ROWS, ceil_div, power_of_two
from moe_comm.formats.experts import Activated, Activation
from moe_comm.triton_kernels.activation import gated, store_pairs
from moe_comm.triton_kernels.descriptors import Descriptor, can_describe
from moe_comm.triton_kernels.gemm_tiles import LARGE, GemmTile, fitted, halves, precision, tile_for
from moe_comm.triton_kernels.launch import checked, launch, pdl_wait
from moe_comm.utils.device import DeviceLimits
from moe_comm.utils.symbolic import minimum

_BAND = tl.constexpr(8)  # Tiles of rows that run together, and so share the weights in L2.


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
def _grouped_gemm(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    activated: tl.tensor,
    ends: tl.tensor,
    window: tl.tensor,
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
    if window is not None:
        begin, end = tl.load(window), tl.load(window + 1)
        starts = tl.minimum(tl.maximum(starts, begin), end)
        stops = tl.minimum(tl.maximum(stops, begin), end)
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
            parts = halves(total.to(out.dtype.element_ty))  # A half needs less shared memory.
            for part in tl.static_range(2):
                half = across * COLS + part * HALF + tl.arange(0, HALF)[None, :]
                tl.store(out + rows * WIDTH + half, parts[part], real & (half < WIDTH))
        else:
            # Rounded, as the backward pass will see them.
            pre_activation = total.to(activated.dtype.element_ty)
            gate, up = (
                tl.split(pre_activation.reshape(ROWS, HALF, 2))
                if INTERLEAVED
                else halves(pre_activation)
            )
            if out is not None:
                at = out + rows * WIDTH
                store_pairs(at, real, across * HALF, gate, up, WIDTH // 2, INTERLEAVED)
            half = across * HALF + tl.arange(0, HALF)[None, :]
            values = gated(gate, up, ALPHA, SHIFT, LIMIT)
            tl.store(activated + rows * (WIDTH // 2) + half, values, real & (half < WIDTH // 2))


def _descriptors(
    x: Tensor, weight: Tensor, tile: GemmTile, parts: int
) -> tuple[Descriptor, Descriptor] | None:
    """For TMA, if it can serve. A tile's columns come from so many equal `parts` of the weights."""
    (experts, depth, width), (each, down, across) = weight.shape, weight.stride()
    if not can_describe(x, depth):
        return None
    rows = Descriptor(x, tuple(x.shape), (depth, 1), (tile.rows, tile.depth))
    if down == 1 and can_describe(weight, each, across):
        shape = experts, parts, width // parts, depth
        strides = each, width // parts * across, across, 1
        return rows, Descriptor(weight, shape, strides, (1, parts, tile.cols // parts, tile.depth))
    if across == parts == 1 and can_describe(weight, each, down):
        block = 1, tile.depth, tile.cols
        return rows, Descriptor(weight, (experts, depth, width), (each, down, 1), block)
    return None


@checked
def grouped_gemm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor | None,
    activated: Activated | None,
    ends: Tensor,
    rows_each: int,
    window: Tensor | None,
    limits: DeviceLimits,
) -> None:
    """`[rows, in]` times `[L, in, out]` of any strides, plus `[L, out]`.

    `rows_each` is a guess of an expert's rows, which only the speed depends on. `window` is
    int32 `[2]`: the first row to compute, and the end.
    """
    experts, (depth, width), rows = ends.shape[0], weight.shape[1:], x.shape[0]
    tile = fitted(tile_for(rows_each, x.itemsize, limits.arch), MAX_ROWS, width, depth, x.itemsize)
    units = minimum(rows, experts + rows // tile.rows) * ceil_div(width, tile.cols)
    (form, second), described = activated or (Activation(), None), None
    if tile == LARGE:
        described = _descriptors(x, weight, tile, 1 if second is None or form.interleaved else 2)
    if described:
        units = limits.persistent(units)
    sizes = experts, depth, width, *weight.stride(), power_of_two(experts)
    constants = *sizes, *tile[:3], described is not None, precision(x), *form
    operands = *(described or (x, weight)), bias, out, second, ends, window
    launch(_grouped_gemm, limits, units, tile.warps, operands, (), constants, tile.stages)
