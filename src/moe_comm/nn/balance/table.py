"""Which experts each rank holds, and the rows that must travel when that changes."""

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from moe_comm.formats.config import ceil_div
from moe_comm.nn.sharding import Sharding
from moe_comm.runtime.all_to_all import all_to_all
from moe_comm.runtime.engine import Engine

Lists = tuple[tuple[int, ...], ...]  # Expert ids for each rank.


class Table(NamedTuple):
    """A rank's slots are its `primaries`, which are its rows of each parameter, and then `spares`.

    A spare slot holds a replica of another rank's primary, or -1.
    """

    primaries: Lists
    spares: Lists

    @staticmethod
    def initial(sharding: Sharding, redundant: int) -> "Table":
        ranks, experts, each = range(sharding.ranks), range(sharding.experts), sharding.each
        spares = ((-1,) * len(range(rank, redundant, len(ranks))) for rank in ranks)
        return Table(tuple((*experts[rank * each :][:each],) for rank in ranks), (*spares,))

    @property
    def width(self) -> int:
        """The slots that the dispatcher has on each rank."""
        spares = sum(map(len, self.spares))
        return len(self.primaries[0]) + ceil_div(spares, len(self.spares))

    def slots(self) -> Lists:
        return tuple(own + spare for own, spare in zip(*self, strict=True))

    def placement(self) -> list[int]:
        return [e for slots in self.slots() for e in slots + (-1,) * (self.width - len(slots))]

    def in_order(self) -> Lists:
        """The primaries as a checkpoint has them."""
        experts = iter(range(sum(map(len, self.primaries))))
        return tuple(tuple(next(experts) for _ in own) for own in self.primaries)

    def as_tensor(self) -> Tensor:
        """For an operator: each rank's number of primaries, and then of spares, and its slots."""
        sizes = [len(part) for lists in self for part in lists]
        return torch.tensor(
            sizes + [e for lists in self for part in lists for e in part], device="cpu"
        )

    @staticmethod
    def from_tensor(values: Tensor, ranks: int) -> "Table":
        numbers = iter(values[2 * ranks :].tolist())
        parts = tuple(tuple(next(numbers) for _ in range(n)) for n in values[: 2 * ranks].tolist())
        return Table(parts[:ranks], parts[ranks:])


class Moves(NamedTuple):
    """This rank's part in copying experts' rows between ranks."""

    sent: tuple[int, ...]  # Its rows, each of which goes to one of the `ranks`.
    ranks: tuple[int, ...]
    received: tuple[int, ...]  # The rows that arrive, by source rank.
    most: int  # That any rank sends.

    def run(self, engine: Engine, rows: Tensor) -> list[tuple[int, Tensor]]:
        """Collective. Returns each row that arrives, with its place."""
        if not self.most:
            return []
        parts = torch.stack([rows[row] for row in self.sent]) if self.sent else rows[:0]
        arrived = all_to_all(engine, parts, self.ranks, len(self.received), self.most)
        return [*zip(self.received, arrived, strict=True)]


@lru_cache(1024)
def moves(held: Lists, wanted: Lists, rank: int, backward: bool = False) -> Moves:
    """Fills each place in `wanted` from `held`, unless that has the same expert there.

    `backward` sends each of those places back to where it was filled from.
    """
    source = {e: (r, row) for r, experts in enumerate(held) for row, e in enumerate(experts)}
    places = ((e, (r, row)) for r, experts in enumerate(wanted) for row, e in enumerate(experts))
    pairs = [(source[e], place) for e, place in places if e >= 0 and source[e] != place]
    pairs = sorted((to, start) if backward else (start, to) for start, to in pairs)
    senders = [start[0] for start, _ in pairs]
    sent = [(start[1], to[0]) for start, to in pairs if start[0] == rank]
    received = tuple(to[1] for _, to in pairs if to[0] == rank)
    most = max(Counter(senders).values(), default=0)
    return Moves(tuple(row for row, _ in sent), tuple(to for _, to in sent), received, most)
