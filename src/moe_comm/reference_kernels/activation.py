import torch
from torch import Tensor

from moe_comm.formats.experts import Activation, RowWeights
from moe_comm.formats.maps import RecvMaps
from moe_comm.utils.device import DeviceLimits


def _pairs(pre_activation: Tensor, form: Activation) -> tuple[Tensor, ...]:
    return (
        (pre_activation[:, ::2], pre_activation[:, 1::2])
        if form.interleaved
        else pre_activation.chunk(2, 1)
    )


def _factors(pre_activation: Tensor, form: Activation) -> tuple[Tensor, Tensor, Tensor]:
    gate, up = _pairs(pre_activation.float(), form)
    if form.limit:
        gate, up = gate.clamp(max=form.limit), up.clamp(-form.limit, form.limit)
    return gate, (form.alpha * gate).sigmoid(), up + form.shift


def rows_in(ends: Tensor, window: Tensor | None) -> slice:
    return slice(0, int(ends[-1])) if window is None else slice(*window.tolist())


def activate(
    pre_activation: Tensor,
    activated: Tensor,
    ends: Tensor,
    form: Activation,
    window: Tensor | None,
    limits: DeviceLimits,
) -> None:
    gate, sigmoid, up = _factors(pre_activation[rows := rows_in(ends, window)], form)
    activated[rows] = gate * sigmoid * up


def activate_backward(
    pre_activation: Tensor,
    grads: Tensor,
    grad_pre_activation: Tensor,
    routing: RowWeights,
    more: Tensor | None,
    ends: Tensor,
    scale: float,
    form: Activation,
    window: Tensor | None,
    limits: DeviceLimits,
) -> None:
    rows = rows_in(ends, window)
    (gate, sigmoid, up), grad = _factors(pre_activation[rows], form), grads[rows].float()
    weight, activated = scale * routing.weights[rows, None], gate * sigmoid * up
    dots = (grad * activated).sum(1) + (0 if more is None else more[rows].flatten())
    known = ((places := routing.places[rows]) >= 0) & (places < routing.grads.numel())
    routing.grads.view(-1)[places[known]] = dots[known]
    grad_gate, grad_up = _pairs(grad_pre_activation[rows], form)
    grad_gate[:] = weight * grad * up * sigmoid * (1 + form.alpha * gate * (1 - sigmoid))
    grad_up[:] = weight * grad * gate * sigmoid
    if form.limit:
        gate, up = _pairs(pre_activation[rows].float(), form)
        grad_gate[gate > form.limit], grad_up[up.abs() > form.limit] = 0, 0
    grads[rows] = weight * activated


def row_weights(
    maps: RecvMaps, out: RowWeights, limits: DeviceLimits, sources: Tensor | None = None
) -> None:
    assert maps.weights is not None
    came, top_k = int(maps.bounds[-1]), maps.rows.shape[1]
    used = torch.arange(top_k, device=maps.rows.device) < maps.num_valid[:came, None]
    item, entry = (used & (maps.rows[:came] >= 0)).nonzero(as_tuple=True)
    out.weights[maps.rows[item, entry]] = maps.weights[item, entry]
    out.places[maps.rows[item, entry]] = item * top_k + maps.slots[item, entry]
    out.grads[:came] = 0
    if sources is not None:
        sources[maps.rows[item, entry]] = item.int()
