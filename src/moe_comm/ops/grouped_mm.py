"""A grouped GEMM, as operators that compile for any dtype and an unknown row count."""

from typing import Any

import torch
from torch import Tensor

from moe_comm.ops.define import differentiable, is_seen, operator
from moe_comm.runtime.experts.gemm import choose_gemm
from moe_comm.utils.device import on_device


def require_aligned(name: str, width: int) -> None:
    if width % 8:
        raise ValueError(f"{name}={width} does not suit a grouped GEMM. Use a multiple of 8.")


def _product_like(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[2])


def _product(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    out, gemm = _product_like(x, weight, ends), choose_gemm(x.dtype, x.device, len(ends), len(x))
    if len(ends):
        with on_device(x.device):
            gemm.product(x.contiguous(), weight, None, ends.contiguous(), out)
    return out


def _weight_grad_like(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return left.new_empty(ends.shape[0], left.shape[1], right.shape[1])


def _weight_grad(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    out, gemm = (
        _weight_grad_like(left, right, ends),
        choose_gemm(left.dtype, left.device, len(ends), len(left)),
    )
    if len(ends):
        with on_device(left.device):
            gemm.weight_grad(left.contiguous(), right.contiguous(), ends.contiguous()[None], out)
    return out


def _grads(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    x, weight, ends = ctx.saved_tensors
    needs_x, needs_weight = ctx.needs_input_grad[:2]
    grad_x = (
        torch.ops.moe_comm.grouped_mm_forward.default(grad, weight.mT, ends) if needs_x else None
    )
    if not needs_weight:
        return grad_x, None, None
    # The gradient is laid out as the parameter is, so that it need not be copied.
    if weight.stride(2) == 1:
        return grad_x, _grouped_weight_grad(x, grad, ends), None
    return grad_x, _grouped_weight_grad(grad, x, ends).mT, None


def _keep(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


_grouped_weight_grad = operator("grouped_weight_grad", _weight_grad, _weight_grad_like)
_grouped_mm = differentiable("grouped_mm", _product, _product_like, _keep, _grads)


def grouped_mm(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """`[rows, in]` by `[L, in, out]`. Rows from `ends[-1]` on are neither read nor written."""
    weight = weight.to(x.dtype)
    return (_grouped_mm if is_seen(x, weight) else _product)(x, weight, ends)
