from itertools import pairwise

import torch
from torch import Tensor

from moe_comm.formats.experts import Activated
from moe_comm.reference_kernels.activation import activate, rows_in
from moe_comm.utils.device import DeviceLimits


def rows_by_expert(ends: Tensor, window: Tensor | None = None) -> list[tuple[int, slice]]:
    rows = rows_in(ends, window)
    spans = enumerate(pairwise([rows.start, *ends.clamp(rows.start, rows.stop).tolist()]))
    return [(expert, slice(start, stop)) for expert, (start, stop) in spans if start < stop]


def count_cells(written: Tensor | None, ends: Tensor, activated: Activated) -> None:
    if written is not None:
        written[:] = ends.diff(prepend=ends.new_zeros(1)).long() * activated.out.shape[1]


def _gathered(x: Tensor, rows: slice, sources: Tensor | None) -> Tensor:
    if sources is None:
        return x[rows].float()
    places = sources[rows].clamp(0, len(x) - 1)
    return x[places].float().where((places == sources[rows])[:, None], 0)


@torch.autocast("cpu", enabled=False)
def grouped_gemm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor | None,
    activated: Activated | None,
    ends: Tensor,
    rows_each: int,
    window: Tensor | None,
    limits: DeviceLimits,
    sources: Tensor | None = None,
    written: Tensor | None = None,
) -> None:
    if out is None:
        out = x.new_empty(len(x if sources is None else sources), weight.shape[2])
    for expert, rows in rows_by_expert(ends, window):
        product = _gathered(x, rows, sources) @ weight[expert].float()
        out[rows] = product if bias is None else product + bias[expert]
    if activated is not None:
        activate(out, activated.out, ends, activated.activation, window, limits)
        count_cells(written, ends, activated)


@torch.autocast("cpu", enabled=False)
def weight_grad(
    left: Tensor,
    right: Tensor,
    ends: Tensor,
    out: Tensor,
    first_slot: int,
    rows_each: int,
    most_rounds: int,
    limits: DeviceLimits,
    sources: tuple[Tensor | None, Tensor | None] = (None, None),
) -> None:
    parts: dict[int, list[slice]] = {}
    for group, rows in rows_by_expert(ends.flatten()):
        parts.setdefault(group % ends.shape[1] - first_slot, []).append(rows)
    out.zero_()
    for expert in parts.keys() & range(len(out)):
        out[expert] = sum(
            _gathered(left, rows, sources[0]).T @ _gathered(right, rows, sources[1])
            for rows in parts[expert]
        )
