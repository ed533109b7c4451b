"""The gradient of the experts' weights: a grouped GEMM that sums over each expert's rows."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import load_ragged

from moe_comm.formats.config import MAX_ROWS, ceil_div
from moe_comm.formats.experts import FEW_ROWS
from moe_comm.triton_kernels.descriptors import Descriptor, can_describe
from moe_comm.triton_kernels.gemm_tiles import LARGE, fitted, halves, precision, tile_for
from moe_comm.triton_kernels.launch import checked, launch, pdl_wait
from moe_comm.utils.device import DeviceLimits


@triton.jit(do_not_specialize=["experts"])
def _weight_grad(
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


@triton.jit(do_not_specialize=["experts"])
def _weight_grad_by_tma(
    left: tl.tensor_descriptor,
    right: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    ends: tl.tensor,
    experts: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    TILES: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS * ACROSS
    # Flattened, the loop loads the next tile's operands while it stores this one.
    for unit in tl.range(tl.program_id(0), experts * TILES, tl.num_programs(0), flatten=True):
        expert, row, col = unit // TILES, unit % TILES // ACROSS * ROWS, unit % ACROSS * COLS
        start = tl.load(ends + expert - 1, expert > 0, other=0)
        count = tl.load(ends + expert) - start
        depth = tl.maximum(count, 1)  # Flattening needs a step in each tile.
        tl.assume(depth > 0)
        total = tl.zeros((ROWS, COLS), tl.float32)
        for done in range(0, depth, STEP):
            a = load_ragged(left, start, count, [done, row])
            total = tl.dot(a.T, load_ragged(right, start, count, [done, col]), total)
        parts = halves(total.to(out.dtype))  # A half needs less shared memory.
        for part in tl.static_range(2):
            half = parts[part].reshape(1, ROWS, COLS // 2)
            out.store([expert, row, col + part * (COLS // 2)], half)


@checked
def weight_grad(
    parts: tuple[tuple[Tensor, Tensor, Tensor], ...],
    out: Tensor,
    rows_each: int,
    shares_gpu: bool,
    limits: DeviceLimits,
) -> None:
    """Writes, for each expert, the transpose of its rows of `left` times its rows of `right`.

    Each part is a batch's contiguous `(left, right, ends)`. `out` is contiguous, and gets their
    sum. `grouped_gemm` describes the other arguments.
    """
    (experts, height, width), (left, right, ends) = out.shape, parts[0]
    tile = tile_for(MAX_ROWS, left.itemsize, limits.arch)
    tile = fitted(tile, height, width, MAX_ROWS, left.itemsize)
    units = experts * ceil_div(height, tile.rows) * ceil_div(width, tile.cols)
    constants = height, width, tile.rows, tile.cols, tile.depth
    large = limits.arch == 90 and tile == LARGE and rows_each > FEW_ROWS and len(parts) == 1
    if large and all(can_describe(tensor, height, width) for tensor in (left, right, out)):
        operands = (
            Descriptor.ragged(left, (tile.depth, tile.rows)),
            Descriptor.ragged(right, (tile.depth, tile.cols)),
            Descriptor(
                out, tuple(out.shape), (height * width, width, 1), (1, tile.rows, tile.cols // 2)
            ),
            ends,
        )
        units = units if shares_gpu else min(units, limits.sms)
        kernel = _weight_grad_by_tma
        launch(kernel, limits, units, tile.warps, operands, (experts,), constants, tile.stages)
    else:
        more = *constants, precision(left)
        launch(_weight_grad, limits, units, tile.warps, (parts, out), (experts,), more, tile.stages)
