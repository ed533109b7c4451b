"""The state of the flags between nodes, and the launches of the kernels that work them (rdma.h)."""

from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from moe_comm.context import Local
from moe_comm.parcels import Parcels, Seating
from moe_comm.rows import LINE
from moe_comm.status import GIVEN_UP
from moe_comm.tape import Launch, issue
from moe_comm.transports.base import WINDOW
from moe_comm.transports.heap import RelayLayout
from moe_comm.transports.signals import Banks
from moe_comm.transports.world import Heap

# A dispatch's parcels; a node's ranks meeting once they have written their parts of a combine to
# its relays; and the relays' sums.
DISPATCH, MEETING, COMBINE = range(3)

# An owner waits this much longer for a sum, so that its relay can first tell it who is silent.
_GRACE_SECONDS = 4.0
_ALARM = 1 << 23  # As in rdma.cu.


class _Tables(NamedTuple):
    """For each link, where each owner's rows are in the first bank, in lines from this heap."""

    dispatch: list[int]
    meeting: list[int]
    combine: list[int]

    @staticmethod
    def of(heap: Heap, layout: RelayLayout, parcels: Parcels, positions: list[int]) -> "_Tables":
        """A last entry in each is for this rank's own first slot."""
        tables, seats = _Tables([], [], []), parcels.seats
        places = [(heap.peer_lines[p % seats], p // seats) for p in positions]
        for relay, distance in (*places, (0, 0)):
            parcel = layout.dispatch.bank_bytes // parcels.slots * parcels.arrival_slot(distance)
            terms = layout.inbox.bank_bytes // parcels.nodes * distance
            sums = layout.combine.bank_bytes // parcels.slots * distance
            origin = layout.dispatch.start + parcel + layout.front_room
            tables.dispatch.append(relay + origin // LINE)
            tables.meeting.append(relay + (layout.inbox.start + terms) // LINE)
            tables.combine.append((layout.combine.start + sums) // LINE)
        return tables


class Links:
    def __init__(
        self,
        network: ModuleType,
        heap: Heap,
        layout: RelayLayout,
        parcels: Parcels,
        seating: Seating,
        local: Local,
    ) -> None:
        """The heap's `peer_lines` are those of this rank's node, by seat."""
        shape, record, memory = local.shape, local.status, heap.memory
        self._target, positions = local.target, seating.positions.tolist()
        self.seat = positions[shape.rank]
        self._mates = torch.tensor(heap.peer_lines, device=memory.device)
        new = self._mates.new_zeros
        self._firsts = self._mates.new_tensor(_Tables.of(heap, layout, parcels, positions))
        self.counters, self.silent, self._words = new(3, 2), new(shape.ranks), new(3)
        self.waited_ns, self.puts = new(2, shape.ranks), new(3, parcels.nodes)
        self.passed = memory[: 2 * shape.ranks * 8].view(torch.int64).view(2, -1)
        self.arrived = (
            memory[layout.arrived.start : layout.arrived.end].view(torch.int64).view(2, -1)
        )
        timeouts = record.timeout, record.timeout + min(record.timeout / 2, _GRACE_SECONDS)

        self.banks, links = [], []
        for link, region in enumerate((layout.dispatch, layout.inbox, layout.combine)):
            write, read = (self._firsts[link].clone() for _ in range(2))
            self.banks.append(Banks(write, read, write[-1:], read[-1:]))
            links.append(
                {
                    "bank_lines": region.bank_bytes // LINE,
                    "banks": region.banks,
                    "slot_lines": region.bank_bytes // parcels.slots // LINE,
                    "timeout_ns": int(timeouts[link == COMBINE] * 1e9),
                    "arrived": 0 if link == MEETING else self.arrived[link // 2].data_ptr(),
                    "passed": 0 if link == COMBINE else self.passed[link].data_ptr(),
                    "sent": self.counters[link, 0].data_ptr(),
                    "received": self.counters[link, 1].data_ptr(),
                    "first_table": self._firsts[link].data_ptr(),
                    "write_table": write.data_ptr(),
                    "read_table": read.data_ptr(),
                    "waited": self.waited_ns[min(link, 1)].data_ptr(),
                }
            )
        common = {
            "nodes": parcels.nodes,
            "seats": parcels.seats,
            "seat": self.seat,
            "sms": local.target.sms,
            "chained": local.target.chained,
            "window": WINDOW * shape.waves,
            "zeros_line": layout.zeros.end // LINE,
            "heap": memory.data_ptr(),
            "ranks": seating.ranks.data_ptr(),
            "mate_lines": self._mates.data_ptr(),
            "skipped": self.silent.data_ptr(),
            "culprit": self._words[0].data_ptr(),
            "failed_at": self._words[2].data_ptr(),
            "blocks_done": self._words[1].data_ptr(),
            "puts": self.puts.data_ptr(),
            **record.reports(),
        }
        self._native = network.Network(common, *links)

    def post(self, link: int, tag: int, counts: Tensor, leads: Tensor | None, stride: int) -> None:
        """Puts each other node's `counts` rows, and the `leads` bytes in front of them."""
        sizes = counts.data_ptr(), 0 if leads is None else leads.data_ptr(), stride
        issue(Launch(self._native, (True, link, tag, *sizes), (3, 4)), self._target)

    def raise_alarm(self, rank: int) -> None:
        """Sends other nodes empty messages that name the rank that was lost, or else this."""
        culprit, nothing = self._words[:1], self._mates.new_zeros(self.puts.shape[1])
        culprit.copy_(culprit.where(culprit != 0, _ALARM | GIVEN_UP << 16 | rank))
        for link in DISPATCH, COMBINE:
            self.post(link, 0, nothing, None, 0)

    def collect(self, link: int, tag: int) -> None:
        issue(Launch(self._native, (False, link, tag, 0, 0, 0), ()), self._target)
