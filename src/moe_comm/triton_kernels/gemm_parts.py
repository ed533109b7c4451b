"""What the grouped GEMMs have in common: which tile a unit of work is, and how it is stored."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.triton_kernels.activation import gated, store_pairs
from moe_comm.triton_kernels.gemm_tiles import halves

_BAND = tl.constexpr(8)  # Tiles of rows that run together, and so share the weights in L2.
_ANY_CACHE = tl.constexpr("")


class Results(NamedTuple):
    """Members that are None are compiled out."""

    bias: Tensor | None
    out: Tensor | None
    activated: Tensor | None


@triton.jit
def rows_of_group(
    ends: tl.tensor, group: tl.tensor, wanted: tl.tensor, CACHE: tl.constexpr = _ANY_CACHE
) -> tl.tuple:
    """Where a group's rows start and stop. One that is not `wanted` has none."""
    start = tl.load(ends + group - 1, wanted & (group > 0), other=0, cache_modifier=CACHE)
    return start, tl.load(ends + group, wanted, other=0, cache_modifier=CACHE)


@triton.jit
def is_stored(sources: tl.tensor, stored: tl.tensor) -> tl.tensor:
    """Whether each is one of so many rows. Those of a round that was lost are never written."""
    return sources.to(tl.uint32) < stored.to(tl.uint32)


@triton.jit
def in_memory(rows: tl.tensor, real: tl.tensor, sources: tl.tensor, stored: tl.tensor) -> tl.tuple:
    """Where rows of the batch are stored, as int64, and whether they are."""
    if sources is not None:
        rows = tl.load(sources + rows, real, other=-1)
        real = is_stored(rows, stored)
    return rows.to(tl.int64), real


@triton.jit
def in_window(window: tl.tensor, starts: tl.tensor, stops: tl.tensor) -> tl.tuple:
    if window is not None:
        begin, end = tl.load(window), tl.load(window + 1)
        starts = tl.minimum(tl.maximum(starts, begin), end)
        stops = tl.minimum(tl.maximum(stops, begin), end)
    return starts, stops


@triton.jit
def expert_rows(
    ends: tl.tensor,
    window: tl.tensor,
    numbers: tl.tensor,
    EXPERTS: tl.constexpr,
    CACHE: tl.constexpr = _ANY_CACHE,
) -> tl.tuple:
    """Where each expert's rows start and stop, within the window if there is one."""
    starts, stops = rows_of_group(ends, numbers, numbers < EXPERTS, CACHE)
    return in_window(window, starts, stops)


@triton.jit
def find_tile(
    unit: tl.tensor,
    numbers: tl.tensor,
    starts: tl.tensor,
    stops: tl.tensor,
    ROWS: tl.constexpr,
    ACROSS: tl.constexpr,
) -> tl.tuple:
    """A unit's expert, its first row, the end of the expert's rows, and its tile of columns."""
    heights = tl.cdiv(stops - starts, ROWS)
    earlier = tl.cumsum(heights, 0) * ACROSS <= unit
    expert = tl.sum(earlier.to(tl.int32))
    mine = numbers == expert
    start, stop = tl.sum(tl.where(mine, starts, 0)), tl.sum(tl.where(mine, stops, 0))
    unit -= tl.sum(tl.where(earlier, heights, 0)) * ACROSS
    top, within = unit // (_BAND * ACROSS) * _BAND, unit % (_BAND * ACROSS)
    height = tl.minimum(tl.cdiv(stop - start, ROWS) - top, _BAND)
    return expert, start + (top + within % height) * ROWS, stop, within // height


@triton.jit
def tile_columns(
    across: tl.tensor, WIDTH: tl.constexpr, COLS: tl.constexpr, PAIRED: tl.constexpr
) -> tl.tuple:
    """The columns, and whether each exists. PAIRED takes half from the gate and half from `up`."""
    lanes = tl.arange(0, COLS)
    if PAIRED:
        cols = across * (COLS // 2) + lanes % (COLS // 2)
        cols, inside = cols + lanes // (COLS // 2) * (WIDTH // 2), cols < WIDTH // 2
    else:
        cols = across * COLS + lanes
        inside = cols < WIDTH
    return cols, inside


@triton.jit
def store_tile(
    total: tl.tensor,
    results: Results,
    at: tl.tuple,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
    ALPHA: tl.constexpr,
    SHIFT: tl.constexpr,
    LIMIT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """Adds the bias, and writes the product, its activation or both. `at` is from `find_tile`."""
    expert, first, stop, across = at
    ROWS: tl.constexpr = total.shape[0]
    COLS: tl.constexpr = total.shape[1]
    HALF: tl.constexpr = COLS // 2
    rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    real = rows < stop
    if results.bias is not None:
        PAIRED: tl.constexpr = results.activated is not None and not INTERLEAVED
        cols, inside = tile_columns(across, WIDTH, COLS, PAIRED)
        bias = tl.load(results.bias + expert * WIDTH + cols[None, :], inside[None, :], other=0)
        total += bias.to(tl.float32)
    product = total.to(DTYPE)  # The activation takes it rounded, as the backward pass will.
    if results.activated is None:
        parts = halves(product)  # A half needs less shared memory.
        for part in tl.static_range(2):
            half = across * COLS + part * HALF + tl.arange(0, HALF)[None, :]
            tl.store(results.out + rows * WIDTH + half, parts[part], real & (half < WIDTH))
    else:
        gate, up = tl.split(product.reshape(ROWS, HALF, 2)) if INTERLEAVED else halves(product)
        if results.out is not None:
            cells = results.out + rows * WIDTH
            store_pairs(cells, real, across * HALF, gate, up, WIDTH // 2, INTERLEAVED)
        half = across * HALF + tl.arange(0, HALF)[None, :]
        values = gated(gate, up, ALPHA, SHIFT, LIMIT)
        tl.store(results.activated + rows * (WIDTH // 2) + half, values, real & (half < WIDTH // 2))
