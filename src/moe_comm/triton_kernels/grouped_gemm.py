"""A grouped GEMM over a batch in the expert layout, which reads the experts' row counts on the GPU.

Rows are contiguous. Those from `ends[-1]` on, and those outside any `window`, are not written.
"""

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.formats.config import MAX_ROWS, ceil_div, power_of_two
from moe_comm.formats.experts import Activated, Activation
from moe_comm.triton_kernels.descriptors import Descriptor, can_describe
from moe_comm.triton_kernels.gemm_parts import (
    Results,
    expert_rows,
    find_tile,
    store_tile,
    tile_columns,
)
from moe_comm.triton_kernels.gemm_tiles import DTYPES, LARGE, GemmTile, fitted, precision, tile_for
from moe_comm.triton_kernels.launch import checked, launch, pdl_wait
from moe_comm.utils.device import DeviceLimits
from moe_comm.utils.symbolic import minimum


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
    results: Results,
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
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    ALPHA: tl.constexpr,
    SHIFT: tl.constexpr,
    LIMIT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    PAIRED: tl.constexpr = results.activated is not None and not INTERLEAVED
    numbers = tl.arange(0, EXPERTS_POW2)
    starts, stops = expert_rows(ends, window, numbers, EXPERTS)
    units = tl.sum(tl.cdiv(stops - starts, ROWS)) * ACROSS
    # Flattened, the loop loads the next tile's operands while it stores this one.
    for unit in tl.range(tl.program_id(0), units, tl.num_programs(0), flatten=TMA):
        at = find_tile(unit, numbers, starts, stops, ROWS, ACROSS)
        expert, first, stop, across = at
        if TMA:
            total = _by_tma(
                x, weight, (expert, first, across), DEPTH, ROWS, COLS, STEP, DEPTH_STRIDE == 1
            )
        else:
            rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
            cols, inside = tile_columns(across, WIDTH, COLS, PAIRED)
            right = weight + expert.to(tl.int64) * EXPERT_STRIDE + cols.to(tl.int64) * COL_STRIDE
            total = _by_pointers(
                x + rows * DEPTH, right[None, :], rows < stop, inside[None, :], DEPTH, DEPTH_STRIDE,
                STEP, PRECISION,
            )  # fmt: skip
        store_tile(total, results, at, WIDTH, DTYPE, ALPHA, SHIFT, LIMIT, INTERLEAVED)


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
    (form, second, _), described = activated or (Activation(), None, None), None
    if tile == LARGE:
        described = _descriptors(x, weight, tile, 1 if second is None or form.interleaved else 2)
    if described:
        units = limits.persistent(units)
    sizes = experts, depth, width, *weight.stride(), power_of_two(experts)
    dtype = x.dtype if out is None else out.dtype
    kinds = described is not None, DTYPES[dtype], precision(x.dtype)
    constants = *sizes, *tile[:3], *kinds, *form
    operands = *(described or (x, weight)), Results(bias, out, second), ends, window
    launch(_grouped_gemm, limits, units, tile.warps, operands, (), constants, tile.stages)
