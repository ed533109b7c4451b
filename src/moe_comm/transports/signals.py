"""The state of the epoch flags, and the launches of the kernel that works them (signals.h)."""

from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from moe_comm.context import Local
from moe_comm.rows import LINE
from moe_comm.transports.base import WINDOW
from moe_comm.transports.heap import FLAGS, HeapLayout

NO_CHANNEL, DISPATCH, COMBINE = -1, 0, 1
NO_GATE, BANK_FREE, ALL_READ, ROUTED = 0, 1, 2, 3


class Banks(NamedTuple):
    """Tables for `Rows`, which the kernel keeps pointing at a channel's current banks."""

    write: Tensor
    read: Tensor
    own_write: Tensor
    own_read: Tensor


class Signals:
    def __init__(
        self,
        native: ModuleType,
        memory: Tensor,
        peer_lines: Tensor,
        layout: HeapLayout,
        local: Local,
    ) -> None:
        shape, record = local.shape, local.status
        self._target, self._held = local.target, NO_CHANNEL
        flags = memory[: FLAGS * shape.ranks * 8].view(torch.int64).view(FLAGS, -1)
        # Sent and received for each channel, then the count of combines last published as read.
        self.counters = peer_lines.new_zeros(5)
        self.waited_ns = peer_lines.new_zeros(2, shape.ranks)
        self._silent = torch.zeros_like(peer_lines)
        self.banks, channels = [], []
        for number, region in enumerate((layout.outbox, layout.inbox)):
            write, read = (peer_lines + region.start // LINE for _ in range(2))
            self.banks.append(Banks(write, read, write[shape.rank :], read[shape.rank :]))
            channels.append(
                {
                    "first_line": region.start // LINE,
                    "bank_lines": region.bank_bytes // LINE,
                    "banks": region.banks,
                    "arrived": flags[number].data_ptr(),
                    "sent": self.counters[2 * number].data_ptr(),
                    "received": self.counters[2 * number + 1].data_ptr(),
                    "write_table": write.data_ptr(),
                    "read_table": read.data_ptr(),
                    "waited": self.waited_ns[number].data_ptr(),
                }
            )
        common = {
            "rank": shape.rank,
            "ranks": shape.ranks,
            "chained": local.target.chained,
            "window": WINDOW,
            "timeout_ns": int(record.timeout * 1e9),
            "zeros_line": layout.zeros.start // LINE,
            "peer_lines": peer_lines.data_ptr(),
            "released": flags[2].data_ptr(),
            "routed": flags[3].data_ptr(),
            "published": self.counters[4].data_ptr(),
            "silent": self._silent.data_ptr(),
            **record.reports(),
        }
        self._native = native.Signals(common, *channels)

    def signal(self, channel: int) -> None:
        """The signal is held until the next `step`, so that it can share a launch with a wait."""
        assert self._held == NO_CHANNEL
        self._held = channel

    def step(self, gate: int = NO_GATE, wait: int = NO_CHANNEL) -> None:
        if self._held != NO_CHANNEL or gate != NO_GATE or wait != NO_CHANNEL:
            held, self._held = self._held, NO_CHANNEL
            self._native.step(held, gate, wait, self._target.stream())
