"""Round trips with no host sync, in a CUDA graph: each form of dispatch with each form of combine.

All ranks replay a graph of 20 round trips at once. There are no experts in between. For ranks that
share a GPU, give each its part of it:  CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=12 python decode.py
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import harness
import torch
import torch.distributed as dist
from harness import Call, Record
from torch import Tensor

from moe_comm import Dispatcher, FP8Options, dequantize_fp8

TRIPS = 20
DISPATCHES: dict[str, dict[str, Any]] = {
    "zero-copy": {"layout": "rank", "zero_copy": True},
    "batched FP8": {"layout": "batched", "fp8": FP8Options(column_major=True)},
}

# Takes the tokens, ids and weights, and yields the name and the round trip of each form.
Forms = Callable[[argparse.Namespace, Tensor, Tensor, Tensor], Iterator[tuple[Record, Call]]]


def captured(trip: Call) -> torch.cuda.CUDAGraph:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(TRIPS):
            trip()
    return graph


def graph_time(graph: torch.cuda.CUDAGraph) -> float:
    """Microseconds a round trip on the slowest rank, as the median of five samples."""

    def sample() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        dist.barrier()
        graph.replay()  # It brings the ranks into step.
        start.record()
        for _ in range(5):
            graph.replay()
        end.record()
        end.synchronize()
        return max(harness.everyone(start.elapsed_time(end) * 1e3 / 5 / TRIPS))

    return statistics.median(sample() for _ in range(5))


def ours(
    options: argparse.Namespace, x: Tensor, ids: Tensor, weights: Tensor
) -> Iterator[tuple[Record, Call]]:
    ranks, most = dist.get_world_size(), max(len(x), options.max_tokens)
    held = -(-options.experts // ranks)
    names = [*DISPATCHES][: 1 if most > 256 else None]  # A large batched layout takes too much.
    with Dispatcher(
        num_experts=options.experts,
        hidden=options.hidden,
        top_k=options.top_k,
        max_tokens=most,
        num_sms=options.sms,
        ranks_per_node=options.ranks_per_node,
        zero_copy_rows=ranks * most * max(2, held * (len(names) - 1)),
    ) as ep:

        def trip(name: str, y: Tensor | None) -> Tensor:
            plan = ep.dispatch(x, ids, weights, **DISPATCHES[name]).plan
            return ep.combine(
                ep.combine_buffer(plan) if y is None else y, plan, zero_copy=y is None
            )

        for name, zero_copy in product(names, (True, False)):
            batch = ep.dispatch(x, ids, weights, **DISPATCHES[name])
            if batch.topk_weights is not None:  # In the rank layout, the experts apply the weights.
                y = (batch.tokens * batch.topk_weights.sum(1, keepdim=True)).to(x.dtype)
            else:
                assert batch.scales is not None
                y = dequantize_fp8(batch.tokens, batch.scales)
            ep.combine_buffer(batch.plan).copy_(y)
            call = partial(trip, name, None if zero_copy else y)
            harness.require_close(call(), x.float(), 0.04)
            yield {"dispatch": name, "combine": "zero-copy" if zero_copy else "copy"}, call
            harness.require_close(call(), x.float(), 0.04)


def graphs(
    options: argparse.Namespace, sides: tuple[Forms, ...]
) -> Iterator[tuple[Record, torch.cuda.CUDAGraph]]:
    for tokens in options.tokens:
        x = torch.randn(tokens, options.hidden, dtype=torch.bfloat16, device="cuda")
        ids, weights = harness.uniform_routing(tokens, options.experts, options.top_k)
        for forms in sides:
            for names, trip in forms(options, x, ids.int(), weights):
                yield {"tokens": tokens, **names}, captured(trip)


@torch.no_grad()
def run(options: argparse.Namespace, sides: tuple[Forms, ...] = (ours,)) -> list[Record]:
    results = [harness.report(**names, us=graph_time(g)) for names, g in graphs(options, sides)]
    if options.profile:  # Afterwards, since the profiler slows every later replay.
        for record, (names, graph) in zip(results, graphs(options, sides), strict=True):
            harness.report(**names)
            record["kernels"] = harness.show_chain(graph.replay)
    return results


def arguments() -> argparse.ArgumentParser:
    parser = harness.parser(__doc__)
    parser.add_argument(
        "--tokens", type=int, nargs="+", default=[1, 8, 32, 128, 4096], help="a rank"
    )
    parser.add_argument("--max-tokens", type=int, default=128, help="unless there are more tokens")
    parser.add_argument("--experts", type=int, default=256, help="in all")
    parser.add_argument("--top-k", type=int, default=8, help="experts for a token")
    parser.add_argument("--sms", type=int, help="the most for a rank")
    return parser


if __name__ == "__main__":
    harness.main(run, arguments().parse_args())
