"""A decode round trip on a rank whose peer is late: its time, less that for which it waits.

Rank 0 has the tokens, and all of their experts. Its peer has one token, and sleeps before each
call. On a shared GPU, rank 0 has all but a few of the SMs.
"""

import argparse
from functools import partial
from unittest import mock

import decode
import harness
import torch
import torch.distributed as dist
from harness import Record

from moe_comm import Dispatcher, dequantize_fp8
from moe_comm.cluster.gpus import Gpu
from moe_comm.transports import select

_PEERS_SMS, _EXPERTS, _TOP_K = 8, 32, 8


def own_sms(gpu: Gpu, sharing: int) -> int:
    others = _PEERS_SMS * (sharing - 1)
    return _PEERS_SMS if dist.get_rank() and others else gpu.sms - others


def measure(
    ep: Dispatcher, hidden: int, tokens: int, late_us: float, cycles_per_us: float
) -> Record:
    rank = dist.get_rank()
    x = torch.randn(1 if rank else tokens, hidden, dtype=torch.bfloat16, device="cuda")
    routing = harness.uniform_routing(len(x), _EXPERTS, _TOP_K)
    dispatch = partial(ep.dispatch, x, *routing, **decode.DISPATCHES["batched FP8"])
    batch = dispatch()
    assert batch.scales is not None
    y = dequantize_fp8(batch.tokens, batch.scales)

    def sleep() -> None:
        if rank and late_us:
            torch.cuda._sleep(int(late_us * cycles_per_us))

    def trip() -> torch.Tensor:
        sleep()
        plan = dispatch().plan
        sleep()
        return ep.combine(y, plan)

    harness.require_close(trip(), x.float(), 0.04)
    graph = decode.captured(trip)

    def sample() -> float:
        dist.barrier()
        torch.cuda._sleep(4_000_000)  # The host gets ahead.
        graph.replay()
        ep.stats(reset=True)
        total = harness.gpu_time(graph.replay, 0)
        waited = sum(int(by_rank.max()) for by_rank in ep.stats()[1:] if by_rank is not None)
        return (total - waited / 1e3) / decode.TRIPS

    own = harness.everyone(sorted(sample() for _ in range(5))[2])[0]
    return harness.report(tokens=tokens, late_us=late_us, us=own)


@torch.no_grad()
def run(options: argparse.Namespace) -> list[Record]:
    clock = harness.in_turns(lambda: 1e7 / harness.gpu_time(partial(torch.cuda._sleep, 10**7)))
    sizes = {"hidden": options.hidden, "top_k": _TOP_K, "max_tokens": max(options.tokens)}
    with (
        mock.patch.object(select, "own_sms", own_sms),
        Dispatcher(num_experts=_EXPERTS * dist.get_world_size(), **sizes) as ep,
    ):
        return [
            measure(ep, options.hidden, n, late, clock)
            for n in options.tokens
            for late in options.late
        ]


def arguments() -> argparse.ArgumentParser:
    parser = harness.parser(__doc__, ranks=2)
    parser.add_argument("--tokens", type=int, nargs="+", default=[8, 32, 128], help="of rank 0")
    parser.add_argument("--late", type=int, nargs="+", default=[0, 20, 100, 500], help="µs")
    return parser


if __name__ == "__main__":
    harness.main(run, arguments().parse_args())
