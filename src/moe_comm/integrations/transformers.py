"""Importing this gives Transformers the name `"moe_comm"` for two of its own settings.

As `experts_implementation` it runs a model's experts on our operator. As the `ep_implementation` of
a `DistributedConfig`, which Transformers has from 5.27 on, it also sends the tokens.
"""

import gc
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from transformers.integrations.moe import ExpertsInterface

from moe_comm.nn.balance.slots import attach_slots, has_slots
from moe_comm.nn.hf import private_api
from moe_comm.nn.hf.architectures import OURS, runs_its_own
from moe_comm.nn.hf.experts import ParallelForward
from moe_comm.utils.private_api import run_while_tracing

_FORWARD = "_moe_comm_forward"
_meshes: "WeakKeyDictionary[Any, DeviceMesh]" = WeakKeyDictionary()  # Of experts that send tokens.


def _prepare(first: Any) -> None:
    """At a model's first call, when its weights are final, gives all its experts their slots.

    Blocks that are compiled one by one then share a graph. Transformers hands us no model, so its
    modules are found through their class.
    """
    if _FORWARD in vars(first):
        return
    kind = type(first)
    alike = (each for each in gc.get_referrers(kind) if type(each) is kind and not has_slots(each))
    for module in {first, *(each for each in alike if vars(each).get("config") is first.config)}:
        own, mesh = runs_its_own(kind.__name__, module, None), _meshes.get(module)
        experts = module.num_experts * (1 if mesh is None else mesh.size())
        slots = attach_slots(module, mesh, experts, module.down_proj.device)
        setattr(module, _FORWARD, ParallelForward(module, slots, False, own))


def _prepared(module: Any) -> ParallelForward:
    run_while_tracing(_prepare, module)
    return getattr(module, _FORWARD)


def _on_this_rank(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    if private_api.is_expert_parallel(module):  # Another rank's expert has the id past the last.
        top_k_index = top_k_index.masked_fill(top_k_index == module.num_experts, -1)
    return _prepared(module)(hidden_states, top_k_index, top_k_weights)


class _ExpertParallel:
    """An `EPImplementation`. Ranks that hold the same batch each send a slice of it."""

    def __init__(self, experts: Any, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh) -> None:
        self._experts, self._tp_mesh = experts, tp_mesh
        _meshes[experts] = ep_mesh

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        forward, mesh = _prepared(self._experts), self._tp_mesh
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
