"""Counts the ids of a large batch, so that `route` can place each segment on its own."""

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.formats.config import EPConfig, ceil_div, power_of_two
from moe_comm.formats.routing import Segments
from moe_comm.triton_kernels.addressing import Plane, my_share, plane
from moe_comm.triton_kernels.ids import read_ids
from moe_comm.triton_kernels.launch import checked, launch, pdl_wait
from moe_comm.utils.device import DeviceLimits

_WARPS = 32
_SLOTS = 1024  # In a step.
_SCAN = 4, 512, 8  # Of the prefix sum: warps, and the segments and bins in a step.


@triton.jit(do_not_specialize=["tokens", "round_tokens", "per_round", "segments"])
def _count(
    ids: Plane,
    table: tl.tensor,
    tokens: tl.tensor,
    round_tokens: tl.tensor,
    per_round: tl.tensor,
    segments: tl.tensor,
    E: tl.constexpr,
    R: tl.constexpr,
    K: tl.constexpr,
    KP: tl.constexpr,
    SEGMENT: tl.constexpr,
    SLOTS: tl.constexpr,
    SHARED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Row `s + 1` of the table counts segment `s`: ids by expert, then tokens by rank."""
    pdl_wait(USE_PDL)
    first, last = my_share(segments)
    lane = tl.arange(0, SLOTS)
    size = (last - first).to(tl.int64) * (E + R)
    for at in range(0, size, SLOTS):
        tl.store(table + (first + 1).to(tl.int64) * (E + R) + at + lane, 0, at + lane < size)
    tl.debug_barrier()  # No other program touches these rows.
    for start in range(first, last, SLOTS // (SEGMENT * KP)):
        segment = start + lane // (SEGMENT * KP)
        round_start = segment // per_round * round_tokens
        token = round_start + segment % per_round * SEGMENT + lane // KP % SEGMENT
        end = tl.where(segment < last, tl.minimum(round_start + round_tokens, tokens), 0)
        expert, leader = read_ids(ids, token, lane % KP, end, E, R, K, SHARED)
        row = table + (segment + 1).to(tl.int64) * (E + R)
        tl.atomic_add(row + expert, 1, expert < E, sem="relaxed")
        tl.atomic_add(row + E + leader, 1, leader < R, sem="relaxed")


@triton.jit(do_not_specialize=["segments"])
def _accumulate(
    table: tl.tensor,
    segments: tl.tensor,
    BINS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    for first in range(tl.program_id(0) * COLS, BINS, tl.num_programs(0) * COLS):
        col = (first + tl.arange(0, COLS))[None, :]
        carry = tl.zeros((1, COLS), tl.int32)
        tl.store(table + col, carry, col < BINS)
        for start in range(0, segments, ROWS):
            segment = (start + tl.arange(0, ROWS))[:, None]
            cell = table + (segment + 1).to(tl.int64) * BINS + col
            inside = (segment < segments) & (col < BINS)
            counts = tl.load(cell, inside, other=0)
            tl.store(cell, carry + tl.cumsum(counts, axis=0), inside)
            carry += tl.sum(counts, axis=0, keep_dims=True)


@checked
def histogram(ids: Tensor, table: Tensor, config: EPConfig, limits: DeviceLimits) -> None:
    """Fills a table of `histogram_shape` with prefix sums, over segments, of the ids' counts."""
    segments, bins = Segments.of(config, ids.shape[0]), table.shape[1]
    slots = power_of_two(config.top_k)
    units = ceil_div(segments.total * segments.tokens * slots, _SLOTS)
    numbers = ids.shape[0], config.round_size, segments.per_round, segments.total
    constants = config.experts, config.ranks, config.top_k, slots, segments.tokens, _SLOTS
    launch(
        _count,
        limits,
        units,
        _WARPS,
        (plane(ids), table),
        numbers,
        (*constants, config.shares_rows),
    )
    warps, rows, cols = _SCAN
    units = ceil_div(bins, cols)
    launch(_accumulate, limits, units, warps, (table,), (segments.total,), (bins, rows, cols))
