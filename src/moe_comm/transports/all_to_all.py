"""The collective transport's exchanges."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from moe_comm.cluster.group import P2P_TAG
from moe_comm.errors import MoECommError
from moe_comm.transports.peers import Peers
from moe_comm.utils.device import capturing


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
            if capturing(rows.device):  # The caller may wait in another graph, where NCCL cannot.
                self.wait()
                self._work = None

    @contextmanager
    def _named_failure(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        except RuntimeError as error:
            self._peers.find_failure(None, start)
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
        self._parts, masked = self._result.split(received), peers.status.silent()
        self._works: dict[int, list[Any] | None] = {}
        sides = zip(rows.cpu().split(sent), self._parts, strict=True)
        for rank, (ours, theirs) in enumerate(sides):
            if rank == group.rank and rank not in masked:
                theirs.copy_(ours)
            elif rank not in masked and group.handle is not None:
                self._works[rank] = None
                with suppress(RuntimeError):
                    pairs = (group.handle.send, ours), (group.handle.recv, theirs)
                    self._works[rank] = [
                        go([part], rank, P2P_TAG) for go, part in pairs if len(part)
                    ]

    def _succeeds(self, works: list[Any] | None) -> bool:
        with suppress(RuntimeError):
            limit = timedelta(seconds=self._peers.status.timeout)
            return works is not None and all(work.wait(limit) for work in works)
        return False

    def wait(self) -> Tensor:
        """Masks a rank that has died halfway through the message.

        One that stalls there takes the call with it, since gloo's timeout ends every connection.
        """
        works, self._works, start = self._works, {}, time.monotonic()
        lost = [rank for rank, own in works.items() if not self._succeeds(own)]
        for rank in lost:
            self._parts[rank].zero_()
        self._peers.mark_failed(lost, time.monotonic() - start >= self._peers.status.timeout)
        return self._result.to(self._device).view(-1)
