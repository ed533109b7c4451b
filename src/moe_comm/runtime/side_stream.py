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
        self._events, self._marks = streams.events, 0

    def __enter__(self) -> None:
        if (side := self._streams[True]) is not None:
            torch.cuda.set_stream(side)

    def __exit__(self, *_: object) -> None:
        if (callers := self._streams[False]) is not None:
            torch.cuda.set_stream(callers)

    def mark(self, on_side: bool) -> Event | None:
        """An event after what a stream holds now. The next `SideStream` records it anew."""
        if (stream := self._streams[on_side]) is None:
            return None
        if self._marks == len(self._events):
            self._events.append(Event())
        event, self._marks = self._events[self._marks], self._marks + 1
        event.record(stream)
        return event

    def wait(self, event: Event | None, on_side: bool) -> None:
        if event is not None and (stream := self._streams[on_side]) is not None:
            event.wait(stream)

    def fork(self) -> None:
        self.wait(self.mark(False), True)
        self.forked = True

    def join(self) -> None:
        if self.forked:
            self.wait(self.mark(True), False)
            self.forked = False
