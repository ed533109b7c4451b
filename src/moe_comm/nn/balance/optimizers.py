"""Keeps every optimizer's state in the order of its parameters' rows, and replicas up to date.

An optimizer that has not been seen has its state in the experts' own order: it either began before
any had moved, or loaded a checkpoint. It is brought into line before its next step.
"""

from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from moe_comm.nn.balance.table import Lists

if TYPE_CHECKING:
    from moe_comm.nn.balance.slots import Slots

_rebalanced: "WeakKeyDictionary[nn.Module, Slots]" = WeakKeyDictionary()
# The order of each optimizer's state, by the id of the parameter.
_orders: WeakKeyDictionary[Optimizer, dict[int, Lists]] = WeakKeyDictionary()


def _experts(optimizer: Optimizer) -> Iterator[tuple[int, Tensor, nn.Module, "Slots"]]:
    """Its parameters in rebalanced modules, with their numbers, in one order on every rank."""
    modules = [*_rebalanced.items()]
    owners = {id(p): (m, slots) for m, slots in modules for p in slots.parameters(m).values()}
    every = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return ((n, p, *owners[id(p)]) for n, p in enumerate(every) if id(p) in owners)


def _by_expert(value: object, parameter: Tensor) -> bool:
    return isinstance(value, DTensor) and value.shape[:1] == parameter.shape[:1]


def require_movable(optimizer: Optimizer, parameter: Tensor) -> None:
    for name, value in optimizer.state.get(parameter, {}).items():
        if isinstance(value, Tensor) and value.numel() > 1 and not _by_expert(value, parameter):
            raise ValueError(
                f"optimizer has a state {name!r} of shape {list(value.shape)}, which is not "
                "sharded by expert, and so cannot move with its expert. Use another optimizer."
            )


def catch_up(optimizer: Optimizer, *_: Any) -> None:
    """Collective. Moves the state to where its experts are now."""
    for _number, parameter, _module, slots in _experts(optimizer):
        wanted = slots.table.primaries
        held = _orders.get(optimizer, {}).get(id(parameter)) or slots.table.in_order()
        if held == wanted:
            continue
        require_movable(optimizer, parameter)
        if optimizer not in _orders:
            optimizer.register_state_dict_post_hook(_save_in_order, prepend=True)
            optimizer.register_load_state_dict_post_hook(_after_loading)
        for value in optimizer.state.get(parameter, {}).values():
            if _by_expert(value, parameter):
                slots.reorder(value, held, wanted)
        _orders.setdefault(optimizer, {})[id(parameter)] = wanted


def _save_in_order(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    for number, parameter, _, slots in _experts(optimizer):
        in_order = slots.table.in_order()
        held = _orders[optimizer].get(id(parameter), in_order)
        if held != in_order and number in saved["state"]:
            saved["state"][number] = {
                name: slots.reorder(v.clone(), held, in_order) if _by_expert(v, parameter) else v
                for name, v in saved["state"][number].items()
            }


def _after_loading(optimizer: Optimizer) -> None:
    _orders[optimizer].clear()
    catch_up(optimizer)


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    for module, slots in {module: slots for *_, module, slots in _experts(optimizer)}.items():
        slots.renew(module)


@cache
def _install() -> None:
    register_optimizer_step_pre_hook(catch_up)
    register_optimizer_step_post_hook(_after_step)


def follow(module: nn.Module, slots: "Slots") -> None:
    """From now on, optimizers keep to this module's placement."""
    _rebalanced[module] = slots
    _install()
