"""Expert parameters as DTensors, so that checkpoints, optimizers and FSDP2 know their whole."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from moe_comm import stored
from moe_comm.cluster.group import Group
from moe_comm.errors import MoECommError
from moe_comm.formats.spares import Spares
from moe_comm.nn import dtensor_ops, optimizers, pickling
from moe_comm.runtime import validate
from moe_comm.utils import private_api

_MARK = "_moe_comm_sharding"
# What adapts PyTorch, once a process has experts on several ranks.
on_sharding: list[Callable[[], None]] = [
    private_api.accept_earlier_meshes,
    optimizers.install,
    pickling.install,
]


@stored.private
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

    def __reduce__(self) -> tuple[object, ...]:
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


def _unconfused(mesh: DeviceMesh) -> DeviceMesh:
    """Once the default group has started again, this process may have another rank in a mesh.

    DTensor would then take its part for that of the earlier rank, so such a mesh gets a new name.
    """
    earlier, place = dtensor_ops.earlier_equal(mesh), mesh.get_coordinate()
    if earlier is None or earlier.get_coordinate() == place:
        return mesh
    names = (f"experts, as rank {place}",)
    return DeviceMesh.from_group(mesh.get_group(), mesh.device_type, mesh_dim_names=names)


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
        mesh = None if mesh is None else _unconfused(mesh)
        split = Spares(experts, ranks.size, 0)
        return _sharding(ranks.handle, mesh, experts, split.each, split.held(ranks.rank))

    @property
    def ranks(self) -> int:
        return 1 if self.mesh is None else self.mesh.size()

    @property
    def room(self) -> int:
        """The dispatcher's `num_experts`: padded, so that it splits them the same way."""
        return self.each * self.ranks

    def __reduce__(self) -> tuple[object, ...]:
        return _sharding, (pickled_group(self.group), *self[1:])

    def __deepcopy__(self, memo: object) -> "Sharding":
        return self

    def part(self, whole: Tensor) -> Tensor:
        return whole[self.held.start : self.held.stop]

    def spread(self, part: Tensor) -> Tensor:
        """The tensor of all experts, of which this rank's are `part`."""
        if self.mesh is None:
            return part
        whole = torch.empty(self.experts, *part.shape[1:], device="meta")
        return DTensor.from_local(
            part, self.mesh, [Shard(0)], shape=whole.shape, stride=whole.stride()
        )

    def parameter(self, part: Tensor, requires_grad: bool = True) -> nn.Parameter:
        return nn.Parameter(self.spread(part), requires_grad)

    def check(self, module: nn.Module) -> None:
        """Raises unless a module's own parameters can be sharded."""
        for name, whole in module.named_parameters(recurse=False):
            if isinstance(whole, DTensor) or whole.dim() == 0 or len(whole) != self.experts:
                raise ValueError(
                    f"the experts' parameter {name} has shape {list(whole.shape)}, or is sharded "
                    f"already. It must be whole, with all {self.experts} experts on its first axis."
                )

    def shard(self, module: nn.Module, device: torch.device) -> None:
        """Keeps this rank's part of each of a module's own parameters."""
        self.check(module)
        for name, whole in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            part = self.part(whole.detach())
            place = part.device if part.is_meta else device
            if self.mesh is None:
                whole.data = part.to(place).contiguous()
                continue
            new = optimizers.successor(whole)
            if getattr(new, "device_mesh", None) != self.mesh:  # Else it is tied to an earlier one.
                new = self.parameter(part.to(place, copy=True).contiguous(), whole.requires_grad)
                optimizers.replace(whole, new)
            setattr(module, name, new)

    def mark(self, module: nn.Module, has_hooks: bool = False) -> None:
        """Records that a module holds experts, for `load_state_dict`, FSDP2 and `sharding_of`.

        `has_hooks` says that it was on several ranks before.
        """
        setattr(module, _MARK, self)
        if self.mesh is not None:
            pickling.allow(module)
            if not has_hooks:
                module.register_load_state_dict_pre_hook(_take_own_experts)
            # With no other rank that holds the same experts, FSDP2 has nothing to do for them.
            alone = self.ranks == dist.get_world_size()
            if alone and all(isinstance(p, DTensor) for p in module.parameters()):
                private_api.hide_from_fsdp(module)


@stored.private
def _sharding(*fields: Any) -> Sharding:
    if (sharding := Sharding(*fields)).mesh is not None:
        for install in on_sharding:
            install()
        dtensor_ops.enable_for(sharding.mesh)  # It compares the mesh, which may be an earlier one.
    return sharding


def from_another_rank(name: str, given: DTensor, mesh: DeviceMesh) -> str | None:
    """An error message, if a loaded tensor is not this rank's part."""
    if given.device_mesh.get_coordinate() == mesh.get_coordinate():
        return None
    return (
        f"{name} has only another rank's experts. Save moe_comm.full_state_dict(model), or use "
        "torch.distributed.checkpoint."
    )


@stored.private
def _take_own_experts(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Before `load_state_dict`, cuts whole tensors down to this rank's part."""
    sharding, errors = getattr(module, _MARK), rest[-1]
    for key, own in module.named_parameters(prefix.removesuffix(".")):
        given = state.get(key)
        if not (isinstance(own, DTensor) and isinstance(given, Tensor)) or given.shape != own.shape:
            continue
        if isinstance(given, DTensor):
            if problem := from_another_rank(key, given, own.device_mesh):
                state[key] = own
                errors.append(problem)
        elif own.placements == (Shard(0),):
            state[key] = sharding.spread(sharding.part(given.detach()).clone())
        else:
            places = own.device_mesh, own.placements
            state[key] = distribute_tensor(given.detach(), *places, src_data_rank=None)


def sharding_of(module: nn.Module) -> Sharding | None:
    """The sharding of a module that holds experts, or None for any other."""
    return getattr(module, _MARK, None)


def sharded_experts(model: nn.Module) -> dict[str, Sharding]:
    """By name, a model's modules whose experts are spread over more than one rank."""
    found = ((name, sharding_of(module)) for name, module in model.named_modules())
    return {name: sharding for name, sharding in found if sharding and sharding.ranks > 1}


def local(parameter: Tensor) -> Tensor:
    return parameter.to_local() if isinstance(parameter, DTensor) else parameter


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0] * ctx.factor, None


def scale_gradient(x: Tensor, factor: float) -> Tensor:
    return _ScaleGradient.apply(x, factor)


class _Aliases(torch.autograd.Function):
    """Returns an empty link, and aliases. Autograd hands it zeros for any that is not used."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tensors[0].new_empty(0), *(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        return grads[1:]


class _Tied(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, link: Tensor) -> Tensor:
        return y.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0], None


def with_all_gradients(
    compute: Callable[[dict[str, Tensor]], Tensor], tensors: dict[str, Tensor]
) -> Tensor:
    """`compute(tensors)`, whose backward pass gives zeros to those that it has not used."""
    trained = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    if not (trained and torch.is_grad_enabled()):
        return compute(tensors)
    link, *aliases = _Aliases.apply(*trained.values())
    return _Tied.apply(compute(tensors | dict(zip(trained, aliases, strict=True))), link)


def moved(module: nn.Module, device: torch.device) -> nn.Module:
    return module if any(p.is_meta for p in module.parameters()) else module.to(device)
