"""The operators `top_k` and `top_k_backward`, which are the built-in routers.

After their tensors they take the fields of `Scoring`. `top_k` takes 16-bit tokens and the
projection's weight, and returns their logits last. Without a weight, it takes logits.
"""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_comm.formats.experts import Scoring
from moe_comm.ops.define import differentiable, direct, is_seen, operator
from moe_comm.reference_kernels.top_k import choose, gradient
from moe_comm.runtime.args import autocast
from moe_comm.runtime.router import choose_experts, logits_gradient, result_shapes
from moe_comm.utils import private_api

Results = tuple[Tensor, Tensor, Tensor, Tensor]  # ids, weights, probabilities and logits


def _top_k(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    sigmoid: bool,
    top_k: int,
    normalize: bool,
    scale: float,
    groups: int,
    top_groups: int,
) -> Results:
    form = Scoring(sigmoid, top_k, normalize, scale, groups, top_groups)
    return choose_experts(x, weight, bias, form)


def _fake_top_k(x: Tensor, weight: Tensor | None, _bias: object, *form: Any) -> tuple[Tensor, ...]:
    shapes = result_shapes(x, weight, Scoring(*form)).values()
    return tuple(x.new_empty(size, dtype=dtype) for size, _, dtype in shapes)


def _top_k_backward(
    logits: Tensor,
    ids: Tensor,
    grad_weights: Tensor | None,
    grad_probabilities: Tensor | None,
    sigmoid: bool,
    top_k: int,
    normalize: bool,
    scale: float,
) -> Tensor:
    form = Scoring(sigmoid, top_k, normalize, scale)
    return logits_gradient(logits, ids, grad_weights, grad_probabilities, form)


def _like_logits(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(logits.shape)


def _keep(ctx: Any, inputs: Any, output: Results) -> None:
    x, weight, _, *form = inputs
    ctx.form = Scoring(*form)
    ctx.set_materialize_grads(False)
    if weight is None:
        ctx.save_for_backward(x, output[0], None, None)
    else:
        ctx.save_for_backward(output[3], output[0], x if ctx.needs_input_grad[1] else None, weight)


def _grads(ctx: Any, _: None, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    (logits, ids, x, weight), (grad_weights, grad_shares, grad_logits) = ctx.saved_tensors, grads
    given, grad_x, grad_weight = (logits, ids, grad_weights, grad_shares), None, None
    form: Scoring = ctx.form
    twice = torch.is_grad_enabled() or private_api.in_a_transform()  # For a second derivative.
    in_pytorch = twice or private_api.is_batched(grad_weights, grad_shares)
    grad = gradient(*given, form) if in_pytorch else direct(_backward)(*given, *form[:4])
    if weight is None:
        return grad, *[None] * 8
    grad = grad if grad_logits is None else grad + grad_logits
    if ctx.needs_input_grad[0]:
        grad_x = grad.mm(weight.to(grad.dtype)).to(weight.dtype)
    if x is not None:
        grad_weight = grad.T.mm(x.to(grad.dtype)).to(weight.dtype)
    return grad_x, grad_weight, *[None] * 7


_backward = operator("top_k_backward", _top_k_backward, _like_logits)
_operator = differentiable("top_k", _top_k, _fake_top_k, _keep, _grads, twice=True, shortcut=True)


def _can_project(x: Tensor, weight: Tensor) -> bool:
    alike = x.device == weight.device and x.dtype == weight.dtype
    in_16_bits = x.dtype in (torch.bfloat16, torch.float16)
    return alike and in_16_bits and private_api.is_plain(x) and private_api.is_plain(weight)


def route(x: Tensor, weight: Tensor, bias: Tensor | None, form: Scoring) -> Results:
    """`x` is `[T, H]`. `bias` only affects the choice. A sigmoid's logits are always float32."""
    kind, bias = x.device.type, None if bias is None else bias.detach()
    if not form.sigmoid and not x.is_meta and torch.is_autocast_enabled(kind):
        x, weight = (autocast(torch.get_autocast_dtype(kind), t) for t in (x, weight))
    if _can_project(x, weight):
        return (direct(_operator) if is_seen(x, weight) else _top_k)(x, weight, bias, *form)
    if form.sigmoid:
        with nullcontext() if x.is_meta else torch.autocast(kind, enabled=False):
            logits = F.linear(x.float(), weight.float())
    else:
        logits = F.linear(x, weight)
    if not private_api.is_plain(logits):
        return *choose(logits, bias, form), logits
    run = direct(_operator) if is_seen(logits) else _top_k
    ids, weights, probabilities, _ = run(logits, None, bias, *form)
    return ids, weights, probabilities, logits
