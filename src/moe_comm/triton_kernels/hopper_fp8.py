"""The large FP8 GEMMs on Hopper, in the form that `hopper_parts` describes.

Each 128 channels' product has to leave the tensor cores to be scaled. Triton keeps a block's warps
in step, so the cores would then stand idle. Here one warpgroup scales while the other multiplies.
One warp loads, or four if the rows are gathered.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.tools.ragged_tma import to_ragged_indices

from moe_comm.triton_kernels.activation import gated
from moe_comm.triton_kernels.gemm_parts import expert_rows, find_tile, is_stored, rows_of_group
from moe_comm.triton_kernels.hopper_parts import (
    COLS,
    FOUR_WARPS,
    ONE_WARP,
    PLAIN,
    SIDE_ROWS,
    STAGES,
    Shared,
    by_rows,
    gather,
    load_block,
    load_cells,
    new_barriers,
    new_notes,
    read_note,
    reinterpret,
    release,
    sources_of,
    store_block,
    tile_of_gradient,
    wait_until_empty,
    wait_until_full,
    write_note,
)
from moe_comm.triton_kernels.launch import pdl_wait_alone
from moe_comm.triton_kernels.quant import GROUP, choose_scales, encode

_FMA = tl.constexpr("fma.rn.f32 $0, $1, $2, $3;")

_PRODUCT = tl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
_BY_ROW, _BY_COL = (tl.constexpr(gl.SliceLayout(dim, _PRODUCT.value)) for dim in (1, 0))
_BLOCK = tl.constexpr(gl.NVMMASharedLayout(128, 8, 2))  # As in `descriptors`.
_RESULTS = tl.constexpr(gl.NVMMASharedLayout(128, 16, 4))
_GATHER = tl.constexpr(by_rows(16, 4))  # A thread has registers for the addresses of four rows.


class _Ring(NamedTuple):
    """Shared memory. A stage has one block of rows and two of columns, and their scales.

    A weight's gradient has room only for narrow scales, which are powers of two: exponents for its
    rows, and bfloat16 for its columns.
    """

    rows: Shared
    cols: Shared
    row_scales: Shared
    col_scales: Shared  # One for a block, or one for each of its columns.
    full: Shared
    empty: Shared
    notes: Shared  # What the loader has found out about a tile.
    results: Shared  # A block for each warpgroup, on its way out.


@gluon.jit
def _new_ring(GRADIENT: tl.constexpr, LOADERS: tl.constexpr, DTYPE: tl.constexpr) -> _Ring:
    COL_SCALES: tl.constexpr = [2 * STAGES, GROUP if GRADIENT else 1]
    full, empty = new_barriers(1 + 32 * LOADERS), new_barriers(2)  # TMA, and those warps' threads.
    hopper.fence_async_shared()
    return _Ring(
        gl.allocate_shared_memory(gl.float8e4nv, [STAGES, GROUP, GROUP], _BLOCK),
        gl.allocate_shared_memory(gl.float8e4nv, [2 * STAGES, GROUP, GROUP], _BLOCK),
        gl.allocate_shared_memory(gl.uint8 if GRADIENT else gl.float32, [STAGES, GROUP], PLAIN),
        gl.allocate_shared_memory(gl.bfloat16 if GRADIENT else gl.float32, COL_SCALES, PLAIN),
        full,
        empty,
        new_notes(1 if GRADIENT else 4),
        gl.allocate_shared_memory(DTYPE, [2, 1, 1, SIDE_ROWS, GROUP], _RESULTS),
    )


@gluon.jit
def _fill(
    ring: _Ring,
    count: tl.tensor,
    sides: tl.tuple,
    at: tl.tuple,
    scales: tl.tuple,
    stored: tl.tensor = None,
    DEPTH: tl.constexpr = None,
) -> None:
    """Loads step number `count`. `at` has the first row of each of its blocks, and their column.

    With `stored`, the first block is gathered, and `at` has all of its rows. `scales` are the
    addresses of the blocks' scales, or narrow ones themselves.
    """
    stage = count % STAGES
    full = ring.full.index(stage)
    wait_until_empty(ring, count)
    NARROW: tl.constexpr = ring.row_scales.dtype == gl.uint8
    if NARROW:
        ring.row_scales.index(stage).store(scales[0])
        ring.col_scales.index(2 * stage).store(scales[1])
        ring.col_scales.index(2 * stage + 1).store(scales[2])
        tl.debug_barrier()  # One thread's arrival announces all of them.
    if stored is None:
        mbarrier.expect(full, 3 * GROUP * GROUP)
        load_block(sides[0], [at[0], at[3]], full, ring.rows.index(stage))
    else:
        tl.debug_barrier()  # No warp may fall a whole turn of the ring behind.
        mbarrier.expect(full, 2 * GROUP * GROUP)
    if not NARROW:
        load_cells(ring.row_scales.index(stage), scales[0])
    for n in gl.static_range(2):
        load_block(sides[1], [at[1 + n], at[3]], full, ring.cols.index(2 * stage + n))
        if not NARROW:
            load_cells(ring.col_scales.index(2 * stage + n), scales[1 + n])
    if stored is None:
        async_copy.mbarrier_arrive(full, increment_count=False)
    else:
        gather(ring.rows.index(stage), full, sides[0], at[0], stored, at[3], DEPTH)


@gluon.jit
def _await_scales(ring: _Ring, count: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    """Waits for a step, and returns the scales of a warpgroup's rows."""
    wait_until_full(ring, count)
    own = ring.row_scales.index(count & (STAGES - 1)).slice(SIDE * SIDE_ROWS, SIDE_ROWS)
    scales = own.load(_BY_ROW)[:, None]
    if scales.dtype == gl.uint8:
        scales = (scales.to(gl.int32) << 23).to(gl.float32, bitcast=True)
    return scales


@gluon.jit
def _start(
    ring: _Ring, count: tl.tensor, BLOCK: tl.constexpr, last: tl.tensor, SIDE: tl.constexpr
) -> tl.tensor:
    """Starts a step's product with one block of columns. It overwrites the `last` product."""
    stage = count & (STAGES - 1)
    rows = ring.rows.index(stage).slice(SIDE * SIDE_ROWS, SIDE_ROWS)
    # If ptxas knew that `last` is not read, it would take other registers, and spill.
    never, cols = gl.num_programs(1) > 1, ring.cols.index(2 * stage + BLOCK).permute((1, 0))
    return hopper.warpgroup_mma(rows, cols, last, use_acc=never, is_async=True)


@gluon.jit
def _add(
    ring: _Ring,
    count: tl.tensor,
    BLOCK: tl.constexpr,
    total: tl.tensor,
    started: tl.tensor,
    by_row: tl.tensor,
) -> tl.tuple:
    """Waits for that product. Returns the new total, and the product."""
    by_col = ring.col_scales.index(2 * (count & (STAGES - 1)) + BLOCK).load(_BY_COL)[None, :]
    if by_col.shape[1] == 1:
        factors = by_row * by_col
        product = hopper.warpgroup_mma_wait(0, (started,))
    else:  # There are no registers to make so many ahead.
        product = hopper.warpgroup_mma_wait(0, (started,))
        factors = by_row * by_col.to(gl.float32)
    # LLVM would move a plain sum behind the next product, and two of those do not fit in registers.
    terms = product, factors, total
    return gl.inline_asm_elementwise(_FMA, "=f,f,f,f", terms, gl.float32, False, 1), product


@gluon.jit
def _multiply(ring: _Ring, first: tl.tensor, steps: tl.tensor, SIDE: tl.constexpr) -> tl.tuple:
    """A warpgroup's rows of a tile, as two blocks of columns, from one step or more.

    The tensor cores stay busy only if nothing but the scaling lies between two products. So the
    loop turns, waits for stages and releases them while a product is being made.
    """
    left = gl.zeros((SIDE_ROWS, GROUP), gl.float32, _PRODUCT)
    right = gl.zeros((SIDE_ROWS, GROUP), gl.float32, _PRODUCT)
    coming, final = _await_scales(ring, first, SIDE), first + steps - 1
    started = _start(ring, first, 0, gl.zeros((SIDE_ROWS, GROUP), gl.float32, _PRODUCT), SIDE)
    for count in range(first, final):
        release(ring, count + STAGES - 1, count > first)  # The step before.
        left, product = _add(ring, count, 0, left, started, coming)
        started = _start(ring, count, 1, product, SIDE)
        by_row, coming = coming, _await_scales(ring, count + 1, SIDE)
        right, product = _add(ring, count, 1, right, started, by_row)
        started = _start(ring, count + 1, 0, product, SIDE)
    release(ring, final + STAGES - 1, final > first)
    left, product = _add(ring, final, 0, left, started, coming)
    right, _ = _add(ring, final, 1, right, _start(ring, final, 1, product, SIDE), coming)
    release(ring, final)
    return left, right


@gluon.jit
def _store(
    out: tl.tensor_descriptor, values: tl.tensor, at: tl.tuple, ring: _Ring, SIDE: tl.constexpr
) -> None:
    """Writes a warpgroup's rows of a block. `at` has the tile's first row, its end, and a column.

    TMA takes them from shared memory, so the next tile begins while the last block drains.
    """
    own = ring.results.index(SIDE)
    if out.dtype != own.dtype:
        own = reinterpret(own, out.dtype, [2] + out.block_type.shape, out.layout).index(0)  # noqa: RUF005
    tma.store_wait(0)
    tl.debug_barrier()
    own.reshape([SIDE_ROWS, GROUP]).store(values)
    hopper.fence_async_shared()
    tl.debug_barrier()
    outer, inner, row = to_ragged_indices(at[0], at[1] - at[0], SIDE * SIDE_ROWS)
    store_block(out, [outer, inner, row, at[2]], own)


class _Constants(NamedTuple):
    EXPERTS: int
    EXPERTS_POW2: int
    DEPTH: int
    WIDTH: int
    PAIRED: bool  # Whether a tile's blocks are the same columns of the gate and of `up`.
    DTYPE: tl.dtype
    ALPHA: float
    SHIFT: float
    LIMIT: float


@gluon.jit
def _first_columns(across: tl.tensor, S: tl.constexpr) -> tl.tuple:
    col = across * (GROUP if S.PAIRED else 2 * GROUP)
    return col, col + (S.WIDTH // 2 if S.PAIRED else GROUP)


@gluon.jit
def _load_gemm(
    ring: _Ring,
    units: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    x_scales: tl.tensor,
    scales: tl.tensor,
    ends: tl.tensor,
    window: tl.tensor,
    sources: tl.tensor,
    stored: tl.tensor,
    S: tl.constexpr,
) -> None:
    STEPS: tl.constexpr = (S.DEPTH + GROUP - 1) // GROUP
    BLOCKS: tl.constexpr = (S.WIDTH + GROUP - 1) // GROUP
    LOADER: tl.constexpr = ONE_WARP if sources is None else FOUR_WARPS
    numbers, tile = gl.arange(0, S.EXPERTS_POW2, LOADER), 0
    lanes, lone = gl.arange(0, GROUP, LOADER), gl.arange(0, 1, LOADER)
    for unit in range(gl.program_id(0), units, gl.num_programs(0)):
        starts, stops = expert_rows(ends, window, numbers, S.EXPERTS)
        at = find_tile(unit, numbers, starts, stops, GROUP, (BLOCKS + 1) // 2)
        write_note(ring, tile, at, LOADER)
        expert, first, stop, across = at
        col, other = _first_columns(across, S)
        rows = gl.minimum(first + lanes, stop - 1)
        if sources is not None:
            gathered = sources_of(sources, first, stop, GROUP, _GATHER)
            rows = gl.load(sources + rows)
            rows = gl.where(is_stored(rows, stored), rows, 0)
        by_row = x_scales + rows.to(gl.int64) * STEPS
        left = scales + (expert * BLOCKS + col // GROUP) * STEPS
        right = scales + (expert * BLOCKS + gl.minimum(other // GROUP, BLOCKS - 1)) * STEPS
        for step in range(STEPS):
            count, cols = tile * STEPS + step, (expert * S.WIDTH + col, expert * S.WIDTH + other)
            own = by_row + step, left + step + lone, right + step + lone
            if sources is None:
                _fill(ring, count, (x, weight), (first, cols[0], cols[1], step * GROUP), own)
            else:
                blocks = gathered, cols[0], cols[1], step * GROUP
                _fill(ring, count, (x, weight), blocks, own, stored, S.DEPTH)
        tile += 1


@gluon.jit
def _rounded(
    total: tl.tensor,
    bias: tl.tensor,
    expert: tl.tensor,
    col: tl.tensor,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    if bias is not None:
        cols = col + gl.arange(0, GROUP, _BY_COL)
        total += gl.load(bias + expert * WIDTH + cols, cols < WIDTH, 0).to(gl.float32)[None, :]
    return total.to(DTYPE)


@gluon.jit
def _compute_gemm(
    ring: _Ring,
    units: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    codes: tl.tensor,
    code_scales: tl.tensor,
    S: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    STEPS: tl.constexpr = (S.DEPTH + GROUP - 1) // GROUP
    for tile in range(gl.cdiv(units - gl.program_id(0), gl.num_programs(0))):
        left, right = _multiply(ring, tile * STEPS, STEPS, SIDE)
        expert, first = read_note(ring, tile, 0), read_note(ring, tile, 1)
        stop, across = read_note(ring, tile, 2), read_note(ring, tile, 3)
        col, other = _first_columns(across, S)
        left = _rounded(left, bias, expert, col, S.WIDTH, S.DTYPE)
        right = _rounded(right, bias, expert, other, S.WIDTH, S.DTYPE)
        if out is not None:
            _store(out, left, (first, stop, col), ring, SIDE)
            _store(out, right, (first, stop, other), ring, SIDE)
        if S.PAIRED:
            values = gated(left, right, S.ALPHA, S.SHIFT, S.LIMIT).to(S.DTYPE).to(gl.float32)
            scale, factor = choose_scales(gl.max(gl.abs(values), 1), "float32")
            rows = first + SIDE * SIDE_ROWS + gl.arange(0, SIDE_ROWS, _BY_ROW)
            cells = code_scales + rows.to(gl.int64) * (S.WIDTH // 2 // GROUP) + across
            gl.store(cells, scale, rows < stop)
            code = encode(values * factor[:, None], True).to(gl.float8e4nv, bitcast=True)
            _store(codes, code, (first, stop, col), ring, SIDE)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["stored"])
def large_fp8_gemm(
    x: tl.tensor,
    weight: tl.tensor,
    x_scales: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    codes: tl.tensor,
    code_scales: tl.tensor,
    ends: tl.tensor,
    window: tl.tensor,
    sources: tl.tensor,
    stored: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERTS_POW2: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
    ALPHA: tl.constexpr,
    SHIFT: tl.constexpr,
    LIMIT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """For `quantised_gemm`. `codes` and their scales take the activation."""
    S: tl.constexpr = _Constants(
        EXPERTS, EXPERTS_POW2, DEPTH, WIDTH, codes is not None, DTYPE, ALPHA, SHIFT, LIMIT
    )
    LOADERS: tl.constexpr = 1 if sources is None else 4
    ring = _new_ring(False, LOADERS, DTYPE)
    pdl_wait_alone(USE_PDL)
    starts, stops = expert_rows(ends, window, gl.arange(0, EXPERTS_POW2, FOUR_WARPS), EXPERTS)
    units = gl.sum(gl.cdiv(stops - starts, GROUP), 0) * ((WIDTH + 2 * GROUP - 1) // (2 * GROUP))
    gl.warp_specialize(
        [
            (_compute_gemm, (ring, units, bias, out, codes, code_scales, S, 0)),
            (_compute_gemm, (ring, units, bias, out, codes, code_scales, S, 1)),
            (
                _load_gemm,
                (ring, units, x, weight, x_scales, scales, ends, window, sources, stored, S),
            ),
        ],
        [4, LOADERS],
        [232, 40],
    )


@gluon.jit
def _load_grad(
    ring: _Ring,
    units: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    left_scales: tl.tensor,
    right_scales: tl.tensor,
    ends: tl.tensor,
    first_slot: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    lanes, tile, count = gl.arange(0, GROUP, ONE_WARP), 0, 0
    for unit in range(gl.program_id(0), units, gl.num_programs(0)):
        expert, row, across = tile_of_gradient(unit, HEIGHT, WIDTH)
        start, stop = rows_of_group(ends, first_slot + expert, True)
        col, steps = across * COLS, stop - start
        write_note(ring, tile, (steps,), ONE_WARP)
        # An expert with no rows still takes a stage, which announces its note.
        start = gl.where(steps > 0, start, 0)
        for block in range(start, start + gl.maximum(steps, 1)):
            blocks = block * HEIGHT + row, block * WIDTH + col, block * WIDTH + col + GROUP, 0
            by_col = right_scales + block * WIDTH
            by_row = gl.load(left_scales + block * HEIGHT + gl.minimum(row + lanes, HEIGHT - 1))
            own = (
                (by_row.to(gl.int32, bitcast=True) >> 23).to(gl.uint8),
                gl.load(by_col + gl.minimum(col + lanes, WIDTH - 1)).to(gl.bfloat16),
                gl.load(by_col + gl.minimum(col + GROUP + lanes, WIDTH - 1)).to(gl.bfloat16),
            )
            _fill(ring, count, (left, right), blocks, own)
            count += 1
        tile += 1


@gluon.jit
def _compute_grad(
    ring: _Ring,
    units: tl.tensor,
    out: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    tile, count = 0, 0
    for unit in range(gl.program_id(0), units, gl.num_programs(0)):
        wait_until_full(ring, count)
        steps = read_note(ring, tile, 0)
        totals = _multiply(ring, count, gl.maximum(steps, 1), SIDE)
        expert, row, across = tile_of_gradient(unit, HEIGHT, WIDTH)
        for n in gl.static_range(2):
            at = expert * HEIGHT + row, (expert + 1) * HEIGHT, across * COLS + n * GROUP
            _store(out, gl.where(steps > 0, totals[n], 0.0).to(out.dtype), at, ring, SIDE)
        tile, count = tile + 1, count + gl.maximum(steps, 1)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["units", "first_slot"])
def large_fp8_weight_grad(
    left: tl.tensor,
    right: tl.tensor,
    left_scales: tl.tensor,
    right_scales: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    units: tl.tensor,
    first_slot: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """For `fp8_weight_grad`. A unit is a tile."""
    ring = _new_ring(True, 1, out.dtype)
    pdl_wait_alone(USE_PDL)
    gl.warp_specialize(
        [
            (_compute_grad, (ring, units, out, HEIGHT, WIDTH, 0)),
            (_compute_grad, (ring, units, out, HEIGHT, WIDTH, 1)),
            (
                _load_grad,
                (
                    ring,
                    units,
                    left,
                    right,
                    left_scales,
                    right_scales,
                    ends,
                    first_slot,
                    HEIGHT,
                    WIDTH,
                ),
            ),
        ],
        [4, 1],
        [232, 40],
    )
