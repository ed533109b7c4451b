"""Runs a Triton kernel beside its reference."""

import pytest
import torch
from support.oracle import assert_same

from moe_comm import reference_kernels, triton_kernels

UNWRITTEN = 77


def require_speed(limits, large):
    """A whole GPU's tiles are small, and the interpreter takes them one at a time."""
    if large and not limits.sm_limited and not limits.arch:
        pytest.skip("the interpreter runs this size with large tiles only")


def on(device, value):
    if isinstance(value, torch.Tensor):
        memory = (
            torch.empty(0, dtype=value.dtype).set_(value.untyped_storage()).to(device, copy=True)
        )
        return memory.as_strided(value.shape, value.stride(), value.storage_offset())
    if isinstance(value, tuple):
        parts = [on(device, part) for part in value]
        return value._make(parts) if hasattr(value, "_make") else tuple(parts)
    return value


def tensors(value):
    """The whole memory under each tensor, so that a stray write shows."""
    if isinstance(value, torch.Tensor):
        return [torch.empty(0, dtype=value.dtype).set_(value.untyped_storage().cpu())]
    return [t for part in value for t in tensors(part)] if isinstance(value, tuple) else []


def compare(device, name, *args, kernel=None, reference=None, same=assert_same):
    """Runs both on copies of the arguments. The reference's writes stay in `args`."""
    theirs = on(device, args)
    actual = (kernel or getattr(triton_kernels, name))(*theirs)
    expected = (reference or getattr(reference_kernels, name))(*args)
    for got, wanted in zip(tensors((theirs, actual)), tensors((args, expected)), strict=True):
        same(got, wanted)
    return expected


def unwritten(value):
    for tensor in tensors(value):
        tensor.fill_(UNWRITTEN)
    return value
