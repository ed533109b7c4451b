"""DistributedDataParallel for a model whose experts are sharded."""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from moe_comm.cluster.group import Group
from moe_comm.nn.balance.slots import has_slots, slots_of
from moe_comm.nn.sharding import local, sharding_of
from moe_comm.ops import step_guard
from moe_comm.utils import private_api

# Every `MoELayer`, with the group of the DDP around it if `data_parallel` made one.
_layers: "WeakKeyDictionary[nn.Module, dist.ProcessGroup | None]" = WeakKeyDictionary()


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


def data_parallel(
    model: nn.Module, replicas: "dist.ProcessGroup | None" = None, **options: Any
) -> DistributedDataParallel:
    """Wraps a model in DDP, with each expert's gradient averaged over its own copies alone.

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
    experts = leave_out_experts(model)
    wrapper = DistributedDataParallel(model, **options)
    _layers.update({m: wrapper.process_group for m in model.modules() if m in _layers})
    if replicas is not None and copies > 1:
        keep_equal(experts, replicas, wrapper)
    return wrapper
