"""The kernels of `fp8_casts` that transpose, with no trip through shared memory.

A thread loads a few neighbouring values from each of 16 rows of the source. It then holds 16
neighbours for each of a few rows of the result, and eight lanes write 128 bytes of one together.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moe_comm.formats.experts import Columns
from moe_comm.triton_kernels.fp8_casts import cast_columns, cast_weights
from moe_comm.triton_kernels.hopper_parts import FOUR_WARPS
from moe_comm.triton_kernels.launch import pdl_wait
from moe_comm.triton_kernels.quant import GROUP

WARPS = 4


@gluon.constexpr_function
def _layout(rows: int, for_loads: bool) -> gl.DistributedLinearLayout:
    """Of a tile of the result. The two differ only in the order of a thread's registers."""
    each = rows // 16
    down = [[2**n, 0] for n in range(each.bit_length() - 1)]
    across = [[0, 2**n] for n in range(4)]
    return gl.DistributedLinearLayout(
        reg_bases=down + across if for_loads else across + down,
        lane_bases=[[each, 0], [2 * each, 0], [0, 16], [0, 32], [0, 64]],
        warp_bases=[[4 * each, 0], [8 * each, 0]],
        block_bases=[],
        shape=[rows, GROUP.value],
    )


@gluon.jit
def _tile(ROWS: tl.constexpr) -> tl.tuple:
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, _layout(ROWS, True)))
    return rows[:, None], gl.arange(0, GROUP, gl.SliceLayout(0, _layout(ROWS, True)))[None, :]


@gluon.jit
def _store(cells: tl.tensor, code: tl.tensor, inside: tl.tensor) -> None:
    LAYOUT: tl.constexpr = _layout(code.shape[0], False)
    inside, code = gl.broadcast(inside, code)
    cells, inside = gl.convert_layout(cells, LAYOUT), gl.convert_layout(inside, LAYOUT)
    gl.store(cells, gl.convert_layout(code, LAYOUT, assert_trivial=True), inside)


@gluon.jit(do_not_specialize=["experts"])
def transpose_weights(
    weight: tl.tensor,
    out: tl.tuple,
    experts: tl.tensor,
    SHAPE: tl.constexpr,
    STRIDES: tl.constexpr,
    NATIVE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    cast_weights(weight, out, experts, _tile(GROUP), _store, SHAPE, STRIDES, NATIVE)


@gluon.jit(do_not_specialize=["rounds", "stored"])
def transpose_batch(
    batch: tl.tuple,
    ends: tl.tensor,
    out: Columns,
    rounds: tl.tensor,
    stored: tl.tensor,
    SHAPE: tl.constexpr,
    GROUPS: tl.constexpr,
    COLS: tl.constexpr,
    NATIVE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    groups = gl.arange(0, GROUPS, FOUR_WARPS)
    cast_columns(batch, ends, out, (rounds, stored), groups, _tile(COLS), _store, SHAPE, NATIVE)
