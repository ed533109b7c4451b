"""Runs calls on streams, and receives their messages in the order in which they were sent.

A call is an iterator that yields None after each group of sends, and last its result.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Generic, Literal, TypeVar

import torch
from torch import Tensor
from torch.cuda import Event

from moe_comm.errors import MoECommError
from moe_comm.formats.status import ABANDON
from moe_comm.runtime.barriers import Barriers
from moe_comm.runtime.streams import Streams, gpu_tensors
from moe_comm.transports.base import WINDOW, Transport
from moe_comm.utils import private_api
from moe_comm.utils.device import capturing, inference_mode_of, profiler_ranges

T = TypeVar("T")
Kind = Literal["dispatch", "combine"]


class Pending(Generic[T]):
    """A dispatch or combine that has begun. Leave its inputs unchanged until `wait` returns.

    Attributes:
        event: For an asynchronous call on a GPU, the event that marks its end; otherwise None.
    """

    def __init__(self, scheduler: "Scheduler", kind: Kind, call: Iterator[T | None] | None) -> None:
        self.event: Event | None = None
        self._scheduler, self._kind, self._call = scheduler, kind, call
        self._stream = scheduler.streams.current()
        self._captured = capturing(scheduler.streams.device)
        self._inference = torch.is_inference_mode_enabled()
        self._held: Tensor | None = None
        self._failed = False  # Whether it ran out of memory, and left the dispatcher usable.
        self._result: T

    def wait(self) -> T:
        """Returns the result, ready for work on the current stream. It may be called again.

        For a split call this enqueues the receiving half. It blocks the host only in a dispatch
        that has to learn its row count.
        """
        if self._call is not None:
            self._scheduler.finish(self)
        if self._failed:
            raise MoECommError(f"this {self._kind} ran out of memory. Make the call again.")
        streams = self._scheduler.streams
        current = streams.current()
        if current is None or self._stream is None or current is self._stream:
            return self._result
        if streams.can_follow(self._stream, self._captured):
            current.wait_event(self.event or self._stream.record_event())
        for tensor in gpu_tensors(self._result):
            tensor.record_stream(current)
        return self._result


class Scheduler:
    def __init__(self, streams: Streams, transport: Transport) -> None:
        self.streams, self.barriers = streams, Barriers(transport.capture_id)
        self.transport: Transport | None = transport
        self._left, self.closed = False, False
        self.stopped = ""  # Why no more calls can be made.
        self.label = 0  # For the calls that begin now.
        # A call is in its queue while it has a message sent and not received.
        self.queues: dict[Kind, deque[Pending[Any]]] = {"dispatch": deque(), "combine": deque()}

    def close(self) -> None:
        self._stop("is closed")
        self.closed = True

    def _stop(self, reason: str) -> None:
        self.transport, self.stopped, self.barriers = None, reason, Barriers(int)
        for queue in self.queues.values():
            queue.clear()

    def require_running(self, *_: object, **__: object) -> None:
        if self.stopped:
            raise MoECommError(f"this dispatcher {self.stopped}. Create a new one on every rank.")

    def held(self, kind: Kind) -> list[Tensor]:
        """The zero-copy rows that other ranks may write or read until their calls have ended."""
        return [call._held for call in self.queues[kind] if call._held is not None]

    def leave(self, error: BaseException) -> None:
        """Tells the other ranks that this one makes no more calls, so that they need not wait."""
        if (transport := self.transport) is None or self._left:
            return
        self._left = True
        if isinstance(error, KeyboardInterrupt):
            transport.context.status.record(ABANDON, 1)
        # The error may be CUDA's own, and must not be hidden.
        with suppress(RuntimeError), self.streams:
            if not capturing(self.streams.device):
                transport.leave()

    def _advance(self, kind: Kind, call: Iterator[T | None], begins: bool) -> Any:
        """Runs a call to its next pause and returns None, or to its end and returns the result.

        A call that runs out of memory before a peer has seen any of it can be made again.
        """
        assert self.transport is not None
        begun = self.transport.messages_begun() if begins else None
        try:
            with self.streams:
                self.barriers.notice_graphs()
                if private_api.profiler_enabled():
                    with profiler_ranges(kind):
                        return next(call)
                return next(call)
        except (torch.OutOfMemoryError, MemoryError) as error:
            unseen = begun is not None and begun == self.transport.messages_begun()
            if not (unseen or self.transport.context.config.ranks == 1):
                self.broke_off(error)
            raise
        except BaseException as error:
            self.broke_off(error)
            raise

    def broke_off(self, error: BaseException) -> None:
        self.leave(error)
        self._stop(f"is out of step since a call ended early with {type(error).__name__}")

    def _require_same_mode(self, kind: Kind) -> None:
        queue = self.queues[kind]
        if queue and queue[0]._captured != capturing(self.streams.device):
            raise MoECommError(
                f"a {kind} was sent {'inside' if queue[0]._captured else 'outside'} a CUDA graph "
                "capture and has not been received. Capture both of its halves or neither, and "
                "call its wait() first."
            )

    def send(self, kind: Kind, call: Iterator[T | None], held: Tensor | None = None) -> Pending[T]:
        """Runs the sending half of a call."""
        self._require_same_mode(kind)
        if len(self.queues[kind]) == WINDOW:
            raise MoECommError(
                f"{WINDOW} {kind} calls are in flight already, and that is the most. Call wait() "
                "on one of them first."
            )
        self._advance(kind, call, True)
        self.queues[kind].append(pending := Pending(self, kind, call))
        pending._held = held
        return pending

    def finish(self, pending: Pending[Any]) -> None:
        """Runs a call to its end. Those in flight take turns, in the same order on every rank."""
        self.require_running()
        self._require_same_mode(pending._kind)
        queue = self.queues[pending._kind]
        while pending._call is not None:
            head = queue.popleft()
            assert head._call is not None
            if head._captured and not self.streams.can_follow(head._stream, True):
                head._stream = self.streams.current()  # It was sent in another graph.
            try:
                with self.streams.using(head._stream), inference_mode_of(head._inference):
                    head._result = self._advance(head._kind, head._call, False)
            except BaseException:
                if not self.stopped:
                    head._call, head._failed = None, True
                raise
            if head._result is None:
                queue.append(head)
            else:
                head._call = None

    def run(self, kind: Kind, call: Iterator[T | None]) -> T:
        """Runs a whole call. It has pauses only if others of its kind are in flight."""
        if not self.queues[kind]:
            return self._advance(kind, call, True)
        self.finish(pending := self.send(kind, call))
        return pending._result

    def overlap(
        self,
        kind: Kind,
        make_call: Callable[[], Iterator[T | None]],
        after: Event | None,
        inputs: object,
    ) -> Pending[T]:
        """Runs a whole call on the communication stream.

        The call is made there too, since checking its `inputs` may convert or copy them.
        """
        if after is not None and not isinstance(after, Event):
            raise TypeError(f"after={after!r} is not an event. Pass a torch.cuda.Event.")
        stream, current = self.streams.communication, self.streams.current()
        tensors: list[Any] = [*gpu_tensors(inputs)]
        if stream is not None and current is not None:
            # A functional collective is waited for once, so that must be on the caller's stream.
            if collective := any(map(private_api.is_async_collective, tensors)):
                tensors = [t.wait() if private_api.is_async_collective(t) else t for t in tensors]
            if after is not None:
                stream.wait_event(after)
            if after is None or collective:
                stream.wait_stream(current)
        with self.streams.using(stream):
            call, pending = make_call(), Pending[T](self, kind, None)
            for tensor in tensors:
                tensor.record_stream(stream)
            pending._result = self.run(kind, call)
        pending.event = None if stream is None else stream.record_event()
        return pending
