"""How a round's rows are cut into waves, so that the experts compute one while others travel."""

from typing import NamedTuple

from torch import Tensor

TILE_ROWS, TILE_COLUMNS = 128, 256  # Of the large GEMMs. A wave ends where one of their tiles does.
MOST_CUTS = 7  # At either end of a round.
CUT_WORDS = 2 * MOST_CUTS + 2  # The room for a round's cuts, with its beginning and its end.
SORTED_TOGETHER = 256  # Tokens, by `sort_by_wave`.


class Cuts(NamedTuple):
    """Where to cut a round. Its first waves are pulled one by one, and its last are pushed so.

    Attributes:
        shares: int32, rising. Each cut is near this many L-ths of the round's rows.
        pulled: How many of them end a wave that is pulled on its own.
        pushed: How many more begin a wave that is pushed on its own.
        at_hand: The experts within which those that are pulled on their own must end.
        tiles_across: The GEMM's tiles in `TILE_ROWS` rows, and `blocks` those that run at a time.
    """

    shares: Tensor
    pulled: int
    pushed: int
    at_hand: int
    tiles_across: int
    blocks: int


class Waves(NamedTuple):
    """A batch that is computed in waves."""

    by_round: bool  # Whether it has a `RoundOrder`. Each round is then a part, or else the batch.
    cuts: Tensor  # int32: for each part `CUT_WORDS`, with the rows at which its waves begin.


class RoundOrder(NamedTuple):
    """For a batch whose rows are ordered by round first, and only then by expert.

    Attributes:
        counts: int32 `[2, R, L]`: each owner's rows for each expert, in earlier rounds and in this.
        ends: int32 `[L]`: where each expert's rows of this round end.
    """

    counts: Tensor
    ends: Tensor
