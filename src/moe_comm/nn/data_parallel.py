"""DistributedDataParallel for a model whose experts are sharded."""

from functools import partial
from typing import Any
from weakref import ref

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from moe_comm.cluster.group import Group
from moe_comm.nn.sharding import local, sharding_of
from moe_comm.utils import private_api


def _average(
    wrapper: "ref[DistributedDataParallel]", group: dist.ProcessGroup, value: Tensor
) -> None:
    """Averages a gradient over the replicas. An earlier average within it stays as it is."""
    model = wrapper()
    if model is not None and model.require_backward_grad_sync and value.grad is not None:
        dist.all_reduce(local(value.grad).div_(group.size()), group=group)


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
    experts = {}
    for prefix, module in model.named_modules():
        sharding = sharding_of(module)
        if sharding is None:
            continue
        ranks = 1 if sharding.mesh is None else sharding.mesh.size()
        if ranks * copies != everyone:
            raise ValueError(
                f"{prefix} is spread over {ranks} of {everyone} ranks, but replicas has {copies}. "
                "Pass the group of the ranks that hold the same experts."
            )
        experts.update(module.named_parameters(prefix))
    private_api.ignore_in_ddp(model, {*experts})
    wrapper = DistributedDataParallel(model, **options)
    if replicas is not None and copies > 1:
        for value in experts.values():
            with torch.no_grad():
                dist.broadcast(local(value), group=replicas, group_src=0)
            if value.requires_grad:
                value.register_post_accumulate_grad_hook(partial(_average, ref(wrapper), replicas))
    return wrapper
