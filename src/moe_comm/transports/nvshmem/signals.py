"""The flags between the ranks of a node, and the kernel that sets and awaits them (signals.h)."""

import copy
from types import ModuleType
from typing import NamedTuple, Self

import torch
from torch import Tensor

from moe_comm.formats.rows import LINE
from moe_comm.transports.base import WINDOW
from moe_comm.transports.context import RankContext
from moe_comm.transports.nvshmem.heap import FLAG_BANKS, FLAGS, HeapLayout
from moe_comm.utils.device import DeviceLimits
from moe_comm.utils.launch import NativeKernel, issue

NO_CHANNEL, DISPATCH, COMBINE = -1, 0, 1
LEFT = 2**62  # In place of a count of dropped messages.


class Barrier:
    WAIT_BANK_FREE, WAIT_READERS, WAIT_COUNTS, LEAVE = range(1, 5)  # Zero is none.


class Step(NamedTuple):
    signal: int = NO_CHANNEL
    barrier: int = 0
    wait: int = NO_CHANNEL
    tag: int = 0
    routing_lines: int = 0
    serial: Tensor | None = None
    new_serial: Tensor | None = None
    global_scale: Tensor | None = None


class Banks(NamedTuple):
    """Tables for `Rows`, which the kernel keeps pointing at a channel's current banks."""

    write: Tensor
    read: Tensor
    own_write: Tensor
    own_read: Tensor


class Signals:
    kernel: NativeKernel

    def __init__(
        self,
        native: ModuleType,
        memory: Tensor,
        peer_lines: Tensor,
        layout: HeapLayout,
        context: RankContext,
    ) -> None:
        config, record = context.config, context.status
        flags = memory[: FLAGS * config.ranks * 8].view(torch.int64).view(FLAGS, -1)
        self.flags = flags[:-2].view(2, FLAG_BANKS + 1, -1)
        self._regions, self._peer_lines = (layout.outbox, layout.inbox), peer_lines
        # Sent and received for each channel, the combines last published as read, and the
        # time of the first fatal fault.
        self.counters = peer_lines.new_zeros(6)
        self.waited_ns = peer_lines.new_zeros(2, config.ranks)
        self.silent = torch.zeros_like(peer_lines)
        self.routing_table = torch.zeros_like(peer_lines)
        # For each channel, two words of the decode kernels. Each has a line, since one is polled.
        self._decode_words = peer_lines.new_zeros(2, 2, LINE // 8)
        self.ll_words = peer_lines.new_zeros(2, 2)  # For each channel, the last two of `LLBuffer`.
        self.chain_counters = peer_lines.new_zeros(8, dtype=torch.int32)
        self.banks, channels = [], []
        for number, region in enumerate(self._regions):
            write = peer_lines + region.start // LINE
            read = torch.cat([write, write[config.rank, None]])
            self.banks.append(Banks(write, read, write[config.rank :], read[-1:]))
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
                    "outcome": self._decode_words[number, 0].data_ptr(),
                    "blocks_done": self._decode_words[number, 1].data_ptr(),
                }
            )
        common = {
            "rank": config.rank,
            "ranks": config.ranks,
            "window": WINDOW,
            "timeout_ns": int(record.timeout * 1e9),
            "zeros_line": layout.zeros.start // LINE,
            "peer_lines": peer_lines.data_ptr(),
            "released": flags[-2].data_ptr(),
            "routed": flags[-1].data_ptr(),
            "published": self.counters[4].data_ptr(),
            "failed_at": self.counters[5].data_ptr(),
            "silent": self.silent.data_ptr(),
            "routing_table": self.routing_table.data_ptr(),
            **record.reports(),
        }
        self._make = lambda limits: native.Signals(common | {"use_pdl": limits.use_pdl}, *channels)

    def on(self, limits: DeviceLimits) -> Self:
        """The same flags, with a kernel that keeps to these limits. Only such a copy can `run`."""
        other = copy.copy(self)
        other.kernel = NativeKernel(self._make(limits), limits)
        return other

    @property
    def native(self) -> object:
        return self.kernel.launcher

    def run(self, step: Step) -> None:
        issue(self.kernel, step)

    def skip_to(self, counts: Tensor) -> None:
        """Moves each channel on to its count of messages, unless it is there already."""
        for number, region in enumerate(self._regions):
            both = self.counters[2 * number : 2 * number + 2]
            both += (counts[number] - both[0]).clamp(min=0)
            bank = both[0] % region.banks * (region.bank_bytes // LINE)
            self.banks[number].write.copy_(self._peer_lines + region.start // LINE + bank)
