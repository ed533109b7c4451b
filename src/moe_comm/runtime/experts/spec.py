"""What describes a pass through gated experts: their weights, and everything else."""

from typing import NamedTuple

from torch import Tensor

from moe_comm.formats.experts import Activation
from moe_comm.fp8_format import Cast


class Weights(NamedTuple):
    """Of this rank's L experts, each of width I."""

    gate_up: Tensor  # [L, 2 I, H]
    down: Tensor  # [L, H, I]
    gate_up_bias: Tensor | None = None  # [L, 2 I]
    down_bias: Tensor | None = None  # [L, H]


class ExpertsSpec(NamedTuple):
    """All that describes the pass but its tensors and sizes.

    Attributes:
        transposed: Whether the matrices of `Weights` have their last two axes swapped.
        cast: The kind of FP8 scale that tokens travel with, if any.
        keeps: Whether a backward pass may follow.
        keeps_tokens: Whether the tokens are kept for it. Otherwise it may dispatch them again.
        reports_faults: As in `DispatchSpec`, for the first dispatch.
        experts, redundant: As in `Spares`, if the pass is to fill spare slots with replicas.
    """

    activation: Activation
    transposed: bool
    cast: Cast | None
    keeps: bool
    keeps_tokens: bool
    reports_faults: bool
    experts: int = 0
    redundant: int = 0
