"""Samples for the routers' and the experts' kernels."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from moe_comm.formats.experts import Activated, Activation, RowWeights, Scoring
from moe_comm.kernel_samples.draw import (
    Draw,
    blank,
    blank_like,
    filled,
    misalignment,
    rows_for,
    strided,
)
from moe_comm.kernel_samples.sample import Sample
from moe_comm.reference_kernels.top_k import choose
from moe_comm.utils.device import DeviceLimits

__all__ = [
    "activate",
    "activate_backward",
    "grouped_gemm",
    "project",
    "top_k",
    "top_k_backward",
    "weight_grad",
]

_WEIGHTS = 2**22  # Elements, unless two experts have more.
_PRODUCTS = 2**32  # Multiplications, unless a tile and a half of rows take more.


def ends_for(draw: Draw, experts: int, used: int, rows: int) -> Tensor:
    """Where the experts' rows end, if up to a dozen of the first `used` have any."""
    owners = draw.order(used)[:12]
    weights = draw.ints(0, len(owners), rows).minimum(draw.ints(0, len(owners), rows))
    return filled(owners[weights].bincount(minlength=experts).cumsum(0), torch.int32)


def window_like(window: Tensor | None, rows: int) -> Any:
    return None if window is None else filled(torch.tensor([rows // 5, rows - 1]), torch.int32)


def matrix_like(tensor: Tensor, rows: int) -> Tensor:
    """Contiguous, with that tensor's width and alignment."""
    width = tensor.shape[1]
    return strided(tensor.dtype, (rows, width), (width, 1), misalignment(tensor))


def _normal_like(draw: Draw, tensor: Tensor | None, *size: int) -> Any:
    return None if tensor is None else filled(draw.normal(*size), tensor.dtype)


def activate(
    draw: Draw,
    pre_activation: Tensor,
    activated: Tensor,
    ends: Tensor,
    form: Activation,
    window: Tensor | None,
    limits: DeviceLimits,
) -> Iterator[Sample]:
    rows, experts = rows_for(pre_activation.shape[1]), ends.shape[0]
    given = (
        draw.fill(matrix_like(pre_activation, rows + 2), -40, 41, 0.25),
        matrix_like(activated, rows + 2),
    )
    rest = ends_for(draw, experts, experts, rows), form, window_like(window, rows), limits
    yield Sample((*given, *rest), rounds=True)


def backward_inputs(
    draw: Draw,
    pre_activation: Tensor,
    grads: Tensor,
    like: RowWeights,
    more: Tensor | None,
    rows: int,
) -> tuple[tuple[Tensor, Tensor], RowWeights, Tensor | None]:
    """All terms of a weight's gradient are small or positive, so that their sum cannot cancel."""
    given = (
        draw.fill(matrix_like(pre_activation, rows), -3, 41, 0.25),
        draw.fill(matrix_like(grads, rows), 1, 5),
    )
    top_k = like.grads.shape[1]
    places = filled(draw.order(top_k * rows)[:rows], torch.int64)
    routing = RowWeights(filled(draw.quarters(rows)), places, blank(torch.float32, rows, top_k))
    return given, routing, None if more is None else filled(draw.quarters(rows, 1))


def activate_backward(
    draw: Draw,
    pre_activation: Tensor,
    grads: Tensor,
    grad_pre_activation: Tensor,
    like: RowWeights,
    more: Tensor | None,
    ends: Tensor,
    scale: float,
    form: Activation,
    window: Tensor | None,
    limits: DeviceLimits,
) -> Iterator[Sample]:
    rows, experts = rows_for(pre_activation.shape[1]) + 2, ends.shape[0]
    given, routing, extra = backward_inputs(draw, pre_activation, grads, like, more, rows)
    rest = (
        ends_for(draw, experts, experts, rows - 2),
        scale,
        form,
        window_like(window, rows - 2),
        limits,
    )
    yield Sample(
        (*given, matrix_like(grad_pre_activation, rows), routing, extra, *rest), rounds=True
    )


def gemm_sizes(experts: int, each: int) -> tuple[int, int]:
    """How many experts of `each` elements a GEMM's sample has, and how many rows."""
    return min(experts, max(_WEIGHTS // each, 2)), min(max(_PRODUCTS // each, 200), 1500)


def sources_like(draw: Draw, sources: Tensor | None, rows: int) -> Tensor | None:
    return None if sources is None else filled(draw.ints(0, rows, rows), torch.int32)


def written_like(draw: Draw, written: Tensor | None, ends: Tensor, depth: int) -> Any:
    """The counts that a second GEMM finds: whole for some experts, and lost for the others."""
    cells = ends.diff(prepend=ends.new_zeros(1)) * depth * draw.ints(0, 2, len(ends))
    return None if written is None else filled(cells, written.dtype)


def allow_lost_counts(*args: Any) -> None:
    """A `forget` for a first GEMM, which may count too few cells, but never too many."""
    activated, ends, *_, written = args[4:]
    if activated is not None and written is not None:
        written.clamp_(min=ends.diff(prepend=ends.new_zeros(1)) * activated.out.shape[1])


def grouped_gemm(
    draw: Draw,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor | None,
    activated: Activated | None,
    ends: Tensor,
    rows_each: int,
    window: Tensor | None,
    limits: DeviceLimits,
    sources: Tensor | None = None,
    written: Tensor | None = None,
) -> Iterator[Sample]:
    """Sums are exact. Only the first experts have rows, so the others need no weights."""
    _, depth, width = weight.shape
    used, rows = gemm_sizes(experts := ends.shape[0], max(depth * width, weight.stride(0)))
    weights = strided(weight.dtype, (used, depth, width), weight.stride(), misalignment(weight))
    tokens = draw.fill(matrix_like(x, rows + 2), -1, 2, 2.0 ** -round(math.log2(depth) / 2))
    biases = None if bias is None else filled(draw.quarters(used, width), bias.dtype)
    product = None if out is None else matrix_like(out, rows + 2)
    if activated is not None:
        activated = activated._replace(out=matrix_like(activated.out, rows + 2))
    given = tokens, draw.fill(weights, -1, 2), biases, product, activated
    where = (own := ends_for(draw, experts, used, rows)), rows_each, window_like(window, rows)
    rest = limits, sources_like(draw, sources, rows + 2), written_like(draw, written, own, depth)
    yield Sample((*given, *where, *rest), rounds=True, forget=allow_lost_counts)


def weight_grad(
    draw: Draw,
    left: Tensor,
    right: Tensor,
    _given: object,
    out: Tensor,
    _first_slot: object,
    rows_each: int,
    most_rounds: int,
    limits: DeviceLimits,
    sources: tuple[Tensor | None, Tensor | None] = (None, None),
) -> Iterator[Sample]:
    (_, height, width), rounds = out.shape, min(most_rounds, 3)
    used, rows = gemm_sizes(8, height * width)
    sides = (draw.fill(matrix_like(side, rows + 2), -1, 2) for side in (left, right))
    ends = ends_for(draw, groups := rounds * (used + 1), groups, rows).view(rounds, used + 1)
    rest = blank_like(out, used, height, width), 1, rows_each, most_rounds, limits
    own = tuple(sources_like(draw, side, rows + 2) for side in sources)
    yield Sample((*sides, ends, *rest, own), rounds=True)


def project(
    draw: Draw, x: Tensor, weight: Tensor, out: Tensor, size: int, limits: DeviceLimits
) -> Iterator[Sample]:
    """Sums are exact."""
    _, rows = gemm_sizes(1, 8 * math.prod(weight.shape))
    sides = matrix_like(x, rows | 1), matrix_like(weight, weight.shape[0])
    given = (draw.fill(side, -1, 2) for side in sides)
    yield Sample((*given, blank_like(out, rows | 1, *out.shape[1:]), size, limits), rounds=True)


def _logits(draw: Draw, given: Tensor, bias: Tensor | None, form: Scoring) -> Tensor:
    """Rows whose choice of experts no rounding can change."""
    experts = given.shape[1]
    places = draw.normal(rows_for(4 * experts) + 30, experts).argsort(1)
    logits = (3 - places.float() / 32).clamp(min=-4)  # These are exact in every dtype.
    noise = draw.normal(*logits.shape) * 1e-3
    ids, *others = (choose(logits + sign * noise, bias, form)[0] for sign in (0, 1, -1))
    stable = ((ids == others[0]) & (ids == others[1])).all(1)
    # With no stable row, every choice is among equal scores, and the first expert wins.
    return filled(logits[stable] if stable.any() else logits[:1], given.dtype)


def top_k(
    draw: Draw,
    logits: Tensor,
    bias: Tensor | None,
    _ids: object,
    _weights: object,
    _probabilities: object,
    form: Scoring,
    limits: DeviceLimits,
    parts: Tensor | None = None,
) -> Iterator[Sample]:
    biases = None if bias is None else filled(draw.normal(logits.shape[1]) / 8, bias.dtype)
    own = _logits(draw, logits, biases, form)
    chosen = (blank(dtype, len(own), form.top_k) for dtype in (torch.int64, torch.float32))
    if parts is not None:
        parts = filled(draw.quarters(len(own), *parts.shape[1:]))
        parts[:, 0] += own - parts.sum(1)
        own = blank_like(own, *own.shape)
    results = *chosen, blank(torch.float32, *own.shape)
    yield Sample((own, biases, *results, form, limits, parts), rounds=True)


def top_k_backward(
    draw: Draw,
    logits: Tensor,
    _ids: object,
    grad_weights: Tensor | None,
    grad_probabilities: Tensor | None,
    grad_logits: Tensor,
    form: Scoring,
    limits: DeviceLimits,
) -> Iterator[Sample]:
    size = rows_for(4 * logits.shape[1]), logits.shape[1]
    own = filled(draw.normal(*size), logits.dtype)
    ids = filled(own.float().topk(form.top_k).indices)
    grads = (
        _normal_like(draw, grad_weights, *ids.shape),
        _normal_like(draw, grad_probabilities, *size),
    )
    yield Sample((own, ids, *grads, blank_like(grad_logits, *size), form, limits), rounds=True)
