"""Runs calls on streams, and receives their messages in the order in which they were sent."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from typing import Any, Generic, Literal, TypeVar

from torch import Tensor
from torch.cuda import Event, Stream

from moe_comm.errors import MoECommError
from moe_comm.exchange.streams import Streams, capturing
from moe_comm.plan import Batch
from moe_comm.ranges import stage
from moe_comm.status import ABANDON
from moe_comm.transports.base import WINDOW, Transport

T = TypeVar("T")
Kind = Literal["dispatch", "combine"]


def gpu_tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if value.is_cuda:
            yield value
    elif isinstance(value, tuple | list | Batch):
        parts: Iterable[object] = vars(value).values() if isinstance(value, Batch) else value
        for part in parts:
            yield from gpu_tensors(part)


class Pending(Generic[T]):
    """A dispatch or combine that has begun. Leave its inputs unchanged until `wait` returns.

    Attributes:
        event: For an asynchronous call on a GPU, the event that marks its end; otherwise None.
    """

    def __init__(
        self,
        scheduler: "Scheduler",
        kind: Kind,
        stages: Generator[None, None, T] | None,
        stream: Stream | None,
    ) -> None:
        self.event: Event | None = None
        self._scheduler, self._kind, self._stream = scheduler, kind, stream
        self._stages = stages
        self._captured = capturing(scheduler.streams.device)
        self._held: Tensor | None = None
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
            for tensor in gpu_tensors(self._result):
                tensor.record_stream(current)
        return self._result


class Scheduler:
    def __init__(self, streams: Streams, transport: Transport) -> None:
        self.streams = streams
        self._transport: Transport | None = transport
        self._stopped, self._left, self.closed = "", False, False
        # A call is in its queue while it has a message sent and not received.
        self._queues: dict[Kind, deque[Pending[Any]]] = {"dispatch": deque(), "combine": deque()}

    def close(self) -> None:
        self._stop("is closed")
        self.closed = True

    def _stop(self, reason: str) -> None:
        self._transport, self._stopped = None, reason
        for queue in self._queues.values():
            queue.clear()

    def require_running(self) -> Transport:
        if self._transport is None:
            raise MoECommError(f"this dispatcher {self._stopped}. Create a new one on every rank.")
        return self._transport

    def busy(self, kind: Kind) -> bool:
        return bool(self._queues[kind])

    def steady_stream(self) -> int | None:
        return None if self._transport is None else self.streams.steady()

    def hold(self, call: Pending[Any], rows: Tensor) -> None:
        """Marks rows that other ranks may read in place until a combine has ended."""
        call._held = rows

    def held(self) -> list[Tensor]:
        return [call._held for call in self._queues["combine"] if call._held is not None]

    def _send(
        self, kind: Kind, stages: Generator[None, None, T], stream: Stream | None
    ) -> Pending[T]:
        self._require_same_mode(kind)
        queue = self._queues[kind]
        if len(queue) == WINDOW:
            raise MoECommError(
                f"{WINDOW} {kind} calls are in flight already, and that is the most. Call wait() "
                "on one of them first."
            )
        call = Pending(self, kind, stages, stream)
        try:
            with self.streams.on(stream), stage(kind):
                next(stages)
                self.require_running().flush()
        except BaseException as error:
            self._break_off(error)
            raise
        queue.append(call)
        return call

    def leave(self, error: BaseException) -> None:
        """This rank makes no more calls. Other ranks are told, so that they need not wait."""
        if (transport := self._transport) is None or self._left:
            return
        self._left = True
        if isinstance(error, KeyboardInterrupt):
            transport.local.status.record(ABANDON, 1)
        # The error may be CUDA's own, and must not be hidden.
        with suppress(RuntimeError), self.streams.on(self.streams.current()):
            if not capturing(self.streams.device):
                transport.leave()

    def _break_off(self, error: BaseException) -> None:
        self.leave(error)
        self._stop(f"is out of step since a call ended early with {type(error).__name__}")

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
                with self.streams.on(head._stream), stage(head._kind):
                    try:
                        next(head._stages)
                        self.require_running().flush()
                        queue.append(head)
                    except StopIteration as end:
                        head._result, head._stages = end.value, None
        except BaseException as error:
            self._break_off(error)
            raise

    def _run_on(self, kind: Kind, stages: Generator[None, None, T], stream: Stream | None) -> T:
        if self._queues[kind]:
            call = self._send(kind, stages, stream)
            self.finish(call)
            return call._result
        try:
            with self.streams.on(stream), stage(kind):
                try:
                    while True:
                        next(stages)
                except StopIteration as end:
                    return end.value
        except BaseException as error:
            self._break_off(error)
            raise

    def run(self, kind: Kind, stages: Generator[None, None, T]) -> T:
        return self._run_on(kind, stages, self.streams.current())

    def split(self, kind: Kind, stages: Generator[None, None, T]) -> Pending[T]:
        return self._send(kind, stages, self.streams.current())

    def overlap(
        self, kind: Kind, stages: Generator[None, None, T], after: Event | None, inputs: object
    ) -> Pending[T]:
        if after is not None and not isinstance(after, Event):
            raise TypeError(f"after={after!r} is not an event. Pass a torch.cuda.Event.")
        stream, current = self.streams.communication, self.streams.current()
        if stream is not None and current is not None:
            stream.wait_event(after or current.record_event())
            for tensor in gpu_tensors(inputs):
                tensor.record_stream(stream)
        call = Pending[T](self, kind, None, stream)
        call._result = self._run_on(kind, stages, stream)
        call.event = None if stream is None else stream.record_event()
        return call
