"""Expert parameters as DTensors, so that checkpoints, optimizers and FSDP2 know their whole."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from moe_comm.cluster.group import Group
from moe_comm.errors import MoECommError
from moe_comm.formats.config import ceil_div
from moe_comm.runtime import validate

_MARK = "_moe_comm_sharding"


def _default_group(rank: int, size: int) -> "dist.ProcessGroup | None":
    group = Group(None)
    if (group.rank, group.size) != (rank, size):
        raise MoECommError(
            f"this layer was pickled on rank {rank} of {size}, and this is rank {group.rank} of "
            f"{group.size}. Save its state_dict with torch.distributed.checkpoint instead."
        )
    return group.handle


class _DefaultGroup(NamedTuple):
    rank: int
    size: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _default_group, tuple(self)


def pickled_group(group: "dist.ProcessGroup | None") -> _DefaultGroup | None:
    """What stands for a group in a pickle, and loads as the same group of another run."""
    if group is None or group.size() == 1:
        return None
    if group is not dist.group.WORLD:
        raise TypeError(
            "a layer on another group than the default one cannot be pickled. Save its state_dict "
            "with torch.distributed.checkpoint instead."
        )
    return _DefaultGroup(group.rank(), group.size())


class Sharding(NamedTuple):
    """Experts are split as DTensor splits rows: `each` to a rank, until none is left."""

    group: "dist.ProcessGroup | None"
    mesh: DeviceMesh | None  # None for one rank, whose parameters are plain.
    experts: int
    each: int
    held: range

    @staticmethod
    def of(group: object, experts: int, device: torch.device) -> "Sharding":
        mesh = group if isinstance(group, DeviceMesh) else None
        if mesh is not None and mesh.ndim != 1:
            raise ValueError(
                f"group is a mesh of {mesh.ndim} dimensions. Pass the experts' own, as mesh['ep']."
            )
        ranks = Group(group if mesh is None else mesh.get_group())  # type: ignore[arg-type]
        if ranks.handle is None or ranks.size == 1:
            mesh = None
        elif mesh is None:
            kind = (validate.device(None) if device.type == "meta" else device).type
            mesh = DeviceMesh.from_group(ranks.inner, kind)
        each = ceil_div(experts, ranks.size)
        held = range(experts)[ranks.rank * each :][:each]
        return Sharding(ranks.handle, mesh, experts, each, held)

    @property
    def room(self) -> int:
        """The dispatcher's `num_experts`: padded, so that it splits them the same way."""
        return self.each * (1 if self.mesh is None else self.mesh.size())

    def __reduce__(self) -> tuple[Any, ...]:
        return Sharding, (pickled_group(self.group), *self[1:])

    def __deepcopy__(self, memo: object) -> "Sharding":
        return self

    def parameter(self, local: Tensor, requires_grad: bool = True) -> nn.Parameter:
        """Makes a sharded parameter from this rank's experts."""
        if self.mesh is not None:
            whole = torch.empty(self.experts, *local.shape[1:], device="meta")
            local = DTensor.from_local(
                local, self.mesh, [Shard(0)], shape=whole.shape, stride=whole.stride()
            )
        return nn.Parameter(local, requires_grad)

    def shard(self, module: nn.Module, device: torch.device) -> None:
        """Keeps this rank's part of each of a module's own parameters."""
        for name, whole in list(module.named_parameters(recurse=False)):
            if isinstance(whole, DTensor) or whole.dim() == 0 or len(whole) != self.experts:
                raise ValueError(
                    f"the experts' parameter {name} has shape {list(whole.shape)}, or is sharded "
                    f"already. It must be whole, with all {self.experts} experts on its first axis."
                )
            part = whole.detach()[self.held.start : self.held.stop]
            place = part.device if part.is_meta else device
            part = part.to(place, copy=self.mesh is not None).contiguous()
            setattr(module, name, self.parameter(part, whole.requires_grad))

    def mark(self, module: nn.Module) -> None:
        setattr(module, _MARK, self)


def sharding_of(module: nn.Module) -> Sharding | None:
    """The sharding of a module that holds experts, or None for any other."""
    return getattr(module, _MARK, None)


def local(parameter: Tensor) -> Tensor:
    return parameter.to_local() if isinstance(parameter, DTensor) else parameter


def moved(module: nn.Module, device: torch.device) -> nn.Module:
    return module if any(p.is_meta for p in module.parameters()) else module.to(device)
