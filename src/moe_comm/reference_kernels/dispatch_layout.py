import torch
from torch import Tensor

from moe_comm.utils.device import DeviceLimits


def ranks_of(ids: Tensor, ranks: int, experts: int) -> Tensor:
    """Each slot's rank, or R."""
    each, longer = divmod(experts, ranks)
    found = ids // (each + bool(longer))
    if longer and each:
        found = found.maximum((ids - longer) // each)
    return found.where((ids >= 0) & (ids < experts), ranks).long()


def is_token_in_rank(slot_ranks: Tensor, ranks: int) -> Tensor:
    marks = slot_ranks.new_zeros(len(slot_ranks), ranks + 1, dtype=torch.bool)
    return marks.scatter_(1, slot_ranks, True)[:, :ranks]


def dispatch_layout(
    ids: Tensor, in_rank: Tensor, per_rank: Tensor, per_expert: Tensor, limits: DeviceLimits
) -> None:
    ranks, experts = len(per_rank), len(per_expert)
    in_rank[:] = is_token_in_rank(ranks_of(ids, ranks, experts), ranks)
    per_rank += in_rank.sum(0)
    per_expert += ids[(ids >= 0) & (ids < experts)].bincount(minlength=experts)
