"""Leaves out a barrier when the calls so far prove that every peer has passed it.

Ranks make the same calls in the same order, so a peer's message says what that peer has finished.
The host does not see a graph's replays. So what it knows holds within one capture, and for eager
calls only as long as nothing has been captured.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from moe_comm.runtime.combine_args import CombineArgs
from moe_comm.runtime.dispatch_args import DispatchArgs


@dataclass
class _Batch:
    """The last zero-copy dispatch into some rows."""

    extent: tuple[int, int]
    form: object
    plan: Tensor
    sent: int = 0  # Its combines.
    received: int = 0


class Barriers:
    """The methods that begin a call return whether it needs its barrier.

    Attributes:
        all_read: Whether every peer has read all the combines that this rank has received.
    """

    def __init__(self, capture_id: Callable[[], int]) -> None:
        self._capture_id, self._capture, self._has_graphs = capture_id, 0, False
        self._changes, self.all_read = 0, False
        self._batches: list[_Batch] = []

    def forget(self) -> None:
        self._changes, self.all_read, self._batches = self._changes + 1, False, []

    def notice_graphs(self) -> None:
        """Call it before the other methods, each time that the caller has had control."""
        capture = self._capture_id()
        if capture != self._capture or (self._has_graphs and not capture):
            self._capture, self._has_graphs = capture, True
            self.forget()

    def _overwrite(self, start: int, stop: int) -> None:
        self._batches = [b for b in self._batches if b.extent[1] <= start or stop <= b.extent[0]]

    def begin_dispatch(self, args: DispatchArgs) -> bool:
        """Rows may be pushed at once over a batch of the same form whose combine has arrived."""
        args.changes = self._changes
        if args.extent is None:
            return False
        same = (b for b in self._batches if b.extent == args.extent and b.form is args.wire)
        free = any(batch.sent == batch.received > 0 for batch in same)
        self._overwrite(*args.extent)
        self._batches.append(_Batch(args.extent, args.wire, args.send_buffer))
        return not free

    def end_dispatch(self, args: DispatchArgs) -> None:
        """Every peer has sent it, and so has finished the combines that came before."""
        self.all_read |= args.changes == self._changes

    def _batch(self, args: CombineArgs) -> _Batch | None:
        return next((batch for batch in self._batches if batch.plan is args.send_buffer), None)

    def begin_combine(self, args: CombineArgs) -> bool:
        if self._batches:
            if batch := self._batch(args):
                batch.sent += 1
            if args.zero_copy and batch:  # Other ranks will read the rows that follow it.
                self._overwrite(batch.extent[1], batch.extent[1] + args.rows)
            elif args.zero_copy:  # They will read rows that each rank has chosen for itself.
                self._batches = []
        return not self.all_read

    def end_combine(self, args: CombineArgs) -> None:
        self._changes, self.all_read = self._changes + 1, False
        if self._batches and (batch := self._batch(args)):
            batch.received += 1
