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
from moe_comm.formats.node_message import DirectPuts, NodeMessageLayout
from moe_comm.formats.routing import SendRouting
from moe_comm.formats.rows import Rows
from moe_comm.fp8_format import Cast
from moe_comm.triton_kernels.addressing import LINE_BITS, Plane, moved, plane
from moe_comm.triton_kernels.block_quant import cast_blocks, tensor_scale
from moe_comm.triton_kernels.constants import (
    COUNTS,
    HEADERS,
    MESSAGE_RECORDS,
    MESSAGE_ROWS,
    RECORDS,
    SLOTS,
    START,
    TOKENS,
    TOTAL,
)
from moe_comm.triton_kernels.ids import first_expert, id_plane, slots_of, targets
from moe_comm.triton_kernels.launch import launch, pdl_wait
from moe_comm.triton_kernels.quant import (
    GROUP,
    choose_scales,
    encode,
    has_e4m3,
    scale_cells,
    stored,
)
from moe_comm.triton_kernels.route import header_of, message_row, write_records
from moe_comm.utils.device import DeviceLimits


class Shape(NamedTuple):
    warps: int
    slots: int  # Of the tokens in a unit, which has at least one.
    bytes_per_thread: int
    step: int  # Tokens that are counted at a time.
    experts: int  # That a unit counts for a header.


# With many SMs, the longest unit sets the time. With few, all units' instructions do.
_MANY_SMS, _FEW_SMS = Shape(8, 1, 32, 64, 8), Shape(4, 1, 64, 32, 16)
_SM_LIMITED = Shape(16, 32, 64, 32, 16)
_MANY = 64


class Sizes(NamedTuple):
    """What the kernel is compiled for. The capitals are those of `formats.config`."""

    E: int
    R: int
    K: int
    KP: int
    B: int  # Tokens in a unit.
    STEP: int  # Tokens that are counted at a time. At least KP.
    PUSHES: bool  # Whether rows go to their ranks, and not to the outbox.
    M: int  # Only for direct puts.
    SHARED: bool  # `EPConfig.shares_rows`
    BY_LAST_SLOT: bool
    BLOCK: int  # As for `quantize_blocks`, or 0 if that is not the cast.
    PER_BYTE: int
    GROUPS: int  # The rest is as for `quantize`.
    POW2: bool
    NATIVE: bool


@triton.jit
def _count(
    ids: Plane,
    both: tl.tensor,
    expert: tl.tensor,
    rank: tl.tensor,
    below: tl.tensor,
    end: tl.tensor,
    N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Counts the slots that name `expert`, and the tokens that go to `rank`, in the tokens `below`.

    It looks at tokens up to `end`, as many at a time as `both` has rows. The first count begins
    with the sums of its columns. An id that is out of range matches nothing that is used.
    """
    low = first_expert(rank, N.E, N.R)[None, :]
    held = (first_expert(rank + 1, N.E, N.R)[None, :] - low).to(tl.uint32)
    for start in range(0, end, both.shape[0]):
        token = (start + tl.arange(0, both.shape[0]))[:, None]
        row = ids.base + tl.minimum(token, end - 1).to(tl.int64) * ids.row_stride
        slots, goes = both * 0, both < 0
        for slot in tl.range(N.K, loop_unroll_factor=8):
            other = tl.load(row + tl.cast(slot, tl.int64) * ids.col_stride)
            other = slots_of(ids, token, other, N.E)
            if other.dtype == tl.int64:
                other = tl.where(other >> 32 == 0, other, -1).to(tl.int32)
            goes |= (other - low).to(tl.uint32) < held
            if expert is not None:
                slots += (other == expert[None, :]).to(tl.int32)
        if N.SHARED:
            slots = tl.minimum(slots, 1)
        # Two counts share one sum. A small batch has fewer than 2^15 slots.
        both += tl.where(token < below[None, :], slots + tl.where(goes, 0x10000, 0), 0)
    total = tl.sum(both, axis=0)
    return total & 0xFFFF, total >> 16


@triton.jit
def _count_earlier(
    ids: Plane, first: tl.tensor, tokens: tl.tensor, PLACES: tl.constexpr, N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns three numbers for each slot of B tokens: its rank, a count, and its record there.

    The count is its place among its expert's rows. Without PLACES, it is of its own token's
    earlier slots for the same rank.
    """
    lane = tl.arange(0, N.B * N.KP)
    token, slot = first + lane // N.KP, lane % N.KP
    expert, rank = targets(ids, token, slot, (token < tokens) & (slot < N.K), N.E, N.R)
    lower = tl.arange(0, N.STEP)[:, None]
    earlier = (lower < slot[None, :]) & (rank < N.R)[None, :]
    other, its_rank = targets(ids, token[None, :], lower, earlier, N.E, N.R)
    own = (other == expert[None, :] if PLACES else its_rank == rank[None, :]).to(tl.int32)
    if PLACES and N.SHARED:
        own = own * 0
    end = tl.minimum(first + N.B, tokens) - 1
    count, record = _count(ids, own, expert if PLACES else None, rank, token, end, N)
    return rank, count, record


@triton.jit
def _row_starts(side: Plane, rows: tl.tensor, lines: tl.tensor) -> tl.tensor:
    return moved(side.base + rows.to(tl.int64) * side.row_stride, lines)


@triton.jit
def _pack(
    src: Plane,
    dst: Plane,
    scales: Plane,
    global_scale: tl.tensor,
    ids: Plane,
    puts: DirectPuts,
    at: tl.tuple,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Copies a strip of COLS columns of B tokens, or casts it if there are `scales` to write."""
    first, tokens, strip, first_row = at
    token = (first + tl.arange(0, N.B))[:, None, None]
    cols = (strip * COLS + tl.arange(0, COLS))[None, None, :]
    cell = src.base + token.to(tl.int64) * src.row_stride + cols.to(tl.int64) * src.col_stride
    values = tl.load(cell, (token < tokens) & (cols < WIDTH), other=0)
    if N.PUSHES:
        rank, mates, record = _count_earlier(ids, first, tokens, False, N)
        rows = tl.reshape(tl.where(mates == 0, record, -1), (N.B, N.KP, 1))
        rank = tl.reshape(rank, (N.B, N.KP, 1))
        lines = tl.load(dst.table + rank, rank < N.R, other=0)
        wanted = (rank < N.R) & (rows >= 0)
        if puts.distances is not None:
            rows = message_row(tl.load(puts.distances + rank, wanted, other=0), token, rows)
        rows += first_row
    else:
        rows, lines, wanted = token, tl.load(dst.table), token < tokens
    if N.BLOCK:
        per_tensor = tensor_scale(global_scale)
        data, kept = cast_blocks(tl.reshape(values, (N.B, COLS)), per_tensor, N.BLOCK, N.NATIVE)
        values = data[:, None, :]
        block = (strip * (COLS // N.BLOCK) + tl.arange(0, COLS // N.BLOCK))[None, None, :]
        kept = tl.where(block * N.BLOCK < WIDTH, kept[:, None, :], 0)
        cells = scale_cells(scales, _row_starts(scales, rows, lines), block)
        tl.store(cells, kept, wanted & (block < N.GROUPS))
    elif scales.base is not None:
        grouped = tl.reshape(values.to(tl.float32), (N.B, COLS // GROUP, GROUP))
        scale, factor = choose_scales(tl.max(tl.abs(grouped), axis=2), N.POW2)
        values = tl.reshape(encode(grouped * factor[:, :, None], N.NATIVE), (N.B, 1, COLS))
        group = (strip * (COLS // GROUP) + tl.arange(0, COLS // GROUP))[None, None, :]
        kept = stored(scales, scale[:, None, :], group, WIDTH)
        cells = scale_cells(scales, _row_starts(scales, rows, lines), group)
        tl.store(cells, kept, wanted & (group < N.GROUPS))
    # Were `cols` used again, Triton 3.9 would pass every cell's address through shared memory.
    start, within = strip * (COLS // N.PER_BYTE), tl.arange(0, COLS // N.PER_BYTE)[None, None, :]
    written = _row_starts(dst, rows, lines) + tl.cast(start, tl.int64) * dst.col_stride
    written += within.to(tl.int64) * dst.col_stride
    tl.store(written, values, wanted & (within < WIDTH // N.PER_BYTE - start))


@triton.jit
def _write_header(
    ids: Plane,
    block: SendRouting,
    puts: DirectPuts,
    peer: tl.tensor,
    local: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    RECORDS_AT: tl.constexpr,
) -> None:
    """Writes the counts of a peer's `local` experts, and with the first ones the other words."""
    header = header_of(block, peer, N.R, 0)
    expert = first_expert(peer, N.E, N.R) + local
    none, each = tl.zeros((N.STEP, local.shape[0]), tl.int32), local * 0
    count, records = _count(ids, none, expert, each + peer, each + tokens, tokens, N)
    word = tl.where((local == RECORDS) | (local == TOTAL), records, 0)
    if puts.distances is not None:
        distance, once = tl.load(puts.distances + peer + each), local == 0
        head = header + RECORDS_AT + each
        header, word = header + RECORDS_AT + HEADERS, tl.where(local == START, -records, word)
        rows = tl.where(distance == 0, tokens, records)
        lines = tl.cdiv(records * (SLOTS + 3 * N.K) - RECORDS_AT, LINE_BITS // 32)
        tl.store(head + MESSAGE_ROWS, rows, once)
        tl.store(head + MESSAGE_RECORDS, records, once)
        tl.store(puts.counts + each, 0, once & (distance == 0))
        tl.store(puts.counts + (1 + distance), rows, once)
        tl.store(puts.header_bytes + distance, lines * (LINE_BITS // 8), once)
    tl.store(header + COUNTS + local, count, expert < first_expert(peer + 1, N.E, N.R))
    tl.store(header + local, tl.where(local == TOKENS, tokens, word), local < COUNTS)


@triton.jit(do_not_specialize=["tokens"])
def _route_and_pack(
    ids: Plane,
    weights: Plane,
    block: SendRouting,
    maps: SendMaps,
    puts: DirectPuts,
    destinations: Destinations,
    status: tl.tensor,
    src: Plane,
    dst: Plane,
    given_scales: Plane,
    copied_scales: Plane,
    cast_scales: Plane,
    nothing: Plane,
    global_scale: tl.tensor,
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
            local = unit % HEADER_UNITS * EXPERTS + tl.arange(0, EXPERTS)
            _write_header(ids, block, puts, unit // HEADER_UNITS, local, tokens, N, RECORDS_AT)
        else:
            part = (unit - N.R * HEADER_UNITS) // groups - 1
            first = (unit - N.R * HEADER_UNITS) % groups * N.B
            if part < 0:
                rank, place, record = _count_earlier(ids, first, tokens, True, N)
                places, records = (record, place, first, 0, tokens), record
                if puts.distances is not None:  # A message's records end at its head.
                    none = tl.zeros((N.STEP, N.B * N.KP), tl.int32)
                    _, records = _count(ids, none, None, rank, rank * 0 + tokens, tokens, N)
                write_records(
                    ids, weights, block, maps, destinations, status, places, puts, records,
                    N.M, N.E, N.R, N.K, N.KP, RECORDS_AT, N.BY_LAST_SLOT,
                )  # fmt: skip
            elif part < STRIPS:
                at = first, tokens, part, destinations.first_row
                _pack(src, dst, cast_scales, global_scale, ids, puts, at, N, WIDTH, COLS)
            elif given_scales.base is not None:
                on = first, tokens, part - STRIPS, destinations.first_row
                _pack(
                    given_scales, copied_scales, nothing, None, ids, puts, on,
                    N, SCALE_WIDTH, SCALE_COLS,
                )  # fmt: skip


def route_and_pack(
    ids: Tensor,
    choices: Tensor | None,
    weights: Tensor | None,
    block: SendRouting,
    maps: SendMaps,
    puts: DirectPuts,
    status: Tensor,
    src: Rows,
    dst: Rows,
    cast: Cast | None,
    global_scale: Tensor | None,
    first_row: int | None,
    config: EPConfig,
    limits: DeviceLimits,
) -> None:
    """Pushes the routing of a batch that needs no histogram, and writes its rows, cast or not.

    `choices` are those of a placement, if there is one. Rows go to the first ones of `dst`. Given
    `first_row`, they go to each of their ranks' `dst` instead, which its table finds, from that row
    on. With `puts`, that is the origin of the rank's node message, and the routing goes in front.
    """
    tokens, slots = ids.shape[0], power_of_two(config.top_k)
    shape = _SM_LIMITED if limits.sm_limited else _MANY_SMS if limits.sms >= _MANY else _FEW_SMS
    together, threads = max(shape.slots // slots, 1), 32 * shape.warps

    def strips(rows: Tensor | None, width: int, narrowest: int = 1) -> tuple[int, int, int]:
        """The columns, those in a strip, and the strips."""
        if rows is None:
            return 0, 0, 0
        most = threads * shape.bytes_per_thread // max(rows.itemsize, 2) // together
        cols = max(min(power_of_two(width), most), narrowest)
        return rows.shape[-1], cols, ceil_div(width, cols)

    scale_width = 0 if dst.scales is None else dst.scales.shape[-1]
    block_size = quant.BLOCKS.get(cast or "", 0)
    groups = scale_width * (4 if block_size or cast == "ue8m0" else 1)
    width = groups * (block_size or quant.GROUP) if cast else src.data.shape[-1]
    data, scales = (
        strips(src.data, width, quant.GROUP if cast else 1),
        strips(src.scales, scale_width),
    )
    header_units = ceil_div(config.most_local_experts, shape.experts)
    units = config.ranks * header_units + ceil_div(tokens, together) * (1 + data[2] + scales[2])
    to = NOWHERE if first_row is None else Destinations(first_row)
    written = (None, dst.scales) if cast else (dst.scales, None)
    planes = [plane(src.data), plane(dst.data, dst), plane(src.scales)]
    planes += *(plane(part, dst) for part in written), plane(None)
    sizes = config.experts, config.ranks, config.top_k, slots, together, max(shape.step, slots)
    direct, head_words = puts.distances is not None, NodeMessageLayout(config, 1).head_words
    rest = (
        first_row is not None,
        config.round_size * direct,
        config.shares_rows,
        config.by_last_slot,
        block_size,
        quant.per_byte(cast),
        groups,
        cast != "float32",
        has_e4m3(limits),
    )
    constants = (
        Sizes._make(map(tl.constexpr, (*sizes, *rest))),
        -head_words if direct else block.records_at(config),
        shape.experts,
        header_units,
        *data,
        *scales,
    )
    routed = id_plane(ids, choices), plane(weights), block, maps, puts, to, status
    operands = *routed, *planes, global_scale
    launch(_route_and_pack, limits, units, shape.warps, operands, (tokens,), constants)
