"""A PROJECTION of FP8 dispatch and BF16 combine on 16 to 2,048 ranks. Nothing here is measured.

Bytes and messages come from real plans, made on the CPU, and heap sizes from the real layout. They
are priced at the given link rates, and at the kernel times in the results of latency.py and of
throughput.py on one rank. Links are taken to be free of congestion, ranks to be in step, and the
host to keep ahead of the GPU.
"""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from moe_comm import reference_kernels
from moe_comm.formats import routing
from moe_comm.formats.config import EPConfig
from moe_comm.formats.link import Link
from moe_comm.formats.maps import NodeSendMaps, SendMaps
from moe_comm.formats.node_message import MessageBanks, NodeMessageLayout, RankMap
from moe_comm.formats.quant import row_format
from moe_comm.formats.routing import SendRouting
from moe_comm.formats.rows import LINE
from moe_comm.runtime.experts.schedule import Machine, Model, Work, choose_schedule
from moe_comm.runtime.experts.workload import FLOPS
from moe_comm.transports.nvshmem import costs
from moe_comm.transports.nvshmem.heap import RelayLayout
from moe_comm.utils.device import DeviceLimits

HIDDEN, TOP_K, DECODE, PREFILL, GROUPS, WIDTH = 7168, 8, 128, 4096, 4, 2048
RESULTS = Path(__file__).parent / "results"

# DeepEP V1's documentation, for H800s with ConnectX-7 NICs: dispatch and combine, by ranks.
PUBLISHED = {
    DECODE: {16: "118 / 195 µs", 32: "155 / 273 µs", 64: "173 / 314 µs"},
    PREFILL: {16: "43 / 43 GB/s", 32: "58 / 57 GB/s", 64: "51 / 50 GB/s"},
}


class Load(NamedTuple):
    """Of one rank's batch. With uniform routing, a rank receives about as much as it sends."""

    node_visits: int  # (token, node) pairs, its own node's included.
    network_rows: int
    routing_bytes: int
    nvlink_rows: int


class Kernels(NamedTuple):
    """Microseconds."""

    calls: tuple[float, float]  # A dispatch's and a combine's on one node.
    launch: float  # A kernel with next to no work.
    per_byte: float  # Written.


def choose_experts(config: EPConfig, node_size: int, tokens: int) -> Tensor:
    """A large batch's tokens keep to four nodes, as in the published figures."""
    torch.manual_seed(0)  # A row of a table is then the same whichever others are asked for.
    scores, nodes = torch.rand(tokens, config.experts), config.ranks // node_size
    if tokens == PREFILL:
        kept = torch.rand(tokens, nodes).argsort(1) < GROUPS
        scores *= kept.repeat_interleave(config.experts // nodes, dim=1)
    return scores.topk(TOP_K).indices


def plan(messages: NodeMessageLayout, ids: Tensor) -> Load:
    """Makes rank 0's node messages."""
    config, cpu, limits = messages.config, torch.device("cpu"), DeviceLimits(1, True, 0)
    nodes = tuple(map(tuple, torch.arange(config.ranks).view(-1, messages.node_size).tolist()))
    rank_map, lines = RankMap.of(nodes, 0, cpu), messages.front_room // LINE
    block = torch.zeros(routing.block_words(config, config.round_size), dtype=torch.int32)
    new, status = block.new_zeros, torch.zeros(4, dtype=torch.int64)
    slots = MessageBanks(
        new((len(nodes) * lines + 1) * routing.LINE_WORDS), torch.tensor([lines]), lines
    )
    maps = SendMaps(new(len(ids), config.fanout), new(len(ids)), new(ids.shape), None)
    histogram = new(routing.histogram_shape(config, len(ids)))
    reference_kernels.histogram(ids, histogram, config, limits)
    node_visits, rows, routing_bytes = 0, 0, 0
    for round_ in range(config.rounds(len(ids))):
        reference_kernels.route(
            ids, None, histogram, round_, SendRouting(block), maps, status, config, limits
        )
        ranks = maps.ranks[config.round_tokens(round_, len(ids))]
        sent = NodeSendMaps(new(1 + len(nodes)), new(len(nodes)), ranks.clone(), ranks.clone())
        reference_kernels.pack_node_messages(ranks, block, slots, sent, rank_map, messages, limits)
        node_visits += int((sent.returned >= 0).sum())
        rows += int(sent.counts[2:].sum())
        routing_bytes += int(sent.header_bytes[1:].sum())
    other_peers = (maps.ranks >= 0) & (maps.ranks % messages.node_size != 0)
    return Load(node_visits, rows, routing_bytes, int(other_peers.sum()))


def measured(options: argparse.Namespace) -> dict[int, Kernels]:
    small, (card, *large) = (
        json.loads(path.read_text())["results"] for path in (options.latency, options.throughput)
    )
    staged = {r["tokens"]: r for r in small if r.get("kernels") == "staged"}
    decode, least = staged[DECODE], staged[1]
    launch = (least["dispatch_us"] + least["combine_us"]) / 10  # They have 6 and 4 kernels.
    calls = {r["call"]: r for r in reversed(large) if r.get("layout") == "expert"}
    whole_gpu = 2 / (card["copy_gb_per_s"] * 1e3)
    on_few_sms = calls["dispatch"]["us"] / (calls["dispatch"]["rows"] * 2 * HIDDEN)
    return {
        DECODE: Kernels((decode["dispatch_us"], decode["combine_us"]), launch, whole_gpu),
        PREFILL: Kernels(
            (calls["dispatch and cast"]["us"], calls["combine"]["us"]), launch, on_few_sms
        ),
    }


def arrange(options: argparse.Namespace, ranks: int, tokens: int) -> NodeMessageLayout:
    """As a dispatcher's constructor does."""
    node_size, put = options.ranks_per_node, costs.put_time(options.transport)
    config = costs.pipelined(
        EPConfig(0, ranks, max(256, ranks), HIDDEN, TOP_K, tokens, torch.bfloat16)
    )
    node_size = 1 if costs.goes_direct(config, node_size, put) else node_size

    def size(config: EPConfig) -> int:
        return RelayLayout.of(NodeMessageLayout(config, node_size)).size

    budget = int(options.heap_gib * 2**30)
    config = costs.within_budget(config, size, budget, ranks // node_size, put)
    return NodeMessageLayout(config, node_size)


def project(options: argparse.Namespace, kernels: Kernels, ranks: int, tokens: int) -> list[str]:
    node_size, messages = options.ranks_per_node, arrange(options, ranks, tokens)
    config, rounds = messages.config, messages.config.rounds(tokens)
    load, pipeline_depth = (
        plan(messages, choose_experts(config, node_size, tokens)),
        config.pipeline_depth,
    )
    times, rates = [], []
    # A dispatch has three kernels more than on one node, and one to rewrite; a combine one.
    rewritten = load.network_rows * (messages.node_size > 1)
    for row, routing_bytes, call, extra, more_rows in (
        (row_format(HIDDEN).stride, load.routing_bytes, kernels.calls[0], 4, rewritten),
        (2 * HIDDEN, 0, kernels.calls[1], 1, 0),
    ):
        launches = extra + (rounds - 1) * (extra + 5)
        work = call + launches * kernels.launch
        work += (load.node_visits + more_rows) * row * kernels.per_byte
        # Kernels that move rows over NVLink take as long as the slower of the two.
        node = max(
            work, load.nvlink_rows * row / (options.nvlink * 1e3) + launches * kernels.launch
        )
        network = (load.network_rows * row + routing_bytes) / (options.network * 1e3)
        network += rounds * (messages.nodes - 1) * costs.put_time(options.transport)
        # All but one round of the shorter stage is hidden behind the longer.
        waiting = rounds / pipeline_depth * options.latency_us
        times.append(max(node, network) + min(node, network) / pipeline_depth + waiting)
        rates.append(load.node_visits * row / times[-1] / 1e3)
    return [
        str(ranks),
        f"{times[0]:,.0f} / {times[1]:,.0f}",
        f"{rates[0]:.0f} / {rates[1]:.0f}",
        f"{rounds} of {config.round_size}",
        f"{RelayLayout.of(messages).size / 2**30:.2f}",
        PUBLISHED[tokens].get(ranks, "") if node_size == 8 else "",
    ]


def project_layer(options: argparse.Namespace, ranks: int) -> list[str]:
    """A bfloat16 layer of DeepSeek-V3's experts on H200s, as the layer's cost model prices it."""
    messages, row = arrange(options, ranks, PREFILL), 2 * HIDDEN
    config, ids = messages.config, choose_experts(messages.config, options.ranks_per_node, PREFILL)
    load, rounds = plan(messages, ids), config.rounds(PREFILL)
    received = sum(len(set(own)) for own in (ids // config.local_experts).tolist())
    rewritten = load.network_rows * (messages.node_size > 1)
    link = Link(
        rate=1e3 * options.nvlink * received / max(load.nvlink_rows, 1),
        network_rate=1e3 * options.network * PREFILL / load.network_rows,
        relayed=(load.network_rows + rewritten) / PREFILL,
    )
    machine, matrices = (
        Machine(132, FLOPS[90], 1, None, link),
        ((HIDDEN, 2 * WIDTH), (WIDTH, HIDDEN)),
    )
    sizes = (
        config.local_experts,
        PREFILL * TOP_K,
        received,
        PREFILL,
        rounds,
        PREFILL / config.round_size,
    )
    forward = Work(*sizes, 2, row, row, 0, 0, 0, matrices, ())
    backward = forward._replace(
        in_waves=tuple(m[::-1] for m in matrices[::-1]),
        afterwards=matrices,
        activation_bytes=12 * WIDTH,
        routes=False,
    )
    models = [Model(machine, work, rounds > 1) for work in (forward, backward)]
    chosen = choose_schedule(machine, forward, rounds > 1, False)
    if chosen is None:  # Then the rows are not ordered by round.
        models[1] = Model(machine, backward, False)
    in_turn = [Model(machine, work, False).in_turn() for work in (forward, backward)]
    last = models[1].time(models[1].fastest())
    waves = [models[0].time(chosen), last] if chosen else [in_turn[0], min(in_turn[1], last)]
    transfers = [model.transfers() for model in models]
    cells = (
        f"{first / 1e3:.1f} / {(first + second) / 1e3:.1f}"
        for first, second in (transfers, in_turn, waves)
    )
    return [str(ranks), str(rounds), *cells]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--ranks", type=int, nargs="+", default=[2**n for n in range(4, 12)], help="in all")
    add("--ranks-per-node", type=int, default=8, help="in an NVLink domain")
    add("--nvlink", type=float, default=costs.NVLINK_RATE / 1e3, help="GB/s each way")
    add("--network", type=float, default=costs.NETWORK_RATE / 1e3, help="GB/s each way, a rank")
    add("--heap-gib", type=float, default=costs.HEAP_BUDGET / 2**30, help="its budget")
    add("--transport", choices=["ibgda", "libfabric"], default="ibgda", help="NVSHMEM's")
    add("--latency-us", type=float, default=costs.LATENCY, help="of one put")
    add("--latency", type=Path, default=RESULTS / "latency.json", help="from latency.py")
    add("--throughput", type=Path, default=RESULTS / "throughput-1-rank.json", help="of one rank")
    options = parser.parse_args()
    node_size = options.ranks_per_node
    for ranks in options.ranks:
        if (
            node_size < 1
            or ranks % node_size
            or ranks <= node_size
            or max(256, ranks) % (ranks // node_size)
        ):
            parser.error(
                f"--ranks {ranks} does not make two or more nodes of {node_size} with equal "
                "shares of the experts. Pass a power of two times --ranks-per-node."
            )
    for tokens, kernels in measured(options).items():
        print(f"\nProjection, not a measurement: {tokens} tokens a rank, dispatch / combine\n")
        print("| Ranks | µs | GB/s | Rounds, and their tokens | Heap, GiB | DeepEP V1, published |")
        print("|---" * 6 + "|")
        for ranks in options.ranks:
            print(f"| {' | '.join(project(options, kernels, ranks, tokens))} |", flush=True)
    print(
        f"\nProjection, not a measurement: a layer, {PREFILL} tokens a rank, forward / both, ms\n"
    )
    print("| Ranks | Rounds | Transfers | Without waves | With waves |\n" + "|---" * 5 + "|")
    for ranks in (ranks for ranks in options.ranks if ranks <= 256):
        print(f"| {' | '.join(project_layer(options, ranks))} |", flush=True)


if __name__ == "__main__":
    main()
