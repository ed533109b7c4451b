"""Samples for the kernels on quantised weights. Their sums are exact."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from moe_comm.formats.config import ceil_div
from moe_comm.formats.experts import Activated, Columns, Quantised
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
    ends_for,
    gemm_sizes,
    matrix_like,
    sources_like,
    window_like,
    written_like,
)
from moe_comm.kernel_samples.sample import Sample
from moe_comm.utils.device import DeviceLimits

__all__ = ["fp8_weight_grad", "quantised_gemm", "quantize_columns", "quantize_weights"]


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


def quantize_columns(
    draw: Draw, rows: Rows, ends: Tensor, most_rounds: int, out: Columns, limits: DeviceLimits
) -> Iterator[Sample]:
    (_, slots), rounds, count = ends.shape, min(most_rounds, 3), 3 * GROUP
    data = matrix_like(rows.data, count + 2)
    if rows.scales is None:
        given = Rows(values_to_cast(draw, data))
    else:
        powers = draw.fill(matrix_like(rows.scales, count + 2), -9, 9).exp2_()
        given = Rows(draw.fill(data, 0, 0x7F), powers)
    given = given._replace(row_map=sources_like(draw, rows.row_map, count + 2))
    own = ends_for(draw, rounds * slots, rounds * slots, count).view(rounds, slots)
    blocks = ceil_div(count, GROUP) + min(rounds * slots, 12)
    written = Columns(_like(out.data, blocks), _like(out.scales, blocks), blank(torch.int32, slots))
    yield Sample((given, own, most_rounds, written, limits))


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
