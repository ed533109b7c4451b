"""What a combine's backward pass does after it has dispatched the gradient."""

from collections.abc import Generator

from torch import Tensor

from moe_comm.context import Local
from moe_comm.exchange.combine import Summing, push
from moe_comm.plan import Plan
from moe_comm.transports.base import Transport


def weigh_rows(
    local: Local, grads: Tensor, y: Tensor | None, dots: Tensor | None, plan: Plan, scale: float
) -> None:
    if plan.incoming.weights is not None or scale != 1:
        rows = grads.flatten(0, -2), None if y is None else y.flatten(0, -2)
        local.kernels.weigh(*rows, dots, plan.incoming, scale, local.target)


def weight_gradients(
    local: Local,
    transport: Transport,
    grads: Tensor,
    y: Tensor,
    dots: Tensor,
    plan: Plan,
    scale: float,
) -> Generator[None, None, Tensor]:
    """`dots` is float32 `[N, K]`, in which each row's dot product travels to its owner."""
    weigh_rows(local, grads, y, dots, plan, scale)
    return (yield from push(local, transport, dots, plan, how=Summing(per_token=True)))
