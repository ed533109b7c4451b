"""What `rebalance` gains on the real routing of four of Granite's layers, at that model's shape.

Experts are placed by four of the eight texts, and tested on the other four, of which each rank has
all 4,096 tokens. The first split is timed. For ranks that share a GPU, give each its part of it:
CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=12 python balance.py
"""

import argparse
import statistics
import time
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import harness
import torch
import torch.distributed as dist
from harness import Record
from torch import Tensor, nn

import moe_comm
from moe_comm.cli.workload import EXPERTS, HIDDEN, TOP_K

DATA = Path(__file__).parent / "data" / "granite-layers.pt"


class Recorded(nn.Module):
    """A router that returns what it was last given."""

    def play(self, ids: Tensor) -> None:
        self.ids, self.weights = ids, torch.full_like(ids, 1 / TOP_K, dtype=torch.float32)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.ids, self.weights


def new_layer(options: argparse.Namespace, spares: int) -> Any:
    torch.manual_seed(0)
    sizes = options.hidden, options.width, EXPERTS, TOP_K
    return moe_comm.MoELayer(
        *sizes,
        router=Recorded(),
        redundant_experts=spares * dist.get_world_size(),
        dtype=torch.bfloat16,
        ranks_per_node=options.ranks_per_node,
    )


@torch.no_grad()
def load_of(layer: Any, x: Tensor, ids: Tensor) -> tuple[Tensor, list[int]]:
    moe_comm.expert_load(layer, reset=True)
    layer.router.play(ids)
    return layer(x), moe_comm.expert_load(layer)[""].per_rank.tolist()


def busiest(rows: list[int]) -> float:
    return max(rows) / statistics.mean(rows)


def times(options: argparse.Namespace, x: Tensor, **cases: tuple[Any, Tensor]) -> Record:
    """Of a forward pass; and of both, with copying to replicas and summing their gradients.

    The cases take turns, so that a drift in the GPU's clock falls on all alike.
    """

    def step(layer: Any, ids: Tensor, backward: bool) -> None:
        layer.router.play(ids)
        with torch.set_grad_enabled(backward):
            out = layer(x)
        if backward:
            out.backward(x.detach())
            layer.zero_grad()
            x.grad = None

    found: Record = {name: [] for name in cases}
    for backward, turns in (False, 4), (True, 2):
        calls = [partial(step, *case, backward) for case in cases.values()]
        samples = [[harness.wall_times(call, 8, 3) for call in calls] for _ in range(turns)]
        for name, call, *own in zip(cases, calls, *samples, strict=True):
            found[name].append(round(statistics.median(chain(*own))))
            if options.profile and not backward:
                harness.show_profile(call)
    return found


@torch.no_grad()
def graph_times(x: Tensor, **cases: tuple[Any, Tensor]) -> Record:
    """Of a forward pass in a CUDA graph, which leaves out the host."""
    graphs, outs = [torch.cuda.CUDAGraph() for _ in cases], list[Any]()
    for graph, (layer, ids) in zip(graphs, cases.values(), strict=True):
        layer.router.play(ids)
        layer.capacity = 2 * ids.numel()
        expected = layer(x).float()
        with torch.cuda.graph(graph):
            outs.append((layer.router.weights, expected, layer(x)))  # The graph reads the first.
        layer.capacity = None
    samples = [[harness.wall_times(graph.replay, 8, 3) for graph in graphs] for _ in range(4)]
    for _, expected, out in outs:
        harness.require_close(out, expected, 1e-6)
    medians = (round(statistics.median(chain(*own))) for own in zip(*samples, strict=True))
    return dict(zip(cases, medians, strict=True))


def rebalance(layer: Any, x: Tensor, ids: Tensor) -> float:
    """Returns its milliseconds, with Adam's state."""
    optimizer = torch.optim.AdamW(layer.parameters(), lr=0)
    layer.router.play(ids)
    moe_comm.expert_load(layer, reset=True)
    layer(x).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.cuda.synchronize()
    dist.barrier()
    start = time.perf_counter()
    moe_comm.rebalance(layer, optimizer)
    torch.cuda.synchronize()
    return max(harness.everyone(time.perf_counter() - start)) * 1e3


def run(options: argparse.Namespace) -> list[Record]:
    recorded, plain = torch.load(DATA), new_layer(options, 0)
    torch.manual_seed(1 + dist.get_rank())
    x = torch.randn(4096, options.hidden, dtype=torch.bfloat16).cuda().requires_grad_()
    order, uniform = torch.randperm(len(x)), harness.uniform_routing(len(x), EXPERTS, TOP_K)[0]
    records = []
    for split in range(options.splits):
        texts = torch.randperm(8, generator=torch.Generator().manual_seed(split)).view(2, 4)
        for number, ids in zip(recorded["layers"], recorded["topk_idx"], strict=True):
            seen, unseen = (ids[part].flatten(0, 1)[order].long().cuda() for part in texts)
            layer = new_layer(options, options.spares)
            found: Record = {"rebalance_ms": rebalance(layer, x, seen)}
            (expected, before), (out, after) = (load_of(m, x, unseen) for m in (plain, layer))
            harness.require_close(out, expected.float(), 0.01)
            if split == 0:
                cases = {"uniform_us": (plain, uniform)}
                cases |= {"before_us": (plain, unseen), "after_us": (layer, unseen)}
                found |= times(options, x, **cases) | {"graph": graph_times(x, **cases)}
            records.append(
                harness.report(split=split, layer=number, before=before, after=after, **found)
            )
    summary = {"rebalance_ms": statistics.median(record["rebalance_ms"] for record in records)}
    for when in "before", "after":
        ratios = [busiest(record[when]) for record in records]
        summary |= {f"median_{when}": statistics.median(ratios), f"worst_{when}": max(ratios)}
    return [*records, harness.report(**summary)]


def arguments() -> argparse.ArgumentParser:
    parser = harness.parser(__doc__)
    parser.set_defaults(hidden=HIDDEN)
    parser.add_argument("--width", type=int, default=512, help="of an expert")
    parser.add_argument("--spares", type=int, default=2, help="slots for each rank")
    parser.add_argument("--splits", type=int, default=6, help="of the texts, at random")
    return parser


if __name__ == "__main__":
    harness.main(run, arguments().parse_args())
