"""The large FP8 GEMM on Hopper. One warp loads, or four if the rows are gathered."""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from moe_comm.triton_kernels.activation import gated
from moe_comm.triton_kernels.gemm_parts import expert_rows, find_tile, is_stored
from moe_comm.triton_kernels.hopper_fp8_parts import (
    BY_COL,
    BY_ROW,
    Ring,
    fill,
    finish,
    multiply,
    new_ring,
    new_staging,
    store_results,
)
from moe_comm.triton_kernels.hopper_parts import (
    FOUR_WARPS,
    ONE_WARP,
    SIDE_ROWS,
    Shared,
    by_rows,
    narrowed,
    read_note,
    sources_of,
    write_note,
)
from moe_comm.triton_kernels.launch import pdl_wait_alone
from moe_comm.triton_kernels.quant import GROUP, choose_scales, encode

_GATHER = tl.constexpr(by_rows(16, 4))  # A thread has registers for the addresses of four rows.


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
    ring: Ring,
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
                fill(ring, count, (x, weight), (first, cols[0], cols[1], step * GROUP), own)
            else:
                blocks = gathered, cols[0], cols[1], step * GROUP
                fill(ring, count, (x, weight), blocks, own, stored, S.DEPTH)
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
        cols = col + gl.arange(0, GROUP, BY_COL)
        total += gl.load(bias + expert * WIDTH + cols, cols < WIDTH, 0).to(gl.float32)[None, :]
    return narrowed(total, DTYPE)


@gluon.jit
def _compute_gemm(
    ring: Ring,
    staging: Shared,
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
        left, state = multiply(ring, tile * STEPS, STEPS, SIDE)
        expert, first = read_note(ring, tile, 0), read_note(ring, tile, 1)
        stop, across = read_note(ring, tile, 2), read_note(ring, tile, 3)
        col, other = _first_columns(across, S)
        left = _rounded(left, bias, expert, col, S.WIDTH, S.DTYPE)
        if out is not None:
            store_results(out, left, (first, stop, SIDE * SIDE_ROWS, col), staging, SIDE)
        right = _rounded(finish(ring, state), bias, expert, other, S.WIDTH, S.DTYPE)
        if out is not None:
            store_results(out, right, (first, stop, SIDE * SIDE_ROWS, other), staging, SIDE)
        if S.PAIRED:
            values = narrowed(gated(left, right, S.ALPHA, S.SHIFT, S.LIMIT), S.DTYPE).to(gl.float32)
            scale, factor = choose_scales(gl.max(gl.abs(values), 1), "float32")
            rows = first + SIDE * SIDE_ROWS + gl.arange(0, SIDE_ROWS, BY_ROW)
            cells = code_scales + rows.to(gl.int64) * (S.WIDTH // 2 // GROUP) + across
            gl.store(cells, scale, rows < stop)
            code = encode(values * factor[:, None], True).to(gl.float8e4nv, bitcast=True)
            store_results(codes, code, (first, stop, SIDE * SIDE_ROWS, col), staging, SIDE)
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
    ring, staging = new_ring(LOADERS), new_staging(DTYPE)
    pdl_wait_alone(USE_PDL)
    starts, stops = expert_rows(ends, window, gl.arange(0, EXPERTS_POW2, FOUR_WARPS), EXPERTS)
    units = gl.sum(gl.cdiv(stops - starts, GROUP), 0) * ((WIDTH + 2 * GROUP - 1) // (2 * GROUP))
    gl.warp_specialize(
        [
            (_compute_gemm, (ring, staging, units, bias, out, codes, code_scales, S, 0)),
            (_compute_gemm, (ring, staging, units, bias, out, codes, code_scales, S, 1)),
            (
                _load_gemm,
                (ring, units, x, weight, x_scales, scales, ends, window, sources, stored, S),
            ),
        ],
        [4, LOADERS],
        [232, 40],
    )
