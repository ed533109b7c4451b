import torch
from torch import Tensor

from moe_comm.formats.maps import SortedIds
from moe_comm.reference_kernels.route import record_id
from moe_comm.utils.device import DeviceLimits


def sort_ids(
    ids: Tensor,
    weights: Tensor,
    out: SortedIds,
    _counts: Tensor | None,
    seen: tuple[Tensor, ...],
    status: Tensor,
    limits: DeviceLimits,
) -> None:
    (tokens, top_k), experts, flat = ids.shape, len(out.ends), ids.flatten()
    record_id(status, ids, (ids < -1) | (ids >= experts), 0)
    chosen = ((flat >= 0) & (flat < experts)).nonzero()[:, 0]
    order, counts = chosen[flat[chosen].argsort(stable=True)], flat[chosen].bincount(None, experts)
    rows = torch.full_like(flat, -1)
    rows[order] = torch.arange(len(order), dtype=ids.dtype, device=ids.device)
    out.rows[:tokens], out.weights[:tokens] = rows.view(tokens, top_k), weights
    out.ends[:], out.sources[: len(order)] = counts.cumsum(0), order // top_k
    out.bounds[0], out.bounds[1], out.num_valid[:tokens] = 0, tokens, top_k
    out.slots[:tokens] = torch.arange(top_k, device=ids.device)
    for totals in seen:
        totals += counts
