"""The oracle for quantised experts: dense, in float64, on the values that their bytes stand for."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.dense_layer import close, loss, whole

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def from_fp8(weight, scales, block=128):
    factors = scales.float().repeat_interleave(block, -1).repeat_interleave(block, -2)
    return weight.float() * factors[..., : weight.shape[-2], : weight.shape[-1]]


def from_mxfp4(blocks, scales):
    """`[E, out, in]`. A byte has two values, the first in its low half, and 32 share a scale."""
    codes = torch.stack([blocks & 15, blocks >> 4], -1).long().view(*scales.shape, 32)
    return (FP4.to(codes.device)[codes] * 2.0 ** (scales[..., None].float() - 127)).flatten(2)


def matrix(experts, name):
    """`[E, out, in]`, from all ranks."""
    data = getattr(experts, name)
    if data.dtype == torch.uint8:
        return from_mxfp4(whole(data), whole(getattr(experts, f"{name}_scales"))).double()
    own = getattr(data, "to_local", lambda: data)().detach().view(torch.uint8).cpu()
    parts = [own]
    if hasattr(data, "to_local"):
        dist.all_gather_object(parts := [None] * dist.get_world_size(), own)
    codes = torch.cat(parts).to(data.device).view(data.dtype)
    return from_fp8(codes, whole(getattr(experts, f"{name}_scale_inv"))).double()


def as_e4m3(x):
    """Rounded with a scale for each 128 channels. The gradient passes straight through."""
    groups = F.pad(x.detach(), (0, -x.shape[-1] % 128)).unflatten(-1, (-1, 128))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448
    rounded = (groups / scales).float().to(torch.float8_e4m3fn).to(x.dtype) * scales
    return x + (rounded.flatten(-2)[..., : x.shape[-1]] - x.detach())


def check_quantised(layer, run, x, tolerance, fused=True):
    """The output, and the gradients of the tokens and of the router."""
    matrices = [matrix(layer.experts, name) for name in ("gate_up_proj", "down_proj")]
    cast = as_e4m3 if layer.experts.down_proj.is_floating_point() else lambda rows: rows
    out = run(x := x.clone().requires_grad_())
    grads = torch.autograd.grad(loss(out), [x, layer.router.weight])

    tokens, router = (
        value.detach().double().requires_grad_() for value in (x, layer.router.weight)
    )
    ids, expected = layer.router(x)[0].long(), torch.zeros_like(tokens)
    weights = (tokens @ router.T).gather(1, ids).softmax(1)
    for number, (gate_up, down) in enumerate(zip(*matrices, strict=True)):
        gate, up = (cast(tokens) @ gate_up.T).chunk(2, 1)
        share = (weights * (ids == number)).sum(1, keepdim=True)
        # The operator takes a router's gradient from the activation as it was before its cast.
        inner, fixed = F.silu(gate) * up, share.detach()
        expected = (
            expected
            + (fixed * cast(inner) + (share - fixed) * (inner if fused else cast(inner))) @ down.T
        )
    close(out, expected, tolerance, "output")
    wanted = torch.autograd.grad(loss(expected), [tokens, router])
    for name, found, right in zip(("x", "router"), grads, wanted, strict=True):
        close(found, right, tolerance, name)
