"""Times each kind of link, with every rank sending to one neighbour at once."""

import re
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from moe_comm import Dispatcher
from moe_comm.cli.diagnostics import Machine
from moe_comm.cluster.group import Group

_CALLS = 20


class _Link(NamedTuple):
    kind: str
    peer: int
    nominal: float | None  # GB/s each way, for one rank.


def _between(machines: list[tuple[Machine, int]], own: int, peer: int, far: bool) -> _Link:
    (machine, number), (other, its_number) = machines[own], machines[peer]
    if not machine.gpus:
        return _Link("CPUs", peer, None)
    gpu, its_gpu = machine.gpus[number], other.gpus[its_number]
    if gpu.uuid == its_gpu.uuid:
        return _Link("one shared GPU", peer, None)
    if machine.name != other.name and (far or not gpu.fabric):
        rates = (
            re.match(r"[\d.]+", port.rate) for port in machine.host.ports if port.state == "ACTIVE"
        )
        return _Link(
            "network", peer, max((float(rate[0]) / 8 for rate in rates if rate), default=None)
        )
    if gpu.nvlinks:
        return _Link("NVLink", peer, gpu.nvlink_rate)
    return _Link("PCIe", peer, gpu.pcie)


def _links(ep: Dispatcher, machines: list[tuple[Machine, int]], rank: int) -> Iterator[_Link]:
    """To the next rank of this node, and to this rank's relay on the next node."""
    nodes = ep.nodes or (tuple(range(len(machines))),)
    number, node = next((number, node) for number, node in enumerate(nodes) if rank in node)
    if len(node) > 1:
        yield _between(machines, rank, node[(node.index(rank) + 1) % len(node)], False)
    if len(nodes) > 1:
        link = _between(machines, rank, nodes[(number + 1) % len(nodes)][node.index(rank)], True)
        yield link if link.kind == "network" else link._replace(kind=f"puts, {link.kind}")


def _seconds(ep: Dispatcher, group: Group, call: Callable[[], object]) -> float:
    """Of one of many calls in a row, on the slowest rank. A graph leaves out the host's time."""

    def calls() -> None:
        for _ in range(_CALLS):
            call()

    call()
    run: Callable[[], None] = calls
    if ep.transport == "nvshmem" and ep.device.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            calls()
        run = graph.replay
    run()
    samples = []
    for _ in range(3):
        ep.stats(reset=True)
        ep.check()
        group.gather(None)
        start = time.perf_counter()
        run()
        ep.check()
        samples.append(max(group.gather(time.perf_counter() - start)) / _CALLS)
    return statistics.median(samples)


def slow_ranks(waits: list[list[float]], call: float) -> dict[int, float]:
    """From how long each rank waited for each other in a call, those that hold up the rest.

    For such a rank the longest wait is a third of the call, and three times the usual one.
    """
    longest = [max(column) for column in zip(*waits, strict=True)]
    least = max(call / 3, 3 * statistics.median_low(longest))
    return {rank: waited for rank, waited in enumerate(longest) if waited > least}


@torch.no_grad()
def measure(
    ep: Dispatcher,
    shape: dict[str, Any],
    decodes: bool,
    machines: list[tuple[Machine, int]],
    report: dict[str, Any],
) -> None:
    """Collective. Adds to the report a one-token dispatch's time, or else a large one's rate."""
    group, tokens = Group(None), 1 if decodes else shape["max_tokens"]
    firsts = group.gather(ep.local_experts.start)
    x = torch.ones(tokens, shape["hidden"], dtype=shape["dtype"], device=ep.device)
    ids = torch.full((tokens, shape["top_k"]), -1, device=ep.device)
    for number, link in enumerate(_links(ep, machines, group.rank)):
        ids[:, 0], everyones = firsts[link.peer], group.gather(link)
        # A row count that is fixed has the collective transport send every rank `max_tokens` rows.
        rows = tokens if ep.transport == "nvshmem" else None
        call = _seconds(ep, group, partial(ep.dispatch, x, ids, layout="rank", capacity=rows))
        kind = " and ".join(sorted({link.kind for link in everyones}))
        if decodes:
            nominal = min((link.nominal for link in everyones if link.nominal), default=None)
            report["links"].append(
                {"kind": kind, "nominal_gb_s": nominal, "latency_us": call * 1e6}
            )
            continue
        report["links"][number]["gb_s"] = x.nbytes / call / 1e9
        if (waited := ep.stats().dispatch_wait_ns) is not None:
            waits = group.gather((waited / (1e9 * _CALLS)).tolist())
            for rank, seconds in slow_ranks(waits, call).items():
                report["slow_ranks"].append(
                    {"rank": rank, "kind": kind, "waited_us": round(seconds * 1e6)}
                )
