"""The kernel of `activate_backward_fp8`.

A unit is 128 rows and 128 channels of the gate, of `up` and of the activation's gradient. They are
loaded into shared memory, and replaced there by the results, which are cast by row on the way. Each
result is then read again by column. An SM holds two blocks, so one loads while the other computes.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from moe_comm.formats.experts import Columns, GradientCasts
from moe_comm.triton_kernels.activation import gradients
from moe_comm.triton_kernels.fp8_casts import cast_tile, groups_of_rows
from moe_comm.triton_kernels.gemm_parts import find_tile, in_window
from moe_comm.triton_kernels.hopper_casts import (
    BATCH_WARPS,
    BY_THREAD,
    store_transposed,
    tile_of,
    transposing,
)
from moe_comm.triton_kernels.hopper_parts import Shared, load_cells, narrowed, reinterpret
from moe_comm.triton_kernels.launch import pdl_wait
from moe_comm.triton_kernels.quant import GROUP, choose_scales, encode

REGISTERS = 128  # With more, an SM would hold one block.
_ROWS = tl.constexpr(32)  # Of a part of a tile.
_PARTS = tl.constexpr(GROUP.value // _ROWS.value)
_BY_ROW = tl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [BATCH_WARPS, 1], [1, 0]))
_SWIZZLED = tl.constexpr(gl.SwizzledSharedLayout(16, 16, 2, [1, 0]))


@gluon.jit
def _part(tile: Shared, n: tl.tensor) -> Shared:
    return reinterpret(tile, tile.dtype, [_PARTS, _ROWS, GROUP], _SWIZZLED).index(n)


@gluon.jit
def _cast_rows(
    values: tl.tensor, out: GradientCasts, groups: tl.tensor, real: tl.tensor, cols: tl.tensor
) -> None:
    """`groups` is a column: which 128 values of the batch each row is."""
    values = values.to(gl.float32)
    scale, factor = choose_scales(gl.max(gl.abs(values), 1)[:, None], "gradient")
    gl.store(out.by_row + groups * GROUP + cols, encode(values * factor, True), real)
    gl.store(out.row_scales + groups, scale, real)


@gluon.jit
def _cast_columns(tile: Shared, out: Columns, corner: tl.tuple, WIDTH: tl.constexpr) -> None:
    values = tile.permute((1, 0)).load(transposing(GROUP, gl.num_warps(), True))
    cast_tile(values, None, out, corner, tile_of(GROUP), store_transposed, WIDTH, True)


@gluon.jit(do_not_specialize=["rounds"])
def cast_gradients(
    pre_activation: tl.tensor,
    grads: tl.tensor,
    out: GradientCasts,
    weights: tl.tensor,
    ends: tl.tensor,
    window: tl.tensor,
    rounds: tl.tensor,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
    MOST_ROUNDS: tl.constexpr,
    GROUPS: tl.constexpr,
    SCALE: tl.constexpr,
    ALPHA: tl.constexpr,
    SHIFT: tl.constexpr,
    LIMIT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = WIDTH // GROUP
    DTYPE: tl.constexpr = grads.dtype.element_ty
    gates = gl.allocate_shared_memory(DTYPE, [GROUP, GROUP], _SWIZZLED)
    ups = gl.allocate_shared_memory(DTYPE, [GROUP, GROUP], _SWIZZLED)
    inner = gl.allocate_shared_memory(DTYPE, [GROUP, GROUP], _SWIZZLED)
    pdl_wait(USE_PDL)
    groups = gl.arange(0, GROUPS, BY_THREAD)
    groups_of_rows(ends, out.activated, rounds, groups, SLOTS, MOST_ROUNDS)
    begins, stops, _ = groups_of_rows(ends, out.by_column, rounds, groups, SLOTS, MOST_ROUNDS)
    blocks = gl.cdiv(stops - begins, GROUP)
    starts, stops = in_window(window, begins, stops)
    lanes = gl.arange(0, _ROWS, gl.SliceLayout(1, _BY_ROW))[:, None]
    cols = gl.arange(0, GROUP, gl.SliceLayout(0, _BY_ROW))[None, :]
    units = gl.sum(gl.cdiv(stops - starts, GROUP), 0) * ACROSS
    for unit in tl.range(gl.program_id(0), units, gl.num_programs(0), disable_licm=True):
        group, first, stop, across = find_tile(unit, groups, starts, stops, GROUP, ACROSS)
        col = across * GROUP
        for part in gl.static_range(_PARTS):
            at = (first + part * _ROWS + lanes).to(gl.int64)
            load_cells(_part(gates, part), pre_activation + at * 2 * WIDTH + col + cols, at < stop)
            load_cells(
                _part(ups, part), pre_activation + (at * 2 + 1) * WIDTH + col + cols, at < stop
            )
            load_cells(_part(inner, part), grads + at * WIDTH + col + cols, at < stop)
            async_copy.commit_group()
        earlier = gl.where(groups == group, (first - begins) // GROUP, blocks)
        block = gl.sum(gl.where(groups <= group, earlier, 0), 0)
        for n in gl.static_range(_PARTS):
            rows = (first + n * _ROWS + lanes).to(gl.int64)
            weight = SCALE * gl.load(weights + rows, rows < stop, 0)
            async_copy.wait_group(_PARTS - 1 - n)
            pairs = _part(gates, n).load(_BY_ROW), _part(ups, n).load(_BY_ROW)
            grad = _part(inner, n).load(_BY_ROW).to(gl.float32)
            grad_gate, grad_up, activated = gradients(pairs, weight * grad, ALPHA, SHIFT, LIMIT)
            grad_gate, grad_up = narrowed(grad_gate, DTYPE), narrowed(grad_up, DTYPE)
            _part(gates, n).store(grad_gate)
            _part(ups, n).store(grad_up)
            _part(inner, n).store(narrowed(weight * activated, DTYPE))
            _cast_rows(grad_gate, out, rows * 2 * ACROSS + across, rows < stop, cols)
            _cast_rows(grad_up, out, (rows * 2 + 1) * ACROSS + across, rows < stop, cols)
            dots = gl.sum(grad * activated, 1)[:, None]
            gl.store(out.dots + rows * ACROSS + across, dots, rows < stop)
        tl.debug_barrier()
        _cast_columns(gates, out.by_column, (block, col), 2 * WIDTH)
        _cast_columns(ups, out.by_column, (block, WIDTH + col), 2 * WIDTH)
        _cast_columns(inner, out.activated, (block, col), WIDTH)
        tl.debug_barrier()
