import torch

from moe_comm.formats.rows import Rows, Span, Terms
from moe_comm.reference_kernels.addressing import items_of, read, write
from moe_comm.reference_kernels.quant import decode, write_encoded
from moe_comm.utils.device import DeviceLimits


def reduce(src: Rows, dst: Rows, span: Span, fan: int, terms: Terms, limits: DeviceLimits) -> None:
    items = items_of(span, src.data.device)
    total = src.data.new_zeros(len(items), src.data.shape[-1], dtype=torch.float32)
    for bias in terms.biases:
        total += bias[items]
    used = torch.arange(fan, device=items.device).expand(len(items), -1)
    used = used < (fan if terms.num_valid is None else terms.num_valid[items, None])
    if terms.ranks is not None:
        used &= terms.ranks[items] >= 0
        if terms.silent is not None:
            used &= terms.silent[terms.ranks[items]] == 0
    for term in used.any(0).nonzero().flatten().tolist():
        (which,) = used[:, term].nonzero(as_tuple=True)
        positions = items[which] * fan + term
        values, found = read(src.data, src, positions)
        if src.scales is not None:
            values = decode(values, read(src.scales, src, positions)[0])
        if terms.weights is not None:
            # In float64 the product is exact, as it is in a GPU's fused multiply-add.
            weights = torch.where(found, terms.weights.flatten()[positions], 0.0)
            values = weights.double()[:, None] * values
        elif terms.scale != 1:
            values = torch.tensor(terms.scale, dtype=torch.float32).item() * values.double()
        total[which] += values
    if dst.scales is None:
        write(dst.data, dst, items, total.to(dst.data.dtype))
    else:
        write_encoded(total, dst, items, "float32")
