"""Accelerate's FSDP2 mode for a model with sharded experts. It shards only the other parameters."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from moe_comm.nn.sharding import sharded_experts
from moe_comm.utils import private_api


def is_fsdp2(accelerator: Any) -> bool:
    return bool(getattr(accelerator, "is_fsdp2", False))


def require_supported(accelerator: Any, model: nn.Module) -> None:
    """Raises if the accelerator would shard or load the experts as if they were whole."""
    kind = accelerator.distributed_type
    if not (shardings := sharded_experts(model)) or kind == "NO" or kind.startswith("MULTI_"):
        return
    if not is_fsdp2(accelerator):
        raise ValueError(
            f"model has sharded experts, which Accelerate's {kind.value} mode cannot take. "
            "Use DDP, or FSDP with fsdp_version=2."
        )
    plugin = accelerator.state.fsdp_plugin
    if plugin.cpu_ram_efficient_loading:
        raise ValueError(
            "cpu_ram_efficient_loading=True has rank 0 send every weight, and that holds only its "
            "own experts. Turn it off, and load with parallelize(model, checkpoint=)."
        )
    for name, sharding in shardings.items():
        copied = sharding.ranks < dist.get_world_size()
        if copied and not private_api.is_fully_sharded(model.get_submodule(name)):
            raise ValueError(
                f"model's {name} is spread over {sharding.ranks} of {dist.get_world_size()} ranks. "
                "Spread it over all, or first apply fully_shard to it on the mesh of its copies."
            )


def prepare(original: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    """Accelerate makes float32 master weights through `.data`, which a DTensor does not follow."""
    for model in (arg for arg in args if isinstance(arg, nn.Module)):
        require_supported(accelerator, model)
        mixed = is_fsdp2(accelerator) and accelerator.mixed_precision != "no"
        for name in sharded_experts(model) if mixed else ():
            for value in model.get_submodule(name).parameters():
                if value.requires_grad and value.dtype != torch.float32:
                    torch.utils.swap_tensors(value, nn.Parameter(value.detach().float()))
    return original(accelerator, *args, **kwargs)
