"""The main loop of the large FP8 GEMMs on Hopper, in the form that `hopper_parts` describes.

Each 128 channels' product has to leave the tensor cores to be scaled. Triton keeps a block's warps
in step, so the cores would then stand idle. Here one warpgroup scales while the other multiplies.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.tools.ragged_tma import to_ragged_indices

from moe_comm.triton_kernels.hopper_parts import (
    PLAIN,
    SIDE_ROWS,
    STAGES,
    Shared,
    gather,
    load_block,
    load_cells,
    new_barriers,
    new_notes,
    reinterpret,
    release,
    store_block,
    wait_until_empty,
    wait_until_full,
)
from moe_comm.triton_kernels.quant import GROUP

_FMA = tl.constexpr("fma.rn.f32 $0, $1, $2, $3;")

_PRODUCT = tl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
BY_ROW, BY_COL = (tl.constexpr(gl.SliceLayout(dim, _PRODUCT.value)) for dim in (1, 0))
_BLOCK = tl.constexpr(gl.NVMMASharedLayout(128, 8, 2))  # As in `descriptors`.
_RESULTS = tl.constexpr(gl.NVMMASharedLayout(128, 16, 4))


class Ring(NamedTuple):
    """Shared memory. A stage has one block of rows and two of columns, and their scales."""

    rows: Shared
    cols: Shared
    row_scales: Shared
    col_scales: Shared  # One for a block.
    full: Shared
    empty: Shared
    notes: Shared  # What the loader has found out about a tile.


@gluon.jit
def new_ring(LOADERS: tl.constexpr) -> Ring:
    full, empty = new_barriers(1 + 32 * LOADERS), new_barriers(2)  # TMA, and those warps' threads.
    hopper.fence_async_shared()
    return Ring(
        gl.allocate_shared_memory(gl.float8e4nv, [STAGES, GROUP, GROUP], _BLOCK),
        gl.allocate_shared_memory(gl.float8e4nv, [2 * STAGES, GROUP, GROUP], _BLOCK),
        gl.allocate_shared_memory(gl.float32, [STAGES, GROUP], PLAIN),
        gl.allocate_shared_memory(gl.float32, [2 * STAGES, 1], PLAIN),
        full,
        empty,
        new_notes(4),
    )


@gluon.jit
def fill(
    ring: Ring,
    count: tl.tensor,
    sides: tl.tuple,
    at: tl.tuple,
    scales: tl.tuple,
    stored: tl.tensor = None,
    DEPTH: tl.constexpr = None,
    has_scales: tl.tensor = None,
) -> None:
    """Loads step number `count`. `at` has the first row of each of its blocks, and their column.

    With `stored`, the first block is gathered, and `at` has all of its rows. Where
    `has_scales` is false, they are loaded as zeros.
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
    load_cells(ring.row_scales.index(stage), scales[0], has_scales)
    for n in gl.static_range(2):
        load_block(sides[1], [at[1 + n], at[3]], full, ring.cols.index(2 * stage + n))
        load_cells(ring.col_scales.index(2 * stage + n), scales[1 + n], has_scales)
    if stored is None:
        async_copy.mbarrier_arrive(full, increment_count=False)
    else:
        gather(ring.rows.index(stage), full, sides[0], at[0], stored, at[3], DEPTH)


@gluon.jit
def _await_scales(ring: Ring, count: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    """Waits for a step, and returns the scales of a warpgroup's rows."""
    wait_until_full(ring, count)
    own = ring.row_scales.index(count & (STAGES - 1)).slice(SIDE * SIDE_ROWS, SIDE_ROWS)
    return own.load(BY_ROW)[:, None]


@gluon.jit
def _start(
    ring: Ring, count: tl.tensor, BLOCK: tl.constexpr, last: tl.tensor, SIDE: tl.constexpr
) -> tl.tensor:
    """Starts a step's product with one block of columns. It overwrites the `last` product."""
    stage = count & (STAGES - 1)
    rows = ring.rows.index(stage).slice(SIDE * SIDE_ROWS, SIDE_ROWS)
    # If ptxas knew that `last` is not read, it would take other registers, and spill.
    never, cols = gl.num_programs(1) > 1, ring.cols.index(2 * stage + BLOCK).permute((1, 0))
    return hopper.warpgroup_mma(rows, cols, last, use_acc=never, is_async=True)


@gluon.jit
def _add(
    ring: Ring,
    count: tl.tensor,
    BLOCK: tl.constexpr,
    total: tl.tensor,
    started: tl.tensor,
    by_row: tl.tensor,
) -> tl.tuple:
    """Waits for that product. Returns the new total, and the product."""
    by_col = ring.col_scales.index(2 * (count & (STAGES - 1)) + BLOCK)
    factors = by_row * by_col.load(BY_COL)[None, :]
    product = hopper.warpgroup_mma_wait(0, (started,))
    # LLVM would move a plain sum behind the next product, and two of those do not fit in registers.
    terms = product, factors, total
    return gl.inline_asm_elementwise(_FMA, "=f,f,f,f", terms, gl.float32, False, 1), product


@gluon.jit
def multiply(ring: Ring, first: tl.tensor, steps: tl.tensor, SIDE: tl.constexpr) -> tl.tuple:
    """A warpgroup's rows of a tile, from one step or more: the left block, and `finish`'s state.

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
    return left, (final, right, _start(ring, final, 1, product, SIDE), coming)


@gluon.jit
def finish(ring: Ring, state: tl.tuple) -> tl.tensor:
    """The right block. Its last product is under way, so the left one is best stored before."""
    final, right, started, by_row = state
    right, _ = _add(ring, final, 1, right, started, by_row)
    release(ring, final)
    return right


@gluon.jit
def new_staging(DTYPE: tl.constexpr) -> Shared:
    return gl.allocate_shared_memory(DTYPE, [2, 1, 1, SIDE_ROWS, GROUP], _RESULTS)


@gluon.jit
def store_results(
    out: tl.tensor_descriptor, values: tl.tensor, at: tl.tuple, staging: Shared, SIDE: tl.constexpr
) -> None:
    """Writes a warpgroup's block. `at` has a span of rows, a row within it, and a column.

    TMA takes it from `staging`, so the next tile begins while the last block drains.
    """
    own = staging.index(SIDE)
    if out.dtype != own.dtype or values.shape[0] != SIDE_ROWS:
        SHAPE: tl.constexpr = [16 // out.dtype.primitive_bitwidth] + out.block_type.shape  # noqa: RUF005
        own = reinterpret(own, out.dtype, SHAPE, out.layout).index(0)
    tma.store_wait(0)
    tl.debug_barrier()
    own.reshape(values.shape).store(values)
    hopper.fence_async_shared()
    tl.debug_barrier()
    outer, inner, row = to_ragged_indices(at[0], at[1] - at[0], at[2])
    store_block(out, [outer, inner, row, at[3]], own)
