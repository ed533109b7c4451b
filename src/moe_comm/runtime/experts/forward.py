"""The forward pass. It keeps the first GEMM's input and output, and nothing of the second's."""

from functools import partial
from typing import NamedTuple

from torch import Tensor

from moe_comm.formats.config import EPConfig
from moe_comm.formats.rows import as_bytes
from moe_comm.plan import Batch, Plan
from moe_comm.runtime.dispatch_spec import DispatchSpec
from moe_comm.runtime.engine import Engine
from moe_comm.runtime.experts.pipeline import Pipeline
from moe_comm.runtime.experts.schedule import Schedule
from moe_comm.runtime.experts.spec import ExpertsSpec, Weights
from moe_comm.runtime.experts.stages import ExpertArgs
from moe_comm.runtime.experts.workload import can_overlap, forward_schedule

_WAVE = "dequantize", "gate_up", "down"


class Kept(NamedTuple):
    """What the backward pass needs."""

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
    """Gives the stages a batch's rows as they arrived, and room to dequantise them."""
    if scales is None:
        args.tokens = tokens
    else:
        args.arrived, args.arrived_scales = as_bytes(tokens), scales
        args.new_tensors("tokens")


def _prepare(
    engine: Engine,
    weights: Weights,
    spec: ExpertsSpec,
    padded: bool,
    batch: Batch,
    schedule: Schedule | None,
) -> ExpertArgs:
    """The experts' arguments, with all of their tensors."""
    plan, kept_rows = batch.plan, batch.plan.rows
    if spec.keeps_tokens:
        kept_rows = rows_to_keep(plan.num_tokens if padded else engine.view(plan).room, plan.rows)
    once = kept_rows < plan.rows
    stages = ("keep",) * once + _WAVE[spec.cast is None :]
    args = ExpertArgs(engine, plan, weights, spec, stages, schedule, kept_rows=kept_rows * once)
    take_tokens(args, batch.tokens, batch.scales)
    args.new_tensors("activated", "y", *("pre_activation",) * args.needs_pre_activation())
    if once:
        args.new_tensors("kept", *("kept_scales",) * (spec.cast is not None))
    return args


def _keep(args: ExpertArgs) -> Kept:
    tokens, scales = None, None
    if "keep" in args.stages:
        args.play_rounds("keep")
        tokens, scales = args.kept, args.kept_scales
    elif args.spec.keeps_tokens:
        tokens, scales = args.arrived if args.spec.cast else args.tokens, args.arrived_scales
    return Kept(args.plan, args.pre_activation, tokens, scales)


def _in_turn(args: ExpertArgs) -> tuple[Tensor, Kept]:
    """Returns the experts' output."""
    args.play(*_WAVE)
    return args.y, _keep(args)


def forward(
    engine: Engine,
    x: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    weights: Weights,
    capacity: int | None,
    spec: ExpertsSpec,
) -> tuple[Tensor, Kept]:
    """Dispatches, runs the experts, and combines. Where that pays, it does so in waves."""
    config, options = (
        engine.config,
        DispatchSpec(cast=spec.cast, reports_faults=spec.reports_faults),
    )
    padded = capacity is None and x.shape[0] <= most_padded_tokens(config)
    rows = x.shape[0] * config.top_k if padded else capacity
    dispatch = engine.dispatch_args(options, x, topk_idx, topk_weights, rows)
    prepare = partial(_prepare, engine, weights, spec, padded)
    if can_overlap(engine, dispatch):
        choose = partial(forward_schedule, engine, down=weights.down, spec=spec)
        with Pipeline(
            engine, choose, prepare, _WAVE, weights.gate_up.shape[1 + spec.transposed]
        ) as pipeline:
            batch = pipeline.dispatch(dispatch)
            if (args := pipeline.experts) is not None:
                kept = _keep(args)
                return pipeline.combine(engine.combine_args(args.y, args.plan)), kept
    else:
        batch = engine.dispatch(dispatch)
    y, kept = _in_turn(prepare(batch, None))
    del dispatch, batch
    return engine.combine(engine.combine_args(y, kept.plan)), kept
