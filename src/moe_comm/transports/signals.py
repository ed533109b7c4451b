"""The state of the epoch flags, and the launches of the kernel that works them (signals.h)."""

from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from moe_comm.context import Local
from moe_comm.rows import LINE
from moe_comm.tape import Launch, issue
from moe_comm.transports.base import WINDOW
from moe_comm.transports.heap import FLAG_BANKS, FLAGS, HeapLayout

NO_CHANNEL, DISPATCH, COMBINE = -1, 0, 1
NO_GATE, BANK_FREE, ALL_READ, ROUTED, LEAVE = range(5)
LEFT = 2**62  # In place of a count of dropped messages.


_NOTHING = NO_CHANNEL, 0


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
        self._target, self._held = local.target, _NOTHING
        flags = memory[: FLAGS * shape.ranks * 8].view(torch.int64).view(FLAGS, -1)
        self.flags = flags[:-2].view(2, FLAG_BANKS + 1, -1)
        self._regions, self._peer_lines = (layout.outbox, layout.inbox), peer_lines
        # Sent and received for each channel, the combines last published as read, and the
        # time of the first fatal fault.
        self.counters = peer_lines.new_zeros(6)
        self.waited_ns = peer_lines.new_zeros(2, shape.ranks)
        self.silent = torch.zeros_like(peer_lines)
        self.banks, channels = [], []
        for number, region in enumerate(self._regions):
            write = peer_lines + region.start // LINE
            read = torch.cat([write, write[shape.rank, None]])
            self.banks.append(Banks(write, read, write[shape.rank :], read[-1:]))
            channels.append(
                {
                    "first_line": region.start // LINE,
                    "bank_lines": region.bank_bytes // LINE,
                    "banks": region.banks,
                    "arrived": self.flags[number].data_ptr(),
                    "dropped": self.flags[number, -1].data_ptr(),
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
            "released": flags[-2].data_ptr(),
            "routed": flags[-1].data_ptr(),
            "published": self.counters[4].data_ptr(),
            "failed_at": self.counters[5].data_ptr(),
            "silent": self.silent.data_ptr(),
            **record.reports(),
        }
        self._native = native.Signals(common, *channels)

    def signal(self, channel: int, tag: int) -> None:
        """The signal is held until the next `step`, so that it can share a launch with a wait."""
        assert self._held == _NOTHING
        self._held = channel, tag

    def step(self, tag: int = 0, gate: int = NO_GATE, wait: int = NO_CHANNEL) -> None:
        if self._held != _NOTHING or gate != NO_GATE or wait != NO_CHANNEL:
            held, self._held = self._held, _NOTHING
            issue(Launch(self._native, (*held, gate, wait, tag), ()), self._target)

    def skip_to(self, counts: Tensor) -> None:
        """Moves each channel on to its count of messages, unless it is there already."""
        for number, region in enumerate(self._regions):
            both = self.counters[2 * number : 2 * number + 2]
            both += (counts[number] - both[0]).clamp(min=0)
            bank = both[0] % region.banks * (region.bank_bytes // LINE)
            self.banks[number].write.copy_(self._peer_lines + region.start // LINE + bank)
