"""The arguments of a call. They are checked once, and travel on as one object.

That object also holds what the call allocates, and is what a launch plan reads its addresses and
sizes from. Its `key` has everything else that the launches depend on.
"""

import copy
from dataclasses import replace
from typing import Any, ClassVar, Self, cast

import torch
from torch import Tensor

from moe_comm.formats.config import DTYPES
from moe_comm.formats.plan_buffer import PlanView
from moe_comm.plan import Plan
from moe_comm.transports.context import RankContext
from moe_comm.utils import checks
from moe_comm.utils.device import Allocator
from moe_comm.utils.symbolic import Arg, Scalar, describe

ABSENT = cast(Tensor, None)  # A tensor that a call does not have, has yet to allocate or has freed.
Tokens = Tensor | tuple[Tensor, Tensor]
# The size, strides and dtype of new tensors, by the attribute that will hold each.
Shapes = dict[str, tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]


def autocast(dtype: torch.dtype, value: Any) -> Any:
    """Under autocast, converts rows to the dispatcher's dtype."""
    if isinstance(value, Tensor) and value.dtype != dtype and value.dtype in DTYPES:
        return value.to(dtype) if torch.is_autocast_enabled(value.device.type) else value
    return value


def own_plan(name: str, value: object) -> Plan:
    if not isinstance(value, Plan):
        raise TypeError(f"plan is a {type(value).__name__}. Pass the `plan` of a batch.")
    if value.dispatcher != name:
        raise ValueError("plan comes from another dispatcher. Pass it to the one that made it.")
    return value


class CallArgs(PlanView):
    # The caller's tensors, each with the attribute that counts its rows.
    INPUTS: ClassVar[dict[str, str]] = {}
    # These are not in `key`.
    NUMBERS: ClassVar[tuple[str, ...]] = "num_tokens", "rows", "unread", "label", "beside"
    key: tuple[object, ...]
    routed = False  # Whether the call makes a new plan.
    unread = 0  # 1 if a combine in flight forbids leaving out a barrier. It joins a dispatch's tag.
    label = 0  # From `tags.label`.
    beside = 0  # From `Streams.beside`.
    chained = False  # Whether its launches are merged, to keep their SMs beside the caller's work.
    tiny = False  # Whether this rank would offer the LL protocol.
    written: tuple[Tensor, ...] = ()  # The caller's `out`.
    new: Shapes  # What the call allocates before its first launch.

    def __init__(self, context: RankContext, plan: object) -> None:
        self.plan = plan = own_plan(context.name, plan)
        PlanView.__init__(self, context.plan_layout(plan.spec), plan)

    def can_chain(self) -> bool:
        return False

    def rows_of(self, name: str) -> int:
        """Those of one of `INPUTS`."""
        return getattr(self, self.INPUTS[name])

    def describe_inputs(self) -> list[tuple[object, ...] | None]:
        """The part of `key` that comes from the caller's tensors."""
        return [None if (t := getattr(self, name)) is None else describe(t) for name in self.INPUTS]

    def write_into(self, *outs: Tensor) -> None:
        """Takes the caller's outputs. Inputs that they overlap are copied if they go in rounds."""
        self.written = outs
        for name in self.INPUTS if self.rounds > 1 else ():
            value = getattr(self, name)
            if not name.startswith("out") and any(checks.overlap(value, out) for out in outs):
                setattr(self, name, value.clone())

    def finish(self) -> None:
        """Tells autograd that the caller's own outputs have changed, which it cannot see."""
        if self.written:
            torch.autograd.graph.increment_version(self.written)

    def shapes(self) -> Shapes:
        """All the tensors that the call makes."""
        return {}

    def allocate(self, empty: Allocator, shapes: Shapes) -> None:
        for name, (size, strides, dtype) in shapes.items():
            setattr(self, name, empty(size, strides, dtype))

    def symbolic(self) -> Self:
        """Returns a copy that stands for every call with this key."""
        numbers, call = [*self.NUMBERS], copy.copy(self)
        if not self.fixed or self.rounds > 1:
            numbers += ["round"] if self.fixed else ["round", "room", "rounds"]
        if not (self.fixed or self.routed):
            numbers.append("serial")
        values = vars(call)
        values.update({name: Scalar(("value", name, 0)) for name in [*numbers, "first_row"]})
        for name, value in vars(self).items():
            if isinstance(value, Tensor) and name in self.INPUTS:
                values[name] = Arg.like(value, name, call.rows_of(name))
            elif isinstance(value, Tensor):  # One of a plan's.
                values[name] = Arg(tuple(value.shape), (1,), value.dtype)
        call.allocate(Arg, call.shapes())  # type: ignore[arg-type]
        values.update({k: replace(v, name=k) for k, v in values.items() if isinstance(v, Arg)})
        return call
