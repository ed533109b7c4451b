"""The experts of an `MoELayer`. Each kind takes a batch's `(tokens, counts)`."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from moe_comm.nn.balance.slots import slots_of
from moe_comm.nn.grouped_mm import grouped_mm
from moe_comm.nn.sharding import Sharding, depending_on, local, moved, per_expert_tensors
from moe_comm.runtime.experts.forward import Weights


def swiglu(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, dim=-1)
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
        self, tokens: Tensor, counts: Tensor | Callable[[Tensor, Weights], Tensor]
    ) -> Tensor:
        """A layer passes its tokens, and in place of `counts` a function that does all the work.

        It calls this module for the weights, since FSDP2 gathers them only for such a call.
        """
        slots = slots_of(self)
        weights = Weights(slots.weight(self, self.gate_up_proj), slots.weight(self, self.down_proj))
        if not isinstance(counts, Tensor):
            return counts(tokens, weights)
        ends = counts.cumsum(0, dtype=torch.int32)
        inner = swiglu(grouped_mm(tokens, weights.gate_up.mT, ends))
        return grouped_mm(inner, weights.down.mT, ends)


class OwnExperts(nn.Module):
    """Shards a user's module, and shows its `forward` this rank's part as plain tensors."""

    def __init__(self, module: nn.Module, sharding: Sharding, device: torch.device) -> None:
        super().__init__()
        sharding.mark(self)
        for part in module.modules():
            sharding.shard(part, device)
        self.module = moved(module, device)

    def forward(self, tokens: Tensor, counts: Tensor, **quantised: Tensor | None) -> Tensor:
        slots, wholes = slots_of(self), {}
        parameters = {name: slots.weight(self, p) for name, p in self.module.named_parameters()}
        if slots.sharding.mesh is not None:
            wholes = per_expert_tensors(self.module, slots.sharding.experts, True)
        parts = {name: slots.rows(whole) for name, whole in wholes.items()}
        state = parameters | parts
        y = torch.func.functional_call(self.module, state, (tokens, counts), quantised)
        for name, part in parts.items():
            # `forward` may have changed a copy, or have assigned to a view.
            if slots.replicated or slots.moved or state[name] is not part:
                slots.store_rows(wholes[name], state[name])
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return y
        # Experts that had no rows may be unused, and data parallelism needs all their gradients.
        return depending_on(y, parameters.values())


class SharedExperts(nn.Module):
    def __init__(self, hidden: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.gate_up_proj = nn.Linear(hidden, 2 * width, bias=False, dtype=dtype, device=device)
        self.down_proj = nn.Linear(width, hidden, bias=False, dtype=dtype, device=device)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(swiglu(self.gate_up_proj(x)))
