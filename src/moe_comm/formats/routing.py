"""The format of the routing that a token's owner leaves for the ranks that hold its experts.

For each round the owner writes a block of int32 words: one header for each rank, then one record
for each (token, destination rank), ordered by destination and token. So a destination reads one
header and one run of records, and never looks at routing that is not its own.

On one node the routing is *pushed*: the owner writes each header, followed by its records, straight
into the destination's heap. The destination then reads only its own memory.
"""

from typing import NamedTuple

from torch import Tensor

from moe_comm.formats.config import MAX_EXPERTS, EPConfig, ceil_div, power_of_two, round_up
from moe_comm.formats.rows import LINE
from moe_comm.utils.symbolic import minimum

# The words of a header.
START = 0  # The number of the destination's first record in this block.
RECORDS = 1  # How many records it has in this round,
EARLIER = 2  # in earlier rounds,
TOTAL = 3  # and in all rounds.
TOKENS = 4  # The size of the owner's whole batch.
COUNTS = 5  # From here: the rows for each of the destination's experts, over all rounds.

# The words of a record.
TOKEN = 0  # The token's number within the round.
DST_INDEX = 1  # The destination's place in the token's `SendMaps.ranks`.
ORIGIN = 2  # A copy of TOKEN, which a node message renumbers.
SLOTS = 3  # From here, K words each: local expert or -1; place among that expert's rows; weight.

LINE_WORDS = LINE // 4

# A large batch is counted in segments first, and ids are then compared within their segment alone.
_SEGMENT_IDS = 64
_SEGMENT_TOKENS = 8  # At least, or the counts would outgrow the ids.


def header_words(config: EPConfig) -> int:
    return COUNTS + config.most_local_experts


def record_words(config: EPConfig) -> int:
    return SLOTS + 3 * config.top_k


def records_start(config: EPConfig) -> int:
    """Headers have room for the most experts allowed, so that no size depends on E."""
    return round_up(config.ranks * (COUNTS + 1) + MAX_EXPERTS, LINE_WORDS)


def block_words(config: EPConfig, tokens: int) -> int:
    records = tokens * config.fanout * record_words(config)
    return records_start(config) + round_up(records, LINE_WORDS)


def pushed_words(config: EPConfig) -> int:
    """The room for one owner's pushed header and records. It does not depend on E either."""
    header = COUNTS + ceil_div(MAX_EXPERTS, config.ranks)
    return round_up(header + config.round_size * record_words(config), LINE_WORDS)


class SendRouting(NamedTuple):
    """Where the owner writes: a block at `words`, or pushed to `words` moved by `table[rank]`."""

    words: Tensor
    table: Tensor | None = None

    def records_at(self, config: EPConfig) -> int:
        return records_start(config) if self.table is None else header_words(config)


class RecvRouting(NamedTuple):
    """Where a destination finds what each owner left for it: at `words` plus `table[owner]`."""

    words: Tensor
    table: Tensor
    header_at: int
    records_at: int
    fanout: int  # The most ranks that share one inbox for a token.


class Segments(NamedTuple):
    """How a large batch is cut up for counting. No segment crosses the end of a round."""

    tokens: int
    per_round: int
    total: int

    @staticmethod
    def of(config: EPConfig, tokens: int) -> "Segments":
        size = max(_SEGMENT_IDS // power_of_two(config.top_k), _SEGMENT_TOKENS)
        per_round = ceil_div(minimum(tokens, config.round_size), size)
        return Segments(size, per_round, per_round * ceil_div(tokens, config.round_size))

    def first_of(self, round_: int) -> int:
        return minimum(round_ * self.per_round, self.total)


def histogram_shape(config: EPConfig, tokens: int) -> tuple[int, int]:
    """A row for each segment has the ids of each expert, and tokens of each rank, before it."""
    return Segments.of(config, tokens).total + 1, config.experts + config.ranks
