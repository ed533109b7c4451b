"""The process group, for what ranks' hosts tell each other."""

import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from moe_comm.cluster.store import StoreAllGather
from moe_comm.errors import MoECommError, RankTimeoutError
from moe_comm.utils import private_api
from moe_comm.utils.device import on_device

T = TypeVar("T")

TIMEOUT = 300.0
GRACE = 2.0  # Seconds for ranks that have just met the same fault to say so.
_ALARM_SECONDS = 1.0  # Between looks for another rank's failure.
# The tag of our sends and receives. With PyTorch's default, they would pair up with the caller's.
P2P_TAG = 0x6D6F6563
# In place of a group: this process alone, though there may be a default group.
ALONE: Any = object()


def _innermost(handle: "dist.ProcessGroup") -> "dist.ProcessGroup":
    """Looks through a subclass that forwards to another group, and so has no store of its own."""
    while handle.get_group_store() is None:
        held = [
            v for v in getattr(handle, "__dict__", {}).values() if isinstance(v, dist.ProcessGroup)
        ]
        same = {id(v): v for v in held if (v.rank(), v.size()) == (handle.rank(), handle.size())}
        if len(same) != 1:
            raise TypeError(
                f"group is a {type(handle).__name__} with no store, and holds no one group of its "
                "ranks as an attribute. Pass the group that it forwards to."
            )
        (handle,) = same.values()
    return handle


def _in_thread(action: Callable[[], T]) -> Future[T]:
    """If nobody waits for `action`, it is left to end or not by itself."""
    outcome: Future[T] = Future()

    def act() -> None:
        try:
            outcome.set_result(action())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=act, daemon=True).start()
    return outcome


class Group:
    """`handle` is None for a lone process outside `torch.distributed`.

    Objects of one `prefix` pair up across the ranks in the order of their first use.
    """

    _store_is_lost = False

    def __init__(
        self, handle: "dist.ProcessGroup | None", timeout: float = TIMEOUT, prefix: str = ""
    ) -> None:
        if handle is ALONE:
            handle = None
        elif handle is None and dist.is_available() and dist.is_initialized():
            handle = dist.group.WORLD
        if handle is not None and not isinstance(handle, dist.ProcessGroup):
            raise TypeError(
                f"group={handle!r} is not a process group. Pass one that this rank belongs to, "
                "or None for the default group."
            )
        self.handle, self.timeout, self._prefix = handle, timeout, prefix
        self.rank = 0 if handle is None else handle.rank()
        self.size = 1 if handle is None else handle.size()

    @cached_property
    def inner(self) -> "dist.ProcessGroup":
        """The group that PyTorch knows: `handle`, or the one that it forwards to."""
        assert self.handle is not None
        return _innermost(self.handle)

    def backend(self, device: torch.device) -> str | None:
        """The name of the backend that serves a device's tensors."""
        return None if self.handle is None else private_api.backend_name(self.inner, device)

    @cached_property
    def all_gather(self) -> StoreAllGather:
        store = self.inner.get_group_store()
        store = dist.PrefixStore(self._prefix, store) if self._prefix else store
        return StoreAllGather(store, self.rank, self.size)

    def _on_store(self, action: Callable[[], T], seconds: float) -> T:
        """A store's own calls have no deadline if its server is stopped but not dead."""
        try:
            return _in_thread(action).result(seconds + GRACE)
        except KeyboardInterrupt:
            self.all_gather.cancelled.set()
            raise
        except (dist.DistError, TimeoutError) as error:
            self._store_is_lost = True
            # Unless a launcher serves the store, the job's first rank does.
            if 0 in (ranks := dist.get_process_group_ranks(self.inner)) and dist.get_rank():
                raise RankTimeoutError([ranks.index(0)], self.timeout) from error
            raise MoECommError(
                "the process group's store does not answer. Check that the job's first rank and "
                f"its launcher are alive. The cause was {error!r}."
            ) from error

    def leave(self) -> None:
        """Spares the others their wait for this rank, if the store can still be reached."""
        if not self._store_is_lost:
            with suppress(MoECommError):
                self._on_store(self.all_gather.leave, 0)

    def catch_up(self) -> int:
        return self._on_store(self.all_gather.catch_up, self.timeout)

    def all_gather_partial(
        self, value: T, timeout: float | None = None, masked: Collection[int] | None = None
    ) -> dict[int, T] | None:
        """Gathers from the ranks that answer in time, as `StoreAllGather.call` does.

        If one rank passes `masked`, all must, though it be empty.
        """
        if self.size == 1:
            return {0: value}
        seconds, store = timeout or self.timeout, self.all_gather
        call = store.call if masked is None else partial(store.call_without, masked)
        return self._on_store(partial(call, value, seconds), seconds)

    def gather(self, value: T, timeout: float | None = None) -> list[T]:
        answers = self.all_gather_partial(value, timeout)
        if answers is None:
            raise RankTimeoutError([self.rank], self.timeout)
        if silent := [rank for rank in range(self.size) if rank not in answers]:
            raise RankTimeoutError(silent, self.timeout)
        return list(answers.values())

    def run_on_all(self, action: Callable[[], T]) -> list[T]:
        """Gathers what `action` returns. If it fails on any rank, every rank raises."""
        return self._outcomes(_outcome(action), None)

    def run_with_timeout(self, action: Callable[[], T], device: torch.device) -> list[T]:
        """`run_on_all`, for an action that waits for all ranks and has no deadline of its own.

        If it fails on one rank, the others stop waiting for theirs.
        """

        def act() -> tuple[Any, str | None]:
            with on_device(device):
                return _outcome(action)

        running, deadline = _in_thread(act), time.monotonic() + self.timeout
        while not wait([running], min(_ALARM_SECONDS, self.timeout)).done:
            if time.monotonic() >= deadline:
                late = f"NVSHMEM did not return in {self.timeout:g} s"
                return self._outcomes((None, late), GRACE)
            if self._on_store(self.all_gather.has_alarm, self.timeout):
                return self._outcomes((None, None), None)
        if running.result()[1] is not None and self.size > 1:
            self._on_store(self.all_gather.raise_alarm, self.timeout)
        return self._outcomes(running.result(), None)

    def _outcomes(self, outcome: tuple[Any, str | None], timeout: float | None) -> list[Any]:
        outcomes = self.gather(outcome, timeout)
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                raise MoECommError(f"on rank {rank}, {failure}")
        return [result for result, _ in outcomes]


def _outcome(action: Callable[[], object]) -> tuple[Any, str | None]:
    try:
        return action(), None
    except Exception as error:  # The other ranks are waiting, whatever it is.
        return None, str(error) or repr(error)
