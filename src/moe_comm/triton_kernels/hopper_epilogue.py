"""What becomes of a tile of `hopper_gemm`, a slice of a few rows at a time.

A slice comes rounded to 16 bits, from shared memory. Its `Place` is in the product.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moe_comm.formats.experts import DOT_COLUMNS
from moe_comm.triton_kernels.activation import gated, gated_backward
from moe_comm.triton_kernels.hopper_parts import Shared

HALF = tl.constexpr(DOT_COLUMNS)  # A slice's columns: half of a tile's.
BACKWARD_ROWS = tl.constexpr(8)  # Of a slice in the backward pass, which needs most registers.


class Place(NamedTuple):
    row: Any
    stop: Any  # The end of the rows that exist.
    half: Any  # The first column, in units of HALF.


@gluon.constexpr_function
def by_rows(each: int, lanes: int) -> gl.BlockedLayout:
    """A layout in which so many lanes share a row, and each has so many neighbouring columns."""
    return gl.BlockedLayout([1, each], [32 // lanes, lanes], [4, 1], [1, 0])


@gluon.jit
def _cells(
    matrix: tl.tensor,
    at: Place,
    SHAPE: tl.constexpr,
    LAYOUT: tl.constexpr,
    END: tl.constexpr,
    PITCH: tl.constexpr,
) -> tl.tuple:
    """A slice's addresses in a matrix of END columns, and whether each exists."""
    rows = gl.arange(0, SHAPE[0], gl.SliceLayout(1, LAYOUT))[:, None]
    cols = gl.arange(0, SHAPE[1], gl.SliceLayout(0, LAYOUT))[None, :]
    col, inside = at.half * SHAPE[1], rows < at.stop - at.row
    if END % (2 * SHAPE[1]):
        inside &= cols < END - col
    return matrix + (at.row.to(gl.int64) * PITCH + col) + (rows * PITCH + cols), inside


@gluon.jit
def _store(
    matrix: tl.tensor, values: tl.tensor, at: Place, END: tl.constexpr, PITCH: tl.constexpr
) -> None:
    SHAPE: tl.constexpr = values.shape
    LAYOUT: tl.constexpr = values.type.layout
    cells, inside = _cells(matrix, at, SHAPE, LAYOUT, END, PITCH)
    gl.store(cells, values, inside)


@gluon.jit
def _load(
    matrix: tl.tensor, at: Place, WORDS: tl.constexpr, END: tl.constexpr, PITCH: tl.constexpr
) -> tl.tensor:
    SHAPE: tl.constexpr = BACKWARD_ROWS, WORDS
    cells, inside = _cells(matrix, at, SHAPE, by_rows(WORDS // 16, 16), END, PITCH)
    return gl.load(cells, inside, 0)


@gluon.jit
def pack(values: tl.tensor) -> tl.tensor:
    """Neighbouring 16-bit values as int32. A loop would keep each in a register of its own."""
    pairs = gl.split(values.reshape(values.shape[0], values.shape[1] // 2, 2))
    return gl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", pairs, gl.int32, False, 1)


@gluon.jit
def _pairs(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    low, high = gl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", (words,), (gl.int16, gl.int16), False, 1
    )
    return low.to(DTYPE, bitcast=True), high.to(DTYPE, bitcast=True)


@gluon.jit
def _interleave(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    return gl.join(even, odd).reshape(even.shape[0], 2 * even.shape[1])


@gluon.jit
def unpack(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    low, high = _pairs(words, DTYPE)
    return _interleave(low, high)


@gluon.jit
def store_product(part: Shared, out: tl.tensor, at: Place, WIDTH: tl.constexpr) -> None:
    _store(out, part.load(by_rows(8, 16)), at, WIDTH, WIDTH)


@gluon.jit
def store_activated(part: Shared, results: tl.tuple, at: Place, S: tl.constexpr) -> None:
    """Unless they are interleaved, the slice has the gate's columns and then the same of `up`."""
    WIDTH: tl.constexpr = S.WIDTH // 2
    NARROW: tl.constexpr = by_rows(8, 8)
    if S.INTERLEAVED:
        both = part.load(by_rows(16, 8))
        gate, up = gl.split(both.reshape(part.shape[0], HALF // 2, 2))
        if results.out is not None:
            _store(results.out, both, at, S.WIDTH, S.WIDTH)
    else:
        gate = part.slice(0, HALF // 2, 1).load(NARROW)
        up = part.slice(HALF // 2, HALF // 2, 1).load(NARROW)
        if results.out is not None:
            _store(results.out, gate, at, WIDTH, S.WIDTH)
            _store(results.out + WIDTH, up, at, WIDTH, S.WIDTH)
    values = gated(gate, up, S.ALPHA, S.SHIFT, S.LIMIT).to(part.dtype)
    _store(results.activated, gl.convert_layout(values, NARROW), at, WIDTH, WIDTH)


@gluon.jit
def _rows_of(at: Place) -> tl.tensor:
    return at.row + gl.arange(0, BACKWARD_ROWS, gl.SliceLayout(1, by_rows(8, 16)))


@gluon.jit
def load_for_backward(tensors: tl.tuple, at: Place, S: tl.constexpr) -> tl.tuple:
    """A slice's router weights, and its `pre_activation` as words. Nothing waits for them yet."""
    weights = gl.load(tensors.weights + _rows_of(at), _rows_of(at) < at.stop, 0)
    words = tensors.pre_activation.to(gl.pointer_type(gl.int32))
    if S.INTERLEAVED:
        loaded = weights, _load(words, at, HALF, S.WIDTH, S.WIDTH)
    else:
        END: tl.constexpr = S.WIDTH // 2
        gate = _load(words, at, HALF // 2, END, S.WIDTH)
        loaded = weights, gate, _load(words + END, at, HALF // 2, END, S.WIDTH)
    return loaded


@gluon.jit
def store_backward(
    part: Shared, tensors: tl.tuple, loaded: tl.tuple, at: Place, S: tl.constexpr
) -> None:
    """The slice is the activation's gradient. `tensors` is an `ActivationGrads`."""
    LAYOUT: tl.constexpr = by_rows(8, 16)
    DTYPE: tl.constexpr = part.dtype
    if S.INTERLEAVED:
        gate, up = _pairs(loaded[1], DTYPE)
    else:
        gate = gl.convert_layout(unpack(loaded[1], DTYPE), LAYOUT)
        up = gl.convert_layout(unpack(loaded[2], DTYPE), LAYOUT)
    weight, grad = S.SCALE * loaded[0][:, None], part.load(LAYOUT).to(gl.float32)
    activated, grad_gate, grad_up = gated_backward(
        (gate, up), weight * grad, S.ALPHA, S.SHIFT, S.LIMIT
    )
    out, grad_gate, grad_up = tensors.grad_pre_activation, grad_gate.to(DTYPE), grad_up.to(DTYPE)
    if S.INTERLEAVED:
        both = gl.convert_layout(_interleave(grad_gate, grad_up), by_rows(16, 16))
        _store(out, both, at, 2 * S.WIDTH, 2 * S.WIDTH)
    else:
        _store(out, grad_gate, at, S.WIDTH, 2 * S.WIDTH)
        _store(out + S.WIDTH, grad_up, at, S.WIDTH, 2 * S.WIDTH)
    _store(tensors.activated, (weight * activated).to(DTYPE), at, S.WIDTH, S.WIDTH)
    HALVES: tl.constexpr = (S.WIDTH + HALF - 1) // HALF
    rows = _rows_of(at)
    cells = tensors.dots + rows.to(gl.int64) * HALVES + at.half
    gl.store(cells, gl.sum(grad * activated, 1), (rows < at.stop) & (at.half < HALVES))
