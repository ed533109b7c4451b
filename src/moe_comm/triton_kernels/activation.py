"""The experts' gated activation, and its backward pass together with the router's weights'.

Rows are contiguous. Those from `ends[-1]` on are neither read nor written. A `window`, int32 `[2]`,
has the first row and the end instead.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.formats.config import ceil_div
from moe_comm.formats.experts import Activation, RowWeights
from moe_comm.formats.maps import RecvMaps
from moe_comm.triton_kernels.launch import INTERPRETED, Tile, checked, launch, pdl_wait
from moe_comm.utils.device import DeviceLimits

TILE = Tile(rows=4, cols=256, warps=4)
_ENTRIES = 256  # Of a plan's maps, in a unit of work.
_LOG2_E = tl.constexpr(math.log2(math.e))
_SIGMOID = tl.constexpr(
    "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;"
)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    """`tl.sigmoid` without its scaling of subnormal numbers, which is most of its instructions."""
    if INTERPRETED:
        return tl.sigmoid(x)
    else:
        return tl.inline_asm_elementwise(_SIGMOID, "=f,f", (x * -_LOG2_E,), tl.float32, True, 1)


@triton.jit
def _factors(
    gate: tl.tensor, up: tl.tensor, ALPHA: tl.constexpr, SHIFT: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tuple:
    """The three factors of the activation, in float32. A clamp keeps NaN."""
    gate, up = gate.to(tl.float32), up.to(tl.float32)
    if LIMIT > 0:
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    if SHIFT != 0:
        up += SHIFT
    return gate, _sigmoid(ALPHA * gate), up


@triton.jit
def gated(
    gate: tl.tensor, up: tl.tensor, ALPHA: tl.constexpr, SHIFT: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tensor:
    gate, sigmoid, up = _factors(gate, up, ALPHA, SHIFT, LIMIT)
    return gate * sigmoid * up


@triton.jit
def gradients(
    pairs: tl.tuple, grad: tl.tensor, ALPHA: tl.constexpr, SHIFT: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tuple:
    """Those of the gate and of `up`, and the activation itself."""
    gate, sigmoid, up = _factors(pairs[0], pairs[1], ALPHA, SHIFT, LIMIT)
    grad_up = grad * gate * sigmoid
    grad_gate = grad * up * sigmoid * (1 + ALPHA * gate * (1 - sigmoid))
    if LIMIT > 0:
        grad_gate = tl.where(pairs[0].to(tl.float32) > LIMIT, 0.0, grad_gate)
        grad_up = tl.where(tl.abs(pairs[1].to(tl.float32)) > LIMIT, 0.0, grad_up)
    return grad_gate, grad_up, gate * sigmoid * up


@triton.jit
def store_dots(
    terms: tl.tensor,
    routing: RowWeights,
    more: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    cells: tl.tensor,
) -> None:
    """The sum of a row's terms is its weight's gradient, which is one of so many `cells`."""
    dots = tl.sum(terms, 1, keep_dims=True)
    if more is not None:
        dots += tl.load(more + rows, real, other=0)
    # The places of a round that was lost are never written.
    places = tl.load(routing.places + rows, real, other=-1)
    tl.store(routing.grads + places, dots, (places >= 0) & (places < cells))


@triton.jit
def load_pairs(
    rows: tl.tensor,
    real: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    COLS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tuple:
    """COLS columns of the gate and of `up`. `rows` and `real` are `[n, 1]`."""
    if INTERLEAVED:
        cols = 2 * first + tl.arange(0, 2 * COLS)[None, :]
        pre_activation = tl.load(rows + cols, real & (cols < 2 * WIDTH), other=0)
        gate, up = tl.split(tl.reshape(pre_activation, (rows.shape[0], COLS, 2)))
    else:
        cols = first + tl.arange(0, COLS)[None, :]
        gate = tl.load(rows + cols, real & (cols < WIDTH), other=0)
        up = tl.load(rows + WIDTH + cols, real & (cols < WIDTH), other=0)
    return gate, up


@triton.jit
def store_pairs(
    rows: tl.tensor,
    real: tl.tensor,
    first: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    WIDTH: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    COLS: tl.constexpr = gate.shape[1]
    if INTERLEAVED:
        cols = 2 * first + tl.arange(0, 2 * COLS)[None, :]
        tl.store(rows + cols, tl.interleave(gate, up), real & (cols < 2 * WIDTH))
    else:
        cols = first + tl.arange(0, COLS)[None, :]
        tl.store(rows + cols, gate, real & (cols < WIDTH))
        tl.store(rows + WIDTH + cols, up, real & (cols < WIDTH))


@triton.jit
def my_rows(
    ends: tl.tensor, window: tl.tensor, EXPERTS: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    """This program's first row, and the end of all."""
    if window is not None:
        begin, end = tl.load(window), tl.load(window + 1)
    else:
        begin, end = 0, tl.load(ends + EXPERTS - 1)
    return begin + tl.program_id(0) * ROWS, end


@triton.jit
def _activate(
    pre_activation: tl.tensor,
    out: tl.tensor,
    ends: tl.tensor,
    window: tl.tensor,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    ALPHA: tl.constexpr,
    SHIFT: tl.constexpr,
    LIMIT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    begin, end = my_rows(ends, window, EXPERTS, ROWS)
    for start in range(begin, end, tl.num_programs(0) * ROWS):
        rows = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        for first in range(0, WIDTH, COLS):
            pairs = load_pairs(
                pre_activation + rows * 2 * WIDTH, rows < end, first, WIDTH, COLS, INTERLEAVED
            )
            cols = first + tl.arange(0, COLS)[None, :]
            values = gated(pairs[0], pairs[1], ALPHA, SHIFT, LIMIT)
            tl.store(out + rows * WIDTH + cols, values, (rows < end) & (cols < WIDTH))


@checked
def activate(
    pre_activation: Tensor,
    activated: Tensor,
    ends: Tensor,
    form: Activation,
    window: Tensor | None,
    limits: DeviceLimits,
) -> None:
    """From `[rows, 2 I]` to `[rows, I]`."""
    rows, width = activated.shape
    constants = ends.shape[0], width, TILE.rows, TILE.cols, *form
    units = ceil_div(rows, TILE.rows)
    operands = pre_activation, activated, ends, window
    launch(_activate, limits, units, TILE.warps, operands, (), constants)


@triton.jit(do_not_specialize=["tokens"])
def _activate_backward(
    pre_activation: tl.tensor,
    grads: tl.tensor,
    grad_pre_activation: tl.tensor,
    routing: RowWeights,
    more: tl.tensor,
    ends: tl.tensor,
    window: tl.tensor,
    tokens: tl.tensor,
    K: tl.constexpr,
    SCALE: tl.constexpr,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    ALPHA: tl.constexpr,
    SHIFT: tl.constexpr,
    LIMIT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    begin, end = my_rows(ends, window, EXPERTS, ROWS)
    for start in range(begin, end, tl.num_programs(0) * ROWS):
        rows = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        real = rows < end
        weight = SCALE * tl.load(routing.weights + rows, real, other=0)
        products = tl.zeros((ROWS, COLS), tl.float32)
        for first in range(0, WIDTH, COLS):
            cols = first + tl.arange(0, COLS)[None, :]
            cell, inside = grads + rows * WIDTH + cols, real & (cols < WIDTH)
            grad = tl.load(cell, inside, other=0).to(tl.float32)
            pairs = load_pairs(
                pre_activation + rows * 2 * WIDTH, real, first, WIDTH, COLS, INTERLEAVED
            )
            grad_gate, grad_up, activated = gradients(pairs, weight * grad, ALPHA, SHIFT, LIMIT)
            products += grad * activated
            store_pairs(
                grad_pre_activation + rows * 2 * WIDTH,
                real,
                first,
                grad_gate,
                grad_up,
                WIDTH,
                INTERLEAVED,
            )
            tl.debug_barrier()  # A cell may be written by another thread than has read it.
            tl.store(cell, weight * activated, inside)
        store_dots(products, routing, more, rows, real, tokens.to(tl.int64) * K)


@checked
def activate_backward(
    pre_activation: Tensor,
    grads: Tensor,
    grad_pre_activation: Tensor,
    routing: RowWeights,
    more: Tensor | None,
    ends: Tensor,
    scale: float,
    form: Activation,
    window: Tensor | None,
    limits: DeviceLimits,
) -> None:
    """`grads` is the gradient of the activation, before the router's weights.

    Its dot product with the activation, plus any float32 `more`, is a weight's gradient. It writes
    `grad_pre_activation`, and the activation over `grads`, each times the weight and `scale`.
    """
    rows, width = grads.shape
    operands = pre_activation, grads, grad_pre_activation, routing, more, ends, window
    tokens, top_k = routing.grads.shape
    constants = top_k, scale, ends.shape[0], width, TILE.rows, TILE.cols, *form
    units = ceil_div(rows, TILE.rows)
    launch(_activate_backward, limits, units, TILE.warps, operands, (tokens,), constants)


@triton.jit(do_not_specialize=["rounds"])
def _row_weights(
    maps: RecvMaps,
    out: RowWeights,
    sources: tl.tensor,
    rounds: tl.tensor,
    K: tl.constexpr,
    B: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    end = tl.load(maps.bounds + rounds).to(tl.int64) * K
    for first in range(tl.program_id(0).to(tl.int64) * B, end, tl.num_programs(0) * B):
        cell = first + tl.arange(0, B)
        used = cell % K < tl.load(maps.num_valid + cell // K, cell < end, other=0)
        row = tl.load(maps.rows + cell, used, other=-1)
        tl.store(out.weights + row, tl.load(maps.weights + cell, row >= 0), row >= 0)
        place = cell - cell % K + tl.load(maps.slots + cell, row >= 0)
        tl.store(out.places + row, place, row >= 0)
        tl.store(out.grads + cell, 0.0, cell < end)
        if sources is not None:
            tl.store(sources + row, cell // K, row >= 0)


@checked
def row_weights(
    maps: RecvMaps, out: RowWeights, limits: DeviceLimits, sources: Tensor | None = None
) -> None:
    """Fills `out` from the maps of a weighted plan in the expert layout, and zeroes its `grads`.

    `sources` gets each row's received token.
    """
    (items, top_k), rounds = maps.rows.shape, maps.bounds.shape[0] - 1
    units = ceil_div(items * top_k, _ENTRIES)
    launch(_row_weights, limits, units, 8, (maps, out, sources), (rounds,), (top_k, _ENTRIES))
