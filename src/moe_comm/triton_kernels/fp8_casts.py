"""The casts of FP8 training: of the weights, and of a batch by column.

The weights' gradients sum over an expert's rows, and FP8 tensor cores read only along memory. So
both operands are cast again, transposed, as `Columns` describes.

Each kernel's work is a function of a tile's indices and of how to store it. `hopper_casts` runs
the same functions with layouts that transpose faster.
"""

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.formats.config import ceil_div, power_of_two
from moe_comm.formats.experts import Columns, Quantised
from moe_comm.formats.quant import GROUP as SIDE
from moe_comm.formats.rows import Rows
from moe_comm.triton_kernels.descriptors import is_aligned
from moe_comm.triton_kernels.gemm_parts import find_tile, in_memory
from moe_comm.triton_kernels.launch import checked, launch, pdl_wait
from moe_comm.triton_kernels.quant import GROUP, choose_scales, decode, encode, has_e4m3
from moe_comm.utils.device import DeviceLimits

_SMALLEST_SCALE = tl.constexpr(2.0**-120)  # A block of lost rows gets it, and not zero.
STRIP = tl.constexpr(1024)  # The columns of a unit of `quantize_columns`.


@triton.jit
def _store(cells: tl.tensor, values: tl.tensor, inside: tl.tensor, NATIVE: tl.constexpr) -> None:
    tl.store(cells, encode(values, NATIVE), inside)


@triton.jit
def cast_weights(
    weight: tl.tensor,
    out: tl.tuple,
    experts: tl.tensor,
    tile: tl.tuple,
    store: tl.constexpr,
    SHAPE: tl.constexpr,
    STRIDES: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    HEIGHT: tl.constexpr = SHAPE[0]
    WIDTH: tl.constexpr = SHAPE[1]
    ACROSS: tl.constexpr = SHAPE[2]
    TILES: tl.constexpr = SHAPE[3]
    for unit in tl.range(tl.program_id(0), experts * TILES, tl.num_programs(0), disable_licm=True):
        rows, cols = tile[0] + unit % TILES // ACROSS * GROUP, tile[1] + unit % ACROSS * GROUP
        inside, expert = (rows < HEIGHT) & (cols < WIDTH), tl.cast(unit // TILES, tl.int64)
        cells = weight + expert * STRIDES[0] + rows * STRIDES[1] + cols * STRIDES[2]
        values = tl.load(cells, inside, other=0).to(tl.float32)
        scale, factor = choose_scales(tl.max(tl.max(tl.abs(values), 1), 0), "float32")
        cells = out[0] + expert * (HEIGHT * WIDTH) + rows * WIDTH + cols
        store(cells, values * factor, inside, NATIVE)
        tl.store(out[1] + unit, scale)


@triton.jit(do_not_specialize=["experts"])
def _quantize_weights(
    weight: tl.tensor,
    out: tl.tuple,
    experts: tl.tensor,
    SHAPE: tl.constexpr,
    STRIDES: tl.constexpr,
    NATIVE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    tile = tl.arange(0, GROUP)[:, None], tl.arange(0, GROUP)[None, :]
    cast_weights(weight, out, experts, tile, _store, SHAPE, STRIDES, NATIVE)


@checked
def quantize_weights(weight: Tensor, out: Quantised, limits: DeviceLimits) -> None:
    """Casts `[L, out, in]` of any strides to block FP8."""
    experts, height, width = weight.shape
    tiles = ceil_div(height, SIDE) * (across := ceil_div(width, SIDE))
    kernel, warps = _quantize_weights, 8
    if limits.arch == 90 and weight.stride(1) == 1:
        from moe_comm.triton_kernels.hopper_casts import WEIGHT_WARPS, transpose_weights

        kernel, warps = transpose_weights, WEIGHT_WARPS
    constants = (height, width, across, tiles), tuple(weight.stride()), has_e4m3(limits)
    launch(kernel, limits, experts * tiles, warps, (weight, tuple(out[:2])), (experts,), constants)


@triton.jit
def groups_of_rows(
    ends: tl.tensor,
    out: Columns,
    rounds: tl.tensor,
    groups: tl.tensor,
    SLOTS: tl.constexpr,
    MOST_ROUNDS: tl.constexpr,
) -> tl.tuple:
    """Writes `out.ends`. Returns where the rows of `groups` start and stop, and all their blocks.

    `groups` counts through the experts, and for each through the most rounds.
    """
    slots, numbers = groups // MOST_ROUNDS, groups % MOST_ROUNDS
    at, exists = numbers * SLOTS + slots, (slots < SLOTS) & (numbers < rounds)
    stops = tl.load(ends + at, exists, other=0)
    starts = tl.load(ends + at - 1, exists & (at > 0), other=0)
    blocks = tl.cdiv(stops - starts, GROUP)
    if tl.program_id(0) == 0:
        is_last = (slots < SLOTS) & (numbers == MOST_ROUNDS - 1)
        tl.store(out.ends + slots, tl.cumsum(blocks, 0), is_last)
    return starts, stops, tl.sum(blocks, 0)


@triton.jit
def cast_tile(
    values: tl.tensor,
    by_row: tl.tensor,
    out: Columns,
    corner: tl.tuple,
    tile: tl.tuple,
    store: tl.constexpr,
    WIDTH: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    """Takes `[columns, 128]`, as e4m3 if they have scales. `corner` has a block and a column."""
    block, col = tl.cast(corner[0], tl.int64), corner[1]
    inside = tile[0] < WIDTH - col
    if by_row is None:
        values = values.to(tl.float32)
        scale, factor = choose_scales(tl.max(tl.abs(values), 1)[:, None], "gradient")
        tl.store(out.scales + (block * WIDTH + col) + tile[0], scale, inside)
    else:
        scale = tl.maximum(tl.max(tl.max(by_row, 1), 0), _SMALLEST_SCALE)
        values, factor = decode(values, NATIVE), by_row * (1 / scale)
        tl.store(out.scales + block * ((WIDTH + GROUP - 1) // GROUP) + col // GROUP, scale)
    cells = out.data + (block * WIDTH + col) * GROUP + (tile[0] * GROUP + tile[1])
    store(cells, values * factor, inside, NATIVE)


@triton.jit(do_not_specialize=["rounds", "stored"])
def _quantize_columns(
    batch: tl.tuple,
    ends: tl.tensor,
    out: Columns,
    rounds: tl.tensor,
    stored: tl.tensor,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
    MOST_ROUNDS: tl.constexpr,
    GROUPS: tl.constexpr,
    COLS: tl.constexpr,
    NATIVE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    STRIPS: tl.constexpr = (WIDTH + STRIP - 1) // STRIP
    data, scales, sources = batch
    groups, tile = tl.arange(0, GROUPS), (tl.arange(0, COLS)[:, None], tl.arange(0, GROUP)[None, :])
    starts, stops, blocks = groups_of_rows(ends, out, rounds, groups, SLOTS, MOST_ROUNDS)
    for unit in tl.range(tl.program_id(0), blocks * STRIPS, tl.num_programs(0), disable_licm=True):
        block = tl.cast(unit, tl.int32) // STRIPS
        left = (unit - block * STRIPS) * STRIP
        _, first, stop, _ = find_tile(block, groups, starts, stops, GROUP, 1)
        rows, real = in_memory(first + tile[1], first + tile[1] < stop, sources, stored)
        for step in tl.range(tl.cdiv(tl.minimum(STRIP, WIDTH - left), COLS), num_stages=3):
            col = left + step * COLS
            cols = tile[0] + col
            values = tl.load(data + rows * WIDTH + cols, real & (cols < WIDTH), other=0)
            if scales is None:
                by_row = None
            else:
                own = scales + rows * ((WIDTH + GROUP - 1) // GROUP) + col // GROUP
                by_row = tl.load(own, real, other=0)
            cast_tile(values, by_row, out, (block, col), tile, _store, WIDTH, NATIVE)


@checked
def quantize_columns(
    rows: Rows, ends: Tensor, most_rounds: int, out: Columns, limits: DeviceLimits
) -> None:
    """Casts a contiguous batch, which may be e4m3 already, with powers of two as scales.

    `ends` and a `row_map` are the `ends` and `sources` of `weight_grad`.
    """
    (rounds, slots), (blocks, width, _) = ends.shape, out.data.shape
    kernel, warps, size = _quantize_columns, 4, rows.data.itemsize
    if limits.arch == 90 and size < 4 and is_aligned(rows.data, width):
        from moe_comm.triton_kernels.hopper_casts import BATCH_WARPS, transpose_batch

        kernel, warps = transpose_batch, BATCH_WARPS
    units, operands = blocks * ceil_div(width, STRIP.value), (tuple(rows[:3]), ends, out)
    groups = slots, most_rounds, power_of_two(slots) * most_rounds
    constants = width, *groups, SIDE // size, has_e4m3(limits)
    launch(kernel, limits, units, warps, operands, (rounds, rows.data.shape[0]), constants)
