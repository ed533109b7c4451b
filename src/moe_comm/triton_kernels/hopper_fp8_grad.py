"""The large FP8 weights' gradient on Hopper.

Each column has a scale, which leaves no shared memory for TMA to take the results from.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moe_comm.triton_kernels.gemm_parts import rows_of_group
from moe_comm.triton_kernels.hopper_fp8_parts import Ring, fill, multiply, new_ring
from moe_comm.triton_kernels.hopper_parts import (
    COLS,
    ONE_WARP,
    SIDE_ROWS,
    read_note,
    tile_of_gradient,
    wait_until_full,
    write_note,
)
from moe_comm.triton_kernels.launch import pdl_wait_alone
from moe_comm.triton_kernels.quant import GROUP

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
            fill(ring, count, (left, right), blocks, own)
            count += 1
        tile += 1


@gluon.jit
def _compute_grad(
    ring: Ring,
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
        totals = multiply(ring, count, gl.maximum(steps, 1), SIDE)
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
    ring = new_ring(GROUP, 1)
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
