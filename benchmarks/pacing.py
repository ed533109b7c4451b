"""One rank of several, on a link that is paced, with the whole GPU to itself.

What it sends to a rank comes back from that rank, so it routes, packs, pulls, pushes and sums as
much as it would among real ones. Expert e is then computed by its own expert e mod L. Each pull and
push ends no sooner than the link's rate allows: one kernel notes its start, and one holds the
stream after it.
"""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import globaltimer

from moe_comm.cluster.group import ALONE, Group
from moe_comm.formats.config import EPConfig
from moe_comm.formats.link import Link
from moe_comm.formats.rows import Rows, Span, Terms
from moe_comm.runtime import opening
from moe_comm.runtime.engine import Engine
from moe_comm.transports.context import RankContext
from moe_comm.transports.nvshmem import build
from moe_comm.transports.nvshmem.bootstrap import Heap
from moe_comm.transports.nvshmem.heap import HeapLayout
from moe_comm.transports.nvshmem.intranode import IntranodeTransport
from moe_comm.transports.nvshmem.signals import DISPATCH
from moe_comm.triton_kernels.addressing import span_limits
from moe_comm.triton_kernels.launch import TritonKernel, pdl_wait
from moe_comm.utils.launch import issue

_LONGEST = tl.constexpr(10**8)  # Nanoseconds.


@triton.jit(do_not_specialize=["most", "round_", "row_bytes"])
def _pace(
    clock: tl.tensor,
    bounds: tl.tensor,
    most: tl.tensor,
    round_: tl.tensor,
    row_bytes: tl.tensor,
    HOLDS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """`clock` has a transfer's start, the bytes a microsecond, and the sum of transfers' times."""
    pdl_wait(USE_PDL)
    now = globaltimer()
    if HOLDS:
        begin, end = span_limits(most, bounds, round_)
        start = tl.load(clock)
        due = (end - begin).to(tl.int64) * row_bytes * 1000 // tl.load(clock + 1)
        while now < start + tl.minimum(due, _LONGEST):
            now = globaltimer()
        tl.store(clock + 2, tl.load(clock + 2) + now - start)
    else:
        tl.store(clock, now)


class _Unchecked(TritonKernel):
    """A wait has no reference to be checked against."""

    def _binary(self, operands: tuple[Any, ...]) -> Any:
        return _pace.warmup(*operands, 0, 0, 0, *self.constants, grid=(1,), num_warps=1)


class PacedTransport(IntranodeTransport):
    """A short kernel stands in for each exchange of flags, so the banks never change."""

    def __init__(self, context: RankContext) -> None:
        layout, ranks = HeapLayout.of(context.config, 0), context.config.ranks
        self._clock = torch.zeros(3, dtype=torch.int64, device=context.device)
        heap = Heap(
            self._clock.new_zeros(layout.size, dtype=torch.uint8), [0] * ranks, range(ranks)
        )
        super().__init__(build.load(context.limits.arch), heap, layout, context)
        routing = self.signals.banks[DISPATCH].write
        routing += torch.arange(ranks, device=context.device) * self.routing_lines
        self.signals.routing_table.copy_(routing)

    def set_config(self, context: RankContext) -> None:
        super().set_config(context)
        self.chains = False
        signals: Any = self.signals
        signals.run = lambda _: self._launch(False, Span(0), 0)

    def tensors(self) -> list[Tensor]:
        return [self._clock, *super().tensors()]

    def _launch(self, holds: bool, span: Span, row_bytes: int) -> None:
        limits, origin = (
            self.context.limits._replace(sm_limited=True),
            (print, (), dict[str, Any]()),
        )
        kernel = _Unchecked(_pace, limits, 1, (holds, False), 1, None, origin)
        issue(kernel, 1, (self._clock, span.bounds), (span.most, span.round, row_bytes))

    def _paced(
        self, move: Callable[..., None], src: Rows, dst: Rows, span: Span, *rest: Any
    ) -> None:
        if src.peers is None and dst.peers is None:
            return move(src, dst, span, *rest)
        self._launch(False, span, 0)
        move(src, dst, span, *rest)
        self._launch(True, span, sum(t.shape[-1] * t.itemsize for t in src[:2] if t is not None))

    def copy(self, src: Rows, dst: Rows, span: Span, fan: int) -> None:
        self._paced(super().copy, src, dst, span, fan)

    def reduce(self, src: Rows, dst: Rows, span: Span, fan: int, terms: Terms) -> None:
        self._paced(super().reduce, src, dst, span, fan, terms)

    def set_rate(self, gb_per_s: float) -> None:
        """The cost model is told of it, as it would be of a real link. Own rows do not cross it."""
        ranks = self.context.config.ranks
        rate = 1e3 * gb_per_s * ranks / (ranks - 1)
        self._clock[1], self.link = int(rate), Link(rate)

    def take_time(self) -> float:
        """The microseconds of all transfers since the last call."""
        total, self._clock[2] = int(self._clock[2]), 0
        return total / 1e3


def paced_engine(config: EPConfig, device: torch.device) -> Engine:
    with mock.patch.object(opening, "open_transport", lambda *given: PacedTransport(given[2])):
        return opening.open_engine(Group(ALONE), config, device, opening.Settings())
