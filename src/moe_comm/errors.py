"""The exceptions for everything that is not a bad argument."""

from collections.abc import Iterable


class MoECommError(RuntimeError):
    """Communication failed, or the dispatcher cannot do this in its present state."""


class RankTimeoutError(MoECommError):
    """Some ranks did not answer in time. `ranks` holds their numbers within the group."""

    def __init__(self, ranks: Iterable[int], timeout: float) -> None:
        self.ranks = tuple(ranks)
        self.timeout = timeout
        super().__init__(self.ranks, timeout)

    def __str__(self) -> str:
        return (
            f"no answer from ranks {list(self.ranks)} within timeout={self.timeout:g} s, or they "
            "have stopped with an error of their own. Check that they are alive and make the same "
            "calls in the same order, or raise timeout. Then create a new dispatcher."
        )


class CapacityError(MoECommError):
    """A dispatch had more rows than its fixed capacity. The dispatcher stays usable."""
