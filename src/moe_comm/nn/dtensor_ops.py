"""Operators that DTensor refuses, or gets wrong, on a model in which only the experts are sharded.

Optimizers, gradient clipping and loss scaling pass all parameters to one operator, as a list.
DTensor raises an error if that list also has plain tensors, or more than one mesh. Here such a
call is made once for each mesh. Any other call is left to DTensor.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from moe_comm.errors import MoECommError
from moe_comm.formats.config import ceil_div
from moe_comm.utils import private_api

Call = Callable[..., Any]  # The operator, as DTensor would run it.

_LIST_OPERATORS = (
    "_foreach_",
    "_amp_foreach_non_finite_check_and_unscale_",
    *(f"_fused_{name}_" for name in ("adam", "adamw", "adagrad", "sgd")),
)
_experts_meshes: set[DeviceMesh] = set()
in_a_step = ContextVar("in_a_step", default=False)  # Of an optimizer.


def _mesh(value: object) -> DeviceMesh | None:
    return value.device_mesh if isinstance(value, DTensor) else None


def earlier_equal(mesh: DeviceMesh) -> DeviceMesh | None:
    """The experts' mesh that DTensor's caches may put in this one's place."""
    return next((known for known in _experts_meshes if known == mesh), None)


def holds_experts(value: object) -> bool:
    """Whether it is a DTensor on an experts' mesh, or on a larger one that FSDP2 has made of it."""
    if (mesh := _mesh(value)) is None or mesh.ndim == 1:
        return mesh in _experts_meshes
    names = (name for known in _experts_meshes for name in known.mesh_dim_names or ())
    return any(name in (mesh.mesh_dim_names or ()) for name in names)


def _by_mesh(tensors: Sequence[Tensor]) -> dict[DeviceMesh | None, list[int]]:
    """The positions of each mesh's tensors. Plain ones are first: the others' results are reduced
    over ranks, and a loss scaler's flag must be set by then."""
    positions: dict[DeviceMesh | None, list[int]] = defaultdict(list, {None: []})
    for at, tensor in enumerate(tensors):
        positions[_mesh(tensor)].append(at)
    return {mesh: found for mesh, found in positions.items() if found}


def _for_each_mesh(call: Call, *args: Any, **kwargs: Any) -> Any:
    """Element i of each list belongs with element i of the first one."""
    if not isinstance(args[0], list | tuple) or len(parts := _by_mesh(args[0])) == 1:
        return call(*args, **kwargs)

    def part_of(arg: Any, mesh: DeviceMesh | None) -> Any:
        if isinstance(arg, list | tuple) and len(arg) == len(args[0]):
            return [arg[at] for at in parts[mesh]]
        return arg.full_tensor() if _mesh(arg) not in (None, mesh) else arg

    results: dict[int, Tensor] = {}
    for mesh, positions in parts.items():
        result = call(*(part_of(arg, mesh) for arg in args), **kwargs)
        results.update(zip(positions, result or (), strict=False))
    return [results[at] for at in range(len(results))] or None


def _stack(call: Call, tensors: list[Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Stacks the norms of several meshes' gradients as a plain tensor, equal on all ranks."""
    if tensors[0].dim() or len(parts := _by_mesh(tensors)) == 1:
        return call(tensors, *args, **kwargs)
    whole: dict[int, Tensor] = {}
    for mesh, positions in parts.items():
        stacked = call([tensors[at] for at in positions])
        whole.update(zip(positions, stacked.full_tensor() if mesh else stacked, strict=True))
    return call([whole[at] for at in range(len(tensors))], *args, **kwargs)


def _cat(call: Call, tensors: list[Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Gathering here would hide a copy of all experts, and a collective, so it names the remedy."""
    try:
        return call(tensors, *args, **kwargs)
    except RuntimeError as error:
        if not (None in _by_mesh(tensors) and any(map(holds_experts, tensors))):
            raise
        raise MoECommError(
            "torch.cat was given sharded experts beside plain tensors, as by parameters_to_vector "
            "or LBFGS. Take to_local() of the experts' for this rank's part, or get whole weights "
            "from moe_comm.named_full_tensors."
        ) from error


def _fill_randomly(call: Call, tensor: DTensor, *args: Any, **kwargs: Any) -> Tensor:
    """On a CPU, DTensor has every rank draw the same values. Here each expert has its own seed."""
    mesh, part = tensor.device_mesh, tensor.to_local()
    if not (part.is_cpu and mesh in _experts_meshes and tensor.placements == (Shard(0),)):
        return call(tensor, *args, **kwargs)
    seed = int(torch.randint(2**40, (), device="cpu", generator=kwargs.pop("generator", None)))
    first = mesh.get_local_rank() * ceil_div(len(tensor), mesh.size())
    for number, expert in enumerate(part, first):
        call(expert, *args, **kwargs, generator=torch.Generator().manual_seed(seed + number))
    return tensor


def _as_number(call: Call, tensor: DTensor) -> Any:
    """DTensor's `item()` of a norm is this rank's alone, and Adafactor scales its steps by it.

    Only within a step are all ranks sure to ask for it.
    """
    if in_a_step.get() and holds_experts(tensor):
        return tensor.full_tensor().item()
    return call(tensor)


def _norm(call: Call, tensor: DTensor, *args: Any, **kwargs: Any) -> Tensor:
    """Adafactor squares a norm over the experts in place, which DTensor refuses of a part."""
    norm = call(tensor, *args, **kwargs)
    if not (in_a_step.get() and holds_experts(tensor)):
        return norm
    places = [Replicate() if place.is_partial() else place for place in norm.placements]
    return norm.redistribute(placements=places)


@cache
def _install() -> None:
    aten = torch.ops.aten
    for operator in private_api.aten_operators(_LIST_OPERATORS):
        private_api.wrap_dtensor_operator(operator, _for_each_mesh)
    private_api.wrap_dtensor_operator(aten.stack.default, _stack)
    private_api.wrap_dtensor_operator(aten.cat.default, _cat)
    private_api.wrap_dtensor_operator(aten._local_scalar_dense.default, _as_number)
    private_api.wrap_dtensor_operator(aten.linalg_vector_norm.default, _norm)
    for operator in aten.normal_.default, aten.uniform_.default:
        private_api.wrap_dtensor_operator(operator, _fill_randomly)


def enable_for(mesh: DeviceMesh) -> None:
    """Called when a process first has sharded experts. Until then DTensor is left alone."""
    _experts_meshes.add(mesh)
    _install()
