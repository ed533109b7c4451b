"""The large 16-bit GEMMs on Hopper, in the form that `hopper_parts` describes.

A side with `sources` is gathered: its row r is row `sources[r]` of those `stored`. Four warps load,
since TMA cannot gather.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.tools.ragged_tma import to_ragged_indices

from moe_comm.triton_kernels.gemm_parts import (
    Results,
    expert_rows,
    find_tile,
    rows_of_group,
)
from moe_comm.triton_kernels.hopper_parts import (
    COLS,
    FOUR_WARPS,
    ROWS,
    Shared,
    gather,
    load_block,
    sources_of,
    tile_of_gradient,
    write_note,
)
from moe_comm.triton_kernels.hopper_ring import (
    GATHER,
    STEP,
    Constants,
    Ring,
    begin_stage,
    multiply,
    new_ring,
    new_stages,
)
from moe_comm.triton_kernels.launch import pdl_wait_alone

_REGISTERS, _LOADER_REGISTERS = tl.constexpr(216), tl.constexpr(72)  # Of a thread.


@gluon.jit
def _load_rows(
    ring: Ring,
    units: tl.tensor,
    x: tl.tensor,
    sources: tl.tensor,
    weight: tl.tensor_descriptor,
    ends: tl.tensor,
    window: tl.tensor,
    stored: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERTS_POW2: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """It finds each tile and its sources one turn early, so that the ring does not run dry."""
    ACROSS: tl.constexpr = (S.WIDTH + COLS - 1) // COLS
    numbers, tile, count = gl.arange(0, EXPERTS_POW2, FOUR_WARPS), 0, 0
    starts, stops = expert_rows(ends, window, numbers, EXPERTS)
    coming = find_tile(gl.program_id(0), numbers, starts, stops, ROWS, ACROSS)
    coming_rows = sources_of(sources, coming[1], coming[2], ROWS, GATHER)
    for unit in range(gl.program_id(0), units, gl.num_programs(0)):
        at, rows = coming, coming_rows
        write_note(ring, tile, (gl.cdiv(S.DEPTH, STEP), at[0], at[1], at[2], at[3]), FOUR_WARPS)
        following = gl.minimum(unit + gl.num_programs(0), units - 1)
        coming = find_tile(following, numbers, starts, stops, ROWS, ACROSS)
        coming_rows = sources_of(sources, coming[1], coming[2], ROWS, GATHER)
        for done in range(0, S.DEPTH, STEP):
            full, left, right = begin_stage(ring, count, COLS + ROWS * (sources is None))
            if S.BY_COLUMN:
                load_block(weight, [at[0], 0, at[3] * right.shape[2], done], full, right)
            else:
                load_block(weight, [at[0], done, at[3] * COLS], full, right)
            if sources is None:
                load_block(x, [at[1], done], full, left)
            else:
                gather(left, full, x, rows, stored, done, S.DEPTH)
            count += 1
        tile += 1


@gluon.jit(do_not_specialize=["stored"])
def large_gemm(
    x: tl.tensor,
    weight: tl.tensor_descriptor,
    sources: tl.tensor,
    results: Results,
    ends: tl.tensor,
    window: tl.tensor,
    stored: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERTS_POW2: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    BY_COLUMN: tl.constexpr,
    ALPHA: tl.constexpr,
    SHIFT: tl.constexpr,
    LIMIT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """For `grouped_gemm`."""
    PAIRED: tl.constexpr = results.activated is not None and not INTERLEAVED
    S: tl.constexpr = Constants(False, DEPTH, WIDTH, BY_COLUMN, PAIRED, ALPHA, SHIFT, LIMIT)
    left, right = new_stages(x, sources, ROWS, STEP), new_stages(weight, None, STEP, COLS)
    ring = new_ring(left, right, 128 * (sources is not None))
    pdl_wait_alone(USE_PDL)
    starts, stops = expert_rows(ends, window, gl.arange(0, EXPERTS_POW2, FOUR_WARPS), EXPERTS)
    units = gl.sum(gl.cdiv(stops - starts, ROWS), 0) * gl.cdiv(WIDTH, COLS)
    if gl.program_id(0) >= units:
        return
    gl.warp_specialize(
        [
            (multiply, (ring, units, results, S, 0)),
            (multiply, (ring, units, results, S, 1)),
            (
                _load_rows,
                (ring, units, x, sources, weight, ends, window, stored, EXPERTS, EXPERTS_POW2, S),
            ),
        ],
        [4, 4],
        [_REGISTERS, _LOADER_REGISTERS],
    )


@gluon.jit
def _load_ragged(
    block: Shared, full: Shared, side: tl.tensor, first: tl.tensor, stop: tl.tensor, col: tl.tensor
) -> None:
    """Rows from `stop` on are loaded as zeros."""
    outer, inner, row = to_ragged_indices(first, stop - first, 0)
    load_block(side, [outer, inner, row, col], full, block)


@gluon.jit
def _group_of(unit: tl.tensor, round_: tl.tensor, groups: tl.tuple, S: tl.constexpr) -> tl.tensor:
    _, _, slots, first_slot = groups
    return round_ * slots + first_slot + tile_of_gradient(unit, S.DEPTH, S.WIDTH)[0]


@gluon.jit
def _steps_for(start: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """No rows still take a step, which announces the tile's note."""
    return gl.maximum(gl.cdiv(stop - start, STEP), 1)


@gluon.jit
def _load_gradient(
    ring: Ring,
    units: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    sources: tl.tensor,
    stored: tl.tensor,
    groups: tl.tuple,
    GATHERS_LEFT: tl.constexpr,
    MOST_ROUNDS: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """A tile adds up its expert's rows of each round. Their bounds and sources are loaded ahead."""
    BY_TMA: tl.constexpr = ROWS + COLS if sources is None else COLS if GATHERS_LEFT else ROWS
    ends, rounds, tile, count = groups[0], 1 if MOST_ROUNDS == 1 else groups[1], 0, 0
    coming = rows_of_group(ends, _group_of(gl.program_id(0), 0, groups, S), True)
    coming_rows = sources_of(sources, coming[0], coming[1], STEP, GATHER)
    for unit in range(gl.program_id(0), units, gl.num_programs(0)):
        expert, row, across = tile_of_gradient(unit, S.DEPTH, S.WIDTH)
        if MOST_ROUNDS == 1:
            steps = _steps_for(coming[0], coming[1])
        else:
            numbers = gl.arange(0, MOST_ROUNDS, FOUR_WARPS)
            starts, stops = rows_of_group(
                ends, _group_of(unit, numbers, groups, S), numbers < rounds
            )
            steps = gl.sum(gl.where(numbers < rounds, _steps_for(starts, stops), 0), 0)
        write_note(ring, tile, (steps, expert, row, S.DEPTH, across), FOUR_WARPS)
        for round_ in range(rounds):
            start, stop = coming
            following = unit + (round_ + 1) // rounds * gl.num_programs(0)
            group = _group_of(following, (round_ + 1) % rounds, groups, S)
            coming = rows_of_group(ends, group, following < units)
            # Triton 3.6 would not update a `start` that only gave this loop its bounds.
            for step in range(_steps_for(start, stop)):
                first, rows = start + step * STEP, coming_rows
                if first + STEP < stop:
                    coming_rows = sources_of(sources, first + STEP, stop, STEP, GATHER)
                else:
                    coming_rows = sources_of(sources, coming[0], coming[1], STEP, GATHER)
                full, by_row, by_col = begin_stage(ring, count, BY_TMA)
                if sources is None or not GATHERS_LEFT:
                    _load_ragged(by_row, full, left, first, stop, row)
                if sources is None or GATHERS_LEFT:
                    _load_ragged(by_col, full, right, first, stop, across * COLS)
                if sources is not None and GATHERS_LEFT:
                    gather(by_row, full, left, rows, stored, row, S.DEPTH)
                if sources is not None and not GATHERS_LEFT:
                    gather(by_col, full, right, rows, stored, across * COLS, S.WIDTH)
                count += 1
        tile += 1


@gluon.jit(do_not_specialize=["units", "rounds", "slots", "first_slot", "stored"])
def large_weight_grad(
    left: tl.tensor,
    right: tl.tensor,
    sources: tl.tensor,
    results: Results,
    ends: tl.tensor,
    units: tl.tensor,
    rounds: tl.tensor,
    slots: tl.tensor,
    first_slot: tl.tensor,
    stored: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    GATHERS_LEFT: tl.constexpr,
    MOST_ROUNDS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """For `weight_grad`. A unit is a tile. Any `sources` are those of one side."""
    S: tl.constexpr = Constants(True, HEIGHT, WIDTH)
    ring = new_ring(
        new_stages(left, sources if GATHERS_LEFT else None, STEP, ROWS),
        new_stages(right, None if GATHERS_LEFT else sources, STEP, COLS),
        128 * (sources is not None),
    )
    pdl_wait_alone(USE_PDL)
    groups = ends, rounds, slots, first_slot
    gl.warp_specialize(
        [
            (multiply, (ring, units, results, S, 0)),
            (multiply, (ring, units, results, S, 1)),
            (
                _load_gradient,
                (ring, units, left, right, sources, stored, groups, GATHERS_LEFT, MOST_ROUNDS, S),
            ),
        ],
        [4, 4],
        [_REGISTERS, _LOADER_REGISTERS],
    )
