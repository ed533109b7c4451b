"""Runs calls on streams, and receives their messages in the order in which they were sent."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import Any, Generic, Literal, TypeVar

from torch import Tensor
from torch.cuda import Event, Stream

from moe_comm.errors import MoECommError
from moe_comm.exchange.streams import Streams, capturing
from moe_comm.plan import Batch
from moe_comm.transports.base import WINDOW, Transport

T = TypeVar("T")
Kind = Literal["dispatch", "combine"]


def _gpu_tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if value.is_cuda:
            yield value
    elif isinstance(value, tuple | Batch):
        parts: Iterable[object] = vars(value).values() if isinstance(value, Batch) else value
        for part in parts:
            yield from _gpu_tensors(part)


class Pending(Generic[T]):
    """A dispatch or combine that has begun. Leave its inputs unchanged until `wait` returns.

    Attributes:
        event: For an asynchronous call on a GPU, the event that marks its end; otherwise None.
    """

    def __init__(
        self,
        scheduler: "Scheduler",
        kind: Kind,
        stages: Generator[None, None, T],
        stream: Stream | None,
    ) -> None:
        self.event: Event | None = None
        self._scheduler, self._kind, self._stream = scheduler, kind, stream
        self._stages: Generator[None, None, T] | None = stages
        self._captured = capturing(scheduler.streams.device)
        self._result: T

    def wait(self) -> T:
        """Returns the result, ready for work on the current stream. It may be called again.

        For a split call this enqueues the receiving half. It blocks the host only in a dispatch
        that has to learn its row count.
        """
        if self._stages is not None:
            self._scheduler.finish(self)
        current = self._scheduler.streams.current()
        if current is not None and self._stream is not None and current is not self._stream:
            if self.event is None:
                current.wait_stream(self._stream)
            else:
                current.wait_event(self.event)
            for tensor in _gpu_tensors(self._result):
                tensor.record_stream(current)
        return self._result


class Scheduler:
    def __init__(self, streams: Streams, transport: Transport) -> None:
        self.streams = streams
        self._transport: Transport | None = transport
        self._stopped = ""
        # A call is in its queue while it has a message sent and not received.
        self._queues: dict[Kind, deque[Pending[Any]]] = {"dispatch": deque(), "combine": deque()}

    def stop(self, reason: str) -> None:
        self._transport, self._stopped = None, reason
        for queue in self._queues.values():
            queue.clear()

    def require_running(self) -> Transport:
        if self._transport is None:
            raise MoECommError(f"this dispatcher {self._stopped}. Create a new one on every rank.")
        return self._transport

    def in_flight(self, call: Pending[Any]) -> bool:
        return call in self._queues[call._kind]

    def _send(
        self,
        kind: Kind,
        stages: Generator[None, None, T],
        stream: Stream | None,
        alone: bool = False,
    ) -> Pending[T]:
        """`alone` says that the receive does not follow at once."""
        self._require_same_mode(kind)
        queue = self._queues[kind]
        if len(queue) == WINDOW:
            raise MoECommError(
                f"{WINDOW} {kind} calls are in flight already, and that is the most. Call wait() "
                "on one of them first."
            )
        call = Pending(self, kind, stages, stream)
        try:
            with self.streams.on(stream):
                next(stages)
                if alone:
                    self.require_running().flush()
        except BaseException as error:
            self._break_off(error)
            raise
        queue.append(call)
        return call

    def _break_off(self, error: BaseException) -> None:
        self.stop(f"is out of step since a call ended early with {type(error).__name__}")

    def _require_same_mode(self, kind: Kind) -> None:
        queue = self._queues[kind]
        if queue and queue[0]._captured != capturing(self.streams.device):
            raise MoECommError(
                f"a {kind} was sent {'inside' if queue[0]._captured else 'outside'} a CUDA graph "
                "capture and has not been received. Capture both of its halves or neither, and "
                "call its wait() first."
            )

    def finish(self, call: Pending[Any]) -> None:
        """Calls take turns, a round each, which is the same order on every rank."""
        self.require_running()
        queue = self._queues[call._kind]
        self._require_same_mode(call._kind)
        try:
            while call._stages is not None:
                head = queue.popleft()
                assert head._stages is not None
                with self.streams.on(head._stream):
                    try:
                        next(head._stages)
                        queue.append(head)
                    except StopIteration as end:
                        head._result, head._stages = end.value, None
        except BaseException as error:
            self._break_off(error)
            raise

    def run(self, kind: Kind, stages: Generator[None, None, T]) -> T:
        call = self._send(kind, stages, self.streams.current())
        self.finish(call)
        return call._result

    def split(self, kind: Kind, stages: Generator[None, None, T]) -> Pending[T]:
        return self._send(kind, stages, self.streams.current(), alone=True)

    def overlap(
        self, kind: Kind, stages: Generator[None, None, T], after: Event | None, inputs: object
    ) -> Pending[T]:
        if after is not None and not isinstance(after, Event):
            raise TypeError(f"after={after!r} is not an event. Pass a torch.cuda.Event.")
        stream, current = self.streams.communication, self.streams.current()
        if stream is not None and current is not None:
            stream.wait_event(after or current.record_event())
            for tensor in _gpu_tensors(inputs):
                tensor.record_stream(stream)
        call = self._send(kind, stages, stream)
        self.finish(call)
        call.event = None if stream is None else stream.record_event()
        return call
