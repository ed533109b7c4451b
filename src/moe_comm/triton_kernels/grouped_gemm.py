"""A grouped GEMM over a batch in the expert layout, which reads the experts' row counts on the GPU.

Rows are contiguous. Those from `ends[-1]` on, and those outside any `window`, are not written.
With `sources`, int32 `[rows]`, row r of the batch is row `sources[r]` of `x`, or else zeros.
"""

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.formats.config import MAX_ROWS, ceil_div, power_of_two
from moe_comm.formats.experts import Activated, Activation
from moe_comm.triton_kernels import handover
from moe_comm.triton_kernels.descriptors import Descriptor, can_describe
from moe_comm.triton_kernels.gemm_parts import (
    Results,
    find_tile,
    in_memory,
    store_tile,
    tile_columns,
)
from moe_comm.triton_kernels.gemm_tiles import DTYPES, LARGE, fitted, precision, tile_for
from moe_comm.triton_kernels.launch import checked, launch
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


@triton.jit(do_not_specialize=["stored"])
def _grouped_gemm(
    x: tl.tensor,
    weight: tl.tensor,
    sources: tl.tensor,
    results: Results,
    ends: tl.tensor,
    window: tl.tensor,
    written: tl.tensor,
    stored: tl.tensor,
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
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    FIRST: tl.constexpr = results.activated is not None
    PAIRED: tl.constexpr = FIRST and not INTERLEAVED
    numbers = tl.arange(0, EXPERTS_POW2)
    starts, stops = handover.begin(written, ends, window, numbers, EXPERTS, FIRST, USE_PDL)
    units = tl.sum(tl.cdiv(stops - starts, ROWS)) * ACROSS
    # Flattened, the loop loads the next tile's operands while it stores this one.
    for unit in tl.range(tl.program_id(0), units, tl.num_programs(0), flatten=TMA):
        at = find_tile(unit, numbers, starts, stops, ROWS, ACROSS)
        expert, first, stop, across = at
        handover.before_tile(written, (numbers, starts, stops), expert, DEPTH, FIRST, USE_PDL)
        if TMA:
            total = _by_tma(
                x, weight, (expert, first, across), DEPTH, ROWS, COLS, STEP, DEPTH_STRIDE == 1
            )
        else:
            rows = (first + tl.arange(0, ROWS))[:, None]
            rows, real = in_memory(rows, rows < stop, sources, stored)
            left = x + rows * DEPTH
            cols, inside = tile_columns(across, WIDTH, COLS, PAIRED)
            right = weight + expert.to(tl.int64) * EXPERT_STRIDE + cols.to(tl.int64) * COL_STRIDE
            where = real, inside[None, :]
            total = _by_pointers(left, right[None, :], *where, DEPTH, DEPTH_STRIDE, STEP, PRECISION)
        store_tile(total, results, at, WIDTH, DTYPE, ALPHA, SHIFT, LIMIT, INTERLEAVED)
        handover.after_tile(written, at, ROWS, COLS, WIDTH, FIRST)
    handover.end(written, FIRST, USE_PDL)


def _descriptors(
    x: Tensor, weight: Tensor, parts: int, arch: int
) -> tuple[Descriptor, Descriptor] | None:
    """For TMA, if it can serve. A tile's columns come from so many equal `parts` of the weights."""
    (experts, depth, width), (each, down, across) = weight.shape, weight.stride()
    if not can_describe(x, depth):
        return None
    rows = Descriptor(x, tuple(x.shape), (depth, 1), (LARGE.rows, LARGE.depth), arch == 90)
    if down == 1 and can_describe(weight, each, across):
        shape = experts, parts, width // parts, depth
        strides = each, width // parts * across, across, 1
        block = 1, parts, LARGE.cols // parts, LARGE.depth
        return rows, Descriptor(weight, shape, strides, block, arch == 90)
    if across == parts == 1 and can_describe(weight, each, down):
        sizes = (experts, depth, width), (each, down, 1), (1, LARGE.depth, LARGE.cols)
        return rows, Descriptor(weight, *sizes, arch == 90)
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
    sources: Tensor | None = None,
    written: Tensor | None = None,
) -> None:
    """`[rows, in]` times `[L, in, out]` of any strides, plus `[L, out]`.

    `rows_each` is a guess of an expert's rows, which only the speed depends on. `window` is
    int32 `[2]`: the first row to compute, and the end. `written` joins two launches in a row, of
    which only the first has an activation. It needs a small tile and no window: see `handover`.
    """
    experts, (depth, width) = ends.shape[0], weight.shape[1:]
    tile = fitted(tile_for(rows_each, x.itemsize, limits.arch), MAX_ROWS, width, depth, x.itemsize)
    (form, second, _), described = activated or (Activation(), None, None), None
    dtype, results = x.dtype if out is None else out.dtype, Results(bias, out, second)
    if tile == LARGE and (dtype == x.dtype if limits.arch == 90 else sources is None):
        parts = 1 if second is None or form.interleaved else 2
        described = _descriptors(x, weight, parts, limits.arch)
    rows = (x if sources is None else sources).shape[0]
    units = minimum(rows, experts + rows // tile.rows) * ceil_div(width, tile.cols)
    units, rest = limits.persistent(units) if described else units, (sources, results, ends, window)
    if described and limits.arch == 90:
        from moe_comm.triton_kernels.hopper_gemm import large_gemm
        from moe_comm.triton_kernels.hopper_parts import WARPS

        operands = described[0] if sources is None else x, described[1], *rest
        sizes = experts, power_of_two(experts), depth, width, weight.stride(1) == 1
        return launch(large_gemm, limits, units, WARPS, operands, x.shape[:1], (*sizes, *form))
    shape = experts, depth, width, *weight.stride(), power_of_two(experts)
    constants = *shape, *tile[:3], described is not None, DTYPES[dtype], precision(x.dtype), *form
    given = *(described or (x, weight)), *rest, written
    return launch(
        _grouped_gemm, limits, units, tile.warps, given, x.shape[:1], constants, tile.stages
    )
