"""Makes every optimizer's step on sharded experts that of one process, or an error."""

from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.distributed.tensor import DTensor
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


def _require_shardable(optimizer: Optimizer) -> None:
    kind = type(optimizer)
    if (kind.__module__, kind.__name__) == ("transformers.optimization", "Adafactor") and any(
        dtensor_ops.holds_experts(p) for group in optimizer.param_groups for p in group["params"]
    ):
        raise MoECommError(
            "Transformers' Adafactor keeps state that cannot follow sharded experts. Use "
            "torch.optim.Adafactor, which a Trainer takes as optimizer_cls_and_kwargs."
        )


def _require_own_state(optimizer: Optimizer) -> None:
    """Collective, if the state comes from a pickle, and so has meshes of its own."""
    if _checked.get(optimizer) is optimizer.state:
        return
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


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    _require_current(optimizer)
    _require_shardable(optimizer)
    _require_own_state(optimizer)
    dtensor_ops.in_a_step.set(True)


def _after_step(*_: Any) -> None:
    dtensor_ops.in_a_step.set(False)


@cache
def install() -> None:
    register_optimizer_step_pre_hook(private_api.disable_dynamo(_before_step))
    register_optimizer_step_post_hook(private_api.disable_dynamo(_after_step))
