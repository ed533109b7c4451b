"""The operators and their backward rules. A rank with no gradient for a call still takes part."""

from typing import Any

import torch
from torch import Tensor

from moe_comm.ops import library, order
from moe_comm.packing import Form
from moe_comm.registry import differentiable, operator

_dispatch_backward = operator(
    "dispatch_backward", library.dispatch_backward, library.fake_dispatch_backward
)
_combine_backward = operator(
    "combine_backward", library.combine_backward, library.fake_combine_backward
)


def _keep(ctx: Any, inputs: Any, output: Any, form: str, *tensors: Tensor) -> None:
    """For either dispatch. `tensors` are the plan's words, sizes, tokens and rows, and any more."""
    x, scales, kind, *_, ctx.name, _, ctx.scale, _ = inputs
    ctx.engine = library.engines[ctx.name]  # The graph keeps it alive.
    ctx.form, ctx.width, ctx.dtype = form, x.shape[1], x.dtype
    # The source stands in for tokens that were cast. Tokens that came quantised have no gradient.
    ctx.gradient_at = 3 if kind else 1 if scales is None else None
    ctx.mark_non_differentiable(*(output[at] for at in (1, 2, 3) if at != ctx.gradient_at))
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors)


def _keep_dispatch(ctx: Any, inputs: Any, output: Any) -> None:
    rows, ids, words, sizes = output[0], output[6], output[8], output[9]
    tokens = words.new_empty(inputs[0].shape[0], 0)
    _keep(ctx, inputs, output, inputs[6], words, sizes, tokens, rows, ids)


def _keep_redispatch(ctx: Any, inputs: Any, output: Any) -> None:
    words, sizes, form, tokens, rows = inputs[4:9]
    _keep(ctx, inputs, output, form, words, sizes, tokens, rows)


def _to_owners(ctx: Any, saved: tuple[Tensor, ...], grads: Tensor) -> Tensor:
    plan = *saved[:2], ctx.form, *saved[2:4]
    alone = ctx.engine.local.shape.ranks == 1
    sums = _dispatch_backward(grads, *plan, ctx.name, ctx.scale, order.ticket(saved[0], alone))
    order.done(sums, alone)
    return sums


def _of_x(ctx: Any, saved: tuple[Tensor, ...], grads: tuple[Tensor | None, ...]) -> Tensor | None:
    if not ctx.needs_input_grad[0]:
        return None
    rows = grads[ctx.gradient_at]
    if rows is None:
        rows = saved[3].new_zeros(*saved[3].shape[:-1], ctx.width, dtype=ctx.dtype)
    return _to_owners(ctx, saved, rows)


def _dispatch_grads(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    saved, of_weights = ctx.saved_tensors, None
    if ctx.needs_input_grad[5] and Form.of(ctx.form).layout == "rank":
        slots = torch.where(saved[4] >= 0, 0.0 if grads[7] is None else grads[7], 0.0).float()
        of_weights = _to_owners(ctx, saved, slots)
    return _of_x(ctx, saved, grads), *[None] * 4, of_weights, *[None] * 6


def _redispatch_grads(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    return _of_x(ctx, ctx.saved_tensors, grads), *[None] * 14


def _keep_combine(ctx: Any, inputs: Any, output: Tensor) -> None:
    y, _, words, sizes, ctx.form, *rest, ctx.name, _, ctx.scale, _ = inputs
    ctx.engine, weights = library.engines[ctx.name], inputs[1]
    ctx.save_for_backward(
        y if weights is not None and weights.requires_grad else None, words, sizes, *rest
    )


def _combine_grads(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    y, words, sizes, *rest = ctx.saved_tensors
    plan, alone = (words, sizes, ctx.form, *rest), ctx.engine.local.shape.ranks == 1
    of_y, of_weights = _combine_backward(
        grad, y, *plan, ctx.name, ctx.scale, order.ticket(words, alone)
    )
    order.done(of_weights, alone)
    return of_y, None if y is None else of_weights, *[None] * 11


dispatch = differentiable(
    "dispatch", library.dispatch, library.fake_dispatch, _keep_dispatch, _dispatch_grads
)
redispatch = differentiable(
    "redispatch", library.redispatch, library.fake_redispatch, _keep_redispatch, _redispatch_grads
)
combine = differentiable(
    "combine", library.combine, library.fake_combine, _keep_combine, _combine_grads
)
