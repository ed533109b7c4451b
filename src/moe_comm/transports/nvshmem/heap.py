"""The one place that knows the sizes and offsets of the symmetric heap."""

import operator
from dataclasses import replace
from typing import NamedTuple

from moe_comm.formats import ll, routing
from moe_comm.formats.config import MAX_TOP_K, EPConfig, round_up
from moe_comm.formats.node_message import NodeMessageLayout
from moe_comm.formats.rows import LINE, row_room
from moe_comm.transports.base import WINDOW

# A rank sends message n only after it has received n - WINDOW. Every peer had then sent that one,
# and so had finished reading n - 2 * WINDOW: with that many banks, a sender never has to ask.
OUTBOX_BANKS = 2 * WINDOW
# Inboxes are S times larger, so there are fewer, and a sender first checks the peers' flags.
INBOX_BANKS = WINDOW
# The flags of a rank: for each channel, those of its last messages and one for those dropped; then
# combines read, and dispatches routed.
FLAG_BANKS = 2 * WINDOW
FLAGS = 2 * (FLAG_BANKS + 1) + 2
# A rank writes to its relays' inboxes for message n after the node barrier of n - 1, and so after
# they have added up n - 2.
RELAY_INBOX_BANKS = 2
WIDEST_ROW = 2**18  # Bytes, for the configs that share one heap.


class Region(NamedTuple):
    start: int
    bank_bytes: int
    banks: int = 1

    @property
    def end(self) -> int:
        return self.start + self.bank_bytes * self.banks


def _stacked(*regions: tuple[int, int]) -> list[Region]:
    """Regions of `(bytes in a bank, banks)`, one after another."""
    placed = [Region(0, 0)]
    for size, banks in regions:
        placed.append(Region(placed[-1].end, round_up(size, LINE), banks))
    return placed[1:]


def within(needed: tuple[Region | int, ...], present: tuple[Region | int, ...]) -> bool:
    """Whether each part of one layout is no larger than that of another."""
    sizes = ([getattr(part, "bank_bytes", part) for part in layout] for layout in (needed, present))
    return all(map(operator.le, *sizes))


class HeapLayout(NamedTuple):
    flags: Region  # uint64 [FLAGS, R]
    ll_dispatch: Region  # Cells of the LL protocol, which nothing else may write.
    ll_combine: Region
    zeros: Region  # Stands in for a masked rank's outbox, and for a row that is missing.
    outbox: Region  # Each bank: the routing that each owner has pushed here, then M rows.
    inbox: Region  # Each bank: [M, S] rows, or the [M, K] row numbers of a zero-copy combine.
    expert_rows: Region

    @staticmethod
    def of(
        config: EPConfig, zero_copy_rows: int, widest: int = 0, by_slot: bool = False
    ) -> "HeapLayout":
        """`widest` is the bytes of the longest row of any other config that is to fit."""
        tokens, row = config.round_size, row_room(config)
        block = 4 * config.ranks * routing.pushed_words(config)
        cells = ll.MOST_BANK_BYTES if widest else ll.LLLayout.of(config).bank_bytes
        regions = _stacked(
            (FLAGS * config.ranks * 8, 1),
            *((size, ll.BANKS) for size in cells),
            (max(4 * routing.records_start(config), row, widest), 1),
            (block + tokens * row, OUTBOX_BANKS),
            (tokens * (config.top_k if by_slot else config.fanout) * row, INBOX_BANKS),
            (zero_copy_rows * config.hidden * config.dtype.itemsize, 1),
        )
        return HeapLayout(*regions)

    @property
    def size(self) -> int:
        return self.expert_rows.end


class RelayLayout(NamedTuple):
    """The heap of a rank among several nodes. `node_message` describes slots."""

    passed: Region  # uint64 [2, R]: messages that the node's relays have passed on; barriers
    arrived: Region  # A line for each channel, bank and node: the flag of that message.
    zeros: Region  # Ends with the front of an empty node message.
    dispatch: Region  # Each bank: 2N - 1 slots.
    inbox: Region  # Each bank: for each node, min(K, G) rows for each token. Empty if G is 1.
    combine: Region  # Each bank: 2N - 1 slots, with no routing in front.
    front_room: int

    @staticmethod
    def of(messages: NodeMessageLayout, widest: int = 0) -> "RelayLayout":
        config, row = messages.config, row_room(messages.config)
        # The reasoning of OUTBOX_BANKS holds for both ends of a put.
        banks, rows = OUTBOX_BANKS * config.pipeline_depth, config.round_size * row
        terms = messages.nodes * messages.fanout if messages.node_size > 1 else 0
        front = messages.front_room
        if widest:  # A few tokens of any top-k are to fit too.
            few = replace(config, top_k=MAX_TOP_K, max_tokens=8 * config.fixed_rounds)
            front = max(front, messages._replace(config=few).front_room)
        regions = _stacked(
            (2 * config.ranks * 8, 1),
            (messages.nodes * LINE, 2 * banks),
            (max(front, row, widest), 1),
            (messages.slots * (front + rows), banks),
            (terms * rows, RELAY_INBOX_BANKS),
            (messages.slots * rows, banks),
        )
        return RelayLayout._make((*regions, front))

    @property
    def size(self) -> int:
        return self.combine.end
