"""The dispatches and combines of the experts' passes, in line or beside their GEMMs."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from moe_comm.plan import Batch, Plan
from moe_comm.runtime.combine_args import CombineMode
from moe_comm.runtime.dispatch_spec import DispatchSpec
from moe_comm.runtime.engine import Engine


def split(tensor: Tensor, parts: int) -> list[Tensor]:
    """A tensor's rows, by micro-batch."""
    if parts == 1:
        return [tensor]
    half = tensor.shape[0] // 2
    return [tensor[:half], tensor[half:]]


class Calls:
    """Each call returns a function that gives its result, ready for the current stream.

    With `overlap` calls run on the communication stream. A dispatch's inputs must then be ready
    when this object is made, and a combine's when it is called.
    """

    def __init__(self, engine: Engine, overlap: bool) -> None:
        self.engine, self.overlap = engine, overlap and engine.device.type == "cuda"
        self._start = torch.cuda.current_stream().record_event() if self.overlap else None

    def dispatch(
        self,
        spec: DispatchSpec,
        x: Tensor,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        capacity: int | None = None,
        plan: Plan | None = None,
    ) -> Callable[[], Batch]:
        engine = self.engine
        check = partial(engine.dispatch_args, spec, x, topk_idx, topk_weights, capacity, plan)
        if self.overlap:
            return engine.dispatch_async(check, [x, topk_idx, topk_weights, plan], self._start).wait
        batch = engine.dispatch(check())
        return lambda: batch

    def combine(
        self, y: Tensor, plan: Plan, out: Tensor | None, mode: CombineMode
    ) -> Callable[[], Tensor]:
        check = partial(self.engine.combine_args, y, plan, out=out, mode=mode)
        if self.overlap:
            return self.engine.combine_async(check, [y, plan, out], None).wait
        result = self.engine.combine(check())
        return lambda: result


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
