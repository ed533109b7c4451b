"""PyTorch's grouped GEMM, as operators that compile for any dtype and an unknown row count."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_comm.ops.define import differentiable, is_traced, operator


def require_aligned(name: str, width: int) -> None:
    if width % 8:
        raise ValueError(f"{name}={width} does not suit a grouped GEMM. Use a multiple of 8.")


def _product(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    if not (x.shape[0] and weight.shape[0]):
        return x.new_zeros(x.shape[0], weight.shape[2])
    return F.grouped_mm(x.contiguous(), weight, offs=ends)


def _product_like(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[2])


@cache
def _clears_idle_experts(device: torch.device) -> bool:
    """Only Hopper's kernel is known to write zeros for an expert with no rows."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def _outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """For each expert, the transpose of its rows of `left` times its rows of `right`."""
    if not (left.shape[0] and ends.shape[0]):
        return left.new_zeros(ends.shape[0], left.shape[1], right.shape[1])
    out = F.grouped_mm(left.contiguous().T, right.contiguous(), offs=ends)
    if not _clears_idle_experts(left.device):
        out.masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], 0)
    return out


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
