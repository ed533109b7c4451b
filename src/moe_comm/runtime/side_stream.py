"""The communication stream, as a branch of the caller's for part of a call."""

from torch import Event  # Its methods take the host less time than those of `torch.cuda.Event`.

from moe_comm.runtime.streams import Streams


class SideStream:
    """Orders the two by events. On a CPU, work runs at once and events are None.

    Attributes:
        forked: Whether it has work that the caller's stream has not waited for.
    """

    def __init__(self, streams: Streams) -> None:
        self._streams, self.forked = (streams.current(), streams.communication), False
        self._events, self._marks = streams.events, 0

    def mark(self, on_side: bool) -> Event | None:
        """An event after what a stream holds now. The next `SideStream` records it anew."""
        if (stream := self._streams[on_side]) is None:
            return None
        if self._marks == len(self._events):
            self._events.append(Event(stream.device))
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
