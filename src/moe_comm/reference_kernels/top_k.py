"""`choose` and `gradient` also serve tensors that the kernels cannot, and second derivatives."""

import torch
from torch import Tensor

from moe_comm.formats.experts import Scoring, router_part
from moe_comm.utils.device import DeviceLimits


def _scores(logits: Tensor, form: Scoring) -> Tensor:
    return logits.float().sigmoid() if form.sigmoid else logits.softmax(1, dtype=torch.float32)


def _total(scores: Tensor) -> Tensor:
    return scores.sum(1, keepdim=True) + 1e-20


def _highest(values: Tensor, count: int) -> Tensor:
    return values.argsort(dim=1, descending=True, stable=True)[:, :count]


def choose(logits: Tensor, bias: Tensor | None, form: Scoring) -> tuple[Tensor, Tensor, Tensor]:
    """Returns ids, weights and probabilities."""
    scores = _scores(logits, form)
    choice = scores.detach() if bias is None else scores.detach() + bias
    if form.top_groups < form.groups:
        grouped = choice.unflatten(1, (form.groups, -1))
        best = _highest(grouped.topk(min(2, grouped.shape[2])).values.sum(2), form.top_groups)
        left_out = torch.ones_like(grouped[:, :, 0], dtype=torch.bool).scatter(1, best, False)
        choice = grouped.masked_fill(left_out[:, :, None], -torch.inf).flatten(1)
    picked = scores.gather(1, ids := _highest(choice, form.top_k))
    weights = form.scale * (picked / _total(picked) if form.normalize else picked)
    return ids, weights, scores / _total(scores) if form.sigmoid else scores


def _through_shares(grad: Tensor, parts: Tensor) -> Tensor:
    """The gradient of `parts`, from that of `parts / _total(parts)`."""
    return (grad - (grad * parts).sum(1, keepdim=True) / _total(parts)) / _total(parts)


def gradient(
    logits: Tensor,
    ids: Tensor,
    grad_weights: Tensor | None,
    grad_probabilities: Tensor | None,
    form: Scoring,
) -> Tensor:
    grad = torch.zeros_like(scores := _scores(logits, form))
    if grad_weights is not None:
        picked = (
            _through_shares(grad_weights, scores.gather(1, ids)) if form.normalize else grad_weights
        )
        grad = grad.scatter(1, ids, form.scale * picked)
    if (more := grad_probabilities) is not None:
        grad = grad + (_through_shares(more, scores) if form.sigmoid else more)
    if form.sigmoid:
        return (grad * scores * (1 - scores)).to(logits.dtype)
    return (scores * (grad - (grad * scores).sum(1, keepdim=True))).to(logits.dtype)


@torch.autocast("cpu", enabled=False)
def project(x: Tensor, weight: Tensor, out: Tensor, size: int, limits: DeviceLimits) -> None:
    sides = (side.float().split(router_part(x.shape[1]), 1) for side in (x, weight))
    parts = torch.stack([a @ b.T for a, b in zip(*sides, strict=True)], 1)
    out[:] = parts if out.shape[1] > 1 else parts.sum(1, keepdim=True)


def top_k(
    logits: Tensor,
    bias: Tensor | None,
    ids: Tensor,
    weights: Tensor,
    probabilities: Tensor,
    form: Scoring,
    limits: DeviceLimits,
    parts: Tensor | None = None,
) -> None:
    if parts is not None:
        logits[:] = parts.sum(1)
    ids[:], weights[:], probabilities[:] = choose(logits, bias, form)


def top_k_backward(
    logits: Tensor,
    ids: Tensor,
    grad_weights: Tensor | None,
    grad_probabilities: Tensor | None,
    grad_logits: Tensor,
    form: Scoring,
    limits: DeviceLimits,
) -> None:
    grad_logits[:] = gradient(logits, ids, grad_weights, grad_probabilities, form)
