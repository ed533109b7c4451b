"""The operators `top_k` and `top_k_backward`, which are all of a router but its projection.

After their tensors they take the fields of `Scoring`.
"""

from typing import Any

import torch
from torch import Tensor

from moe_comm.formats.experts import Scoring
from moe_comm.ops.define import differentiable, direct, is_traced, operator
from moe_comm.reference_kernels.top_k import choose, gradient
from moe_comm.transports.kernels import kernels_for
from moe_comm.utils import private_api
from moe_comm.utils.device import DeviceLimits, allocator, on_device


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _results(
    logits: Tensor, bias: Tensor | None, sigmoid: bool, top_k: int, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    ids = logits.new_empty(logits.shape[0], top_k, dtype=torch.int64)
    weights, probabilities = (logits.new_empty(t.shape, dtype=torch.float32) for t in (ids, logits))
    return ids, weights, probabilities


def _top_k(
    logits: Tensor,
    bias: Tensor | None,
    sigmoid: bool,
    top_k: int,
    normalize: bool,
    scale: float,
    groups: int,
    top_groups: int,
) -> tuple[Tensor, Tensor, Tensor]:
    form, device = Scoring(sigmoid, top_k, normalize, scale, groups, top_groups), logits.device
    given, (tokens, experts) = (logits.contiguous(), _dense(bias)), logits.shape
    with on_device(device):
        empty, slots = allocator(device), ((tokens, top_k), (top_k, 1))
        ids, weights = empty(*slots, torch.int64), empty(*slots, torch.float32)
        results = ids, weights, empty((tokens, experts), (experts, 1), torch.float32)
        kernels_for(device).top_k(*given, *results, form, DeviceLimits.of(device))
    return results


def _like_logits(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(logits.shape)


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
    given = logits.contiguous(), ids.contiguous(), _dense(grad_weights), _dense(grad_probabilities)
    device = logits.device
    form, out = Scoring(sigmoid, top_k, normalize, scale), _like_logits(logits)
    with on_device(device):
        kernels_for(device).top_k_backward(*given, out, form, DeviceLimits.of(device))
    return out


def _keep(ctx: Any, inputs: Any, output: tuple[Tensor, ...]) -> None:
    ctx.form = Scoring(*inputs[2:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(inputs[0], output[0])


def _grads(
    ctx: Any, _: None, grad_weights: Tensor | None, grad_probabilities: Tensor | None
) -> tuple[Tensor | None, ...]:
    logits, ids = ctx.saved_tensors
    given = logits, ids, grad_weights, grad_probabilities
    form: Scoring = ctx.form
    if torch.is_grad_enabled():  # For a second derivative.
        return gradient(*given, form), *[None] * 7
    return direct(_backward)(*given, *form[:4]), *[None] * 7


_backward = operator("top_k_backward", _top_k_backward, _like_logits)
_operator = differentiable("top_k", _top_k, _results, _keep, _grads, twice=True, shortcut=True)


def top_k(logits: Tensor, bias: Tensor | None, form: Scoring) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `(topk_idx, topk_weights, probabilities)`. `bias` only affects the choice."""
    if logits.dim() != 2 or not private_api.is_plain(logits):
        return choose(logits, bias, form)
    bias = None if bias is None else bias.detach()
    return (direct(_operator) if is_traced(logits) else _top_k)(logits, bias, *form)
