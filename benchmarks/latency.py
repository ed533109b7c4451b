"""Decoding: FP8 dispatch and BF16 combine of a few tokens, in the batched layout.

Each half is timed on the GPU after all ranks have ended the half before. Ranks of one node that
share a GPU take turns; on several nodes they cannot, since a half waits for node-mates. The round
trip replays one graph on all ranks at once.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any

import harness
import rivals
import torch
import torch.distributed as dist
from harness import Call, Record

from moe_comm import Batch, Dispatcher, FP8Options, dequantize_fp8

FP8 = FP8Options(column_major=True)


Send = Callable[[], Call]  # Sends, and returns the receiving half.


def halves(ep: Dispatcher, send: Send) -> tuple[float, float]:
    calls: list[Call] = []
    arrange = harness.in_turns if ep.nodes and len(ep.nodes) == 1 else harness.at_once
    sending = arrange(lambda: harness.gpu_time(lambda: calls.append(send())))
    return sending, arrange(lambda: harness.gpu_time(calls[0]))


def median_halves(ep: Dispatcher, send: Send) -> tuple[float, float]:
    """Medians over repeats and ranks."""
    samples = [pair for _ in range(8) for pair in harness.everyone(halves(ep, send))]
    sending, receiving = zip(*samples[dist.get_world_size() :], strict=True)
    return statistics.median(sending), statistics.median(receiving)


def host_time(call: Call) -> float:
    times = []
    for _ in range(200):
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1e6)
        torch.cuda.synchronize()
    return statistics.median(harness.everyone(statistics.median(times)))


def measure(options: argparse.Namespace, ep: Dispatcher, tokens: int) -> Record:
    x = torch.randn(tokens, options.hidden, dtype=torch.bfloat16, device="cuda")
    ids, weights = harness.uniform_routing(tokens, options.experts, options.top_k)

    def dispatch() -> Batch:
        return ep.dispatch(x, ids, weights, layout="batched", fp8=FP8)

    def dispatch_send() -> Call:
        return ep.dispatch_send(x, ids, weights, layout="batched", fp8=FP8).wait

    batch = dispatch()
    assert batch.scales is not None
    y, plan = dequantize_fp8(batch.tokens, batch.scales), batch.plan
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = ep.combine(y, dispatch().plan)
    graph.replay()
    harness.require_close(out, x.float(), 0.04)

    def combine_send() -> Call:
        return ep.combine_send(y, plan).wait

    sent, received = median_halves(ep, dispatch_send)
    returned, summed = median_halves(ep, combine_send)
    record = harness.report(
        tokens=tokens,
        dispatch_send_us=sent,
        dispatch_receive_us=received,
        dispatch_us=sent + received,
        combine_send_us=returned,
        combine_receive_us=summed,
        combine_us=returned + summed,
        graph_round_trip_us=statistics.median(harness.wall_times(graph.replay, calls=200)),
        dispatch_host_us=host_time(dispatch),
        combine_host_us=host_time(lambda: ep.combine(y, plan)),
    )
    if options.profile:
        for name, send in ("dispatch", dispatch_send), ("combine", combine_send):
            record[f"{name}_kernels"] = harness.show_profile(partial(halves, ep, send), calls=5)
    ep.check()
    return record


def new_token_counts(options: argparse.Namespace, ep: Dispatcher) -> Record:
    """Host time when every call has another number of tokens than the one before."""
    most = max(options.tokens)
    x = torch.randn(most, options.hidden, dtype=torch.bfloat16, device="cuda")
    whole = x, *harness.uniform_routing(most, options.experts, options.top_k)
    dispatch = partial(ep.dispatch, layout="batched", fp8=FP8)
    inputs = [[part[:tokens] for part in whole] for tokens in range(1, most + 1)]
    sends, plans = cycle(inputs), cycle([dispatch(*parts).plan for parts in inputs])
    y = torch.zeros_like(dispatch(*whole).tokens, dtype=x.dtype)
    return harness.report(
        new_count_dispatch_host_us=host_time(lambda: dispatch(*next(sends))),
        new_count_combine_host_us=host_time(lambda: ep.combine(y, next(plans))),
    )


def through_deep_ep(options: argparse.Namespace, ep: Dispatcher, name: str, api: Any) -> Record:
    """The same halves through `low_latency_dispatch` and `low_latency_combine`."""
    tokens, experts, ranks = max(options.tokens), options.experts, dist.get_world_size()
    size = api.Buffer.get_low_latency_rdma_size_hint(tokens, options.hidden, ranks, experts)
    buffer = api.Buffer(dist.group.WORLD, 0, size, True, experts // ranks, explicitly_destroy=True)
    x = torch.randn(tokens, options.hidden, dtype=torch.bfloat16, device="cuda")
    ids, weights = harness.uniform_routing(tokens, experts, options.top_k)
    dispatch = partial(buffer.low_latency_dispatch, x, ids, tokens, experts)
    rows, _, handle, _, _ = dispatch()
    combine = partial(buffer.low_latency_combine, dequantize_fp8(*rows), ids, weights, handle)
    harness.require_close(combine()[0], x.float(), 0.04)
    times = [
        *median_halves(ep, lambda: dispatch(return_recv_hook=True)[-1]),
        *median_halves(ep, lambda: combine(return_recv_hook=True)[-1]),
    ]
    buffer.destroy()
    return harness.report(
        through=name, tokens=tokens, halves_us=[round(t, 1) for t in times], us=sum(times)
    )


def combine_errors(options: argparse.Namespace, ep: Dispatcher) -> Record:
    """Each expert's output is its token times a Gaussian vector of its own."""
    tokens = max(options.tokens)
    x = torch.randn(tokens, options.hidden, dtype=torch.bfloat16, device="cuda")
    ids, weights = harness.uniform_routing(tokens, options.experts, options.top_k)
    generator = torch.Generator().manual_seed(0)
    gains = torch.randn(options.experts, options.hidden, generator=generator).to(x)
    batch = ep.dispatch(x, ids, weights, layout="batched")
    y = batch.tokens * gains[ep.local_experts, None]
    expected = ((x[:, None] * gains[ids]).float() * weights[:, :, None]).sum(1)
    return harness.report(
        bf16_combine_error=harness.relative_error(ep.combine(y, batch.plan), expected),
        fp8_combine_error=harness.relative_error(ep.combine(y, batch.plan, fp8=True), expected),
    )


def used_memory() -> int:
    torch.cuda.synchronize()
    dist.barrier()
    free, total = torch.cuda.mem_get_info()
    dist.barrier()
    return total - free


@torch.no_grad()
def run(options: argparse.Namespace) -> list[Record]:
    # PyTorch makes its streams and loads its kernels on first use, and they take memory too.
    torch.cuda.Stream()
    torch.zeros(1, device="cuda").add(1)
    empty = harness.in_turns(lambda: statistics.median(harness.gpu_time(list) for _ in range(9)))
    before = used_memory()
    with Dispatcher(
        num_experts=options.experts,
        hidden=options.hidden,
        top_k=options.top_k,
        max_tokens=max(options.tokens),
        ranks_per_node=options.ranks_per_node,
    ) as ep:
        setting = harness.report(
            transport=ep.transport,
            nodes=len(ep.nodes or ()),
            heap_mib=ep.heap_bytes / 2**20,
            reserved_mib=(used_memory() - before) / len(harness.on_my_gpu(None)) / 2**20,
            empty_event_pair_us=empty,
            torch_op_host_us=host_time(partial(torch.neg, torch.ones(8, device="cuda"))),
        )
        timings = [measure(options, ep, tokens) for tokens in options.tokens]
        timings.append(new_token_counts(options, ep))
        apis = {"adapter": rivals.ADAPTER, "deepep": options.deepep and rivals.real_deep_ep()}
        timings += [through_deep_ep(options, ep, name, api) for name, api in apis.items() if api]
        return [setting, *timings, combine_errors(options, ep)]


def arguments() -> argparse.ArgumentParser:
    parser = harness.parser(__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[128, 32, 8, 1], help="a rank")
    parser.add_argument("--experts", type=int, default=256, help="in all")
    parser.add_argument("--top-k", type=int, default=8, help="experts for a token")
    parser.add_argument(
        "--deepep",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="time it if it is installed; its low-latency kernels need IBGDA",
    )
    return parser


if __name__ == "__main__":
    harness.main(run, arguments().parse_args())
