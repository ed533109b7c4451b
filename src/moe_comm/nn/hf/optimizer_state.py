"""Optimizer checkpoints for Trainer and Accelerate, which write only rank 0's `state_dict`.

That file keeps a meta tensor in place of each sharded one. Those go to a folder beside it, through
`torch.distributed.checkpoint`, and so load on any number of ranks.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from moe_comm.nn.state_dict import placeholder

_FOLDER = "expert_optimizer"


def _numbered(optimizers: list[Any]) -> Iterator[tuple[int, Optimizer]]:
    """Looks through Accelerate's wrapper."""
    return enumerate(getattr(optimizer, "optimizer", optimizer) for optimizer in optimizers)


def _replace(state_dict: dict[str, Any], change: Callable[[int, str, Any], Any]) -> dict[str, Any]:
    state = {
        index: {name: change(index, name, value) for name, value in entry.items()}
        for index, entry in state_dict["state"].items()
    }
    return state_dict | {"state": state}


def _without_shards(_: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    return _replace(state_dict, lambda index, name, value: placeholder(value))


def save(optimizers: list[Any], save_the_rest: Callable[[], Any]) -> Any:
    """Collective. `save_the_rest` returns the checkpoint's folder, and so does this."""
    shards = {
        f"{number}.{index}.{name}": value
        for number, optimizer in _numbered(optimizers)
        for index, entry in optimizer.state_dict()["state"].items()
        for name, value in entry.items()
        if isinstance(value, DTensor)
    }
    with ExitStack() as hooks:
        for _, optimizer in _numbered(optimizers):
            hooks.enter_context(optimizer.register_state_dict_post_hook(_without_shards))
        folder = save_the_rest()
    if shards:
        dcp.save(shards, checkpoint_id=Path(folder, _FOLDER))
    return folder


def _with_shards(
    folder: Callable[[], str], number: int, optimizer: Optimizer, state_dict: dict[str, Any]
) -> dict[str, Any]:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    shards: dict[str, Tensor] = {}

    def room_for(index: int, name: str, value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_meta:
            if value.shape == (like := parameters[index]).shape:
                value = torch.empty_like(like, dtype=value.dtype)
            else:  # Such as Adafactor's factors, which every rank has whole.
                value = like.new_empty(value.shape, dtype=value.dtype)
            shards[f"{number}.{index}.{name}"] = value
        return value

    state_dict = _replace(state_dict, room_for)
    if shards:
        dcp.load(shards, checkpoint_id=Path(folder(), _FOLDER))
    return state_dict


@contextmanager
def loading(optimizers: list[Any], folder: Callable[[], str]) -> Iterator[None]:
    """A scope in which `load_state_dict` reads the sharded tensors too. That is collective."""
    with ExitStack() as hooks:
        for number, optimizer in _numbered(optimizers):
            hook = partial(_with_shards, folder, number)
            hooks.enter_context(optimizer.register_load_state_dict_pre_hook(hook))
        yield
