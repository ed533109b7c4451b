"""The public calls that read the layers' load and act on it."""

import zlib
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard
from torch.optim import Optimizer

from moe_comm.cluster.group import Group
from moe_comm.nn.balance import optimizers, planner
from moe_comm.nn.balance.slots import Slots, has_slots, slots_of
from moe_comm.nn.sharding import per_expert_tensors
from moe_comm.utils import checks


class ExpertLoad(NamedTuple):
    """A layer's (token, slot) pairs from all ranks. The tensors are int64, on the CPU.

    Attributes:
        per_expert: `[E]`, those that the router gave each expert.
        per_rank: `[R]`, those that each rank of the layer's group computed.
        dropped: Those that `capacity_factor` left out.
    """

    per_expert: Tensor
    per_rank: Tensor
    dropped: int


class _Layer(NamedTuple):
    path: str  # Of the experts.
    experts: nn.Module
    slots: Slots


def _layers(model: nn.Module, group: Group) -> dict[str, _Layer]:
    """By the name of the module around the experts. Raises unless every rank has the same."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}. Pass an nn.Module.")
    found = {
        path.split(".base_layer")[0].rpartition(".")[0]: _Layer(path, module, slots_of(module))
        for path, module in model.named_modules()
        if has_slots(module)
    }
    summary = [(name, len(layer.slots.routed), layer.slots.table) for name, layer in found.items()]
    if len({*group.gather(zlib.crc32(repr(summary).encode()))}) > 1:
        raise ValueError(
            "model has other layers or placements on some ranks. Pass as group the ranks that have "
            "the same ones, such as a pipeline stage."
        )
    if not found:
        raise ValueError(
            "model has no sharded experts. Pass one with an MoELayer, or parallelize it."
        )
    return found


def _summed(parts: list[Tensor], group: Group) -> tuple[Tensor, ...]:
    device = parts[0].device if group.backend(parts[0].device) else torch.device("cpu")
    total = torch.cat([part.to(device) for part in parts])
    if group.size > 1:
        dist.all_reduce(total, group=group.handle)
    return total.split([len(part) for part in parts])


@torch.no_grad()
def _loads(layers: dict[str, _Layer], group: Group, reset: bool) -> dict[str, ExpertLoad]:
    every = [layer.slots for layer in layers.values()]
    counts: list[Tensor] = []
    for slots in every:
        counts += slots.asked[0] + slots.asked[1] - slots.at_reset, slots.routed
    totals = [part.cpu() for part in _summed(counts, group)]
    for slots, asked in zip(every if reset else (), counts[::2], strict=False):
        slots.at_reset += asked
        slots.routed.zero_()
    return {
        name: ExpertLoad(
            asked, routed.view(slots.sharding.ranks, -1).sum(1), int(asked.sum() - routed.sum())
        )
        for name, slots, asked, routed in zip(layers, every, totals[::2], totals[1::2], strict=True)
    }


def expert_load(
    model: nn.Module, reset: bool = False, *, group: "dist.ProcessGroup | None" = None
) -> dict[str, ExpertLoad]:
    """Returns each layer's load by its name, since the last reset or `rebalance`.

    Every rank of `group` calls it. That is the default group, unless its ranks have different
    layers. It waits for the GPU; the counting itself does not.
    """
    checks.choice("reset", reset, (False, True))
    return _loads(_layers(model, ranks := Group(group)), ranks, reset)


def _can_move(layer: _Layer) -> bool:
    """LoRA's adapters, and weights that FSDP2 shards or a kernel has packed, keep their order."""
    values = layer.slots.parameters(layer.experts).values()
    plain = all(isinstance(p, DTensor) and p.placements == (Shard(0),) for p in values)
    return plain and layer.slots.movable and ".base_layer" not in layer.path


def rebalance(
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    group: "dist.ProcessGroup | None" = None,
) -> dict[str, ExpertLoad]:
    """Places each layer's experts and fills its spare slots by its load, and resets that.

    Every rank of `group` calls it, between steps. Weights and any gradients move with their
    experts, and so does the state of `optimizer`; that of any other follows at its next step.
    Returns what `expert_load` would have.
    """
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer is a {type(optimizer).__name__}. Pass a torch.optim.Optimizer.")
    # Accelerate's wrapper has no hooks of its own.
    optimizer = getattr(optimizer, "optimizer", optimizer)
    layers = _layers(model, ranks := Group(group))
    for _, module, slots in layers.values():
        for parameter in slots.parameters(module).values() if slots.sharding.mesh else ():
            if optimizer is not None:
                optimizers.require_movable(optimizer, parameter)
    loads = _loads(layers, ranks, True)
    for layer, load in zip(layers.values(), loads.values(), strict=True):
        _, module, slots = layer
        if slots.sharding.mesh is None or not load.per_expert.any():
            continue
        nodes = slots.engine().nodes or [range(slots.sharding.ranks)]
        # Groups that hold the same experts must agree, and their nodes may differ.
        node_of = {rank: number for number, node in enumerate(nodes) for rank in node}
        views = ranks.gather(([node_of[rank] for rank in sorted(node_of)], _can_move(layer)))
        table = planner.plan(slots.table, load.per_expert, views[0][0], all(v[1] for v in views))
        if table != slots.table:
            whole = per_expert_tensors(module, slots.sharding.experts, slots.recurse)
            slots.place(module, table, whole.values())
    if optimizer is not None:
        optimizers.catch_up(optimizer)
    return loads


def _bias(model: nn.Module, name: str, experts: int) -> Any:
    """The buffer that a layer's router adds to its scores: ours, or that of Transformers."""
    for key, value in model.get_submodule(name).named_buffers():
        if value.shape == (experts,) and key.endswith(("router.bias", "e_score_correction_bias")):
            return value
    return None


@torch.no_grad()
def update_router_bias(
    model: nn.Module, rate: float = 1e-3, *, group: "dist.ProcessGroup | None" = None
) -> None:
    """Balances without a loss, as DeepSeek-V3 does. Every rank calls it after an optimizer step.

    An expert that got fewer tokens than the mean, in training since the last call and on all
    ranks, has its router bias raised by `rate`. One that got more has it lowered.
    """
    rate, layers = checks.positive("rate", rate), _layers(model, ranks := Group(group))
    biases = [(_bias(model, n, s.sharding.experts), s) for n, (_, _, s) in layers.items()]
    if not (biases := [(bias, slots) for bias, slots in biases if bias is not None]):
        raise ValueError("model has no router with a bias. Give its layers a SigmoidRouter.")
    totals = _summed([slots.asked[1] - slots.at_update for _, slots in biases], ranks)
    for (bias, slots), counts in zip(biases, totals, strict=True):
        bias += rate * (counts.sum() - counts * len(counts)).sign().to(bias)
        slots.at_update.copy_(slots.asked[1])
