"""What a dispatch returns: the batch for the experts, and the plan that leads back."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Layout = Literal["expert", "rank", "batched"]


class PlanSpec(NamedTuple):
    """The options of a dispatch that decide which maps its plan has."""

    layout: Layout
    align: int
    weighted: bool


class BatchMeta(NamedTuple):
    """What the experts need to know about the batch. `Batch` describes the fields."""

    counts: Tensor
    offsets: Tensor | None
    topk_idx: Tensor | None = None
    topk_weights: Tensor | None = None


class Plan(NamedTuple):
    """The route of one dispatch. Pass it to `combine`, or to `dispatch` to repeat the route.

    A plan is a nested tuple of plain tensors and constants that nothing changes once it is made,
    so it can be used any number of times and kept for as long as needed. Its fields are private.
    """

    dispatcher: str
    spec: PlanSpec
    num_tokens: int  # Those that this rank sent.
    rows: int  # Of the batch; in the batched layout, of each expert.
    send_buffer: Tensor  # `formats.plan_buffer` describes these three.
    recv_buffer: Tensor
    sizes: Tensor
    meta: BatchMeta  # The batch's, which its caller may change. The buffers have the plan's copy.
    expert_counts: tuple[int, ...] = ()  # `meta.counts`, if the host waited for them.
    # From an operator: an empty tensor that ties a combine's backward pass to its dispatch's,
    link: Tensor | None = None
    weights: Tensor | None = None  # and a copy of the weights, which the gradient flows to.
    # From a zero-copy dispatch: where its batch begins and ends in the zero-copy rows.
    extent: tuple[int, int] | None = None
    needs: int = 0  # From an operator: bit 0 if its `x` required a gradient, bit 1 its weights.


def id_dtype_of(plan: Plan) -> torch.dtype:
    """That of the `topk_idx` in the plan's batch."""
    return torch.int64 if plan.meta.topk_idx is None else plan.meta.topk_idx.dtype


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
        source: After a differentiable cast, a tensor that takes no memory and stands for
            `tokens` before it. Give it their gradient, as `dequantize(source=...)` does.
    """

    tokens: Tensor
    scales: Tensor | None
    counts: Tensor
    offsets: Tensor | None
    topk_idx: Tensor | None
    topk_weights: Tensor | None
    plan: Plan
    source: Tensor | None = None


def make_batch(tokens: Tensor, scales: Tensor | None, plan: Plan, meta: BatchMeta) -> Batch:
    """Makes a batch. A frozen dataclass's own constructor takes three times as long."""
    batch = object.__new__(Batch)
    fields = vars(batch)
    fields["tokens"], fields["scales"] = tokens, scales
    fields["plan"], fields["source"] = plan, None
    fields["counts"], fields["offsets"], fields["topk_idx"], fields["topk_weights"] = meta
    return batch
