"""Other implementations of an `MoELayer`, on its own router and weights."""

import argparse
from collections.abc import Callable
from typing import Any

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
