"""Keeps one dispatcher's GPU work in one order, whichever streams it is put on."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch.cuda import Event, Stream


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Streams:
    """On a CPU every stream is None, and work is done when its call returns."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        on_gpu = device.type == "cuda"
        self.communication = Stream(device, priority=-1) if on_gpu else None
        if on_gpu:
            self._done = Event()  # The end of the latest work outside a graph.
        self._last_eager: Stream | None = None
        self._last_captured: Stream | None = None

    def current(self) -> Stream | None:
        return torch.cuda.current_stream(self.device) if self.communication is not None else None

    def _follow_earlier_work(self, stream: Stream, captured: bool) -> None:
        """Nothing can order a capture against eager work; replays are the caller's to order."""
        last = self._last_captured if captured else self._last_eager
        if last is None or last == stream:
            return
        if not captured:
            stream.wait_event(self._done)
            return
        with torch.cuda.stream(last):
            same_capture = capturing(self.device)
        if same_capture:
            stream.wait_stream(last)

    @contextmanager
    def on(self, stream: Stream | None) -> Iterator[None]:
        if stream is None:
            yield
            return
        is_current = torch.cuda.current_device() == self.device.index and stream == self.current()
        with nullcontext() if is_current else torch.cuda.stream(stream):
            captured = capturing(self.device)
            self._follow_earlier_work(stream, captured)
            try:
                yield
            finally:
                if captured:
                    self._last_captured = stream
                else:
                    self._last_eager = stream
                    self._done.record(stream)
