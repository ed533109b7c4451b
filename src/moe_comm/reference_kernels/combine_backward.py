import torch
from torch import Tensor

from moe_comm.formats.maps import RecvMaps
from moe_comm.utils.device import DeviceLimits


def combine_backward(
    grads: Tensor,
    y: Tensor | None,
    dots: Tensor | None,
    maps: RecvMaps,
    scale: float,
    limits: DeviceLimits,
) -> None:
    came = int(maps.bounds[-1])
    item, entry = (maps.rows[:came] >= 0).nonzero(as_tuple=True)
    rows = torch.unravel_index(maps.rows[item, entry], grads.shape[:-1])
    values = grads[rows].float()
    if y is not None and dots is not None:
        dots[:came] = 0
        dots[item, maps.slots[item, entry]] = (values * y[rows].float()).sum(1)
    weights = 1 if maps.weights is None else maps.weights[item, entry, None]
    grads[rows] = (values * (scale * weights)).to(grads.dtype)
