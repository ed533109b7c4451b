"""Round trips in the expert layout over token counts and hidden sizes, to show any cliff.

Batches above `--max-tokens` go in rounds. The floor is that of `throughput.py`.
"""

import argparse
import statistics

import harness
import torch
import torch.distributed as dist
from harness import Record

from moe_comm import Dispatcher
from moe_comm.cli import workload


def measure(ep: Dispatcher, hidden: int, tokens: int, rate: float) -> Record:
    x = torch.randn(tokens, hidden, dtype=torch.bfloat16, device="cuda")
    ids, weights = (part.cuda() for part in workload.routing(dist.get_rank(), tokens))

    def round_trip() -> torch.Tensor:
        batch = ep.dispatch(x, ids, weights)
        return ep.combine(batch.tokens, batch.plan)

    harness.require_close(round_trip(), x.float() * weights.sum(1, keepdim=True), 0.01)
    size = 2 * (x.nbytes + ep.dispatch(x, ids, weights).tokens.nbytes)
    floor = max(harness.everyone(sum(harness.on_my_gpu(size)))) / rate
    time = statistics.median(
        harness.wall_times(round_trip, calls=max(2, min(20, 32768 // tokens)), samples=3)
    )
    return harness.report(hidden=hidden, tokens=tokens, us=round(time), floor_us=floor)


def run(options: argparse.Namespace) -> list[Record]:
    rate = harness.copy_rate()
    records = [
        harness.report(
            copy_gb_per_s=round(rate / 1e3), sms=options.sms, max_tokens=options.max_tokens
        )
    ]
    for hidden in 1024, 2048, 2880, options.hidden:
        with Dispatcher(
            num_experts=workload.EXPERTS,
            hidden=hidden,
            top_k=8,
            max_tokens=options.max_tokens,
            num_sms=options.sms,
            ranks_per_node=options.ranks_per_node,
        ) as ep:
            records += [measure(ep, hidden, tokens, rate) for tokens in options.tokens]
        torch.cuda.empty_cache()
    return records


def arguments() -> argparse.ArgumentParser:
    parser, counts = (
        harness.parser(__doc__),
        [1, 8, 64, 256, 257, 1024, 1638, 4096, 4097, 16384],
    )
    parser.add_argument("--tokens", type=int, nargs="+", default=counts, help="for each rank")
    parser.add_argument("--max-tokens", type=int, default=4096, help="of the dispatcher")
    parser.add_argument("--sms", type=int, default=16, help="for each rank")
    return parser


if __name__ == "__main__":
    harness.main(run, arguments().parse_args())
