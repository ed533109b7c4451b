"""The one place that knows the sizes and offsets of the symmetric heap."""

from typing import NamedTuple

from moe_comm import routing
from moe_comm.rows import LINE
from moe_comm.shape import Shape, round_up
from moe_comm.transports.base import WINDOW, row_room

# A rank sends message n only after it has received n - WINDOW. Every peer had then sent that one,
# and so had finished reading n - 2 * WINDOW: with that many banks, a sender never has to ask.
OUTBOX_BANKS = 2 * WINDOW
# Inboxes are S times larger, so there are fewer, and a sender first checks the peers' flags.
INBOX_BANKS = WINDOW
FLAGS = 4  # For each rank: dispatches sent, combines sent, combines read, dispatches routed.


class Region(NamedTuple):
    start: int
    bank_bytes: int
    banks: int = 1

    @property
    def end(self) -> int:
        return self.start + self.bank_bytes * self.banks


class HeapLayout(NamedTuple):
    flags: Region  # uint64 [FLAGS, R]
    zeros: Region  # Stands in for a silent rank's outbox, and for a row that is missing.
    outbox: Region  # Each bank: a routing block, then M rows.
    inbox: Region  # Each bank: [M, S] rows, or the [M, K] row numbers of a zero-copy combine.
    expert_rows: Region
    block_bytes: int

    @staticmethod
    def of(shape: Shape, zero_copy_rows: int) -> "HeapLayout":
        tokens, row = shape.max_tokens, row_room(shape)
        block = 4 * routing.block_words(shape, tokens)
        regions = [Region(0, 0)]
        for size, banks in (
            (FLAGS * shape.ranks * 8, 1),
            (max(4 * routing.records_start(shape), row), 1),
            (block + tokens * row, OUTBOX_BANKS),
            (tokens * max(shape.fanout * row, round_up(4 * shape.top_k, LINE)), INBOX_BANKS),
            (zero_copy_rows * shape.hidden * shape.dtype.itemsize, 1),
        ):
            regions.append(Region(regions[-1].end, round_up(size, LINE), banks))
        _, flags, zeros, outbox, inbox, expert_rows = regions
        return HeapLayout(flags, zeros, outbox, inbox, expert_rows, block)

    @property
    def size(self) -> int:
        return self.expert_rows.end
