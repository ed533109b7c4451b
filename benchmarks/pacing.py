"""A link for a lone rank: its pulls and pushes end no sooner than a given rate allows.

A kernel notes the time before each transfer, and another holds the stream after it.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

from moe_comm.formats.link import Link
from moe_comm.formats.rows import Rows, Span
from moe_comm.transports.nvshmem.intranode import IntranodeTransport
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
        (begin, end), start = span_limits(most, bounds, round_), tl.load(clock)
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


class PacedLink:
    """Make it before the transport's first call, since launch plans keep what they launch."""

    def __init__(self, transport: Any) -> None:
        self._clock = clock = torch.zeros(3, dtype=torch.int64, device="cuda")
        self._transport = transport

        class Paced(IntranodeTransport):
            def tensors(self) -> list[torch.Tensor]:
                return [clock, *super().tensors()]

            def _paced(self, move: Callable[..., None], *given: Any) -> None:
                src, dst, span, *_ = given
                if src.peers is None and dst.peers is None:
                    return move(*given)
                planes = (plane for plane in src[:2] if plane is not None)
                numbers = span.most, span.round, sum(t.shape[-1] * t.itemsize for t in planes)
                limits: Any = self.context.limits._replace(sm_limited=True)
                origin = move, given, dict[str, Any]()
                start, hold = (_Unchecked(_pace, limits, 1, (n, False), 1, origin) for n in (0, 1))
                issue(start, 1, (clock, span.bounds), numbers)
                move(*given)
                issue(hold, 1, (clock, span.bounds), numbers)

            def copy(self, src: Rows, dst: Rows, span: Span, fan: int) -> None:
                self._paced(super().copy, src, dst, span, fan)

            def reduce(self, src: Rows, dst: Rows, span: Span, fan: int, terms: Any) -> None:
                self._paced(super().reduce, src, dst, span, fan, terms)

        transport.__class__ = Paced

    def set_rate(self, rate: float) -> None:
        """In bytes a microsecond. The cost model is told of it, as it would be of a real link."""
        self._clock[1], self._transport.link = int(rate), Link(rate)

    def take_time(self) -> float:
        """The microseconds of all transfers since the last call."""
        total, self._clock[2] = int(self._clock[2]), 0
        return total / 1e3
