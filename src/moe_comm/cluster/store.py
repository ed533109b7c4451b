"""An all-gather through the process group's key-value store, with a deadline.

A collective cannot say who is missing, and leaves its group broken when someone is. A store can.

Each rank writes its answer under a key of its own. The last to arrive puts all of them under one
key, which the others wait for. So the store's work grows with the ranks, and not with their square.
"""

import pickle
import threading
import time
import zlib
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import torch.distributed as dist

_ABSENT = b"absent"  # In place of an answer. Whichever of the two is written first stands.
# Seconds between polls, for each rank of the group: together they make from 10,000 requests a
# second, at first, down to 1,000.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 100e-6, 1e-3
_CLOSING = 1.0  # Seconds for one rank to mark the absent, before the others do so themselves.


def _pack(answers: list[bytes]) -> bytes:
    """Ranks mostly give the same answer, so each distinct one is stored and unpickled once."""
    distinct = {answer: number for number, answer in enumerate(dict.fromkeys(answers))}
    return zlib.compress(pickle.dumps(([*distinct], [distinct[answer] for answer in answers])))


def _unpack(packed: bytes) -> dict[int, Any]:
    distinct, numbers = pickle.loads(zlib.decompress(packed))
    values = {at: pickle.loads(answer) for at, answer in enumerate(distinct) if answer != _ABSENT}
    return {rank: values[number] for rank, number in enumerate(numbers) if number in values}


class StoreAllGather:
    """A sequence of calls. Every rank makes its objects for one store in the same order.

    A call that all ranks answer leaves no key behind. Each rank has one counter, of its objects.
    """

    def __init__(self, store: "dist.Store", rank: int, size: int) -> None:
        self._store: Any = store
        self._rank, self._size = rank, size
        self._session, self._step = "", 0
        self.cancelled = threading.Event()  # Ends a call that another thread is making.

    def _key(self, step: int, name: int | str) -> str:
        return f"{self._session}/{step}/{name}"

    def _answer(self, answer: bytes) -> bool:
        """Publishes this rank's value. Returns False if the others have given up on this rank."""
        while True:
            if not self._step:
                self._session = f"moe_comm/{self._store.add(f'moe_comm/{self._rank}', 1)}"
            if self._store.compare_set(self._key(self._step, self._rank), "", answer) == answer:
                return True
            if self._step:  # At step 0 it has missed a whole session, and joins the next.
                return False

    def _wait(self, keys: list[str], timeout: float) -> bool:
        """Whether the keys were there before the timeout, and before the call was cancelled."""
        start = time.monotonic()
        while not self._store.check(keys):
            waited = time.monotonic() - start
            pause = min(max(waited / 4, _SHORTEST_PAUSE * self._size), _LONGEST_PAUSE * self._size)
            if waited >= timeout or self.cancelled.wait(min(pause, timeout - waited)):
                return False
        return True

    def _arrive(self, step: int) -> None:
        if self._store.add(self._key(step, "arrived"), 1) == self._size:
            keys = [self._key(step, rank) for rank in range(self._size)]
            self._store.compare_set(self._key(step, "all"), "", _pack(self._store.multi_get(keys)))

    def call(self, value: object, timeout: float) -> dict[int, Any] | None:
        """Returns the values of the ranks that answer in time, or None if this one was late."""
        store, step, in_time = self._store, self._step, self._answer(pickle.dumps(value))
        self._step += 1
        if not in_time:
            return None
        self._arrive(step)
        if not self._wait([result := self._key(step, "all")], timeout):
            if self.cancelled.is_set():
                return None
            if store.add(self._key(step, "late"), 1) == 1 or not self._wait([result], _CLOSING):
                keys = (self._key(step, rank) for rank in range(self._size))
                store.compare_set(
                    result, "", _pack([store.compare_set(k, "", _ABSENT) for k in keys])
                )
        answers = _unpack(store.get(result))
        if len(answers) == self._size:
            store.delete_key(self._key(step, self._rank))
            if store.add(self._key(step, "read"), 1) == self._size:
                for name in "arrived", "late", "all", "read", "alarm":
                    store.delete_key(self._key(step, name))
        return answers

    def call_without(
        self, masked: Collection[int], value: object, timeout: float
    ) -> dict[int, Any] | None:
        """`call`, for ranks that mask others. They may differ on whom, so each reads every key."""
        store, step = self._store, self._step
        if step >= 2:  # All have answered since, and so have read it.
            store.delete_key(self._key(step - 2, self._rank))
        in_time = self._answer(pickle.dumps(value))
        self._step += 1
        if not in_time:
            return None
        ranks = [rank for rank in range(self._size) if rank not in masked]
        keys = [self._key(step, rank) for rank in ranks]
        if keys and self._wait(keys, timeout):
            said = store.multi_get(keys)
        elif self.cancelled.is_set():
            return None
        else:
            said = [store.compare_set(key, "", _ABSENT) for key in keys]
        pairs = zip(ranks, said, strict=True)
        answers = {rank: pickle.loads(answer) for rank, answer in pairs if answer != _ABSENT}
        for rank in range(self._size):
            if rank not in answers:
                store.set(f"{self._session}/skipped/{rank}", str(self._step))
        return answers

    def raise_alarm(self) -> None:
        """Tells the ranks that look for it that this one will report a failure in the next call."""
        self._store.set(self._key(self._step, "alarm"), "")

    def has_alarm(self) -> bool:
        return bool(self._store.check([self._key(self._step, "alarm")]))

    def leave(self) -> None:
        """Spares the others their wait for this rank's next answer."""
        with suppress(dist.DistError):
            if not self._store.check([key := self._key(self._step, self._rank)]):
                self._store.compare_set(key, "", _ABSENT)
                self._arrive(self._step)

    def catch_up(self) -> int:
        """Passes over the calls that others have made without this rank, and returns how many."""
        theirs: int = self._store.add(f"{self._session}/skipped/{self._rank}", 0)
        missed = max(theirs - self._step, 0)
        self._step += missed
        return missed
