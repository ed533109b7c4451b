"""The pinned host memory in which the `recv_counts` kernel leaves a batch's sizes."""

import ctypes
import time
from typing import NamedTuple

import torch

from moe_comm.formats.config import MAX_EXPERTS
from moe_comm.formats.status import host_words
from moe_comm.utils.device import SPIN_SECONDS, wait_for

_TOTALS = 3  # Words in front of those of the experts.


class RecvCounts(NamedTuple):
    expert_rows: int  # The rows of the expert layout, with padding.
    tokens: int
    largest: int  # The most tokens that any rank sends.
    per_expert: tuple[int, ...]


class HostCounts:
    """Each of `words` is -1 until the kernel has written it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self.words = device, host_words(_TOTALS + MAX_EXPERTS, device).fill_(-1)
        self.largest = 0  # Of the last counts that were taken.
        self.taken = 0
        self._host = (ctypes.c_int64 * len(self.words)).from_address(self.words.data_ptr())

    def take(self, experts: int) -> RecvCounts:
        """Waits for the counts and returns them, leaving the words ready for the next call.

        Polling is quicker than an event, but only an event reports a CUDA error.
        """
        size, start = _TOTALS + experts, time.monotonic()
        while self._device.type == "cuda" and min(self._host[:size]) < 0:
            if time.monotonic() - start > SPIN_SECONDS:
                wait_for(torch.cuda.current_stream(self._device).record_event())
                break
        rows, tokens, self.largest, *counts = self._host[:size]
        ctypes.memset(self._host, 0xFF, 8 * size)
        self.taken += 1
        return RecvCounts(rows, tokens, self.largest, tuple(counts))
