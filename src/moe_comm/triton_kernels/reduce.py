"""Weighted sums of rows, in float32 and in a fixed order."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from moe_comm.formats import quant
from moe_comm.formats.rows import Rows, Span, Terms
from moe_comm.triton_kernels.addressing import (
    Plane,
    cells,
    locate,
    my_tiles,
    plane,
    span_limits,
    tile_of,
)
from moe_comm.triton_kernels.launch import Tiling, checked, launch, pdl_wait
from moe_comm.triton_kernels.quant import (
    GROUP,
    choose_scales,
    decode,
    encode,
    has_e4m3,
    load_scales,
    scale_cells,
)
from moe_comm.utils.device import DeviceLimits

# By whether SMs are bounded: the tiles, and how many terms are loaded at once. An owner's sums
# have most of their terms. An expert rank's have one or two, so it takes more rows at a time.
DENSE = {True: (Tiling(32, 16, 8192), 8), False: (Tiling(2, 32, 1024), 8)}
SPARSE = {True: (Tiling(32, 32, 8192), 2), False: (Tiling(4, 32, 2048), 2)}


class _Factors(NamedTuple):
    """The fields of `Terms` that decide each row's weight."""

    weights: Any
    ranks: Any
    silent: Any


@triton.jit
def _add_bias(
    total: tl.tensor,
    bias: Plane,
    items: tl.tensor,
    real: tl.tensor,
    cols: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    if bias.base is not None:
        start, _ = locate(bias, items, real)
        total += tl.load(cells(bias, start, cols), inside, other=0).to(tl.float32)
    return total


@triton.jit
def _add_terms(
    total: tl.tensor,
    src: Plane,
    src_scales: Plane,
    factors: _Factors,
    at: tl.tuple,
    WIDTH: tl.constexpr,
    TERMS: tl.constexpr,
    SCALE: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tensor:
    """Adds the next TERMS rows from `position`, of the `left` that remain."""
    position, left, first_col = at
    ROWS: tl.constexpr = total.shape[0]
    COLS: tl.constexpr = total.shape[1]
    cols = first_col + tl.arange(0, COLS)
    for term in tl.static_range(TERMS):
        wanted = term < left
        if factors.ranks is not None:
            rank = tl.load(factors.ranks + position + term, wanted, other=-1)
            if factors.silent is not None:
                wanted = tl.load(factors.silent + rank, rank >= 0, other=1) == 0
            else:
                wanted = rank >= 0
        start, found = locate(src, position + term, wanted)
        values = tl.load(cells(src, start, cols), found[:, None] & (cols < WIDTH)[None, :], other=0)
        if src_scales.base is not None:
            group = (tl.arange(0, COLS // GROUP) + first_col // GROUP)[None, :]
            start, _ = locate(src_scales, position + term, wanted)
            cell = scale_cells(src_scales, start[:, None], group)
            scale = load_scales(cell, found[:, None] & (group * GROUP < WIDTH))
            grouped = tl.reshape(decode(values, NATIVE), (ROWS, COLS // GROUP, GROUP))
            values = tl.reshape(grouped * scale[:, :, None], (ROWS, COLS))
        if factors.weights is not None:
            weight = tl.load(factors.weights + position + term, term < left, other=0)
            total += tl.where(found, weight, 0.0)[:, None] * values.to(tl.float32)
        else:
            total += SCALE * values.to(tl.float32)
    return total


@triton.jit(do_not_specialize=["most", "round_"])
def _reduce(
    src: Plane,
    src_scales: Plane,
    dst: Plane,
    dst_scales: Plane,
    bias: Plane,
    second_bias: Plane,
    factors: _Factors,
    num_valid: tl.tensor,
    bounds: tl.tensor,
    most: tl.tensor,
    round_: tl.tensor,
    FAN: tl.constexpr,
    TERMS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    SCALE: tl.constexpr,
    NATIVE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    begin, end = span_limits(most, bounds, round_)
    first, last = my_tiles(end - begin, WIDTH, ROWS, COLS)
    for unit in range(first, last):
        items, first_col = tile_of(unit, begin, WIDTH, ROWS, COLS)
        if num_valid is not None:
            depth = tl.load(num_valid + items, items < end, other=0)
        else:
            depth = tl.where(items < end, FAN, 0)
        place, writable = locate(dst, items, items < end)
        total = tl.zeros((ROWS, COLS), tl.float32)
        cols = first_col + tl.arange(0, COLS)
        inside = writable[:, None] & (cols < WIDTH)[None, :]
        total = _add_bias(total, bias, items, writable, cols, inside)
        total = _add_bias(total, second_bias, items, writable, cols, inside)
        at = items * FAN, depth, first_col
        total = _add_terms(total, src, src_scales, factors, at, WIDTH, TERMS, SCALE, NATIVE)
        if FAN > TERMS:
            for done in range(TERMS, tl.max(depth), TERMS):
                on = items * FAN + done, depth - done, first_col
                total = _add_terms(total, src, src_scales, factors, on, WIDTH, TERMS, SCALE, NATIVE)

        if dst_scales.base is not None:
            grouped = tl.reshape(total, (ROWS, COLS // GROUP, GROUP))
            scale, factor = choose_scales(tl.max(tl.abs(grouped), axis=2), "float32")
            group = (tl.arange(0, COLS // GROUP) + first_col // GROUP)[None, :]
            start, _ = locate(dst_scales, items, items < end)
            cell = scale_cells(dst_scales, start[:, None], group)
            tl.store(cell, scale, writable[:, None] & (group * GROUP < WIDTH))
            result = encode(tl.reshape(grouped * factor[:, :, None], (ROWS, COLS)), NATIVE)
        else:
            result = total.to(dst.base.dtype.element_ty)
        tl.store(cells(dst, place, cols), result, inside)


@checked
def reduce(src: Rows, dst: Rows, span: Span, fan: int, terms: Terms, limits: DeviceLimits) -> None:
    """Writes to each item's row of `dst` the sum of its rows of `src`.

    A side that has scales holds e4m3 bytes.
    """
    tiling, at_once = (DENSE if span.bounds is None and fan > 2 else SPARSE)[limits.sm_limited]
    width, quantised = src.data.shape[-1], src.scales is not None or dst.scales is not None
    tile = tiling.tile(width, src.data.itemsize, quant.GROUP if quantised else 1)
    planes = (plane(part, side) for side in (src, dst) for part in (side.data, side.scales))
    biases = map(plane, (*terms.biases, None, None)[:2])
    units = tile.units(span.most, width)
    operands = *planes, *biases, _Factors(*terms[1:4]), terms.num_valid, span.bounds
    constants = fan, min(at_once, fan), width, tile.rows, tile.cols, terms.scale, has_e4m3(limits)
    launch(_reduce, limits, units, tile.warps, operands, (span.most, span.round), constants)
