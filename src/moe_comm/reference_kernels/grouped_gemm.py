from itertools import pairwise

import torch
from torch import Tensor

from moe_comm.formats.experts import Activated
from moe_comm.reference_kernels.activation import activate
from moe_comm.utils.device import DeviceLimits


def _rows(ends: Tensor) -> list[tuple[int, slice]]:
    spans = enumerate(pairwise([0, *ends.tolist()]))
    return [(expert, slice(start, stop)) for expert, (start, stop) in spans if start < stop]


@torch.autocast("cpu", enabled=False)
def grouped_gemm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor | None,
    activated: Activated | None,
    ends: Tensor,
    rows_each: int,
    shares_gpu: bool,
    limits: DeviceLimits,
) -> None:
    out = x.new_empty(x.shape[0], weight.shape[2]) if out is None else out
    for expert, rows in _rows(ends):
        product = x[rows].float() @ weight[expert].float()
        out[rows] = product if bias is None else product + bias[expert]
    if activated is not None:
        activate(out, activated.out, ends, activated.activation, limits)


@torch.autocast("cpu", enabled=False)
def weight_grad(
    parts: tuple[tuple[Tensor, Tensor, Tensor], ...],
    out: Tensor,
    rows_each: int,
    shares_gpu: bool,
    limits: DeviceLimits,
) -> None:
    products: dict[int, list[tuple[Tensor, Tensor]]] = {}
    for left, right, ends in parts:
        for expert, rows in _rows(ends):
            products.setdefault(expert, []).append((left[rows], right[rows]))
    out.zero_()
    for expert, pairs in products.items():
        out[expert] = sum(left.T.float() @ right.float() for left, right in pairs)
