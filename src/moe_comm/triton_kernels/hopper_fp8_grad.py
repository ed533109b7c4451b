"""The large FP8 weights' gradient on Hopper."""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from moe_comm.triton_kernels.gemm_parts import rows_of_group
from moe_comm.triton_kernels.hopper_fp8_parts import (
    Ring,
    fill,
    finish,
    multiply,
    new_ring,
    new_staging,
    store_results,
)
from moe_comm.triton_kernels.hopper_parts import (
    COLS,
    ONE_WARP,
    SIDE_ROWS,
    Shared,
    read_note,
    tile_of_gradient,
    wait_until_full,
    write_note,
)
from moe_comm.triton_kernels.launch import pdl_wait_alone
from moe_comm.triton_kernels.quant import GROUP


class _Constants(NamedTuple):
    HEIGHT: int
    WIDTH: int
    TRANSPOSED: bool  # Whether an expert's result is stored as `[WIDTH, HEIGHT]`.


@gluon.jit
def _load_grad(
    ring: Ring,
    units: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    left_scales: tl.tensor,
    right_scales: tl.tensor,
    ends: tl.tensor,
    first_slot: tl.tensor,
    S: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (S.WIDTH + GROUP - 1) // GROUP
    lanes, lone, tile, count = gl.arange(0, GROUP, ONE_WARP), gl.arange(0, 1, ONE_WARP), 0, 0
    for unit in range(gl.program_id(0), units, gl.num_programs(0)):
        expert, row, across = tile_of_gradient(unit, S.HEIGHT, S.WIDTH)
        start, stop = rows_of_group(ends, first_slot + expert, True)
        col, steps = across * COLS, stop - start
        write_note(ring, tile, (gl.maximum(steps, 1), expert, row, col), ONE_WARP)
        # An expert with no rows takes one step, far enough before the first block to load zeros.
        start = gl.where(steps > 0, start, -2 * COLS)
        for block in range(start, start + gl.maximum(steps, 1)):
            blocks = block * S.HEIGHT + row, block * S.WIDTH + col, block * S.WIDTH + col + GROUP, 0
            by_col = right_scales + block * BLOCKS + lone
            own = (
                left_scales + block * S.HEIGHT + gl.minimum(row + lanes, S.HEIGHT - 1),
                by_col + 2 * across,
                by_col + gl.minimum(2 * across + 1, BLOCKS - 1),
            )
            fill(ring, count, (left, right), blocks, own, has_scales=steps > 0)
            count += 1
        tile += 1


@gluon.jit
def _write(
    out: tl.tensor_descriptor,
    total: tl.tensor,
    note: tl.tuple,
    staging: Shared,
    S: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    expert, row, col = note
    values = total.to(out.dtype)
    if not S.TRANSPOSED:
        at = expert * S.HEIGHT, (expert + 1) * S.HEIGHT, row + SIDE * SIDE_ROWS, col
        store_results(out, values, at, staging, SIDE)
    else:
        at = expert * S.WIDTH, (expert + 1) * S.WIDTH, col, row + SIDE * SIDE_ROWS
        store_results(out, values.permute(1, 0), at, staging, SIDE)


@gluon.jit
def _compute_grad(
    ring: Ring,
    staging: Shared,
    units: tl.tensor,
    out: tl.tensor_descriptor,
    S: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    count = 0
    for tile in range(gl.cdiv(units - gl.program_id(0), gl.num_programs(0))):
        wait_until_full(ring, count)
        steps = read_note(ring, tile, 0)
        left, state = multiply(ring, count, steps, SIDE)
        expert, row = read_note(ring, tile, 1), read_note(ring, tile, 2)
        col = read_note(ring, tile, 3)
        _write(out, left, (expert, row, col), staging, S, SIDE)
        right = finish(ring, state)
        _write(out, right, (expert, row, col + GROUP), staging, S, SIDE)
        count += steps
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
    TRANSPOSED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """For `fp8_weight_grad`. A unit is a tile."""
    S: tl.constexpr = _Constants(HEIGHT, WIDTH, TRANSPOSED)
    ring, staging = new_ring(1), new_staging(out.dtype)
    pdl_wait_alone(USE_PDL)
    gl.warp_specialize(
        [
            (_compute_grad, (ring, staging, units, out, S, 0)),
            (_compute_grad, (ring, staging, units, out, S, 1)),
            (
                _load_grad,
                (ring, units, left, right, left_scales, right_scales, ends, first_slot, S),
            ),
        ],
        [4, 1],
        [232, 40],
    )
