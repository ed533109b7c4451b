"""The cost model that chooses the pipeline depth between nodes, and relays or direct puts."""

from dataclasses import replace

from moe_comm.formats.config import EPConfig, ceil_div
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

_ROUND_BYTES = 2**24  # A third of a millisecond on the network.
_MOST_IN_FLIGHT = 8
_DIRECT_HEAP = 2**28  # Direct puts need room for each rank. They may always have this much.


def pipelined(config: EPConfig) -> EPConfig:
    pipeline_depth = ceil_div(config.max_tokens * row_room(config), _ROUND_BYTES)
    return replace(config, pipeline_depth=min(pipeline_depth, _MOST_IN_FLIGHT, config.max_tokens))


def _round_trip(config: EPConfig, node_size: int, direct: bool) -> float:
    """Microseconds for M tokens with uniform routing, less what both ways have in common."""
    ranks, nodes = config.ranks, config.ranks // node_size
    batch = config.max_tokens * row_room(config)
    to_rank, to_node = (batch * (1 - (1 - 1 / n) ** config.top_k) for n in (ranks, nodes))
    if direct:
        one_way = max(to_rank * (ranks - node_size) / NETWORK_RATE, to_rank / BLOCK_RATE)
        return 2 * (one_way + (ranks - 1) * PUT_TIME)
    network = to_node * (nodes - 1) / NETWORK_RATE + (nodes - 1) * PUT_TIME
    within = to_rank * nodes * (node_size - 1) / NVLINK_RATE
    # Three more kernels: to pass messages on, for the node barrier, and for the node's sum.
    return 2 * (network + within) + 3 * KERNEL_TIME


def goes_direct(config: EPConfig, node_size: int) -> bool:
    """Whether to put each row straight to its rank. Every rank comes to the same answer."""
    direct, relayed = (RelayLayout.of(NodeMessageLayout(config, n)).size for n in (1, node_size))
    faster = _round_trip(config, node_size, True) < _round_trip(config, node_size, False)
    return faster and direct <= max(relayed, _DIRECT_HEAP)
