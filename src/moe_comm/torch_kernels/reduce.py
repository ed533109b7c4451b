import torch
from torch import Tensor

from moe_comm.rows import Rows, Span
from moe_comm.shape import Target
from moe_comm.torch_kernels.addressing import items_of, read, write
from moe_comm.torch_kernels.fp8 import decode, write_encoded


def reduce(
    src: Rows,
    dst: Rows,
    span: Span,
    fan: int,
    depths: Tensor | None,
    weights: Tensor | None,
    target: Target,
) -> None:
    items = items_of(span, src.data.device)
    total = src.data.new_zeros(len(items), src.data.shape[-1], dtype=torch.float32)
    depth = torch.full_like(items, fan) if depths is None else depths[items]
    for term in range(fan):
        (which,) = (term < depth).nonzero(as_tuple=True)
        if not len(which):
            break
        positions = items[which] * fan + term
        values, found = read(src.data, src, positions)
        if src.scales is not None:
            values = decode(values, read(src.scales, src, positions)[0])
        if weights is not None:
            values = torch.where(found, weights.flatten()[positions], 0.0)[:, None] * values
        total[which] += values
    if dst.scales is None:
        write(dst.data, dst, items, total.to(dst.data.dtype))
    else:
        write_encoded(total, dst, items, "float32")
