"""The process group, for what ranks' hosts tell each other."""

import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from functools import cached_property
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


class Group:
    """`handle` is None for a lone process outside `torch.distributed`."""

    def __init__(self, handle: "dist.ProcessGroup | None", timeout: float = TIMEOUT) -> None:
        if handle is None and dist.is_available() and dist.is_initialized():
            handle = dist.group.WORLD
        if handle is not None and not isinstance(handle, dist.ProcessGroup):
            raise TypeError(
                f"group={handle!r} is not a process group. Pass one that this rank belongs to, "
                "or None for the default group."
            )
        self.handle, self.timeout = handle, timeout
        self.rank = 0 if handle is None else handle.rank()
        self.size = 1 if handle is None else handle.size()

    def backend(self, device: torch.device) -> str | None:
        """The name of the backend that serves a device's tensors."""
        return None if self.handle is None else private_api.backend_name(self.handle, device)

    @cached_property
    def all_gather(self) -> StoreAllGather:
        assert self.handle is not None
        return StoreAllGather(self.handle.get_group_store(), self.rank, self.size)

    def all_gather_partial(
        self, value: T, timeout: float | None = None, skip: Collection[int] = ()
    ) -> dict[int, T] | None:
        """Gathers from the ranks that answer in time, as `StoreAllGather.call` does."""
        if self.size == 1:
            return {0: value}
        try:
            return self.all_gather.call(value, timeout or self.timeout, skip)
        except dist.DistError as error:
            # Unless a launcher serves the store, the job's first rank does.
            if 0 in (ranks := dist.get_process_group_ranks(self.handle)) and dist.get_rank():
                raise RankTimeoutError([ranks.index(0)], self.timeout) from error
            raise MoECommError(
                "the process group's store does not answer. Check that the job's first rank and "
                f"its launcher are alive. torch.distributed says: {error}"
            ) from error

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
        """`run_on_all`, for an action that waits for all ranks and has no deadline of its own."""
        outcome: Future[tuple[Any, str | None]] = Future()

        def act() -> None:
            with on_device(device):
                outcome.set_result(_outcome(action))

        threading.Thread(target=act, daemon=True).start()
        try:
            return self._outcomes(outcome.result(self.timeout), None)
        except TimeoutError:
            return self._outcomes((None, f"NVSHMEM did not return in {self.timeout:g} s"), GRACE)

    def _outcomes(self, outcome: tuple[Any, str | None], timeout: float | None) -> list[Any]:
        outcomes = self.gather(outcome, timeout)
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                raise MoECommError(f"on rank {rank}, {failure}")
        return [result for result, _ in outcomes]


def _outcome(action: Callable[[], object]) -> tuple[Any, str | None]:
    try:
        return action(), None
    except (RuntimeError, OSError, ImportError) as error:
        return None, str(error)
