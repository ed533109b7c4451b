"""What spare slots gain, with each batch choosing its own replicas.

By default it plays the real routing of four of Granite's layers, on experts of Qwen3-30B-A3B's
size. A batch is four of the eight texts, of which each rank has all 4,096 tokens. The first batch
is timed. With --broad, each of rank 0's experts is busier than the others.

For ranks that share a GPU, give each its part of it:
CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=12 python balance.py
CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=50 python balance.py --broad 512 --ranks 2 --spares 1 16 80
"""

import argparse
import statistics
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import harness
import torch
import torch.distributed as dist
from harness import Record
from torch import Tensor

import moe_comm
from moe_comm.cli.workload import EXPERTS, TOP_K

DATA = Path(__file__).parent / "data" / "granite-layers.pt"
TOKENS = 4096
BROAD_SKEW = 1.4  # Rank 0's load over the mean.


def new_layer(options: argparse.Namespace, spares: int) -> Any:
    torch.manual_seed(0)
    sizes = options.hidden, options.width, options.broad or EXPERTS, TOP_K
    return moe_comm.MoELayer(
        *sizes,
        router=harness.Recorded(),
        redundant_experts=spares * dist.get_world_size(),
        dtype=torch.bfloat16,
        max_tokens=max(options.tokens) if options.broad else TOKENS,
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
    for backward in False, True:
        calls = [partial(step, *case, backward) for case in cases.values()]
        turns = options.turns if backward else 2
        samples = [[harness.wall_times(call, 8, 4) for call in calls] for _ in range(turns)]
        for name, call, *own in zip(cases, calls, *samples, strict=True):
            found[name].append(round(statistics.median(chain(*own))))
            if options.profile and backward:
                harness.show_profile(call, 3)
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
    samples = [[harness.wall_times(graph.replay, 8, 2) for graph in graphs] for _ in range(3)]
    for _, expected, out in outs:
        harness.require_close(out, expected, 1e-6)
    medians = (round(statistics.median(chain(*own))) for own in zip(*samples, strict=True))
    return dict(zip(cases, medians, strict=True))


def compare(
    options: argparse.Namespace, layers: dict[int, Any], ids: Tensor, timed: bool, **labels: int
) -> list[Record]:
    """A record for each number of spare slots. `layers` has one with none too."""
    x = torch.randn(len(ids), options.hidden, dtype=torch.bfloat16, device=ids.device)
    expected, before = load_of(layers[0], x.requires_grad_(), ids)
    cases = {str(spares): (layer, ids) for spares, layer in layers.items()}
    loads = {spares: load_of(layers[spares], x, ids) for spares in options.spares}
    for out, _ in loads.values():
        harness.require_close(out, expected.float(), 0.01)
    if timed:
        cases["uniform"] = (
            layers[0],
            harness.uniform_routing(len(x), layers[0].num_experts, TOP_K)[0],
        )
        eager, graphs = times(options, x, **cases), {} if options.broad else graph_times(x, **cases)
    records = []
    for spares, (_, after) in loads.items():
        found: Record = {"spares": spares, "before": before, "after": after}
        if timed:
            names = {"uniform_us": "uniform", "before_us": "0", "after_us": str(spares)}
            found |= {key: eager[name] for key, name in names.items()}
            found["graph"] = {key: graphs[name] for key, name in names.items() if graphs}
        records.append(harness.report(**labels, **found))
    return records


def broad_routing(tokens: int, experts: int) -> Tensor:
    ranks, chances = dist.get_world_size(), torch.ones(experts).cuda()
    chances[: experts // ranks] = BROAD_SKEW * (ranks - 1) / (ranks - BROAD_SKEW)
    return chances.expand(tokens, -1).multinomial(TOP_K)


def run(options: argparse.Namespace) -> list[Record]:
    layers = {spares: new_layer(options, spares) for spares in (0, *options.spares)}
    torch.manual_seed(1 + dist.get_rank())
    records: list[Record] = []
    if options.broad:
        for tokens in options.tokens:
            ids = broad_routing(tokens, options.broad)
            records += compare(options, layers, ids, True, tokens=tokens)
        return records
    recorded, order = torch.load(DATA), torch.randperm(TOKENS)
    for batch in range(options.batches):
        texts = torch.randperm(8, generator=torch.Generator().manual_seed(batch))[4:]
        for number, ids in zip(recorded["layers"], recorded["topk_idx"], strict=True):
            own = ids[texts].flatten(0, 1)[order].long().cuda()
            records += compare(options, layers, own, batch == 0, batch=batch, layer=number)
    for spares in options.spares:
        summary: Record = {}
        found = [record for record in records if record["spares"] == spares]
        for when in "before", "after":
            ratios = [busiest(record[when]) for record in found]
            summary |= {f"median_{when}": statistics.median(ratios), f"worst_{when}": max(ratios)}
        records.append(harness.report(spares=spares, **summary))
    return records


def arguments() -> argparse.ArgumentParser:
    parser = harness.parser(__doc__)
    parser.set_defaults(hidden=2048)
    parser.add_argument("--width", type=int, default=768, help="of an expert")
    parser.add_argument("--spares", type=int, nargs="+", default=[1], help="slots for each rank")
    parser.add_argument("--turns", type=int, default=6, help="of four samples of both passes")
    parser.add_argument("--batches", type=int, default=12, help="of texts, at random")
    parser.add_argument(
        "--broad", type=int, metavar="EXPERTS", help="in place of Granite's routing"
    )
    parser.add_argument("--tokens", type=int, nargs="+", default=[4096, 32768], help="with --broad")
    return parser


if __name__ == "__main__":
    harness.main(run, arguments().parse_args())
