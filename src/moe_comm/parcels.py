"""The format of a *parcel*: all that one owner sends to one node in one round.

A rank's *seat* is its place within its node, and a node's *distance* is how many nodes after this
rank's own it comes, in a circle. A parcel goes to the rank in the owner's seat, its *relay*. It
holds each token once, and routing in which tokens have their numbers within the parcel. So to the
node's ranks it looks like an owner's outbox, and the relay like that owner.

Rows run forwards from a parcel's origin and its routing backwards, so that one put takes both and
nothing unused:

    ... depths, backwards | records, by seat | head ^ rows ...

A token's depth is the number of the node's ranks that it visits. The parcel for the owner's own
node is its outbox: it has every token, whatever its depth.

A bank has 2N - 1 slots for parcels. Slot k is for the node at distance k, and slot N - 1 + k
receives from it. A combine's sums return through the same slots, row for row.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_comm import routing
from moe_comm.plan import Hop, Unwrapped, Wrapped
from moe_comm.rows import LINE
from moe_comm.shape import MAX_EXPERTS, Shape, ceil_div, round_up
from moe_comm.topology import Nodes

# The words of a head.
ROWS = 0
RECORDS = 1
HEADERS = 2  # From here, `routing`'s header for each seat. START counts from the head.


class Parcels(NamedTuple):
    """The sizes of parcels."""

    shape: Shape
    seats: int

    @property
    def nodes(self) -> int:
        return self.shape.ranks // self.seats

    @property
    def slots(self) -> int:
        return 2 * self.nodes - 1

    @property
    def visits(self) -> int:
        return min(self.shape.top_k, self.seats)

    @property
    def head_words(self) -> int:
        return HEADERS + self.seats * routing.header_words(self.shape)

    @property
    def front_room(self) -> int:
        """The bytes of a slot that lie before its origin. They do not depend on E."""
        head = HEADERS + self.seats * (routing.COUNTS + 1) + ceil_div(MAX_EXPERTS, self.nodes)
        per_token = self.visits * routing.record_words(self.shape) + 1
        return round_up(4 * (head + self.shape.round_size * per_token), LINE)

    def arrival_slot(self, distance: int) -> int:
        return self.nodes - 1 + distance if distance else 0


def hop_sizes(parcels: Parcels, tokens: int) -> list[tuple[int, ...] | None]:
    """The shapes of the fields of `Wrapped` and `Unwrapped`."""
    nodes, most = parcels.nodes, parcels.nodes * parcels.shape.round_size
    wrapped = (1 + nodes,), (nodes,), *[(tokens, parcels.shape.fanout)] * 2
    sums = [None] * 3 if parcels.seats == 1 else [(most,), (most, parcels.visits), (most,)]
    return [*wrapped, (2 + nodes,), *sums]


def empty_hop(parcels: Parcels, tokens: int, device: torch.device) -> Hop:
    sizes = hop_sizes(parcels, tokens)
    maps = [size and torch.empty(size, dtype=torch.int32, device=device) for size in sizes]
    return Wrapped._make(maps[:4]), Unwrapped._make(maps[4:])


class Seating(NamedTuple):
    """Ranks by *position*, which is distance * G + seat."""

    ranks: Tensor  # int32 [R]: the rank at each position
    positions: Tensor  # int32 [R]: each rank's position

    @staticmethod
    def of(nodes: Nodes, rank: int, device: torch.device) -> "Seating":
        own = next(number for number, node in enumerate(nodes) if rank in node)
        ranks = torch.tensor(nodes[own:] + nodes[:own], dtype=torch.int32, device="cpu").flatten()
        return Seating(ranks.to(device), ranks.argsort().int().to(device))


class Slots(NamedTuple):
    """The origin of the first slot is at `words`, moved by `table[0]` lines."""

    words: Tensor
    table: Tensor
    lines: int  # From one slot to the next.
