"""The forward pass. It keeps the first GEMM's input and output, and nothing of the second's."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from moe_comm.formats.experts import Activation
from moe_comm.fp8_format import FP8Options
from moe_comm.plan import Batch, Plan
from moe_comm.runtime.combine_args import CombineMode
from moe_comm.runtime.engine import Engine
from moe_comm.runtime.experts.calls import Calls, Sums, split
from moe_comm.runtime.experts.gemm import Rows


class Weights(NamedTuple):
    """Of this rank's experts."""

    gate_up: Tensor  # [L, 2 I, H]
    down: Tensor  # [L, H, I]
    gate_up_bias: Tensor | None = None  # [L, 2 I]
    down_bias: Tensor | None = None  # [L, H]


class Options(NamedTuple):
    activation: Activation
    transposed: bool  # Whether the matrices have their last two axes the other way round.
    fp8: bool | FP8Options

    def matrices(self, weights: Weights) -> tuple[Tensor, Tensor]:
        """Both as `[L, in, out]`."""
        return weights[:2] if self.transposed else (weights.gate_up.mT, weights.down.mT)


class Kept(NamedTuple):
    """What the backward pass needs of one micro-batch."""

    plan: Plan
    both: Tensor  # The gate and `up`, before the activation.
    tokens: Any  # The batch's, as they arrived. None if they are to be dispatched again.
    scales: Tensor | None


def rows_of(engine: Engine, plan: Plan, weights: Weights, shares_gpu: bool) -> Rows:
    config, ends = engine.config, plan.meta.offsets
    assert ends is not None
    most = plan.num_tokens * config.top_k if config.ranks == 1 else plan.rows
    if (held := weights.down.shape[0]) < ends.shape[0]:  # Other ranks have more experts.
        ends = ends[:held]
    return Rows(ends, min(most, plan.rows), shares_gpu)


def forward(
    engine: Engine,
    routed: tuple[Tensor, Tensor, Tensor],
    weights: Weights,
    options: Options,
    capacities: list[int | None],
    keep: bool,
    keep_tokens: bool,
    report: bool,
) -> tuple[Tensor, list[Kept]]:
    """`routed` is `(x, topk_idx, topk_weights)`. Each micro-batch has its own capacity.

    With two, the second is dispatched beside the first's GEMMs, and the first is combined beside
    the second's.
    """
    count, kept = len(capacities), []
    if count > 1:  # The shapes are checked before they are cut.
        engine.dispatch_args(*routed)
    calls, (gate_up, down) = Calls(engine, count > 1), options.matrices(weights)
    sums = Sums(calls, len(routed[0]), count, CombineMode())
    parts = [*zip(*(split(tensor, count) for tensor in routed), strict=True)]

    def send(number: int, report: bool) -> Callable[[], Batch]:
        given = *parts[number], "expert", 1, capacities[number], options.fp8
        return calls.dispatch(*given, report=report)

    def experts(batch: Batch) -> tuple[Tensor, Plan]:
        rows = rows_of(engine, batch.plan, weights, calls.overlap)
        first = calls.in_full_precision(batch.tokens, batch.scales), gate_up, weights.gate_up_bias
        inner, both = rows.gated_product(*first, options.activation, keep)
        if both is not None:
            arrived = (batch.tokens, batch.scales) if keep_tokens else (None, None)
            kept.append(Kept(batch.plan, both, *arrived))
        return rows.product(inner, down, weights.down_bias), batch.plan

    results = experts(send(0, report)())
    if count > 1:
        # It may block the host, so it follows the first GEMMs there. On the GPU it does not.
        second = send(1, False)
        sums.add(*results)
        results = experts(second())
    sums.add(*results)
    return sums.result(), kept
