"""The row maps of a plan, as kernels take them."""

from typing import NamedTuple

from torch import Tensor

from moe_comm.formats.config import EPConfig
from moe_comm.plan import Layout


class SendMaps(NamedTuple):
    """Where this rank's tokens went."""

    ranks: Tensor  # int32 [T, S]: a token's destination ranks in the order of its sum, then -1
    num_dst_ranks: Tensor  # int32 [T]: how many they are
    slot_ranks: Tensor  # int32 [T, K]: each slot's rank, or -1
    slot_weights: Tensor | None  # float32 [T, K]
    slot_ids: Tensor | None = None  # int32 [T, K]: each slot's expert, or E. With `shares_rows`.


class Destinations(NamedTuple):
    """Where a zero-copy dispatch's owner puts its tokens, in the batches of other ranks."""

    first_row: int  # Of this owner's, in every batch.
    rows: Tensor | None = None  # int32 [T, S]: a token's row on each of `SendMaps.ranks`


NOWHERE = Destinations(0)


class RecvMaps(NamedTuple):
    """The tokens that came to this rank, ordered by round, owner and token.

    There is room for I of them. A token becomes up to F rows of the batch: F, the fan-out, is 1 in
    the rank layout and K in the others.
    """

    bounds: Tensor  # int32 [rounds + 1]: where each round's tokens begin
    owners: Tensor  # int32 [I]
    tokens: Tensor  # int32 [I]: the token's row in the outbox or node message that brought it
    origins: Tensor  # int32 [I]: its number within its round
    inbox_rows: Tensor  # int32 [I]: where its result goes in the owner's inbox
    num_valid: Tensor  # int32 [I]: how many of its F entries are used; those come first
    rows: Tensor  # int32 [I, F]: rows of the batch; -1 if unused or over capacity
    slots: Tensor  # int32 [I, F]: columns of topk_idx; in the rank layout, of `SendMaps.ranks`
    weights: Tensor | None  # float32 [I, F]


class SortedIds(NamedTuple):
    """Where a lone rank's T tokens are in the expert layout. The last five are as in `RecvMaps`."""

    ends: Tensor  # int32 [E]: of each expert's rows
    sources: Tensor  # int32 [T K]: each row's token
    bounds: Tensor  # int32 [2]: 0 and T
    num_valid: Tensor  # int32 [T]: K
    rows: Tensor  # int32 [T, K]: each slot's row, or -1
    slots: Tensor  # int32 [T, K]: 0 to K - 1
    weights: Tensor  # float32 [T, K]


SORTED_PARTS = 128  # The most that `sort_ids` cuts a large batch into.


class KeptMeta(NamedTuple):
    """A plan's own copy of `BatchMeta`, which no change to the batch's tensors reaches."""

    counts: Tensor
    offsets: Tensor | None
    topk_idx: Tensor | None  # int32, whatever the batch has.
    topk_weights: Tensor | None
    overflowed: Tensor  # int32 [1]: 1 if the dispatch has left out rows, else 0.


class NodeSendMaps(NamedTuple):
    """The node messages in which one round's t tokens left their owner."""

    counts: Tensor  # int32 [1 + N]: 0, then each message's rows
    header_bytes: Tensor  # int32 [N]: the bytes of routing in front of those
    sent: Tensor  # int32 [t, S]: a token's row in the message for each other node, or -1
    returned: Tensor  # int32 [t, S]: the row in which each node's sum comes back, or -1


class NodeRecvMaps(NamedTuple):
    """The n tokens that this rank relayed in one round, and how it adds up their results.

    On a node of one rank there is nothing to add, and only `counts` is there.
    """

    counts: Tensor  # int32 [2 + N]: 0 and n, then each message's rows
    num_valid: Tensor | None  # int32 [n]: how many of this node's ranks the token goes to
    terms: Tensor | None  # int32 [n, min(K, G)]: the rows that those write
    sums: Tensor | None  # int32 [n]: the row of their sum


class BatchLayout(NamedTuple):
    """How the rows of a batch are laid out."""

    layout: Layout
    align: int
    rows: int  # In the batched layout, the rows of each expert.
    pitch: int = 0  # If it is not zero, source rank r's rows start at r times this. Rank layout.

    def shape(self, config: EPConfig) -> tuple[int, ...]:
        return (config.local_experts, self.rows) if self.layout == "batched" else (self.rows,)
