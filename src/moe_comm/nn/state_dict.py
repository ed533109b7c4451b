"""Whole tensors from the ranks' parts."""

import os
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from moe_comm.cluster.group import P2P_TAG, Group
from moe_comm.errors import MoECommError, RankTimeoutError
from moe_comm.nn.pool import check_layers
from moe_comm.utils import checks


def require_every_rank(call: str) -> Group:
    """Returns the default group, once all of its ranks have come to this call with no fault."""
    world, fault = Group(None), None
    try:
        check_layers()
    except (MoECommError, ValueError) as error:
        fault = error
    try:
        faults = world.gather(None if fault is None else str(fault))
    except RankTimeoutError as error:
        raise MoECommError(
            f"{call} gathers the experts from all ranks, and ranks {list(error.ranks)} did not "
            f"call it within {error.timeout:g} s. Call it on every rank."
        ) from fault
    if fault is not None:
        raise fault
    for rank, text in enumerate(faults):
        if text is not None:
            raise MoECommError(f"{call} has saved nothing, since on rank {rank} {text}")
    return world


def _on_its_mesh(value: DTensor) -> Any:
    """NCCL cannot send a part that is in host memory, as Lightning leaves it after `fit`."""
    return value.to(value.device_mesh.device_type) if value.is_cpu else value


@torch.no_grad()
def on_first_rank(value: DTensor) -> Tensor | None:
    """Collective. Returns the whole tensor on rank 0, in host memory, and None on other ranks."""
    value, mesh, first = _on_its_mesh(value), value.device_mesh, dist.get_rank() == 0
    if value.placements != (Shard(0),):
        whole = value.full_tensor()
        return whole.cpu() if first else None
    group = mesh.get_group()
    if 0 not in (ranks := dist.get_process_group_ranks(group)):
        return None
    part = value.to_local().contiguous()
    device = "cpu" if Group(group).backend(torch.device("cpu")) else part.device
    if not first:
        if part.numel():
            dist.send(part.view(torch.uint8).to(device), 0, group, P2P_TAG)
        return None
    # One rank's part at a time, so that no GPU needs room for the whole.
    whole = torch.empty(value.shape, dtype=value.dtype, device="cpu")
    for rank, place in zip(ranks, whole.chunk(len(ranks)), strict=False):
        if rank == 0:
            place.copy_(part)
        elif place.numel():
            received = place.view(torch.uint8).to(device)
            dist.recv(received, rank, group, P2P_TAG)
            place.view(torch.uint8).copy_(received)
    return whole


@torch.no_grad()
def on_every_rank(value: Tensor) -> Tensor:
    """Collective for a DTensor, which it returns whole, on its mesh's device. Others stay."""
    if not isinstance(value, DTensor):
        return value
    if (value := _on_its_mesh(value)).placements != (Shard(0),):
        return value.full_tensor()
    # Every backend can broadcast bytes, on any device.
    group, part = value.device_mesh.get_group(), value.to_local()
    whole = part.new_empty(value.shape)
    for rank, place in enumerate(whole.chunk(group.size())):
        if rank == group.rank():
            place.copy_(part)
        dist.broadcast(place.view(-1).view(torch.uint8), group=group, group_src=rank)
    return whole


def load_alone(state: dict[str, Any], folder: str | os.PathLike[str]) -> None:
    """Fills `state` from a `torch.distributed.checkpoint`, with no part for any other rank."""
    with warnings.catch_warnings():  # It warns that it makes no collective.
        warnings.filterwarnings("ignore", "torch.distributed is")
        dcp.load(state, checkpoint_id=folder, no_dist=True)


def placeholder(value: Any) -> Any:
    """For a DTensor, a meta tensor of its whole shape. Anything else stays as it is."""
    if not isinstance(value, DTensor):
        return value
    return torch.empty(value.shape, dtype=value.dtype, device="meta")


def gathered(state: dict[str, Any]) -> dict[str, Any]:
    """Collective. On rank 0, `state` with each DTensor whole. On other ranks, nothing."""
    whole = {k: on_first_rank(v) if isinstance(v, DTensor) else v for k, v in state.items()}
    # Accelerate looks for tied weights only in an OrderedDict.
    return OrderedDict(whole if Group(None).rank == 0 else {})


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Returns the state dict that one process would have, on rank 0. Other ranks get an empty one.

    Every rank calls it. Sharded tensors are gathered in host memory, and the others stay where
    they are. `load_state_dict` takes the result, on any number of ranks.
    """
    return gathered(_state_of(model, "full_state_dict"))


def named_full_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yields the entries of the state dict that one process would have, on every rank.

    Every rank runs it to its end. A sharded tensor is gathered on its device only when its turn
    comes, so a rank needs room for one at a time.
    """
    state = _state_of(model, "named_full_tensors")
    return ((name, on_every_rank(value)) for name, value in state.items())


def _state_of(model: nn.Module, call: str) -> dict[str, Any]:
    checks.module("model", model)
    require_every_rank(call)
    return model.state_dict()
