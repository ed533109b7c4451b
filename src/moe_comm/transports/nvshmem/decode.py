"""The CUDA kernels of a decode call on one node, which signal and wait themselves.

The named tuples mirror the structs of csrc/decode.h, which describes their fields.
"""

from types import ModuleType
from typing import NamedTuple, get_args

from torch import Tensor

from moe_comm.formats import routing
from moe_comm.formats.config import DTYPES, ceil_div
from moe_comm.formats.maps import BatchLayout, RecvMaps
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
_PUSH_BYTES = 0
_LEAST_PATIENT = 16  # Blocks. Fewer would not keep NVLink busy.


class Grid(NamedTuple):
    blocks: int
    threads: int
    patient: int


class Receive(NamedTuple):
    step: Step
    grid: Grid
    routing: Tensor
    zeros: Tensor
    records_at: int
    src: Plane
    src_scales: Plane
    dst: Plane
    dst_scales: Plane
    row_bytes: int
    scale_count: int
    maps: RecvMaps
    meta: BatchMeta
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


class Push(NamedTuple):
    sum: Sum
    slots: Tensor | None
    grid: Grid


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


class DecodeKernels:
    def __init__(
        self,
        native: ModuleType,
        signals: Signals,
        words: Tensor,
        zeros: Tensor,
        context: RankContext,
    ) -> None:
        self._context, self._words, self._zeros = context, words, zeros
        limits, kinds = context.limits, (native.Receive, native.Push, native.Collect)
        self._receive, self._push, self._collect = (
            NativeKernel(kind(signals.native, limits.use_pdl), limits) for kind in kinds
        )

    def _grid(self, step: Step | None, most: int, likely: int, size: int) -> Grid:
        """The grid for at `most` so many rows. A late peer leaves a quarter of the SMs waiting.

        Ranks that share a GPU make a whole call at the same time, so each keeps to its share.
        """
        sms, size = self._context.limits.sms, max(size, _LEAST_ROW)
        share = self._context.own_sms or sms
        if step is not None and step.signal != NO_CHANNEL:
            sms = 1 if step.wait == NO_CHANNEL else min(sms, share)
        blocks = maximum(minimum(ceil_div(most * size, _BLOCK_BYTES), sms), 1)
        threads = 512 * (1 + minimum(likely * size // (sms * _WIDE_BYTES), 1))
        return Grid(blocks, threads, min(share, max(share // 4, _LEAST_PATIENT)))

    def receive(
        self,
        step: Step,
        maps: RecvMaps,
        meta: BatchMeta,
        batch: BatchLayout,
        rows: tuple[Rows, Rows] | None,
        tokens: int,
    ) -> None:
        """Takes the step, places the tokens, and pulls `rows` from the outboxes into the batch.

        The other ranks are likely to have about as many `tokens` as this one.
        """
        context, config = self._context, self._context.config
        planes, size, scales = [Plane()] * 4, 0, 0
        if rows is not None:
            planes = [plane(part) for side in rows for part in side[:2]]
            for at, part in enumerate(rows[1][:2], 2):
                if part is not None and batch.layout == "batched":
                    planes[at] = planes[at]._replace(group_stride=part.stride(0) * part.itemsize)
            size, scales = (
                row_bytes(rows[0].data),
                0 if rows[0].scales is None else rows[0].scales.shape[-1],
            )
        grid = self._grid(step, config.ranks * config.max_tokens, tokens * config.fanout, size)
        where = self._words, self._zeros, routing.header_words(config)
        id_bytes = 0 if meta.topk_idx is None else meta.topk_idx.itemsize
        totals = context.rows_seen, context.status.words[OVERFLOW:]
        layout = get_args(Layout).index(batch.layout), *batch[1:]
        sizes = config.local_experts, config.top_k, config.fanout
        job = (
            step,
            grid,
            *where,
            *planes,
            size,
            scales,
            maps,
            meta,
            id_bytes,
            *totals,
            *layout,
            *sizes,
        )
        issue(self._receive, Receive._make(job))

    def push(
        self,
        src: Rows,
        dst: Rows,
        span: Span,
        fan: int,
        terms: Terms,
        slots: Tensor | None,
        tokens: int,
    ) -> None:
        """`reduce` into the owners' inboxes, or with `slots` what `scatter_by_topk` does."""
        grid = self._grid(
            None, span.most, tokens * self._context.config.fanout, row_bytes(src.data)
        )
        limits = self._context.limits
        if _PUSH_BYTES and not limits.sm_limited:
            more = tokens * self._context.config.fanout * row_bytes(src.data) // _PUSH_BYTES
            grid = Grid(minimum(maximum(2 * grid.blocks, more), 4096), 256, 4096)
        issue(self._push, Push(sum_of(src, dst, span, fan, terms), slots, grid))

    def collect(
        self,
        step: Step,
        src: Rows,
        out: Tensor,
        fan: int,
        terms: Terms,
        maps: RecvMaps,
        first_row: int,
    ) -> None:
        """Takes the step and, if it waits, makes the owner's sums. Rows with a map are in place."""
        total = sum_of(src, Rows(out), Span(out.shape[0]), fan, terms)
        grid = self._grid(step, out.shape[0] * fan, out.shape[0] * fan, row_bytes(out))
        in_place, (room, entries) = src.row_map is not None, maps.rows.shape
        issue(self._collect, Collect(step, grid, total, in_place, maps, room, entries, first_row))
