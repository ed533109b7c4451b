"""How the hop between nodes is arranged: in how many waves, and whether through relays."""

from dataclasses import replace

from moe_comm.parcels import Parcels
from moe_comm.shape import Shape, ceil_div
from moe_comm.transports.base import row_room
from moe_comm.transports.heap import RelayLayout

# Bytes a microsecond, each way: an H800's NVLink and a 400 Gb/s NIC.
NVLINK_RATE = 160e3
NETWORK_RATE = 50e3
# NVSHMEM's copy by one block, which is how a put reaches a GPU of the same node. On an H200.
BLOCK_RATE = 8e3
# Microseconds. A short kernel is measured on an H200; the cost of a put is an assumption.
KERNEL_TIME = 2.5
PUT_TIME = 0.1

_WAVE_BYTES = 2**24  # A third of a millisecond on the network.
_MOST_WAVES = 8
_DIRECT_HEAP = 2**28  # Direct puts need room for each rank. They may always have this much.


def in_waves(shape: Shape) -> Shape:
    waves = ceil_div(shape.max_tokens * row_room(shape), _WAVE_BYTES)
    return replace(shape, waves=min(waves, _MOST_WAVES, shape.max_tokens))


def _round_trip(shape: Shape, seats: int, direct: bool) -> float:
    """Microseconds for M tokens with uniform routing, less what both ways have in common."""
    ranks, nodes, batch = shape.ranks, shape.ranks // seats, shape.max_tokens * row_room(shape)
    to_rank, to_node = (batch * (1 - (1 - 1 / n) ** shape.top_k) for n in (ranks, nodes))
    if direct:
        one_way = max(to_rank * (ranks - seats) / NETWORK_RATE, to_rank / BLOCK_RATE)
        return 2 * (one_way + (ranks - 1) * PUT_TIME)
    network = to_node * (nodes - 1) / NETWORK_RATE + (nodes - 1) * PUT_TIME
    within = to_rank * nodes * (seats - 1) / NVLINK_RATE
    # Passing parcels on, the meeting, and the node's sum.
    return 2 * (network + within) + 3 * KERNEL_TIME


def goes_direct(shape: Shape, seats: int) -> bool:
    """Whether to put each row straight to its rank. Every rank comes to the same answer."""
    direct, relayed = (RelayLayout.of(Parcels(shape, n)).size for n in (1, seats))
    faster = _round_trip(shape, seats, True) < _round_trip(shape, seats, False)
    return faster and direct <= max(relayed, _DIRECT_HEAP)
