"""The kernels of the smallest whole calls, whose data carries its own flags (csrc/ll.cuh).

The named tuples mirror the structs of csrc/decode.h, which describes their fields.
"""

from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from moe_comm.formats import routing
from moe_comm.formats.config import ceil_div
from moe_comm.formats.ll import LLLayout
from moe_comm.formats.routing import SendRouting
from moe_comm.transports.context import RankContext
from moe_comm.transports.nvshmem.decode import Collect, Grid, Push, Receive
from moe_comm.transports.nvshmem.heap import Region
from moe_comm.transports.nvshmem.signals import COMBINE, DISPATCH, Signals
from moe_comm.utils.launch import NativeKernel, issue

_THREADS = 256  # As in ll.cuh.


class LLBuffer(NamedTuple):
    base: Tensor
    bank_bytes: int
    tokens: int
    row_stride: int
    owner_stride: int
    rows_at: int
    epoch: Tensor
    joined: Tensor


class LLDispatch(NamedTuple):
    receive: Receive
    buffer: LLBuffer
    routing: Tensor
    routing_stride: int
    tokens: int
    zero_copy: bool


class LLCombine(NamedTuple):
    push: Push
    collect: Collect
    buffer: LLBuffer


def _all_patient(grid: Grid) -> Grid:
    """A block cannot leave its share to others, so there are only as many as may stay."""
    return grid._replace(blocks=grid.patient, threads=_THREADS)


class LLKernels:
    """Both kernels, and their memory.

    Attributes:
        block: Where the routing of a dispatch is written, in this rank's own memory.
    """

    def __init__(
        self,
        native: ModuleType,
        signals: Signals,
        memory: Tensor,
        regions: tuple[Region, Region],
        context: RankContext,
    ) -> None:
        config, limits, layout = context.config, context.limits, LLLayout.of(context.config)
        self._dispatch, self._combine = (
            NativeKernel(kind(signals.native, limits.use_pdl), limits)
            for kind in (native.LLDispatch, native.LLCombine)
        )
        tokens = context.ll_tokens
        self._buffers = [
            LLBuffer(memory[region.start :], region.bank_bytes, tokens, *layout[1:4], *words)
            for region, words in zip(regions, signals.ll_words, strict=True)
        ]
        words = routing.header_words(config) + tokens * routing.record_words(config)
        lines = ceil_div(words, routing.LINE_WORDS)
        self._stride = lines * routing.LINE_WORDS
        table = torch.arange(0, config.ranks * lines, lines, device=context.device)
        self.block = SendRouting(
            table.new_zeros(config.ranks * self._stride, dtype=torch.int32), table
        )

    def dispatch(self, receive: Receive, tokens: int, zero_copy: bool) -> None:
        place = receive.place._replace(grid=_all_patient(receive.place.grid))
        staged = self._buffers[DISPATCH], self.block.words, self._stride
        issue(self._dispatch, LLDispatch(receive._replace(place=place), *staged, tokens, zero_copy))

    def combine(self, push: Push, collect: Collect, grid: Grid) -> None:
        """`grid` is that of a kernel which waits, for the most rows that could be pushed."""
        parts = push._replace(grid=_all_patient(grid)), collect._replace(grid=_all_patient(grid))
        issue(self._combine, LLCombine(*parts, self._buffers[COMBINE]))
