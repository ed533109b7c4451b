"""Gradients through dispatch and combine, against dense ones."""

import torch
from support.oracle import gain

from moe_comm import dequantize_fp8


def dense(oracle, direction):
    """This rank's output, and the gradients of all ranks' losses. An expert is gain * sin(row)."""
    x, weights = (part.double().requires_grad_() for part in (oracle.x, oracle.weights))
    out = (weights * (oracle.ids >= 0) * gain(oracle.ids)).sum(1, keepdim=True) * x.sin()
    grads = torch.autograd.grad(out, (x, weights), direction.double())
    return [part[oracle.mine].float() for part in (out, *grads)]


def through(ep, oracle, layout, x, ids, weights, **options):
    batch = ep.dispatch(x, ids, weights, layout=layout, **options)
    rows = (
        batch.tokens
        if batch.scales is None
        else dequantize_fp8(batch.tokens, batch.scales, torch.float32, source=batch.source)
    )
    if layout == "rank":
        factor = (batch.topk_weights * gain(batch.topk_idx + ep.local_experts.start)).sum(1)
    elif layout == "batched":
        factor = gain(oracle.local)[:, None]
    else:
        numbers = torch.arange(rows.shape[0], device=rows.device)
        factor = gain(ep.local_experts.start + torch.bucketize(numbers, batch.offsets, right=True))
    return ep.combine(rows.sin() * factor[..., None], batch.plan)


def compare(oracle, function, tolerance=1e-5):
    x, ids, weights = oracle.inputs()
    direction = oracle.x.flip(0).cos()
    out = function(x.requires_grad_(), ids, weights.requires_grad_())
    grads = torch.autograd.grad(out, (x, weights), direction[oracle.mine])
    for actual, expected in zip((out, *grads), dense(oracle, direction), strict=True):
        assert actual.shape == expected.shape
        assert (actual - expected).norm() <= tolerance * expected.norm()
