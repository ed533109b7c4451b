"""Refuses to pickle one rank's part of the experts, as `torch.save(model.state_dict())` would.

The file would look whole, and lack the other ranks' experts. Parameters pass, since a layer is
pickled on each rank, and so do tensors on their way to another process.
"""

import copyreg
import pickle
from functools import cache
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from moe_comm.errors import MoECommError
from moe_comm.nn.dtensor_ops import holds_experts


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
    if isinstance(value, nn.Parameter) or not holds_experts(value):
        return _as_usual(value)
    return _rebuild, (_Refusal(), *_as_usual(value))


@cache
def install() -> None:
    copyreg.pickle(DTensor, _reduce)
    ForkingPickler.register(DTensor, _as_usual)
