"""Asynchronous calls beside the caller's GEMMs, as Megatron makes them: the time that they add.

A dispatch along a handle, and a combine, go through DeepEP's API: on the adapter, and on DeepEP if
it is installed. Each starts a little before the GEMMs, and that head start is left out. For GEMMs
on both ranks of a shared GPU:  CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=50 python beside.py --on all
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import harness
import rivals
import torch
import torch.distributed as dist
from harness import Call, Record

GEMMS = {"long": (8192, 2), "short": (4096, 16)}  # Their size, and how many.
_HEAD_START = 400_000  # Cycles: about 200 µs.
_EXPERTS, _TOP_K = 256, 8


def calls(
    options: argparse.Namespace, sms: int, mode: rivals.NormalMode
) -> Iterator[tuple[str, Callable[..., Any]]]:
    x = torch.randn(options.tokens, options.hidden, dtype=torch.bfloat16, device="cuda")
    ids, weights = harness.uniform_routing(len(x), _EXPERTS, _TOP_K)
    rows, _, shares, _, handle, _ = mode.dispatch(x, ids, weights, _EXPERTS, mode.config(sms))
    y = (rows * shares.sum(1, keepdim=True)).to(x.dtype)
    harness.require_close(mode.combine(y, handle, mode.config(sms)), x.float(), 0.01)
    yield "dispatch", mode.at_its_best(partial(mode.buffer.dispatch, x, handle), sms)
    yield "combine", mode.at_its_best(partial(mode.buffer.combine, y, handle), sms)


def median_time(first: Call, work: Call) -> float:
    """On rank 0. `first` brings the ranks into step."""

    def sample() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        dist.barrier()
        torch.cuda._sleep(4_000_000)  # The host gets ahead.
        first()
        start.record()
        work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3

    return harness.everyone(statistics.median(sample() for _ in range(9)))[0]


def added(options: argparse.Namespace, call: Callable[..., Any], gemms: str) -> float:
    size, count = GEMMS[gemms]
    matrix = torch.randn(size, size, dtype=torch.bfloat16, device="cuda")
    out = torch.empty_like(matrix)

    def compute(carve_out: int | None = None) -> None:
        torch.cuda._sleep(_HEAD_START)
        torch._C._set_sm_carveout_experimental(carve_out)
        for _ in range(count * (options.on == "all" or dist.get_rank() == 0)):
            torch.mm(matrix, matrix, out=out)

    def both() -> None:
        event = call(async_finish=True)[-1]
        compute(options.carve_out)
        event.current_stream_wait()

    return median_time(call, both) - median_time(call, compute)


@torch.no_grad()
def run(options: argparse.Namespace) -> list[Record]:
    if options.carve_out:
        torch.backends.cuda.preferred_blas_library("cublaslt")
    records = []
    for name, api in (
        ("moe_comm", rivals.ADAPTER),
        ("deepep", options.deepep and rivals.real_deep_ep()),
    ):
        if not api:
            continue
        mode = rivals.NormalMode(api)
        for sms in options.sms:
            for kind, call in calls(options, sms, mode):
                times = {f"{gemms}_us": round(added(options, call, gemms)) for gemms in GEMMS}
                alone = round(median_time(call, call))
                records.append(harness.report(on=name, sms=sms, call=kind, alone_us=alone, **times))
        mode.buffer.destroy()
    return records


def arguments() -> argparse.ArgumentParser:
    parser = harness.parser(__doc__, ranks=2)
    add = parser.add_argument
    add("--tokens", type=int, default=4096, help="a rank")
    add("--sms", type=int, nargs="+", default=[2, 8], help="for a call")
    add("--on", choices=["first", "all"], default="first", help="the ranks that run GEMMs")
    add("--carve-out", type=int, help="SMs that cuBLASLt leaves free, beside a call")
    add("--deepep", action=argparse.BooleanOptionalAction, default=True, help="time it too")
    return parser


if __name__ == "__main__":
    harness.main(run, arguments().parse_args())
