"""What describes a pass through gated experts: their weights, and everything else."""

from typing import NamedTuple

from torch import Tensor

from moe_comm.formats.experts import Activation
from moe_comm.fp8_format import Cast


class Weights(NamedTuple):
    """Of this rank's L experts, each of width I.

    With scales, each matrix and its scales are the fields of a `Quantised`.
    """

    gate_up: Tensor  # [L, 2 I, H]
    down: Tensor  # [L, H, I]
    gate_up_bias: Tensor | None = None  # [L, 2 I]
    down_bias: Tensor | None = None  # [L, H]
    gate_up_scales: Tensor | None = None
    down_scales: Tensor | None = None


class ExpertsSpec(NamedTuple):
    """All that describes the pass but its tensors and sizes.

    Attributes:
        transposed: Whether the matrices of `Weights` have their last two axes swapped.
        cast: The kind of FP8 scale that tokens travel with, if any.
        keeps: Whether a backward pass may follow.
        keeps_tokens: Whether the tokens are kept for it. Otherwise it may dispatch them again.
        reports_faults: As in `DispatchSpec`, for the first dispatch.
        experts, redundant: As in `Spares`, if the pass is to fill spare slots with replicas.
        fp8_gemms: Whether each pass casts the weights, and runs its GEMMs in FP8.
    """

    activation: Activation
    transposed: bool
    cast: Cast | None
    keeps: bool
    keeps_tokens: bool
    reports_faults: bool
    experts: int = 0
    redundant: int = 0
    fp8_gemms: bool = False

    def width(self, weights: Weights) -> int:
        return weights.gate_up.shape[2 if self.transposed else 1] // 2

    def in_fp8(self, weights: Weights) -> bool:
        """Whether the forward pass multiplies e4m3 rows. Its `cast` then has float32 scales."""
        scales = weights.down_scales
        return self.fp8_gemms or (scales is not None and scales.itemsize == 4)
