"""The flags between nodes, and the kernels that put and await messages (rdma.h)."""

import copy
from types import ModuleType
from typing import NamedTuple, Self

import torch
from torch import Tensor

from moe_comm.formats import routing
from moe_comm.formats.config import ceil_div
from moe_comm.formats.node_message import NodeMessageLayout, RankMap
from moe_comm.formats.rows import LINE, row_room
from moe_comm.formats.status import MASKED
from moe_comm.transports.base import WINDOW, Stamp
from moe_comm.transports.context import RankContext
from moe_comm.transports.nvshmem.bootstrap import Heap
from moe_comm.transports.nvshmem.heap import RelayLayout
from moe_comm.transports.nvshmem.signals import Banks
from moe_comm.utils.device import DeviceLimits
from moe_comm.utils.launch import NativeKernel, issue

# The channels: a dispatch's node messages; the barrier after a node's ranks have written their
# parts of a combine to its relays; and the relays' sums.
DISPATCH, NODE_BARRIER, COMBINE = range(3)

# An owner waits this much longer for a sum, so that its relay can first name a failed rank.
_GRACE_SECONDS = 4.0
_ALARM = 1 << 23  # As in rdma.cu.
# Blocks that rewrite messages, beside the one that waits: the most, and the bytes for each.
_REWRITERS, _REWRITER_BYTES = 15, 2**17


class RdmaStep(NamedTuple):
    put: bool
    wait: bool
    channel: int
    tag: int
    serial: Tensor | None = None
    new_serial: Tensor | None = None
    global_scale: Tensor | None = None
    counts: Tensor | None = None
    header_bytes: Tensor | None = None
    row_bytes: int = 0
    head_words: int = 0
    record_words: int = 0


class _Tables(NamedTuple):
    """For each channel, where each owner's rows are in the first bank, in lines from this heap."""

    dispatch: list[int]
    node_barrier: list[int]
    combine: list[int]
    sent: list[int]  # The dispatch's slot that is put to each rank's node.

    @staticmethod
    def of(
        heap: Heap, layout: RelayLayout, messages: NodeMessageLayout, positions: list[int]
    ) -> "_Tables":
        """A last entry in each is for this rank's own first slot."""
        tables, node_size = _Tables([], [], [], []), messages.node_size
        places = [(heap.peer_lines[p % node_size], p // node_size) for p in positions]
        origin = (layout.dispatch.start + layout.front_room) // LINE
        slot = layout.dispatch.bank_bytes // messages.slots // LINE
        for relay, distance in (*places, (0, 0)):
            terms = layout.inbox.bank_bytes // messages.nodes * distance
            sums = layout.combine.bank_bytes // messages.slots * distance
            tables.dispatch.append(relay + origin + slot * messages.arrival_slot(distance))
            tables.sent.append(origin + slot * distance)
            tables.node_barrier.append(relay + (layout.inbox.start + terms) // LINE)
            tables.combine.append((layout.combine.start + sums) // LINE)
        return tables


def _rewriters(messages: NodeMessageLayout, context: RankContext) -> int:
    """They hold SMs while they wait, so they must leave most to any ranks that share the GPU."""
    arriving = (messages.nodes - 1) * context.config.round_size * row_room(context.config)
    room = min(context.limits.sms - 1, (context.own_sms or 0) // 8, _REWRITERS)
    return max(min(ceil_div(arriving, _REWRITER_BYTES), room), 1)


class RdmaChannels:
    kernel: NativeKernel

    def __init__(
        self,
        network: ModuleType,
        heap: Heap,
        layout: RelayLayout,
        messages: NodeMessageLayout,
        rank_map: RankMap,
        context: RankContext,
    ) -> None:
        """The heap's `peer_lines` are those of this rank's node, by local rank."""
        config, record, memory = context.config, context.status, heap.memory
        positions = rank_map.positions.tolist()
        self.local_rank = positions[config.rank]
        self._node_peers = torch.tensor(heap.peer_lines, device=memory.device)
        relays = rank_map.ranks[self.local_rank :: messages.node_size].tolist()
        self._pes = rank_map.ranks.new_tensor([heap.pes[rank] for rank in relays])
        new = self._node_peers.new_zeros
        self._firsts = self._node_peers.new_tensor(_Tables.of(heap, layout, messages, positions))
        self.counters, self.silent, self._words = new(3, 2), new(config.ranks), new(3)
        self.waited_ns, self.puts = new(2, config.ranks), new(3, messages.nodes)
        rewriters = self.rewriters = _rewriters(messages, context)
        self._rewrites, self.rewritten = new(messages.nodes, 1 + rewriters), new(1)
        self.passed = memory[: 2 * config.ranks * 8].view(torch.int64).view(2, -1)
        flags = memory[layout.arrived.start : layout.arrived.end].view(torch.int64)
        self.arrived = flags.view(2, -1)
        timeouts = record.timeout, record.timeout + min(record.timeout / 2, _GRACE_SECONDS)

        self.banks, channels = [], []
        for channel, region in enumerate((layout.dispatch, layout.inbox, layout.combine)):
            firsts = self._firsts[-1 if channel == DISPATCH else channel], self._firsts[channel]
            write, read = (first.clone() for first in firsts)
            self.banks.append(Banks(write, read, write[-1:], read[-1:]))
            channels.append(
                {
                    "bank_lines": region.bank_bytes // LINE,
                    "banks": region.banks,
                    "slot_lines": region.bank_bytes // messages.slots // LINE,
                    "timeout_ns": int(timeouts[channel == COMBINE] * 1e9),
                    "arrived": self.arrived[channel // 2].data_ptr() * (channel != NODE_BARRIER),
                    "passed": 0 if channel == COMBINE else self.passed[channel].data_ptr(),
                    "sent": self.counters[channel, 0].data_ptr(),
                    "received": self.counters[channel, 1].data_ptr(),
                    "first_written": firsts[0].data_ptr(),
                    "first_read": firsts[1].data_ptr(),
                    "write_table": write.data_ptr(),
                    "read_table": read.data_ptr(),
                    "waited": self.waited_ns[min(channel, 1)].data_ptr(),
                }
            )
        common = {
            "nodes": messages.nodes,
            "node_size": messages.node_size,
            "local_rank": self.local_rank,
            "window": WINDOW * config.pipeline_depth,
            "zeros_line": layout.zeros.end // LINE,
            "heap": memory.data_ptr(),
            "ranks": rank_map.ranks.data_ptr(),
            "pes": self._pes.data_ptr(),
            "peer_lines": self._node_peers.data_ptr(),
            "skipped": self.silent.data_ptr(),
            "failed_rank": self._words[0].data_ptr(),
            "failed_at": self._words[2].data_ptr(),
            "blocks_done": self._words[1].data_ptr(),
            "puts": self.puts.data_ptr(),
            "rewriters": rewriters,
            "front_room": layout.front_room,
            "rewrites": self._rewrites.data_ptr(),
            "rewritten": self.rewritten.data_ptr(),
            **record.reports(),
        }
        self._make = lambda more: network.Network(common | more, *channels)

    def on(self, limits: DeviceLimits) -> Self:
        """The same flags, with kernels that keep to these limits. Only such a copy can launch."""
        other, launches = copy.copy(self), {"sms": limits.sms, "use_pdl": limits.use_pdl}
        other.kernel = NativeKernel(self._make(launches), limits)
        return other

    def put_signal(
        self,
        channel: int,
        stamp: Stamp,
        counts: Tensor,
        header_bytes: Tensor | None,
        stride: int,
        wait: bool,
    ) -> None:
        """Puts each other node's `counts` rows, and the `header_bytes` in front of them.

        With `wait`, the same launch then does what `wait_signal` does.
        """
        issue(self.kernel, RdmaStep(True, wait, channel, *stamp, counts, header_bytes, stride))

    def raise_alarm(self, rank: int) -> None:
        """Tells the other nodes which rank has failed: one that was lost, or else `rank`."""
        failed_rank, nothing = self._words[:1], self._node_peers.new_zeros(self.puts.shape[1])
        failed_rank.copy_(failed_rank.where(failed_rank != 0, _ALARM | MASKED << 16 | rank))
        for channel in DISPATCH, COMBINE:
            self.put_signal(channel, Stamp(0), nothing, None, 0, False)

    def wait_and_rewrite(
        self, stamp: Stamp, counts: Tensor | None, stride: int, messages: NodeMessageLayout
    ) -> None:
        """`wait_signal` for a dispatch, which rewrites each message before it passes it on.

        `counts` are the messages' rows. Without them each has routing, whose head gives its size.
        """
        sizes = stride, messages.head_words, routing.record_words(messages.config)
        issue(self.kernel, RdmaStep(False, True, DISPATCH, *stamp, counts, None, *sizes))

    def wait_signal(self, channel: int, stamp: Stamp) -> None:
        issue(self.kernel, RdmaStep(False, True, channel, *stamp))
