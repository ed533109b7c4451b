"""Keeps one dispatcher's GPU work in one order, whichever streams it is put on."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.cuda import Event, Stream

from moe_comm.plan import Batch, Plan
from moe_comm.utils import private_api
from moe_comm.utils.device import capturing, wait_for

# An event after each call lets another stream wait for that call alone, and not for the work that
# the caller has queued since. Events take time, so they stop after this many calls on one stream.
_MARKED_CALLS = 64


def gpu_tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if value.is_cuda:
            yield value
    elif isinstance(value, tuple | list | Batch):
        parts: Iterable[object] = vars(value).values() if isinstance(value, Batch) else value
        for part in parts:
            yield from gpu_tensors(part)


class Streams:
    """A context manager, in which the current stream follows all of the dispatcher's earlier work.

    It also makes the dispatcher's GPU current. On a CPU every stream is None.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self._gpu = device, device.index
        self.communication: Stream | None = None
        self.events: list[torch.Event] = []  # For `SideStream`. New ones would take longer.
        self._by_handle: dict[int, Stream] = {}
        if device.type == "cuda":
            self.communication, self._done = Stream(device, priority=-1), Event()
            self._by_handle[self.communication.cuda_stream] = self.communication
        self.last_eager: Stream | None = None
        self._last_captured: Stream | None = None
        self._steady: int | None = None  # The handle of a stream that has nothing to wait for.
        self._used: set[int] = set()  # The handles of the streams that calls have run on,
        self._only: int | None = None  # and that handle, if there is just one.
        self._marks_left = 0
        self._callers_gpus: list[int] = []

    def current(self) -> Stream | None:
        """The current stream. One object stands for each, since making them is slow."""
        if self._gpu is None:
            return None
        handle = private_api.raw_stream(self._gpu)
        if handle not in self._by_handle:
            self._by_handle[handle] = torch.cuda.current_stream(self.device)
        return self._by_handle[handle]

    def beside(self) -> int:
        """1 if the current stream is the communication stream, beside the caller's; else 0."""
        return int(self._gpu is not None and self.current() is self.communication)

    def using(self, stream: Stream | None) -> AbstractContextManager[object]:
        """Makes a stream current."""
        return nullcontext() if stream is self.current() else torch.cuda.stream(stream)

    def hold(self, plan: Plan) -> None:
        """Keeps a plan's maps until the current stream is done with it, which callers cannot."""
        if self._gpu is not None and private_api.raw_stream(self._gpu) != self._only:
            stream = self.current()
            assert stream is not None
            plan.send_buffer.record_stream(stream)
            if plan.recv_buffer.numel():
                plan.recv_buffer.record_stream(stream)

    def can_follow(self, stream: Stream | None, captured: bool) -> bool:
        """Whether the current stream can wait for another: both eager, or in one capture."""
        return captured == capturing(self.device) and (not captured or self._in_capture(stream))

    def __enter__(self) -> None:
        if self._gpu is not None:
            self._callers_gpus.append(gpu := torch.accelerator.current_device_index())
            if gpu != self._gpu:
                torch.cuda.set_device(self._gpu)
            if private_api.raw_stream(self._gpu) != self._steady:
                self._follow_last()

    def __exit__(self, *_: object) -> None:
        if self._marks_left and not capturing(self.device):
            self._done.record(self.last_eager)
            self._marks_left -= 1
        if self._gpu is not None and (gpu := self._callers_gpus.pop()) != self._gpu:
            torch.cuda.set_device(gpu)

    def _follow_last(self) -> None:
        """Makes the current stream wait for the last one used.

        Nothing can order a capture against eager work, so replays are the caller's to order.
        """
        stream = self.current()
        assert stream is not None
        self._used.add(stream.cuda_stream)
        self._only = stream.cuda_stream if len(self._used) == 1 else None
        if capturing(self.device):
            # Calls on the steady stream do not come here, though it may be capturing too.
            last = self._last_captured if self._steady is None else self.last_eager
            self._last_captured, self._steady = stream, None
            if last is not None and last is not stream and self._in_capture(last):
                stream.wait_stream(last)
            return
        last, self.last_eager, self._steady = self.last_eager, stream, stream.cuda_stream
        if last is not None and last is not stream:
            if not self._marks_left:
                self._done.record(last)
            stream.wait_event(self._done)
            self._marks_left = _MARKED_CALLS

    def drain(self) -> None:
        """Waits for the GPU."""
        if self._gpu is not None:
            with torch.cuda.device(self.device):
                for stream in self.last_eager, self.current():
                    if stream is not None:
                        wait_for(stream.record_event())
                torch.cuda.synchronize()

    def _in_capture(self, stream: Stream | None) -> bool:
        with torch.cuda.stream(stream):
            return capturing(self.device)
