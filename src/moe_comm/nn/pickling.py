"""Refuses to pickle one rank's part of the experts, as `torch.save(model.state_dict())` would.

The file would look whole, and lack the other ranks' experts. A layer is pickled on each rank, so it
passes, with all that follows it in its pickle. So do tensors on their way to another process.
"""

import copyreg
import pickle
from functools import cache
from multiprocessing.reduction import ForkingPickler
from typing import Any
from weakref import WeakValueDictionary

from torch import nn
from torch.distributed.tensor import DTensor

from moe_comm.errors import MoECommError
from moe_comm.nn.dtensor_ops import holds_experts


class _State(dict[str, Any]):
    """That of a module with experts. A pickler keeps it alive until it ends, and stores a dict."""

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter(self.items())


_being_pickled: "WeakValueDictionary[int, _State]" = WeakValueDictionary()


class _Refusal:
    """It fails in a pickle, and passes through `copy.copy`."""

    def __reduce__(self) -> Any:
        raise MoECommError(
            "this state has only one rank's part of the experts, so a file of it would lose the "
            "others. For weights, call moe_comm.full_state_dict(model) on every rank, and save "
            "that on rank 0. For weights and optimizer state, use torch.distributed.checkpoint."
        )


def _rebuild(_: _Refusal, rebuild: Any, args: tuple[Any, ...]) -> Any:
    return rebuild(*args)


def _as_usual(value: DTensor) -> Any:
    return value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)


def _reduce(value: DTensor) -> Any:
    if _being_pickled or not holds_experts(value):
        return _as_usual(value)
    return _rebuild, (_Refusal(), *_as_usual(value))


def _reduce_module(module: nn.Module) -> Any:
    reduced: Any = module.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    make, args, state, *rest = reduced
    if isinstance(state, dict) and any(map(holds_experts, module.parameters())):
        state = _State(state)
        _being_pickled[id(state)] = state
    return make, args, state, *rest


def allow(experts: nn.Module) -> None:
    """Lets modules of this one's class be pickled with their parts."""
    copyreg.pickle(type(experts), _reduce_module)


@cache
def install() -> None:
    copyreg.pickle(DTensor, _reduce)
    ForkingPickler.register(DTensor, _as_usual)
