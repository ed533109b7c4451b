"""The MXFP4 GEMM for large batches on Hopper: `hopper_gemm`, with a loader that converts weights.

TMA brings a step's codes to a ring of their own. Each of the loader's threads converts four groups
of 32 from there, with scales that it has loaded a step before. That conversion sets the pace.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from moe_comm.triton_kernels.gemm_parts import Results, expert_rows, find_tile
from moe_comm.triton_kernels.hopper_parts import (
    COLS,
    FOUR_WARPS,
    ROWS,
    Shared,
    by_rows,
    gather,
    load_block,
    new_barriers,
    reinterpret,
    sources_of,
    stage_of,
    wait_until_full,
    write_note,
)
from moe_comm.triton_kernels.hopper_ring import (
    BLOCK,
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
from moe_comm.triton_kernels.mxfp4 import MX, SHORTFALL, words_to_bfloat16

_WORDS = tl.constexpr(gl.BlockedLayout([1, 1, 4], [16, 2, 1], [4, 1, 1], [2, 1, 0]))
_GROUPS = tl.constexpr(gl.SliceLayout(2, _WORDS.value))
_REGISTERS, _LOADER_REGISTERS = tl.constexpr(208), tl.constexpr(88)  # Of a thread.
# The stages of operands, and of codes. More would take the part of L1 that holds the scales.
_STAGES, _AHEAD = tl.constexpr(3), tl.constexpr(2)
# Triton's own load would pack the bytes, and so wait for them at once.
_LOAD_BYTE = tl.constexpr("ld.global.u8 $0, [$1];")
_BY_ROW = tl.constexpr(by_rows(4, 2))


class _Codes(NamedTuple):
    """A ring of the weights as they are stored."""

    source: tl.tensor_descriptor
    stages: Shared
    full: Shared


@gluon.jit
def _later(at: tl.tuple, coming: tl.tuple, step: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """A step's expert, tile of columns and first channel. It may be of the `coming` tile."""
    STEPS: tl.constexpr = (S.DEPTH + STEP - 1) // STEP
    own = step < STEPS
    step = gl.where(own, step, step - STEPS)
    return gl.where(own, at[0], coming[0]), gl.where(own, at[3], coming[3]), step * STEP


@gluon.jit
def _fetch(
    codes: _Codes, count: tl.tensor, place: tl.tuple, wanted: tl.tensor, S: tl.constexpr
) -> None:
    expert, across, done = place
    full, stage = stage_of(codes.full, count), stage_of(codes.stages, count)
    mbarrier.expect(full, COLS * STEP // 2, wanted)
    if S.BY_COLUMN:
        load_block(
            codes.source, [expert, 0, across * stage.shape[2], done // 2], full, stage, wanted
        )
    else:
        load_block(codes.source, [expert, 0, done, across * (COLS // 2)], full, stage, wanted)


@gluon.jit
def _read(codes: _Codes, count: tl.tensor) -> tl.tensor:
    """A step's groups, as four words each."""
    BYTES: tl.constexpr = codes.stages.shape[4]
    HEIGHT: tl.constexpr = COLS * STEP // 2 // BYTES
    wait_until_full(codes, count)
    LAYOUT: tl.constexpr = gl.NVMMASharedLayout(BYTES, 32, 2)
    stage = reinterpret(stage_of(codes.stages, count), gl.int32, [HEIGHT, BYTES // 4], LAYOUT)
    words = stage.load(_BY_ROW).reshape(HEIGHT, BYTES // 16, 4)
    return gl.convert_layout(words, _WORDS, assert_trivial=True)


@gluon.jit
def _load_scales(scales: tl.tensor, place: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """Those of groups that do not exist repeat the last."""
    expert, across, done = place
    rows = gl.arange(0, COLS if S.BY_COLUMN else STEP, gl.SliceLayout(1, _GROUPS))[:, None]
    groups = gl.arange(0, (STEP if S.BY_COLUMN else COLS) // MX, gl.SliceLayout(0, _GROUPS))
    if not S.BY_COLUMN:
        rows = gl.minimum(done + rows, S.DEPTH - 1) * (S.WIDTH // MX)
        groups = gl.minimum(across * (COLS // MX) + groups, S.WIDTH // MX - 1)
    else:
        if S.PAIRED:
            rows = across * (COLS // 2) + rows % (COLS // 2) + rows // (COLS // 2) * (S.WIDTH // 2)
        else:
            rows += across * COLS
        rows = gl.minimum(rows, S.WIDTH - 1) * (S.DEPTH // MX)
        groups = gl.minimum(done // MX + groups, S.DEPTH // MX - 1)
    scales += expert.to(gl.int64) * (S.DEPTH * S.WIDTH // MX)
    cells = scales + (rows + groups[None, :]).to(gl.uint32).to(gl.int64)
    return gl.inline_asm_elementwise(_LOAD_BYTE, "=r,l", (cells,), gl.int32, False, 1)


@gluon.jit
def _load_and_convert(
    ring: Ring,
    units: tl.tensor,
    sides: tl.tuple,
    ends: tl.tensor,
    window: tl.tensor,
    stored: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERTS_POW2: tl.constexpr,
    S: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (S.WIDTH + COLS - 1) // COLS
    STEPS: tl.constexpr = (S.DEPTH + STEP - 1) // STEP
    AHEAD: tl.constexpr = min(_AHEAD, STEPS)
    x, sources, codes, scales = sides
    numbers, tile, count = gl.arange(0, EXPERTS_POW2, FOUR_WARPS), 0, 0
    starts, stops = expert_rows(ends, window, numbers, EXPERTS)
    coming = find_tile(gl.program_id(0), numbers, starts, stops, ROWS, ACROSS)
    for early in gl.static_range(AHEAD):
        _fetch(codes, early, (coming[0], coming[3], early * STEP), True, S)
    next_powers = _load_scales(scales, (coming[0], coming[3], 0), S)
    for unit in range(gl.program_id(0), units, gl.num_programs(0)):
        at, following = coming, unit + gl.num_programs(0)
        rows = sources_of(sources, at[1], at[2], ROWS, GATHER)
        write_note(ring, tile, (STEPS, at[0], at[1], at[2], at[3]), FOUR_WARPS)
        coming = find_tile(gl.minimum(following, units - 1), numbers, starts, stops, ROWS, ACROSS)
        for step in range(STEPS):
            words, powers = _read(codes, count), next_powers
            next_powers = _load_scales(scales, _later(at, coming, step + 1, S), S)
            full, left, right = begin_stage(ring, count, ROWS * (sources is None))
            wanted = (step + AHEAD < STEPS) | (following < units)
            _fetch(codes, count + AHEAD, _later(at, coming, step + AHEAD, S), wanted, S)
            if sources is None:
                load_block(x, [at[1], step * STEP], full, left)
            else:
                gather(left, full, x, rows, stored, step * STEP, S.DEPTH)
            right.store(words_to_bfloat16(words, powers))
            hopper.fence_async_shared()
            tl.debug_barrier()
            mbarrier.arrive(full)
            count += 1
        tile += 1


@gluon.jit(do_not_specialize=["stored"])
def large_mxfp4_gemm(
    x: tl.tensor,
    weight: tl.tensor_descriptor,
    scales: tl.tensor,
    sources: tl.tensor,
    results: Results,
    ends: tl.tensor,
    window: tl.tensor,
    stored: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERTS_POW2: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    FLIPPED: tl.constexpr,
    ALPHA: tl.constexpr,
    SHIFT: tl.constexpr,
    LIMIT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """For `quantised_gemm`."""
    PAIRED: tl.constexpr = results.activated is not None and not INTERLEAVED
    S: tl.constexpr = Constants(
        False, DEPTH, WIDTH, not FLIPPED, PAIRED, ALPHA, SHIFT, LIMIT, SHORTFALL
    )
    SHAPE: tl.constexpr = [_STAGES, STEP, COLS] if FLIPPED else [_STAGES, COLS, STEP]
    left = new_stages(x, sources, ROWS, STEP, _STAGES)
    right = gl.allocate_shared_memory(gl.bfloat16, SHAPE, BLOCK)
    codes = _Codes(weight, new_stages(weight, None, 0, 0, _AHEAD), new_barriers(1, _AHEAD))
    ring = new_ring(left, right, 1 + 128 * (sources is not None))
    pdl_wait_alone(USE_PDL)
    starts, stops = expert_rows(ends, window, gl.arange(0, EXPERTS_POW2, FOUR_WARPS), EXPERTS)
    units = gl.sum(gl.cdiv(stops - starts, ROWS), 0) * gl.cdiv(WIDTH, COLS)
    if gl.program_id(0) >= units:
        return
    sides = x, sources, codes, scales
    gl.warp_specialize(
        [
            (multiply, (ring, units, results, S, 0)),
            (multiply, (ring, units, results, S, 1)),
            (
                _load_and_convert,
                (ring, units, sides, ends, window, stored, EXPERTS, EXPERTS_POW2, S),
            ),
        ],
        [4, 4],
        [_REGISTERS, _LOADER_REGISTERS],
    )
