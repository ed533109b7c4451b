"""The push that follows a GEMM which is still running. The tuples mirror csrc/gemm_signals.h."""

from types import ModuleType
from typing import NamedTuple

from torch import Tensor

from moe_comm.formats.maps import RecvMaps
from moe_comm.formats.rows import Rows, Span
from moe_comm.transports.nvshmem.copy import Plane, Side, bounds_of, plane, row_bytes, side
from moe_comm.transports.nvshmem.signals import Signals
from moe_comm.utils.device import DeviceLimits
from moe_comm.utils.launch import NativeKernel, issue


class Counters(NamedTuple):
    signals: Tensor
    expert_stride: int
    block_stride: int
    counts: Tensor
    experts: int
    block_rows: int
    threshold: int


class PushFinished(NamedTuple):
    gemm: Counters
    y: Plane
    inboxes: Side
    bounds: Tensor | None
    all: tuple[Tensor, Tensor, Tensor]
    unsent: tuple[Tensor, Tensor, Tensor]
    expert_rows: int
    row_bytes: int
    fan: int
    blocks: int


class PushFinishedKernel:
    def __init__(self, native: ModuleType, signals: Signals, limits: DeviceLimits) -> None:
        self._kernel = NativeKernel(native.PushFinished(signals.native), limits)

    def __call__(
        self,
        gemm: Counters,
        y: Tensor,
        inboxes: Rows,
        span: Span,
        maps: tuple[RecvMaps, RecvMaps],
        sms: int,
    ) -> None:
        """It reads the first of `maps`, and lists in the second the rows that it has not sent."""
        given, unsent = ((each.num_valid, each.rows, each.slots) for each in maps)
        sizes = y.shape[1], row_bytes(y), maps[0].rows.shape[1], sms
        where = plane(y), side(inboxes), bounds_of(span)
        issue(self._kernel, PushFinished(gemm, *where, given, unsent, *sizes))
