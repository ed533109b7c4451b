"""The forward pass. It keeps the first GEMM's input and output, and nothing of the second's."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from moe_comm.formats.config import EPConfig
from moe_comm.formats.rows import as_bytes
from moe_comm.plan import Batch, Plan
from moe_comm.runtime.combine_args import CombineMode
from moe_comm.runtime.dispatch_spec import DispatchSpec
from moe_comm.runtime.engine import Engine
from moe_comm.runtime.experts.calls import Calls, Sums, split
from moe_comm.runtime.experts.spec import ExpertsSpec, Weights
from moe_comm.runtime.experts.stages import ExpertArgs

_WEIGHTED = CombineMode()


class Kept(NamedTuple):
    """What the backward pass needs of one micro-batch."""

    plan: Plan
    pre_activation: Tensor
    # The tokens as they arrived, unless they are to be dispatched again. See `rows_to_keep`.
    tokens: Tensor | None
    scales: Tensor | None


def most_padded_tokens(config: EPConfig) -> int:
    """Up to so many tokens, a capacity of T K spares a host sync. That needs a lone rank."""
    return config.max_tokens if config.ranks == 1 else -1


def rows_to_keep(tokens: int, rows: int) -> int:
    """Each of a batch's tokens is kept once if that halves the memory. Otherwise its rows are."""
    return tokens if 2 * tokens <= rows else rows


def take_tokens(args: ExpertArgs, tokens: Tensor, scales: Tensor | None) -> None:
    """Gives the stages a batch's rows as they arrived."""
    if scales is None:
        args.tokens = tokens
    else:
        args.arrived, args.arrived_scales = as_bytes(tokens), scales


def dequantize(args: ExpertArgs) -> None:
    if args.spec.cast is not None:
        args.new_tensors("tokens")
        args.play("dequantize")
        args.arrived = args.arrived_scales = None


def _experts(
    engine: Engine, batch: Batch, weights: Weights, spec: ExpertsSpec, kept_rows: int, overlap: bool
) -> tuple[Tensor, Kept]:
    """Returns the experts' output. `kept_rows` comes from `rows_to_keep`, or is all rows."""
    plan, arrived, scales = batch.plan, as_bytes(batch.tokens), batch.scales
    once = kept_rows < plan.rows
    stages = ("keep",) * once + ("dequantize",) * (scales is not None) + ("gate_up", "down")
    args = ExpertArgs(engine, plan, weights, spec, stages, (overlap, overlap))
    take_tokens(args, arrived, scales)
    if once:
        args.kept_rows = kept_rows
        arrived = args.kept = arrived.new_empty(kept_rows, arrived.shape[1])
        if scales is not None:
            scales = args.kept_scales = scales.new_empty(kept_rows, scales.shape[1])
        args.play_rounds("keep")
    dequantize(args)
    if args.needs_pre_activation():
        args.new_tensors("pre_activation")
    args.new_tensors("activated", "y")
    args.play("gate_up", "down")
    kept = (arrived, scales) if spec.keeps_tokens else (None, None)
    return args.y, Kept(plan, args.pre_activation, *kept)


def forward(
    engine: Engine,
    x: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    weights: Weights,
    capacity: int | None,
    spec: ExpertsSpec,
) -> tuple[Tensor, list[Kept]]:
    """Dispatches, runs the experts, and combines. `capacity` is that of each micro-batch.

    With two, the second is dispatched beside the first's GEMMs, and the first is combined beside
    the second's.
    """
    config, count, kept = engine.config, spec.micro_batches, []
    if count > 1:  # The shapes are checked before they are cut.
        engine.dispatch_args(DispatchSpec(), x, topk_idx, topk_weights)
    calls = Calls(engine, count > 1)
    sums = Sums(calls, len(x), count, _WEIGHTED)
    parts = [*zip(*(split(tensor, count) for tensor in (x, topk_idx, topk_weights)), strict=True)]

    def send(number: int) -> Callable[[], Batch]:
        options = DispatchSpec(cast=spec.cast, reports_faults=spec.reports_faults and not number)
        tokens, ids, routing_weights = parts[number]
        padded = capacity is None and len(tokens) <= most_padded_tokens(config)
        rows = len(tokens) * config.top_k if padded else capacity
        return calls.dispatch(options, tokens, ids, routing_weights, rows)

    def compute(batch: Batch) -> tuple[Tensor, Plan]:
        kept_rows = batch.plan.rows
        if spec.keeps_tokens:
            alone = config.ranks == 1 and capacity is None
            tokens = batch.plan.num_tokens if alone else engine.view(batch.plan).room
            kept_rows = rows_to_keep(tokens, kept_rows)
        y, for_backward = _experts(engine, batch, weights, spec, kept_rows, calls.overlap)
        if spec.keeps:
            kept.append(for_backward)
        return y, batch.plan

    results = compute(send(0)())
    if count > 1:
        # It may block the host, so it follows the first GEMMs there. On the GPU it does not.
        second = send(1)
        sums.add(*results)
        results = compute(second())
    sums.add(*results)
    return sums.result(), kept
