"""How much of a layer's communication its waves hide, against the same layer without them.

A lone rank stands for one of `--of-ranks`, and runs the layer's operator over a paced link.
Several ranks use the link that they have. For a slow one on a single GPU, put the heap in host
memory with NVSHMEM_HEAP_KIND=SYSMEM, and give `--against` the results of a run without that.
"""

import argparse
import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import harness
import torch
import torch.distributed as dist
from harness import Record
from pacing import PacedTransport, paced_engine
from torch import Tensor

from moe_comm import MoELayer
from moe_comm.formats.config import EPConfig
from moe_comm.formats.experts import Activation
from moe_comm.nn.pool import MAX_TOKENS
from moe_comm.nn.sharding import local
from moe_comm.ops.define import direct
from moe_comm.ops.experts import experts as experts_operator
from moe_comm.ops.plans import engines
from moe_comm.ops.specs import experts_key
from moe_comm.runtime.experts.spec import ExpertsSpec

# Hidden size, an expert's width, experts and top-k.
SHAPES = {
    "Qwen3-30B-A3B": (2048, 768, 128, 8),
    "DeepSeek-V3": (7168, 2048, 256, 8),
    "wide": (2048, 4096, 32, 8),
}
GEMMS = "grouped_gemm", "weight_grad", "activate"


class Case:
    """A layer with uniform routing, and its passes."""

    def __init__(self, options: argparse.Namespace, shape: str, max_tokens: int) -> None:
        hidden, width, experts, top_k = SHAPES[shape]
        ids, self.weights = harness.uniform_routing(options.tokens, experts, top_k)
        self.x = torch.randn(options.tokens, hidden, dtype=torch.bfloat16, device="cuda")
        self._direction, router = torch.randn_like(self.x.requires_grad_()), harness.Recorded()
        router.ids, router.weights = ids, self.weights.requires_grad_()
        share = options.of_ranks if dist.get_world_size() == 1 else 1
        settings = {"max_tokens": max_tokens, "ranks_per_node": options.ranks_per_node}
        self.layer: Any = MoELayer(
            hidden, width, experts // share, top_k, router=router, dtype=self.x.dtype, **settings
        )
        self._run: Any = self.layer
        self.engine: Any
        if share == 1:
            kind = hidden, top_k, self.x.dtype, self.x.device
            self.engine = self.layer._pool.dispatcher(*kind)._engine
            return
        config = EPConfig(0, share, experts, hidden, top_k, max_tokens, self.x.dtype)
        self.engine = engines["paced"] = paced_engine(config, self.x.device)
        spec = experts_key(ExpertsSpec(Activation(), False, None, True, True, True))
        given = ids, self.weights, *self.layer.parameters(), *[None] * 6, spec, "paced", 1.0, None
        self._run = lambda x: direct(experts_operator)(x, *given)[0]
        self._require_right(ids % (experts // share))

    @torch.no_grad()
    def _require_right(self, ids: Tensor) -> None:
        """Compares a few tokens with the dense experts."""
        self.engine.transport.set_rate(1e4)
        some = slice(None, None, len(ids) // 4)
        gate_up, down = (weight[ids[some]].float() for weight in self.layer.parameters())
        gate, up = torch.einsum("th,tkih->tki", self.x[some].float(), gate_up).chunk(2, 2)
        inner = gate * gate.sigmoid() * up * self.weights[some, :, None]
        harness.require_close(
            self._run(self.x)[some], torch.einsum("tki,tkhi->th", inner, down), 0.01
        )

    def forward(self) -> list[Tensor]:
        return [self._run(self.x)]

    def both(self) -> list[Tensor]:
        out, given = self._run(self.x), (self.x, self.weights, *self.layer.parameters())
        return [out, *torch.autograd.grad(out, given, self._direction)]

    def in_turn(self) -> Any:
        """A scope in which the layer knows of no link, and so has no waves."""
        return mock.patch.object(self.engine.transport, "link", None)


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


def compare(case: Case, call: Any, calls: int) -> Record:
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
    if not isinstance(link := case.engine.transport, PacedTransport):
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
    for rate in options.rates:
        case.engine.transport.set_rate(rate)
        for passes in "forward", "both":
            found = compare(case, getattr(case, passes), options.calls)
            timelines = found.pop("timelines")
            record = harness.report(**names, gb_per_s=rate, passes=passes, **found)
            yield record | ({"timelines": timelines} if options.profile else {})


def on_ranks(options: argparse.Namespace, case: Case, **names: Any) -> Iterator[Record]:
    earlier = json.loads(options.against.read_text())["results"] if options.against else []
    for passes in "forward", "both":
        found, key = (
            compare(case, getattr(case, passes), options.calls),
            names | {"passes": passes},
        )
        for fast in (record for record in earlier if key.items() <= record.items()):
            found["link_us"] = added = found["in_turn_us"] - fast["in_turn_us"]
            found["hidden"] = (found["in_turn_us"] - found["waves_us"]) / added
        yield harness.report(**key, **found)


def run(options: argparse.Namespace) -> list[Record]:
    records, measure = list[Record](), paced if dist.get_world_size() == 1 else on_ranks
    for shape in options.shapes:
        for most in dict.fromkeys(options.max_tokens or [MAX_TOKENS, options.tokens]):
            records += measure(options, Case(options, shape, most), shape=shape, max_tokens=most)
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
