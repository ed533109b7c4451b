"""Where the LL protocol (csrc/ll.cuh) keeps a message, in cells of 8 bytes that carry 4."""

from typing import NamedTuple

from moe_comm.formats import routing
from moe_comm.formats.config import MAX_EXPERTS, EPConfig, ceil_div, round_up
from moe_comm.formats.rows import LINE, row_room

BANKS = 2
CELL = 8
_STEP = 512  # A row's data is padded to so many bytes.
_MOST_TOKENS = 32
_MOST_RANKS = 224  # A thread polls for each, and the last warp for none.
MOST_BANK_BYTES = 2**22, 2**21  # Of a dispatch and of a combine.


class LLLayout(NamedTuple):
    """In bytes. In a dispatch's bank each owner has its routing, and then its rows."""

    tokens: int  # That an owner has room for.
    row_stride: int
    owner_stride: int
    rows_at: int
    bank_bytes: tuple[int, int]

    @staticmethod
    def of(config: EPConfig) -> "LLLayout":
        """Like the rest of the heap, it does not depend on E."""
        stride, record = 2 * (row_room(config) + _STEP), CELL * routing.record_words(config)
        header = CELL * (routing.COUNTS + ceil_div(MAX_EXPERTS, config.ranks)) + LINE
        sent = (MOST_BANK_BYTES[0] // config.ranks - header) // (stride + record)
        returned = MOST_BANK_BYTES[1] // (config.top_k * stride)
        tokens = min(sent, returned, config.round_size, _MOST_TOKENS)
        if tokens < 1 or config.fixed_rounds > 1 or config.ranks > _MOST_RANKS:
            return LLLayout(0, 0, 0, 0, (0, 0))
        rows_at = round_up(header - LINE + tokens * record, LINE)
        owner = rows_at + tokens * stride
        banks = config.ranks * owner, tokens * config.top_k * stride
        return LLLayout(tokens, stride, owner, rows_at, banks)
