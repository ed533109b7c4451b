"""What an expert rank computes between its transfers, as the stages of a launch plan.

The backward pass does not need the experts' output. With g a row of the dispatched gradient, a its
activation and w its router's weight, the row's part of the loss is g · w (a D), where D is the down
projection. That equals w (g Dᵀ) · a. So g Dᵀ, which is needed anyway and is only as wide as an
expert, gives the gradients of both w and a.
"""

import math
from functools import cache
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from moe_comm.formats.config import EPConfig, power_of_two
from moe_comm.formats.experts import Activated, RowWeights
from moe_comm.formats.plan_buffer import PlanView
from moe_comm.formats.quant import row_format
from moe_comm.formats.rows import Rows, Span, Terms, as_bytes
from moe_comm.formats.waves import Waves
from moe_comm.fp8_format import Cast
from moe_comm.runtime.args import ABSENT, CallArgs, Shapes
from moe_comm.runtime.engine import Engine
from moe_comm.runtime.experts.gemm import choose_gemm
from moe_comm.runtime.experts.spec import ExpertsSpec, Weights
from moe_comm.runtime.launch_plan import Stages
from moe_comm.transports.base import Transport
from moe_comm.utils.device import allocator
from moe_comm.utils.symbolic import Arg

# By tensor of `ExpertArgs`: the attribute that counts its rows, its other sizes, and its dtype.
Sizes = dict[str, tuple[Any, ...]]
# The batch that each of these tensors holds.
_BATCHES = dict.fromkeys(("tokens", "arrived", "arrived_scales"), "tokens")
_BATCHES |= dict.fromkeys(("grad_y", "grad_y_codes", "grad_y_scales"), "grad_y")


def _describe(weight: Tensor | None) -> object:
    return weight is None or (weight.shape, weight.stride(), weight.data_ptr() % 16)


@cache
def _strides(*row: int) -> tuple[int, ...]:
    """Of a contiguous tensor whose rows have this shape."""
    return tuple(math.prod(row[axis:]) for axis in range(len(row) + 1))


@cache
def _row_sizes(config: EPConfig, width: int, cast: Cast | None) -> Sizes:
    hidden, dtype = config.hidden, config.dtype
    sizes: Sizes = {
        **dict.fromkeys(("tokens", "y", "grad_y", "grad_tokens"), ("rows", hidden, dtype)),
        **dict.fromkeys(("pre_activation", "grad_pre_activation"), ("rows", 2 * width, dtype)),
        "activated": ("rows", width, dtype),
        "kept": ("kept_rows", hidden, dtype),
        "row_weights": ("rows", torch.float32),
        "bias_dots": ("rows", 1, torch.float32),
        "places": ("rows", torch.int64),
        "sources": ("rows", torch.int32),
        "cells": ("experts", torch.int64),
        "grad_weights": ("room", config.top_k, torch.float32),
    }
    if cast is not None:
        form = row_format(hidden, cast)
        for name, count in ("arrived", "rows"), ("kept", "kept_rows"):
            sizes[name] = count, hidden, torch.uint8
            sizes[f"{name}_scales"] = count, form.scale_width, form.scale_dtype
    return sizes


class ExpertStages(Stages):
    RANGES: ClassVar = {
        name: (name,)
        for name in (
            *("keep", "expand", "dequantize", "dequantize_all", "gate_up", "down"),
            *("row_weights", "grad_activation", "grad_down", "grad_tokens", "grad_gate_up"),
        )
    }
    args: "ExpertArgs"

    def __init__(self, transport: Transport, args: "ExpertArgs") -> None:
        super().__init__(transport, args)
        self._kernels, self._limits = args.gemm.kernels, args.gemm.limits
        self.names = [*args.stages] if args.experts else []  # With no experts there are no rows.

    def _batch(self) -> Rows:
        """The batch's rows as they arrived, by received token."""
        args = self.args
        if args.spec.cast is None:
            return Rows(args.tokens, None, args.recv_maps().rows)
        return Rows(args.arrived, args.arrived_scales, args.recv_maps().rows)

    def keep(self) -> None:
        """Copies one of each token's rows, in round `args.round`."""
        args, top_k = self.args, self.context.config.top_k
        kept = Rows(args.kept, args.kept_scales)
        self._kernels.permute(self._batch(), kept, args.span(), 1, self._limits, False, top_k)

    def expand(self) -> None:
        """The inverse of `keep`."""
        args, top_k = self.args, self.context.config.top_k
        kept = Rows(args.kept, args.kept_scales)
        self._kernels.permute(kept, self._batch(), args.span(), top_k, self._limits)

    def _dequantize(self, window: Tensor | None) -> None:
        args, span = self.args, Span(self.args.tokens.shape[0], window)
        arrived = Rows(args.arrived, args.arrived_scales)
        self._kernels.reduce(arrived, Rows(args.tokens), span, 1, Terms(), self._limits)

    def dequantize(self) -> None:
        self._dequantize(self.args.window())

    def dequantize_all(self) -> None:
        self._dequantize(None)

    def gate_up(self) -> None:
        args, (weight, _) = self.args, self.args.matrices()
        args.gemm.gated(
            args.tokens,
            weight,
            args.gate_up_bias,
            args.ends(),
            args.pre_activation if args.needs_pre_activation() else None,
            Activated(args.spec.activation, args.activated),
            args.window(),
            args.sources_of("tokens"),
            args.handover(),
        )

    def down(self) -> None:
        args, (_, weight) = self.args, self.args.matrices()
        where = args.window(), None, args.handover()
        args.gemm.product(args.activated, weight, args.down_bias, args.ends(), args.y, *where)

    def _routing(self) -> RowWeights:
        return RowWeights(self.args.row_weights, self.args.places, self.args.grad_weights)

    def row_weights(self) -> None:
        sources = self.args.sources if self.args.once else None
        self._kernels.row_weights(self.args.recv_maps(), self._routing(), self._limits, sources)

    def _through_down(self) -> None:
        args, weight = self.args, self.args.matrices()[1].mT
        where = args.window(), args.sources_of("grad_y")
        args.gemm.product(args.grad_y, weight, None, args.ends(), args.activated, *where)

    def grad_activation(self) -> None:
        """Writes the gradients of the router's weights and of `pre_activation`.

        `activated` first holds g Dᵀ, and ends as the activation times the router's weights.
        """
        args, gemm, ends, bias = self.args, self.args.gemm, self.args.ends(), self.args.down_bias
        self._through_down()
        if bias is not None:
            column = bias.as_strided((*bias.shape, 1), (*bias.stride(), 1), bias.storage_offset())
            where = args.window(), args.sources_of("grad_y")
            gemm.product(args.grad_y, column, None, ends, args.bias_dots, *where)
        self._activate_backward(None if bias is None else args.bias_dots)

    def _activate_backward(self, bias_dots: Tensor | None) -> None:
        args = self.args
        self._kernels.activate_backward(
            args.pre_activation,
            args.activated,
            args.grad_pre_activation,
            self._routing(),
            bias_dots,
            args.ends(),
            args.scale,
            args.spec.activation,
            args.window(),
            self._limits,
        )

    def _weight_grad(self, inputs: str, grads: str, out: Tensor) -> None:
        """From a GEMM's input and the gradient of its output."""
        left, right = (inputs, grads) if self.args.spec.transposed else (grads, inputs)
        self.args.weight_grad(left, right, self._slots_of(out), self.args.first_slot)

    def _slots_of(self, grad: Tensor) -> Tensor:
        """The part of a weight's gradient to compute."""
        args = self.args
        return grad[args.first_slot : args.first_slot + args.slots] if args.in_waves else grad

    def grad_down(self) -> None:
        self._weight_grad("activated", "grad_y", self.args.grad_down)

    def grad_tokens(self) -> None:
        args, weight, grads = self.args, self.args.matrices()[0].mT, self.args.grad_pre_activation
        args.gemm.product(grads, weight, None, args.ends(), args.grad_tokens, args.window())

    def grad_gate_up(self) -> None:
        self._weight_grad("tokens", "grad_pre_activation", self.args.grad_gate_up)


class ExpertArgs(CallArgs):
    """One pass. `shapes` lists its tensors, which are contiguous and aligned.

    It is made before the host knows the batch's size, and `follow` completes it.

    Args:
        stages: Those that the pass will run.
        scale: Multiplies the experts' gradients.
        once: Of `tokens` and `grad_y`, those that hold each token once, and not once for each row.
    """

    STAGES: ClassVar[type[ExpertStages]] = ExpertStages
    FEWEST_ROUNDS: ClassVar[int] = 32  # The weights' gradients are compiled once for up to so many.
    NUMBERS: ClassVar[tuple[str, ...]] = (
        *CallArgs.NUMBERS,
        "kept_rows",
        "tokens_rows",
        "grad_y_rows",
        "part",
        "first_cut",
        "first_slot",
        "slots",
    )
    # The wave to compute: its part of the batch, and where its first row and its end are in `cuts`.
    part = first_cut = 0
    by_round, cuts = False, ABSENT  # The fields of `Waves`.
    first_slot = 0  # With `slots`, the experts whose weights' gradients to compute.
    # The tokens: as they arrived if that was as FP8, kept once each, and in the experts' dtype.
    arrived = arrived_scales = kept = tokens = ABSENT
    kept_scales: Tensor | None = None
    pre_activation = activated = y = cells = ABSENT
    tokens_rows = grad_y_rows = 0  # If they are `once`.
    sources = ABSENT  # For each row, its token in those that are `once`.
    row_weights = places = grad_weights = ABSENT  # The fields of `RowWeights`.
    grad_y = bias_dots = grad_pre_activation = grad_tokens = grad_gate_up = grad_down = ABSENT
    _reserved: int | None
    factors = ABSENT  # `[rows, 1]`, for a bias's gradient.

    def __init__(
        self,
        engine: Engine,
        weights: Weights,
        spec: ExpertsSpec,
        stages: tuple[str, ...],
        scale: float = 1.0,
        once: tuple[str, ...] = (),
    ) -> None:
        config = engine.config
        self.engine, self.spec, self.stages, self.scale = engine, spec, stages, scale
        self.gate_up, self.down, self.gate_up_bias, self.down_bias = weights[:4]
        self.once, self.gate_up_scales, self.down_scales = once, *weights[4:]
        self.experts, self.width = weights.down.shape[0], spec.width(weights)
        self.hidden, self.dtype, self.in_fp8 = config.hidden, config.dtype, spec.in_fp8(weights)
        self.slots = self.experts
        precision = self.dtype.itemsize == 4 and torch.backends.cuda.matmul.fp32_precision
        self._options = spec, scale, precision, once, *map(_describe, weights)
        self._sizes = _row_sizes(config, self.width, spec.cast) | self._more_sizes()

    def follow(self, plan: PlanView, waves: Waves | None = None, kept_rows: int = 0) -> None:
        """Takes a batch's maps and sizes. `kept_rows` are those of `kept`."""
        self.plan_layout, self.fixed, self.rounds = plan.plan_layout, plan.fixed, plan.rounds
        self.num_tokens, self.rows, self.room = plan.num_tokens, plan.rows, plan.room
        self.send_buffer, self.recv_buffer = plan.send_buffer, plan.recv_buffer
        self.kept_rows, self.in_waves = kept_rows, waves is not None
        if waves is not None:
            self.by_round, self.cuts = waves
        self.most_rounds = (
            max(power_of_two(self.rounds), self.FEWEST_ROUNDS) if self.by_round else 1
        )
        self._form = self.stages, self.in_waves, self.most_rounds, self.plan_layout, self.fixed
        self._reserved = -1
        self.reserve(0 if self.in_waves else None)

    def _more_sizes(self) -> Sizes:
        return {}

    def reserve(self, sms: int | None) -> None:
        """Chooses the GEMM for the stages that follow, as `choose_gemm` does."""
        if sms == self._reserved:
            return
        engine, rows, self._reserved = self.engine, self.rows, sms
        if engine.config.ranks == 1:
            rows = min(self.num_tokens * engine.config.top_k, rows)
        shared = engine.context.shares_gpu
        self.gemm = choose_gemm(self.dtype, engine.device, self.experts, rows, shared, sms)
        self.key = self.gemm, self._form, self._options

    def _shape(self, name: str) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
        if name not in self._sizes:  # A weight's gradient.
            size = tuple(getattr(self, name.removeprefix("grad_")).shape)
            return size, _strides(*size[1:]), self.dtype
        count, *others, dtype = self._sizes[name]
        if (batch := _BATCHES.get(name)) in self.once:
            count = f"{batch}_rows"
        return (getattr(self, count), *others), _strides(*others), dtype

    def shapes(self) -> Shapes:
        return {name: self._shape(name) for name in (*self._sizes, "grad_gate_up", "grad_down")}

    def symbolic(self) -> Self:
        call = super().symbolic()
        for name in Weights._fields:
            if (weight := getattr(self, name)) is not None:
                alignment = weight.itemsize if weight.data_ptr() % 16 else 16
                like = Arg(tuple(weight.shape), weight.stride(), weight.dtype, name, alignment)
                setattr(call, name, like)
        return call

    def ends(self) -> Tensor:
        """Where each expert's rows end. The plan may have more experts, as other ranks do."""
        return self.part_ends(self.by_round, self.part if self.by_round else 0, self.experts)

    def window(self) -> Tensor | None:
        return self.cuts[self.first_cut : self.first_cut + 2] if self.in_waves else None

    def hands_over(self) -> bool:
        return self.gemm.hands_over and not self.in_waves

    def handover(self) -> Tensor | None:
        """The `written` of the forward pass's GEMMs."""
        return self.cells if self.hands_over() else None

    def sources_of(self, batch: str) -> Tensor | None:
        return self.sources if batch in self.once else None

    def weight_grad(self, left: str, right: str, out: Tensor, first_slot: int) -> None:
        """From the batches of those names."""
        sides = getattr(self, left), getattr(self, right), self.group_ends(self.by_round)
        sources = self.sources_of(left), self.sources_of(right)
        self.gemm.weight_grad(*sides, out, first_slot, self.most_rounds, sources)

    def matrices(self) -> tuple[Tensor, Tensor]:
        """`gate_up` and `down`, as `[L, in, out]`."""
        return (
            (self.gate_up, self.down) if self.spec.transposed else (self.gate_up.mT, self.down.mT)
        )

    def needs_pre_activation(self) -> bool:
        """Whether the first GEMM stores its product, for the backward pass or to be activated."""
        return self.spec.keeps or not self.gemm.fuses(self.matrices()[0], self.spec.activation)

    def new_tensors(self, *names: str) -> None:
        empty = allocator(self.engine.device)
        for name in names:
            setattr(self, name, empty(*self._shape(name)))

    def take_tokens(self, tokens: Tensor, scales: Tensor | None) -> None:
        """Takes a batch's rows as they arrived."""
        self.tokens_rows = tokens.shape[0]
        if scales is None:
            self.tokens = tokens
        else:
            self.arrived, self.arrived_scales = as_bytes(tokens), scales
            self.make_room_for_tokens()

    def make_room_for_tokens(self) -> None:
        self.new_tensors("tokens")

    def begin_forward(self, tokens: Tensor, scales: Tensor | None, sources: Tensor) -> None:
        """`sources` is needed if the tokens come `once`."""
        self.sources = sources
        self.take_tokens(tokens, scales)
        self.new_tensors(
            "y",
            *self._activations(),
            *("pre_activation",) * self.needs_pre_activation(),
            *("cells",) * self.hands_over(),
        )

    def _activations(self) -> tuple[str, ...]:
        """The tensors between the forward pass's GEMMs."""
        return ("activated",)

    def begin_backward(self, grad: Tensor, scales: Tensor | None) -> None:
        """Takes the output's gradient, which may have yet to arrive."""
        self.grad_y = grad
        self.new_tensors("grad_pre_activation")

    def begin_weight_grad(self, name: str) -> None:
        self.new_tensors(f"grad_{name}")

    def end_down(self) -> None:
        """Frees what only the gradients of `down` and its bias needed."""
        self.grad_y = self.activated = ABSENT

    def play(self, *stages: str) -> None:
        """Runs stages. PyTorch's GEMMs need Python."""
        if self.gemm.has_launch_plans:
            self.engine.player(self.STAGES, self)(stages, self)
        else:
            self.STAGES(self.engine.ready(), self).run(stages, self)

    def play_rounds(self, stage: str) -> None:
        for number in range(self.rounds):
            self.round = number
            self.play(stage)
