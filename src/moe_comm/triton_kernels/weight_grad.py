"""The gradient of the experts' weights: a grouped GEMM that sums over each expert's rows."""

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.formats.config import MAX_ROWS, ceil_div
from moe_comm.formats.experts import FEW_ROWS
from moe_comm.triton_kernels.descriptors import Descriptor, can_describe
from moe_comm.triton_kernels.gemm_parts import Results, in_memory, rows_of_group
from moe_comm.triton_kernels.gemm_tiles import LARGE, fitted, precision, tile_for
from moe_comm.triton_kernels.launch import checked, launch, pdl_wait
from moe_comm.utils.device import DeviceLimits


@triton.jit(do_not_specialize=["experts", "rounds", "slots", "first_slot", "stored"])
def _weight_grad(
    left: tl.tensor,
    right: tl.tensor,
    left_sources: tl.tensor,
    right_sources: tl.tensor,
    out: tl.tensor,
    ends: tl.tensor,
    experts: tl.tensor,
    rounds: tl.tensor,
    slots: tl.tensor,
    first_slot: tl.tensor,
    stored: tl.tensor,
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
        for round_ in range(rounds):
            start, stop = rows_of_group(ends, round_ * slots + first_slot + expert, True)
            for done in range(start, stop, STEP):
                a_at, a_real = in_memory(done + steps, steps < stop - done, left_sources, stored)
                b_at, b_real = in_memory(done + steps, steps < stop - done, right_sources, stored)
                a = tl.load(
                    left + a_at[None, :] * HEIGHT + rows, (rows < HEIGHT) & a_real[None, :], 0
                )
                b = tl.load(
                    right + b_at[:, None] * WIDTH + cols, (cols < WIDTH) & b_real[:, None], 0
                )
                total = tl.dot(a, b, total, input_precision=PRECISION)
        cell = out + (tl.cast(expert, tl.int64) * HEIGHT + rows) * WIDTH + cols
        tl.store(cell, total, (rows < HEIGHT) & (cols < WIDTH))


@checked
def weight_grad(
    left: Tensor,
    right: Tensor,
    ends: Tensor,
    out: Tensor,
    first_slot: int,
    rows_each: int,
    most_rounds: int,
    limits: DeviceLimits,
    sources: tuple[Tensor | None, Tensor | None] = (None, None),
) -> None:
    """Writes, for each expert, the transpose of its rows of `left` times its rows of `right`.

    All are contiguous. `ends` is `[rounds, slots]`, for rows that are ordered by round and then by
    expert. `out` has the slots from `first_slot` on. `most_rounds` is a power of two that bounds
    the rounds, and `rows_each` is as for `grouped_gemm`. So are `sources`, which one side may have.
    """
    experts, height, width = out.shape
    tile = tile_for(MAX_ROWS, left.itemsize, limits.arch)
    tile = fitted(tile, height, width, MAX_ROWS, left.itemsize)
    units = experts * ceil_div(height, tile.rows) * ceil_div(width, tile.cols)
    gathers_left = sources[0] is not None
    stored = (left if gathers_left else right).shape[0]
    large = limits.arch == 90 and tile == LARGE and rows_each > FEW_ROWS
    if large and all(can_describe(tensor, height, width) for tensor in (left, right, out)):
        from moe_comm.triton_kernels.hopper_gemm import large_weight_grad
        from moe_comm.triton_kernels.hopper_parts import WARPS

        sides = (
            Descriptor.ragged(side, (tile.depth, size)) if own is None else side
            for side, own, size in zip((left, right), sources, tile[:2], strict=True)
        )
        operands = *sides, sources[not gathers_left], Results(None, out, None), ends
        numbers = units, *ends.shape, first_slot, stored
        constants = height, width, gathers_left, most_rounds
        blocks = limits.persistent(units)
        return launch(large_weight_grad, limits, blocks, WARPS, operands, numbers, constants)
    plain, numbers = (left, right, *sources, out, ends), (experts, *ends.shape, first_slot, stored)
    sizes = height, width, *tile[:3], precision(left.dtype)
    return launch(_weight_grad, limits, units, tile.warps, plain, numbers, sizes, tile.stages)
