"""The host memory in which the `tally` kernel leaves a batch's sizes."""

import ctypes
import time

import torch
from torch import Tensor

from moe_comm.exchange.streams import SPIN_SECONDS, wait_for
from moe_comm.plan import Counted
from moe_comm.shape import MAX_EXPERTS
from moe_comm.status import host_words

_TOTALS = 3  # Words in front of those of the experts.


class Tally:
    def __init__(self, device: torch.device) -> None:
        self._device, self._words = device, host_words(_TOTALS + MAX_EXPERTS, device)
        self._host = (ctypes.c_int64 * len(self._words)).from_address(self._words.data_ptr())

    def cleared(self, experts: int) -> Tensor:
        """The words for the kernel. Each is -1 until it has been written."""
        ctypes.memset(self._host, 0xFF, 8 * (_TOTALS + experts))
        return self._words

    def read(self, experts: int) -> Counted:
        """Watching the words is quicker than an event, but only an event tells of a CUDA error."""
        size, start = _TOTALS + experts, time.monotonic()
        while self._device.type == "cuda" and min(self._host[:size]) < 0:
            if time.monotonic() - start > SPIN_SECONDS:
                wait_for(torch.cuda.current_stream(self._device).record_event())
                break
        rows, tokens, largest, *counts = self._host[:size]
        return Counted(rows, tokens, largest, counts)
