"""The weights' gradients in FP8, from operands that `quantize_columns` has transposed."""

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.formats.config import ceil_div
from moe_comm.formats.experts import Columns
from moe_comm.formats.quant import GROUP as SIDE
from moe_comm.triton_kernels.descriptors import Descriptor
from moe_comm.triton_kernels.launch import checked, launch, pdl_wait
from moe_comm.triton_kernels.quant import GROUP, has_e4m3
from moe_comm.triton_kernels.quantised_gemm import as_e4m3, as_operand
from moe_comm.utils.device import DeviceLimits

_WARPS = 8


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
        from moe_comm.triton_kernels.hopper_fp8_grad import large_fp8_weight_grad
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
        (height, ceil_div(height, SIDE), width, ceil_div(width, SIDE), has_e4m3(limits)),
    )
    operands = as_e4m3(left.data, limits), as_e4m3(right.data, limits), *rest
    return launch(
        _fp8_weight_grad, limits, units, _WARPS, operands, (units, first_slot), constants, 2
    )
