"""Checks of single arguments. Each error names the argument, its value and the remedy."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from moe_comm.errors import MoECommError
from moe_comm.utils import private_api


def integer(name: str, value: Any, low: int, high: int | None = None) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(f"{name}={value!r} is a {type(value).__name__}. Pass an integer.")
    if number < low or (high is not None and number > high):
        allowed = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name}={number} is out of range. Pass an integer {allowed}.")
    return number


def positive(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name}={value!r} is a {type(value).__name__}. Pass a number.")
    if not 0 < value <= 1e9:
        raise ValueError(f"{name}={value} is out of range. Pass a number above 0 and up to 1e9.")
    return float(value)


def choice(name: str, value: object, allowed: Sequence[object]) -> None:
    if not any(type(value) is type(option) and value == option for option in allowed):
        raise ValueError(f"{name}={value!r} is not supported. Use one of {list(allowed)}.")


def module(name: str, value: object) -> torch.nn.Module:
    if not isinstance(value, torch.nn.Module):
        raise TypeError(f"{name} is a {type(value).__name__}. Pass an nn.Module.")
    return value


def _any_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}. Pass a tensor.")
    return value


def tokens(name: str, value: object, hidden: int) -> None:
    """The input of a module, which may have any leading axes."""
    shape = _any_tensor(name, value).shape
    if not shape or shape[-1] != hidden:
        raise ValueError(f"{name} has shape {list(shape)}. Pass one of [..., {hidden}].")


def _with_memory(name: str, value: Any) -> Tensor:
    """Returns a tensor whose values are those in its memory, which is all that a kernel sees."""
    if private_api.is_async_collective(_any_tensor(name, value)):
        value = value.wait()
    if type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(
            f"{name} is a {type(value).__name__}, which has no memory of its own. Pass a plain "
            "tensor, such as a DTensor's to_local()."
        )
    return value.resolve_neg()


def tensor(
    name: str,
    value: object,
    size: Sequence[int | None] | None = None,
    dtypes: Sequence[torch.dtype] | None = None,
    device: torch.device | None = None,
) -> Tensor:
    """None accepts any size, dtype or device. Use the result: it is plain, and detached."""
    if type(value) is not Tensor or value.is_neg():
        value = _with_memory(name, value)
    if value.layout is not torch.strided:
        raise TypeError(f"{name} has layout {value.layout}. Pass a dense tensor.")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}. Move it to {device}.")
    if dtypes is not None and value.dtype not in dtypes:
        wanted = " or ".join(map(str, dtypes))
        raise TypeError(f"{name} has dtype {value.dtype}. Convert it to {wanted}.")
    if size is not None and value.shape != size:
        shape = value.shape
        if len(shape) != len(size) or any(
            n not in (None, m) for n, m in zip(size, shape, strict=True)
        ):
            wanted = ", ".join("any" if n is None else str(n) for n in size)
            raise ValueError(f"{name} has shape {list(shape)}. Pass one of shape [{wanted}].")
    if not value.requires_grad:
        return value
    if torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires grad, but no gradient flows through this form of call. Use dispatch "
            "or combine with neither out nor zero_copy, or detach the tensor."
        )
    return value.detach()


def untransformed(**values: object) -> None:
    """For a call that is `private_api.in_a_transform`. A kernel would drop a tangent unseen."""
    if torch.jit.is_tracing():
        raise MoECommError("torch.jit.trace cannot record moe_comm's kernels. Use torch.compile.")
    if private_api.in_torch_func():
        raise MoECommError(
            "moe_comm cannot run under torch.func's transforms, such as grad, jvp and vmap. Use "
            "backward() or torch.autograd.grad, and a loop in place of vmap."
        )
    for name, value in values.items():
        if isinstance(value, Tensor) and unpack_dual(value).tangent is not None:
            raise ValueError(
                f"{name} has a tangent, but moe_comm has no forward-mode derivatives. Use "
                "backward() or torch.autograd.grad, or detach the tensor."
            )


def output(
    name: str,
    value: object,
    size: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    dense_rows: bool = False,
) -> Tensor:
    out = tensor(name, value, size, (dtype,), device)
    if value.is_neg():  # type: ignore[attr-defined]
        raise ValueError(f"{name} is a negated view. Pass a tensor that holds its own values.")
    strides, reach, repeats = out.stride(), 0, False
    for step, n in sorted(zip(strides, size, strict=True)):
        repeats |= n > 1 and step <= reach
        reach += step * (n - 1)
    if out.numel() and (repeats or (dense_rows and size[-1] > 1 and strides[-1] != 1)):
        raise ValueError(
            f"{name} has strides {list(strides)}, so its rows cannot be written whole. Pass a "
            "tensor whose rows are contiguous and separate."
        )
    return out


def _extent(value: Tensor) -> tuple[int, int]:
    last = sum((n - 1) * step for n, step in zip(value.shape, value.stride(), strict=True))
    return value.data_ptr(), value.data_ptr() + (last + 1) * value.itemsize


def overlap(first: Tensor | None, second: Tensor | None) -> bool:
    """Whether the spans of memory from each tensor's first element to its last one meet."""
    if first is None or second is None or not (first.numel() and second.numel()):
        return False
    starts, ends = zip(_extent(first), _extent(second), strict=True)
    return max(starts) < min(ends)
