"""The operators `combine` and `combine_backward`, with their fake and backward rules.

The gradient of a fixed batch's spare rows is zero.
"""

from typing import Any

from torch import Tensor

from moe_comm.formats import tags
from moe_comm.ops import order, plans, step_guard
from moe_comm.ops.define import differentiable, direct, operator
from moe_comm.ops.plans import engines
from moe_comm.runtime.dispatch_spec import DispatchSpec


def _combine(
    y: Tensor,
    topk_weights: Tensor | None,
    link: Tensor,
    maps: list[Tensor],
    layout: str,
    numbers: list[int],
    fp8: bool,
    name: str,
    scale: float,
    after: Tensor | None,
) -> Tensor:
    """The plan has its own copy of `topk_weights`, which is here for its gradient."""
    engine, plan = engines[name], plans.restore(name, link, maps, layout, numbers)
    with order.numbered(engine, after):
        return engine.combine(engine.combine_args(y, plan, fp8))


def _fake_combine(
    y: Tensor,
    _weights: object,
    _link: Tensor,
    _maps: object,
    _layout: str,
    numbers: list[int],
    *_: object,
) -> Tensor:
    return y.new_empty(numbers[0], y.shape[-1])


def _combine_backward(
    grad: Tensor,
    y: Tensor | None,
    link: Tensor,
    maps: list[Tensor],
    layout: str,
    numbers: list[int],
    name: str,
    scale: float,
    after: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of `y` and, given `y`, of `topk_weights`."""
    engine, plan = engines[name], plans.restore(name, link, maps, layout, numbers)
    args = engine.dispatch_args(DispatchSpec(zero_fill=True), grad, plan=plan)
    with engine.labelled(tags.label(2 * plan.needs + (y is not None), True)):
        grads = engine.dispatch(args).tokens
        grad_weights = engine.combine_backward(grads, y, plan, scale)
    step_guard.after_backward(engine, plan)
    return grads, link.new_empty(0) if grad_weights is None else grad_weights


def _fake_combine_backward(
    grad: Tensor,
    y: Tensor | None,
    link: Tensor,
    _maps: object,
    _layout: str,
    numbers: list[int],
    name: str,
    *_: object,
) -> tuple[Tensor, Tensor]:
    slots = (0,) if y is None else (numbers[0], engines[name].config.top_k)
    return grad.new_empty(*link.shape[:-1], grad.shape[-1]), link.new_empty(slots)


def _keep(ctx: Any, inputs: Any, output: Tensor) -> None:
    y, weights, link, maps, layout, numbers, _, name, scale, _ = inputs
    plan = link, maps, layout, numbers
    plans.save(ctx, plan, name, scale, y if weights is not None and weights.requires_grad else None)


def _grads(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    y, plan = plans.saved(ctx)
    grad_y, grad_weights = order.in_backward(ctx, direct(combine_backward), grad, y, *plan)
    return grad_y, None if y is None else grad_weights, *[None] * 8


combine_backward = operator("combine_backward", _combine_backward, _fake_combine_backward)
combine = differentiable("combine", _combine, _fake_combine, _keep, _grads, shortcut=True)
