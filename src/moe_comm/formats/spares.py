"""Spare slots, and what a rank sends and receives to fill them with replicas.

A rank's slots are its own experts, and then its spare slots. Those are filled from the first, in
order of expert. That is the order in which their rows arrive, since experts lie in order on ranks.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moe_comm.formats.config import ceil_div

ONE_MORE = 16  # A replica costs this many times less while another rank's copies take longer.


class Spares(NamedTuple):
    """Each rank holds `each` experts until none is left. Spare slots go to the ranks in turn."""

    experts: int
    ranks: int
    total: int  # Of spare slots, on all ranks.

    @property
    def each(self) -> int:
        return ceil_div(self.experts, self.ranks)

    @property
    def most(self) -> int:
        """The spare slots of rank 0."""
        return ceil_div(self.total, self.ranks)

    def held(self, rank: int) -> range:
        return range(self.experts)[rank * self.each :][: self.each]

    def on(self, rank: int) -> int:
        return len(range(rank, self.total, self.ranks))


class Costs(NamedTuple):
    """The time to copy an expert, in rows that an expert could compute meanwhile."""

    within_node: int
    between_nodes: int


class Fetch(NamedTuple):
    """One rank's part in filling the spare slots: views of one int32 tensor. -1 is for none."""

    most_sent: Tensor  # [1]: by any rank
    experts: Tensor  # Of each spare slot.
    owners: Tensor  # The rank that holds that expert.
    rows: Tensor  # Of this rank's experts, one for each copy that it sends; 0 for none.
    takers: Tensor  # The rank that gets that copy, in order of rank and then of slot.

    @staticmethod
    def words(spares: int, sends: int) -> int:
        return 1 + 2 * spares + 2 * sends

    @staticmethod
    def of(words: Tensor, spares: int) -> "Fetch":
        sends = (words.shape[0] - 1) // 2 - spares
        return Fetch(*words.split([1, spares, spares, sends, sends]))


def fetch_words(replicas: Sequence[Sequence[int]], spares: Spares, rank: int, sends: int) -> Tensor:
    """A `Fetch` on the CPU, given the experts that each rank takes, in order."""
    each, own = spares.each, replicas[rank]
    copies = [(expert, taker) for taker, experts in enumerate(replicas) for expert in experts]
    sent = [(expert % each, taker) for expert, taker in copies if expert // each == rank]
    no_slots, no_sends = [-1] * (spares.most - len(own)), sends - len(sent)
    words = [max(Counter(expert // each for expert, _ in copies).values(), default=0)]
    words += *own, *no_slots, *(expert // each for expert in own), *no_slots
    words += *(row for row, _ in sent), *[0] * no_sends
    words += *(taker for _, taker in sent), *[-1] * no_sends
    return torch.tensor(words, dtype=torch.int32, device="cpu")
