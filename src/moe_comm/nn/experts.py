"""The experts of an `MoELayer`. Each kind takes a batch's `(tokens, counts)`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from moe_comm import stored
from moe_comm.errors import MoECommError
from moe_comm.formats.config import DTYPES
from moe_comm.formats.experts import Activation
from moe_comm.nn.balance.replicas import SlotWeights
from moe_comm.nn.balance.slots import slots_of
from moe_comm.nn.quantised import is_quantised, operator_weights, project
from moe_comm.nn.routed import RoutedCall
from moe_comm.nn.sharding import Sharding, local, moved, with_all_gradients
from moe_comm.utils import private_api


def swiglu(pre_activation: Tensor) -> Tensor:
    gate, up = pre_activation.chunk(2, dim=-1)
    return F.silu(gate) * up


def _local_indices(parameter: Tensor, dim: int) -> Tensor:
    """The indices along `dim` that this rank holds. It involves no other rank."""
    indices = torch.arange(parameter.shape[dim], device=local(parameter).device)
    if not isinstance(parameter, DTensor):
        return indices
    places = [p if getattr(p, "dim", None) == dim else Replicate() for p in parameter.placements]
    shaped = indices.view([-1 if axis == dim else 1 for axis in range(parameter.dim())])
    spread = distribute_tensor(shaped, parameter.device_mesh, places, src_data_rank=None)
    return spread.to_local().flatten()


@stored.private
class SwiGLUExperts(nn.Module):
    def __init__(
        self, hidden: int, width: int, sharding: Sharding, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__()
        sharding.mark(self)
        self.gate_up_proj, self.down_proj = (
            sharding.parameter(torch.empty(len(sharding.held), *size, dtype=dtype, device=device))
            for size in ((2 * width, hidden), (hidden, width))
        )
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """As `nn.Linear`'s. With one seed on all ranks, the values do not depend on R."""
        if is_quantised(self):
            raise MoECommError(
                "these experts are quantised, and so cannot be initialised. Load their state, or "
                "call reset_parameters before quantize_experts."
            )
        for parameter in self.gate_up_proj, self.down_proj:
            seed, part = int(torch.randint(2**40, (), device="cpu")), local(parameter)
            if part.is_meta:
                continue
            numbers, rows, cols = (_local_indices(parameter, dim) for dim in range(3))
            generator, bound = torch.Generator(part.device), parameter.shape[2] ** -0.5
            whole = part.new_empty(parameter.shape[1:], dtype=torch.float32)
            for number, expert in zip(numbers.tolist(), part, strict=True):
                whole.uniform_(-bound, bound, generator=generator.manual_seed(seed + number))
                expert.copy_(whole[rows][:, cols])

    def forward(
        self,
        tokens: Tensor,
        counts: Tensor | None = None,
        replicas: SlotWeights | None = None,
        *,
        call: RoutedCall | None = None,
    ) -> Tensor:
        """Given a `call` and no `counts`, it sends the layer's own tokens by the fused route.

        The layer calls this module for that, since FSDP2 gathers the weights only for such a call.
        """
        held = call.slot_weights if call is not None else replicas or slots_of(self).own
        if call is not None:
            return call.fused(tokens, operator_weights(self, held), Activation(), transposed=False)
        if counts is None:
            raise TypeError("counts is missing. Pass the number of rows of each expert.")
        ends = counts.cumsum(0, dtype=torch.int32)
        inner = swiglu(project(self, held, "gate_up_proj", tokens, ends, False))
        return project(self, held, "down_proj", inner, ends, False)


@stored.private
class OwnExperts(nn.Module):
    """Shards a user's module, and shows its `forward` this rank's part as plain tensors."""

    def __init__(self, module: nn.Module, sharding: Sharding, device: torch.device) -> None:
        super().__init__()
        sharding.mark(self)
        for part in module.modules():
            sharding.shard(part, device)
        self.module = moved(module, device)

    def forward(
        self,
        tokens: Tensor,
        counts: Tensor,
        replicas: SlotWeights | None = None,
        dtype: torch.dtype | None = None,
        **quantised: Tensor | None,
    ) -> Tensor:
        """Floating parameters are cast to `dtype`, if there is one."""
        slots = slots_of(self)
        weights, wholes = replicas or slots.own, slots.buffers(self.module)
        parameters = {
            name: weights.weight(self, f"module.{name}", value)
            for name, value in self.module.named_parameters()
        }
        for name, value in parameters.items() if dtype is not None else ():
            parameters[name] = value.to(dtype) if value.dtype in DTYPES else value
        parts = {name: weights.rows(whole) for name, whole in wholes.items()}
        state, versions = parameters | parts, {}
        if slots.redundant and not torch.compiler.is_compiling():
            with torch.inference_mode(False):  # Which has no versions.
                state |= (parts := {name: part.clone() for name, part in parts.items()})
            versions = {name: private_api.version_of(part) for name, part in parts.items()}

        def compute(given: dict[str, Tensor]) -> Tensor:
            state.update(given)
            return torch.func.functional_call(self.module, state, (tokens, counts), quantised)

        # Experts that have no rows may be unused, and data parallelism needs all their gradients.
        y = with_all_gradients(compute, {} if torch.compiler.is_compiling() else parameters)
        for name, part in parts.items():
            replaced = state[name] is not part
            if versions and (replaced or private_api.version_of(part) != versions[name]):
                raise MoECommError(
                    f"the experts' forward changes {name}, and a replica's changes would be lost. "
                    "Leave out redundant_experts, or update it outside the forward pass."
                )
            if replaced:
                slots.sharding.part(wholes[name].detach()).copy_(state[name].detach())
        return y


@stored.private
class SharedExperts(nn.Module):
    def __init__(self, hidden: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.gate_up_proj = nn.Linear(hidden, 2 * width, bias=False, dtype=dtype, device=device)
        self.down_proj = nn.Linear(width, hidden, bias=False, dtype=dtype, device=device)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(swiglu(self.gate_up_proj(x)))
