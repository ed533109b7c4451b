"""Large batches: whole dispatch and combine calls against their floor, and against DeepEP.

The floor is every rank's input read once and its output written once, at the GPU's copy rate.
DeepEP's column is there whenever a real `deep_ep` can be imported.
"""

import argparse
import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import harness
import rivals
import torch
import torch.distributed as dist
from harness import Call, Record
from rivals import NormalMode
from torch import Tensor

from moe_comm import Batch, Dispatcher, dequantize_fp8, quantize_fp8
from moe_comm.cli import workload
from moe_comm.formats.rows import Rows, Span, Terms
from moe_comm.plan import Layout

LAYOUTS: tuple[Layout, ...] = "rank", "expert"
_ADAPTED = "dispatch", "dispatch fp8", "combine"


class Work(NamedTuple):
    x: Tensor
    ids: Tensor
    weights: Tensor
    experts: int
    sms: int


def own_calls(
    ep: Dispatcher, work: Work, layout: Layout, zero_copy: bool
) -> Iterator[tuple[str, Call, int]]:
    """The name, the call and its bytes, of each call that gives the right result."""
    x, ids, weights, *_ = work
    send, pair = partial(ep.dispatch, layout=layout), quantize_fp8(x)
    batch, held = send(x, ids, weights), harness.everyone(ep.local_experts)
    visits = sum(((ids >= r.start) & (ids < r.stop)).any(1, keepdim=True) for r in held)
    expected = x.float() * (visits if layout == "rank" else weights.sum(1, keepdim=True))
    y, plan, plain = batch.tokens, batch.plan, x.nbytes + batch.tokens.nbytes
    harness.require_close(ep.combine(y, plan), expected, 0.01)
    yield "dispatch", partial(send, x, ids, weights), plain

    quantised = {
        "dispatch fp8": (partial(send, pair, ids, weights), sum(part.nbytes for part in pair)),
        "dispatch and cast": (partial(send, x, ids, weights, fp8=True), x.nbytes),
    }
    for name, (call, read) in quantised.items():
        rows = call()
        assert rows.scales is not None
        harness.require_close(
            ep.combine(dequantize_fp8(rows.tokens, rows.scales), plan), expected, 0.04
        )
        yield name, call, read + rows.tokens.nbytes + rows.scales.nbytes
    yield "combine", partial(ep.combine, y, plan), plain
    if zero_copy:
        in_heap = ep.combine_buffer(plan).copy_(y)
        harness.require_close(ep.combine(in_heap, plan, zero_copy=True), expected, 0.01)
        yield "combine zero-copy", partial(ep.combine, in_heap, plan, zero_copy=True), plain
    if layout == "expert":
        yield "round trip", lambda: ep.combine(y, send(x, ids, weights).plan), 2 * plain


def rival_calls(mode: NormalMode, ep: Dispatcher, work: Work) -> dict[tuple[str, str], Call]:
    """By layout and name. For the expert layout it gets our kernels, and their maps for nothing."""
    x, ids, weights, experts, sms = work
    mode.buffer.set_num_sms(sms)
    plain, fp8 = (
        mode.at_its_best(partial(mode.dispatch, rows, ids, weights, experts), sms)
        for rows in (x, quantize_fp8(x))
    )
    y, _, _, _, handle, _ = plain()
    combine = mode.at_its_best(partial(mode.combine, y, handle), sms)
    ours: Batch = ep.dispatch(x, ids, weights, layout="rank")
    harness.require_close(y, ours.tokens, 1e-9)
    harness.require_close(dequantize_fp8(*fp8()[0]), ours.tokens, 0.04)
    harness.require_close(combine(), ep.combine(y, ours.plan), 0.01)

    ours = ep.dispatch(x, ids, weights)
    plan, kernels = ep._engine.view(ours.plan), ep._engine.transport
    maps = plan.recv_maps()
    span = Span(len(y), maps.bounds)
    by_expert, terms = Rows(ours.tokens, row_map=maps.rows), Terms(maps.num_valid, maps.weights)

    def round_trip() -> Tensor:
        kernels.copy(Rows(plain()[0]), by_expert, span, ids.shape[1])
        kernels.reduce(by_expert, Rows(y), span, ids.shape[1], terms)
        return combine()

    calls: dict[tuple[str, str], Call] = {
        ("rank", "dispatch"): plain,
        ("rank", "dispatch fp8"): fp8,
    }
    calls |= {("rank", "combine"): combine, ("rank", "combine zero-copy"): combine}
    if plan.rounds == 1:  # The maps are then in DeepEP's order.
        harness.require_close(round_trip(), x.float() * weights.sum(1, keepdim=True), 0.01)
        calls["expert", "round trip"] = round_trip
    return calls


def measure(
    options: argparse.Namespace,
    ep: Dispatcher,
    work: Work,
    modes: dict[str, NormalMode],
    rate: float,
    **label: Any,
) -> Iterator[Record]:
    others = {name: rival_calls(mode, ep, work) for name, mode in modes.items()}
    if "adapter" in others:  # Its other calls would keep their rows alive.
        others["adapter"] = {("rank", name): others["adapter"]["rank", name] for name in _ADAPTED}
    for layout in LAYOUTS:
        rows = len(ep.dispatch(*work[:3], layout=layout).tokens)
        for name, call, size in own_calls(ep, work, layout, options.zero_copy):
            torch.cuda.empty_cache()  # No rank can use what another on its GPU has cached.
            floor = max(harness.everyone(sum(harness.on_my_gpu(size)))) / rate
            times = harness.wall_times(call, options.calls)
            median, columns = statistics.median(times), dict[str, float]()
            for rival, calls in others.items():
                if (layout, name) in calls:
                    theirs = harness.wall_times(calls[layout, name], options.calls)
                    columns[f"{rival}_us"] = round(statistics.median(theirs))
            if deepep := columns.get("deepep_us"):
                columns["speedup"] = deepep / median
                if adapter := columns.get("adapter_us"):
                    columns["adapter_speedup"] = deepep / adapter
            record = harness.report(
                **label,
                layout=layout,
                call=name,
                us=round(median),
                spread_us=[round(times[0]), round(times[-1])],
                rows=rows,
                times_floor=median / floor,
                **columns,
            )
            if options.profile:
                record["kernels"] = harness.show_profile(call)
                if "adapter_us" in columns:
                    record["adapter_kernels"] = harness.show_profile(
                        others["adapter"][layout, name]
                    )
            yield record


def run(options: argparse.Namespace) -> list[Record]:
    rate, tokens = harness.copy_rate(), options.tokens
    records = [
        harness.report(copy_gb_per_s=round(rate / 1e3), tokens=tokens, hidden=options.hidden)
    ]
    apis = {"deepep": rivals.real_deep_ep(), "adapter": options.adapter and rivals.ADAPTER}
    modes = {name: NormalMode(api) for name, api in apis.items() if api}
    x = torch.randn(tokens, options.hidden, dtype=torch.bfloat16, device="cuda")
    for routing in options.routing:
        if routing == "granite":
            experts, (ids, weights) = workload.EXPERTS, workload.routing(dist.get_rank(), tokens)
        else:
            experts = options.experts
            ids, weights = harness.uniform_routing(tokens, experts, options.top_k)
        for sms in options.sms:
            work = Work(x, ids.cuda().long(), weights.cuda().float(), experts, sms)
            with Dispatcher(
                num_experts=experts,
                hidden=options.hidden,
                top_k=ids.shape[1],
                max_tokens=tokens,
                num_sms=sms,
                ranks_per_node=options.ranks_per_node,
                zero_copy_rows=2 * ids.numel() if options.zero_copy else 0,
            ) as ep:
                nodes, heap = len(ep.nodes or ()), ep.heap_bytes / 2**20
                records.append(harness.report(transport=ep.transport, nodes=nodes, heap_mib=heap))
                records += measure(options, ep, work, modes, rate, routing=routing, sms=sms)
    for mode in modes.values():
        mode.buffer.destroy()
    return records


def arguments() -> argparse.ArgumentParser:
    parser, either = harness.parser(__doc__), argparse.BooleanOptionalAction
    routings = ["uniform", "granite"]
    parser.add_argument(
        "--routing", nargs="+", choices=routings, default=routings, help="Granite is top-8 of 32"
    )
    parser.add_argument("--tokens", type=int, default=4096, help="for each rank")
    parser.add_argument("--experts", type=int, default=256, help="for uniform routing")
    parser.add_argument("--top-k", type=int, default=8, help="for uniform routing")
    parser.add_argument("--sms", type=int, nargs="+", default=[16, 4], help="for each rank")
    parser.add_argument("--calls", type=int, default=50, help="in each of 7 samples")
    parser.add_argument("--zero-copy", action=either, default=True, help="takes a larger heap")
    parser.add_argument("--adapter", action=either, default=True, help="time DeepEP's API on ours")
    return parser


if __name__ == "__main__":
    harness.main(run, arguments().parse_args())
