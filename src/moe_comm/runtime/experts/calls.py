"""The dispatches and combines of the experts' passes, in line or beside their GEMMs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moe_comm.formats.rows import Rows, Span, Terms, as_bytes
from moe_comm.plan import Batch, Plan
from moe_comm.runtime.combine_args import CombineMode
from moe_comm.runtime.dispatch_args import DispatchArgs
from moe_comm.runtime.engine import Engine
from moe_comm.utils.device import DeviceLimits


def split(tensor: Tensor, parts: int) -> list[Tensor]:
    """A tensor's rows, by micro-batch."""
    half = tensor.shape[0] // 2
    return [tensor] if parts == 1 else [tensor[:half], tensor[half:]]


class Calls:
    """Each call returns a function that gives its result, ready for the current stream.

    With `overlap` calls run on the communication stream. A dispatch's inputs must then be ready
    when this object is made, and a combine's when it is called.
    """

    def __init__(self, engine: Engine, overlap: bool) -> None:
        self.engine, self.overlap = engine, overlap and engine.device.type == "cuda"
        self._start = torch.cuda.current_stream().record_event() if self.overlap else None

    def dispatch(self, *given: Any, report: bool = False, **options: Any) -> Callable[[], Batch]:
        """`report` has it raise the faults of earlier calls."""
        engine = self.engine

        def check(*given: Any, **options: Any) -> DispatchArgs:
            args = engine.dispatch_args(*given, **options)
            args.reports_faults = report
            return args

        if self.overlap:
            return engine.dispatch_async(*given, after=self._start, check=check, **options).wait
        batch = engine.dispatch(check(*given, **options))
        return lambda: batch

    def combine(
        self, y: Tensor, plan: Plan, out: Tensor | None, mode: CombineMode
    ) -> Callable[[], Tensor]:
        if self.overlap:
            return self.engine.combine_async(y, plan, after=None, out=out, mode=mode).wait
        result = self.engine.combine(self.engine.combine_args(y, plan, out=out, mode=mode))
        return lambda: result

    def in_full_precision(self, tokens: Tensor, scales: Tensor | None) -> Tensor:
        if scales is None:
            return tokens
        out = torch.empty_like(tokens, dtype=self.engine.config.dtype)
        rows = Rows(as_bytes(tokens), scales), Rows(out), Span(len(out))
        self.engine.context.kernels.reduce(*rows, 1, Terms(), DeviceLimits.of(out.device))
        return out


class Sums:
    """The combines of a call's micro-batches, which together make one `[tokens, width]` result."""

    def __init__(self, calls: Calls, tokens: int, parts: int, mode: CombineMode) -> None:
        self._calls, self._tokens, self._parts, self._mode = calls, tokens, parts, mode
        self._whole: Tensor | None = None
        self._results: list[Callable[[], Tensor]] = []

    def add(self, y: Tensor, plan: Plan) -> None:
        out = None
        if self._parts > 1:
            if self._whole is None:
                self._whole = y.new_empty(self._tokens, y.shape[1])
            out = split(self._whole, self._parts)[len(self._results)]
        self._results.append(self._calls.combine(y, plan, out, self._mode))

    def result(self) -> Tensor:
        first, *_ = [result() for result in self._results]
        return first if self._whole is None else self._whole
