"""The owner's whole half of a decode dispatch, in one launch: `route`, and the cast or the copy.

Its work units depend on nothing but the inputs, so all of them can run at once.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.formats import quant
from moe_comm.formats.config import EPConfig, ceil_div, power_of_two
from moe_comm.formats.maps import NOWHERE, Destinations, SendMaps
from moe_comm.formats.routing import SendRouting
from moe_comm.formats.rows import Rows
from moe_comm.fp8_format import ScaleKind
from moe_comm.triton_kernels.addressing import Plane, moved, plane
from moe_comm.triton_kernels.constants import COUNTS, RECORDS, TOKENS, TOTAL
from moe_comm.triton_kernels.ids import first_expert, targets
from moe_comm.triton_kernels.launch import launch, pdl_wait
from moe_comm.triton_kernels.quant import (
    GROUP,
    choose_scales,
    encode,
    has_e4m3,
    scale_cells,
    stored,
)
from moe_comm.triton_kernels.route import header_of, write_records
from moe_comm.utils.device import DeviceLimits

# By whether SMs are bounded: warps, and the slots of a unit's tokens.
_SHAPES = {True: (16, 32), False: (4, 1)}
_BYTES_PER_THREAD = 64
_PAIRS_PER_THREAD = 4  # Of an earlier token and a slot that is compared with it, in a step.
_EXPERTS = 16  # That a unit counts for a header.


class Sizes(NamedTuple):
    """What the kernel is compiled for. The capitals are those of `formats.config`."""

    E: int
    R: int
    K: int
    KP: int
    B: int  # Tokens in a unit.
    PAIRS: int  # That are compared in a step.
    S: int  # The most ranks that a row is pushed to. Zero if it goes to the outbox.
    GROUPS: int  # The rest is as for `quantize`.
    POW2: bool
    NATIVE: bool


@triton.jit
def _count_earlier(
    ids: Plane,
    expert: tl.tensor,
    rank: tl.tensor,
    position: tl.tensor,
    end: tl.tensor,
    N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Counts the slots before `position` that name `expert`, and earlier tokens that go to `rank`.

    It looks at the tokens below `end`.
    """
    STEP: tl.constexpr = N.PAIRS // expert.shape[0]
    low = first_expert(rank, N.E, N.R)[None, :]
    held = (first_expert(rank + 1, N.E, N.R)[None, :] - low).to(tl.uint32)
    both = tl.zeros((STEP, expert.shape[0]), tl.int32)
    for start in range(0, end, STEP):
        token = (start + tl.arange(0, STEP))[:, None]
        row = ids.base + token.to(tl.int64) * ids.row_stride
        goes = both < 0
        for slot in tl.range(N.K, loop_unroll_factor=8):
            raw = tl.load(row + tl.cast(slot, tl.int64) * ids.col_stride, token < end, other=-1)
            other = tl.where((raw >= 0) & (raw < N.E), raw, -1).to(tl.int32)
            alike = (other == expert[None, :]) & (token * N.KP + slot < position[None, :])
            both += alike.to(tl.int32)
            goes |= (other - low).to(tl.uint32) < held
        # Two counts share one sum. A small batch has fewer than 2^15 slots.
        both += tl.where(goes & (token < (position // N.KP)[None, :]), 0x10000, 0)
    total = tl.sum(both, axis=0)
    return total & 0xFFFF, total >> 16


@triton.jit
def _places(
    ids: Plane,
    first: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For the slots of B tokens: the rank, the place among the expert's rows, and the record."""
    position = first * N.KP + tl.arange(0, N.B * N.KP)
    token, slot = position // N.KP, position % N.KP
    expert, rank = targets(ids, token, slot, (token < tokens) & (slot < N.K), N.E, N.R)
    end = tl.minimum(first + N.B, tokens)
    place, record = _count_earlier(ids, expert, rank, position, end, N)
    return rank, place, record


@triton.jit
def _store_rows(
    side: Plane,
    cells: tl.tensor,
    values: tl.tensor,
    inside: tl.tensor,
    to: tl.tuple,
    N: tl.constexpr,
) -> None:
    """Stores each token's `values` in the outbox, or else in its row on each of its S ranks.

    `cells` is where they would go in row 0. `to` has each token's row, or each slot's row and rank.
    """
    BITS: tl.constexpr = cells.dtype.element_ty.primitive_bitwidth
    step = side.row_stride * (side.base.dtype.element_ty.primitive_bitwidth // BITS)
    if N.S == 0:
        tl.store(moved(cells + to[0].to(tl.int64) * step, tl.load(side.table)), values, inside)
    else:
        rows, ranks = to
        lines = tl.load(side.table + ranks, ranks < N.R, other=0)
        for _ in tl.range(N.S, loop_unroll_factor=8):
            lowest = tl.min(ranks, axis=1, keep_dims=True)
            chosen = ranks == lowest
            row = tl.max(tl.where(chosen, rows, 0), axis=1, keep_dims=True)
            shift = tl.max(tl.where(chosen, lines, -(2**62)), axis=1, keep_dims=True)
            tl.store(moved(cells + row.to(tl.int64) * step, shift), values, inside & (lowest < N.R))
            ranks = tl.where(chosen, N.R, ranks)


@triton.jit
def _pack(
    src: Plane,
    dst: Plane,
    scales: Plane,
    ids: Plane,
    at: tl.tuple,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Copies a strip of COLS columns of B tokens, or casts it if there are `scales` to write."""
    first, tokens, strip, first_row = at
    token = (first + tl.arange(0, N.B))[:, None]
    cols = (strip * COLS + tl.arange(0, COLS))[None, :]
    inside = (token < tokens) & (cols < WIDTH)
    cell = src.base + token.to(tl.int64) * src.row_stride + cols.to(tl.int64) * src.col_stride
    values = tl.load(cell, inside, other=0)
    if N.S == 0:
        to = token, token
    else:
        rank, _, record = _places(ids, first, tokens, N)
        to = tl.reshape(first_row + record, (N.B, N.KP)), tl.reshape(rank, (N.B, N.KP))
    if scales.base is not None:
        grouped = tl.reshape(values.to(tl.float32), (N.B, COLS // GROUP, GROUP))
        scale, factor = choose_scales(tl.max(tl.abs(grouped), axis=2), N.POW2)
        values = tl.reshape(encode(grouped * factor[:, :, None], N.NATIVE), (N.B, COLS))
        group = (strip * (COLS // GROUP) + tl.arange(0, COLS // GROUP))[None, :]
        cells, real = scale_cells(scales, scales.base, group), (token < tokens) & (group < N.GROUPS)
        _store_rows(scales, cells, stored(scales, scale, group, WIDTH), real, to, N)
    _store_rows(dst, dst.base + cols.to(tl.int64) * dst.col_stride, values, inside, to, N)


@triton.jit(do_not_specialize=["tokens"])
def _route_and_pack(
    ids: Plane,
    weights: Plane,
    block: SendRouting,
    maps: SendMaps,
    destinations: Destinations,
    status: tl.tensor,
    src: Plane,
    dst: Plane,
    given_scales: Plane,
    copied_scales: Plane,
    cast_scales: Plane,
    nothing: Plane,
    tokens: tl.tensor,
    N: tl.constexpr,
    RECORDS_AT: tl.constexpr,
    EXPERTS: tl.constexpr,
    HEADER_UNITS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLS: tl.constexpr,
    STRIPS: tl.constexpr,
    SCALE_WIDTH: tl.constexpr,
    SCALE_COLS: tl.constexpr,
    SCALE_STRIPS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Each rank's header takes HEADER_UNITS units. Each B tokens take one, and one for a strip."""
    pdl_wait(USE_PDL)
    groups = tl.cdiv(tokens, N.B)
    units = N.R * HEADER_UNITS + groups * (1 + STRIPS + SCALE_STRIPS)
    for unit in range(tl.program_id(0), units, tl.num_programs(0)):
        if unit < N.R * HEADER_UNITS:
            # A header's counts are the places that a slot would get if it came last.
            local = unit % HEADER_UNITS * EXPERTS + tl.arange(0, EXPERTS)
            peer = unit // HEADER_UNITS + local * 0
            header = header_of(block, peer, N.R, 0)
            expert, last = first_expert(peer, N.E, N.R) + local, tokens * N.KP + local * 0
            count, records = _count_earlier(ids, expert, peer, last, tokens, N)
            tl.store(header + COUNTS + local, count, expert < first_expert(peer + 1, N.E, N.R))
            word = tl.where((local == RECORDS) | (local == TOTAL), records, 0)
            tl.store(header + local, tl.where(local == TOKENS, tokens, word), local < COUNTS)
        else:
            part = (unit - N.R * HEADER_UNITS) // groups - 1
            first = (unit - N.R * HEADER_UNITS) % groups * N.B
            if part < 0:
                _, place, record = _places(ids, first, tokens, N)
                places = record, place, first, 0, tokens
                write_records(
                    ids,
                    weights,
                    block,
                    maps,
                    destinations,
                    status,
                    places,
                    N.E,
                    N.R,
                    N.K,
                    N.KP,
                    RECORDS_AT,
                )
            elif part < STRIPS:
                at = first, tokens, part, destinations.first_row
                _pack(src, dst, cast_scales, ids, at, N, WIDTH, COLS)
            elif given_scales.base is not None:
                on = first, tokens, part - STRIPS, destinations.first_row
                _pack(given_scales, copied_scales, nothing, ids, on, N, SCALE_WIDTH, SCALE_COLS)


def route_and_pack(
    ids: Tensor,
    weights: Tensor | None,
    block: SendRouting,
    maps: SendMaps,
    status: Tensor,
    src: Rows,
    dst: Rows,
    cast: ScaleKind | None,
    first_row: int | None,
    config: EPConfig,
    limits: DeviceLimits,
) -> None:
    """Pushes the routing of a batch that needs no histogram, and writes its rows, cast or not.

    They go to the first rows of `dst`. Given `first_row`, they go to each of their ranks' `dst`
    instead, which its table finds, from that row on.
    """
    tokens, slots = ids.shape[0], power_of_two(config.top_k)
    warps, unit_slots = _SHAPES[limits.sm_limited]
    together, threads = max(unit_slots // slots, 1), 32 * warps

    def strips(rows: Tensor | None, width: int, narrowest: int = 1) -> tuple[int, int, int]:
        """The columns, those in a strip, and the strips."""
        if rows is None:
            return 0, 0, 0
        most = threads * _BYTES_PER_THREAD // max(rows.itemsize, 2) // together
        cols = max(min(power_of_two(width), most), narrowest)
        return rows.shape[-1], cols, ceil_div(width, cols)

    scale_width = 0 if dst.scales is None else dst.scales.shape[-1]
    groups = scale_width * (4 if cast == "ue8m0" else 1)
    width = groups * quant.GROUP if cast else src.data.shape[-1]
    data, scales = (
        strips(src.data, width, quant.GROUP if cast else 1),
        strips(src.scales, scale_width),
    )
    header_units = ceil_div(config.most_local_experts, _EXPERTS)
    units = config.ranks * header_units + ceil_div(tokens, together) * (1 + data[2] + scales[2])
    to = NOWHERE if first_row is None else Destinations(first_row)
    written = (None, dst.scales) if cast else (dst.scales, None)
    planes = [plane(src.data), plane(dst.data, dst), plane(src.scales)]
    planes += *(plane(part, dst) for part in written), plane(None)
    sizes = config.experts, config.ranks, config.top_k, slots, together, threads * _PAIRS_PER_THREAD
    rest = 0 if first_row is None else config.fanout, groups, cast != "float32", has_e4m3(limits)
    constants = (
        Sizes(*sizes, *rest),
        block.records_at(config),
        _EXPERTS,
        header_units,
        *data,
        *scales,
    )
    operands = plane(ids), plane(weights), block, maps, to, status, *planes
    launch(_route_and_pack, limits, units, warps, operands, (tokens,), constants)
