"""The ring of 16-bit operands in Hopper's large GEMMs, and the warpgroups that multiply them.

A tile's epilogue runs while the tensor cores work on the next tile.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from moe_comm.triton_kernels.gemm_parts import (
    Results,
)
from moe_comm.triton_kernels.gemm_tiles import LARGE
from moe_comm.triton_kernels.hopper_epilogue import (
    PRODUCT,
    SLICES,
    finish_slice,
    new_aside,
    nothing_held,
    set_aside,
)
from moe_comm.triton_kernels.hopper_parts import (
    COLS,
    ROWS,
    SIDE_ROWS,
    STAGES,
    Shared,
    by_rows,
    new_barriers,
    new_notes,
    read_note,
    release,
    wait_until_empty,
    wait_until_full,
)

STEP = tl.constexpr(LARGE.depth)
BLOCK = tl.constexpr(gl.NVMMASharedLayout(128, 16, 2))  # As in `descriptors`.
GATHER = tl.constexpr(by_rows(8, 8))
# The words of a note. The last four are those of `find_tile`.
_STEPS, _EXPERT, _FIRST, _STOP, _ACROSS = map(tl.constexpr, range(5))


class Constants(NamedTuple):
    GRADIENT: bool  # Whether the product is a weight's gradient.
    DEPTH: int  # For a gradient, its rows.
    WIDTH: int
    BY_COLUMN: bool = False  # Whether the weights' columns are contiguous.
    PAIRED: bool = False  # Whether a tile's halves are the same columns of the gate and of `up`.
    ALPHA: float = 0
    SHIFT: float = 0
    LIMIT: float = 0
    FACTOR: float = 1  # Of the product.


class Ring(NamedTuple):
    left: Shared
    right: Shared
    full: Shared
    empty: Shared
    notes: Shared
    aside: Shared  # Half a tile for each warpgroup.


@gluon.jit
def new_stages(
    side: tl.tensor,
    sources: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr = STAGES,
) -> Shared:
    if sources is None:
        SHAPE: tl.constexpr = [COUNT] + side.block_type.shape  # noqa: RUF005
        stages = gl.allocate_shared_memory(side.dtype, SHAPE, side.layout)
    else:
        stages = gl.allocate_shared_memory(side.dtype.element_ty, [COUNT, HEIGHT, WIDTH], BLOCK)
    return stages


@gluon.jit
def new_ring(left: Shared, right: Shared, ARRIVALS: tl.constexpr) -> Ring:
    """A stage is full after `begin_stage`, its TMA loads, and so many ARRIVALS more."""
    full, empty = new_barriers(1 + ARRIVALS, left.shape[0]), new_barriers(2, left.shape[0])
    hopper.fence_async_shared()
    return Ring(left, right, full, empty, new_notes(8), new_aside(left.dtype))


@gluon.jit
def begin_stage(ring: Ring, count: tl.tensor, BY_TMA: tl.constexpr) -> tl.tuple:
    """Returns its barrier and its two sides. TMA is to load so many rows and columns in all."""
    stage = count % ring.full.shape[0]
    wait_until_empty(ring, count)
    tl.debug_barrier()  # No warp may fall a whole turn of the ring behind.
    mbarrier.expect(ring.full.index(stage), 2 * STEP * BY_TMA)
    return ring.full.index(stage), ring.left.index(stage), ring.right.index(stage)


@gluon.jit
def _operands(ring: Ring, stage: tl.tensor, S: tl.constexpr, SIDE: tl.constexpr) -> tl.tuple:
    left, right = ring.left.index(stage), ring.right.index(stage)
    if S.GRADIENT:
        a = left.reshape([STEP, ROWS]).slice(SIDE * SIDE_ROWS, SIDE_ROWS, 1).permute((1, 0))
    else:
        a = left.slice(SIDE * SIDE_ROWS, SIDE_ROWS)
    if S.BY_COLUMN:
        b = right.reshape([COLS, STEP]).permute((1, 0))
    else:
        b = right.reshape([STEP, COLS])
    return a, b


@gluon.jit
def multiply(
    ring: Ring, units: tl.tensor, results: Results, S: tl.constexpr, SIDE: tl.constexpr
) -> None:
    """One warpgroup's work. `at` and `n` name the next slice of the tile before."""
    DEEP: tl.constexpr = ring.full.shape[0]
    aside, count, zero = ring.aside.index(SIDE), 0, gl.to_tensor(0)
    at, n, held = (zero, zero, zero, zero), zero + SLICES, nothing_held(aside, S)
    for tile in range(gl.cdiv(units - gl.program_id(0), gl.num_programs(0))):
        wait_until_full(ring, count)
        steps = read_note(ring, tile, _STEPS)
        total = gl.zeros((SIDE_ROWS, COLS), gl.float32, PRODUCT)
        for step in range(steps):
            wait_until_full(ring, count)
            a, b = _operands(ring, count % DEEP, S, SIDE)
            started = hopper.warpgroup_mma(a, b, total, is_async=True)
            total = hopper.warpgroup_mma_wait(1, (started,))
            release(ring, count + DEEP - 1, step > 0)  # The step before has ended.
            count += 1
            # Slices are spread over the steps, and the warpgroups take turns.
            while (4 * n + 1 + 2 * SIDE) * steps < 4 * SLICES * (step + 1):
                finish_slice(aside, held, results, at, n, S)
                n += 1
        total = hopper.warpgroup_mma_wait(0, (total,))
        release(ring, count + DEEP - 1)
        expert, first = read_note(ring, tile, _EXPERT), read_note(ring, tile, _FIRST)
        stop, across = read_note(ring, tile, _STOP), read_note(ring, tile, _ACROSS)
        at, n = (expert, first + SIDE * SIDE_ROWS, stop, across), zero
        if S.FACTOR != 1:
            total *= S.FACTOR
        held = set_aside(total, aside, results.bias, at, S)
    for last in range(n, SLICES):
        finish_slice(aside, held, results, at, last, S)
