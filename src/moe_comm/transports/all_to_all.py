"""The collective transport's exchanges, and the host barrier before each message."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moe_comm.cluster.group import GRACE, Group
from moe_comm.errors import MoECommError
from moe_comm.formats import status, tags
from moe_comm.transports.context import RankContext
from moe_comm.utils.device import capturing


class Peers:
    """The other ranks, as the engines of one dispatcher or buffer see them."""

    def __init__(self, group: Group, context: RankContext) -> None:
        self.group, self.status = group, context.status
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

    def mark_failed(self, ranks: list[int], fatal: bool) -> None:
        for rank in ranks:
            self.status.record(status.SILENT + rank, status.MASKED)
            self.silent[rank].fill_(status.MASKED)
        if ranks and fatal:
            self.status.record(status.TIMED_OUT, 1)
        self.status.raise_fatal()

    def host_barrier(self, tag: int | None, timeout: float | None = None) -> None:
        """Waits for every rank's host, so that no exchange starts that cannot end.

        With no tag, it only finds out who is left after an exchange has failed.
        """
        if self.group.size == 1 or capturing(self.silent.device):
            return
        me, masked = self.group.rank, self.status.silent()
        fatal = tag is None or bool(tag & tags.FATAL_ON_TIMEOUT)
        answers = self.group.all_gather_partial((tag, masked), timeout, masked)
        if answers is None and fatal:
            self.mark_failed([me], True)
        present = {rank: said[0] for rank, said in (answers or {}).items() if me not in said[1]}
        absent = [rank for rank in range(self.group.size) if rank not in (me, *present, *masked)]
        self.mark_failed(absent, fatal)
        for rank, theirs in present.items():
            if tag is not None and theirs is None:
                raise MoECommError(f"an all-to-all failed on rank {rank}. Its error says why.")
            if tag is not None and theirs is not None and theirs != tag:
                word = ((rank + 1 << tags.BITS) + theirs << tags.BITS) + tag
                self.status.record(status.MISMATCH, word)
                self.status.raise_fatal()


class AllToAll:
    """An exchange of the rows of a matrix, under way."""

    def __init__(self, peers: Peers, rows: Tensor, sent: list[int], received: list[int]) -> None:
        self._peers, self._result, self._work = peers, rows, None
        if peers.group.size > 1:
            self._result = rows.new_empty(sum(received), rows.shape[1])
            with self._named_failure():
                self._work = dist.all_to_all_single(
                    self._result, rows, received, sent, peers.group.handle, async_op=True
                )

    @contextmanager
    def _named_failure(self) -> Iterator[None]:
        deadline = time.monotonic() + self._peers.status.timeout
        try:
            yield
        except RuntimeError as error:
            self._peers.host_barrier(None, max(deadline - time.monotonic(), GRACE))
            raise MoECommError(
                "an all-to-all failed, though every rank is alive. Check the network between "
                f"them. torch.distributed says: {error}"
            ) from error

    def wait(self) -> Tensor:
        if self._work is not None:
            with self._named_failure():
                if self._peers.backend == "nccl":
                    # Given a timeout, NCCL would block the host. The group's own bounds it.
                    self._work.wait()
                else:
                    self._work.wait(timedelta(seconds=self._peers.status.timeout))
        return self._result.view(-1)


class MaskedAllToAll:
    """`AllToAll` in pairs, over gloo. A masked rank's rows read as zeros."""

    def __init__(self, peers: Peers, rows: Tensor, sent: list[int], received: list[int]) -> None:
        self._peers, self._device, group = peers, rows.device, peers.group
        self._result = rows.new_zeros(sum(received), rows.shape[1], device="cpu")
        parts, masked = self._result.split(received), peers.status.silent()
        self._works: dict[int, list[Any] | None] = {}
        for rank, (ours, theirs) in enumerate(zip(rows.cpu().split(sent), parts, strict=True)):
            if rank == group.rank and rank not in masked:
                theirs.copy_(ours)
            elif rank not in masked and group.handle is not None:
                self._works[rank] = None
                with suppress(RuntimeError):
                    pairs = (group.handle.send, ours), (group.handle.recv, theirs)
                    self._works[rank] = [go([part], rank, 0) for go, part in pairs if len(part)]

    def _succeeds(self, works: list[Any] | None) -> bool:
        with suppress(RuntimeError):
            limit = timedelta(seconds=self._peers.status.timeout)
            return works is not None and all(work.wait(limit) for work in works)
        return False

    def wait(self) -> Tensor:
        """A rank that is lost halfway through a message takes the call with it."""
        works, self._works = self._works, {}
        lost = [rank for rank, own in works.items() if not self._succeeds(own)]
        self._peers.mark_failed(lost, True)
        return self._result.to(self._device).view(-1)
