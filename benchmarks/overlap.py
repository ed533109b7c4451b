"""How much of a layer's communication its waves hide, against the same layer without them.

One rank takes the experts and the tokens that it would have among `--of-ranks`, over a paced link.
Several ranks use the link that they have. For a slow one on a single GPU, put the heap in host
memory with NVSHMEM_HEAP_KIND=SYSMEM, and give `--against` the results of a run without that.
"""

import argparse
import json
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import harness
import torch
import torch.distributed as dist
from harness import Record
from pacing import PacedLink
from torch import Tensor

from moe_comm import MoELayer
from moe_comm.nn.pool import MAX_TOKENS
from moe_comm.nn.sharding import local

# Hidden size, an expert's width, experts and top-k.
SHAPES = {
    "Qwen3-30B-A3B": (2048, 768, 128, 8),
    "DeepSeek-V3": (7168, 2048, 256, 8),
    "wide": (2048, 4096, 32, 8),
}
GEMMS = "grouped_gemm", "weight_grad", "activate"


class Case:
    """A layer with given routing, and its passes."""

    def __init__(self, options: argparse.Namespace, shape: str, max_tokens: int) -> None:
        hidden, width, experts, top_k = SHAPES[shape]
        alone, router = dist.get_world_size() == 1, harness.Recorded()
        owners = options.of_ranks if alone else 1
        ids, _ = harness.uniform_routing(owners * options.tokens, experts, top_k)
        experts //= owners
        ids = ids.where(ids < experts, -1)[(ids < experts).any(1)]
        if alone:  # It has as many rounds as the ranks would.
            max_tokens = -(-len(ids) // -(-options.tokens // max_tokens))
        router.play(ids)
        router.weights.requires_grad_()
        settings = {"max_tokens": max_tokens, "ranks_per_node": options.ranks_per_node}
        self.layer: Any = MoELayer(
            hidden, width, experts, top_k, router=router, dtype=torch.bfloat16, **settings
        )
        self.x = torch.randn(len(ids), hidden, dtype=torch.bfloat16, device="cuda")
        self._direction = torch.randn_like(self.x.requires_grad_())
        kind = hidden, top_k, self.x.dtype, self.x.device
        self.transport = self.layer._pool.dispatcher(*kind)._engine.transport

    def forward(self) -> list[Tensor]:
        return [self.layer(self.x)]

    def both(self) -> list[Tensor]:
        given = self.x, self.layer.router.weights, *self.layer.parameters()
        out = self.layer(self.x)
        return [out, *torch.autograd.grad(out, given, self._direction)]

    @contextmanager
    def in_turn(self) -> Iterator[None]:
        """A layer that knows of no link has no waves."""
        with mock.patch.object(self.transport, "link", None):
            yield


def timeline(call: harness.Call) -> list[tuple[str, int, int, int]]:
    """The kernels of the last of three calls: each one's name, stream, start and end in µs."""
    events = harness.kernels_of(call, 3)
    events = events[-len(events) // 3 :]
    zero, streams = (
        events[0].time_range.start,
        [*dict.fromkeys(e.device_resource_id for e in events)],
    )
    return [
        (
            harness.name_of(event),
            streams.index(event.device_resource_id),
            round(event.time_range.start - zero),
            round(event.time_range.end - zero),
        )
        for event in events
    ]


def gemm_time(kernels: list[tuple[str, int, int, int]]) -> int:
    """With PDL a kernel starts early, so each counts from the end of the one before it."""
    total, ended = 0, dict[int, int]()
    for name, stream, start, end in kernels:
        total += (end - max(start, ended.get(stream, 0))) * any(part in name for part in GEMMS)
        ended[stream] = end
    return total


def compare(case: Case, call: Any, link: PacedLink | None, calls: int) -> Record:
    """The two ways take turns, since a GPU's clock drifts."""
    with case.in_turn():
        expected = call()
    for number, (actual, right) in enumerate(zip(call(), expected, strict=True)):
        if number < 3 and not torch.equal(actual, right):
            raise RuntimeError(f"waves changed the bits of result {number}")
        harness.require_close(local(actual).detach(), local(right).detach(), 2e-3)
    del actual, right, expected
    times: dict[str, list[float]] = {"in_turn": [], "waves": []}
    for _ in range(5):
        with case.in_turn():
            times["in_turn"] += harness.wall_times(call, calls, 1)
        times["waves"] += harness.wall_times(call, calls, 1)
    in_turn, waves = map(statistics.median, times.values())
    found: Record = {"in_turn_us": round(in_turn), "waves_us": round(waves)}
    if link is None:
        return found
    with case.in_turn():
        link.take_time()
        before, transfers = timeline(call), link.take_time() / 3
    after = timeline(call)
    slowdown = gemm_time(after) - gemm_time(before)
    return found | {
        "transfers_us": round(transfers),
        "hidden": (in_turn - waves) / transfers,
        "exposed_us": round(transfers - (in_turn - waves) - slowdown),
        "gemm_slowdown_us": slowdown,
        "timelines": {"in_turn": before, "waves": after},
    }


def paced(options: argparse.Namespace, case: Case, **names: Any) -> Iterator[Record]:
    link = PacedLink(case.transport)
    for rate in options.rates:
        link.set_rate(1e3 * rate * options.of_ranks / (options.of_ranks - 1))  # Own rows stay here.
        for passes in "forward", "both":
            found = compare(case, getattr(case, passes), link, options.calls)
            timelines = found.pop("timelines")
            record = harness.report(**names, gb_per_s=rate, passes=passes, **found)
            yield record | ({"timelines": timelines} if options.profile else {})


def on_ranks(options: argparse.Namespace, case: Case, **names: Any) -> Iterator[Record]:
    earlier = json.loads(options.against.read_text())["results"] if options.against else []
    for passes in "forward", "both":
        found, key = (
            compare(case, getattr(case, passes), None, options.calls),
            names | {"passes": passes},
        )
        for fast in (record for record in earlier if key.items() <= record.items()):
            found["link_us"] = added = found["in_turn_us"] - fast["in_turn_us"]
            found["hidden"] = (found["in_turn_us"] - found["waves_us"]) / added
        yield harness.report(**key, **found)


def run(options: argparse.Namespace) -> list[Record]:
    records, measure = list[Record](), paced if dist.get_world_size() == 1 else on_ranks
    # Like one of several ranks, a lone one then waits on the host for its row count.
    with mock.patch("moe_comm.runtime.experts.forward.most_padded_tokens", lambda _: -1):
        for shape in options.shapes:
            for most in dict.fromkeys(options.max_tokens or [MAX_TOKENS, options.tokens]):
                records += measure(
                    options, Case(options, shape, most), shape=shape, max_tokens=most
                )
    return records


def arguments() -> argparse.ArgumentParser:
    parser = harness.parser(__doc__, ranks=1)
    add = parser.add_argument
    add("--shapes", nargs="+", choices=SHAPES, default=[*SHAPES][:2], help="of the layer")
    add("--tokens", type=int, default=8192, help="a rank")
    add("--max-tokens", type=int, nargs="+", help="by default the layer's, and then --tokens")
    add("--of-ranks", type=int, default=8, help="that a lone rank stands for one of")
    add("--rates", type=float, nargs="+", default=[370, 50], help="GB/s of the paced link")
    add("--against", type=Path, help="results with a fast link, for the time that this one adds")
    add("--calls", type=int, default=10, help="in a sample")
    return parser


if __name__ == "__main__":
    harness.main(run, arguments().parse_args())
