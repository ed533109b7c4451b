"""The experts' stages on weights that are stored quantised, and are frozen.

Block FP8 multiplies the tokens as they arrived, and a cast of the activation. MXFP4, and the
backward pass of either, take rows in the layer's dtype.
"""

from typing import ClassVar

import torch
from torch import Tensor

from moe_comm.formats.config import ceil_div
from moe_comm.formats.experts import Activated, Quantised, is_large_fp8
from moe_comm.formats.quant import GROUP
from moe_comm.formats.rows import Rows
from moe_comm.runtime.args import ABSENT
from moe_comm.runtime.experts.stages import ExpertArgs, ExpertStages, Sizes


class QuantisedStages(ExpertStages):
    args: "QuantisedArgs"

    def _product(
        self,
        x: Rows,
        weight: Quantised,
        bias: Tensor | None,
        out: Tensor | None,
        activated: Activated | None = None,
        written: Tensor | None = None,
    ) -> None:
        args = self.args
        where = args.ends(), args.gemm.rows_each, args.window()
        self._kernels.quantised_gemm(
            x, weight, bias, out, activated, *where, args.dtype, self._limits, written
        )

    def dequantize(self) -> None:
        if not self.args.in_fp8:
            super().dequantize()

    def gate_up(self) -> None:
        args, (weight, _) = self.args, self.args.quantised()
        x = Rows(args.arrived, args.arrived_scales) if args.in_fp8 else Rows(args.tokens)
        x = x._replace(row_map=args.sources_of("tokens"))
        given, activation = (x, weight, args.gate_up_bias), args.spec.activation
        kept = args.pre_activation if args.needs_pre_activation() else None
        if args.casts_in_gemm():
            return self._product(*given, kept, Activated(activation, args.codes, args.code_scales))
        if args.is_large():
            self._product(*given, kept)
            where = args.ends(), activation, args.window()
            self._kernels.activate(args.pre_activation, args.activated, *where, self._limits)
        else:
            self._product(*given, kept, Activated(activation, args.activated), args.handover())
        if args.in_fp8:
            codes = Rows(args.codes, args.code_scales)
            self._kernels.quantize(
                args.activated, codes, "float32", self._limits, False, args.window()
            )
        return None

    def down(self) -> None:
        args, (_, weight) = self.args, self.args.quantised()
        x = Rows(args.codes, args.code_scales) if args.in_fp8 else Rows(args.activated)
        self._product(x, weight, args.down_bias, args.y, None, args.handover())

    def _through_down(self) -> None:
        args = self.args
        grad = Rows(args.grad_y, row_map=args.sources_of("grad_y"))
        self._product(grad, args.quantised()[1].mT, None, args.activated)

    def grad_tokens(self) -> None:
        args, weight = self.args, self.args.quantised()[0].mT
        self._product(Rows(args.grad_pre_activation), weight, None, args.grad_tokens)


class QuantisedArgs(ExpertArgs):
    STAGES: ClassVar = QuantisedStages
    codes = code_scales = ABSENT  # The activation in e4m3.

    def _more_sizes(self) -> Sizes:
        return {
            "codes": ("rows", self.width, torch.uint8),
            "code_scales": ("rows", ceil_div(self.width, GROUP), torch.float32),
        }

    def reserve(self, sms: int | None) -> None:
        super().reserve(sms or 0)  # Which rules out PyTorch's GEMMs.

    def quantised(self) -> tuple[Quantised, Quantised]:
        assert self.gate_up_scales is not None and self.down_scales is not None
        return Quantised(self.gate_up, self.gate_up_scales), Quantised(self.down, self.down_scales)

    def is_large(self) -> bool:
        """Whether the first GEMM takes Hopper's kernel."""
        sizes = self.gemm.rows_each, self.dtype.itemsize, self.hidden, 2 * self.width
        return self.in_fp8 and is_large_fp8(*sizes, self.gemm.limits.arch)

    def has_whole_groups(self) -> bool:
        """Whether each 128 channels that share a scale are all of the gate, or all of `up`."""
        return not (self.spec.activation.interleaved or self.width % GROUP)

    def casts_in_gemm(self) -> bool:
        return self.is_large() and self.has_whole_groups()

    def hands_over(self) -> bool:
        """In FP8 the activation's cast comes between. Within the second GEMM, that is slower."""
        return super().hands_over() and not self.in_fp8

    def needs_pre_activation(self) -> bool:
        return self.spec.keeps or (self.is_large() and not self.casts_in_gemm())

    def make_room_for_tokens(self) -> None:
        if not self.in_fp8:
            super().make_room_for_tokens()

    def _activations(self) -> tuple[str, ...]:
        codes = ("codes", "code_scales") * self.in_fp8
        return codes if self.casts_in_gemm() else ("activated", *codes)
