"""Keeps optimizers from stepping on the gradients of a backward pass that met a fault.

The host runs ahead of the GPU, so it would otherwise learn of that fault after the step.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from moe_comm.errors import CapacityError, MoECommError
from moe_comm.formats.status import BACKWARD_OVERFLOW
from moe_comm.plan import Plan
from moe_comm.runtime.engine import Engine
from moe_comm.utils import private_api
from moe_comm.utils.device import capturing, wait_for

Sharers = Iterable[tuple["dist.ProcessGroup", torch.device]]

# Each returns the groups that average an optimizer's gradients with those of other dispatchers.
find_sharers: list[Callable[[Optimizer], Sharers]] = []


@dataclass
class _Passes:
    """An engine's backward passes since the last step."""

    end: torch.cuda.Event | None = None  # Of the last one, on a GPU.
    captured: bool = False  # The host does not see replays, so this stays.
    may_overflow: bool = False


_passes: "WeakKeyDictionary[Engine, _Passes]" = WeakKeyDictionary()
_skipping: "WeakKeyDictionary[Optimizer, Tensor | None]" = WeakKeyDictionary()


def _may_overflow(engine: Engine, plan: Plan) -> bool:
    """Whether some routing would bring this rank more rows than the plan has."""
    config, (layout, align, _) = engine.config, plan.spec
    tokens = plan.num_tokens if config.ranks == 1 else config.ranks * config.max_tokens
    most = tokens * config.top_k + config.local_experts * (align - 1)
    return not plan.sizes.numel() and plan.rows < (most if layout == "expert" else tokens)


def after_backward(engine: Engine, plan: Plan) -> None:
    """Call it once a backward pass along this plan has made its last call."""
    may_overflow = _may_overflow(engine, plan)
    if engine.config.ranks == 1 and not may_overflow:
        return
    passes = _passes.setdefault(engine, _Passes())
    passes.may_overflow |= may_overflow
    if capturing(engine.device):
        passes.captured = True
    elif (stream := engine.in_order().current()) is not None:
        passes.end = stream.record_event(passes.end)


def _raise_own() -> None:
    """Clears every engine's fault, and raises one of them."""
    fault = None
    for engine, passes in list(_passes.items()):
        if passes.captured:
            engine.in_order().drain()
        elif (end := _passes.pop(engine).end) is not None:
            wait_for(end)
        try:
            engine.faults.raise_spoilt_gradients()
        except MoECommError as error:
            fault = error
    if fault is not None:
        raise fault


def _sharers(optimizer: Optimizer) -> Sharers:
    return [shared for find in find_sharers for shared in find(optimizer)]


def _on_any_rank(flag: Tensor, sharers: Sharers) -> Tensor:
    for group, device in sharers:
        dist.all_reduce(flag := flag.to(device), dist.ReduceOp.MAX, group)
    return flag


def _raise_faults(optimizer: Optimizer) -> None:
    sharers = _sharers(optimizer)
    try:
        _raise_own()
    except CapacityError:
        _on_any_rank(torch.ones(1, device="cpu"), sharers)
        raise
    if sharers and _on_any_rank(torch.zeros(1, device="cpu"), sharers).item():
        raise CapacityError(
            "another copy of the model had more rows for a rank than its capacity, and left out "
            "the rest. Its gradients were averaged with these: on every rank, call zero_grad() and "
            "repeat or skip this step."
        )


def _skip_on_overflow(optimizer: Optimizer) -> None:
    """A replay cannot raise, so the captured step reads the fault itself, as under `GradScaler`."""
    engines = {engine: passes for engine, passes in _passes.items() if passes.captured}
    if not ((sharers := _sharers(optimizer)) or engines):
        return
    if not private_api.can_skip_steps(optimizer):
        if any(passes.may_overflow for passes in engines.values()):
            raise MoECommError(
                f"a captured step of {type(optimizer).__name__} would use wrong gradients if a "
                "capacity overflowed. Create the optimizer with fused=True, step outside the "
                "graph, or pass a capacity of ranks * max_tokens * top_k, which cannot overflow."
            )
        return
    flag = torch.zeros((), dtype=torch.float32, device="cuda")
    for engine in engines:
        flag += engine.context.status.words[BACKWARD_OVERFLOW].to("cuda", non_blocking=True)
    found = _skipping[optimizer] = getattr(optimizer, "found_inf", None)
    flag = _on_any_rank(flag, sharers) + (0 if found is None else found)
    vars(optimizer)["found_inf"] = flag.clamp(max=1)


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A closure runs the backward pass within the step, so it is guarded at its end too."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return _skip_on_overflow(optimizer)
    _raise_faults(optimizer)
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        return None

    def guarded() -> Any:
        loss = closure()
        _raise_faults(optimizer)
        return loss

    if len(args) > 1:
        return (args[0], guarded, *args[2:]), kwargs
    return args, kwargs | {"closure": guarded}


def _after_step(optimizer: Optimizer, *_: object) -> None:
    if optimizer in _skipping:
        del vars(optimizer)["found_inf"]
        if (found := _skipping.pop(optimizer)) is not None:
            vars(optimizer)["found_inf"] = found


@cache
def install() -> None:
    """Call it before the first step that may run a layer: a closure would be too late."""
    register_optimizer_step_pre_hook(private_api.disable_dynamo(_before_step))
    register_optimizer_step_post_hook(private_api.disable_dynamo(_after_step))
