"""The part of `layer.py` without gradients: one rank's forward pass, on experts in each format."""

import argparse
import copy
import statistics
from collections import defaultdict
from functools import partial
from importlib.util import find_spec
from typing import Any

import harness
import torch
import vllm_layers
from harness import Record
from torch import Tensor
from vllm_layers import Candidate

from moe_comm import quantize_experts

PASSES = 10  # In a graph, each on tokens of its own, so that L2 does not hold their experts.
MOST_ERROR = {"bfloat16": 0.01, "fp8": 0.1, "mxfp4": 0.3}


def error_of(candidate: Candidate, layer: Any, x: Tensor, out: Tensor) -> float:
    """Against float64 on `layer`'s weights, which are not cast.

    It is the median of 16 tokens', since routers break ties differently.
    """
    some = slice(None, None, max(len(x) // 16, 1))
    ids, weights = (part[some] for part in layer.router(x)[:2])
    gate_up, down = layer.experts.gate_up_proj, layer.experts.down_proj

    def one(token: Tensor, own: Tensor, shares: Tensor) -> Tensor:
        inner = candidate.activation(*(gate_up[own].double() @ token.double()).chunk(2, 1))
        return torch.einsum("k,ki,khi->h", shares.double(), inner, down[own].double())

    return statistics.median(
        map(harness.relative_error, out[some], map(one, x[some], ids, weights))
    )


def captured(
    candidate: Candidate, layer: Any, kind: str, xs: list[Tensor]
) -> tuple[harness.Call, float]:
    """A graph with a pass on each of `xs`, and its error, which is checked."""
    eager = candidate.run(xs[-1]).float()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outs = [candidate.run(x) for x in xs]
    graph.replay()
    if candidate.deterministic:
        harness.require_close(outs[-1], eager, 1e-6)
    error = statistics.median(map(partial(error_of, candidate, layer), xs, outs))
    if not error < MOST_ERROR[kind]:
        raise RuntimeError(f"wrong result from {kind} experts: relative error {error}")
    return graph.replay, error


def large_batch(candidates: dict[str, Candidate], layer: Any, kind: str, x: Tensor) -> list[Record]:
    calls, found = dict[tuple[str, str], harness.Call](), defaultdict[str, Record](dict)
    for name, candidate in candidates.items():
        calls[name, "forward_us"] = partial(candidate.run, x)
        calls[name, "graph_us"], found[name]["error"] = captured(candidate, layer, kind, [x])
    for (name, how), time in harness.in_rotation(calls).items():
        found[name][how] = time
    return [harness.report(experts=kind, tokens=len(x), layer=n, **found[n]) for n in candidates]


def decoding(
    candidates: dict[str, Candidate], layer: Any, kind: str, xs: list[Tensor], expert_us: float
) -> list[Record]:
    """Graphs in turns, against reading their experts once. One takes `expert_us` to read."""
    graphs = {name: captured(each, layer, kind, xs)[0] for name, each in candidates.items()}
    turns = [{name: harness.gpu_time(graph) for name, graph in graphs.items()} for _ in range(9)]
    reading = statistics.mean(len(layer.router(x)[0].unique()) for x in xs) * expert_us
    records = []
    for name in candidates:
        time = statistics.median(turn[name] for turn in turns) / PASSES
        found = {"graph_us": time, "reading_us": reading, "over_reading": time / reading}
        records.append(harness.report(experts=kind, tokens=len(xs[0]), layer=name, **found))
    return records


@torch.no_grad()
def run(options: argparse.Namespace, layer: Any) -> list[Record]:
    new_tokens = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    records, rate = [], harness.copy_rate()
    kinds: list[Any] = ["bfloat16", *options.formats]
    for kind in kinds:
        own = layer if kind == "bfloat16" else quantize_experts(copy.deepcopy(layer), kind)
        peers = vllm_layers.makers(own, kind) if find_spec("vllm") else {}
        candidates = {"moe_comm": Candidate(own, deterministic=True)}
        candidates |= {n: make() for n, make in peers.items() if n in (options.layers or peers)}
        batches = [new_tokens(tokens, options.hidden) for tokens in options.tokens]
        # The largest goes first, since vLLM's workspace moves when it grows.
        for x in sorted(batches, key=len, reverse=True):
            records += large_batch(candidates, layer, kind, x)
        expert_us = sum(parameter[0].nbytes for parameter in own.experts.parameters()) / rate
        for tokens in options.decode:
            xs = [new_tokens(tokens, options.hidden) for _ in range(PASSES)]
            records += decoding(candidates, layer, kind, xs, expert_us)
            batches.append(xs[0])
        for x in batches if options.profile else ():
            for name, candidate in candidates.items():
                call = torch.no_grad()(partial(candidate.run, x))
                harness.profile_later(f"{name}, {kind}, {len(x)} tokens", call)
    return records
