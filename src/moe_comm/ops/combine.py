"""The operators `combine` and `combine_backward`, with their fake and backward rules.

`clear` zeroes the gradient of a fixed batch's spare rows.
"""

from typing import Any

from torch import Tensor

from moe_comm.formats import tags
from moe_comm.ops import order, plans, step_guard
from moe_comm.ops.define import differentiable, operator
from moe_comm.ops.plans import engines


def _combine(
    y: Tensor,
    topk_weights: Tensor | None,
    link: Tensor,
    maps: list[Tensor],
    layout: str,
    numbers: list[int],
    fp8: bool,
    clear: bool,
    name: str,
    scale: float,
    after: Tensor | None,
) -> Tensor:
    """The plan has its own copy of `topk_weights`, which is here for its gradient."""
    engine, plan = engines[name], plans.restore(name, link, maps, layout, numbers)
    with order.numbered(engine, after):
        return engine.combine(engine.combine_args(y, plan, fp8))


def _fake_combine(y: Tensor, topk_weights: Tensor | None, *plan: Any) -> Tensor:
    return y.new_empty(plan[3][0], y.shape[-1])


def _combine_backward(
    grad: Tensor,
    y: Tensor | None,
    link: Tensor,
    maps: list[Tensor],
    layout: str,
    numbers: list[int],
    clear: bool,
    name: str,
    scale: float,
    after: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of `y` and, given `y`, of `topk_weights`."""
    engine, plan = engines[name], plans.restore(name, link, maps, layout, numbers)
    args = engine.dispatch_args(grad, plan=plan)
    args.zero_fill = clear and args.fixed
    with engine.labelled(tags.label(2 * plan.needs + (y is not None), True)):
        grads = engine.dispatch(args).tokens
        of_weights = engine.combine_backward(grads, y, plan, scale)
    step_guard.after_backward(engine, plan)
    return grads, link.new_empty(0) if of_weights is None else of_weights


def _fake_combine_backward(grad: Tensor, y: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    link, _, _, numbers, _, name, *_ = rest
    slots = (0,) if y is None else (numbers[0], engines[name].config.top_k)
    return grad.new_empty(*link.shape[:-1], grad.shape[-1]), link.new_empty(slots)


def _keep(ctx: Any, inputs: Any, output: Tensor) -> None:
    y, weights, *plan, _, ctx.clear, name, scale, _ = inputs
    plans.save(ctx, plan, name, scale, y if weights is not None and weights.requires_grad else None)


def _grads(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    y, plan = plans.saved(ctx)
    of_y, of_weights = order.in_backward(ctx, combine_backward, grad, y, *plan, ctx.clear)
    return of_y, None if y is None else of_weights, *[None] * 9


combine_backward = operator("combine_backward", _combine_backward, _fake_combine_backward)
combine = differentiable("combine", _combine, _fake_combine, _keep, _grads)
