"""A placement says which expert each slot holds. These are its tables, as kernels read them.

A dispatch routes by slot. Token t's id e becomes the slot `choices[t % CHOICES, e]`, so an expert's
tokens are split among its replicas in the proportions of that column.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moe_comm.formats.config import EPConfig

CHOICES = 64
STRIDE = 39  # CHOICES over the golden ratio, so that any run of tokens is spread evenly.
WHOLE = 2**16  # All of an expert's tokens, when shares are counted in integers.
STEPS = 32  # That the split of a batch takes towards even ranks.

# The rows of `Replicas.table`. Its columns are the slots, sorted by expert and then by node. Each
# pair is the first and the last column of a run: the same expert; the same expert and node; and,
# among columns in order of slot, the same rank.
SLOT, EXPERT, NODE, COLUMN_OF_SLOT, SAME_EXPERT, SAME_NODE, SAME_RANK = 0, 1, 2, 3, 4, 6, 8


class Replicas(NamedTuple):
    """int32. A new placement overwrites them in place, so captured graphs follow it."""

    choices: Tensor  # [CHOICES, E]: an even split among the nearest replicas
    table: Tensor  # [10, slots]
    nodes: Tensor  # [R]: each rank's node

    @staticmethod
    def of(
        placement: Sequence[int], config: EPConfig, nodes: Sequence[Sequence[int]] | None
    ) -> "Replicas":
        """On the CPU. `config.experts` counts the slots, and -1 leaves one empty."""
        experts = torch.tensor(placement, device="cpu")
        slots, node_of = torch.arange(len(experts), device="cpu"), experts.new_zeros(config.ranks)
        for number, node in enumerate(nodes or ()):
            node_of[list(node)] = number
        ranks = torch.bucketize(slots, slots.new_tensor(config.first_experts()[1:]), right=True)
        key, order = (experts * config.ranks + node_of[ranks]).sort(stable=True)

        def runs(ordered: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            last = torch.searchsorted(ordered, values, right=True) - 1
            return torch.searchsorted(ordered, values), last

        rows = order, experts[order], node_of[ranks[order]], order.argsort()
        same = *runs(rows[EXPERT], rows[EXPERT]), *runs(key, key), *runs(ranks, ranks[order])
        table = torch.stack([*rows, *same]).int()
        near = (table[NODE] == node_of[config.rank]).double()
        shares = torch.where(run_sums(near, table, SAME_EXPERT) > 0, near, 1)
        choices = table.new_empty(CHOICES, int(experts.max()) + 1)
        write_choices(shares / run_sums(shares, table, SAME_EXPERT), table, choices, config)
        return Replicas(choices, table, node_of.int())


def run_sums(values: Tensor, table: Tensor, run: int) -> Tensor:
    """For each column, the sum of `values` over one of its runs."""
    sums = values.cumsum(0)
    return sums[table[run + 1]] - (sums - values)[table[run]]


def first_point(config: EPConfig) -> int:
    """Row c of `choices` goes to the share that holds `first_point + c * STRIDE * step`."""
    step = WHOLE // CHOICES
    within = (2 * config.rank + 1) * step // (2 * config.ranks)
    return config.rank * (CHOICES - STRIDE) % CHOICES * step + within


def write_choices(shares: Tensor, table: Tensor, choices: Tensor, config: EPConfig) -> None:
    """`shares` has each column's part of this rank's tokens for its expert."""
    parts, columns = (shares * WHOLE).long(), torch.arange(len(shares), device=shares.device)
    before = parts.cumsum(0) - parts
    starts = before - before[table[SAME_EXPERT]]
    ends = torch.where(columns == table[SAME_EXPERT + 1], WHOLE, starts + parts)
    steps = torch.arange(CHOICES, device=shares.device)[:, None] * STRIDE * (WHOLE // CHOICES)
    points = (first_point(config) + steps) % WHOLE
    row, column = ((starts <= points) & (points < ends) & (table[EXPERT] >= 0)).nonzero().T
    choices[row, table[EXPERT, column]] = table[SLOT, column]
