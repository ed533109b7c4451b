"""Samples for the kernels on quantised weights. Their sums are exact."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from moe_comm.formats.config import ceil_div
from moe_comm.formats.experts import (
    Activated,
    Activation,
    Columns,
    GradientCasts,
    Quantised,
    RowWeights,
)
from moe_comm.formats.quant import GROUP
from moe_comm.formats.rows import Rows
from moe_comm.kernel_samples.casts import values_to_cast
from moe_comm.kernel_samples.draw import (
    Draw,
    blank,
    blank_like,
    filled,
    memory_of,
    misalignment,
    strided,
)
from moe_comm.kernel_samples.experts import (
    allow_lost_counts,
    backward_inputs,
    ends_for,
    gemm_sizes,
    matrix_like,
    sources_like,
    window_like,
    written_like,
)
from moe_comm.kernel_samples.sample import Sample
from moe_comm.reference_kernels.quant import decode
from moe_comm.utils.device import DeviceLimits

__all__ = [
    "activate_backward_fp8",
    "fp8_weight_grad",
    "quantised_gemm",
    "quantize_columns",
    "quantize_weights",
]


def _like(tensor: Tensor, count: int) -> Tensor:
    """Contiguous, with that tensor's alignment and all its sizes but the first."""
    size = count, *tensor.shape[1:]
    strides = [math.prod(size[dim + 1 :]) for dim in range(len(size))]
    return strided(tensor.dtype, size, strides, misalignment(tensor))


def _signs(draw: Draw, code: Tensor) -> Tensor:
    """Fills e4m3 bytes with 1 and -1."""
    memory_of(draw.fill(code, 0, 2, 128)).add_(0x38)
    return code


def _weights(draw: Draw, weight: Quantised, experts: int) -> Quantised:
    data, scales = (_like(part, experts) for part in weight[:2])
    if scales.dtype == torch.uint8:
        return Quantised(draw.fill(data, 0, 256), draw.fill(scales, 125, 127), weight.flipped)
    return Quantised(_signs(draw, data), draw.fill(scales, 1, 3), weight.flipped)


def _allowing_one_step() -> Callable[..., None]:
    """A `forget` for a cast activation, whose sigmoid may round either way.

    It is called on the reference's results, and then moves the kernel's to those that are near.
    """
    expected: list[Tensor] = []

    def forget(*args: Any) -> None:
        _, code, scales = args[4]
        if not expected:
            return expected.extend((code, scales))
        code.copy_(expected[0].where((code.int() - expected[0]).abs() <= 1, code))
        scales.copy_(expected[1].where(scales.isclose(expected[1], 2**-6), scales))

    return forget


def quantised_gemm(
    draw: Draw,
    x: Rows,
    weight: Quantised,
    bias: Tensor | None,
    out: Tensor | None,
    activated: Activated | None,
    ends: Tensor,
    rows_each: int,
    window: Tensor | None,
    dtype: torch.dtype,
    limits: DeviceLimits,
    written: Tensor | None = None,
) -> Iterator[Sample]:
    (depth, width), experts = weight.sizes, ends.shape[0]
    (used, rows), step = gemm_sizes(experts, depth * width), 2.0 ** -round(math.log2(depth) / 2)
    data = matrix_like(x.data, rows + 2)
    forget: Callable[..., None] = allow_lost_counts
    if x.scales is None:
        tokens = Rows(draw.fill(data, -1, 2, step))
    else:
        tokens = Rows(
            _signs(draw, data), draw.fill(matrix_like(x.scales, rows + 2), 1, 3, step / 2)
        )
    biases = None if bias is None else filled(draw.quarters(used, width), bias.dtype)
    if activated is not None:
        form, *places = activated
        made: Any = (None if t is None else matrix_like(t, rows + 2) for t in places)
        activated = Activated(form, *made)
        forget = forget if activated.scales is None else _allowing_one_step()
    results = None if out is None else matrix_like(out, rows + 2), activated
    where = (own := ends_for(draw, experts, used, rows)), rows_each, window_like(window, rows)
    tokens = tokens._replace(row_map=sources_like(draw, x.row_map, rows + 2))
    given = tokens, _weights(draw, weight, used), biases
    rest = dtype, limits, written_like(draw, written, own, depth)
    yield Sample((*given, *results, *where, *rest), rounds=True, forget=forget)


def quantize_weights(
    draw: Draw, weight: Tensor, out: Quantised, limits: DeviceLimits
) -> Iterator[Sample]:
    used, _ = gemm_sizes(3, weight.stride(0))
    weights = strided(
        weight.dtype, (used, *weight.shape[1:]), weight.stride(), misalignment(weight)
    )
    draw.fill(weights, -999, 999, 0.01).mul_(draw.normal(used, weight.shape[1], 1).exp2())
    yield Sample((weights, Quantised(_like(out.data, used), _like(out.scales, used)), limits))


def _group_ends(draw: Draw, ends: Tensor, most_rounds: int, rows: int) -> Tensor:
    groups = min(most_rounds, 3) * ends.shape[1]
    return ends_for(draw, groups, groups, rows).view(-1, ends.shape[1])


def _columns_like(out: Columns, ends: Tensor) -> Columns:
    blocks = ceil_div(int(ends[-1, -1]), GROUP) + min(ends.numel(), 12)
    own_ends = blank(torch.int32, ends.shape[1])
    return Columns(_like(out.data, blocks), _like(out.scales, blocks), own_ends)


def quantize_columns(
    draw: Draw, rows: Rows, ends: Tensor, most_rounds: int, out: Columns, limits: DeviceLimits
) -> Iterator[Sample]:
    count = 3 * GROUP
    data = matrix_like(rows.data, count + 2)
    if rows.scales is None:
        given = Rows(values_to_cast(draw, data))
    else:
        powers = draw.fill(matrix_like(rows.scales, count + 2), -9, 9).exp2_()
        given = Rows(draw.fill(data, 0, 0x7F), powers)
    given = given._replace(row_map=sources_like(draw, rows.row_map, count + 2))
    own = _group_ends(draw, ends, most_rounds, count)
    yield Sample((given, own, most_rounds, _columns_like(out, own), limits))


def _allowing_near_casts() -> Callable[..., None]:
    """As `_allowing_one_step`, for `GradientCasts`. A scale may be the next power of two."""
    expected: list[tuple[Tensor, Tensor]] = []

    def forget(_: Tensor, __: Tensor, out: GradientCasts, *___: object) -> None:
        out.dots.zero_()
        casts = (out.by_row, out.row_scales), out.by_column[:2], out.activated[:2]
        groups = [(code.view(-1, GROUP), scales.view(-1, 1)) for code, scales in casts]
        if not expected:
            return expected.extend(groups)
        for (code, scales), right in zip(groups, expected, strict=True):
            found, wanted = decode(code, scales), decode(*right)
            near = (found - wanted).abs() <= wanted.abs() / 7 + right[1] / 2**8
            for part, other in zip((code, scales), right, strict=True):
                part.copy_(other.where(near.all(1, keepdim=True), part))

    return forget


def activate_backward_fp8(
    draw: Draw,
    pre_activation: Tensor,
    grads: Tensor,
    out: GradientCasts,
    like: RowWeights,
    more: Tensor | None,
    ends: Tensor,
    most_rounds: int,
    scale: float,
    form: Activation,
    window: Tensor | None,
    limits: DeviceLimits,
) -> Iterator[Sample]:
    count = 5 * GROUP
    given, routing, extra = backward_inputs(draw, pre_activation, grads, like, more, count + 2)
    own = _group_ends(draw, ends, most_rounds, count)
    if window is not None:
        spans = pairwise([0, *own.flatten().tolist()])
        edges = [row for span in spans for row in range(*span, GROUP)]
        window = filled(torch.tensor([edges[1], edges[-1]]), torch.int32)
    casts = GradientCasts(
        matrix_like(out.by_row, count + 2),
        matrix_like(out.row_scales, count + 2),
        _columns_like(out.by_column, own),
        _columns_like(out.activated, own),
        matrix_like(out.dots, count + 2),
    )
    rest = own, most_rounds, scale, form, window, limits
    yield Sample((*given, casts, routing, extra, *rest), True, _allowing_near_casts())


def fp8_weight_grad(
    draw: Draw,
    left: Columns,
    right: Columns,
    out: Tensor,
    _first_slot: object,
    limits: DeviceLimits,
) -> Iterator[Sample]:
    _, height, width = out.shape
    used, rows = gemm_sizes(8, height * width)
    ends = ends_for(draw, used + 1, used + 1, blocks := ceil_div(rows, GROUP) + 2)
    sides = (
        Columns(_signs(draw, _like(s.data, blocks)), draw.fill(_like(s.scales, blocks), 1, 3), ends)
        for s in (left, right)
    )
    if out.stride(2) == 1:
        results = blank_like(out, used, height, width)
    else:
        results = blank_like(out, used, width, height).mT
    yield Sample((*sides, results, 1, limits), rounds=True)
