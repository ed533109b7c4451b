"""The epilogue of `hopper_gemm`.

A warpgroup rounds its finished rows and sets them aside: half of their columns in shared memory,
and half held in registers. It then writes them in slices, between the next tile's steps. `at` is as
from `find_tile`, with the warpgroup's own first row.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moe_comm.triton_kernels.activation import gated
from moe_comm.triton_kernels.gemm_parts import Results
from moe_comm.triton_kernels.hopper_parts import COLS, SIDE_ROWS, Shared, by_rows, reinterpret

PRODUCT = tl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLS.value, 16]))
_HALF, _SLICE = tl.constexpr(COLS.value // 2), tl.constexpr(16)  # A slice's columns and rows.
_EACH = tl.constexpr(SIDE_ROWS.value // _SLICE.value)  # The slices of a half.
SLICES = tl.constexpr(2 * _EACH.value)
_ASIDE = tl.constexpr(gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))


@gluon.jit
def new_aside(DTYPE: tl.constexpr) -> Shared:
    return gl.allocate_shared_memory(DTYPE, [2, SIDE_ROWS, _HALF], _ASIDE)


@gluon.jit
def _halves(product: tl.tensor, PAIRED: tl.constexpr) -> tl.tuple:
    if PAIRED:  # Each half gets some columns of the gate, and then the same of `up`.
        parts = product.reshape(SIDE_ROWS, 2, 2, _HALF // 2).permute(0, 1, 3, 2)
        both = parts.reshape(SIDE_ROWS, _HALF, 2)
    else:
        both = product.reshape(SIDE_ROWS, 2, _HALF).permute(0, 2, 1)
    return gl.split(both)


@gluon.jit
def _pack(half: tl.tensor) -> tl.tensor:
    """Neighbouring values as int32. A loop would keep each in a register of its own."""
    pairs = gl.split(half.reshape(SIDE_ROWS, _HALF // 2, 2))
    return gl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", pairs, gl.int32, False, 1)


@gluon.jit
def _unpack(held: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    low, high = gl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", (held,), (gl.int16, gl.int16), False, 1
    )
    return gl.join(low, high).reshape(SIDE_ROWS, _HALF).to(DTYPE, bitcast=True)


@gluon.jit
def nothing_held(aside: Shared, S: tl.constexpr) -> tl.tensor:
    return _pack(_halves(gl.zeros((SIDE_ROWS, COLS), aside.dtype, PRODUCT), S.PAIRED)[1])


@gluon.jit
def set_aside(
    total: tl.tensor, aside: Shared, bias: tl.tensor, at: tl.tuple, S: tl.constexpr
) -> tl.tensor:
    """Adds the bias, and returns the half to hold."""
    if bias is not None:
        lanes = gl.arange(0, COLS, gl.SliceLayout(0, PRODUCT))
        if S.PAIRED:
            cols = at[3] * _HALF + lanes % _HALF + lanes // _HALF * (S.WIDTH // 2)
        else:
            cols = at[3] * COLS + lanes
        total += gl.load(bias + at[0] * S.WIDTH + cols, cols < S.WIDTH, 0).to(gl.float32)[None, :]
    first, second = _halves(total.to(aside.dtype), S.PAIRED)
    aside.store(first)
    return _pack(second)


@gluon.jit
def _store(
    matrix: tl.tensor, values: tl.tensor, place: tl.tuple, END: tl.constexpr, PITCH: tl.constexpr
) -> None:
    """To a matrix of END columns. `place` has the first row, the end of the rows, and the half."""
    row, stop, half = place
    LAYOUT: tl.constexpr = values.type.layout
    WIDE: tl.constexpr = values.shape[1]
    rows = gl.arange(0, _SLICE, gl.SliceLayout(1, LAYOUT))[:, None]
    cols = gl.arange(0, WIDE, gl.SliceLayout(0, LAYOUT))[None, :]
    inside = rows < stop - row
    if END % (2 * WIDE):
        inside &= cols < END - half * WIDE
    matrix += row.to(gl.int64) * PITCH + half * WIDE
    gl.store(matrix + (rows * PITCH + cols), values, inside)


@gluon.jit
def _store_activated(part: Shared, results: Results, place: tl.tuple, S: tl.constexpr) -> None:
    WIDTH: tl.constexpr = S.WIDTH // 2
    NARROW: tl.constexpr = by_rows(8, 8)
    if S.PAIRED:
        gate = part.slice(0, _HALF // 2, 1).load(NARROW)
        up = part.slice(_HALF // 2, _HALF // 2, 1).load(NARROW)
        if results.out is not None:
            _store(results.out, gate, place, WIDTH, S.WIDTH)
            _store(results.out + WIDTH, up, place, WIDTH, S.WIDTH)
    else:
        both = part.load(by_rows(16, 8))
        gate, up = gl.split(both.reshape(_SLICE, _HALF // 2, 2))
        if results.out is not None:
            _store(results.out, both, place, S.WIDTH, S.WIDTH)
    values = gated(gate, up, S.ALPHA, S.SHIFT, S.LIMIT).to(part.dtype)
    _store(results.activated, gl.convert_layout(values, NARROW), place, WIDTH, WIDTH)


@gluon.jit
def finish_slice(
    aside: Shared, held: tl.tensor, results: Results, at: tl.tuple, n: tl.tensor, S: tl.constexpr
) -> None:
    """Slices must come in order, since the held half takes the place of the first."""
    if n == _EACH:
        aside.store(_unpack(held, aside.dtype))
    part = reinterpret(aside, aside.dtype, [_EACH, _SLICE, _HALF], _ASIDE).index(n % _EACH)
    expert, first, stop, across = at
    place = first + n % _EACH * _SLICE, stop, 2 * across + n // _EACH
    if place[0] < stop:
        if results.activated is not None:
            _store_activated(part, results, place, S)
        else:
            out = results.out
            if S.GRADIENT:
                out += expert.to(gl.int64) * (S.DEPTH * S.WIDTH)
            _store(out, part.load(by_rows(8, 16)), place, S.WIDTH, S.WIDTH)
