"""The options of the experts' and the routers' kernels."""

from typing import NamedTuple

from torch import Tensor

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


class RowWeights(NamedTuple):
    """The router's weight for each row of a batch, and where its gradient goes."""

    weights: Tensor  # float32 [rows]
    places: Tensor  # int64 [rows]: indices into `grads`, flattened
    grads: Tensor  # float32 [I, K], by received token and top-k slot


class Scoring(NamedTuple):
    """How a router turns logits into experts and weights. `SigmoidRouter` describes the fields."""

    sigmoid: bool  # Otherwise softmax.
    top_k: int
    normalize: bool
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
