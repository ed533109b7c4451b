"""An all-gather through the process group's key-value store, with a deadline.

A collective cannot say who is missing, and leaves its group broken when someone is. A store can.
"""

import pickle
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import torch.distributed as dist

_ABSENT = b"absent"  # In place of an answer. Whichever of the two is written first stands.
_LONGEST_PAUSE = 5e-3


class StoreAllGather:
    """A sequence of calls. Every rank makes its objects for one store in the same order."""

    def __init__(self, store: "dist.Store", rank: int, size: int) -> None:
        self._store: Any = store
        self._rank, self._size = rank, size
        self._session, self._step = "", 0
        self.cancelled = threading.Event()  # Ends a call that another thread is making.

    def _key(self, step: int, rank: int) -> str:
        return f"{self._session}/{step}/{rank}"

    def _answer(self, answer: bytes) -> bool:
        """Publishes this rank's value. Returns False if the others have given up on this rank."""
        while True:
            if not self._step:
                self._session = f"moe_comm/{self._store.add(f'moe_comm/{self._rank}', 1)}"
            if self._store.compare_set(self._key(self._step, self._rank), "", answer) == answer:
                return True
            if self._step:  # At step 0 it has missed a whole session, and joins the next.
                return False

    def call(
        self, value: object, timeout: float, skip: Collection[int] = ()
    ) -> dict[int, Any] | None:
        """Returns the values of the ranks that answer in time, or None if this one was late."""
        store, step, start = self._store, self._step, time.monotonic()
        if step >= 2:  # All have answered since, and so have read it.
            store.delete_key(self._key(step - 2, self._rank))
        in_time = self._answer(pickle.dumps(value))
        self._step += 1
        if not in_time:
            return None
        ranks = [rank for rank in range(self._size) if rank not in skip]
        keys = [self._key(step, rank) for rank in ranks]
        while keys and not store.check(keys):
            if (waited := time.monotonic() - start) >= timeout:
                said = [store.compare_set(key, "", _ABSENT) for key in keys]
                break
            if self.cancelled.wait(min(waited / 4, _LONGEST_PAUSE)):
                return None
        else:
            said = store.multi_get(keys) if keys else []
        pairs = zip(ranks, said, strict=True)
        answers = {rank: pickle.loads(answer) for rank, answer in pairs if answer != _ABSENT}
        for rank in range(self._size):
            if rank not in answers:
                store.set(f"{self._session}/skipped/{rank}", str(self._step))
        return answers

    def leave(self) -> None:
        """Spares the others their wait for this rank's next answer."""
        with suppress(dist.DistError):
            self._store.compare_set(self._key(self._step, self._rank), "", _ABSENT)

    def catch_up(self) -> None:
        """Passes over the calls that the others have made without this rank."""
        self._step = max(self._step, self._store.add(f"{self._session}/skipped/{self._rank}", 0))
