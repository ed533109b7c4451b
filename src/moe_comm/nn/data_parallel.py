"""DistributedDataParallel for a model whose experts are sharded."""

from functools import partial
from typing import Any
from weakref import ref

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from moe_comm.cluster.group import Group
from moe_comm.nn.sharding import local, sharding_of
from moe_comm.utils import private_api


def _average(
    wrapper: "ref[DistributedDataParallel] | None", group: dist.ProcessGroup, value: Tensor
) -> None:
    """Averages a gradient over the replicas. An earlier average within it stays as it is."""
    due = wrapper is None or getattr(wrapper(), "require_backward_grad_sync", False)
    if due and value.grad is not None:
        dist.all_reduce(local(value.grad).div_(group.size()), group=group)


def leave_out_experts(model: nn.Module) -> list[Tensor]:
    """Has DDP ignore the experts' parameters, and returns them."""
    experts = {
        name: value
        for prefix, module in model.named_modules()
        if (sharding := sharding_of(module)) is not None
        for name, value in module.named_parameters(prefix)
        if sharding.mesh is None or isinstance(value, DTensor)
    }
    private_api.ignore_in_ddp(model, {*experts})
    return [*experts.values()]


def keep_equal(
    experts: list[Tensor], replicas: dist.ProcessGroup, wrapper: DistributedDataParallel | None
) -> None:
    """Copies the first replica's experts, and averages their gradients whenever `wrapper` does."""
    for value in experts:
        dist.broadcast(local(value.detach()).view(torch.uint8), group=replicas, group_src=0)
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
    if replicas is not None and copies > 1:
        keep_equal(experts, replicas, wrapper)
    return wrapper
