import torch
from torch import Tensor

from moe_comm.formats.config import EPConfig
from moe_comm.formats.maps import SendMaps
from moe_comm.reference_kernels.route import record_id
from moe_comm.utils.device import DeviceLimits


def match_slots(
    ids: Tensor,
    weights: Tensor,
    maps: SendMaps,
    out_ranks: Tensor,
    out_weights: Tensor,
    status: Tensor,
    config: EPConfig,
    limits: DeviceLimits,
    skip_wait: bool = False,
) -> None:
    assert maps.slot_ids is not None
    sent, own = maps.slot_ids[:, None, :], torch.arange(config.top_k, device=ids.device)
    same = (ids[:, :, None] == sent) & (sent < config.experts)
    found, slots = same.any(2), torch.where(same[:, own, own], own, same.int().argmax(2))
    out_weights.zero_().scatter_add_(1, slots, weights.float().where(found, 0))
    uses = torch.zeros_like(slots).scatter_add_(1, slots, found.long())
    out_ranks[:] = maps.slot_ranks.where(uses > 0, -1)
    record_id(status, ids, (ids != -1) & ~found, 0)
