"""The CUDA kernels of a decode call.

The named tuples mirror the structs of csrc/decode.h, which describes their fields.
"""

from types import ModuleType
from typing import NamedTuple, get_args

from torch import Tensor

from moe_comm.formats.config import DTYPES, ceil_div
from moe_comm.formats.maps import BatchLayout, KeptMeta, NodeRecvMaps, RecvMaps
from moe_comm.formats.routing import RecvRouting
from moe_comm.formats.rows import Rows, Span, Terms
from moe_comm.formats.status import OVERFLOW
from moe_comm.plan import BatchMeta, Layout
from moe_comm.transports.context import RankContext
from moe_comm.transports.nvshmem.copy import Plane, Sum, is_aligned, plane, row_bytes, sum_of
from moe_comm.transports.nvshmem.signals import NO_CHANNEL, Signals, Step
from moe_comm.utils.launch import NativeKernel, issue
from moe_comm.utils.symbolic import maximum, minimum

_BLOCK_BYTES = 2**14  # The least work for which there is another block.
_LEAST_ROW = 512  # Bytes. A warp takes as long for a shorter row.
_WIDE_BYTES = 96 * 2**10  # The work in an SM for which a block has twice the threads.
_PUSH_BYTES = 2**13, 2**15  # The least and the most work for a block of the push,
_PUSH_BLOCKS = 16  # which gets more than the least once there are so many for each SM.
_MOST_BLOCKS = 4096
_LEAST_PATIENT = 16  # Blocks. Fewer would not keep NVLink busy.
# Nanoseconds for which a whole grid waits for a peer: if other work may need its SMs, and if not.
_SHORT_PATIENCE, _LONG_PATIENCE = 10**4, 10**6


class Grid(NamedTuple):
    blocks: int
    threads: int
    patient: int
    patience: int


class Place(NamedTuple):
    grid: Grid
    routing: Tensor
    records_at: int
    most_records: int
    src: Plane
    src_scales: Plane
    dst: Plane
    dst_scales: Plane
    row_bytes: int
    scale_count: int
    maps: RecvMaps
    meta: BatchMeta
    kept: KeptMeta
    id_bytes: int
    seen: Tensor
    overflow: Tensor
    layout: int
    align: int
    capacity: int
    pitch: int
    experts: int
    top_k: int
    fanout: int


class Receive(NamedTuple):
    step: Step
    zeros: Tensor
    place: Place


class Unpack(NamedTuple):
    origins: Tensor
    header_at: int
    distances: Tensor
    counts: Tensor
    place: Place


class Push(NamedTuple):
    sum: Sum
    slots: Tensor | None
    grid: Grid
    likely: int


class Collect(NamedTuple):
    step: Step
    grid: Grid
    sum: Sum
    in_place: bool
    maps: RecvMaps
    room: int
    fan: int
    first_row: int


def can_copy(rows: Rows) -> bool:
    return is_aligned(rows.data) and (rows.scales is None or rows.scales.itemsize == 4)


def can_add(rows: Tensor) -> bool:
    return rows.dtype in DTYPES and is_aligned(rows)


def grid_for(
    context: RankContext, step: Step | None, most: int, likely: int, size: int, beside: int = 0
) -> Grid:
    """The grid for at `most` so many rows. A late peer leaves a quarter of the SMs waiting.

    Ranks that share a GPU make a whole call at the same time, so each keeps to its share. `beside`
    is 1 if the call runs beside the caller's own kernels.
    """
    sms, size = context.limits.sms, max(size, _LEAST_ROW)
    share = context.own_sms or sms
    if step is not None and step.signal != NO_CHANNEL:
        sms = 1 if step.wait == NO_CHANNEL else min(sms, share)
    if step is not None and context.heap_in_host:
        sms = 1  # Each block would read the flags and the headers over PCIe, and one can fill that.
    blocks = maximum(minimum(ceil_div(most * size, _BLOCK_BYTES), sms), 1)
    threads = 512 * (1 + minimum(likely * size // (sms * _WIDE_BYTES), 1))
    patient = minimum(blocks, min(share, max(share // 4, _LEAST_PATIENT)))
    extra = (1 - beside) * (_LONG_PATIENCE - _SHORT_PATIENCE) * (sms <= share)
    return Grid(blocks, threads, patient, _SHORT_PATIENCE + extra)


class Placement(NamedTuple):
    """What the receiving half of a dispatch writes."""

    maps: RecvMaps
    meta: BatchMeta
    kept: KeptMeta
    batch: BatchLayout
    rows: tuple[Rows, Rows] | None  # The outbox and the batch, unless the rows were pushed.
    tokens: int  # Of this rank. The others are likely to have about as many.
    beside: int  # As for `grid_for`.


def _place(
    context: RankContext, step: Step | None, received: RecvRouting, placement: Placement
) -> Place:
    config, (maps, meta, kept, batch, rows, tokens, beside) = context.config, placement
    planes, size, scales = [Plane()] * 4, 0, 0
    if rows is not None:
        planes = [plane(part) for side in rows for part in side[:2]]
        for at, part in enumerate(rows[1][:2], 2):
            if part is not None and batch.layout == "batched":
                planes[at] = planes[at]._replace(group_stride=part.stride(0) * part.itemsize)
        size = row_bytes(rows[0].data)
        scales = 0 if rows[0].scales is None else rows[0].scales.shape[-1]
    most = config.ranks * config.max_tokens
    grid = grid_for(context, step, most, tokens * config.fanout, size, beside)
    copied = received.words, received.records_at, config.round_size, *planes, size, scales
    written = maps, meta, kept, 0 if meta.topk_idx is None else meta.topk_idx.itemsize
    totals = context.rows_seen, context.status.words[OVERFLOW:]
    layout = get_args(Layout).index(batch.layout), *batch[1:]
    sizes = config.local_experts, config.top_k, received.fanout
    return Place._make((grid, *copied, *written, *totals, *layout, *sizes))


class DirectDecodeKernel:
    """The receiving half of a dispatch between nodes of one rank each, after its wait."""

    def __init__(
        self, native: ModuleType, received: RecvRouting, distances: Tensor, context: RankContext
    ) -> None:
        self._context, self._received, self._distances = context, received, distances
        kernel = native.Unpack(context.config.ranks, context.limits.use_pdl)
        self._kernel = NativeKernel(kernel, context.limits)

    def unpack(self, placement: Placement, maps: NodeRecvMaps) -> None:
        received = self._received
        where = received.table, received.header_at, self._distances, maps.counts
        issue(self._kernel, Unpack(*where, _place(self._context, None, received, placement)))


class DecodeKernels:
    """Those of one node, which signal and wait themselves, and the jobs that they take."""

    def __init__(
        self,
        native: ModuleType,
        signals: Signals,
        received: RecvRouting,
        zeros: Tensor,
        context: RankContext,
    ) -> None:
        self._context, self._received, self._zeros = context, received, zeros
        limits, kinds = context.limits, (native.Receive, native.Push, native.Collect)
        self.receive, self.push, self.collect = (
            NativeKernel(kind(signals.native, limits.use_pdl), limits) for kind in kinds
        )

    def receive_job(self, step: Step, placement: Placement) -> Receive:
        """Takes the step and, if it waits, places the tokens and pulls their rows."""
        return Receive(step, self._zeros, _place(self._context, step, self._received, placement))

    def push_job(
        self,
        src: Rows,
        dst: Rows,
        span: Span,
        fan: int,
        terms: Terms,
        slots: Tensor | None,
        tokens: int,
    ) -> Push:
        """`reduce` into the owners' inboxes, or with `slots` what `scatter_by_topk` does."""
        context, size = self._context, row_bytes(src.data)
        likely = tokens * context.config.fanout
        grid = grid_for(context, None, span.most, likely, size)
        if context.limits.sm_limited:
            likely = 0  # Every warp is needed, so they share out the true number of tokens.
        else:  # Sums differ in length, and small blocks even them out.
            many, few = (likely * size // part for part in _PUSH_BYTES)
            blocks = maximum(minimum(many, _PUSH_BLOCKS * context.limits.sms), few)
            blocks = minimum(maximum(2 * grid.blocks, blocks), _MOST_BLOCKS)
            grid = Grid(blocks, 256, blocks, 0)
        return Push(sum_of(src, dst, span, fan, terms), slots, grid, minimum(likely, span.most))

    def collect_job(
        self,
        step: Step,
        src: Rows,
        out: Tensor,
        fan: int,
        terms: Terms,
        maps: RecvMaps,
        first_row: int,
        beside: int,
    ) -> Collect:
        """Takes the step and, if it waits, makes the owner's sums. Rows with a map are in place."""
        total = sum_of(src, Rows(out), Span(out.shape[0]), fan, terms)
        rows = out.shape[0] * fan
        grid = grid_for(self._context, step, rows, rows, row_bytes(out), beside)
        in_place, (room, entries) = src.row_map is not None, maps.rows.shape
        return Collect(step, grid, total, in_place, maps, room, entries, first_row)
