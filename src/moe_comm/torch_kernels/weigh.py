from torch import Tensor

from moe_comm.plan import Incoming
from moe_comm.shape import Target


def weigh(
    grads: Tensor,
    y: Tensor | None,
    dots: Tensor | None,
    incoming: Incoming,
    scale: float,
    target: Target,
) -> None:
    came = int(incoming.bounds[-1])
    item, entry = (incoming.rows[:came] >= 0).nonzero(as_tuple=True)
    rows = incoming.rows[item, entry]
    values = grads[rows].float()
    if y is not None and dots is not None:
        dots[:came] = 0
        dots[item, incoming.slots[item, entry]] = (values * y[rows].float()).sum(1)
    weights = 1 if incoming.weights is None else incoming.weights[item, entry, None]
    grads[rows] = (values * (scale * weights)).to(grads.dtype)
