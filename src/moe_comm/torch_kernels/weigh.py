from torch import Tensor

from moe_comm.plan import Incoming
from moe_comm.shape import Target


def weigh(
    grads: Tensor, y: Tensor | None, dots: Tensor | None, incoming: Incoming, target: Target
) -> None:
    came = int(incoming.bounds[-1])
    item, entry = (incoming.rows[:came] >= 0).nonzero(as_tuple=True)
    rows = incoming.rows[item, entry]
    values = grads[rows].float()
    if y is not None and dots is not None:
        dots[item, incoming.slots[item, entry]] = (values * y[rows].float()).sum(1)
    if incoming.weights is not None:
        grads[rows] = (values * incoming.weights[item, entry, None]).to(grads.dtype)
