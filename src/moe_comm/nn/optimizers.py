"""Makes every optimizer's step on sharded experts that of one process, or an error."""

from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from moe_comm.cluster.group import Group
from moe_comm.errors import MoECommError
from moe_comm.nn import dtensor_ops
from moe_comm.utils import private_api

_UNSUITABLE = {
    **dict.fromkeys(("LBFGS", "Rprop"), "Give them another optimizer, such as AdamW."),
    "ZeroRedundancyOptimizer": "Give them a plain optimizer: their state is sharded already.",
}
_replaced = WeakIdKeyDictionary()  # Parameters that no model uses now, with any that took over.
# The `state` that was last checked. Loading a state dict makes a new one.
_checked: "WeakKeyDictionary[Optimizer, object]" = WeakKeyDictionary()


def replace(old: Tensor, new: Tensor | None) -> None:
    """Records that a model has given up a parameter."""
    _replaced[old], old.grad = new, None
    install()


def successor(old: Tensor) -> Any:
    return _replaced.get(old)


def _require_current(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups if _replaced else ():
        # One with a gradient is still in use elsewhere.
        if any(value in _replaced and value.grad is None for value in group["params"]):
            raise MoECommError(
                f"this {type(optimizer).__name__} was made before the experts were sharded or "
                "quantised, and holds parameters that the model no longer has. Make it after "
                "parallelize, MoELayer and quantize_experts."
            )


def _require_suitable(optimizer: Optimizer) -> None:
    remedy = next(filter(None, (_UNSUITABLE.get(c.__name__) for c in type(optimizer).__mro__)), "")
    for group in optimizer.param_groups if remedy else ():
        if any(map(dtensor_ops.holds_experts, group["params"])):
            raise MoECommError(
                f"{type(optimizer).__name__} cannot step sharded experts, which are DTensors. "
                f"{remedy}"
            )


def _begin_adafactor(optimizer: Optimizer) -> None:
    """Transformers' Adafactor would make plain factors for a sharded parameter."""
    kind = type(optimizer)
    if (kind.__module__, kind.__name__) != ("transformers.optimization", "Adafactor"):
        return
    for group in optimizer.param_groups:
        for value in filter(dtensor_ops.holds_experts, group["params"]):
            if value.grad is not None and value.dim() > 1 and not optimizer.state[value]:
                state, size = optimizer.state[value], value.shape
                state.update(step=0, RMS=0)
                state["exp_avg_sq_row"] = torch.zeros(size[:-1])
                state["exp_avg_sq_col"] = torch.zeros(size[:-2] + size[-1:])
                if group["beta1"] is not None:
                    state["exp_avg"] = torch.zeros_like(value, dtype=torch.float32)
                _cut_whole_state(value, state)


def _cut_whole_state(parameter: DTensor, state: dict[str, Any]) -> None:
    """Keeps this rank's part of the state that one process would have."""
    for name, value in state.items():
        if type(value) is Tensor and value.dim():
            whole = name == "exp_avg_sq_col" and parameter.dim() == 2  # A mean over the experts.
            by_expert = len(value) == len(parameter) and not whole
            places = [
                p
                if by_expert and (value.shape == parameter.shape or p == Shard(0))
                else Replicate()
                for p in parameter.placements
            ]
            state[name] = distribute_tensor(
                value, parameter.device_mesh, places, src_data_rank=None
            ).clone()


def _require_own_state(optimizer: Optimizer) -> None:
    """Collective, if the state comes from a pickle, and so has meshes of its own.

    State that was saved whole is cut down here.
    """
    if _checked.get(optimizer) is optimizer.state:
        return
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, DTensor) and dtensor_ops.holds_experts(parameter):
            _cut_whole_state(parameter, state)
    loaded = [
        (parameter.device_mesh, value.device_mesh)
        for parameter, state in optimizer.state.items()
        if isinstance(parameter, DTensor) and dtensor_ops.holds_experts(parameter)
        for value in state.values()
        if isinstance(value, DTensor) and value.device_mesh is not parameter.device_mesh
    ]
    wrong = any(own.get_coordinate() != other.get_coordinate() for own, other in loaded)
    for group in loaded[0][0].get_all_groups() if loaded else ():
        wrong = any(Group(group).gather(wrong))
    if wrong:
        raise MoECommError(
            "a rank has loaded another rank's state into this optimizer, which is that of other "
            "experts. Save and load it with torch.distributed.checkpoint."
        )
    _checked[optimizer] = optimizer.state


def _before_step(optimizer: Optimizer, *_: object) -> None:
    _require_current(optimizer)
    _require_suitable(optimizer)
    _begin_adafactor(optimizer)
    _require_own_state(optimizer)
    dtensor_ops.in_a_step.set(True)


def _after_step(*_: object) -> None:
    dtensor_ops.in_a_step.set(False)


@cache
def install() -> None:
    register_optimizer_step_pre_hook(private_api.disable_dynamo(_before_step))
    register_optimizer_step_post_hook(private_api.disable_dynamo(_after_step))
