"""The format of a node message: all that one owner sends to one node in one round.

It goes to the *relay*, the rank of that node with the owner's local rank. It holds each token once,
with routing that numbers tokens within the message. So the node's ranks read it as they would an
owner's outbox. A node's *distance* is how many nodes after this rank's own it comes, in a circle.

Rows run forwards from the message's origin and routing backwards, so that one put takes both and
nothing unused:

    ... each token's ranks in this node, counted | records, by local rank | head ^ rows ...

The message for the owner's own node is its outbox, and has every token. A bank has 2N - 1 slots
for messages: slot k is sent to the node at distance k, and slot N - 1 + k receives from it. A
combine's sums return through the same slots, row for row.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_comm.cluster.topology import Nodes
from moe_comm.formats import routing
from moe_comm.formats.config import MAX_EXPERTS, EPConfig, ceil_div, round_up
from moe_comm.formats.rows import LINE

# The words of a head.
ROWS = 0
RECORDS = 1
HEADERS = 2  # From here, `routing`'s header for each local rank. START counts from the head.


class NodeMessageLayout(NamedTuple):
    """The sizes of node messages."""

    config: EPConfig
    node_size: int

    @property
    def nodes(self) -> int:
        return self.config.ranks // self.node_size

    @property
    def slots(self) -> int:
        return 2 * self.nodes - 1

    @property
    def fanout(self) -> int:
        return min(self.config.top_k, self.node_size)

    @property
    def head_words(self) -> int:
        return HEADERS + self.node_size * routing.header_words(self.config)

    @property
    def front_room(self) -> int:
        """The bytes of a slot that lie before its origin. They do not depend on E."""
        head = HEADERS + self.node_size * (routing.COUNTS + 1) + ceil_div(MAX_EXPERTS, self.nodes)
        per_token = self.fanout * routing.record_words(self.config) + 1
        return round_up(4 * (head + self.config.round_size * per_token), LINE)

    def arrival_slot(self, distance: int) -> int:
        return self.nodes - 1 + distance if distance else 0


class RankMap(NamedTuple):
    """Ranks by *position*, which is distance * G + local rank."""

    ranks: Tensor  # int32 [R]: the rank at each position
    positions: Tensor  # int32 [R]: each rank's position

    @staticmethod
    def of(nodes: Nodes, rank: int, device: torch.device) -> "RankMap":
        own = next(number for number, node in enumerate(nodes) if rank in node)
        ranks = torch.tensor(nodes[own:] + nodes[:own], dtype=torch.int32, device="cpu").flatten()
        return RankMap(ranks.to(device), ranks.argsort().int().to(device))


class DirectPuts(NamedTuple):
    """What `route_and_pack` needs to write whole node messages, if each rank is a node."""

    distances: Tensor | None = None  # int32 [R]
    counts: Tensor | None = None  # The rest is `NodeSendMaps`.
    header_bytes: Tensor | None = None
    sent: Tensor | None = None
    returned: Tensor | None = None


class MessageBanks(NamedTuple):
    """The origin of the first slot is at `words`, moved by `table[0]` lines."""

    words: Tensor
    table: Tensor
    lines: int  # From one slot to the next.
