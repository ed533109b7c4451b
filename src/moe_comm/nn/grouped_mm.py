"""A grouped GEMM, as operators that compile for any dtype and an unknown row count."""

from typing import Any

import torch
from torch import Tensor

from moe_comm.ops.define import differentiable, is_traced, operator
from moe_comm.runtime.experts.gemm import Rows, outer
from moe_comm.utils.device import on_device


def require_aligned(name: str, width: int) -> None:
    if width % 8:
        raise ValueError(f"{name}={width} does not suit a grouped GEMM. Use a multiple of 8.")


def _product(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    with on_device(x.device):
        return Rows(ends.contiguous(), x.shape[0]).product(x.contiguous(), weight)


def _product_like(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[2])


def _outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    with on_device(left.device):
        rows = Rows(ends.contiguous(), left.shape[0])
        return outer([rows], [left.contiguous()], [right.contiguous()])


def _outer_like(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return left.new_empty(ends.shape[0], left.shape[1], right.shape[1])


def _grads(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    x, weight, ends = ctx.saved_tensors
    of_x, of_weight = ctx.needs_input_grad[:2]
    x_grad = torch.ops.moe_comm.grouped_mm_forward.default(grad, weight.mT, ends) if of_x else None
    if not of_weight:
        return x_grad, None, None
    # The gradient is laid out as the parameter is, so that it need not be copied.
    if weight.stride(2) == 1:
        return x_grad, _grouped_outer(x, grad, ends), None
    return x_grad, _grouped_outer(grad, x, ends).mT, None


def _keep(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


_grouped_outer = operator("grouped_outer", _outer, _outer_like)
_grouped_mm = differentiable("grouped_mm", _product, _product_like, _keep, _grads)


def grouped_mm(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """`[rows, in]` by `[L, in, out]`. Rows from `ends[-1]` on are neither read nor written."""
    weight = weight.to(x.dtype)
    return (_grouped_mm if is_traced(x, weight) else _product)(x, weight, ends)
