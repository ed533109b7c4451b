"""The nvshmem transport on one node: dispatch pulls, and combine pushes."""

from collections.abc import Callable
from functools import cache, partial
from types import ModuleType

import torch
from torch import Tensor

from moe_comm import routing, tags
from moe_comm.context import Local
from moe_comm.plan import Incoming, Outgoing, Plan
from moe_comm.routing import Block, Mail
from moe_comm.rows import RowFormat, Rows, Span, Terms
from moe_comm.shape import Shape
from moe_comm.transports.base import CombineLeg, DispatchLeg, Message, Transport
from moe_comm.transports.heap import HeapLayout, Region, within
from moe_comm.transports.meter import Meter
from moe_comm.transports.mover import Adder, Mover
from moe_comm.transports.signals import (
    ALL_READ,
    BANK_FREE,
    COMBINE,
    DISPATCH,
    LEAVE,
    LEFT,
    ROUTED,
    Signals,
)
from moe_comm.transports.world import Heap


class _Pull(DispatchLeg):
    def __init__(self, signals: Signals, tag: int, outbox: Rows, block: Block, mail: Mail) -> None:
        self._signals, self._tag, self._mail = signals, tag, mail
        self.outbox, self.block = outbox, block

    def preview(self) -> Mail:
        self._signals.step(self._tag, gate=ROUTED)
        return self._mail._replace(table=self._signals.banks[DISPATCH].write)

    def send(self, outgoing: Outgoing) -> None:
        self._signals.signal(DISPATCH, self._tag)

    def receive(self) -> Mail:
        self._signals.step(self._tag, wait=DISPATCH)
        return self._mail

    def rows(self, plan: Plan) -> Rows:
        data, scales = self.outbox[:2]
        return Rows(data, scales, plan.incoming.tokens, self._mail.table, plan.incoming.owners)


class _Push(CombineLeg):
    def __init__(self, signals: Signals, tag: int, inbox: Rows, incoming: Incoming) -> None:
        self._signals, self._tag, self._inbox = signals, tag, inbox
        signals.step(tag, gate=BANK_FREE)
        rows = incoming.tokens if tag & tags.BY_SLOT else incoming.inbox_rows
        table = signals.banks[COMBINE].write
        self.inboxes = Rows(inbox.data, inbox.scales, rows, table, incoming.owners)

    def send(self) -> None:
        self._signals.signal(COMBINE, self._tag)

    def receive(self) -> Rows:
        self._signals.step(self._tag, wait=COMBINE)
        return self._inbox


def _view(memory: Tensor, table: Tensor, form: RowFormat) -> Rows:
    return form.view(memory)._replace(table=table)


class HeapTransport(Transport):
    """What the nvshmem transport has in common on one node and on several."""

    name = "nvshmem"
    capturable = True

    def __init__(self, native: ModuleType, heap: Heap, zeros: Region, local: Local) -> None:
        self._heap, self.heap_bytes = heap, len(heap.memory)
        self._extension, self._zeros = native, heap.memory[zeros.start : zeros.end]
        self._spare = heap.memory[zeros.end :]
        if local.count_traffic:
            self.meter = Meter(self.heap_bytes, local.device)
        elif local.device.type == "cuda":
            self.native = native

    def take_shape(self, local: Local) -> None:
        self.local, self._mover = local, Mover(self._extension, local.target, self._zeros)
        # On a whole GPU, Triton's many small programs keep enough in flight.
        bulk = local.device.type == "cuda" and local.target.arch >= 90 and local.target.bounded
        self._adder = Adder(self._extension, local.target) if bulk else None

    def spare_memory(self) -> Tensor:
        return self._spare

    def move(self, src: Rows, dst: Rows, span: Span, fan: int) -> None:
        if src.data.stride(-1) == dst.data.stride(-1) == 1:
            self._mover(src, dst, span, fan)
        else:
            self.local.kernels.permute(src, dst, span, fan, self.local.target)

    def add(self, src: Rows, dst: Rows, span: Span, fan: int, terms: Terms) -> None:
        if self._adder is not None and self._adder.takes(src, dst, fan, terms):
            self._adder(src, dst, span, fan, terms)
        else:
            super().add(src, dst, span, fan, terms)

    def close(self) -> None:
        self._heap.give_up()


class NvshmemTransport(HeapTransport):
    plain_legs = True

    def __init__(self, native: ModuleType, heap: Heap, layout: HeapLayout, local: Local) -> None:
        """The heap's flags and zeros must be clear on every rank before any rank's first call."""
        super().__init__(native, heap, layout.zeros, local)
        self._layout, self.nodes = layout, (tuple(range(local.shape.ranks)),)
        self.peer_lines = torch.tensor(heap.peer_lines, device=local.device)
        self.signals = Signals(native, heap.memory, self.peer_lines, layout, local)
        self.waited_ns, self.silent = self.signals.waited_ns, self.signals.silent
        heap.keep(self.signals)
        self.take_shape(local)

    def take_shape(self, local: Local) -> None:
        super().take_shape(local)
        shape, memory, layout = local.shape, self._heap.memory, self._layout
        size = local.zero_copy_rows * shape.hidden
        rows = memory[layout.expert_rows.start :].view(shape.dtype)
        self.expert_rows = rows[:size].view(-1, shape.hidden)

        # Views start from the base of the heap; the tables move them to a rank and a bank.
        outboxes, inboxes = self.signals.banks
        block_bytes = 4 * routing.block_words(shape, shape.round_size)
        words = memory[:block_bytes].view(torch.int32)
        self._block = Block(words, outboxes.own_write)
        header_at = shape.rank * routing.header_words(shape)
        records_at = routing.records_start(shape)
        self._mail = Mail(words, outboxes.read, header_at, records_at, shape.fanout)
        outbox = memory[block_bytes : layout.outbox.bank_bytes]
        inbox = memory[: layout.inbox.bank_bytes]
        self._outbox: Callable[[RowFormat], Rows] = cache(
            partial(_view, outbox, outboxes.own_write)
        )
        self._inbox: Callable[[RowFormat], Rows] = cache(partial(_view, inbox, inboxes.own_read))

    def holds(self, shape: Shape, by_slot: bool) -> bool:
        return within(HeapLayout.of(shape, 0, by_slot=by_slot), self._layout)

    def dispatch_leg(self, message: Message, tokens: int, routed: bool) -> DispatchLeg:
        outbox = self._outbox(message.form)
        return _Pull(self.signals, message.tag, outbox, self._block, self._mail)

    def combine_leg(self, message: Message) -> CombineLeg:
        assert message.plan is not None
        return _Push(self.signals, message.tag, self._inbox(message.form), message.plan.incoming)

    def push_others(self, src: Rows, dst: Rows, span: Span) -> bool:
        shape = self.local.shape
        if self._adder is None or not self._adder.takes(src, dst, shape.fanout, Terms()):
            return False
        self._mover(src, dst, span, 1, shape.rank)
        return True

    def flush(self) -> None:
        self.signals.step()

    def await_readers(self) -> None:
        self.signals.step(self.local.vital, gate=ALL_READ)

    def rejoin(self) -> None:
        dropped = self.signals.flags[:, -1]
        self.signals.skip_to(dropped.where(dropped != LEFT, 0).amax(1))

    def leave(self) -> None:
        if not self.local.status.fatal_raised:  # Every rank sees such a fault for itself.
            self.signals.step()
            self.signals.step(gate=LEAVE)
