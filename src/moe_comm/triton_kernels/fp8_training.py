"""What FP8 training needs beside `quantised_gemm`: its casts, and the weights' gradients.

Those sum over an expert's rows, and FP8 tensor cores read only along memory. So both operands are
cast again, transposed, with a scale for each column's 128 rows.
"""

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.formats.config import ceil_div, power_of_two
from moe_comm.formats.experts import Columns, Quantised
from moe_comm.formats.quant import GROUP as SIDE
from moe_comm.formats.rows import Rows
from moe_comm.triton_kernels.descriptors import Descriptor
from moe_comm.triton_kernels.gemm_parts import find_tile
from moe_comm.triton_kernels.launch import checked, launch, pdl_wait
from moe_comm.triton_kernels.quant import GROUP, choose_scales, decode, encode, has_e4m3
from moe_comm.triton_kernels.quantised_gemm import as_e4m3, as_operand
from moe_comm.utils.device import DeviceLimits

_WARPS = 8
_STRIP = 512  # The columns of a unit of `quantize_columns`, which takes 128 bytes of a row a step.


def _in_blocks(*sizes: int) -> list[int]:
    """Each size, followed by its number of blocks."""
    return [n for size in sizes for n in (size, ceil_div(size, SIDE))]


@triton.jit(do_not_specialize=["experts"])
def _quantize_weights(
    weight: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    experts: tl.tensor,
    HEIGHT: tl.constexpr,
    DOWN: tl.constexpr,
    WIDTH: tl.constexpr,
    ACROSS: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    COL_STRIDE: tl.constexpr,
    NATIVE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    for unit in tl.range(
        tl.program_id(0), experts * DOWN * ACROSS, tl.num_programs(0), disable_licm=True
    ):
        expert, down, across = unit // (DOWN * ACROSS), unit // ACROSS % DOWN, unit % ACROSS
        rows = (tl.arange(0, GROUP) + down * GROUP)[:, None]
        cols = (tl.arange(0, GROUP) + across * GROUP)[None, :]
        inside, wide = (rows < HEIGHT) & (cols < WIDTH), tl.cast(expert, tl.int64)
        cells = weight + wide * EXPERT_STRIDE + rows * ROW_STRIDE + cols * COL_STRIDE
        values = tl.load(cells, inside, other=0).to(tl.float32)
        scale, factor = choose_scales(tl.max(tl.abs(values)), "float32")
        code = encode(values * factor, NATIVE)
        tl.store(data + wide * (HEIGHT * WIDTH) + rows * WIDTH + cols, code, inside)
        tl.store(scales + unit, scale)


@checked
def quantize_weights(weight: Tensor, out: Quantised, limits: DeviceLimits) -> None:
    """Casts `[L, out, in]` of any strides to block FP8."""
    experts, height, width = weight.shape
    units = experts * ceil_div(height, SIDE) * ceil_div(width, SIDE)
    operands = weight, *out[:2]
    constants = *_in_blocks(height, width), *weight.stride(), has_e4m3(limits)
    launch(_quantize_weights, limits, units, _WARPS, operands, (experts,), constants)


@triton.jit(do_not_specialize=["rounds"])
def _quantize_columns(
    data: tl.tensor,
    scales: tl.tensor,
    ends: tl.tensor,
    out: Columns,
    rounds: tl.tensor,
    WIDTH: tl.constexpr,
    ACROSS: tl.constexpr,
    STRIPS: tl.constexpr,
    STRIP: tl.constexpr,
    COLS: tl.constexpr,
    SLOTS: tl.constexpr,
    SLOTS_POW2: tl.constexpr,
    MOST_ROUNDS: tl.constexpr,
    NATIVE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    groups = tl.arange(0, SLOTS_POW2 * MOST_ROUNDS)  # By expert, and then by round.
    slots, numbers = groups // MOST_ROUNDS, groups % MOST_ROUNDS
    at, exists = numbers * SLOTS + slots, (slots < SLOTS) & (numbers < rounds)
    stops = tl.load(ends + at, exists, other=0)
    starts = tl.load(ends + at - 1, exists & (at > 0), other=0)
    blocks = tl.cdiv(stops - starts, GROUP)
    if tl.program_id(0) == 0:
        tl.store(
            out.ends + slots, tl.cumsum(blocks), (slots < SLOTS) & (numbers == MOST_ROUNDS - 1)
        )
    lanes = tl.arange(0, GROUP)
    for unit in tl.range(
        tl.program_id(0), tl.sum(blocks) * STRIPS, tl.num_programs(0), disable_licm=True
    ):
        block, left = unit // STRIPS, unit % STRIPS * STRIP
        _, first, stop, _ = find_tile(block, groups, starts, stops, GROUP, 1)
        rows = (first + lanes).to(tl.int64)[None, :]
        for col in tl.range(left, tl.minimum(left + STRIP, WIDTH), COLS, num_stages=3):
            cols = tl.multiple_of(tl.arange(0, COLS) + col, COLS)[:, None]
            values = tl.load(data + rows * WIDTH + cols, (rows < stop) & (cols < WIDTH), other=0)
            if scales is not None:
                by_row = tl.load(scales + rows * ACROSS + col // GROUP, rows < stop, other=0)
                values = decode(values, NATIVE) * by_row
            values = values.to(tl.float32)
            # Powers of two round nothing again that was cast with them before.
            scale, factor = choose_scales(tl.max(tl.abs(values), 1, keep_dims=True), "gradient")
            cells = tl.cast(block, tl.int64) * WIDTH + cols
            tl.store(out.scales + cells, scale, cols < WIDTH)
            code = encode(values * factor, NATIVE)
            tl.store(out.data + cells * GROUP + lanes[None, :], code, cols < WIDTH)


@checked
def quantize_columns(
    rows: Rows, ends: Tensor, most_rounds: int, out: Columns, limits: DeviceLimits
) -> None:
    """Casts a contiguous batch, which may be e4m3 already. `ends` is as for `weight_grad`."""
    (rounds, slots), (blocks, width, _) = ends.shape, out.data.shape
    strips, operands = ceil_div(width, _STRIP), (rows.data, rows.scales, ends, out)
    groups = slots, power_of_two(slots), most_rounds
    constants = (
        *_in_blocks(width),
        strips,
        _STRIP,
        SIDE // rows.data.itemsize,
        *groups,
        has_e4m3(limits),
    )
    launch(_quantize_columns, limits, blocks * strips, 4, operands, (rounds,), constants)


@triton.jit(do_not_specialize=["units", "first_slot"])
def _fp8_weight_grad(
    left: tl.tensor,
    right: tl.tensor,
    left_scales: tl.tensor,
    right_scales: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    units: tl.tensor,
    first_slot: tl.tensor,
    HEIGHT: tl.constexpr,
    DOWN: tl.constexpr,
    WIDTH: tl.constexpr,
    ACROSS: tl.constexpr,
    NATIVE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    TILES: tl.constexpr = DOWN * ACROSS
    lanes = tl.arange(0, GROUP)
    for unit in range(tl.program_id(0), units, tl.num_programs(0)):
        expert, total = tl.cast(unit // TILES, tl.int64), tl.zeros((GROUP, GROUP), tl.float32)
        rows, cols = lanes + unit % TILES // ACROSS * GROUP, lanes + unit % ACROSS * GROUP
        slot = first_slot + expert
        for block in range(tl.load(ends + slot - 1, slot > 0, other=0), tl.load(ends + slot)):
            ours = tl.cast(block, tl.int64) * HEIGHT + tl.minimum(rows, HEIGHT - 1)[:, None]
            theirs = tl.cast(block, tl.int64) * WIDTH + tl.minimum(cols, WIDTH - 1)[None, :]
            a = as_operand(tl.load(left + ours * GROUP + lanes[None, :]), NATIVE)
            b = as_operand(tl.load(right + theirs * GROUP + lanes[:, None]), NATIVE)
            total += tl.dot(a, b) * (tl.load(left_scales + ours) * tl.load(right_scales + theirs))
        cells = out + expert * (HEIGHT * WIDTH) + rows[:, None] * WIDTH + cols[None, :]
        tl.store(cells, total, (rows < HEIGHT)[:, None] & (cols < WIDTH)[None, :])


@checked
def fp8_weight_grad(
    left: Columns, right: Columns, out: Tensor, first_slot: int, limits: DeviceLimits
) -> None:
    """As `weight_grad`, from what `quantize_columns` has made of its operands."""
    (experts, height, width), rest = out.shape, (left.scales, right.scales, left.ends, out)
    strips = experts * ceil_div(height, SIDE)
    if limits.arch == 90 and out.itemsize == 2:
        from moe_comm.triton_kernels.hopper_fp8 import large_fp8_weight_grad
        from moe_comm.triton_kernels.hopper_parts import WARPS

        units = strips * ceil_div(width, 2 * SIDE)
        codes = (
            Descriptor.of_e4m3(s.data, s.data.shape[0] * s.data.shape[1], SIDE)
            for s in (left, right)
        )
        blocks, given = limits.persistent(units), (*codes, *rest)
        return launch(
            large_fp8_weight_grad,
            limits,
            blocks,
            WARPS,
            given,
            (units, first_slot),
            (height, width),
        )
    units, constants = (
        strips * ceil_div(width, SIDE),
        (*_in_blocks(height, width), has_e4m3(limits)),
    )
    operands = as_e4m3(left.data, limits), as_e4m3(right.data, limits), *rest
    return launch(
        _fp8_weight_grad, limits, units, _WARPS, operands, (units, first_slot), constants, 2
    )
