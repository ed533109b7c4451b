import torch
from torch import Tensor

from moe_comm.shape import Target


def homes(ids: Tensor, ranks: int, experts: int) -> Tensor:
    """Each slot's rank, or R."""
    each, longer = divmod(experts, ranks)
    found = ids // (each + bool(longer))
    if longer and each:
        found = found.maximum((ids - longer) // each)
    return found.where((ids >= 0) & (ids < experts), ranks).long()


def visited_ranks(slot_ranks: Tensor, ranks: int) -> Tensor:
    marks = slot_ranks.new_zeros(len(slot_ranks), ranks + 1, dtype=torch.bool)
    return marks.scatter_(1, slot_ranks, True)[:, :ranks]


def census(
    ids: Tensor, in_rank: Tensor, per_rank: Tensor, per_expert: Tensor, target: Target
) -> None:
    ranks, experts = len(per_rank), len(per_expert)
    in_rank[:] = visited_ranks(homes(ids, ranks, experts), ranks)
    per_rank += in_rank.sum(0)
    per_expert += ids[(ids >= 0) & (ids < experts)].bincount(minlength=experts)
