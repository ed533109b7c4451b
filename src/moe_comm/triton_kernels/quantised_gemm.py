"""The grouped GEMM on quantised weights, which are never written out in higher precision.

Block FP8 takes rows that are e4m3 too: each 128 channels' product is scaled, and added in float32.
With other rows, and for MXFP4, a tile of the weights is dequantised in registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_comm.formats.config import ceil_div, power_of_two
from moe_comm.formats.experts import SOME_ROWS, Activated, Activation, Quantised, is_large_fp8
from moe_comm.formats.rows import Rows
from moe_comm.triton_kernels import handover
from moe_comm.triton_kernels.descriptors import Descriptor, is_aligned
from moe_comm.triton_kernels.gemm_parts import (
    Results,
    find_tile,
    in_memory,
    store_tile,
    tile_columns,
)
from moe_comm.triton_kernels.gemm_tiles import DTYPES, LARGE, mxfp4_tile, precision, quantised_tile
from moe_comm.triton_kernels.launch import checked, launch
from moe_comm.triton_kernels.mxfp4 import MX, SHORTFALL, mxfp4_to_bfloat16, mxfp4_to_float32
from moe_comm.triton_kernels.quant import GROUP, decode, has_e4m3
from moe_comm.utils.device import DeviceLimits
from moe_comm.utils.symbolic import minimum


@triton.jit
def as_operand(code: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """e4m3 for the tensor cores. Without FP8 units they get the same values as float16."""
    return code if NATIVE else decode(code, False).to(tl.float16)


@triton.jit
def _fp8(
    x: tl.tensor,
    weight: tl.tensor,
    x_scales: tl.tensor,
    scales: tl.tensor,
    real: tl.tensor,
    DEPTH: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tensor:
    """The transposed tile, from pointers to its rows and its columns, and to the scales of each.

    With the weights on the left, a few rows use the same instruction as many, and get their bits.
    """
    steps, total = tl.arange(0, GROUP), tl.zeros((weight.shape[0], x.shape[0]), tl.float32)
    left, right = weight[:, None] + steps[None, :], x[None, :] + steps[:, None]
    STEPS: tl.constexpr = (DEPTH + GROUP - 1) // GROUP
    for step in range(STEPS):
        if STEPS * GROUP > DEPTH:
            within = steps < DEPTH - step * GROUP
            a = tl.load(left, within[None, :], other=0.0)
            b = tl.load(right, real[None, :] & within[:, None], other=0.0)
        else:
            a, b = tl.load(left), tl.load(right, real[None, :], other=0.0)
        factors = tl.load(x_scales + step, real, other=0)[None, :] * tl.load(scales + step)[:, None]
        total += tl.dot(as_operand(a, NATIVE), as_operand(b, NATIVE)) * factors
        left += GROUP
        right += GROUP
    return total


@triton.jit
def _scales_of(
    scales: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    COUNT: tl.constexpr,
    ROW_SCALES: tl.constexpr,
    top: tl.tensor,
) -> tl.tensor:
    """For COUNT channels from `first` of stored rows. With `top`, all are in that row's block."""
    if scales.dtype.element_ty == tl.uint8:
        groups = tl.minimum(first // MX + tl.arange(0, COUNT // MX), ROW_SCALES - 1)
        cells = scales + rows[:, None] * ROW_SCALES + groups[None, :]
    else:
        blocks = (top if top is not None else rows[:, None]) // GROUP
        cells = scales + blocks * ROW_SCALES + tl.minimum(first // GROUP, ROW_SCALES - 1)
    return tl.load(cells)


@triton.jit
def _weights_only(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    cols: tl.tensor,
    col: tl.tensor,
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    ROW_SCALES: tl.constexpr,
    FLIPPED: tl.constexpr,
    PRECISION: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tensor:
    """The transposed tile, from pointers to its rows and to the expert. `cols` start at `col`."""
    IS_FP8: tl.constexpr = scales.dtype.element_ty == tl.float32
    PER_BYTE: tl.constexpr = 1 if IS_FP8 else 2
    IN_PAIRS: tl.constexpr = NATIVE and not IS_FP8 and x.dtype.element_ty == tl.bfloat16
    COUNT: tl.constexpr = cols.shape[0] if FLIPPED else STEP  # A step's channels of a stored row.
    steps, total = tl.arange(0, STEP), tl.zeros((cols.shape[0], x.shape[0]), tl.float32)
    # Tensor cores take pairs of channels from four threads in turn. If those are from four groups,
    # a thread reads whole words. That makes the rows slower to load, so there must be few.
    DEALT: tl.constexpr = IN_PAIRS and not FLIPPED and x.shape[0] <= 32
    if DEALT:
        GROUPS: tl.constexpr = STEP // MX
        steps = steps // 2 % GROUPS * MX + steps // (2 * GROUPS) * 2 + steps % 2
        steps = tl.max_contiguous(tl.multiple_of(steps, 2), 2)
    # Triton does not load scales ahead by itself.
    if FLIPPED:
        ahead = _scales_of(scales, tl.minimum(steps, DEPTH - 1), col, COUNT, ROW_SCALES, 0)
    else:
        ahead = _scales_of(scales, cols, 0, COUNT, ROW_SCALES, None)
    for done in range(0, DEPTH, STEP):
        b = tl.load(x[None, :] + (done + steps)[:, None], (steps < DEPTH - done)[:, None], other=0)
        own, later = ahead, done + STEP
        if FLIPPED:
            stored, first = tl.minimum(done + steps, DEPTH - 1), col
            rows, top = tl.minimum(later + steps, DEPTH - 1), tl.minimum(later, DEPTH - 1)
            ahead = _scales_of(scales, rows, col, COUNT, ROW_SCALES, top)
        else:
            stored, first = cols, done
            ahead = _scales_of(scales, cols, later, COUNT, ROW_SCALES, None)
        at = (
            tl.multiple_of(first // PER_BYTE, COUNT // PER_BYTE)
            + tl.arange(0, COUNT // PER_BYTE)[None, :]
        )
        code = tl.load(weight + stored[:, None] * ROW_BYTES + at, at < ROW_BYTES, other=0)
        if IS_FP8:
            a = decode(code, NATIVE) * own
        else:
            a = mxfp4_to_bfloat16(code, own, DEALT) if IN_PAIRS else mxfp4_to_float32(code, own)
        a = a.to(b.dtype)
        total = tl.dot(a.T if FLIPPED else a, b, total, input_precision=PRECISION)
    return total * SHORTFALL if IN_PAIRS else total


@triton.jit(do_not_specialize=["stored"])
def _quantised_gemm(
    x: tl.tensor,
    weight: tl.tensor,
    x_scales: tl.tensor,
    scales: tl.tensor,
    sources: tl.tensor,
    results: Results,
    ends: tl.tensor,
    window: tl.tensor,
    written: tl.tensor,
    stored: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERTS_POW2: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    STORED_ROWS: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    ROW_SCALES: tl.constexpr,
    FLIPPED: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    NATIVE: tl.constexpr,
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
    for unit in range(tl.program_id(0), units, tl.num_programs(0)):
        at = find_tile(unit, numbers, starts, stops, ROWS, ACROSS)
        expert, first, stop, across = at
        handover.before_tile(written, (numbers, starts, stops), expert, DEPTH, FIRST, USE_PDL)
        rows = first + tl.arange(0, ROWS)
        # Rows that do not exist are masked in FP8, where all blocks would queue for the one line of
        # L2. Beside a dequantisation it is faster to repeat the last.
        if x_scales is None:
            rows = tl.minimum(rows, stop - 1)
        rows, real = in_memory(rows, rows < stop, sources, stored)
        # Columns that do not exist repeat the last, and are not stored.
        cols = tl.minimum(tile_columns(across, WIDTH, COLS, PAIRED)[0], WIDTH - 1)
        own = weight + expert.to(tl.int64) * (STORED_ROWS * ROW_BYTES)
        own_scales = scales + expert.to(tl.int64) * (SCALE_ROWS * ROW_SCALES)
        if x_scales is not None:
            by_row, by_col = x_scales + rows * ROW_SCALES, own_scales + cols // GROUP * ROW_SCALES
            total = _fp8(x + rows * DEPTH, own + cols * DEPTH, by_row, by_col, real, DEPTH, NATIVE)
        else:
            total = _weights_only(
                x + tl.where(real, rows, 0) * DEPTH, own, own_scales, cols, across * COLS, DEPTH,
                STEP, ROW_BYTES, ROW_SCALES, FLIPPED, PRECISION, NATIVE,
            )  # fmt: skip
        store_tile(total.T, results, at, WIDTH, DTYPE, ALPHA, SHIFT, LIMIT, INTERLEAVED)
        handover.after_tile(written, at, ROWS, COLS, WIDTH, FIRST)
    handover.end(written, FIRST, USE_PDL)


def as_e4m3(code: Tensor, limits: DeviceLimits) -> Tensor:
    return code.view(torch.float8_e4m3fn) if has_e4m3(limits) else code


def _is_hopper_mxfp4(x: Tensor, weight: Quantised, arch: int) -> bool:
    suits = x.dtype == torch.bfloat16 and not weight.is_fp8 and arch == 90
    return suits and is_aligned(x) and is_aligned(weight.data)


def _of_codes(weight: Quantised, experts: int, parts: int) -> Descriptor:
    """For `hopper_mxfp4_large`. A tile's columns come from so many equal `parts` of the weights."""
    _, rows, row = weight.data.shape
    height, channels = (LARGE.depth, LARGE.cols) if weight.flipped else (LARGE.cols, LARGE.depth)
    shape, strides = (experts, parts, rows // parts, row), (rows * row, rows // parts * row, row, 1)
    block = 1, parts, height // parts, channels // 2
    return Descriptor(weight.data.view(torch.float8_e4m3fn), shape, strides, block, True)


@checked
def quantised_gemm(
    x: Rows,
    weight: Quantised,
    bias: Tensor | None,
    out: Tensor | None,
    activated: Activated | None,
    ends: Tensor,
    rows_each: int,
    window: Tensor | None,
    dtype: torch.dtype,
    limits: DeviceLimits,
    written: Tensor | None = None,
) -> None:
    """As `grouped_gemm`. The product is rounded to `dtype`.

    Rows with scales are e4m3, and need block FP8 that is not flipped. Where `is_large_fp8` holds
    for those, an activation has scales, is not interleaved, and is a multiple of 128 wide.
    A `row_map` of `x` is the `sources` of `grouped_gemm`.
    """
    experts, (depth, width) = ends.shape[0], weight.sizes
    rows = (x.data if x.row_map is None else x.row_map).shape[0]
    form, codes, code_scales = activated or (Activation(), None, None)
    fp8, sizes = x.scales is not None, (experts, power_of_two(experts), depth, width)
    large = fp8 and is_large_fp8(rows_each, dtype.itemsize, depth, width, limits.arch)
    mxfp4 = _is_hopper_mxfp4(x.data, weight, limits.arch)
    large_mxfp4 = mxfp4 and rows_each > SOME_ROWS
    if small := mxfp4 and not (large_mxfp4 or weight.flipped):
        tile = mxfp4_tile(rows_each)
    elif large or large_mxfp4:
        tile = LARGE
    else:
        tile = quantised_tile(rows_each, fp8, dtype.itemsize, depth, limits.arch)
    units = minimum(rows, experts + rows // tile.rows) * ceil_div(width, tile.cols)
    if large:
        from moe_comm.triton_kernels.hopper_fp8 import large_fp8_gemm
        from moe_comm.triton_kernels.hopper_parts import WARPS

        left = x.data.view(torch.float8_e4m3fn)
        sides: list[object] = [
            Descriptor.of_e4m3(x.data, rows, depth) if x.row_map is None else left,
            Descriptor.of_e4m3(weight.data, experts * width, depth),
        ]
        written_to = *map(Descriptor.of_results, (out, codes)), code_scales
        given = *sides, x.scales, weight.scales, bias, *written_to, ends, window
        options: tuple[object, ...]
        blocks, options = limits.persistent(units), (*sizes, DTYPES[dtype], *form[:3])
        return launch(
            large_fp8_gemm, limits, blocks, WARPS, (*given, x.row_map), x.data.shape[:1], options
        )
    results = Results(bias, out, codes)
    if small:
        from moe_comm.triton_kernels.hopper_mxfp4 import small_mxfp4_gemm

        given = x.data, weight.data, weight.scales, x.row_map, results, ends, window, written
        values = given, x.data.shape[:1], (*sizes, tile.rows, tile.cols, tile.stages, *form)
        return launch(small_mxfp4_gemm, limits, units, tile.warps, *values)
    if large_mxfp4:
        from moe_comm.triton_kernels.hopper_mxfp4_large import large_mxfp4_gemm
        from moe_comm.triton_kernels.hopper_parts import WARPS

        described = Descriptor(x.data, (rows, depth), (depth, 1), (tile.rows, tile.depth), True)
        parts = 1 if codes is None or form.interleaved else 2
        sides = [described if x.row_map is None else x.data, _of_codes(weight, experts, parts)]
        given = *sides, weight.scales, x.row_map, results, ends, window
        blocks, options = limits.persistent(units), (*sizes, weight.flipped, *form)
        return launch(large_mxfp4_gemm, limits, blocks, WARPS, given, x.data.shape[:1], options)
    sides = [as_e4m3(side.data, limits) if fp8 else side.data for side in (x, weight)]
    operands = *sides, x.scales, weight.scales, x.row_map, results, ends, window, written
    stored = *weight.data.shape[1:], *weight.scales.shape[1:], weight.flipped
    constants = *sizes, *stored, *tile[:3], DTYPES[dtype], precision(dtype), has_e4m3(limits), *form
    return launch(
        _quantised_gemm,
        limits,
        units,
        tile.warps,
        operands,
        x.data.shape[:1],
        constants,
        tile.stages,
    )
