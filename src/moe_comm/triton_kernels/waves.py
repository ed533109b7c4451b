"""Cuts a round's rows into waves, and sorts its tokens by the wave in which they travel."""

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.formats.config import ceil_div, power_of_two
from moe_comm.formats.maps import RecvMaps
from moe_comm.formats.rows import Span
from moe_comm.formats.waves import MOST_CUTS, SORTED_TOGETHER, TILE_ROWS, Cuts
from moe_comm.triton_kernels.addressing import span_limits
from moe_comm.triton_kernels.launch import checked, launch, pdl_wait
from moe_comm.utils.device import DeviceLimits

_ROWS, _WAVES, _TOKENS = map(tl.constexpr, (TILE_ROWS, MOST_CUTS + 1, SORTED_TOGETHER))
_NO_ROW = tl.constexpr(2**31 - 1)


@triton.jit
def _whole_turns(tiles: tl.tensor, across: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    """The most of these tiles of rows that leave no block idle at the end, or else all."""
    turns = tiles.to(tl.int64) * across // blocks
    fewer = (turns * blocks // across).to(tl.int32)
    return tl.where(fewer > 0, fewer, tiles)


@triton.jit(do_not_specialize=["round_", "pulled", "pushed", "at_hand", "across", "blocks"])
def _cut_waves(
    ends: tl.tensor,
    shares: tl.tensor,
    cuts: tl.tensor,
    edges: tl.tensor,
    round_: tl.tensor,
    pulled: tl.tensor,
    pushed: tl.tensor,
    at_hand: tl.tensor,
    across: tl.tensor,
    blocks: tl.tensor,
    L: tl.constexpr,
    LP: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    experts = tl.arange(0, LP)
    at = round_ * L + tl.minimum(experts, L - 1)
    stops = tl.load(ends + at)
    starts = tl.where(experts < L, tl.load(ends + at - 1, at > 0, other=0), stops)
    begin, end, heights = tl.min(starts), tl.max(stops), tl.cdiv(stops - starts, _ROWS)
    below, total = tl.cumsum(heights) - heights, tl.sum(heights)
    limit = tl.max(tl.where(experts < at_hand, stops, begin))
    tl.store(cuts, begin)
    tl.store(cuts + pulled + pushed + 1, end)
    # The tiles are counted from the front for pulled waves, and then from the back.
    done = total * 0
    for step in range(pulled + pushed):
        front = step < pulled
        number = tl.where(front, step, 2 * pulled + pushed - 1 - step)
        wanted = begin + (tl.load(shares + number).to(tl.int64) * (end - begin) // L).to(tl.int32)
        distances = tl.abs(stops - wanted)
        edge = tl.min(tl.where(distances == tl.min(distances), stops, _NO_ROW))
        edge = tl.where(front, tl.minimum(edge, limit), edge)
        tiles = tl.sum(tl.where(stops <= edge, heights, 0))
        done = tl.where(step == pulled, 0, done)
        done += _whole_turns(tl.where(front, tiles, total - tiles) - done, across, blocks)
        taken = tl.minimum(tl.maximum(tl.where(front, done, total - done) - below, 0), heights)
        tl.store(cuts + 1 + number, begin + tl.sum(tl.minimum(taken * _ROWS, stops - starts)))
        tl.store(edges + number, edge)


@checked
def cut_waves(
    ends: Tensor, round_: int, wanted: Cuts, cuts: Tensor, edges: Tensor, limits: DeviceLimits
) -> None:
    """Writes the rows at which a round's waves begin, and then its end, to `cuts`.

    `ends` is int32 `[rounds, L]`. Transfers move whole experts, so that they keep every peer's link
    busy: `edges` gets the end of the expert nearest to each share. A cut is a little before its
    edge for a pulled wave, and after it for a pushed one, so that the GEMM's blocks end together.
    """
    experts, operands = ends.shape[1], (ends, wanted.shares, cuts, edges)
    constants = experts, power_of_two(experts)
    launch(_cut_waves, limits, 1, 1, operands, (round_, *wanted[1:]), constants)


@triton.jit
def _waves_of(
    rows: tl.tensor, real: tl.tensor, edges: tl.tensor, count: tl.tensor, BY_LAST: tl.constexpr
) -> tl.tensor:
    """int32 `[tokens, waves]`, with a 1 at each token's wave."""
    waves = tl.arange(0, _WAVES)[None, :]
    if BY_LAST:
        row = tl.max(rows, 1, keep_dims=True)
    else:
        row = tl.min(tl.where(rows < 0, _NO_ROW, rows), 1, keep_dims=True)
    passed = (waves < count) & (tl.load(edges + waves, waves < count, other=0) <= row)
    return (real & (tl.sum(passed.to(tl.int32), 1, keep_dims=True) == waves)).to(tl.int32)


@triton.jit(do_not_specialize=["round_", "count"])
def _sort_by_wave(
    maps: RecvMaps,
    out: RecvMaps,
    edges: tl.tensor,
    totals: tl.tensor,
    round_: tl.tensor,
    count: tl.tensor,
    K: tl.constexpr,
    KP: tl.constexpr,
    BY_LAST: tl.constexpr,
    ONLY_COUNT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    begin, end = span_limits(0, maps.bounds, round_)
    units = tl.maximum(tl.cdiv(end - begin, _TOKENS), 1)
    lanes, waves, slots = tl.arange(0, _TOKENS)[:, None], tl.arange(0, _WAVES), tl.arange(0, KP)
    for unit in range(tl.program_id(0), units, tl.num_programs(0)):
        items = (begin + unit * _TOKENS + lanes).to(tl.int64)
        real = items < end
        cells, inside = items * K + slots[None, :], real & (slots < K)[None, :]
        rows = tl.load(maps.rows + cells, inside, other=-1)
        mine = _waves_of(rows, real, edges, count, BY_LAST)
        if ONLY_COUNT:
            tl.store(totals + unit * _WAVES + waves, tl.sum(mine, 0))
        else:
            whole, earlier = tl.zeros_like(waves), tl.zeros_like(waves)
            for first in range(0, units, _TOKENS):
                others = first + lanes
                counts = tl.load(totals + others * _WAVES + waves[None, :], others < units, other=0)
                whole += tl.sum(counts, 0)
                earlier += tl.sum(tl.where(others < unit, counts, 0), 0)
            stops = tl.cumsum(whole)
            if unit == 0:
                tl.store(out.bounds, 0)
                tl.store(out.bounds + 1 + waves, stops)
            places = (stops - whole + earlier)[None, :] + tl.cumsum(mine, 0) - 1
            to = tl.sum(mine * places, 1, keep_dims=True).to(tl.int64)
            to_cells = to * K + slots[None, :]
            tl.store(out.rows + to_cells, rows, inside)
            tl.store(out.owners + to, tl.load(maps.owners + items, real), real)
            if BY_LAST:
                tl.store(out.inbox_rows + to, tl.load(maps.inbox_rows + items, real), real)
                tl.store(out.num_valid + to, tl.load(maps.num_valid + items, real), real)
                tl.store(out.weights + to_cells, tl.load(maps.weights + cells, inside), inside)
            else:
                tl.store(out.tokens + to, tl.load(maps.tokens + items, real), real)
                tl.store(out.origins + to, items, real)


@checked
def sort_by_wave(
    maps: RecvMaps,
    span: Span,
    edges: Tensor,
    by_last: bool,
    out: RecvMaps,
    totals: Tensor,
    limits: DeviceLimits,
) -> None:
    """Copies a round's maps to `out`, in a stable order by wave. Its `bounds` are the waves'.

    A token's wave is the number of `edges` at or below its first row, or `by_last` its last. Only
    the maps that a pull reads are copied, or `by_last` those of a push. For a pull, `origins` gets
    each token's place in `maps`. `totals` is scratch memory, int32 `[MOST_CUTS + 1]` for each
    `SORTED_TOGETHER` tokens.
    """
    top_k, units = maps.rows.shape[1], ceil_div(span.most + 1, SORTED_TOGETHER)
    operands, numbers = (maps, out, edges, totals), (span.round, edges.shape[0])
    for only_count in True, False:
        constants = top_k, power_of_two(top_k), by_last, only_count
        launch(_sort_by_wave, limits, units, 8, operands, numbers, constants)
