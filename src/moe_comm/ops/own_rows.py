"""This rank's experts' rows of a tensor that every rank has whole, with a whole gradient."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_comm.formats.config import ceil_div
from moe_comm.ops import order
from moe_comm.ops.define import differentiable, operator
from moe_comm.ops.plans import engines
from moe_comm.runtime.all_to_all import all_gather


def _gather_rows(
    own: Tensor, experts: int, name: str, scale: float, after: Tensor | None
) -> Tensor:
    engine = engines[name]
    missing = ceil_div(experts, engine.config.ranks) - len(own)
    padded = F.pad(own * scale, (0, 0) * (own.dim() - 1) + (0, missing))
    return all_gather(engine, padded).flatten(0, 1)[:experts].clone()


def _rows(whole: Tensor, start: int, count: int, name: str, scale: float) -> Tensor:
    return whole[start:][:count].clone(memory_format=torch.contiguous_format)


def _keep(ctx: Any, inputs: Any, output: Tensor) -> None:
    whole, _, _, name, ctx.scale = inputs
    ctx.engine, ctx.experts = engines[name], whole.shape[0]


def _grads(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return order.in_backward(ctx, _gather, grad, ctx.experts), *[None] * 4


_gather = operator(
    "gather_rows", _gather_rows, lambda own, experts, *_: own.new_empty(experts, *own.shape[1:])
)
_own_rows = differentiable("own_rows", _rows, _rows, _keep, _grads)


def own_rows(whole: Tensor, held: range, name: str, scale: float) -> Tensor:
    """Its backward pass is collective, on the engine of that `name`, and scales the gradient."""
    return _own_rows(whole, held.start, len(held), name, scale)
