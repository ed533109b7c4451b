"""The communication stream, as a branch of the caller's for part of a call."""

import torch
from torch.cuda import Event

from moe_comm.runtime.streams import Streams


class SideStream:
    """A context manager that makes it current. On a CPU, work runs at once and events are None.

    Attributes:
        forked: Whether it has work that the caller's stream has not waited for.
    """

    def __init__(self, streams: Streams) -> None:
        self._streams, self.forked = (streams.current(), streams.communication), False

    def __enter__(self) -> None:
        if (side := self._streams[True]) is not None:
            torch.cuda.set_stream(side)

    def __exit__(self, *_: object) -> None:
        if (callers := self._streams[False]) is not None:
            torch.cuda.set_stream(callers)

    def mark(self, on_side: bool) -> Event | None:
        """An event after what a stream holds now."""
        stream = self._streams[on_side]
        return None if stream is None else stream.record_event()

    def wait(self, event: Event | None, on_side: bool) -> None:
        if event is not None and (stream := self._streams[on_side]) is not None:
            stream.wait_event(event)

    def fork(self) -> None:
        self.wait(self.mark(False), True)
        self.forked = True

    def join(self) -> None:
        if self.forked:
            self.wait(self.mark(True), False)
            self.forked = False
