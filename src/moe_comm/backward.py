"""The backward passes: a dispatch's is a combine, and a combine's is a dispatch."""

import torch
from torch import Tensor

from moe_comm import arguments
from moe_comm.context import Local
from moe_comm.engine import Engine
from moe_comm.exchange.combine import Summing, push
from moe_comm.plan import Plan


def _push(engine: Engine, rows: Tensor, plan: Plan) -> Tensor:
    return engine.scheduler.run("combine", push(engine.local, engine.ready(), rows, plan))


def _with_weights(plan: Plan, weights: Tensor | None) -> Plan:
    return plan._replace(incoming=plan.incoming._replace(weights=weights))


def _constant(plan: Plan, value: float) -> Tensor | None:
    rows = plan.incoming.rows
    return None if value == 1 else rows.new_full(rows.shape, value, dtype=torch.float32)


def return_rows(engine: Engine, grads: Tensor, plan: Plan, scale: float) -> Tensor:
    """For each token, `scale` times the plain sum of its rows, which may have any width."""
    shape = engine.local.shape
    if scale == 1 and (grads.shape[-1], grads.dtype) == (shape.hidden, shape.dtype):
        return engine.combine(grads, plan, how=Summing(weighted=False))
    plan = arguments.plan(engine.local, plan)
    return _push(engine, grads, _with_weights(plan, _constant(plan, scale)))


def return_slots(engine: Engine, values: Tensor, plan: Plan) -> Tensor:
    """From float32 `[N, K]`, a row for each incoming token, to the owner's `[T, K]`."""
    items = torch.arange(len(values), dtype=torch.int32, device=values.device)
    plan = plan._replace(
        arrangement=plan.arrangement._replace(layout="rank"),
        incoming=plan.incoming._replace(rows=items[:, None], weights=None),
    )
    return _push(engine, values, plan)


def weigh(local: Local, grads: Tensor, y: Tensor | None, plan: Plan, scale: float) -> Tensor | None:
    """Turns the dispatched gradient of a combine into `scale` times that of `y`, in place.

    Given `y`, it returns the gradient of the weights, for `return_slots`.
    """
    weights, rows = plan.incoming.weights, plan.incoming.rows
    if weights is None:
        weights = _constant(plan, scale)
    elif scale != 1:
        weights = weights * scale
    dots = None if y is None else rows.new_zeros(rows.shape, dtype=torch.float32)
    if weights is not None:
        results = None if y is None else y.flatten(0, -2)
        incoming = _with_weights(plan, weights).incoming
        local.kernels.weigh(grads.flatten(0, -2), results, dots, incoming, local.target)
    return dots
