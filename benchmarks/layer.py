"""An MoE layer at Qwen3-30B-A3B's shape: the time and peak memory of its two passes.

On one rank it is compared with Transformers' grouped-GEMM experts. The share that is not GEMM is
what remains after the time of the same grouped GEMMs alone, run on all ranks at once.
"""

import argparse
import statistics
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import harness
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import Record
from torch import Tensor, nn
from torch._dynamo.exc import TorchDynamoException

from moe_comm import MoELayer
from moe_comm.nn.sharding import local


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


def median_time(call: harness.Call) -> float:
    return statistics.median(harness.wall_times(call, calls=10, samples=5))


def gemm_times(layer: Any, x: Tensor) -> tuple[float, float]:
    """Of the forward pass's two GEMMs, and of all six."""
    counts = layer.router(x)[0].flatten().bincount(minlength=layer.num_experts).cpu()
    dist.all_reduce(counts)
    ends = counts[layer.local_experts].cumsum(0).int().cuda()
    weights = [local(parameter).detach() for parameter in layer.experts.parameters()]
    sides = [[x.new_empty(int(ends[-1]), n).normal_() for n in w.shape[1:]] for w in weights]

    def run(backward: bool) -> None:
        for weight, (grad, rows) in zip(weights, sides, strict=True):
            F.grouped_mm(rows, weight.mT, offs=ends)
            if backward:
                F.grouped_mm(grad, weight, offs=ends)
                F.grouped_mm(grad.T, rows, offs=ends)

    return median_time(lambda: run(False)), median_time(lambda: run(True))


def measure(
    name: str,
    module: Callable[[Tensor], Tensor],
    layer: nn.Module,
    x: Tensor,
    gemms: tuple[float, float],
) -> Record:
    direction = torch.randn_like(x)

    def both() -> None:
        layer.zero_grad()
        x.grad = None
        module(x).backward(direction)

    for _ in range(3):
        both()
    forward, total = median_time(lambda: module(x)), median_time(both)
    layer.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    both()
    return harness.report(
        tokens=x.shape[1],
        layer=name,
        forward_us=round(forward),
        both_us=round(total),
        peak_mib=round(max(harness.everyone(torch.cuda.max_memory_allocated())) / 2**20),
        forward_not_gemm=1 - gemms[0] / forward,
        both_not_gemm=1 - gemms[1] / total,
    )


def run(options: argparse.Namespace) -> list[Record]:
    torch.manual_seed(0)
    layer = MoELayer(
        options.hidden,
        options.width,
        options.experts,
        options.top_k,
        dtype=torch.bfloat16,
        max_tokens=max(options.tokens),
        ranks_per_node=options.ranks_per_node,
    )
    modules: dict[str, Any] = {"moe_comm": layer}
    if dist.get_world_size() == 1 and find_spec("transformers"):
        modules["transformers"] = transformers_block(options, layer)
    for name, module in list(modules.items()):
        modules[f"{name} compiled"] = torch.compile(module, fullgraph=True, dynamic=True)
    torch.manual_seed(1 + dist.get_rank())
    records = []
    for tokens in options.tokens:
        x = torch.randn(1, tokens, options.hidden, dtype=torch.bfloat16, device="cuda")
        gemms, expected = gemm_times(layer, x[0]), layer(x.requires_grad_()).detach().float()
        for name, module in modules.items():
            try:
                # Rounding in a router changes the experts of a few tokens.
                harness.require_close(module(x).detach(), expected, 0.2)
                records.append(measure(name, module, layer, x, gemms))
            except TorchDynamoException as error:
                records.append(harness.report(tokens=tokens, layer=name, failed=str(error)[:400]))
    (dispatcher,) = layer._pool.dispatchers.values()
    return [*records, harness.report(heap_mib=dispatcher.heap_bytes / 2**20)]


def arguments() -> argparse.ArgumentParser:
    parser = harness.parser(__doc__, ranks=1)
    parser.set_defaults(hidden=2048)
    parser.add_argument("--tokens", type=int, nargs="+", default=[4096, 16384], help="a rank")
    parser.add_argument("--experts", type=int, default=128, help="in all")
    parser.add_argument("--width", type=int, default=768, help="of an expert")
    parser.add_argument("--top-k", type=int, default=8, help="experts for a token")
    return parser


if __name__ == "__main__":
    harness.main(run, arguments().parse_args())
