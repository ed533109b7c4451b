"""The casts of FP8 training: of the weights, and of a batch by column.

The weights' gradients sum over an expert's rows, and FP8 tensor cores read only along memory. So
both operands are cast again, transposed, with a scale for each column's 128 rows.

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
from moe_comm.triton_kernels.gemm_parts import find_tile, in_memory
from moe_comm.triton_kernels.launch import checked, launch, pdl_wait
from moe_comm.triton_kernels.quant import GROUP, choose_scales, decode, encode, has_e4m3
from moe_comm.utils.device import DeviceLimits

_STRIP = 1024  # The columns of a unit of `quantize_columns`.


@triton.jit
def _store(cells: tl.tensor, code: tl.tensor, inside: tl.tensor) -> None:
    tl.store(cells, code, inside)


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
        code = encode(values * factor, NATIVE)
        store(out[0] + expert * (HEIGHT * WIDTH) + rows * WIDTH + cols, code, inside)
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
        from moe_comm.triton_kernels.hopper_casts import WARPS, transpose_weights

        kernel, warps = transpose_weights, WARPS
    constants = (height, width, across, tiles), tuple(weight.stride()), has_e4m3(limits)
    launch(kernel, limits, experts * tiles, warps, (weight, tuple(out[:2])), (experts,), constants)


@triton.jit
def cast_columns(
    batch: tl.tuple,
    ends: tl.tensor,
    out: Columns,
    counts: tl.tuple,
    groups: tl.tensor,
    tile: tl.tuple,
    store: tl.constexpr,
    SHAPE: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    """`groups` counts through the experts, and for each through the most rounds."""
    WIDTH: tl.constexpr = SHAPE[0]
    SLOTS: tl.constexpr = SHAPE[1]
    MOST_ROUNDS: tl.constexpr = SHAPE[2]
    STRIP: tl.constexpr = SHAPE[3]
    COLS: tl.constexpr = tile[0].shape[0]
    STRIPS: tl.constexpr = (WIDTH + STRIP - 1) // STRIP
    data, scales, sources = batch
    rounds, stored = counts
    slots, numbers = groups // MOST_ROUNDS, groups % MOST_ROUNDS
    at, exists = numbers * SLOTS + slots, (slots < SLOTS) & (numbers < rounds)
    stops = tl.load(ends + at, exists, other=0)
    starts = tl.load(ends + at - 1, exists & (at > 0), other=0)
    blocks = tl.cdiv(stops - starts, GROUP)
    if tl.program_id(0) == 0:
        is_last = (slots < SLOTS) & (numbers == MOST_ROUNDS - 1)
        tl.store(out.ends + slots, tl.cumsum(blocks, 0), is_last)
    units = tl.sum(blocks, 0) * STRIPS
    for unit in tl.range(tl.program_id(0), units, tl.num_programs(0), disable_licm=True):
        block, left = unit // STRIPS, unit % STRIPS * STRIP
        _, first, stop, _ = find_tile(block, groups, starts, stops, GROUP, 1)
        rows, real = in_memory(first + tile[1], first + tile[1] < stop, sources, stored)
        for step in tl.range(tl.cdiv(tl.minimum(STRIP, WIDTH - left), COLS), num_stages=3):
            col = left + step * COLS
            cols = tile[0] + col
            values = tl.load(data + rows * WIDTH + cols, real & (cols < WIDTH), other=0)
            if scales is not None:
                own = scales + rows * ((WIDTH + GROUP - 1) // GROUP) + col // GROUP
                values = decode(values, NATIVE) * tl.load(own, real, other=0)
            values = values.to(tl.float32)
            # Powers of two round nothing again that was cast with them before.
            scale, factor = choose_scales(tl.max(tl.abs(values), 1)[:, None], "gradient")
            cells = tl.cast(block, tl.int64) * WIDTH + cols
            tl.store(out.scales + cells, scale, cols < WIDTH)
            store(out.data + cells * GROUP + tile[1], encode(values * factor, NATIVE), cols < WIDTH)


@triton.jit(do_not_specialize=["rounds", "stored"])
def _quantize_columns(
    batch: tl.tuple,
    ends: tl.tensor,
    out: Columns,
    rounds: tl.tensor,
    stored: tl.tensor,
    SHAPE: tl.constexpr,
    GROUPS: tl.constexpr,
    COLS: tl.constexpr,
    NATIVE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    groups, tile = tl.arange(0, GROUPS), (tl.arange(0, COLS)[:, None], tl.arange(0, GROUP)[None, :])
    cast_columns(batch, ends, out, (rounds, stored), groups, tile, _store, SHAPE, NATIVE)


@checked
def quantize_columns(
    rows: Rows, ends: Tensor, most_rounds: int, out: Columns, limits: DeviceLimits
) -> None:
    """Casts a contiguous batch, which may be e4m3 already.

    `ends` and a `row_map` are the `ends` and `sources` of `weight_grad`.
    """
    (rounds, slots), (blocks, width, _) = ends.shape, out.data.shape
    kernel, warps, step = _quantize_columns, 4, SIDE // rows.data.itemsize
    if limits.arch == 90:
        from moe_comm.triton_kernels.hopper_casts import WARPS, transpose_batch

        kernel, warps, step = transpose_batch, WARPS, min(2 * step, SIDE)
    units, operands = blocks * ceil_div(width, _STRIP), (tuple(rows[:3]), ends, out)
    shape = width, slots, most_rounds, _STRIP
    constants = shape, power_of_two(slots) * most_rounds, step, has_e4m3(limits)
    launch(kernel, limits, units, warps, operands, (rounds, rows.data.shape[0]), constants)
