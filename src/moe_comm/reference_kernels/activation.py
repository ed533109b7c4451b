import torch
from torch import Tensor

from moe_comm.formats.experts import Activation, RowWeights
from moe_comm.formats.maps import RecvMaps
from moe_comm.utils.device import DeviceLimits


def _pairs(both: Tensor, form: Activation) -> tuple[Tensor, ...]:
    return (both[:, ::2], both[:, 1::2]) if form.interleaved else both.chunk(2, 1)


def _factors(both: Tensor, form: Activation) -> tuple[Tensor, Tensor, Tensor]:
    gate, up = _pairs(both.float(), form)
    if form.limit:
        gate, up = gate.clamp(max=form.limit), up.clamp(-form.limit, form.limit)
    return gate, (form.alpha * gate).sigmoid(), up + form.shift


def activate(
    both: Tensor, activated: Tensor, ends: Tensor, form: Activation, limits: DeviceLimits
) -> None:
    gate, sigmoid, up = _factors(both[: ends[-1]], form)
    activated[: ends[-1]] = gate * sigmoid * up


def activate_backward(
    both: Tensor,
    grads: Tensor,
    of_both: Tensor,
    routing: RowWeights,
    more: Tensor | None,
    ends: Tensor,
    scale: float,
    form: Activation,
    limits: DeviceLimits,
) -> None:
    rows = slice(int(ends[-1]))
    (gate, sigmoid, up), grad = _factors(both[rows], form), grads[rows].float()
    weight, activated = scale * routing.weights[rows, None], gate * sigmoid * up
    dots = (grad * activated).sum(1) + (0 if more is None else more[rows].flatten())
    routing.grads.view(-1)[routing.places[rows]] = dots
    of_gate, of_up = _pairs(of_both[rows], form)
    of_gate[:] = weight * grad * up * sigmoid * (1 + form.alpha * gate * (1 - sigmoid))
    of_up[:] = weight * grad * gate * sigmoid
    if form.limit:
        gate, up = _pairs(both[rows].float(), form)
        of_gate[gate > form.limit], of_up[up.abs() > form.limit] = 0, 0
    grads[rows] = weight * activated


def row_weights(maps: RecvMaps, out: RowWeights, limits: DeviceLimits) -> None:
    assert maps.weights is not None
    came, top_k = int(maps.bounds[-1]), maps.rows.shape[1]
    used = torch.arange(top_k, device=maps.rows.device) < maps.num_valid[:came, None]
    item, entry = (used & (maps.rows[:came] >= 0)).nonzero(as_tuple=True)
    out.weights[maps.rows[item, entry]] = maps.weights[item, entry]
    out.places[maps.rows[item, entry]] = item * top_k + maps.slots[item, entry]
    out.grads[:came] = 0
