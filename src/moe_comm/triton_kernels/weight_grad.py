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


@triton.jit
def _rows_of(ends: tl.tensor, group: tl.tensor, wanted: tl.tensor) -> tl.tuple:
    start = tl.load(ends + group - 1, wanted & (group > 0), other=0)
    return start, tl.load(ends + group, wanted, other=0)


@triton.jit(do_not_specialize=["experts", "rounds", "slots", "first_slot"])
def _weight_grad(
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    ends: tl.tensor,
    experts: tl.tensor,
    rounds: tl.tensor,
    slots: tl.tensor,
    first_slot: tl.tensor,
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
            start, stop = _rows_of(ends, round_ * slots + first_slot + expert, True)
            a_at = left + start.to(tl.int64) * HEIGHT + steps[None, :] * HEIGHT + rows
            b_at = right + start.to(tl.int64) * WIDTH + steps[:, None] * WIDTH + cols
            for done in range(start, stop, STEP):
                a = tl.load(a_at, (rows < HEIGHT) & (steps < stop - done)[None, :], other=0)
                b = tl.load(b_at, (cols < WIDTH) & (steps < stop - done)[:, None], other=0)
                total = tl.dot(a, b, total, input_precision=PRECISION)
                a_at += STEP * HEIGHT
                b_at += STEP * WIDTH
        cell = out + (tl.cast(expert, tl.int64) * HEIGHT + rows) * WIDTH + cols
        tl.store(cell, total, (rows < HEIGHT) & (cols < WIDTH))


@triton.jit(do_not_specialize=["experts", "rounds", "slots", "first_slot"])
def _weight_grad_by_tma(
    left: tl.tensor_descriptor,
    right: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    ends: tl.tensor,
    experts: tl.tensor,
    rounds: tl.tensor,
    slots: tl.tensor,
    first_slot: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
    MOST_ROUNDS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    TILES: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS * ACROSS
    # Flattened, the loop loads the next tile's operands while it stores this one.
    for unit in tl.range(tl.program_id(0), experts * TILES, tl.num_programs(0), flatten=True):
        expert, row, col = unit // TILES, unit % TILES // ACROSS * ROWS, unit % ACROSS * COLS
        if MOST_ROUNDS == 1:
            start, stop = _rows_of(ends, first_slot + expert, True)
            depth = stop - start
        else:  # One loop takes all rounds, each of which is padded to whole steps.
            numbers = tl.arange(0, MOST_ROUNDS)
            starts, stops = _rows_of(ends, numbers * slots + first_slot + expert, numbers < rounds)
            depths = tl.cdiv(stops - starts, STEP) * STEP
            lasts, depth = tl.cumsum(depths), tl.sum(depths)
            firsts = lasts - depths
        depth = tl.maximum(depth, 1)  # Flattening needs a step in each tile.
        tl.assume(depth > 0)
        total = tl.zeros((ROWS, COLS), tl.float32)
        for done in range(0, depth, STEP):
            if MOST_ROUNDS == 1:
                first, count, skip = start, stop - start, done
            else:
                now = (firsts <= done) & (done < lasts)
                first, skip = tl.sum(tl.where(now, starts - firsts + done, 0)), 0
                count = tl.sum(tl.where(now, stops, 0)) - first
            a = load_ragged(left, first, count, [skip, row])
            total = tl.dot(a.T, load_ragged(right, first, count, [skip, col]), total)
        parts = halves(total.to(out.dtype))  # A half needs less shared memory.
        for part in tl.static_range(2):
            half = parts[part].reshape(1, ROWS, COLS // 2)
            out.store([expert, row, col + part * (COLS // 2)], half)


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
) -> None:
    """Writes, for each expert, the transpose of its rows of `left` times its rows of `right`.

    All are contiguous. `ends` is `[rounds, slots]`, for rows that are ordered by round and then by
    expert. `out` has the slots from `first_slot` on. `most_rounds` is a power of two that bounds
    the rounds, and `rows_each` is as for `grouped_gemm`.
    """
    experts, height, width = out.shape
    tile = tile_for(MAX_ROWS, left.itemsize, limits.arch)
    tile = fitted(tile, height, width, MAX_ROWS, left.itemsize)
    units = experts * ceil_div(height, tile.rows) * ceil_div(width, tile.cols)
    numbers, sizes = (
        (experts, *ends.shape, first_slot),
        (height, width, tile.rows, tile.cols, tile.depth),
    )
    large = limits.arch == 90 and tile == LARGE and rows_each > FEW_ROWS
    if large and all(can_describe(tensor, height, width) for tensor in (left, right, out)):
        operands = (
            Descriptor.ragged(left, (tile.depth, tile.rows)),
            Descriptor.ragged(right, (tile.depth, tile.cols)),
            Descriptor(
                out, tuple(out.shape), (height * width, width, 1), (1, tile.rows, tile.cols // 2)
            ),
            ends,
        )
        units, constants = limits.persistent(units), (*sizes, most_rounds)
        kernel = _weight_grad_by_tma
        launch(kernel, limits, units, tile.warps, operands, numbers, constants, tile.stages)
    else:
        plain, more = (left, right, out, ends), (*sizes, precision(left.dtype))
        launch(_weight_grad, limits, units, tile.warps, plain, numbers, more, tile.stages)
