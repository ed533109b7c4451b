"""Optimizer checkpoints for Trainer and Accelerate, which write only rank 0's `state_dict`.

That file keeps a meta tensor in place of each sharded one. Those go to a folder beside it, through
`torch.distributed.checkpoint`, and so load on any number of ranks.
"""

import re
from collections import defaultdict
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

from moe_comm.errors import MoECommError
from moe_comm.nn.state_dict import load_alone, placeholder

_FOLDER = "expert_optimizer"
_FILE = re.compile(r"optimizer(_\d+)?\.(pt|bin)")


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


def _split_groups(optimizer: Optimizer) -> list[tuple[int, list[Tensor]]]:
    """Format 2's Trainer split a group by device mesh. Each part, and its group's number."""
    parts: dict[tuple[int, object], list[Tensor]] = defaultdict(list)
    for number, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            parts[number, getattr(parameter, "device_mesh", None)].append(parameter)
    return [(number, parameters) for (number, _), parameters in parts.items()]


def _joined(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    """Migrates a state dict that was saved with `_split_groups`."""
    split, groups = _split_groups(optimizer), optimizer.param_groups
    saved = [*zip(split, state_dict["param_groups"], strict=True)]
    options = {number: group for (number, _), group in saved}
    indices = {p: i for (_, ps), group in saved for p, i in zip(ps, group["params"], strict=True)}
    joined = [
        options.get(number, group) | {"params": [indices[p] for p in group["params"]]}
        for number, group in enumerate(groups)
    ]
    return state_dict | {"param_groups": joined}


def fit_schedule(groups: int, state_dict: dict[str, Any]) -> dict[str, Any]:
    """A schedule that was saved beside `_split_groups` has the same entry for each of those."""
    lists = (name for name in ("base_lrs", "_last_lr", "lr_lambdas") if state_dict.get(name))
    same = (name for name in lists if state_dict[name][1:] == state_dict[name][:-1])
    return state_dict | {name: state_dict[name][:1] * groups for name in same}


def _with_shards(
    folder: Callable[[], str], number: int, optimizer: Optimizer, state_dict: dict[str, Any]
) -> dict[str, Any]:
    sizes = [len(group["params"]) for group in state_dict["param_groups"]]
    own = [len(group["params"]) for group in optimizer.param_groups]
    if own != sizes == [len(parameters) for _, parameters in _split_groups(optimizer)]:
        state_dict = _joined(optimizer, state_dict)
    groups = zip(state_dict["param_groups"], optimizer.param_groups, strict=False)
    parameters = {
        i: p for old, new in groups for i, p in zip(old["params"], new["params"], strict=False)
    }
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


def consolidate(folder: Path) -> list[Path]:
    """Puts the sharded tensors whole into a checkpoint's optimizer files, which it returns."""
    files = [path for path in sorted(folder.glob("optimizer*")) if _FILE.fullmatch(path.name)]
    if not (files and (folder / _FOLDER / ".metadata").exists()):
        raise MoECommError(
            f"{folder} has no optimizer file with a folder {_FOLDER} beside it. Pass a checkpoint "
            "that a Trainer or an Accelerator wrote for a model with sharded experts."
        )
    for file in files:
        saved, number = torch.load(file, map_location="cpu"), file.stem.partition("_")[2] or 0
        shards = {}
        for index, entry in saved["state"].items():
            for name, value in entry.items():
                if isinstance(value, Tensor) and value.is_meta:
                    entry[name] = shards[f"{number}.{index}.{name}"] = torch.empty_like(
                        value, device="cpu"
                    )
        load_alone(shards, folder / _FOLDER)
        torch.save(saved, unfinished := file.with_name(f".{file.name}.unfinished"))
        unfinished.replace(file)
    return files
