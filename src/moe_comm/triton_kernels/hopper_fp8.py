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
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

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
    release,
    sources_of,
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
_GATHER = tl.constexpr(by_rows(16, 4))  # A thread has registers for the addresses of four rows.
# A thread has eight neighbouring columns. Rows stay in their warp, so shuffles make this layout.
_TO_STORE = tl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [0, 4], [8, 0], [0, 32], [0, 64]],
        lane_bases=[[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, 128],
    )
)


class _Ring(NamedTuple):
    """Shared memory. A stage has one block of rows and two of columns, and their scales."""

    rows: Shared
    cols: Shared
    row_scales: Shared
    col_scales: Shared  # One for a block, or one for each of its columns.
    full: Shared
    empty: Shared
    notes: Shared  # What the loader has found out about a tile.


@gluon.jit
def _new_ring(COL_SCALES: tl.constexpr, LOADERS: tl.constexpr) -> _Ring:
    full, empty = new_barriers(1 + 32 * LOADERS), new_barriers(2)  # TMA, and those warps' threads.
    hopper.fence_async_shared()
    return _Ring(
        gl.allocate_shared_memory(gl.float8e4nv, [STAGES, GROUP, GROUP], _BLOCK),
        gl.allocate_shared_memory(gl.float8e4nv, [2 * STAGES, GROUP, GROUP], _BLOCK),
        gl.allocate_shared_memory(gl.float32, [STAGES, GROUP], PLAIN),
        gl.allocate_shared_memory(gl.float32, [2 * STAGES, COL_SCALES], PLAIN),
        full,
        empty,
        new_notes(),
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

    With `stored`, the first block is gathered, and `at` has all of its rows.
    """
    stage = count % STAGES
    full = ring.full.index(stage)
    wait_until_empty(ring, count)
    if stored is None:
        mbarrier.expect(full, 3 * GROUP * GROUP)
        load_block(sides[0], [at[0], at[3]], full, ring.rows.index(stage))
    else:
        tl.debug_barrier()  # No warp may fall a whole turn of the ring behind.
        mbarrier.expect(full, 2 * GROUP * GROUP)
    load_cells(ring.row_scales.index(stage), scales[0])
    for n in gl.static_range(2):
        load_block(sides[1], [at[1 + n], at[3]], full, ring.cols.index(2 * stage + n))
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
    return own.load(_BY_ROW)[:, None]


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
    by_col = ring.col_scales.index(2 * (count & (STAGES - 1)) + BLOCK)
    if by_col.shape[0] == 1:
        factors = by_row * by_col.load(_BY_COL)[None, :]
        product = hopper.warpgroup_mma_wait(0, (started,))
    else:  # There are no registers to load so many ahead.
        product = hopper.warpgroup_mma_wait(0, (started,))
        factors = by_row * by_col.load(_BY_COL)[None, :]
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
    out: tl.tensor, values: tl.tensor, corner: tl.tuple, ends: tl.tuple, WIDTH: tl.constexpr
) -> None:
    """Writes a block to a contiguous matrix, but for the rows and columns from `ends` on."""
    rows = gl.arange(0, SIDE_ROWS, gl.SliceLayout(1, _TO_STORE))[:, None]
    cols = gl.arange(0, GROUP, gl.SliceLayout(0, _TO_STORE))[None, :]
    inside = (rows < ends[0] - corner[0]) & (cols < ends[1] - corner[1])
    out += corner[0].to(gl.int64) * WIDTH + corner[1]
    gl.store(out + rows * WIDTH + cols, gl.convert_layout(values, _TO_STORE), inside)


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
        expert, first = read_note(ring, tile, 0), read_note(ring, tile, 1) + SIDE * SIDE_ROWS
        stop, across = read_note(ring, tile, 2), read_note(ring, tile, 3)
        col, other = _first_columns(across, S)
        left = _rounded(left, bias, expert, col, S.WIDTH, S.DTYPE)
        right = _rounded(right, bias, expert, other, S.WIDTH, S.DTYPE)
        if out is not None:
            _store(out, left, (first, col), (stop, S.WIDTH), S.WIDTH)
            _store(out, right, (first, other), (stop, S.WIDTH), S.WIDTH)
        if S.PAIRED:
            values = gated(left, right, S.ALPHA, S.SHIFT, S.LIMIT).to(S.DTYPE).to(gl.float32)
            scale, factor = choose_scales(gl.max(gl.abs(values), 1), "float32")
            rows = first + gl.arange(0, SIDE_ROWS, _BY_ROW)
            cells = code_scales + rows.to(gl.int64) * (S.WIDTH // 2 // GROUP) + across
            gl.store(cells, scale, rows < stop)
            code = encode(values * factor[:, None], True)
            _store(codes, code, (first, col), (stop, S.WIDTH // 2), S.WIDTH // 2)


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
    ring = _new_ring(1, LOADERS)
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
            own = (
                left_scales + block * HEIGHT + gl.minimum(row + lanes, HEIGHT - 1),
                by_col + gl.minimum(col + lanes, WIDTH - 1),
                by_col + gl.minimum(col + GROUP + lanes, WIDTH - 1),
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
        own = out + expert.to(gl.int64) * (HEIGHT * WIDTH)
        for n in gl.static_range(2):
            corner = row + SIDE * SIDE_ROWS, across * COLS + n * GROUP
            values = gl.where(steps > 0, totals[n], 0.0).to(out.dtype.element_ty)
            _store(own, values, corner, (HEIGHT, WIDTH), WIDTH)
        tile, count = tile + 1, count + gl.maximum(steps, 1)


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
    ring = _new_ring(GROUP, 1)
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
