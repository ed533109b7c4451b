"""The MXFP4 GEMM for small batches on Hopper, which is bound by converting the weights.

The order of a product's channels is free. So each thread converts whole groups of 32, from
16-byte loads, and reads the same channels of the tokens. That needs both operands in registers, as
`mma.sync` takes them. Tiles are transposed: the weights are on the left.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from moe_comm.formats.quant import MX_GROUP
from moe_comm.triton_kernels import handover
from moe_comm.triton_kernels.activation import gated
from moe_comm.triton_kernels.gemm_parts import Results, find_tile, in_memory
from moe_comm.triton_kernels.gemm_tiles import MXFP4_STEP
from moe_comm.triton_kernels.hopper_parts import FOUR_WARPS, by_rows, load_cells, narrowed
from moe_comm.triton_kernels.mxfp4 import SHORTFALL, mxfp4_to_bfloat16

# A step's channels, bytes and groups of a stored row. Each of four threads has a quarter of them.
_STEP, _BYTES, _GROUPS = (tl.constexpr(MXFP4_STEP // n) for n in (1, 2, MX_GROUP))
_QUARTER = tl.constexpr(MXFP4_STEP // 4)
_PRODUCT = tl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))
_LEFT, _RIGHT = (tl.constexpr(gl.DotOperandLayout(side, _PRODUCT.value, 2)) for side in (0, 1))
_CODES = tl.constexpr(gl.SwizzledSharedLayout(16, 1, 2, [1, 0]))
_TOKENS = tl.constexpr(gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))  # It has a row for each quarter.


class _Constants(NamedTuple):
    DEPTH: int
    WIDTH: int
    COLS: int
    STAGES: int
    GATED: bool
    ALPHA: float
    SHIFT: float
    LIMIT: float
    INTERLEAVED: bool


@gluon.constexpr_function
def _of_codes(cols: int) -> gl.DistributedLinearLayout:
    return gl.DistributedLinearLayout(
        reg_bases=[*([0, 1 << n] for n in range(5)), [8, 0], *[[64, 0]] * (cols > 64)],
        lane_bases=[[0, 32], [0, 64], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[cols, _BYTES.value],
    )


@gluon.constexpr_function
def _of_tokens(rows: int) -> gl.DistributedLinearLayout:
    quarters = [[1 << n, 0] for n in range((4 * rows).bit_length() - 1)]
    return gl.DistributedLinearLayout(
        reg_bases=[*([0, 1 << n] for n in range(6)), *quarters[5:]],
        lane_bases=quarters[:5],
        warp_bases=[[0, 0], [0, 0]],
        block_bases=[],
        shape=[4 * rows, _QUARTER.value],
    )


@gluon.jit
def _columns(across: tl.tensor, LAYOUT: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """A tile's columns as a column of LAYOUT, and whether each exists. Others repeat the last.

    With an activation, eight of the gate alternate with eight of `up`, so a thread has both.
    """
    lanes = gl.arange(0, S.COLS, gl.SliceLayout(1, LAYOUT))[:, None]
    if S.GATED:
        cols, side = across * (S.COLS // 2) + lanes // 16 * 8 + lanes % 8, lanes // 8 % 2
        inside = cols < S.WIDTH // 2
        cols = 2 * cols + side if S.INTERLEAVED else cols + side * (S.WIDTH // 2)
    else:
        cols = across * S.COLS + lanes
        inside = cols < S.WIDTH
    return gl.minimum(cols, S.WIDTH - 1), inside


@gluon.jit
def _fetch(ring: tl.tuple, step: tl.tensor, cells: tl.tuple, S: tl.constexpr) -> None:
    """Starts to load a step. What lies past the last channel is loaded as zeros."""
    codes, bytes_in, tokens, channels, real = cells
    left = S.DEPTH - step * _STEP
    load_cells(ring[0].index(step % S.STAGES), codes + step * _BYTES, bytes_in < left // 32 * 16)
    load_cells(ring[1].index(step % S.STAGES), tokens + step * _STEP, real & (channels < left))
    async_copy.commit_group()


@gluon.jit
def _dealt(values: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """COUNT rows of a step, whose quarters now take turns to give a pair of channels."""
    return values.reshape(COUNT, 4, _QUARTER // 2, 2).permute(0, 2, 1, 3).reshape(COUNT, _STEP)


@gluon.jit
def _multiply(operands: tl.tuple, at: tl.tuple, ROWS: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    x, sources, stored, weight, scales = operands
    _, first, stop, across = at
    OF_CODES: tl.constexpr = by_rows(16, 8)
    OF_TOKENS: tl.constexpr = by_rows(8, 8)
    bytes_in = gl.arange(0, _BYTES, gl.SliceLayout(0, OF_CODES))[None, :]
    codes = weight + (_columns(across, OF_CODES, S)[0] * (S.DEPTH // 2) + bytes_in)
    quarters = gl.arange(0, 4 * ROWS, gl.SliceLayout(1, OF_TOKENS))[:, None]
    channels = gl.arange(0, _QUARTER, gl.SliceLayout(0, OF_TOKENS))[None, :]
    channels += quarters % 4 * _QUARTER
    rows, real = in_memory(first + quarters // 4, first + quarters // 4 < stop, sources, stored)
    cells = codes, bytes_in, x + rows * S.DEPTH + channels, channels, real
    ring = (
        gl.allocate_shared_memory(gl.uint8, [S.STAGES, S.COLS, _BYTES], _CODES),
        gl.allocate_shared_memory(gl.bfloat16, [S.STAGES, 4 * ROWS, _QUARTER], _TOKENS),
    )
    for step in gl.static_range(S.STAGES - 1):
        _fetch(ring, step, cells, S)

    ROW_SCALES: tl.constexpr = S.DEPTH // 32
    grouped = gl.zeros((S.COLS, _BYTES), gl.uint8, _of_codes(S.COLS)).reshape(S.COLS, _GROUPS, 16)
    OF_SCALES: tl.constexpr = gl.SliceLayout(2, grouped.type.layout)
    groups = gl.arange(0, _GROUPS, gl.SliceLayout(0, OF_SCALES))[None, :]
    scales += _columns(across, OF_SCALES, S)[0] * ROW_SCALES + groups
    ahead = gl.load(scales, groups < ROW_SCALES, 0)
    total = gl.zeros((S.COLS, ROWS), gl.float32, _PRODUCT)
    for step in range((S.DEPTH + _STEP - 1) // _STEP):
        later = (step + 1) * _GROUPS
        powers, ahead = ahead, gl.load(scales + later, groups < ROW_SCALES - later, 0)
        async_copy.wait_group(S.STAGES - 2)
        tl.debug_barrier()
        _fetch(ring, step + S.STAGES - 1, cells, S)
        code = ring[0].index(step % S.STAGES).load(_of_codes(S.COLS))
        right = _dealt(ring[1].index(step % S.STAGES).load(_of_tokens(ROWS)), ROWS).permute(1, 0)
        left = _dealt(mxfp4_to_bfloat16(code, powers, False), S.COLS)
        left = gl.convert_layout(left, _LEFT, assert_trivial=True)
        total = mma_v2(left, gl.convert_layout(right, _RIGHT, assert_trivial=True), total)
    async_copy.wait_group(0)
    tl.debug_barrier()
    return total * SHORTFALL


@gluon.jit
def _store(total: tl.tensor, results: Results, at: tl.tuple, S: tl.constexpr) -> None:
    """As `store_tile`."""
    expert, first, stop, across = at
    ROWS: tl.constexpr = total.shape[1]
    cols, inside = _columns(across, _PRODUCT, S)
    if results.bias is not None:
        total += gl.load(results.bias + expert * S.WIDTH + cols).to(gl.float32)
    product = narrowed(total, gl.bfloat16)
    if results.out is not None:
        rows = gl.arange(0, ROWS, gl.SliceLayout(0, _PRODUCT))[None, :]
        cells = results.out + first.to(gl.int64) * S.WIDTH + (rows * S.WIDTH + cols)
        gl.store(cells, product, inside & (rows < stop - first))
    if S.GATED:
        HALF: tl.constexpr = S.COLS // 2
        pairs = product.reshape(HALF // 8, 2, 8, ROWS).permute(0, 2, 3, 1)
        gate, up = gl.split(pairs.reshape(HALF, ROWS, 2))
        rows = gl.arange(0, ROWS, gl.SliceLayout(0, gate.type.layout))[None, :]
        cols = across * HALF + gl.arange(0, HALF, gl.SliceLayout(1, gate.type.layout))[:, None]
        cells = results.activated + first.to(gl.int64) * (S.WIDTH // 2)
        values = gated(gate, up, S.ALPHA, S.SHIFT, S.LIMIT)
        inside = (cols < S.WIDTH // 2) & (rows < stop - first)
        gl.store(cells + (rows * (S.WIDTH // 2) + cols), values, inside)


@gluon.jit(do_not_specialize=["stored"])
def small_mxfp4_gemm(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    sources: tl.tensor,
    results: Results,
    ends: tl.tensor,
    window: tl.tensor,
    written: tl.tensor,
    stored: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERTS_POW2: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    STAGES: tl.constexpr,
    ALPHA: tl.constexpr,
    SHIFT: tl.constexpr,
    LIMIT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """For `quantised_gemm`. A tile that is at most half full does half the products."""
    FIRST: tl.constexpr = results.activated is not None
    S: tl.constexpr = _Constants(
        DEPTH, WIDTH, COLS, STAGES, FIRST, ALPHA, SHIFT, LIMIT, INTERLEAVED
    )
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    numbers = gl.arange(0, EXPERTS_POW2, FOUR_WARPS)
    starts, stops = handover.begin(written, ends, window, numbers, EXPERTS, FIRST, USE_PDL)
    units = gl.sum(gl.cdiv(stops - starts, ROWS), 0) * ACROSS
    for unit in tl.range(gl.program_id(0), units, gl.num_programs(0), disable_licm=True):
        at = find_tile(unit, numbers, starts, stops, ROWS, ACROSS)
        expert, first, stop, _ = at
        handover.before_tile(written, (numbers, starts, stops), expert, DEPTH, FIRST, USE_PDL)
        groups = expert.to(gl.int64) * (WIDTH * (DEPTH // 32))
        operands = x, sources, stored, weight + groups * 16, scales + groups
        if stop - first > ROWS // 2:
            _store(_multiply(operands, at, ROWS, S), results, at, S)
        else:
            _store(_multiply(operands, at, ROWS // 2, S), results, at, S)
        handover.after_tile(written, at, ROWS, COLS, WIDTH, FIRST)
    handover.end(written, FIRST, USE_PDL)
