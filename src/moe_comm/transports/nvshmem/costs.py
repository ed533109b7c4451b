"""The cost model that chooses the rounds between nodes, and relays or direct puts."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from moe_comm.cluster.gpus import Gpu
from moe_comm.formats.config import EPConfig, ceil_div
from moe_comm.formats.link import Link
from moe_comm.formats.node_message import NodeMessageLayout
from moe_comm.formats.rows import row_room
from moe_comm.transports.nvshmem.heap import RelayLayout

# Bytes a microsecond, each way: an H800's NVLink and a 400 Gb/s NIC.
NVLINK_RATE = 160e3
NETWORK_RATE = 50e3
# NVSHMEM's copy by one block, which is how a put reaches a GPU of the same node. On an H200.
BLOCK_RATE = 8e3
# Microseconds. A short kernel is measured on an H200; the cost of a put is an assumption.
KERNEL_TIME = 2.5
PUT_TIME = 0.1
LATENCY = 5.0  # Of one put; an assumption too.
_USABLE = 0.82  # Of a link's nominal rate.
_PCIE = 32.0  # GB/s, if the driver does not say.

_LL_BYTES = 2**21  # For all ranks on a GPU. Beyond that, the LL protocol loses on an H200.
_ROUND_BYTES = 2**24  # A third of a millisecond on the network.
_MOST_IN_FLIGHT = 8
HEAP_BUDGET = 2**31  # Between nodes, unless the caller sets one.
_ROUND_KERNELS = 8
_DIRECT_HEAP = 2**28  # Direct puts need room for each rank. They may always have this much.


def link_of(
    config: EPConfig, gpu: Gpu, sharing: int, node_size: int, kind: str | None, in_host: bool
) -> Link | None:
    """`sharing` ranks use this GPU. `node_size` is 1 for direct puts, and `kind` is the network's.

    `in_host` says that the heap is in host memory.
    """
    link, nodes, pcie = Link(), config.ranks // node_size, 1e3 * _USABLE * (gpu.pcie or _PCIE)
    if in_host and config.ranks > 1:
        link = Link(pcie / sharing, pcie / sharing)
    elif node_size > sharing:
        rate = 1e3 * _USABLE * gpu.nvlink_rate if gpu.nvlink_rate else pcie
        link = Link(rate * node_size / (node_size - sharing) / sharing)
    if nodes > 1:
        visits = (nodes - 1) * (1 - (1 - 1 / nodes) ** config.top_k)
        # To expect a faster network than there is would leave the rest of its time exposed.
        rate = (NETWORK_RATE if kind else BLOCK_RATE) / visits / 2
        link = link._replace(network_rate=rate, relayed=visits * (1 + (node_size > 1)))
    return None if link == Link() else link


def ll_bytes(link: Link | None, sharing: int, in_host: bool) -> float:
    """The most that a rank sends by the LL protocol, which doubles them to save a kernel's time.

    `link` is that within its node.
    """
    return 0 if in_host else min(KERNEL_TIME * (link or Link()).rate, _LL_BYTES / sharing)


def ll_saves_trips(link: Link | None) -> bool:
    """Within one GPU, the LL protocol pays only where it saves a launch too."""
    return link is not None


def pipelined(config: EPConfig) -> EPConfig:
    pipeline_depth = ceil_div(config.max_tokens * row_room(config), _ROUND_BYTES)
    return replace(config, pipeline_depth=min(pipeline_depth, _MOST_IN_FLIGHT, config.max_tokens))


def put_time(network: str | None) -> float:
    """libfabric waits for each put's completion before it starts the next."""
    return 2 * LATENCY if network == "libfabric" else PUT_TIME


def _round_trip(config: EPConfig, node_size: int, direct: bool, put: float) -> float:
    """Microseconds for M tokens with uniform routing, less what both ways have in common."""
    ranks, nodes = config.ranks, config.ranks // node_size
    batch = config.max_tokens * row_room(config)
    to_rank, to_node = (batch * (1 - (1 - 1 / n) ** config.top_k) for n in (ranks, nodes))
    if direct:
        one_way = max(to_rank * (ranks - node_size) / NETWORK_RATE, to_rank / BLOCK_RATE)
        return 2 * (one_way + (ranks - 1) * put)
    network = to_node * (nodes - 1) / NETWORK_RATE + (nodes - 1) * put
    within = to_rank * nodes * (node_size - 1) / NVLINK_RATE
    # Three more kernels: to pass messages on, for the node barrier, and for the node's sum.
    return 2 * (network + within) + 3 * KERNEL_TIME


def goes_direct(config: EPConfig, node_size: int, put: float = PUT_TIME) -> bool:
    """Whether to put each row straight to its rank. Every rank comes to the same answer."""
    direct, relayed = (RelayLayout.of(NodeMessageLayout(config, n)).size for n in (1, node_size))
    faster = _round_trip(config, node_size, True, put) < _round_trip(config, node_size, False, put)
    return faster and direct <= max(relayed, _DIRECT_HEAP)


def _cost_of_rounds(config: EPConfig, nodes: int, put: float) -> float:
    """Microseconds. Of the work within a node, one round in each group is not hidden."""
    within = config.max_tokens * row_room(config) * config.fanout / NVLINK_RATE
    within += config.fixed_rounds * _ROUND_KERNELS * KERNEL_TIME
    waits = config.round_groups * LATENCY + config.fixed_rounds * (nodes - 1) * put
    return within / config.pipeline_depth + waits


def within_budget(
    config: EPConfig,
    size: Callable[[EPConfig], int],
    budget: int,
    nodes: int,
    put: float = PUT_TIME,
) -> EPConfig:
    """The config with the fastest rounds whose heap has a `size` within the budget.

    If none has, it is the one with the smallest heap: one token in each round.
    """
    if size(config) <= budget:
        return config
    fitting = []
    for depth in range(1, config.pipeline_depth + 1):

        def size_for(tokens: int, depth: int = depth) -> int:
            return size(replace(config, max_tokens=tokens * depth, pipeline_depth=depth))

        if tokens := bisect_right(range(1, config.max_tokens + 1), budget, key=size_for):
            fitting.append(config.in_rounds_of(tokens, depth))
    cost = partial(_cost_of_rounds, nodes=nodes, put=put)
    return min(fitting, key=cost, default=config.in_rounds_of(1, 1))
