"""Buffers with a row for each expert. Every rank has them whole, and updates only its own rows.

A state dict therefore has those rows as a DTensor, like a parameter's.
"""

from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moe_comm.nn.sharding import Sharding, from_another_rank


def by_expert(module: nn.Module, sharding: Sharding, recurse: bool) -> dict[str, Tensor]:
    """By name, those and any such tensor attributes. On one rank none needs care."""
    parts = module.named_modules() if recurse else [("", module)]
    return {
        f"{prefix}.{name}" if prefix else name: value
        for prefix, part in (parts if sharding.mesh is not None else ())
        for name, value in (*part.named_buffers(recurse=False), *vars(part).items())
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter)
        if value.shape[:1] == (sharding.experts,)
    }


def shard_in(
    state: dict[str, Any], prefix: str, buffers: dict[str, Tensor], sharding: Sharding
) -> None:
    for key in (prefix + name for name in buffers if prefix + name in state):
        state[key] = sharding.spread(sharding.part(state[key]).contiguous())


def unshard_in(
    state: dict[str, Any],
    prefix: str,
    buffers: dict[str, Tensor],
    sharding: Sharding,
    errors: list[str],
) -> None:
    for name, whole in buffers.items():
        if isinstance(given := state.get(prefix + name), DTensor) and given.shape == whole.shape:
            rows = given.to_local()
            assert sharding.mesh is not None
            state[prefix + name] = new = whole.to(rows.device, copy=True)
            if problem := from_another_rank(prefix + name, given, sharding.mesh):
                errors.append(problem)
            else:
                sharding.part(new).copy_(rows)
