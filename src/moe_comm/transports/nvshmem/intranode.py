"""The nvshmem transport on one node: dispatch pulls, and combine pushes."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from types import ModuleType

import torch
from torch import Tensor

from moe_comm.formats import routing
from moe_comm.formats.config import EPConfig
from moe_comm.formats.routing import RecvRouting, SendRouting
from moe_comm.formats.rows import RowFormat, Rows, Span, Terms
from moe_comm.transports.base import CombineTransfer, DispatchTransfer, Message, Transfer, Transport
from moe_comm.transports.context import RankContext
from moe_comm.transports.meter import Meter
from moe_comm.transports.nvshmem.bootstrap import Heap
from moe_comm.transports.nvshmem.copy import RowCopy, RowReduce
from moe_comm.transports.nvshmem.heap import HeapLayout, Region, within
from moe_comm.transports.nvshmem.signals import COMBINE, DISPATCH, LEFT, Barrier, Signals
from moe_comm.utils.launch import leaves
from moe_comm.utils.symbolic import same


class _Signalled(Transfer):
    """Sending only raises a flag on each peer. The rows are moved by the stages around it."""

    channel: int
    _signals: Signals
    _tag: int

    def send(self) -> None:
        self._signals.step(self._tag, signal=self.channel)

    def wait(self) -> None:
        self._signals.step(self._tag, wait=self.channel)

    def send_and_wait(self) -> None:
        self._signals.step(self._tag, signal=self.channel, wait=self.channel)


class _Pull(_Signalled, DispatchTransfer):
    channel = DISPATCH

    def __init__(self, transport: "IntranodeTransport", message: Message) -> None:
        self._signals, (form, self._tag, self._view, _) = transport.signals, message
        self.outbox, self.block = transport.outbox(form), transport.block
        self.received = transport.received

    def notify(self) -> RecvRouting:
        self._signals.step(self._tag, barrier=Barrier.WAIT_COUNTS)
        return self.received._replace(table=self._signals.banks[DISPATCH].write)

    def rows(self) -> Rows:
        maps, (data, scales, *_) = self._view.recv_maps(), self.outbox
        return Rows(data, scales, maps.tokens, self.received.table, maps.owners)


class _Push(_Signalled, CombineTransfer):
    channel = COMBINE

    def __init__(self, transport: "IntranodeTransport", message: Message) -> None:
        self._signals, (form, self._tag, view, _) = transport.signals, message
        self._signals.step(self._tag, barrier=Barrier.WAIT_BANK_FREE)
        self._inbox, maps = transport.inbox(form), view.recv_maps()
        rows = maps.tokens if message.by_slot else maps.inbox_rows
        table = self._signals.banks[COMBINE].write
        self.inboxes = Rows(self._inbox.data, self._inbox.scales, rows, table, maps.owners)

    def rows(self) -> Rows:
        return self._inbox


def _view(memory: Tensor, table: Tensor, form: RowFormat) -> Rows:
    return form.view(memory)._replace(table=table)


class HeapTransport(Transport):
    """What the nvshmem transport has in common on one node and on several."""

    name = "nvshmem"
    capturable = True

    def __init__(self, native: ModuleType, heap: Heap, zeros: Region, context: RankContext) -> None:
        self._heap, self.heap_bytes = heap, len(heap.memory)
        self.extension, self._zeros = native, heap.memory[zeros.start : zeros.end]
        self._spare = heap.memory[zeros.end :]
        self.has_launch_plans = not context.count_traffic  # The meter uses PyTorch operators.
        if context.count_traffic:
            self.meter = Meter(self.heap_bytes, context.device)

    def set_config(self, context: RankContext) -> None:
        self.context, limits = context, context.limits
        self._copy = RowCopy(self.extension, limits, self._zeros)
        # TMA pays on a few SMs. On a whole GPU, Triton's many small programs keep enough in flight.
        tma = limits.arch >= 90 and limits.sm_limited
        self._reduce = RowReduce(self.extension, limits) if tma else None

    def spare_memory(self) -> Tensor:
        return self._spare

    def copy(self, src: Rows, dst: Rows, span: Span, fan: int) -> None:
        contiguous = same(src.data.stride(-1), 1) and same(dst.data.stride(-1), 1)
        (self._copy if contiguous else super().copy)(src, dst, span, fan)

    def reduce(self, src: Rows, dst: Rows, span: Span, fan: int, terms: Terms) -> None:
        if self._reduce is not None and self._reduce.takes(src, dst, fan, terms):
            self._reduce(src, dst, span, fan, terms)
        else:
            super().reduce(src, dst, span, fan, terms)

    def close(self) -> None:
        self._heap.give_up()


class IntranodeTransport(HeapTransport):
    notifies = True

    def __init__(
        self, native: ModuleType, heap: Heap, layout: HeapLayout, context: RankContext
    ) -> None:
        """The heap's flags and zeros must be clear on every rank before any rank's first call."""
        super().__init__(native, heap, layout.zeros, context)
        self._layout, self.nodes = layout, (tuple(range(context.config.ranks)),)
        self.peer_lines = torch.tensor(heap.peer_lines, device=context.device)
        self.signals = Signals(native, heap.memory, self.peer_lines, layout, context)
        self.waited_ns, self.silent = self.signals.waited_ns, self.signals.silent
        heap.keep(self.signals)
        self.set_config(context)

    def set_config(self, context: RankContext) -> None:
        super().set_config(context)
        config, memory, layout = context.config, self._heap.memory, self._layout
        size = context.zero_copy_rows * config.hidden
        rows = memory[layout.expert_rows.start :].view(config.dtype)
        self.expert_rows = rows[:size].view(-1, config.hidden)

        # Views start from the base of the heap; the tables move them to a rank and a bank.
        outboxes, inboxes = self.signals.banks
        block_bytes = 4 * routing.block_words(config, config.round_size)
        words = memory[:block_bytes].view(torch.int32)
        self.block = SendRouting(words, outboxes.own_write)
        header_at = config.rank * routing.header_words(config)
        records_at = routing.records_start(config)
        self.received = RecvRouting(words, outboxes.read, header_at, records_at, config.fanout)
        outbox = memory[block_bytes : layout.outbox.bank_bytes]
        inbox = memory[: layout.inbox.bank_bytes]
        self.outbox: Callable[[RowFormat], Rows] = cache(partial(_view, outbox, outboxes.own_write))
        self.inbox: Callable[[RowFormat], Rows] = cache(partial(_view, inbox, inboxes.own_read))

    def holds(self, config: EPConfig, by_slot: bool) -> bool:
        return within(HeapLayout.of(config, 0, by_slot=by_slot), self._layout)

    def tensors(self) -> Iterable[Tensor]:
        return leaves((self._heap.memory, self.peer_lines, self.silent, *self.signals.banks))

    def dispatch(self, message: Message, routed: bool) -> DispatchTransfer:
        return _Pull(self, message)

    def combine(self, message: Message) -> CombineTransfer:
        return _Push(self, message)

    def push_others(self, src: Rows, dst: Rows, span: Span) -> bool:
        config = self.context.config
        if self._reduce is None or not self._reduce.takes(src, dst, config.fanout, Terms()):
            return False
        self._copy(src, dst, span, 1, config.rank)
        return True

    def wait_for_readers(self) -> None:
        self.signals.step(self.context.fatal, barrier=Barrier.WAIT_READERS)

    def rejoin(self) -> None:
        dropped = self.signals.flags[:, -1]
        self.signals.skip_to(dropped.where(dropped != LEFT, 0).amax(1))

    def leave(self) -> None:
        if not self.context.status.fatal_raised:  # Every rank sees such a fault for itself.
            self.signals.step(0, barrier=Barrier.LEAVE)
