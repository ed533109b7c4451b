"""The nvshmem transport on one node: dispatch pulls, and combine pushes."""

from collections.abc import Callable
from functools import cache, partial
from types import ModuleType

import torch
from torch import Tensor

from moe_comm import routing
from moe_comm.context import Local
from moe_comm.plan import Outgoing, Plan
from moe_comm.routing import Block, Mail
from moe_comm.rows import RowFormat, Rows, Span
from moe_comm.transports.base import CombineLeg, DispatchLeg, Transport
from moe_comm.transports.heap import HeapLayout, Region
from moe_comm.transports.meter import Meter
from moe_comm.transports.mover import Mover
from moe_comm.transports.signals import ALL_READ, BANK_FREE, COMBINE, DISPATCH, ROUTED, Signals
from moe_comm.transports.world import Heap


class _Pull(DispatchLeg):
    def __init__(self, signals: Signals, outbox: Rows, block: Block, mail: Mail) -> None:
        self._signals, self._mail = signals, mail
        self.outbox, self.block = outbox, block

    def preview(self) -> Mail:
        self._signals.step(gate=ROUTED)
        return self._mail._replace(table=self._signals.banks[DISPATCH].write)

    def send(self, outgoing: Outgoing) -> None:
        self._signals.signal(DISPATCH)

    def receive(self) -> Mail:
        self._signals.step(wait=DISPATCH)
        return self._mail

    def rows(self, plan: Plan) -> Rows:
        data, scales = self.outbox[:2]
        return Rows(data, scales, plan.incoming.tokens, self._mail.table, plan.incoming.owners)


class _Push(CombineLeg):
    def __init__(self, signals: Signals, inbox: Rows, plan: Plan) -> None:
        self._signals, self._inbox, incoming = signals, inbox, plan.incoming
        signals.step(gate=BANK_FREE)
        table = signals.banks[COMBINE].write
        self.inboxes = Rows(inbox.data, inbox.scales, incoming.inbox_rows, table, incoming.owners)

    def send(self) -> None:
        self._signals.signal(COMBINE)

    def receive(self) -> Rows:
        self._signals.step(wait=COMBINE)
        return self._inbox


def _view(memory: Tensor, table: Tensor, form: RowFormat) -> Rows:
    return form.view(memory)._replace(table=table)


class HeapTransport(Transport):
    """What the nvshmem transport has in common on one node and on several."""

    name = "nvshmem"
    capturable = True

    def __init__(self, native: ModuleType, heap: Heap, zeros: Region, local: Local) -> None:
        self._heap, self.local, self.heap_bytes = heap, local, len(heap.memory)
        self._mover = Mover(native, local.target, heap.memory[zeros.start :])
        if local.count_traffic:
            self.meter = Meter(self.heap_bytes, local.device)

    def move(self, src: Rows, dst: Rows, span: Span, fan: int) -> None:
        if src.data.stride(-1) == dst.data.stride(-1) == 1:
            self._mover(src, dst, span, fan)
        else:
            self.local.kernels.permute(src, dst, span, fan, self.local.target)

    def close(self) -> None:
        self._heap.give_up()


class NvshmemTransport(HeapTransport):
    def __init__(self, native: ModuleType, heap: Heap, layout: HeapLayout, local: Local) -> None:
        """The heap's flags and zeros must be clear on every rank before any rank's first call."""
        super().__init__(native, heap, layout.zeros, local)
        shape, memory = local.shape, heap.memory
        self.nodes = (tuple(range(shape.ranks)),)
        self.peer_lines = torch.tensor(heap.peer_lines, device=memory.device)
        self._signals = Signals(native, memory, self.peer_lines, layout, local)
        self.waited_ns = self._signals.waited_ns
        size = local.zero_copy_rows * shape.hidden
        rows = memory[layout.expert_rows.start :].view(shape.dtype)
        self.expert_rows = rows[:size].view(-1, shape.hidden)

        # Views start from the base of the heap; the tables move them to a rank and a bank.
        outboxes, inboxes = self._signals.banks
        words = memory[: layout.block_bytes].view(torch.int32)
        self._block = Block(words, outboxes.own_write)
        header_at = shape.rank * routing.header_words(shape)
        records_at = routing.records_start(shape)
        self._mail = Mail(words, outboxes.read, header_at, records_at, shape.fanout)
        outbox = memory[layout.block_bytes : layout.outbox.bank_bytes]
        inbox = memory[: layout.inbox.bank_bytes]
        self._outbox: Callable[[RowFormat], Rows] = cache(
            partial(_view, outbox, outboxes.own_write)
        )
        self._inbox: Callable[[RowFormat], Rows] = cache(partial(_view, inbox, inboxes.own_read))

    def dispatch_leg(
        self, form: RowFormat, tokens: int, round_: int, fixed: bool, plan: Plan | None
    ) -> DispatchLeg:
        return _Pull(self._signals, self._outbox(form), self._block, self._mail)

    def combine_leg(self, form: RowFormat, plan: Plan, round_: int) -> CombineLeg:
        return _Push(self._signals, self._inbox(form), plan)

    def flush(self) -> None:
        self._signals.step()

    def await_readers(self) -> None:
        self._signals.step(gate=ALL_READ)
