"""The spare slots of the experts' operator, which it fills itself so that it can hide the copies.

Its two matrices come with rows for those slots, which are scratch memory: each pass writes them.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from moe_comm.formats.spares import Spares
from moe_comm.runtime import replicas, spare_rows
from moe_comm.runtime.all_to_all import Exchange
from moe_comm.runtime.engine import Engine
from moe_comm.runtime.experts.spec import Weights


class SpareSlots(NamedTuple):
    """`runtime.replicas` describes `words` and `known`."""

    engine: Engine
    spares: Spares
    words: Tensor
    known: Tensor

    @property
    def held(self) -> int:
        """This rank's own experts, which come first."""
        return len(self.spares.held(self.engine.config.rank))

    def fetches(self, weights: Weights) -> list[Exchange]:
        """One for each matrix. Unused slots get no rows, and so need no zeros."""
        given = self.words, self.known, self.spares, False
        return [
            replicas.fetching(self.engine, w[: self.held], *given)
            for w in weights[:2]
            if w is not None
        ]

    def fill(self, weights: Weights, arrived: Sequence[Tensor]) -> None:
        for slots, rows in zip((weights.gate_up, weights.down), arrived, strict=True):
            spare_rows.write(slots, self.held, rows)

    def returning(self, grad: Tensor) -> Exchange:
        """Sends the replicas' part of a matrix's gradient to the experts' ranks."""
        return replicas.returning(self.engine, grad, self.words, self.known, self.spares)

    def add(self, grad: Tensor, arrived: Tensor) -> None:
        replicas.add_gradients(grad, arrived, self.words, self.known, self.spares)
