"""DistributedDataParallel for a model whose experts are sharded."""

from collections import defaultdict
from contextvars import ContextVar
from functools import cache, partial, wraps
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from moe_comm.cluster.group import Group
from moe_comm.nn.balance.slots import has_slots, slots_of
from moe_comm.nn.sharding import local, on_sharding, sharded_experts, sharding_of
from moe_comm.ops import step_guard
from moe_comm.utils import private_api

# Every `MoELayer`, with the group of the DDP around it if `_init_ddp` has adapted one.
_layers: "WeakKeyDictionary[nn.Module, dist.ProcessGroup | None]" = WeakKeyDictionary()
# Within `data_parallel`, the group that it was given.
_replicas = ContextVar[tuple[Any, ...]]("replicas", default=())
_plain_init = DistributedDataParallel.__init__


def watch_copies(layer: nn.Module) -> None:
    """Has an overflow of a layer's capacity stop the step on all ranks that have copies of it."""
    _layers[layer] = None


def _copies_elsewhere(optimizer: torch.optim.Optimizer) -> step_guard.Sharers:
    """The groups that reach beyond a layer's own ranks, in one order on every rank."""
    capped = (layer for layer in list(_layers) if getattr(layer, "capacity", None) is not None)
    owners = {id(value): layer for layer in capped for value in layer.parameters()}
    found = {}
    for value in (v for group in optimizer.param_groups for v in group["params"]) if owners else ():
        if (layer := owners.get(id(value))) is not None:
            sharding = next(filter(None, map(sharding_of, layer.modules())))
            own = dist.get_process_group_ranks(sharding.group) if sharding.mesh else []
            groups = value.device_mesh.get_all_groups() if isinstance(value, DTensor) else []
            for group in filter(None, (*groups, _layers[layer])):
                if group.size() > 1 and not {*dist.get_process_group_ranks(group)} <= {*own}:
                    found[group] = value.device
    return [*found.items()]


step_guard.find_sharers.append(_copies_elsewhere)


def _average(
    wrapper: "ref[DistributedDataParallel] | None", group: dist.ProcessGroup, value: Tensor
) -> None:
    """Averages a gradient over the replicas. An earlier average within it stays as it is."""
    due = wrapper is None or getattr(wrapper(), "require_backward_grad_sync", False)
    if due and value.grad is not None:
        dist.all_reduce(local(value.grad).div_(group.size()), group=group)


def leave_out_experts(model: nn.Module) -> list[Tensor]:
    """Has DDP ignore the experts' parameters and their buffers by expert, and returns them."""
    experts = {
        name: value
        for prefix, module in model.named_modules()
        if (sharding := sharding_of(module)) is not None
        for name, value in module.named_parameters(prefix)
        if sharding.mesh is None or isinstance(value, DTensor)
    }
    for prefix, module in model.named_modules():
        for name, value in slots_of(module).buffers(module).items() if has_slots(module) else ():
            experts[f"{prefix}.{name}" if prefix else name] = value
    private_api.ignore_in_ddp(model, {*experts})
    return [*experts.values()]


def keep_equal(
    experts: list[Tensor], replicas: dist.ProcessGroup, wrapper: DistributedDataParallel | None
) -> None:
    """Copies the first replica's experts, and averages their gradients whenever `wrapper` does."""
    for value in experts:
        own = local(value.detach())
        if own.is_contiguous() and Group(replicas).backend(own.device):
            dist.broadcast(own.view(-1).view(torch.uint8), group=replicas, group_src=0)
        else:
            shared = [own.cpu()]
            dist.broadcast_object_list(shared, group=replicas, group_src=0)
            own.copy_(shared[0])
        if value.requires_grad:
            hook = partial(_average, None if wrapper is None else ref(wrapper), replicas)
            value.register_post_accumulate_grad_hook(hook)


def find_replicas(model: nn.Module) -> dist.ProcessGroup | None:
    """Collective. Makes the group of the ranks that hold the same experts, if there are others."""
    world, shardings = Group(None), sharded_experts(model).values()
    if all(sharding.ranks == world.size for sharding in shardings):
        return None
    places = world.gather([Group(sharding.group).rank for sharding in shardings])
    if any(len({*place}) > 1 for place in places):
        raise ValueError(
            "model's experts are sharded over different groups. Use one group for all of them."
        )
    holders: dict[int, list[int]] = defaultdict(list)
    for rank, place in enumerate(places):
        holders[place[0]].append(rank)
    return dist.new_subgroups_by_enumeration([*holders.values()])[0]


def _init_ddp(
    wrapper: DistributedDataParallel, module: nn.Module, *args: Any, **kwargs: Any
) -> None:
    """`DistributedDataParallel.__init__`, once a process has sharded experts."""
    given = _replicas.get()
    if not (given or (isinstance(module, nn.Module) and sharded_experts(module))):
        return _plain_init(wrapper, module, *args, **kwargs)
    experts = leave_out_experts(module)
    _plain_init(wrapper, module, *args, **kwargs)
    ranks = wrapper.process_group.size()
    _layers.update({m: wrapper.process_group for m in module.modules() if m in _layers})
    if given:
        (replicas,) = given
    elif ranks == dist.get_world_size():
        replicas = find_replicas(module)
    elif all(sharding.ranks >= ranks for sharding in sharded_experts(module).values()):
        replicas = None
    else:
        raise ValueError(
            f"process_group has {ranks} of {dist.get_world_size()} ranks, and several of them hold "
            "the same experts. Use moe_comm.data_parallel, which takes the group of those."
        )
    if replicas is not None and replicas.size() > 1:
        keep_equal(experts, replicas, wrapper)
    return None


@cache
def install() -> None:
    """DDP would take each rank's experts for a copy of the others'. It has no hook for that."""
    DistributedDataParallel.__init__ = wraps(_plain_init)(_init_ddp)  # type: ignore[method-assign, assignment]


def data_parallel(
    model: nn.Module, replicas: "dist.ProcessGroup | None" = None, **options: Any
) -> DistributedDataParallel:
    """Wraps a model in DDP, with each expert's gradient averaged over its own copies alone.

    On the default group, `DistributedDataParallel` itself does that for sharded experts.

    Args:
        model: It holds `MoELayer`s, or has been through `parallelize`.
        replicas: The ranks that hold the same experts as this one, such as `mesh.get_group("dp")`.
            None if no other rank does.
        options: For `DistributedDataParallel`, which serves all other parameters.
    """
    everyone = Group(options.get("process_group")).size
    copies = 1 if replicas is None else Group(replicas).size
    for prefix, module in model.named_modules():
        if (sharding := sharding_of(module)) is not None and sharding.ranks * copies != everyone:
            raise ValueError(
                f"{prefix} is spread over {sharding.ranks} of {everyone} ranks, but replicas has "
                f"{copies}. Pass the group of the ranks that hold the same experts."
            )
    install()
    token = _replicas.set((replicas,))
    try:
        return DistributedDataParallel(model, **options)
    finally:
        _replicas.reset(token)


on_sharding.append(install)
