"""The options of the experts' and the routers' kernels."""

from typing import NamedTuple

from torch import Tensor

from moe_comm.formats.config import ceil_div

# A grouped GEMM chooses its kernel and its tile by whether an expert has more rows than these.
FEW_ROWS, SOME_ROWS, MANY_ROWS = 12, 56, 96


class Activation(NamedTuple):
    """`gate * sigmoid(alpha * gate) * (up + shift)`. The defaults are SwiGLU."""

    alpha: float = 1.0
    shift: float = 0.0
    limit: float = 0.0  # If not zero, the gate is first clamped from above, and `up` on both sides.
    interleaved: bool = False  # Whether their columns alternate. Otherwise the gate's come first.


class Activated(NamedTuple):
    """Has a GEMM write the activation of its result to `out`, which is half as wide."""

    activation: Activation
    out: Tensor
    scales: Tensor | None = None  # With them, `out` is e4m3 bytes.


class Quantised(NamedTuple):
    """The experts' matrices, as checkpoints store them. Both tensors are contiguous.

    | Format | `data`, uint8 | `scales` |
    |---|---|---|
    | Block FP8 | `[L, out, in]` of e4m3 | float32 `[L, out / 128, in / 128]`, rounded up |
    | MXFP4 | `[L, out, in / 2]` of e2m1, low bits first | uint8 `[L, out, in / 32]` of ue8m0 |

    Attributes:
        flipped: Whether a GEMM takes rows of `out` channels and makes `in`, as in a backward pass.
    """

    data: Tensor
    scales: Tensor
    flipped: bool = False

    @property
    def is_fp8(self) -> bool:
        return self.scales.itemsize == 4

    @property
    def sizes(self) -> tuple[int, int]:
        """The channels that a GEMM takes, and those that it makes."""
        _, stored_out, row_bytes = self.data.shape
        stored_in = row_bytes if self.is_fp8 else 2 * row_bytes
        return (stored_out, stored_in) if self.flipped else (stored_in, stored_out)

    @property
    def mT(self) -> "Quantised":
        return self._replace(flipped=not self.flipped)


class Columns(NamedTuple):
    """A batch in e4m3, transposed in blocks of 128 rows. An expert's last block ends in zeros.

    Blocks are in order of expert, and an expert has blocks of its own for each round. Each channel
    of a block has a scale. But if the batch was e4m3 already, 128 channels share the largest of
    their rows' scales, so that a product with another batch takes one multiply-add to scale.
    """

    data: Tensor  # uint8 [blocks, channels, 128]
    scales: Tensor  # float32 [blocks, channels], or [blocks, channels / 128], rounded up
    ends: Tensor  # int32 [L]: where each expert's blocks end


class GradientCasts(NamedTuple):
    """What the FP8 GEMMs take from the activation's backward pass."""

    by_row: Tensor  # uint8 [rows, 2 I]: the gradient of the activation's input
    row_scales: Tensor  # float32 [rows, 2 I / 128]
    by_column: Columns  # Of the same.
    activated: Columns  # The activation times the router's weights.
    dots: Tensor  # float32 [rows, I / 128]: room for the terms of the weights' gradients


def is_large_fp8(rows_each: int, itemsize: int, depth: int, width: int, arch: int) -> bool:
    """Whether an FP8 GEMM with results of that size takes Hopper's kernel, which needs TMA.

    That applies an activation only together with its cast, and no other kernel casts it.
    """
    return arch == 90 and rows_each > SOME_ROWS and itemsize == 2 and not (depth % 16 or width % 8)


class RowWeights(NamedTuple):
    """The router's weight for each row of a batch, and where its gradient goes."""

    weights: Tensor  # float32 [rows]
    places: Tensor  # int64 [rows]: indices into `grads`, flattened
    grads: Tensor  # float32 [I, K], by received token and top-k slot


def router_part(hidden: int) -> int:
    """The channels that a router's projection multiplies at a time, in at most 32 parts."""
    return 256 * ceil_div(hidden, 32 * 256)


class Scoring(NamedTuple):
    """How a router turns logits into experts and weights. `SigmoidRouter` describes the fields."""

    sigmoid: bool  # Otherwise softmax.
    top_k: int
    normalize: bool
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
