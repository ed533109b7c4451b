"""What an expert rank computes between its transfers, as the stages of a launch plan.

The backward pass does not need the experts' output. With g a row of the dispatched gradient, a its
activation and w its router's weight, the row's part of the loss is g · w (a D), where D is the down
projection. That equals w (g Dᵀ) · a. So g Dᵀ, which is needed anyway and is only as wide as an
expert, gives the gradients of both w and a.
"""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from moe_comm.formats.experts import Activated, RowWeights
from moe_comm.formats.quant import row_format
from moe_comm.formats.rows import Rows, Span, Terms
from moe_comm.plan import Plan
from moe_comm.runtime.args import ABSENT, CallArgs, Shapes
from moe_comm.runtime.engine import Engine
from moe_comm.runtime.experts.gemm import ExpertGemm, choose_gemm
from moe_comm.runtime.experts.spec import ExpertsSpec, Weights
from moe_comm.runtime.launch_plan import Stages
from moe_comm.transports.base import Transport
from moe_comm.utils.device import allocator
from moe_comm.utils.symbolic import Arg


def _describe(weight: Tensor | None) -> object:
    return weight is None or (weight.shape, weight.stride(), weight.data_ptr() % 16)


class ExpertArgs(CallArgs):
    """One micro-batch in one pass. `shapes` lists its tensors, which are contiguous and aligned.

    Args:
        stages: Those that the pass will run.
        shares_gpu: As for `ExpertGemm`: in all GEMMs but the last weight's gradient, and in that.
        scale: Multiplies the experts' gradients.
    """

    NUMBERS: ClassVar = *CallArgs.NUMBERS, "kept_rows"
    kept_rows = 0
    # The tokens: as they arrived if that was as FP8, kept once each, and in the experts' dtype.
    arrived = arrived_scales = kept = kept_scales = tokens = ABSENT
    pre_activation = activated = y = ABSENT
    row_weights = places = grad_weights = ABSENT  # The fields of `RowWeights`.
    grad_y = bias_dots = grad_pre_activation = grad_tokens = grad_gate_up = grad_down = ABSENT
    others: tuple["ExpertArgs", ...] = ()  # Later micro-batches, for the weights' gradients.

    def __init__(
        self,
        engine: Engine,
        plan: Plan,
        weights: Weights,
        spec: ExpertsSpec,
        stages: tuple[str, ...],
        shares_gpu: tuple[bool, bool],
        scale: float = 1.0,
    ) -> None:
        super().__init__(engine.context, plan)
        config, like = engine.config, weights.down
        self.engine, self.spec, self.stages, self.scale = engine, spec, stages, scale
        self.gate_up, self.down, self.gate_up_bias, self.down_bias = weights
        self.experts, self.width = like.shape[0], like.shape[1 if spec.transposed else 2]
        rows = min(plan.num_tokens * config.top_k, plan.rows) if config.ranks == 1 else plan.rows
        self.gemm = self.last_gemm = choose_gemm(like, self.experts, rows, shares_gpu[0])
        if shares_gpu[0] != shares_gpu[1]:
            self.last_gemm = choose_gemm(like, self.experts, rows, shares_gpu[1])
        precision = like.itemsize == 4 and torch.backends.cuda.matmul.fp32_precision
        self.key = (
            *(stages, spec, self.gemm, self.last_gemm, self.plan_layout, self.fixed),
            *(scale, precision, *map(_describe, weights)),
        )
        self._shapes = self.shapes()

    def shapes(self) -> Shapes:
        config, rows, width = self.engine.config, self.rows, self.width
        hidden, dtype = config.hidden, config.dtype
        # Rows, columns and dtype.
        sizes: dict[str, tuple[Any, ...]] = {
            **dict.fromkeys(("tokens", "y", "grad_y", "grad_tokens"), (rows, hidden, dtype)),
            **dict.fromkeys(("pre_activation", "grad_pre_activation"), (rows, 2 * width, dtype)),
            "activated": (rows, width, dtype),
            "kept": (self.kept_rows, hidden, dtype),
            "row_weights": (rows, 1, torch.float32),
            "bias_dots": (rows, 1, torch.float32),
            "places": (rows, 1, torch.int64),
            "grad_weights": (self.room, config.top_k, torch.float32),
        }
        if self.spec.cast is not None:
            form = row_format(hidden, self.spec.cast)
            for name, count in ("arrived", rows), ("kept", self.kept_rows):
                sizes[name] = count, hidden, torch.uint8
                sizes[f"{name}_scales"] = count, form.scale_width, form.scale_dtype
        made: Shapes = {name: ((n, m), (m, 1), kind) for name, (n, m, kind) in sizes.items()}
        for name in "row_weights", "places":
            made[name] = (rows,), (1,), made[name][2]
        for name, weight in ("grad_gate_up", self.gate_up), ("grad_down", self.down):
            _, height, across = size = tuple(weight.shape)
            made[name] = size, (height * across, across, 1), dtype
        return made

    def symbolic(self) -> Self:
        call = super().symbolic()
        for name in Weights._fields:
            if (weight := getattr(self, name)) is not None:
                alignment = weight.itemsize if weight.data_ptr() % 16 else 16
                like = Arg(tuple(weight.shape), weight.stride(), weight.dtype, name, alignment)
                setattr(call, name, like)
        return call

    def ends(self) -> Tensor:
        """Where each expert's rows end. Other ranks may have more experts, and the plan as many."""
        offsets = self.kept_meta().offsets
        assert offsets is not None
        return offsets[0 : self.experts]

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
            setattr(self, name, empty(*self._shapes[name]))

    def play(self, *stages: str) -> None:
        """Runs stages. PyTorch's GEMMs, and those over two micro-batches, need Python."""
        planned = self.gemm.has_launch_plans and self.last_gemm.has_launch_plans and not self.others
        if planned:
            self.engine.player(ExpertStages, self)(stages, self)
        else:
            ExpertStages(self.engine.ready(), self).run(stages, self)

    def play_rounds(self, stage: str) -> None:
        for number in range(self.rounds):
            self.round = number
            self.play(stage)


class ExpertStages(Stages):
    RANGES: ClassVar = {
        name: (name,)
        for name in (
            *("keep", "expand", "dequantize", "gate_up", "down"),
            *("grad_activation", "grad_down", "grad_tokens", "grad_gate_up"),
        )
    }
    args: ExpertArgs

    def __init__(self, transport: Transport, args: ExpertArgs) -> None:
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

    def dequantize(self) -> None:
        args = self.args
        arrived = Rows(args.arrived, args.arrived_scales)
        self._kernels.reduce(arrived, Rows(args.tokens), Span(args.rows), 1, Terms(), self._limits)

    def gate_up(self) -> None:
        args, (weight, _) = self.args, self.args.matrices()
        args.gemm.gated(
            args.tokens,
            weight,
            args.gate_up_bias,
            args.ends(),
            args.pre_activation if args.needs_pre_activation() else None,
            Activated(args.spec.activation, args.activated),
        )

    def down(self) -> None:
        args = self.args
        args.gemm.product(args.activated, args.matrices()[1], args.down_bias, args.ends(), args.y)

    def grad_activation(self) -> None:
        """Writes the gradients of the router's weights and of `pre_activation`.

        `activated` first holds g Dᵀ, and ends as the activation times the router's weights.
        """
        args, gemm, ends, bias = self.args, self.args.gemm, self.args.ends(), self.args.down_bias
        routing = RowWeights(args.row_weights, args.places, args.grad_weights)
        self._kernels.row_weights(args.recv_maps(), routing, self._limits)
        gemm.product(args.grad_y, args.matrices()[1].mT, None, ends, args.activated)
        if bias is not None:
            column = bias.as_strided((*bias.shape, 1), (*bias.stride(), 1), bias.storage_offset())
            gemm.product(args.grad_y, column, None, ends, args.bias_dots)
        self._kernels.activate_backward(
            args.pre_activation,
            args.activated,
            args.grad_pre_activation,
            routing,
            None if bias is None else args.bias_dots,
            ends,
            args.scale,
            args.spec.activation,
            self._limits,
        )

    def _weight_grad(self, gemm: ExpertGemm, inputs: str, grads: str, out: Tensor) -> None:
        """`inputs` and `grads` name a GEMM's input and the gradient of its output."""
        left, right = (inputs, grads) if self.args.spec.transposed else (grads, inputs)
        batches = self.args, *self.args.others
        gemm.weight_grad(
            tuple((getattr(b, left), getattr(b, right), b.ends()) for b in batches), out
        )

    def grad_down(self) -> None:
        self._weight_grad(self.args.gemm, "activated", "grad_y", self.args.grad_down)

    def grad_tokens(self) -> None:
        args, weight = self.args, self.args.matrices()[0].mT
        args.gemm.product(args.grad_pre_activation, weight, None, args.ends(), args.grad_tokens)

    def grad_gate_up(self) -> None:
        args = self.args
        self._weight_grad(args.last_gemm, "tokens", "grad_pre_activation", args.grad_gate_up)
