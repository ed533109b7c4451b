"""Other implementations of an `MoELayer`, on its own router and weights."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import harness
import rivals
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.nn.functional import all_to_all_single

from moe_comm.nn.sharding import local

Layer = Callable[[Tensor], Tensor]


def transformers_block(options: argparse.Namespace, layer: Any) -> nn.Module:
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

    config = Qwen3MoeConfig(
        hidden_size=options.hidden,
        moe_intermediate_size=options.width,
        num_experts=options.experts,
        num_experts_per_tok=options.top_k,
        norm_topk_prob=True,
        experts_implementation="grouped_mm",
    )
    with torch.device("meta"):
        block = Qwen3MoeSparseMoeBlock(config)
    block.gate.weight = layer.router.weight
    block.experts.gate_up_proj = layer.experts.gate_up_proj
    block.experts.down_proj = layer.experts.down_proj
    return block


def liger(layer: Any) -> Layer:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    def run(x: Tensor) -> Tensor:
        ids, weights, _ = layer.router(x[0])
        experts = layer.experts.gate_up_proj, layer.experts.down_proj
        return LigerFusedMoEFunction.apply(x[0], *experts, ids.int(), weights)[None]

    return run


class Sonic(nn.Module):
    """SonicMoE, on a copy of the weights in the order that it prefers. It tunes itself."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        gate_up = layer.experts.gate_up_proj.detach().unflatten(1, (2, -1)).transpose(1, 2)
        self.router, self.top_k = layer.router.weight, layer.top_k
        self.gate_up, self.down = nn.Parameter(gate_up.flatten(1, 2)), layer.experts.down_proj

    def forward(self, x: Tensor) -> Tensor:
        from sonicmoe import moe_TC_softmax_topk_layer

        experts = self.gate_up.permute(1, 2, 0), None, self.down.permute(1, 2, 0), None
        stream = torch.cuda.current_stream().cuda_stream
        out = moe_TC_softmax_topk_layer(x.flatten(0, 1), self.router, *experts, self.top_k, stream)
        return out[0].view_as(x)


def all_to_all(layer: Any) -> Layer:
    """The usual one: sort by expert, exchange, sort again, two GEMMs, and the same way back."""
    ranks = dist.get_world_size()

    def exchange(rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        return all_to_all_single(rows.new_empty(sum(received), rows.shape[1]), rows, received, sent)

    def run(x: Tensor) -> Tensor:
        ids, weights, _ = layer.router(x[0])
        order, mine = ids.flatten().argsort(), ids.flatten().bincount(minlength=layer.num_experts)
        dist.all_to_all_single(theirs := torch.empty_like(mine), mine)
        sent, received = (counts.view(ranks, -1).sum(1).tolist() for counts in (mine, theirs))
        by_expert = (torch.repeat_interleave(theirs) % len(layer.local_experts)).argsort()
        rows = exchange(x[0][order // layer.top_k], sent, received)[by_expert]
        ends = theirs.view(ranks, -1).sum(0).cumsum(0, dtype=torch.int32)
        gate, up = F.grouped_mm(rows, local(layer.experts.gate_up_proj).mT, offs=ends).chunk(2, 1)
        rows = F.grouped_mm(F.silu(gate) * up, local(layer.experts.down_proj).mT, offs=ends)
        rows = exchange(rows[by_expert.argsort()], received, sent)[order.argsort()]
        return (rows.view(*ids.shape, -1) * weights.to(x.dtype)[:, :, None]).sum(1)[None]

    return run


class _Pair(torch.autograd.Function):
    """A linear map, given with its transpose. Both take and return tuples."""

    @staticmethod
    def forward(ctx: Any, there: Any, back: Any, *tensors: Tensor) -> Any:
        ctx.back = back
        return there(*tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, None, *ctx.back(*(grad.contiguous() for grad in grads))


@torch.compile
def _gathered(tokens: Tensor, sources: Tensor) -> tuple[Tensor]:
    return (tokens[sources],)


@torch.compile
def _summed(rows: Tensor, places: Tensor) -> tuple[Tensor]:
    """A token's rows. An unused slot has the place -1."""
    # As a reduction over an axis, it would compile to a far slower kernel.
    terms = [rows[own.clamp(min=0)].float().where(own[:, None] >= 0, 0) for own in places.unbind(1)]
    return (sum(terms[1:], terms[0]).to(rows.dtype),)


@torch.compile
def _weighted_swiglu(both: Tensor, weights: Tensor) -> Tensor:
    gate, up = both.float().chunk(2, 1)
    return (F.silu(gate) * up * weights[:, None]).to(both.dtype)


def on_deep_ep(layer: Any, sms: int, x: Tensor) -> Layer:
    """DeepEP's normal mode, a permute and PyTorch's grouped GEMMs, as Megatron arranges them.

    The permute, its inverse and the activation are compiled, and none uses atomics. DeepEP gets the
    chunk sizes that are fastest for `x`.
    """
    mode, experts = rivals.NormalMode(rivals.real_deep_ep()), layer.num_experts
    harness.cleanups.append(mode.buffer.destroy)
    with torch.no_grad():
        ids, weights, _ = layer.router(x[0])
        example = partial(mode.dispatch, x[0], ids, weights, experts)
        there = (best := mode.at_its_best(example, sms)).keywords["config"]
        arrived, *_, handle, _ = best()
        back = mode.at_its_best(partial(mode.combine, arrived, handle), sms).keywords["config"]

    def run(x: Tensor) -> Tensor:
        (ids, weights, _), state = layer.router(x[0]), dict[str, Any]()

        def dispatch(x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
            found = mode.dispatch(x, ids, weights, experts, there)
            state.update(ids=found[1], counts=found[3], handle=found[4])
            return found[0], found[2]

        def combine(y: Tensor, weights: Tensor | None = None) -> tuple[Tensor, ...]:
            sums = mode.buffer.combine(y, state["handle"], weights, config=back)
            return sums[: 1 + (weights is not None)]

        def dispatch_again(grad: Tensor) -> tuple[Tensor]:
            return mode.buffer.dispatch(grad, handle=state["handle"], config=there)[:1]

        tokens, weights = _Pair.apply(dispatch, combine, x[0], weights)
        slots, rows = state["ids"].flatten(), sum(state["counts"])
        # Sorted as bytes, the unused slots' -1 comes last.
        order = slots.to(torch.uint8).argsort(stable=True)[:rows]
        places = torch.full_like(slots, -1).scatter_(0, order, torch.arange(rows, device=x.device))
        ends = torch.tensor(state["counts"]).cumsum(0).int().to(x.device, non_blocking=True)
        permute = partial(_gathered, sources=order // layer.top_k)
        unpermute = partial(_summed, places=places.view(-1, layer.top_k))
        (batch,) = _Pair.apply(permute, unpermute, tokens)
        both = F.grouped_mm(batch, local(layer.experts.gate_up_proj).mT, offs=ends)
        inner = _weighted_swiglu(both, weights.flatten().gather(0, order))
        y = F.grouped_mm(inner, local(layer.experts.down_proj).mT, offs=ends)
        return _Pair.apply(combine, dispatch_again, *_Pair.apply(unpermute, permute, y))[0][None]

    return run
