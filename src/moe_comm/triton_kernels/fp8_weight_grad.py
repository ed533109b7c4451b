"""The weights' gradients in FP8, from operands that `quantize_columns` has transposed."""

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.formats.config import ceil_div
from moe_comm.formats.experts import Columns
from moe_comm.formats.quant import GROUP as SIDE
from moe_comm.triton_kernels.descriptors import Descriptor, can_describe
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
    STRIDES: tl.constexpr,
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
            by_col = tl.load(right_scales + tl.cast(block, tl.int64) * ACROSS + unit % ACROSS)
            total += tl.dot(a, b) * (tl.load(left_scales + ours) * by_col)
        cells = out + expert * (HEIGHT * WIDTH) + rows[:, None] * STRIDES[0] + cols * STRIDES[1]
        tl.store(cells, total, (rows < HEIGHT)[:, None] & (cols < WIDTH)[None, :])


@checked
def fp8_weight_grad(
    left: Columns, right: Columns, out: Tensor, first_slot: int, limits: DeviceLimits
) -> None:
    """As `weight_grad`, from what `quantize_columns` has made of its operands.

    `right` is of a batch that was e4m3, and `left` of one that was not. `out` or `out.mT` is
    contiguous.
    """
    (experts, height, width), rest = out.shape, (left.scales, right.scales, left.ends)
    strips, transposed = experts * ceil_div(height, SIDE), out.stride(2) != 1
    if limits.arch == 90 and can_describe(out, max(out.stride()[1:])):
        from moe_comm.triton_kernels.hopper_fp8_grad import large_fp8_weight_grad
        from moe_comm.triton_kernels.hopper_parts import WARPS

        units = strips * ceil_div(width, 2 * SIDE)
        codes = (
            Descriptor.of_e4m3(s.data, s.data.shape[0] * s.data.shape[1], SIDE)
            for s in (left, right)
        )
        results = Descriptor.ragged(out.mT, (128, 64)) if transposed else Descriptor.of_results(out)
        given = (*codes, *rest, results), (units, first_slot), (height, width, transposed)
        return launch(large_fp8_weight_grad, limits, limits.persistent(units), WARPS, *given)
    sizes = height, ceil_div(height, SIDE), width, ceil_div(width, SIDE)
    units, constants = strips * sizes[3], (*sizes, tuple(out.stride()[1:]), has_e4m3(limits))
    operands = as_e4m3(left.data, limits), as_e4m3(right.data, limits), *rest, out
    return launch(
        _fp8_weight_grad, limits, units, _WARPS, operands, (units, first_slot), constants, 2
    )
