import torch
from torch import Tensor

from moe_comm.formats import placement
from moe_comm.formats.config import EPConfig
from moe_comm.formats.placement import CHOICES, Replicas, run_sums, write_choices
from moe_comm.utils.device import DeviceLimits


def slots_of(ids: Tensor, choices: Tensor, config: EPConfig) -> Tensor:
    table = choices.view(CHOICES, -1)
    experts, rows = table.shape[1], torch.arange(len(ids))[:, None] % CHOICES
    chosen, beyond = table[rows, ids.clamp(0, experts - 1)], ids + (config.experts - experts)
    unknown = torch.where((ids < 0) | (beyond < ids), ids, beyond)
    return torch.where((ids >= 0) & (ids < experts), chosen, unknown).to(ids.dtype)


def to_slots(
    ids: Tensor,
    keep: Tensor | None,
    choices: Tensor,
    out: Tensor | None,
    per_expert: Tensor | None,
    per_slot: Tensor | None,
    config: EPConfig,
    limits: DeviceLimits,
) -> None:
    known, slots = (ids >= 0) & (ids < choices.shape[1]), slots_of(ids, choices, config)
    if keep is not None:
        slots = slots.masked_fill(known & (keep == 0), -1)
    if out is not None:
        out.copy_(slots)
    for counts, counted in (per_expert, ids[known]), (per_slot, slots[known & (slots >= 0)]):
        if counts is not None:
            counts += counted.bincount(minlength=len(counts))


def split_batch(
    counts: Tensor, replicas: Replicas, choices: Tensor, config: EPConfig, limits: DeviceLimits
) -> None:
    _, table, nodes = replicas
    node, own_node = table[placement.NODE], nodes[config.rank]
    asked = (counts[:, table[placement.EXPERT]] * (table[placement.EXPERT] >= 0)).double()
    asked /= asked.sum(0).clamp(min=1)
    total = counts.sum(0)[table[placement.EXPERT]] * asked.sum(0)

    def normal(values: Tensor) -> Tensor:
        return values / run_sums(values, table, placement.SAME_EXPERT).clamp(min=1e-9)

    shares = normal(torch.ones_like(total))
    for _ in range(placement.STEPS):
        by_slot = (shares * total)[table[placement.COLUMN_OF_SLOT]]
        load = run_sums(by_slot, table, placement.SAME_RANK) / by_slot.sum().clamp(min=1)
        shares = normal(shares / (load * config.ranks).clamp(0.25, 4) ** 2)

    local, mine = (asked * (nodes[:, None] == node)).sum(0), asked[nodes == own_node].sum(0)
    room = run_sums(shares, table, placement.SAME_NODE).clamp(min=1e-9)
    stays = shares * (local / room).clamp(max=1)
    near = stays * (node == own_node)
    leaves = (mine - run_sums(near, table, placement.SAME_EXPERT)).clamp(min=0)
    write_choices(normal(near + leaves * normal(shares - stays) + 1e-6), table, choices, config)
