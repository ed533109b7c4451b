"""Keeps one dispatcher's GPU work in one order, whichever streams it is put on."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch.cuda import Event, Stream

from moe_comm.shape import Target

SPIN_SECONDS = 0.25


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def wait_for(event: Event) -> None:
    """Unlike `synchronize`, it heeds Ctrl-C."""
    start = time.monotonic()
    while not event.query():
        if time.monotonic() - start > SPIN_SECONDS:
            time.sleep(1e-3)


class Streams:
    """On a CPU every stream is None, and work is done when its call returns."""

    def __init__(self, device: torch.device, target: Target) -> None:
        self.device, self._target = device, target
        self.communication: Stream | None = None
        self._by_handle: dict[int, Stream] = {}
        if device.type == "cuda":
            self.communication = Stream(device, priority=-1)
            self._by_handle[self.communication.cuda_stream] = self.communication
        self._last_eager: Stream | None = None
        self._last_captured: Stream | None = None
        # The end of the latest eager work. Marking it takes time on the GPU, so it is marked only
        # once a second stream has been used.
        self._done: Event | None = None

    def current(self) -> Stream | None:
        """One object stands for each stream, since making them is slow."""
        if self.communication is None:
            return None
        handle = self._target.stream()
        if handle not in self._by_handle:
            self._by_handle[handle] = torch.cuda.current_stream(self.device)
        return self._by_handle[handle]

    def steady(self) -> int | None:
        """The handle of the current stream, if work can go on it with no more ado."""
        handle, last = self._target.stream(), self._last_eager
        if last is None or self._done is not None or self._by_handle.get(handle) is not last:
            return None
        same_gpu = torch._C._cuda_getDevice() == self._target.gpu
        return handle if same_gpu and not torch._C._cuda_isCurrentStreamCapturing() else None

    def on(self, stream: Stream | None) -> AbstractContextManager[None]:
        """A scope whose work goes on `stream`, after all of the dispatcher's earlier work."""
        if stream is None or (stream is self._last_eager and self.steady() is not None):
            return nullcontext()
        return self._switch(stream)

    @contextmanager
    def _switch(self, stream: Stream) -> Iterator[None]:
        """Nothing can order a capture against eager work; replays are the caller's to order."""
        with torch.cuda.device(self.device), torch.cuda.stream(stream):
            if capturing(self.device):
                last, self._last_captured = self._last_captured, stream
                if last is not None and last is not stream and self._in_capture(last):
                    stream.wait_stream(last)
                yield
                return
            last, self._last_eager = self._last_eager, stream
            if last is not None and last is not stream:
                self._done = self._done or last.record_event()
                stream.wait_event(self._done)
            try:
                yield
            finally:
                if self._done is not None:
                    self._done.record(stream)

    def drain(self) -> None:
        """Waits for the GPU."""
        if self.communication is not None:
            with torch.cuda.device(self.device):
                for stream in self._last_eager, self.current():
                    if stream is not None:
                        wait_for(stream.record_event())
                torch.cuda.synchronize()

    def _in_capture(self, stream: Stream) -> bool:
        with torch.cuda.stream(stream):
            return capturing(self.device)
