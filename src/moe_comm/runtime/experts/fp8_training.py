"""The experts' stages with all six GEMMs in FP8, from weights of higher precision.

Each pass casts the weights for itself, the backward one transposed. Tokens and the output's
gradient arrive in e4m3 with powers of two as scales, so a cast by column only shifts them.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor

from moe_comm.formats.config import ceil_div
from moe_comm.formats.experts import Columns, GradientCasts, Quantised
from moe_comm.formats.quant import GROUP
from moe_comm.formats.rows import Rows, Span, Terms, as_bytes
from moe_comm.runtime.args import ABSENT
from moe_comm.runtime.experts.quantised import QuantisedArgs, QuantisedStages
from moe_comm.runtime.experts.stages import Sizes

_WEIGHTS = "gate_up_codes", "gate_up_code_scales", "down_codes", "down_code_scales"
_DISPATCHED = "tokens", "grad_y"
_OWN = {"down": "activated", "gate_up": "grad_pre_activation"}  # A weight gradient's other side.
_CODES = "grad_codes", "grad_code_scales"
_MORE_STAGES = "cast_weights", "columns_for_down", "columns_for_gate_up"


def _columns(*batches: str) -> list[str]:
    """The attributes that hold some batches by column."""
    return [f"{batch}_by_column_{field}" for batch in batches for field in Columns._fields]


class TrainingStages(QuantisedStages):
    RANGES: ClassVar = QuantisedStages.RANGES | {name: (name,) for name in _MORE_STAGES}
    args: "TrainingArgs"

    def cast_weights(self) -> None:
        args = self.args
        for weight, out in zip(args.matrices(), args.quantised(), strict=True):
            self._kernels.quantize_weights(
                weight if args.backward else weight.mT, out, self._limits
            )

    def _gradient(self) -> Rows:
        args = self.args
        return Rows(args.grad_y_codes, args.grad_y_scales, args.sources_of("grad_y"))

    def _through_down(self) -> None:
        args = self.args
        self._product(self._gradient(), args.quantised()[1], None, args.activated)
        if args.down_bias is not None:
            span = Span(args.rows, args.window())
            self._kernels.reduce(
                self._gradient(), Rows(args.grad_y), span, 1, Terms(), self._limits
            )

    def _activate_backward(self, bias_dots: Tensor | None) -> None:
        args = self.args
        if not args.casts_gradients():
            return super()._activate_backward(bias_dots)
        by_column = self._by_column("grad_pre_activation"), self._by_column("activated")
        casts = GradientCasts(args.grad_codes, args.grad_code_scales, *by_column, args.dots)
        given = args.pre_activation, args.activated, casts, self._routing(), bias_dots
        return self._kernels.activate_backward_fp8(
            *given,
            args.group_ends(args.by_round),
            args.most_rounds,
            args.scale,
            args.spec.activation,
            args.window(),
            self._limits,
        )

    def grad_tokens(self) -> None:
        args, codes = self.args, Rows(self.args.grad_codes, self.args.grad_code_scales)
        if not args.casts_gradients():
            self._kernels.quantize(
                args.grad_pre_activation, codes, "gradient", self._limits, False, args.window()
            )
        self._product(codes, args.quantised()[0], None, args.grad_tokens)

    def _by_column(self, batch: str) -> Columns:
        return Columns._make(getattr(self.args, name) for name in _columns(batch))

    def _cast_columns(self, rows: Rows, batch: str) -> None:
        args = self.args
        where = args.group_ends(args.by_round), args.most_rounds
        self._kernels.quantize_columns(rows, *where, self._by_column(batch), self._limits)

    def dequantize_all(self) -> None:
        """The tokens are needed only by column."""
        args = self.args
        tokens = Rows(args.arrived, args.arrived_scales, args.sources_of("tokens"))
        self._cast_columns(tokens, "tokens")

    def columns_for_down(self) -> None:
        if not self.args.casts_gradients():
            self._cast_columns(Rows(self.args.activated), "activated")
        self._cast_columns(self._gradient(), "grad_y")

    def columns_for_gate_up(self) -> None:
        if not self.args.casts_gradients():
            self._cast_columns(Rows(self.args.grad_pre_activation), "grad_pre_activation")

    def _from_columns(self, own: str, dispatched: str, out: Tensor, flipped: bool) -> None:
        """Unless `flipped`, `out` has the hidden channels last."""
        sides, part = map(self._by_column, (own, dispatched)), self._slots_of(out)
        given = *sides, part.mT if flipped else part, self.args.first_slot
        self._kernels.fp8_weight_grad(*given, self._limits)

    def grad_down(self) -> None:
        args = self.args
        self._from_columns("activated", "grad_y", args.grad_down, not args.spec.transposed)

    def grad_gate_up(self) -> None:
        args = self.args
        self._from_columns("grad_pre_activation", "tokens", args.grad_gate_up, args.spec.transposed)


class TrainingArgs(QuantisedArgs):
    STAGES: ClassVar = TrainingStages
    NUMBERS: ClassVar = *QuantisedArgs.NUMBERS, "blocks"
    FEWEST_ROUNDS: ClassVar = 2  # A cast by column looks through all of them for each block.
    gate_up_codes = gate_up_code_scales = down_codes = down_code_scales = ABSENT
    grad_y_codes = grad_y_scales = ABSENT  # As the output's gradient arrived.
    grad_codes = grad_code_scales = ABSENT  # `grad_pre_activation` in e4m3.
    dots = ABSENT  # Of `GradientCasts`.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        columns = [f"columns_for_{n}" for n in ("down", "gate_up") if f"grad_{n}" in self.stages]
        self.stages = *self.stages, "cast_weights", *columns
        vars(self).update(dict.fromkeys(_columns(*self._widths())))

    def follow(self, *args: Any, **kwargs: Any) -> None:
        super().follow(*args, **kwargs)
        # The most that `Columns` needs.
        self.blocks = self.rows // GROUP + self.local_slots * (self.rounds if self.by_round else 1)

    @property
    def backward(self) -> bool:
        return "grad_activation" in self.stages

    @property
    def local_slots(self) -> int:
        return self.plan_layout.config.local_experts

    def casts_gradients(self) -> bool:
        """Whether the activation's backward pass casts its results, and writes nothing else.

        Only Hopper has that kernel, and a CPU its reference. A bias needs the gradient uncast.
        """
        arch = self.engine.context.limits.arch
        suits = self.gate_up_bias is None and self.has_whole_groups()
        return suits and (not arch or (arch == 90 and self.dtype.itemsize == 2))

    def _widths(self) -> dict[str, int]:
        both = dict.fromkeys(_DISPATCHED, self.hidden)
        return both | {"activated": self.width, "grad_pre_activation": 2 * self.width}

    def _more_sizes(self) -> Sizes:
        sizes, hidden, width = super()._more_sizes(), self.hidden, self.width
        for names, (height, depth) in (
            (_WEIGHTS[:2], (2 * width, hidden)),
            (_WEIGHTS[2:], (hidden, width)),
        ):
            size = (depth, height) if self.backward else (height, depth)
            sizes[names[0]] = "experts", *size, torch.uint8
            sizes[names[1]] = "experts", *(ceil_div(n, GROUP) for n in size), torch.float32
        for batch, channels in self._widths().items():
            data, scales, ends = _columns(batch)
            sizes[data] = "blocks", channels, GROUP, torch.uint8
            scaled = ceil_div(channels, GROUP) if batch in _DISPATCHED else channels
            sizes[scales] = "blocks", scaled, torch.float32
            sizes[ends] = "local_slots", torch.int32
        return sizes | {
            "grad_y_codes": ("rows", hidden, torch.uint8),
            "grad_y_scales": ("rows", ceil_div(hidden, GROUP), torch.float32),
            "dots": ("rows", width // GROUP, torch.float32),
            "grad_codes": ("rows", 2 * width, torch.uint8),
            "grad_code_scales": ("rows", ceil_div(2 * width, GROUP), torch.float32),
        }

    def quantised(self) -> tuple[Quantised, Quantised]:
        gate_up = Quantised(self.gate_up_codes, self.gate_up_code_scales)
        return gate_up, Quantised(self.down_codes, self.down_code_scales)

    def make_room_for_tokens(self) -> None:
        if self.backward:
            self.new_tensors(*_columns("tokens"))

    def begin_forward(self, tokens: Tensor, scales: Tensor | None, sources: Tensor) -> None:
        super().begin_forward(tokens, scales, sources)
        self.new_tensors(*_WEIGHTS)
        self.play("cast_weights")

    def begin_backward(self, grad: Tensor, scales: Tensor | None) -> None:
        assert scales is not None
        self.grad_y_codes, self.grad_y_scales = as_bytes(grad), scales
        self.new_tensors(*_WEIGHTS, *("grad_y",) * (self.down_bias is not None))
        self.play("cast_weights")
        if self.casts_gradients():
            self.new_tensors(*_CODES, *_columns(*_OWN.values()), "dots")
        else:
            self.new_tensors("grad_pre_activation", *_CODES * ("grad_tokens" in self.stages))

    def begin_weight_grad(self, name: str) -> None:
        super().begin_weight_grad(name)
        batches = (_OWN[name],) * (not self.casts_gradients()) + ("grad_y",) * (name == "down")
        self.new_tensors(*_columns(*batches))
        self.play(f"columns_for_{name}")

    def end_down(self) -> None:
        super().end_down()
        self.grad_y_codes = self.grad_y_scales = ABSENT
        vars(self).update(dict.fromkeys(_columns("activated", "grad_y")))
