"""The host barrier before each message of the collective transport, and who has failed it."""

import logging
import time

import torch

from moe_comm.cluster.barrier import HostBarrier
from moe_comm.cluster.group import GRACE, Group
from moe_comm.errors import MoECommError, RankTimeoutError
from moe_comm.formats import status, tags
from moe_comm.transports.context import RankContext
from moe_comm.utils.device import capturing


class Peers:
    """The other ranks, as the engines of one dispatcher or buffer see them."""

    def __init__(self, group: Group, context: RankContext) -> None:
        self.group, self.status = group, context.status
        self.barriers = 0  # So far, with those that the others passed while this rank was masked.
        self.silent = torch.zeros(group.size, dtype=torch.int64, device=context.device)
        self.backend = group.backend(context.device) if group.size > 1 else "nccl"
        if self.backend is None:
            raise ValueError(
                f"device={context.device} is not served by this group's backend. Use a gloo group "
                "for the CPU, and an NCCL or gloo group for GPUs."
            )
        if self.status.masking and group.size > 1 and self.backend != "gloo":
            raise ValueError(
                f"ranks cannot be masked on the collective transport over {self.backend}. Use the "
                "nvshmem transport, or a gloo group."
            )
        # Ranks that mask others have no fixed partners, and so meet in the store.
        self._barrier = None if group.size == 1 or self.status.masking else _connect(group)

    def mark_failed(self, ranks: list[int], fatal: bool) -> None:
        for rank in ranks:
            self.status.record(status.SILENT + rank, status.MASKED)
            self.silent[rank].fill_(status.MASKED)
        if ranks and fatal:
            self.status.record(status.TIMED_OUT, 1)
        self.status.raise_fatal()

    def host_barrier(self, tag: int, overflowed: bool) -> None:
        """Waits for every rank's host, so that no exchange starts that cannot end.

        `overflowed` tells them that the message's plan has left out rows on this rank.
        """
        if self.group.size == 1 or capturing(self.silent.device):
            return
        self.barriers, tag = self.barriers + 1, tag | tags.OVERFLOWED * overflowed
        if self._barrier is None:
            self._through_store(tag, self.status.timeout)
            return
        start = time.monotonic()
        # With the mark as the lowest bit, the extremes show any other tag, and else any mark.
        value = 2 * (tag % tags.OVERFLOWED) + overflowed
        if extremes := self._barrier.wait(value, self.status.timeout):
            for theirs, rank in extremes:
                self._compare(tag, rank, theirs // 2 + theirs % 2 * tags.OVERFLOWED)
            return
        waits = self.find_failure(tag, start)
        if max(waits.values()) >= self.status.timeout:  # The last rank came just too late.
            self.mark_failed([min(waits, key=waits.__getitem__)], True)
        raise MoECommError(
            "a connection between two ranks' hosts broke, though every rank is alive. Check the "
            "network between them."
        )

    def find_failure(self, tag: int | None, start: float) -> dict[int, float]:
        """Raises if a rank is missing. Otherwise returns how long each had waited since `start`.

        `tag` is None if it was an all-to-all that failed.
        """
        waited = time.monotonic() - start
        if self._barrier is not None:
            self._barrier.raise_alarm()
        return self._through_store(tag, max(self.status.timeout - waited, GRACE), waited)

    def _through_store(
        self, tag: int | None, timeout: float, waited: float = 0
    ) -> dict[int, float]:
        me, masked = self.group.rank, self.status.silent()
        fatal = tag is None or bool(tag & tags.FATAL_ON_TIMEOUT)
        skipped = masked if self.status.masking else None
        answers = self.group.all_gather_partial((tag, masked, waited), timeout, skipped)
        if answers is None and fatal:
            self.mark_failed([me], True)
        present = {rank: said for rank, said in (answers or {}).items() if me not in said[1]}
        gone = {*range(self.group.size)} - {me, *present, *masked}
        self.mark_failed(sorted(gone), fatal)
        for rank, (theirs, _, _) in present.items():
            if tag is not None and theirs is None:
                raise MoECommError(f"an all-to-all failed on rank {rank}. Its error says why.")
            if tag is not None and theirs is not None:
                self._compare(tag, rank, theirs)
        return {rank: said[2] for rank, said in present.items()}

    def _compare(self, tag: int, rank: int, theirs: int) -> None:
        (overflowed, theirs), tag = divmod(theirs, tags.OVERFLOWED), tag % tags.OVERFLOWED
        if theirs != tag:
            self.status.record(status.MISMATCH, status.mismatch_word(rank, theirs, tag))
            self.status.raise_fatal()
        if overflowed and (word := status.overflow_word(tag, rank == self.group.rank)):
            self.status.record(word, 1)

    def leave(self) -> None:
        """Tells the other ranks not to wait for this one's next message."""
        if self.group.size > 1 and not self.status.fatal_raised:
            if self._barrier is not None:
                self._barrier.raise_alarm()
            self.group.leave()

    def rejoin(self) -> None:
        if self.group.size > 1:
            self.barriers += self.group.catch_up()

    def close(self) -> None:
        if self._barrier is not None:
            self._barrier.close()


def _connect(group: Group) -> HostBarrier | None:
    try:
        return HostBarrier(group)
    except RankTimeoutError:
        raise
    except MoECommError as error:
        logging.getLogger("moe_comm").log(
            logging.INFO if group.rank else logging.WARNING,
            "the ranks' hosts cannot connect to each other, so every message waits on the process "
            "group's store, which is slow: %s. Let them reach each other's TCP ports.",
            error,
        )
        return None
