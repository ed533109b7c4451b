"""Importing this gives Transformers the name `"moe_comm"` for two of its own settings.

As `experts_implementation` it runs a model's experts on our operator. As the `ep_implementation` of
a `DistributedConfig`, which Transformers has from 5.27 on, it also sends the tokens.
"""

from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from transformers.integrations.moe import ExpertsInterface

from moe_comm.nn.balance.slots import attach_slots
from moe_comm.nn.hf import private_api
from moe_comm.nn.hf.architectures import OURS, runs_its_own
from moe_comm.nn.hf.experts import ParallelForward
from moe_comm.utils.private_api import run_while_tracing

_FORWARD = "_moe_comm_forward"


@run_while_tracing
def _prepare(module: Any, mesh: DeviceMesh | None) -> None:
    """At the first call, when a module has its final weights."""
    if _FORWARD not in vars(module):
        own = runs_its_own(type(module).__name__, module, None)
        experts = module.num_experts * (1 if mesh is None else mesh.size())
        slots = attach_slots(module, mesh, experts, module.down_proj.device)
        setattr(module, _FORWARD, ParallelForward(module, slots, False, own))


def _on_this_rank(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    _prepare(module, None)
    if private_api.is_expert_parallel(module):  # Another rank's expert has the id past the last.
        top_k_index = top_k_index.masked_fill(top_k_index == module.num_experts, -1)
    return getattr(module, _FORWARD)(hidden_states, top_k_index, top_k_weights)


class _ExpertParallel:
    """An `EPImplementation`. Ranks that hold the same batch each send a slice of it."""

    def __init__(self, experts: Any, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh) -> None:
        self._experts, self._ep_mesh, self._tp_mesh = experts, ep_mesh, tp_mesh

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        _prepare(self._experts, self._ep_mesh)
        forward, mesh = getattr(self._experts, _FORWARD), self._tp_mesh
        given = hidden_states, top_k_index, top_k_weights
        if mesh.size() == 1:
            return forward(*given)
        wholes = (DTensor.from_local(tensor, mesh) for tensor in given)
        out = forward(*(whole.redistribute(placements=[Shard(0)]).to_local() for whole in wholes))
        size = hidden_states.shape
        return DTensor.from_local(
            out, mesh, [Shard(0)], shape=size, stride=(size[1], 1)
        ).full_tensor()


ExpertsInterface.register(OURS, _on_this_rank)
if (_registry := private_api.expert_parallel_registry()) is not None:
    _registry.register(OURS, _ExpertParallel)
