"""DeepEP's events, and the stream that a call runs on."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch.cuda import Stream

from moe_comm.runtime.streams import gpu_tensors


class EventHandle:
    """Marks the current stream's work so far. Without a GPU, that is done already."""

    def __init__(self) -> None:
        on_gpu = torch.cuda.is_available()
        self._event = torch.cuda.current_stream().record_event() if on_gpu else None

    def current_stream_wait(self) -> None:
        if self._event is not None:
            self._event.wait()


class EventOverlap:
    """The end of a call. `event` is None unless the call was asynchronous."""

    def __init__(
        self, event: EventHandle | None = None, extra_tensors: tuple[object, ...] | None = None
    ) -> None:
        self.event, self.extra_tensors = event, extra_tensors
        self._after_wait: Callable[[], object] | None = None
        self._release_at_exit = False

    def register_hook_after_wait(self, hook: Callable[[], object]) -> None:
        self._after_wait = hook

    def current_stream_wait(self, release_handle: bool = False) -> Any:
        """Returns what the hook returns, the first time."""
        if self.event is None:
            raise AssertionError("there is no event to wait for. Make the call asynchronous.")
        self.event.current_stream_wait()
        hook, self._after_wait = self._after_wait, None
        result = None if hook is None else hook()
        if release_handle:
            self.event = None
        return result

    def wait(self) -> Any:
        return self.current_stream_wait()

    def __call__(self, release_handle: bool = False) -> Self:
        self._release_at_exit = release_handle
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.event is not None:
            self.current_stream_wait(self._release_at_exit)
        self._release_at_exit = False


Previous = EventOverlap | EventHandle | None


def _handle(previous: Previous) -> EventHandle | None:
    if not isinstance(previous, EventOverlap | EventHandle | None):
        raise TypeError(f"previous_event={previous!r} is not an event. Pass one from capture().")
    return previous.event if isinstance(previous, EventOverlap) else previous


class StreamScope(ExitStack):
    """The scope of a call, which autograd does not see.

    An asynchronous one is on `stream`, after the first of `previous` or else the current stream.
    """

    def __init__(
        self, stream: Stream | None, asynchronous: bool, inputs: object, *previous: Previous
    ) -> None:
        super().__init__()
        events, self._asynchronous = [_handle(event) for event in previous], asynchronous
        self._caller: Stream | None = None
        if asynchronous and stream is not None:
            self._caller = torch.cuda.current_stream()
            if not events or events[0] is None:
                stream.wait_stream(self._caller)
            for tensor in gpu_tensors(inputs):
                tensor.record_stream(stream)
            self.enter_context(torch.cuda.stream(stream))
        if torch.is_grad_enabled():
            self.enter_context(torch.no_grad())
        for event in filter(None, events):
            event.current_stream_wait()

    def end(self, outputs: object) -> EventOverlap:
        if self._caller is not None:
            for tensor in gpu_tensors(outputs):
                tensor.record_stream(self._caller)
        return EventOverlap(EventHandle() if self._asynchronous else None)
