"""Decoding: FP8 dispatch and BF16 combine of a few tokens, in the batched layout.

Each half of a round trip is timed on the GPU after all ranks have ended the half before. Ranks of
one node that share a GPU take turns; on several nodes they cannot, since a half waits for
node-mates. It also times eager calls on the host. `decode.py` has round trips in a graph.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any
from unittest import mock

import harness
import rivals
import torch
import torch.distributed as dist
from harness import Call, Record
from torch import Tensor

from moe_comm import Dispatcher, FP8Options, dequantize_fp8
from moe_comm.transports.context import RankContext
from moe_comm.utils import private_api

FP8 = FP8Options(column_major=True)


Send = Callable[[], Call]  # Sends, and returns the receiving half.


def halves(options: argparse.Namespace, *sends: Send) -> list[float]:
    times: list[float] = []
    calls: list[Call] = []
    arrange = harness.at_once if options.ranks_per_node else harness.in_turns
    for send in sends:
        for half in lambda send=send: calls.append(send()), lambda: calls.pop()():
            times.append(arrange(partial(harness.gpu_time, half)))
    return times


def median_halves(options: argparse.Namespace, *sends: Send) -> list[float]:
    """Medians over repeats and ranks."""
    samples = [times for _ in range(8) for times in harness.everyone(halves(options, *sends))]
    return [*map(statistics.median, zip(*samples[dist.get_world_size() :], strict=True))]


def host_times(**calls: Call) -> dict[str, float]:
    """Median microseconds of calls that take turns, so that all see the host in the same state."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for name, call in [*calls.items()] * 300:
        start = time.perf_counter()
        call()
        times[name].append((time.perf_counter() - start) * 1e6)
        torch.cuda.synchronize()
    return {
        f"{name}_host_us": statistics.median(harness.everyone(statistics.median(each)))
        for name, each in times.items()
    }


def on_the_host(ep: Dispatcher, inputs: list[list[Tensor]], y: Tensor) -> dict[str, float]:
    """Round trips that use each of the inputs in turn, beside one small PyTorch operator."""
    plans, sends = [], cycle(inputs)
    return host_times(
        torch_op=partial(torch.neg, torch.ones(8, device="cuda")),
        dispatch=lambda: plans.append(ep.dispatch(*next(sends), layout="batched", fp8=FP8).plan),
        combine=lambda: ep.combine(y, plans.pop()),
    )


def new_inputs(options: argparse.Namespace, tokens: int) -> list[Tensor]:
    x = torch.randn(tokens, options.hidden, dtype=torch.bfloat16, device="cuda")
    return [x, *harness.uniform_routing(tokens, options.experts, options.top_k)]


def measure(options: argparse.Namespace, ep: Dispatcher, tokens: int, kernels: str) -> Record:
    inputs = new_inputs(options, tokens)
    batch = ep.dispatch(*inputs, layout="batched", fp8=FP8)
    assert batch.scales is not None
    y = dequantize_fp8(batch.tokens, batch.scales)
    harness.require_close(ep.combine(y, batch.plan), inputs[0].float(), 0.04)

    def dispatch_send() -> Call:
        return ep.dispatch_send(*inputs, layout="batched", fp8=FP8).wait

    def combine_send() -> Call:
        return ep.combine_send(y, batch.plan).wait

    sent, received, returned, summed = median_halves(options, dispatch_send, combine_send)
    record = harness.report(
        kernels=kernels,
        tokens=tokens,
        dispatch_send_us=sent,
        dispatch_receive_us=received,
        dispatch_us=sent + received,
        combine_send_us=returned,
        combine_receive_us=summed,
        combine_us=returned + summed,
        **on_the_host(ep, [inputs], y),
    )
    if options.profile:
        record["profile"] = harness.show_profile(
            partial(halves, options, dispatch_send, combine_send), 5
        )
    ep.check()
    return record


def new_token_counts(options: argparse.Namespace, ep: Dispatcher) -> Record:
    """Host time when every call has another number of tokens than the one before."""
    whole = new_inputs(options, most := max(options.tokens))
    y = torch.zeros_like(ep.dispatch(*whole, layout="batched").tokens)
    inputs = [[part[:tokens] for part in whole] for tokens in range(1, most + 1)]
    return harness.report(tokens="new each call", **on_the_host(ep, inputs, y))


def private_functions() -> Record:
    """A hundred calls of each private function of PyTorch's, and of its public alternative."""

    def repeated(function: Callable[..., object], *args: object) -> Call:
        return lambda: [function(*args) for _ in range(100)]

    def profiler_range() -> None:
        with torch.profiler.record_function("range"):
            pass

    size, gpu = ((8, 8), (8, 1), torch.int32), torch.cuda.current_device()
    return harness.report(
        calls=100,
        **host_times(
            private_empty=repeated(private_api.empty_cuda, *size),
            public_empty=repeated(private_api.ALTERNATIVES["empty_cuda"][1], *size),
            private_stream=repeated(private_api.raw_stream, gpu),
            public_stream=repeated(private_api.ALTERNATIVES["raw_stream"][1], gpu),
            private_profiler=repeated(private_api.profiler_enabled),
            public_profiler=repeated(profiler_range),
        ),
    )


def in_halves(call: Callable[..., Any]) -> Any:
    """A whole call of DeepEP's waits on every SM, so ranks that share a GPU would deadlock."""
    results = call(return_recv_hook=True)
    torch.cuda.synchronize()
    dist.barrier()
    results[-1]()
    return results


def through_deep_ep(options: argparse.Namespace, name: str, api: Any) -> list[Record]:
    """The same halves through `low_latency_dispatch` and `low_latency_combine`."""
    most, experts, ranks = max(options.tokens), options.experts, dist.get_world_size()
    size = api.Buffer.get_low_latency_rdma_size_hint(most, options.hidden, ranks, experts)
    buffer = api.Buffer(dist.group.WORLD, 0, size, True, experts // ranks, explicitly_destroy=True)

    def timed(tokens: int) -> Record:
        x, ids, weights = new_inputs(options, tokens)
        dispatch = partial(buffer.low_latency_dispatch, x, ids, most, experts)
        rows, _, handle, *_ = in_halves(dispatch)
        combine = partial(buffer.low_latency_combine, dequantize_fp8(*rows), ids, weights, handle)
        harness.require_close(in_halves(combine)[0], x.float(), 0.04)
        sends = [lambda call=call: call(return_recv_hook=True)[-1] for call in (dispatch, combine)]
        times = median_halves(options, *sends)
        return harness.report(
            through=name, tokens=tokens, halves_us=[round(t, 1) for t in times], us=sum(times)
        )

    records = [*map(timed, options.tokens)]
    buffer.destroy()
    return records


@torch.no_grad()
def run_deep_ep(options: argparse.Namespace) -> list[Record]:
    """It starts NVSHMEM with settings of its own, so it gets new ranks."""
    return through_deep_ep(options, "deepep", rivals.real_deep_ep())


def combine_errors(options: argparse.Namespace, ep: Dispatcher) -> Record:
    """Each expert's output is its token times a Gaussian vector of its own."""
    x, ids, weights = new_inputs(options, max(options.tokens))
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
    new_dispatcher = partial(
        Dispatcher,
        num_experts=options.experts,
        hidden=options.hidden,
        top_k=options.top_k,
        max_tokens=max(options.tokens),
        ranks_per_node=options.ranks_per_node,
    )
    with new_dispatcher() as ep:
        setting = harness.report(
            transport=ep.transport,
            nodes=len(ep.nodes or ()),
            heap_mib=ep.heap_bytes / 2**20,
            reserved_mib=(used_memory() - before) / len(harness.on_my_gpu(None)) / 2**20,
            empty_event_pair_us=empty,
        )
        timings = [measure(options, ep, tokens, "default") for tokens in options.tokens]
        timings.append(new_token_counts(options, ep))
        timings += through_deep_ep(options, "adapter", rivals.ADAPTER)
        errors = combine_errors(options, ep)
    # These are the kernels of several nodes, which `projection.py` needs.
    with mock.patch.object(RankContext, "decodes", False), new_dispatcher() as ep:
        ends = max(options.tokens), min(options.tokens)
        timings += [measure(options, ep, tokens, "staged") for tokens in ends]
    return [setting, *timings, errors, private_functions()]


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
    given = arguments().parse_args()
    harness.main(run, given, *[run_deep_ep] * bool(given.deepep and rivals.real_deep_ep()))
