"""The kernels on quantised weights, and those of FP8 training."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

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
from moe_comm.reference_kernels.activation import activate, activate_backward, rows_in
from moe_comm.reference_kernels.block_quant import E2M1
from moe_comm.reference_kernels.grouped_gemm import count_cells, rows_by_expert
from moe_comm.reference_kernels.quant import decode, encode, scaling, to_e4m3
from moe_comm.utils.device import DeviceLimits


def dequantised(data: Tensor, scales: Tensor) -> Tensor:
    """float32 `[out, in]`, from one expert's part of a `Quantised`."""
    if scales.dtype == torch.float32:
        return decode(data, scales.repeat_interleave(GROUP, 0)[: len(data)])
    grid = torch.tensor(
        [*E2M1, *(-value for value in E2M1)], dtype=torch.float32, device=data.device
    )
    values = grid[torch.stack([data & 15, data >> 4], 2).long()].view(*scales.shape, -1)
    return (values * (scales.int() << 23).view(torch.float32)[:, :, None]).flatten(1)


def _floats(x: Rows, rows: slice) -> Tensor:
    at = rows if x.row_map is None else x.row_map[rows]
    return x.data[at].float() if x.scales is None else decode(x.data[at], x.scales[at])


@torch.autocast("cpu", enabled=False)
def quantised_gemm(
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
) -> None:
    count = len(x.data if x.row_map is None else x.row_map)
    out = x.data.new_empty(count, weight.sizes[1], dtype=dtype) if out is None else out
    for expert, rows in rows_by_expert(ends, window):
        matrix = dequantised(weight.data[expert], weight.scales[expert])
        matrix = matrix.to(dtype).float() if x.scales is None else matrix
        product = _floats(x, rows) @ (matrix if weight.flipped else matrix.T)
        out[rows] = product if bias is None else product + bias[expert]
    if activated is None:
        return
    form, place, scales = activated
    count_cells(written, ends, activated)
    values = place if scales is None else torch.empty_like(place, dtype=dtype)
    activate(out, values, ends, form, window, limits)
    if scales is not None and len(values := values[(rows := rows_in(ends, window))]):
        place[rows], scales[rows] = encode(values, "float32")


def quantize_weights(weight: Tensor, out: Quantised, limits: DeviceLimits) -> None:
    _, height, width = weight.shape
    for expert, matrix in enumerate(weight):
        blocks = F.pad(matrix.float(), (0, -width % GROUP, 0, -height % GROUP))
        blocks = blocks.unflatten(1, (-1, GROUP)).unflatten(0, (-1, GROUP))
        scales, factors = scaling(blocks, (1, 3), "float32")
        code = to_e4m3(blocks * factors[:, None, :, None]).flatten(2).flatten(0, 1)[:height, :width]
        out.data[expert], out.scales[expert] = code, scales


def _by_column(rows: Rows, block: slice) -> tuple[Tensor, Tensor]:
    values = F.pad(_floats(rows, block).T, (0, GROUP - (block.stop - block.start)))
    if rows.scales is None:
        code, scales = encode(values, "gradient")
        return code, scales[:, 0]
    scales = rows.scales[block if rows.row_map is None else rows.row_map[block]].amax(0)
    return to_e4m3(values / scales.repeat_interleave(GROUP)[: len(values), None]), scales


def _cast_columns(rows: Rows, ends: Tensor, out: Columns, wanted: slice) -> None:
    spans, block = [*pairwise([0, *ends.flatten().tolist()])], 0
    for slot in range(ends.shape[1]):
        for start, stop in spans[slot :: ends.shape[1]]:
            for first in range(start, stop, GROUP):
                if wanted.start <= first < wanted.stop:
                    own = slice(first, min(first + GROUP, stop))
                    out.data[block], out.scales[block] = _by_column(rows, own)
                block += 1
        out.ends[slot] = block


def quantize_columns(
    rows: Rows, ends: Tensor, most_rounds: int, out: Columns, limits: DeviceLimits
) -> None:
    _cast_columns(rows, ends, out, rows_in(ends[-1], None))


def activate_backward_fp8(
    pre_activation: Tensor,
    grads: Tensor,
    out: GradientCasts,
    routing: RowWeights,
    more: Tensor | None,
    ends: Tensor,
    most_rounds: int,
    scale: float,
    form: Activation,
    window: Tensor | None,
    limits: DeviceLimits,
) -> None:
    activated, both = grads.clone(), torch.empty_like(pre_activation)
    where = ends[-1], scale, form, window, limits
    activate_backward(pre_activation, activated, both, routing, more, *where)
    if len(values := both[(rows := rows_in(ends[-1], window))]):
        out.by_row[rows], out.row_scales[rows] = encode(values, "gradient")
    _cast_columns(Rows(both), ends, out.by_column, rows)
    _cast_columns(Rows(activated), ends, out.activated, rows)


@torch.autocast("cpu", enabled=False)
def fp8_weight_grad(
    left: Columns, right: Columns, out: Tensor, first_slot: int, limits: DeviceLimits
) -> None:
    by_channel = right.scales.repeat_interleave(GROUP, 1)[:, : out.shape[2]]
    sides = (left.data, left.scales), (right.data, by_channel)
    spans = [*pairwise([0, *left.ends.tolist()])][first_slot:]
    for matrix, (start, stop) in zip(out, spans, strict=False):
        floats = (
            data[start:stop].view(torch.float8_e4m3fn).float() * scales[start:stop, :, None]
            for data, scales in sides
        )
        matrix.copy_(torch.einsum("bhr,bwr->hw", *floats))
