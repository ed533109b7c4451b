"""The owner's whole half of a decode dispatch, in one launch: `route`, and the cast or the copy.

Its work units depend on nothing but the inputs, so all of them can run at once.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.formats import quant
from moe_comm.formats.config import EPConfig, ceil_div, power_of_two
from moe_comm.formats.maps import SendMaps
from moe_comm.formats.node_message import DirectPuts, NodeMessageLayout
from moe_comm.formats.routing import SendRouting
from moe_comm.formats.rows import Rows
from moe_comm.fp8_format import Cast
from moe_comm.triton_kernels.addressing import Plane, moved, plane
from moe_comm.triton_kernels.block_quant import cast_blocks, tensor_scale
from moe_comm.triton_kernels.ids import id_plane
from moe_comm.triton_kernels.launch import checked, launch, pdl_wait
from moe_comm.triton_kernels.quant import (
    GROUP,
    choose_scales,
    encode,
    has_e4m3,
    scale_cells,
    stored,
)
from moe_comm.triton_kernels.route_small import Sizes, pushed_rows, write_header, write_records
from moe_comm.utils.device import MANY_SMS, DeviceLimits


class Shape(NamedTuple):
    warps: int
    slots: int  # Of the tokens in a unit, which has at least one.
    bytes_per_thread: int
    experts: int  # That a unit counts for a header.
    # Whether units that count and units that copy take turns. Where they cannot all run at once,
    # that keeps memory busy. Elsewhere it would put the counting on a few SMs.
    mixed: bool = False


# With many SMs, the longest unit sets the time. With few, all units' instructions do.
_MANY_SMS, _FEW_SMS = Shape(8, 1, 64, 8), Shape(2, 1, 64, 8, True)
_SM_LIMITED = Shape(16, 32, 64, 32)


class Packing(NamedTuple):
    """What the cast or the copy is compiled for."""

    PUSHES: bool  # Whether rows go to their ranks, and not to the outbox.
    BLOCK: int  # As for `quantize_blocks`, or 0 if that is not the cast.
    PER_BYTE: int
    GROUPS: int  # The rest is as for `quantize`.
    CAST: str | None
    NATIVE: bool


@triton.jit
def _row_starts(side: Plane, rows: tl.tensor, lines: tl.tensor) -> tl.tensor:
    return moved(side.base + rows.to(tl.int64) * side.row_stride, lines)


@triton.jit
def _pack(
    src: Plane,
    dst: Plane,
    scales: Plane,
    global_scale: tl.tensor,
    status: tl.tensor,
    ids: Plane,
    puts: DirectPuts,
    at: tl.tuple,
    N: tl.constexpr,
    P: tl.constexpr,
    WIDTH: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Copies a strip of COLS columns of B tokens, or casts it if there are `scales` to write."""
    first, tokens, strip, first_row = at
    token = (first + tl.arange(0, N.B))[:, None, None]
    cols = (strip * COLS + tl.arange(0, COLS))[None, None, :]
    cell = src.base + token.to(tl.int64) * src.row_stride + cols.to(tl.int64) * src.col_stride
    values = tl.load(cell, (token < tokens) & (cols < WIDTH), other=0)
    if P.PUSHES:
        rows, lines = pushed_rows(ids, dst.table, puts, first, tokens, N)
        rows, lines = tl.reshape(rows, (N.B, N.KP, 1)), tl.reshape(lines, (N.B, N.KP, 1))
        rows, wanted = rows + first_row, rows >= 0
    else:
        rows, lines, wanted = token, tl.load(dst.table), token < tokens
    if P.BLOCK:
        per_tensor = tensor_scale(global_scale, status)
        data, kept = cast_blocks(tl.reshape(values, (N.B, COLS)), per_tensor, P.BLOCK, P.NATIVE)
        values = data[:, None, :]
        block = (strip * (COLS // P.BLOCK) + tl.arange(0, COLS // P.BLOCK))[None, None, :]
        kept = tl.where(block * P.BLOCK < WIDTH, kept[:, None, :], 0)
        cells = scale_cells(scales, _row_starts(scales, rows, lines), block)
        tl.store(cells, kept, wanted & (block < P.GROUPS))
    elif scales.base is not None:
        grouped = tl.reshape(values.to(tl.float32), (N.B, COLS // GROUP, GROUP))
        scale, factor = choose_scales(tl.max(tl.abs(grouped), axis=2), P.CAST)
        values = tl.reshape(encode(grouped * factor[:, :, None], P.NATIVE), (N.B, 1, COLS))
        group = (strip * (COLS // GROUP) + tl.arange(0, COLS // GROUP))[None, None, :]
        kept = stored(scales, scale[:, None, :], group, WIDTH)
        cells = scale_cells(scales, _row_starts(scales, rows, lines), group)
        tl.store(cells, kept, wanted & (group < P.GROUPS))
    # Were `cols` used again, Triton 3.9 would pass every cell's address through shared memory.
    start, within = strip * (COLS // P.PER_BYTE), tl.arange(0, COLS // P.PER_BYTE)[None, None, :]
    written = _row_starts(dst, rows, lines) + tl.cast(start, tl.int64) * dst.col_stride
    written += within.to(tl.int64) * dst.col_stride
    tl.store(written, values, wanted & (within < WIDTH // P.PER_BYTE - start))


@triton.jit(do_not_specialize=["tokens"])
def _route_and_pack(
    ids: Plane,
    weights: Plane,
    block: SendRouting,
    maps: SendMaps,
    puts: DirectPuts,
    first_row: tl.tensor,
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
    P: tl.constexpr,
    HEADER_UNITS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLS: tl.constexpr,
    STRIPS: tl.constexpr,
    SCALE_WIDTH: tl.constexpr,
    SCALE_COLS: tl.constexpr,
    SCALE_STRIPS: tl.constexpr,
    MIXED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Each rank's header takes HEADER_UNITS units. Each B tokens take one, and one for a strip."""
    pdl_wait(USE_PDL)
    PARTS: tl.constexpr = 1 + STRIPS + SCALE_STRIPS
    groups = tl.cdiv(tokens, N.B)
    units = N.R * HEADER_UNITS + groups * PARTS
    for unit in range(tl.program_id(0), units, tl.num_programs(0)):
        if unit < N.R * HEADER_UNITS:
            peer, part = unit // HEADER_UNITS, unit % HEADER_UNITS
            write_header(ids, block, puts, peer, part, tokens, N)
        else:
            later = unit - N.R * HEADER_UNITS
            part = (later % PARTS if MIXED else later // groups) - 1
            first = (later // PARTS if MIXED else later % groups) * N.B
            if part < 0:
                write_records(ids, weights, block, maps, puts, status, first, tokens, N)
            elif part < STRIPS:
                at = first, tokens, part, first_row
                _pack(src, dst, cast_scales, global_scale, status, ids, puts, at, N, P, WIDTH, COLS)
            elif given_scales.base is not None:
                on = first, tokens, part - STRIPS, first_row
                _pack(
                    given_scales, copied_scales, nothing, None, status, ids, puts, on,
                    N, P, SCALE_WIDTH, SCALE_COLS,
                )  # fmt: skip


@checked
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
    shape = _SM_LIMITED if limits.sm_limited else _MANY_SMS if limits.sms >= MANY_SMS else _FEW_SMS
    together, threads = max(shape.slots // slots, 1), max(32 * shape.warps, min(slots**2, 512))
    lanes = max(threads // (together * slots), slots)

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
    written = (None, dst.scales) if cast else (dst.scales, None)
    planes = [plane(src.data), plane(dst.data, dst), plane(src.scales)]
    planes += *(plane(part, dst) for part in written), plane(None)
    direct, head_words = puts.distances is not None, NodeMessageLayout(config, 1).head_words
    sizes = config.experts, config.ranks, config.top_k, slots, together, shape.experts, lanes
    places = config.round_size * direct, -head_words if direct else block.records_at(config)
    routing = *sizes, *places, config.shares_rows, config.by_last_slot
    casting = block_size, quant.per_byte(cast), groups, cast, has_e4m3(limits)
    constants = (
        Sizes._make(map(tl.constexpr, routing)),
        Packing._make(map(tl.constexpr, (first_row is not None, *casting))),
        header_units,
        *data,
        *scales,
        shape.mixed,
    )
    routed = id_plane(ids, choices), plane(weights), block, maps, puts, first_row or 0, status
    operands = *routed, *planes, global_scale
    launch(_route_and_pack, limits, units, threads // 32, operands, (tokens,), constants)
