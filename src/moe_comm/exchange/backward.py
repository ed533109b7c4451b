"""The backward passes: a dispatch's is a combine, and a combine's is a dispatch."""

from collections.abc import Generator

import torch
from torch import Tensor

from moe_comm.context import Local
from moe_comm.exchange.combine import push
from moe_comm.plan import Plan
from moe_comm.transports.base import Transport


def _with_weights(plan: Plan, weights: Tensor | None) -> Plan:
    return plan._replace(incoming=plan.incoming._replace(weights=weights))


def _constant(plan: Plan, value: float) -> Tensor | None:
    rows = plan.incoming.rows
    return None if value == 1 else rows.new_full(rows.shape, value, dtype=torch.float32)


def return_rows(
    local: Local, transport: Transport, grads: Tensor, plan: Plan, scale: float
) -> Generator[None, None, Tensor]:
    """For each token, `scale` times the plain sum of its rows."""
    return push(local, transport, grads, _with_weights(plan, _constant(plan, scale)), None, False)


def return_slots(
    local: Local, transport: Transport, values: Tensor, plan: Plan
) -> Generator[None, None, Tensor]:
    """From float32 `[N, K]`, a row for each incoming token, to the owner's `[T, K]`."""
    items = torch.arange(len(values), dtype=torch.int32, device=values.device)
    plan = plan._replace(
        arrangement=plan.arrangement._replace(layout="rank"),
        incoming=plan.incoming._replace(rows=items[:, None], weights=None),
    )
    return push(local, transport, values, plan, None, False)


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
