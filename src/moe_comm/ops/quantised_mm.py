"""A grouped GEMM on frozen quantised weights, as an operator that gives its rows a gradient."""

from typing import Any

import torch
from torch import Tensor

from moe_comm.formats.experts import Quantised
from moe_comm.formats.quant import empty_quantized
from moe_comm.formats.rows import Rows, as_bytes
from moe_comm.ops.define import differentiable, is_seen
from moe_comm.runtime.experts.gemm import choose_gemm
from moe_comm.utils.device import aligned, on_device


def _product_like(x: Tensor, data: Tensor, scales: Tensor, ends: Tensor, flipped: bool) -> Tensor:
    return x.new_empty(x.shape[0], Quantised(data, scales, flipped).sizes[1])


def _product(x: Tensor, data: Tensor, scales: Tensor, ends: Tensor, flipped: bool) -> Tensor:
    out, rows = _product_like(x, data, scales, ends, flipped), Rows(x.contiguous())
    weight = Quantised(aligned(as_bytes(data)), scales.contiguous(), flipped)
    gemm = choose_gemm(x.dtype, x.device, len(ends), len(x))
    if len(ends) and len(x):
        with on_device(x.device):
            if weight.is_fp8 and not flipped:
                rows = Rows(*empty_quantized(x.shape, "float32", False, x.device))
                gemm.kernels.quantize(x, rows, "float32", gemm.limits)
            where = ends.contiguous(), gemm.rows_each, None
            gemm.kernels.quantised_gemm(rows, weight, None, out, None, *where, x.dtype, gemm.limits)
    return out


def _keep(ctx: Any, inputs: Any, output: Tensor) -> None:
    _, *tensors, ctx.flipped = inputs
    ctx.save_for_backward(*tensors)


def _grads(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    product = torch.ops.moe_comm.quantised_mm_forward.default
    return product(grad, *ctx.saved_tensors, not ctx.flipped), None, None, None, None


_quantised_mm = differentiable("quantised_mm", _product, _product_like, _keep, _grads)


def quantised_mm(x: Tensor, data: Tensor, scales: Tensor, ends: Tensor) -> Tensor:
    """As `grouped_mm`, with the fields of a `Quantised`. Block FP8 casts the rows first."""
    return (_quantised_mm if is_seen(x) else _product)(x, data, scales, ends, False)
