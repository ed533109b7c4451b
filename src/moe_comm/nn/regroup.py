"""Moves a model's layers to another group of ranks, as after one has died."""

import itertools
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from moe_comm.cluster.group import Group
from moe_comm.errors import MoECommError
from moe_comm.nn import dtensor_ops, optimizers
from moe_comm.nn.balance.losses import GlobalBatch
from moe_comm.nn.balance.slots import BalanceOptions, Slots, experts_in, has_slots, slots_of
from moe_comm.nn.hf.experts import forward_of
from moe_comm.nn.layer import MoELayer
from moe_comm.nn.parallelize import adapt
from moe_comm.nn.sharding import Sharding, local
from moe_comm.nn.state_dict import load_alone
from moe_comm.utils import private_api

Model = TypeVar("Model", bound=nn.Module)

_numbers = itertools.count()


def _require_movable(model: nn.Module) -> None:
    for name, module in model.named_modules():
        what = f"model's {name}" if name else "model"
        if isinstance(module, DistributedDataParallel):
            raise ValueError(
                f"{what} is DDP on the old ranks. Pass its module, and wrap that again."
            )
        if private_api.is_fully_sharded(module):
            raise ValueError(f"{what} is sharded by FSDP2. Build the model anew, and load that.")
        if has_slots(module) and slots_of(module).frozen:
            raise ValueError(f"{what} is within frozen_weights. Leave that scope first.")


def _unlike_any_before(group: Any, like: Slots) -> Any:
    """The group, as a mesh that equals no earlier one.

    DTensor's caches would put that one in its place, though this process had another rank in it.
    """
    if isinstance(group, DeviceMesh) and dtensor_ops.earlier_equal(group) is None:
        return group
    if (mesh := Sharding.of(group, like.sharding.experts, like.routed.device).mesh) is None:
        return group
    names = (f"experts {next(_numbers)}",)
    return DeviceMesh.from_group(mesh.get_group(), mesh.device_type, mesh_dim_names=names)


def _on_new_ranks(old: Slots, group: Any) -> Slots:
    """Fewer ranks may have no use for so many spare slots."""
    sharding = Sharding.of(group, old.sharding.experts, device := old.routed.device)
    most = BalanceOptions.most_redundant(sharding)
    options = BalanceOptions(min(old.redundant, most), old.capacity_factor, old.averages)
    pool = old.pool.on(sharding, options.table(sharding).width)
    return Slots(sharding, pool, options, device, old.recurse)


def _form(shape: Any, dtype: Any) -> str:
    """What must agree. Values are converted on loading, but quantised codes cannot be."""
    codes = dtype is not None and dtype.itemsize == 1
    return f"shape {list(shape or ())}" + f" and {dtype}" * codes


def _forms(state: Mapping[str, Any]) -> dict[str, str]:
    return {
        k: _form(getattr(v, "shape", None), getattr(v, "dtype", None)) for k, v in state.items()
    }


def _reader(model: nn.Module, checkpoint: object) -> Callable[[], Mapping[str, Any]]:
    """Checks that a checkpoint has the whole model. The result reads it, for the new ranks."""
    if isinstance(checkpoint, Mapping):
        if parts := [key for key, value in checkpoint.items() if isinstance(value, DTensor)]:
            raise ValueError(
                f"checkpoint has only a rank's part of {parts[0]}. Pass what "
                "moe_comm.full_state_dict returned, or a folder."
            )
        saved = _forms(checkpoint)
    elif isinstance(checkpoint, str | os.PathLike) and Path(checkpoint, ".metadata").exists():
        entries: Any = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
        saved = {
            key: _form(e.size, e.properties.dtype) if hasattr(e, "size") else _form(None, None)
            for key, e in entries.items()
        }
    else:
        raise ValueError(
            f"checkpoint={checkpoint!r} is neither a folder of torch.distributed.checkpoint nor a "
            "state dict. Pass one of those."
        )
    first = next(iter(own := _forms(model.state_dict())))
    prefixes = sorted((key.removesuffix(first) for key in saved if key.endswith(first)), key=len)
    lacking = {p: [k for k in own if saved.get(p + k) != own[k]] for p in prefixes or [""]}
    if not (fitting := [prefix for prefix, keys in lacking.items() if not keys]):
        key = min(lacking.values(), key=len)[0]
        raise ValueError(f"checkpoint has no {key} of {own[key]}. Pass one of this model.")
    if len(fitting) > 1:
        raise ValueError(f"checkpoint has this model under each of {fitting}. Pass one state dict.")

    def read() -> Mapping[str, Any]:
        state: Any = checkpoint
        if not isinstance(checkpoint, Mapping):
            state = {fitting[0] + key: value for key, value in model.state_dict().items()}
            load_alone(state, checkpoint)
        return {key: state[fitting[0] + key] for key in own}

    return read


def _move(module: nn.Module, slots: Slots, made: dict[Tensor, nn.Parameter]) -> None:
    """Gives a module empty parameters for its new experts. `made` keeps tied ones tied."""
    sharding, had_mesh = slots.sharding, slots_of(module).sharding.mesh is not None
    for part in module.modules() if slots.recurse else [module]:
        for name, old in [*part.named_parameters(recurse=False, remove_duplicate=False)]:
            if old not in made:
                own, grad = local(old.detach()), old.requires_grad
                size = len(sharding.held), *own.shape[1:]
                made[old] = sharding.parameter(own.new_empty(size), grad)
                optimizers.replace(old, None)
            setattr(part, name, made[old])
    sharding.mark(module, had_mesh)
    slots.attach(module, had_mesh)
    if (forward := forward_of(module)) is not None:
        forward.slots = slots


def regroup(
    model: Model,
    checkpoint: str | os.PathLike[str] | Mapping[str, Any],
    group: "dist.ProcessGroup | DeviceMesh | None" = None,
) -> Model:
    """Spreads a model's experts over other ranks, loads the whole model, and returns it.

    Every rank that goes on calls it, after it has made the new group. No rank of the old one takes
    part, so those may be dead. Make the optimizer, and any DDP, again afterwards.

    Args:
        model: It holds `MoELayer`s, or has been through `parallelize`.
        checkpoint: A whole state dict, or a folder of `torch.distributed.checkpoint`, of which each
            rank reads its own experts. The model may be under a key there.
        group: As for `MoELayer`.
    """
    modules = [*experts_in(model).values()]
    _require_movable(model)
    layers = [module for module in model.modules() if isinstance(module, MoELayer)]
    for pool in *(slots_of(module).pool for module in modules), *(layer._pool for layer in layers):
        with suppress(MoECommError):  # The old ranks' faults spoilt nothing that is kept.
            pool.close()
    read = _reader(model, checkpoint)
    group = _unlike_any_before(group, slots_of(modules[0]))
    new = {module: _on_new_ranks(slots_of(module), group) for module in modules}
    made: dict[Tensor, nn.Parameter] = {}
    for module, slots in new.items():
        _move(module, slots, made)
    made.clear()
    for layer in layers:
        slots = slots_of(next(filter(has_slots, layer.experts.modules())))
        layer.local_experts = slots.sharding.held
        layer._pool = layer._pool.on(slots.sharding, slots.table.width)
        if layer._global_batch is not None:
            layer._global_batch = GlobalBatch(Group(None).handle, layer.num_experts)
    model.zero_grad()
    model.load_state_dict(read())
    if any(map(forward_of, modules)):
        adapt(model)
    return model
