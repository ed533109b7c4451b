"""Which experts each rank holds."""

from collections.abc import Iterable
from typing import NamedTuple

from moe_comm import stored
from moe_comm.formats.spares import Spares
from moe_comm.nn.sharding import Sharding

Lists = tuple[tuple[int, ...], ...]  # Expert ids for each rank.


@stored.private
class Table(NamedTuple):
    """A rank's slots are its `primaries`, which are its rows of each parameter, and then `spares`.

    A spare slot holds a replica of another rank's primary, or -1.
    """

    primaries: Lists
    spares: Lists

    @staticmethod
    def initial(sharding: Sharding, redundant: int) -> "Table":
        layout, ranks = Spares(sharding.experts, sharding.ranks, redundant), range(sharding.ranks)
        primaries = tuple((*layout.held(rank),) for rank in ranks)
        return Table(primaries, tuple((-1,) * layout.on(rank) for rank in ranks))

    @property
    def layout(self) -> Spares:
        experts, spares = (sum(map(len, lists)) for lists in self)
        return Spares(experts, len(self.primaries), spares)

    @property
    def width(self) -> int:
        """The slots that the dispatcher has on each rank."""
        return len(self.primaries[0]) + len(self.spares[0])

    def slots(self) -> Lists:
        return tuple(own + spare for own, spare in zip(*self, strict=True))

    def placement(self) -> list[int]:
        return [e for slots in self.slots() for e in slots + (-1,) * (self.width - len(slots))]

    def with_spares(self, spares: Iterable[Iterable[int]]) -> "Table":
        """Puts each rank's in the order in which they arrive."""
        ordered = (sorted(slots, key=lambda expert: (expert < 0, expert)) for slots in spares)
        return Table(self.primaries, tuple(map(tuple, ordered)))
