"""The format of the routing that a token's owner leaves for the ranks that hold its experts.

For each round the owner writes a block of int32 words: one header for each rank, then one record
for each (token, destination rank), ordered by destination and token. So a destination reads one
header and one run of records, and never looks at routing that is not its own.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_comm.rows import LINE
from moe_comm.shape import MAX_EXPERTS, Shape, ceil_div, power_of_two, round_up

# The words of a header.
START = 0  # The number of the destination's first record in this block.
RECORDS = 1  # How many records it has in this round,
EARLIER = 2  # in earlier rounds,
TOTAL = 3  # and in all rounds.
TOKENS = 4  # The size of the owner's whole batch.
COUNTS = 5  # From here: the rows for each of the destination's experts, over all rounds.

# The words of a record.
TOKEN = 0  # The token's number within the round.
VISIT = 1  # How many lower ranks the token also goes to.
ORIGIN = 2  # TOKEN again, since that changes in a parcel.
SLOTS = 3  # From here, K words each: local expert or -1; place among that expert's rows; weight.

LINE_WORDS = LINE // 4

# A batch of up to this many ids is routed by one kernel that compares every id with every other.
# A larger one is first counted in segments, and ids are compared within their segment alone.
_DIRECT_IDS = 2048
_SEGMENT_IDS = 64
_SEGMENT_TOKENS = 8  # At least, or the counts would outgrow the ids.


def header_words(shape: Shape) -> int:
    return COUNTS + shape.most_local_experts


def record_words(shape: Shape) -> int:
    return SLOTS + 3 * shape.top_k


def records_start(shape: Shape) -> int:
    """Headers have room for the most experts allowed, so that no size depends on E."""
    return round_up(shape.ranks * (COUNTS + 1) + MAX_EXPERTS, LINE_WORDS)


def block_words(shape: Shape, tokens: int) -> int:
    return records_start(shape) + round_up(tokens * shape.fanout * record_words(shape), LINE_WORDS)


class Block(NamedTuple):
    """Where the owner writes its block: at `words`, moved by `table[0]` lines if there is one."""

    words: Tensor
    table: Tensor | None = None


class Mail(NamedTuple):
    """Where a destination finds what each owner left for it: at `words` plus `table[owner]`."""

    words: Tensor
    table: Tensor
    header_at: int
    records_at: int
    visits: int  # The most ranks that share one inbox for a token.


class Segments(NamedTuple):
    """How a large batch is cut up for counting. No segment crosses the end of a round."""

    tokens: int
    per_round: int
    total: int

    @staticmethod
    def of(shape: Shape, tokens: int) -> "Segments | None":
        slots = power_of_two(shape.top_k)
        if tokens * slots <= _DIRECT_IDS and tokens <= shape.round_size:
            return None
        size = max(_SEGMENT_IDS // slots, _SEGMENT_TOKENS)
        per_round = ceil_div(min(tokens, shape.round_size), size)
        return Segments(size, per_round, per_round * ceil_div(tokens, shape.round_size))

    def first_of(self, round_: int) -> int:
        return min(round_ * self.per_round, self.total)


def survey_table(shape: Shape, tokens: int, device: torch.device) -> Tensor | None:
    """Room for the counts that precede each segment. A small batch needs none."""
    if (segments := Segments.of(shape, tokens)) is None:
        return None
    size = segments.total + 1, shape.experts + shape.ranks
    return torch.empty(size, dtype=torch.int32, device=device)
