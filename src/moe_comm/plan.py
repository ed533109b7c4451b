"""What a dispatch returns: the batch for the experts, and the plan that leads back."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from moe_comm.rows import Span
from moe_comm.shape import Shape

Layout = Literal["expert", "rank", "batched"]


class Outgoing(NamedTuple):
    """Where this rank's tokens went."""

    ranks: Tensor  # int32 [T, S]: the ranks that a token visits, ascending, then -1
    visits: Tensor  # int32 [T]: how many they are
    slot_ranks: Tensor  # int32 [T, K]: each slot's rank, or -1
    slot_weights: Tensor | None  # float32 [T, K]

    @staticmethod
    def empty(shape: Shape, tokens: int, weighted: bool, device: torch.device) -> "Outgoing":
        ranks = torch.empty(tokens, shape.fanout, dtype=torch.int32, device=device)
        weights = ranks.new_empty(tokens, shape.top_k, dtype=torch.float32) if weighted else None
        return Outgoing(
            ranks, ranks.new_empty(tokens), ranks.new_empty(tokens, shape.top_k), weights
        )


class Incoming(NamedTuple):
    """The tokens that came to this rank, ordered by round, owner and token, in room for N.

    A token becomes up to F rows of the batch: F is 1 in the rank layout and K in the others.
    """

    bounds: Tensor  # int32 [rounds + 1]: where each round's tokens begin
    owners: Tensor  # int32 [N]
    tokens: Tensor  # int32 [N]: the token's number within its round, or its parcel
    origins: Tensor  # int32 [N]: its number within its round
    inbox_rows: Tensor  # int32 [N]: where its result goes in the owner's inbox
    depths: Tensor  # int32 [N]: how many of its F entries are used; those come first
    rows: Tensor  # int32 [N, F]: rows of the batch; -1 if unused or over capacity
    slots: Tensor  # int32 [N, F]: each entry's column in topk_idx; in the rank layout, its visit
    weights: Tensor | None  # float32 [N, F]

    @staticmethod
    def empty(
        tokens: int, fan: int, rounds: int, weighted: bool, device: torch.device
    ) -> "Incoming":
        bounds = torch.empty(rounds + 1, dtype=torch.int32, device=device)
        new = bounds.new_empty
        weights = new(tokens, fan, dtype=torch.float32) if weighted else None
        per_token = (new(tokens) for _ in range(5))
        return Incoming._make((bounds, *per_token, new(tokens, fan), new(tokens, fan), weights))


class Summary(NamedTuple):
    """What the experts need to know about the batch. `Batch` describes the fields."""

    counts: Tensor
    offsets: Tensor | None
    topk_idx: Tensor | None = None
    topk_weights: Tensor | None = None


class Wrapped(NamedTuple):
    """The parcels in which one round's t tokens left their owner (see `parcels`)."""

    counts: Tensor  # int32 [1 + N]: 0, then each parcel's rows
    leads: Tensor  # int32 [N]: the bytes of routing in front of those
    sent: Tensor  # int32 [t, S]: a token's row in the parcel for each other node, or -1
    returned: Tensor  # int32 [t, S]: the row in which each node's sum comes back, or -1


class Unwrapped(NamedTuple):
    """The n tokens that this rank relayed in one round, and how it adds up their results.

    On a node of one rank there is nothing to add, and only `counts` is there.
    """

    counts: Tensor  # int32 [2 + N]: 0 and n, then each parcel's rows
    depths: Tensor | None  # int32 [n]: how many of this node's ranks the token visits
    terms: Tensor | None  # int32 [n, min(K, G)]: the rows that those write
    sums: Tensor | None  # int32 [n]: the row of their sum


Hop = tuple[Wrapped, Unwrapped]


class Arrangement(NamedTuple):
    """How the rows of a batch are laid out."""

    layout: Layout
    align: int
    rows: int  # In the batched layout, the rows of each expert.
    fixed: bool  # Whether the plan has room for all that its rounds could bring.

    def batch_shape(self, shape: Shape) -> tuple[int, ...]:
        return (shape.local_experts, self.rows) if self.layout == "batched" else (self.rows,)


class Counted(NamedTuple):
    """What the host learns of a batch that it waits for."""

    expert_rows: int  # In the expert layout, with padding.
    tokens: int
    largest: int  # The most tokens that any rank sends.
    per_expert: list[int]

    def rows(self, layout: Layout) -> int:
        return self.tokens if layout == "rank" else self.expert_rows


class Packed(NamedTuple):
    """A plan as operators pass it (see `packing`), and what its gradients flow to."""

    words: Tensor  # int32
    sizes: Tensor  # int64, on the CPU unless the form is fixed
    form: str
    tokens: Tensor  # [T, 0]
    rows: Tensor  # [*batch shape, 0]. It ties a combine's backward pass to its dispatch's.
    weights: Tensor | None  # The caller's.


class Plan(NamedTuple):
    """The route of one dispatch. Pass it to `combine`, or to `dispatch` to repeat the route.

    A plan is a nested tuple of plain tensors and constants that nothing changes once it is made,
    so it can be used any number of times and kept for as long as needed. Its fields are private.
    """

    dispatcher: str
    arrangement: Arrangement
    outgoing: Outgoing
    incoming: Incoming
    summary: Summary
    splits: Tensor | None  # CPU int64 [rounds, 2, R]: tokens sent and received, for all-to-all
    hops: tuple[Hop, ...] = ()  # For each round, between nodes.
    packed: Packed | None = None  # With it, the other fields but `summary` may be None.
    counted: Counted | None = None

    @property
    def num_tokens(self) -> int:
        return self.outgoing.visits.shape[0]

    @property
    def rounds(self) -> int:
        return self.incoming.bounds.shape[0] - 1

    @property
    def fan(self) -> int:
        return self.incoming.rows.shape[1]

    def span(self, round_: int, shape: Shape) -> Span:
        most = min(self.incoming.owners.shape[0], shape.ranks * shape.round_size)
        return Span(most, self.incoming.bounds, round_)


@dataclass(frozen=True)
class Batch:
    """The rows for this rank's experts.

    Attributes:
        tokens: `[rows, H]`, or `[L, rows, H]` in the batched layout.
        scales: The scales of quantised `tokens`, row for row; otherwise None.
        counts: int32 `[L]`, the (token, slot) pairs of each local expert, without padding.
        offsets: int32. In the expert layout `[L]`: where each expert's rows end, padding
            included. In the rank layout `[R]`: where each source rank's rows end. Otherwise None.
        topk_idx: Rank layout only: `[rows, K]` local expert ids, -1 for other ranks' experts.
        topk_weights: Rank layout only: float32 `[rows, K]`, 0 for other ranks' experts.
        plan: What `combine` needs.
        source: After a differentiable FP8 cast, a tensor that takes no memory and stands for
            `tokens` before it. Give it their gradient, as `dequantize_fp8(source=...)` does.
    """

    tokens: Tensor
    scales: Tensor | None
    counts: Tensor
    offsets: Tensor | None
    topk_idx: Tensor | None
    topk_weights: Tensor | None
    plan: Plan
    source: Tensor | None = None
