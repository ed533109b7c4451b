"""The forward pass. It keeps the first GEMM's input and output, and nothing of the second's."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from moe_comm.formats.waves import Waves
from moe_comm.plan import Plan
from moe_comm.runtime.all_to_all import Exchange
from moe_comm.runtime.dispatch_args import DispatchArgs
from moe_comm.runtime.dispatch_spec import DispatchSpec
from moe_comm.runtime.engine import Engine
from moe_comm.runtime.experts.alone import Copies, LoneArgs, is_alone, new_plan
from moe_comm.runtime.experts.batch import (
    gathers_tokens,
    has_small_tiles,
    most_padded_tokens,
    rows_to_keep,
    tokens_come_once,
)
from moe_comm.runtime.experts.fp8_training import TrainingArgs
from moe_comm.runtime.experts.pipeline import Pass, Pipeline
from moe_comm.runtime.experts.quantised import QuantisedArgs
from moe_comm.runtime.experts.replicas import SpareSlots
from moe_comm.runtime.experts.spec import ExpertsSpec, Weights
from moe_comm.runtime.experts.stages import ExpertArgs
from moe_comm.runtime.experts.workload import can_overlap, fetches_last, forward_schedule
from moe_comm.runtime.placement import Counters

_WAVE = "dequantize", "gate_up", "down"


class Kept(NamedTuple):
    """What the backward pass needs."""

    plan: Plan
    pre_activation: Tensor
    # The tokens as they arrived, unless they are to be dispatched again. See `rows_to_keep`.
    tokens: Tensor | None
    scales: Tensor | None
    replicas: Sequence[Tensor] = ()  # Of the two matrices, as they arrived.


def kind_of_args(weights: Weights, spec: ExpertsSpec) -> type[ExpertArgs]:
    if spec.fp8_gemms:
        return TrainingArgs
    return ExpertArgs if weights.down_scales is None else QuantisedArgs


def _new_args(engine: Engine, weights: Weights, spec: ExpertsSpec, once: bool) -> ExpertArgs:
    stages = _WAVE[spec.cast is None :]
    return kind_of_args(weights, spec)(engine, weights, spec, stages, once=("tokens",) * once)


def _prepare(args: ExpertArgs, dispatch: DispatchArgs, waves: Waves | None) -> ExpertArgs:
    """Gives the experts a dispatch's batch, which may have yet to arrive, and all their tensors."""
    kept_rows = rows_to_keep(dispatch.room, dispatch.rows)
    if copies := args.spec.keeps_tokens and not dispatch.once and kept_rows < dispatch.rows:
        args.stages = "keep", *args.stages
    args.follow(dispatch, waves, kept_rows * copies)
    args.begin_forward(dispatch.out, dispatch.out_scales, dispatch.sources)
    if copies:
        args.new_tensors("kept", *("kept_scales",) * (args.spec.cast is not None))
    return args


def _keep(args: ExpertArgs, plan: Plan, replicas: Sequence[Tensor]) -> Kept:
    tokens, scales = None, None
    if "keep" in args.stages:
        args.play_rounds("keep")
        tokens, scales = args.kept, args.kept_scales
    elif args.spec.keeps_tokens:
        tokens, scales = args.arrived if args.spec.cast else args.tokens, args.arrived_scales
    return Kept(plan, args.pre_activation, tokens, scales, replicas)


def _fetched(slots: SpareSlots, weights: Weights, fetches: list[Exchange]) -> list[Tensor]:
    slots.fill(weights, replicas := [fetch.run() for fetch in fetches])
    return replicas


def _finish_in_waves(
    pipeline: Pipeline,
    plan: Plan,
    slots: SpareSlots | None,
    weights: Weights,
    fetches: list[Exchange],
    replicas: Sequence[Tensor],
) -> tuple[Tensor, Kept]:
    """What follows the dispatch. Replicas arrive beside the first waves."""
    if slots is not None and fetches:
        batches = [pipeline.beside(fetch.carrier, fetch.args) for fetch in fetches]
        pipeline.mark()()
        slots.fill(weights, replicas := [*map(Exchange.parts, fetches, batches)])
    pipeline.finish_waves()
    kept = _keep(args := pipeline.experts, plan, replicas)
    return pipeline.combine(args.engine.combine_args(args.y, plan)), kept


def _alone(
    engine: Engine,
    given: DispatchArgs,
    weights: Weights,
    spec: ExpertsSpec,
    padded: bool,
    counters: Counters,
) -> tuple[Tensor, Kept]:
    """`padded` says that the caller has set no capacity."""
    engine.ready()
    if spec.reports_faults:
        engine.faults.raise_earlier()
    plan, kept_rows = new_plan(given), None
    gathered = gathers_tokens(engine, weights, spec)
    gathered |= not spec.keeps and has_small_tiles(engine.config, plan.num_tokens)
    if spec.keeps_tokens:
        rows = rows_to_keep(plan.num_tokens if padded else given.room, plan.rows)
        kept_rows = rows if gathered or rows < plan.rows else None
    copies, routing = Copies(spec.cast, gathered, kept_rows), (given.ids, given.weights)
    moves = LoneArgs(engine, plan, given.x, copies, routing, counters)
    batch = moves.dispatch()
    (args := _new_args(engine, weights, spec, gathered)).follow(moves)
    args.begin_forward(batch.tokens, batch.scales, moves.sources)
    args.play(*_WAVE)
    y, kept = args.y, _keep(args, plan, ())
    if kept_rows is not None:
        kept = kept._replace(tokens=moves.packed, scales=moves.packed_scales)
    del batch, args
    return moves.combine(y), kept


def forward(
    engine: Engine,
    x: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    weights: Weights,
    slots: SpareSlots | None,
    capacity: int | None,
    spec: ExpertsSpec,
    counters: Counters = (None, None),
) -> tuple[Tensor, Kept]:
    """Dispatches, runs the experts, and combines. Where that pays, it does so in waves.

    Only a pass that `is_alone` takes `counters`.
    """
    config, tokens, rows = engine.config, x.shape[0], capacity
    if capacity is None and tokens <= most_padded_tokens(config):
        rows = tokens * config.top_k
    options = DispatchSpec(cast=spec.cast, reports_faults=spec.reports_faults)
    dispatch = engine.dispatch_args(options, x, topk_idx, topk_weights, rows)
    if is_alone(config.ranks, tokens * config.top_k, rows):
        return _alone(engine, dispatch, weights, spec, capacity is None, counters)
    if tokens_come_once(engine, dispatch, weights, spec):
        dispatch.each_once()
    prepare = partial(_prepare, _new_args(engine, weights, spec, dispatch.once))
    fetches, replicas = [] if slots is None else slots.fetches(weights), list[Tensor]()
    if slots is not None and not fetches_last(config, spec):
        fetches, replicas = [], _fetched(slots, weights, fetches)
    if can_overlap(engine, dispatch):
        choose = partial(forward_schedule, engine, weights=weights, spec=spec)
        at_hand = slots.held if slots is not None and fetches else None
        narrowest = min(config.hidden, 2 * spec.width(weights))
        with Pipeline(engine, Pass(choose, prepare, _WAVE, narrowest, at_hand)) as pipeline:
            batch = pipeline.dispatch(dispatch)
            if pipeline.has_waves:
                return _finish_in_waves(pipeline, batch.plan, slots, weights, fetches, replicas)
    else:
        batch = engine.dispatch(dispatch)
    if slots is not None and fetches:
        fetches, replicas = [], _fetched(slots, weights, fetches)
    (args := prepare(dispatch, None)).play(*_WAVE)
    y, kept = args.y, _keep(args, batch.plan, replicas)
    del dispatch, prepare, batch, args
    return engine.combine(engine.combine_args(y, kept.plan)), kept
