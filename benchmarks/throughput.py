"""Large batches: whole dispatch and combine calls against their floor.

The floor is every rank's input read once and its output written once, at the GPU's copy rate.
"""

import argparse
import statistics

import harness
import torch
import torch.distributed as dist
from harness import Record
from torch import Tensor

from moe_comm import Dispatcher, dequantize_fp8, granite
from moe_comm.plan import Layout

LAYOUTS: tuple[Layout, ...] = "rank", "expert"


def measure(
    options: argparse.Namespace,
    name: str,
    ep: Dispatcher,
    ids: Tensor,
    weights: Tensor,
    rate: float,
) -> list[Record]:
    x = torch.randn(len(ids), options.hidden, dtype=torch.bfloat16, device="cuda")
    held = harness.everyone(ep.local_experts)
    visits = sum(((ids >= r.start) & (ids < r.stop)).any(1, keepdim=True) for r in held)

    def of_layout(layout: Layout) -> list[Record]:
        batch, fp8 = (ep.dispatch(x, ids, weights, layout=layout, fp8=f) for f in (False, True))
        assert fp8.scales is not None
        y, plan = batch.tokens, batch.plan
        expected = x.float() * (visits if layout == "rank" else weights.sum(1, keepdim=True))
        harness.require_close(ep.combine(y, plan), expected, 0.01)
        harness.require_close(
            ep.combine(dequantize_fp8(fp8.tokens, fp8.scales), plan), expected, 0.04
        )
        plain, cast = x.nbytes + y.nbytes, x.nbytes + fp8.tokens.nbytes + fp8.scales.nbytes
        calls = {
            "dispatch": (lambda: ep.dispatch(x, ids, weights, layout=layout), plain),
            "dispatch fp8": (lambda: ep.dispatch(x, ids, weights, layout=layout, fp8=True), cast),
            "combine": (lambda: ep.combine(y, plan), plain),
        }
        if options.zero_copy:
            in_heap = ep.combine_buffer(plan).copy_(y)
            harness.require_close(ep.combine(in_heap, plan, zero_copy=True), expected, 0.01)
            calls["combine zero-copy"] = lambda: ep.combine(in_heap, plan, zero_copy=True), plain
        records = []
        for call_name, (call, size) in calls.items():
            floor, times = (
                max(harness.everyone(sum(harness.on_my_gpu(size)))) / rate,
                harness.wall_times(call),
            )
            median = statistics.median(times)
            record = harness.report(
                routing=name,
                layout=layout,
                call=call_name,
                us=round(median),
                spread_us=[round(times[0]), round(times[-1])],
                floor_us=round(floor),
                rows=len(y),
                times_floor=median / floor,
            )
            records.append(record)
            if options.profile:
                harness.show_profile(call)
        return records

    return [record for layout in LAYOUTS for record in of_layout(layout)]


def run(options: argparse.Namespace) -> list[Record]:
    rate, tokens = harness.copy_rate(), options.tokens
    records = [
        harness.report(
            copy_gb_per_s=round(rate / 1e3), tokens=tokens, hidden=options.hidden, sms=options.sms
        )
    ]
    for name in options.routing:
        experts = granite.EXPERTS if name == "granite" else options.experts
        if name == "granite":
            ids, weights = (part.cuda() for part in granite.routing(dist.get_rank(), tokens))
        else:
            ids, weights = harness.uniform_routing(tokens, experts, options.top_k)
        with Dispatcher(
            num_experts=experts,
            hidden=options.hidden,
            top_k=ids.shape[1],
            max_tokens=tokens,
            num_sms=options.sms,
            ranks_per_node=options.ranks_per_node,
            zero_copy_rows=2 * ids.numel() if options.zero_copy else 0,
        ) as ep:
            records.append(
                harness.report(
                    transport=ep.transport,
                    nodes=len(ep.nodes or ()),
                    experts=experts,
                    heap_mib=ep.heap_bytes / 2**20,
                )
            )
            records += measure(options, name, ep, ids, weights, rate)
    return records


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    routings = ["uniform", "granite"]
    parser.add_argument(
        "--routing", nargs="+", choices=routings, default=routings, help="Granite is top-8 of 32"
    )
    parser.add_argument("--tokens", type=int, default=4096, help="for each rank")
    parser.add_argument("--experts", type=int, default=256, help="for uniform routing")
    parser.add_argument("--top-k", type=int, default=8, help="for uniform routing")
    parser.add_argument("--sms", type=int, default=16, help="for each rank")
    parser.add_argument("--zero-copy", action="store_true", help="time it too, with a larger heap")
    harness.main(run, parser.parse_args())
