"""How much of a layer's communication its waves hide, against the same layer without them.

A lone rank stands for one of `--of-ranks`, and runs the layer's operator over a paced link.
Several ranks use the link that they have. For a slow one on a single GPU, put the heap in host
memory with NVSHMEM_HEAP_KIND=SYSMEM, and give `--against` the results of a run without that.
"""

import argparse
import json
import statistics
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any
from unittest import mock

import harness
import torch
import torch.distributed as dist
from harness import Record
from pacing import paced_engine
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
UNPACED = 1e5  # GB/s
Timeline = list[tuple[str, int, int, int]]  # Each kernel's name, stream, start and end in µs.
GEMMS = "gemm", "weight_grad", "activate"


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
        self.layers: int = options.layers
        self.engine: Any
        if share == 1:
            kind = hidden, top_k, self.x.dtype, self.x.device
            self.engine = self.layer._pool.dispatcher(*kind)._engine
            return
        config = EPConfig(0, share, experts, hidden, top_k, max_tokens, self.x.dtype)
        self.engine = paced_engine(config, self.x.device)
        engines[name := self.engine.name] = self.engine
        spec = experts_key(ExpertsSpec(Activation(), False, None, True, True, True))
        given: Any = ids, self.weights, *self.layer.parameters(), *[None] * 7, [], None
        given += spec, name, 1.0, None
        self._run = lambda x: direct(experts_operator)(x, *given)[0]
        self._require_right(ids % (experts // share))

    @torch.no_grad()
    def _require_right(self, ids: Tensor) -> None:
        """Compares a few tokens with the dense experts."""
        self.engine.transport.set_rate(UNPACED)
        some = slice(None, None, len(ids) // 4)
        gate_up, down = (weight[ids[some]].float() for weight in self.layer.parameters())
        gate, up = torch.einsum("th,tkih->tki", self.x[some].float(), gate_up).chunk(2, 2)
        inner = gate * gate.sigmoid() * up * self.weights[some, :, None]
        harness.require_close(
            self._run(self.x)[some], torch.einsum("tki,tkhi->th", inner, down), 0.01
        )

    def forward(self) -> list[Tensor]:
        out = self._run(self.x)
        for _ in range(self.layers - 1):
            out = self._run(self.x + out)
        return [out]

    def both(self) -> list[Tensor]:
        (out,), given = self.forward(), (self.x, self.weights, *self.layer.parameters())
        return [out, *torch.autograd.grad(out, given, self._direction)]

    def in_turn(self) -> Any:
        """A scope in which the layer knows of no link, and so has no waves."""
        return mock.patch.object(self.engine.transport, "link", None)


def timelines(call: harness.Call, calls: int) -> list[Timeline]:
    """Of so many calls in a row, after as many that bring the GPU to its steady clock."""
    events = harness.kernels_of(call, 2 * calls)
    each, streams = (
        len(events) // (2 * calls),
        [*dict.fromkeys(e.device_resource_id for e in events)],
    )

    def timeline(own: list[Any]) -> Timeline:
        zero = own[0].time_range.start
        return [
            (
                harness.name_of(event),
                streams.index(event.device_resource_id),
                round(event.time_range.start - zero),
                round(event.time_range.end - zero),
            )
            for event in own
        ]

    return [timeline(events[-each * (n + 1) :][:each]) for n in range(calls)]


def gemm_time(kernels: Timeline) -> int:
    times = zip(kernels, harness.own_times(kernel[1:] for kernel in kernels), strict=True)
    return round(sum(time for (name, *_), time in times if any(part in name for part in GEMMS)))


def require_same(case: Case, call: Any) -> None:
    """The experts' gradients, which come last, are added in another order if there are rounds."""
    with case.in_turn():
        expected = call()
    for number, (actual, right) in enumerate(zip(call(), expected, strict=True)):
        if number < 3 and not torch.equal(actual, right):
            raise RuntimeError(f"waves changed the bits of result {number}")
        harness.require_close(local(actual).detach(), local(right).detach(), 2e-3 * case.layers)


def times(call: harness.Call, ways: dict[str, Any], calls: int) -> Record:
    """The ways are scopes. They take turns, since a GPU's clock drifts."""
    samples: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(5):
        for name, scope in ways.items():
            with scope():
                samples[name] += harness.wall_times(call, calls, 1)
    return {f"{name}_us": round(statistics.median(found)) for name, found in samples.items()}


def paced(options: argparse.Namespace, case: Case, **names: Any) -> Iterator[Record]:
    link = case.engine.transport

    @contextmanager
    def unpaced() -> Iterator[None]:
        link.set_rate(UNPACED)
        with case.in_turn():
            yield
        link.set_rate(rate)

    for rate, passes in product(options.rates, ("forward", "both")):
        link.set_rate(rate)
        require_same(case, call := getattr(case, passes))
        calls = max(int(options.sample_ms * 1e3 / harness.wall_times(call, 1, 1)[0]), 2)
        found = times(
            call, {"in_turn": case.in_turn, "waves": nullcontext, "unpaced": unpaced}, calls
        )
        with case.in_turn():
            link.take_time()
            call()
        transfers, saved = link.take_time(), found["in_turn_us"] - found["waves_us"]
        found |= {"transfers_us": round(transfers), "hidden": saved / transfers}
        yield (record := harness.report(**names, gb_per_s=rate, passes=passes, **found))
        if options.profile:
            harness.later.append(partial(add_profile, record, case, calls))


def add_profile(record: Record, case: Case, calls: int) -> None:
    """Splits what was not hidden into the GEMMs' slowdown and the rest.

    A forward pass of one round also gets its two timelines, for `plot.py`.
    """
    case.engine.transport.set_rate(record["gb_per_s"])
    with case.in_turn():
        before = timelines(call := getattr(case, record["passes"]), calls)
    after = timelines(call, calls)
    slowdown = statistics.mean(map(gemm_time, after)) - statistics.mean(map(gemm_time, before))
    exposed = record["transfers_us"] * (1 - record["hidden"]) - slowdown
    record |= {"exposed_us": round(exposed), "gemm_slowdown_us": round(slowdown)}
    harness.report(**record)
    if record["passes"] == "forward" and record["max_tokens"] >= len(case.x):
        record["timelines"] = [before[0], after[0]]


def on_ranks(options: argparse.Namespace, case: Case, **names: Any) -> Iterator[Record]:
    earlier = json.loads(options.against.read_text())["results"] if options.against else []
    for passes in "forward", "both":
        require_same(case, call := getattr(case, passes))
        found = times(call, {"in_turn": case.in_turn, "waves": nullcontext}, options.calls)
        key = names | {"passes": passes}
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
    add("--layers", type=int, default=1, help="calls of the layer in a row, for one backward pass")
    add("--of-ranks", type=int, default=8, help="that a lone rank stands for one of")
    add("--rates", type=float, nargs="+", default=[370, 50], help="GB/s of the paced link")
    add("--against", type=Path, help="results with a fast link, for the time that this one adds")
    add("--sample-ms", type=float, default=100, help="of calls in a row, on a paced link")
    add("--calls", type=int, default=4, help="in a sample, on several ranks")
    return parser


if __name__ == "__main__":
    harness.main(run, arguments().parse_args())
