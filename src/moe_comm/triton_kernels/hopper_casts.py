"""The kernels of `fp8_casts` that transpose in registers.

A thread loads a few neighbouring values from each of 16 rows of the source. It then holds 16
neighbours for each of a few rows of the result, and eight lanes write 128 bytes of one together.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from moe_comm.formats.experts import Columns
from moe_comm.triton_kernels.fp8_casts import STRIP, cast_tile, cast_weights, groups_of_rows
from moe_comm.triton_kernels.gemm_parts import find_tile, in_memory
from moe_comm.triton_kernels.hopper_parts import PLAIN, load_cells
from moe_comm.triton_kernels.launch import pdl_wait
from moe_comm.triton_kernels.quant import GROUP, encode

WEIGHT_WARPS, BATCH_WARPS = 4, 8
_STAGES = tl.constexpr(3)
BY_THREAD = tl.constexpr(gl.BlockedLayout([1], [32], [BATCH_WARPS], [0]))


@gluon.constexpr_function
def transposing(rows: int, warps: int, for_loads: bool) -> gl.DistributedLinearLayout:
    """Of a tile of the result. The two differ only in the order of a thread's registers."""
    each = rows // (4 * warps)
    down = [[2**n, 0] for n in range(each.bit_length() - 1)]
    across = [[0, 2**n] for n in range(4)]
    return gl.DistributedLinearLayout(
        reg_bases=down + across if for_loads else across + down,
        lane_bases=[[each, 0], [2 * each, 0], [0, 16], [0, 32], [0, 64]],
        warp_bases=[[4 * each << n, 0] for n in range(warps.bit_length() - 1)],
        block_bases=[],
        shape=[rows, GROUP.value],
    )


@gluon.jit
def tile_of(ROWS: tl.constexpr) -> tl.tuple:
    LAYOUT: tl.constexpr = transposing(ROWS, gl.num_warps(), True)
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return rows[:, None], gl.arange(0, GROUP, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def store_transposed(
    cells: tl.tensor, values: tl.tensor, inside: tl.tensor, NATIVE: tl.constexpr
) -> None:
    """Values change places before they are cast, while each still has a register of its own."""
    LAYOUT: tl.constexpr = transposing(values.shape[0], gl.num_warps(), False)
    inside, values = gl.broadcast(inside, values)
    cells, inside = gl.convert_layout(cells, LAYOUT), gl.convert_layout(inside, LAYOUT)
    gl.store(cells, encode(gl.convert_layout(values, LAYOUT, assert_trivial=True), NATIVE), inside)


@gluon.jit(do_not_specialize=["experts"])
def transpose_weights(
    weight: tl.tensor,
    out: tl.tuple,
    experts: tl.tensor,
    SHAPE: tl.constexpr,
    STRIDES: tl.constexpr,
    NATIVE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    cast_weights(weight, out, experts, tile_of(GROUP), store_transposed, SHAPE, STRIDES, NATIVE)


@gluon.jit
def _fetch(
    ring: tl.tuple, step: tl.tensor, span: tl.tuple, rows: tl.tuple, scales: tl.tuple
) -> None:
    """Starts to load a tile of the columns in `span`.

    `rows` has pointers to the rows, and whether each exists. So has `scales`, unless it is None.
    """
    tiles, tile_scales = ring
    col = span[0] + step * tiles.shape[2]
    cols = col + gl.arange(0, tiles.shape[2], gl.SliceLayout(0, rows[0].type.layout))[None, :]
    load_cells(tiles.index(step % _STAGES), rows[0] + cols, rows[1] & (cols < span[1]))
    if scales is not None:
        wanted = scales[1] & (col < span[1])
        load_cells(tile_scales.index(step % _STAGES), scales[0] + col // GROUP, wanted)
    async_copy.commit_group()


@gluon.jit(do_not_specialize=["rounds", "stored"])
def transpose_batch(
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
    """A tile is 128 bytes of each row. The next two are on their way to shared memory meanwhile."""
    STRIPS: tl.constexpr = (WIDTH + STRIP - 1) // STRIP
    # Lanes that read rows 16 apart use different banks.
    SWIZZLED: tl.constexpr = gl.SwizzledSharedLayout(COLS // 8, 16, 8, [1, 0])
    FETCH: tl.constexpr = gl.BlockedLayout([1, COLS // 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    data, scales, sources = batch
    tiles = gl.allocate_shared_memory(data.dtype.element_ty, [_STAGES, GROUP, COLS], SWIZZLED)
    ring = tiles, gl.allocate_shared_memory(gl.float32, [_STAGES, GROUP], PLAIN)
    pdl_wait(USE_PDL)
    groups, tile = gl.arange(0, GROUPS, BY_THREAD), tile_of(COLS)
    starts, stops, blocks = groups_of_rows(ends, out, rounds, groups, SLOTS, MOST_ROUNDS)
    for unit in range(gl.program_id(0), blocks * STRIPS, gl.num_programs(0)):
        block, left = unit // STRIPS, unit % STRIPS * STRIP
        span = left, gl.minimum(left + STRIP, WIDTH)
        _, first, stop, _ = find_tile(block, groups, starts, stops, GROUP, 1)
        wanted = first + gl.arange(0, GROUP, gl.SliceLayout(1, FETCH))[:, None]
        found, real = in_memory(wanted, wanted < stop, sources, stored)
        rows = data + found * WIDTH, real
        if scales is None:
            of_rows = None
        else:
            lanes = first + gl.arange(0, GROUP, BY_THREAD)
            own, exists = in_memory(lanes, lanes < stop, sources, stored)
            of_rows = scales + own * ((WIDTH + GROUP - 1) // GROUP), exists
        for ahead in gl.static_range(_STAGES - 1):
            _fetch(ring, ahead, span, rows, of_rows)
        for step in range(gl.cdiv(span[1] - left, COLS)):
            async_copy.wait_group(_STAGES - 2)
            tl.debug_barrier()
            _fetch(ring, step + _STAGES - 1, span, rows, of_rows)
            LAYOUT: tl.constexpr = transposing(COLS, gl.num_warps(), True)
            values = tiles.index(step % _STAGES).permute((1, 0)).load(LAYOUT)
            if scales is None:
                by_row = None
            else:
                by_row = ring[1].index(step % _STAGES).load(gl.SliceLayout(0, LAYOUT))[None, :]
            corner = block, left + step * COLS
            cast_tile(values, by_row, out, corner, tile, store_transposed, WIDTH, NATIVE)
        async_copy.wait_group(0)
        tl.debug_barrier()
