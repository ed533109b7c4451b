"""The backward pass: the order of its transfers and of `ExpertStages`.

With and without waves, the calls are the same and in one order, so ranks need not agree on that.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from moe_comm.formats.plan_buffer import PlanView
from moe_comm.formats.waves import Waves
from moe_comm.plan import Batch
from moe_comm.runtime.all_to_all import Exchange
from moe_comm.runtime.args import ABSENT
from moe_comm.runtime.combine_args import CombineArgs, CombineMode
from moe_comm.runtime.dispatch_args import DispatchArgs
from moe_comm.runtime.dispatch_spec import DispatchSpec
from moe_comm.runtime.engine import Engine
from moe_comm.runtime.experts.alone import Copies, LoneArgs
from moe_comm.runtime.experts.batch import gathers_gradient, gathers_tokens, pays_once
from moe_comm.runtime.experts.forward import Kept, kind_of_args
from moe_comm.runtime.experts.pipeline import Pass, Pipeline
from moe_comm.runtime.experts.replicas import SpareSlots
from moe_comm.runtime.experts.spec import ExpertsSpec, Weights
from moe_comm.runtime.experts.stages import ExpertArgs
from moe_comm.runtime.experts.workload import backward_schedule, can_overlap
from moe_comm.utils import checks

INPUTS = "x", "topk_weights", *Weights._fields[:4]  # Those that have a gradient.

_GRADIENT = DispatchSpec(reports_faults=False)
_FP8_GRADIENT = _GRADIENT._replace(cast="gradient")
_BY_TOKEN = CombineMode(any_width=True, per_token=True)
_WAVE = "grad_activation", "grad_tokens"
_MATRICES = "down", "gate_up"  # In the order of their gradients.


def _bias_grad(args: ExpertArgs, factors: Tensor, grads: str) -> Tensor:
    """For each expert, the sum of its rows of the batch named `grads`, each times its factor."""
    args.factors = factors.to(args.dtype)[:, None]
    out = args.factors.new_empty(args.experts, 1, getattr(args, grads).shape[1])
    if len(out):
        args.weight_grad("factors", grads, out, 0)
    return out.squeeze(1)


@dataclass
class Backward:
    """`run` returns the `wanted` gradients of `INPUTS`. The experts' are multiplied by `scale`.

    `x` is given if it has to be dispatched again.
    """

    engine: Engine
    x: Tensor | None
    weights: Weights
    slots: SpareSlots | None
    spec: ExpertsSpec
    kept: Kept
    wanted: set[str]
    scale: float
    found: dict[str, Tensor] = field(default_factory=dict)
    once: tuple[str, ...] = ()  # As in `ExpertArgs`.

    def run(self, grad: Tensor) -> dict[str, Tensor]:
        engine, schedule = self.engine, None
        returns: list[tuple[Exchange, Batch | None]]
        if self.slots is not None:  # Another pass may have taken the slots.
            with engine.in_order():
                self.slots.fill(self.weights, self.kept.replicas)
        dispatch = engine.dispatch_args(self._gradient_spec(), grad, plan=self.kept.plan)
        self._choose_once(dispatch)
        if can_overlap(engine, dispatch):
            given = self.weights, self.spec, self.wanted, self.x is not None
            schedule = backward_schedule(engine, dispatch, *given)
        if schedule is None:
            engine.dispatch(dispatch)
            args = self._prepare(dispatch, None)
            del dispatch
            self._in_turn(args)
            returns = [(exchange, None) for exchange in self._returning()]
        else:
            narrowest = min(engine.config.hidden, self.spec.width(self.weights))
            experts = Pass(lambda _: schedule, self._prepare, _WAVE, narrowest)
            with Pipeline(engine, experts) as pipeline:
                pipeline.dispatch(dispatch)
                del dispatch
                returns = self._in_waves(pipeline)
        for name, (exchange, batch) in zip(self._matrices(), returns, strict=False):
            assert self.slots is not None
            self.slots.add(self.found[name], exchange.parts(batch) if batch else exchange.run())
        return self.found

    def _gradient_spec(self) -> DispatchSpec:
        return _FP8_GRADIENT if self.spec.fp8_gemms else _GRADIENT

    def _choose_once(self, dispatch: DispatchArgs) -> None:
        given, pays = (self.engine, self.weights, self.spec), pays_once(dispatch)
        if pays and gathers_gradient(*given):
            dispatch.each_once()
            self.once += ("grad_y",)
        # Without a capacity, kept tokens came once each, even if they are as many as their rows.
        kept_once = self._has_fewer_tokens() or not dispatch.fixed
        if (pays if self.kept.tokens is None else kept_once) and gathers_tokens(*given):
            self.once += ("tokens",)

    def _matrices(self) -> list[str]:
        return [name for name in _MATRICES if name in self.wanted]

    def _returning(self) -> list[Exchange]:
        slots = self.slots
        return [] if slots is None else [slots.returning(self.found[n]) for n in self._matrices()]

    def _in_turn(self, args: ExpertArgs) -> None:
        """The order that takes the least memory."""
        args.play("grad_activation")
        self._weight_grad(args, "down")
        self._after_down(args)
        batch = None if self.x is None else self._dispatch_again()
        if "x" in self.wanted:
            args.new_tensors("grad_tokens")
            args.play("grad_tokens")
        self._combine_in_turn(args)
        args.grad_tokens = ABSENT
        self._restore_tokens(args, batch)
        self._weight_grad(args, "gate_up")
        self._after_gate_up(args)

    def _dispatch_again(self) -> Batch:
        return self.engine.dispatch(self._again())

    def _combine_in_turn(self, args: ExpertArgs) -> None:
        self._combines(args, self.engine.combine, self.engine.combine)

    def _in_waves(self, pipeline: Pipeline) -> list[tuple[Exchange, Batch | None]]:
        """What follows the dispatch: the other calls run beside the weights' gradients.

        Returns the exchanges of the replicas' gradients, and their batches.
        """
        pipeline.finish_waves()
        args, returns = pipeline.experts, list[tuple[Exchange, Batch | None]]()
        batch = None if self.x is None else pipeline.beside(self.engine, self._again())
        wait_for_tokens = pipeline.mark()
        self._combines(args, pipeline.combine, pipeline.combine_whole)
        if self.slots is not None:  # The spare slots come first, so that their gradients can leave.
            wait_for_tokens()
            self._restore_tokens(args, batch)
            args.reserve(pipeline.schedule.sms)
            args.first_slot, args.slots = self.slots.held, args.experts - self.slots.held
            for name in self._matrices():
                self._weight_grad(args, name)
            args.first_slot, args.slots = 0, self.slots.held
            returns = [(e, pipeline.beside(e.carrier, e.args, True)) for e in self._returning()]
        for name in _MATRICES:
            if name == "gate_up" and self.slots is None:
                wait_for_tokens()
                self._restore_tokens(args, batch)
            if name in self.wanted:
                pipeline.before_gemm()
            self._weight_grad(args, name)
            (self._after_down if name == "down" else self._after_gate_up)(args)
        return returns

    def _expands(self) -> bool:
        """Whether the kept tokens have to be copied to their rows."""
        return self._has_fewer_tokens() and "tokens" not in self.once

    def _has_fewer_tokens(self) -> bool:
        return self.kept.tokens is not None and self.kept.tokens.shape[0] != self.kept.plan.rows

    def _prepare(self, dispatch: DispatchArgs, waves: Waves | None) -> ExpertArgs:
        return self._begin(dispatch, dispatch.out, dispatch.out_scales, waves)

    def _begin(
        self, plan: PlanView, grad: Tensor, scales: Tensor | None, waves: Waves | None = None
    ) -> ExpertArgs:
        """Takes the batch of the output's gradient."""
        wanted, kept = self.wanted, self.kept
        needed = {
            "row_weights": True,
            "grad_activation": True,
            "grad_down": "down" in wanted,
            "grad_tokens": "x" in wanted,
            "expand": "gate_up" in wanted and self._expands(),
            "dequantize_all": "gate_up" in wanted and self.spec.cast is not None,
            "grad_gate_up": "gate_up" in wanted,
        }
        stages = tuple(name for name, runs in needed.items() if runs)
        kind = kind_of_args(self.weights, self.spec)
        args = kind(self.engine, self.weights, self.spec, stages, self.scale, self.once)
        args.follow(plan, waves, 0 if kept.tokens is None else kept.tokens.shape[0])
        args.pre_activation, args.grad_y_rows = kept.pre_activation, grad.shape[0]
        args.begin_backward(grad, scales)
        args.new_tensors("row_weights", "places", "grad_weights", "activated")
        if self.once:
            args.new_tensors("sources")
        if self.weights.down_bias is not None:
            args.new_tensors("bias_dots")
        if waves is not None and "x" in wanted:
            args.new_tensors("grad_tokens")
        args.play("row_weights")
        return args

    def _again(self) -> DispatchArgs:
        spec = DispatchSpec(cast=self.spec.cast, reports_faults=False)
        dispatch = self.engine.dispatch_args(spec, self.x, plan=self.kept.plan)
        if "tokens" in self.once:
            dispatch.each_once()
        return dispatch

    def _combines(
        self,
        args: ExpertArgs,
        of_rows: Callable[[CombineArgs], Tensor],
        of_tokens: Callable[[CombineArgs], Tensor],
    ) -> None:
        check = partial(self.engine.combine_args, plan=self.kept.plan)
        if "x" in self.wanted:
            mode = CombineMode(weighted=False, scale=1 / self.scale)
            self.found["x"] = of_rows(check(args.grad_tokens, mode=mode))
        if "topk_weights" in self.wanted:
            self.found["topk_weights"] = of_tokens(check(args.grad_weights, mode=_BY_TOKEN))

    def _weight_grad(self, args: ExpertArgs, name: str) -> None:
        if name in self.wanted:
            if name not in self.found:
                args.begin_weight_grad(name)
                self.found[name] = getattr(args, f"grad_{name}")
            args.play(f"grad_{name}")

    def _after_down(self, args: ExpertArgs) -> None:
        if "down_bias" in self.wanted:
            self.found["down_bias"] = _bias_grad(args, self.scale * args.row_weights, "grad_y")
        args.end_down()

    def _restore_tokens(self, args: ExpertArgs, batch: Batch | None) -> None:
        kept = self.kept
        if "gate_up" not in self.wanted:
            return
        if batch is not None:
            args.take_tokens(batch.tokens, batch.scales)
        elif self._expands():
            assert kept.tokens is not None
            args.kept, args.kept_scales = kept.tokens, kept.scales
            args.make_room_for_tokens()
            args.new_tensors(*("arrived", "arrived_scales") * (kept.scales is not None))
            args.play_rounds("expand")
        else:
            assert kept.tokens is not None
            args.take_tokens(kept.tokens, kept.scales)
        args.play("dequantize_all")
        args.arrived = args.arrived_scales = ABSENT

    def _after_gate_up(self, args: ExpertArgs) -> None:
        if "gate_up_bias" in self.wanted:
            ones = args.grad_pre_activation.new_ones(args.rows)
            self.found["gate_up_bias"] = _bias_grad(args, ones, "grad_pre_activation")


class LoneBackward(Backward):
    """For a forward pass that had no messages."""

    def run(self, grad: Tensor) -> dict[str, Tensor]:
        self.engine.ready()
        given = self.engine, self.weights, self.spec
        gathered = gathers_gradient(*given)
        self.once = ("grad_y",) * gathered + ("tokens",) * gathers_tokens(*given)
        self._moves = self._lone_args(grad, Copies(self._gradient_spec().cast, gathered))
        batch = self._moves.dispatch()
        args = self._begin(self._moves, batch.tokens, batch.scales)
        del batch
        self._moves.packed = self._moves.packed_scales = ABSENT
        self._in_turn(args)
        return self.found

    def _lone_args(self, x: Tensor | None, copies: Copies) -> LoneArgs:
        engine, plan = self.engine, self.kept.plan
        size, dtypes = (plan.num_tokens, engine.config.hidden), (engine.config.dtype,)
        rows = checks.tensor("x", x, size, dtypes, engine.device)
        return LoneArgs(engine, plan, rows, copies, scale=1 / self.scale)

    def _dispatch_again(self) -> Batch:
        return self._lone_args(self.x, Copies(self.spec.cast, "tokens" in self.once)).dispatch()

    def _combine_in_turn(self, args: ExpertArgs) -> None:
        if "x" in self.wanted:
            self.found["x"] = self._moves.combine(args.grad_tokens)
        if "topk_weights" in self.wanted:
            self.found["topk_weights"] = args.grad_weights[: args.num_tokens]
