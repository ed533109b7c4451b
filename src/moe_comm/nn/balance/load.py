"""The public calls that read the layers' load and act on it."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from moe_comm.cluster.group import Group
from moe_comm.nn.balance import planner
from moe_comm.nn.balance.slots import Slots, has_slots, slots_of
from moe_comm.runtime.placement import node_of_ranks
from moe_comm.utils import checks
from moe_comm.utils.device import refuse_in_capture

_BIASES = "e_score_correction_bias", "expert_bias"
# The 16-bit memory of each bias that has been widened, which a CUDA graph may still read.
_narrow = WeakIdKeyDictionary()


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
    experts: nn.Module
    slots: Slots


def _experts(model: nn.Module) -> dict[str, _Layer]:
    checks.module("model", model)
    return {path: _Layer(m, slots_of(m)) for path, m in model.named_modules() if has_slots(m)}


def _layers(model: nn.Module, group: Group) -> dict[str, _Layer]:
    """By the name of the module around the experts. Raises unless every rank has the same."""
    found = {
        path.split(".base_layer")[0].rpartition(".")[0]: layer
        for path, layer in _experts(model).items()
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


def rebalance(
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    group: "dist.ProcessGroup | None" = None,
) -> dict[str, ExpertLoad]:
    """Chooses each layer's replicas for decoding by its load, and resets that.

    They serve within `frozen_weights` and `generate`. Every rank of `group` calls it. No parameter
    changes, so `optimizer` is left as it is. Returns what `expert_load` would have.
    """
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer is a {type(optimizer).__name__}. Pass a torch.optim.Optimizer.")
    layers = _layers(model, ranks := Group(group))
    spread = [slots for _, slots in layers.values() if slots.sharding.mesh is not None]
    if spread and not any(slots.redundant for slots in spread):
        raise ValueError(
            "model has no spare slots, so rebalance has nowhere to put replicas. Pass "
            f"redundant_experts={spread[0].sharding.ranks} or more to MoELayer or parallelize. To "
            "read and reset the load, call expert_load(model, reset=True)."
        )
    loads = _loads(layers, ranks, True)
    for (module, slots), load in zip(layers.values(), loads.values(), strict=True):
        if slots.redundant and load.per_expert.any():
            # Groups that hold the same experts must agree, and their nodes may differ.
            node_of = ranks.gather(node_of_ranks(slots.engine()))[0]
            if (table := planner.plan(slots.table, load.per_expert, node_of)) != slots.table:
                slots.place(module, table)
    return loads


@contextmanager
def frozen_weights(model: nn.Module) -> Iterator[None]:
    """A scope in which the caller does not change the experts' weights. Every rank enters it.

    The replicas that `rebalance` has chosen are copied once, and serve every call without
    gradients. A graph that is captured within it uses them in any such scope, and otherwise the
    experts' own rows. `capacity_factor` drops nothing in it.
    """
    layers = [*_experts(model).values()]
    for _, slots in layers:
        if slots.redundant and not slots.frozen:
            refuse_in_capture(slots.routed.device, "frozen_weights", "Capture within it.")
    for _, slots in layers:
        slots.frozen += 1
    try:
        for module, slots in layers:
            if slots.frozen == 1:
                slots.keep_replicas(module)
        yield
    finally:
        for _, slots in layers:
            slots.frozen -= 1
            if not slots.frozen and slots.kept is not None:
                slots.kept.release()


def _bias(model: nn.Module, name: str, experts: int) -> Tensor | None:
    """What a layer's router adds to its scores to choose experts: ours, or that of Transformers."""
    layer = model.get_submodule(name)
    for key, value in (*layer.named_buffers(), *layer.named_parameters()):
        # A parameter named `router.bias` is that of a linear layer, which an optimizer trains.
        ours = key.endswith("router.bias") and not value.requires_grad
        if value.numel() == experts and (ours or key.endswith(_BIASES)):
            return value
    return None


def _widen(name: str, bias: Tensor) -> None:
    """An update of 0.001 would be lost in a 16-bit bias of 0.25 or more."""
    if isinstance(bias, DTensor):
        raise ValueError(
            f"the router bias of {name!r} is {bias.dtype}, too coarse for its updates, and is "
            "sharded. Convert it to float32 first, or leave it out of fully_shard."
        )
    _narrow[bias] = bias.data
    bias.data, bias.grad = bias.data.float(), None


@torch.no_grad()
def update_router_bias(
    model: nn.Module, rate: float = 1e-3, *, group: "dist.ProcessGroup | None" = None
) -> None:
    """Balances without a loss, as DeepSeek-V3 does. Every rank calls it after an optimizer step.

    An expert that got fewer tokens than the mean, in training since the last call and on all
    ranks, has its router bias raised by `rate`. One that got more has it lowered. A 16-bit bias
    becomes float32.
    """
    rate, layers = checks.positive("rate", rate), _layers(model, ranks := Group(group))
    found = [(n, _bias(model, n, s.sharding.experts), s) for n, (_, s) in layers.items()]
    if not (biases := [(name, bias, slots) for name, bias, slots in found if bias is not None]):
        raise ValueError("model has no router with a bias. Give its layers a SigmoidRouter.")
    for name, bias, _ in biases:
        if bias.itemsize < 4:
            _widen(name, bias)
    totals = _summed([slots.asked[1] - slots.at_update for _, _, slots in biases], ranks)
    for (_, bias, slots), counts in zip(biases, totals, strict=True):
        signs = (counts.sum() - counts * len(counts)).sign().to(bias.device, bias.dtype)
        signs = signs.view(bias.shape)
        if isinstance(bias, DTensor):
            signs = distribute_tensor(signs, bias.device_mesh, bias.placements, src_data_rank=None)
        bias += rate * signs
        if bias in _narrow:
            _narrow[bias].copy_(bias)
        slots.at_update.copy_(slots.asked[1])
