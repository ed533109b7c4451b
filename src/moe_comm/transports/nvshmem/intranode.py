"""The nvshmem transport on one node: dispatch pulls, and combine pushes."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cache, partial
from types import ModuleType

import torch
from torch import Tensor

from moe_comm.formats import routing
from moe_comm.formats.config import EPConfig
from moe_comm.formats.ll import LLLayout
from moe_comm.formats.routing import RecvRouting, SendRouting
from moe_comm.formats.rows import RowFormat, Rows, Span, Terms
from moe_comm.transports.base import CombineTransfer, DispatchTransfer, Message, Transfer, Transport
from moe_comm.transports.context import RankContext
from moe_comm.transports.meter import Meter
from moe_comm.transports.nvshmem.bootstrap import Heap
from moe_comm.transports.nvshmem.chain import ChainKernel, has_room_for_chains
from moe_comm.transports.nvshmem.copy import RowCopy, RowReduce
from moe_comm.transports.nvshmem.decode import DecodeKernels
from moe_comm.transports.nvshmem.gemm_signals import PushFinishedKernel
from moe_comm.transports.nvshmem.heap import HeapLayout, Region, within
from moe_comm.transports.nvshmem.ll import LLKernels
from moe_comm.transports.nvshmem.signals import (
    COMBINE,
    DISPATCH,
    LEFT,
    NO_CHANNEL,
    Barrier,
    Signals,
    Step,
)
from moe_comm.utils.device import MANY_SMS
from moe_comm.utils.launch import leaves
from moe_comm.utils.symbolic import same


class Signalled(Transfer):
    """Sending only raises a flag on each peer. The rows are moved by the stages around it."""

    channel: int
    barrier_kind: int

    def __init__(self, transport: "IntranodeTransport", message: Message, routed: bool) -> None:
        self._signals, (tag, *words) = transport.signals, message.stamp(routed)
        self._step = Step(NO_CHANNEL, 0, NO_CHANNEL, tag, transport.routing_lines, *words)

    def step(self, signal: bool, wait: bool) -> Step:
        out, back = (self.channel if wanted else NO_CHANNEL for wanted in (signal, wait))
        return self._step._replace(signal=out, wait=back)

    def barrier(self) -> None:
        self._signals.run(self._step._replace(barrier=self.barrier_kind))

    def send(self) -> None:
        self._signals.run(self.step(True, False))

    def wait(self) -> None:
        self._signals.run(self.step(False, True))

    def send_and_wait(self) -> None:
        self._signals.run(self.step(True, True))


class _Pull(Signalled, DispatchTransfer):
    channel, barrier_kind = DISPATCH, Barrier.WAIT_COUNTS

    def __init__(self, transport: "IntranodeTransport", message: Message, routed: bool) -> None:
        super().__init__(transport, message, routed)
        self.outbox, self.block = transport.outbox(message.form), transport.block
        self.received, self._view = transport.received, message.view

    def notify(self) -> RecvRouting:
        self.barrier()
        return self.received

    def rows(self) -> Rows:
        maps, (data, scales, *_) = self._view.recv_maps(), self.outbox
        return Rows(data, scales, maps.tokens, self._signals.banks[DISPATCH].read, maps.owners)


class _Push(Signalled, CombineTransfer):
    channel, barrier_kind = COMBINE, Barrier.WAIT_BANK_FREE

    def __init__(self, transport: "IntranodeTransport", message: Message) -> None:
        super().__init__(transport, message, False)
        self._inbox, maps = transport.inbox(message.form), message.view.recv_maps()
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
        self._draws = torch.zeros(1, dtype=torch.int32, device=context.device)  # As in copy.h.
        self.has_launch_plans = not context.count_traffic  # The meter uses PyTorch operators.
        if context.count_traffic:
            self.meter = Meter(self.heap_bytes, context.device)

    def set_config(self, context: RankContext) -> None:
        self.context, limits = context, context.limits
        self._copy = RowCopy(self.extension, limits, self._zeros, self._draws)
        # TMA pays on a few SMs. On a whole GPU, Triton's many small programs keep enough in flight.
        tma = limits.arch >= 90 and (limits.sm_limited or limits.sms < MANY_SMS)
        self._reduce = RowReduce(self.extension, limits, self._draws) if tma else None

    def tensors(self) -> Iterable[Tensor]:
        return self._heap.memory, self._draws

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
    notifies = has_barriers = True

    def __init__(
        self, native: ModuleType, heap: Heap, layout: HeapLayout, context: RankContext
    ) -> None:
        """The heap's flags and zeros must be clear on every rank before any rank's first call."""
        super().__init__(native, heap, layout.zeros, context)
        self._layout, self.nodes = layout, (tuple(range(context.config.ranks)),)
        self.peer_lines = torch.tensor(heap.peer_lines, device=context.device)
        self.signals = Signals(native, heap.memory, self.peer_lines, layout, context)
        self.waited_ns, self.silent = self.signals.waited_ns, self.signals.silent
        self._stream = context.limits.stream
        self.set_config(context)

    def set_config(self, context: RankContext) -> None:
        super().set_config(context)
        self.signals = self.signals.on(context.limits)
        config, memory, layout = context.config, self._heap.memory, self._layout
        size = context.zero_copy_rows * config.hidden
        rows = memory[layout.expert_rows.start :].view(config.dtype)
        self.expert_rows = rows[:size].view(-1, config.hidden)

        # Views start from the base of the heap; the tables move them to a rank and a bank.
        outboxes, inboxes = self.signals.banks
        room = routing.pushed_words(config)
        block_bytes, self.routing_lines = 4 * config.ranks * room, room // routing.LINE_WORDS
        words = memory[:block_bytes].view(torch.int32)
        self.block = SendRouting(words[config.rank * room :], outboxes.write)
        table, records_at = self.signals.routing_table, self.block.records_at(config)
        self.received = RecvRouting(words, table, 0, records_at, config.fanout)
        self._chain: ChainKernel | None = None
        if self.has_launch_plans and has_room_for_chains(context):
            self._chain = ChainKernel(self.extension, self.signals, context.limits)
        self.chains = self._chain is not None
        self.decode: DecodeKernels | None = None
        self.ll: LLKernels | None = None
        if context.decodes:
            where = self.signals, self.received, self._zeros
            self.decode = DecodeKernels(self.extension, *where, context)
        cells = layout.ll_dispatch, layout.ll_combine
        if context.ll_tokens >= 0 and within(LLLayout.of(config).bank_bytes, cells):
            self.ll = LLKernels(self.extension, self.signals, memory, cells, context)
        outbox = memory[block_bytes : layout.outbox.bank_bytes]
        inbox = memory[: layout.inbox.bank_bytes]
        self.outbox: Callable[[RowFormat], Rows] = cache(partial(_view, outbox, outboxes.own_write))
        self.inbox: Callable[[RowFormat], Rows] = cache(partial(_view, inbox, inboxes.own_read))

    def holds(self, config: EPConfig, by_slot: bool) -> bool:
        needed, none = HeapLayout.of(config, 0, by_slot=by_slot), Region(0, 0)
        return within(needed._replace(ll_dispatch=none, ll_combine=none), self._layout)

    def tensors(self) -> Iterable[Tensor]:
        own = *super().tensors(), self.peer_lines, self.silent, self.signals.routing_table
        ll = () if self.ll is None else (self.ll.block, self.signals.ll_words)
        return leaves((*own, self.signals.chain_counters, *self.signals.banks, *ll))

    def capture_id(self) -> int:
        return self.extension.capture_id(self._stream())

    def dispatch(self, message: Message, routed: bool) -> DispatchTransfer:
        return _Pull(self, message, routed)

    def combine(self, message: Message) -> CombineTransfer:
        return _Push(self, message)

    def chained(self) -> AbstractContextManager[None]:
        return super().chained() if self._chain is None else self._chain.merging()

    def push_finished(self) -> PushFinishedKernel:
        return PushFinishedKernel(self.extension, self.signals, self.context.limits)

    def push_others(self, src: Rows, dst: Rows, span: Span) -> bool:
        config = self.context.config
        if self._reduce is None or not self._reduce.takes(src, dst, config.fanout, Terms()):
            return False
        self._copy(src, dst, span, 1, config.rank)
        return True

    def wait_for_readers(self) -> None:
        self.signals.run(Step(barrier=Barrier.WAIT_READERS, tag=self.context.fatal))

    def rejoin(self) -> None:
        dropped = self.signals.flags[:, -1]
        self.signals.skip_to(dropped.where(dropped != LEFT, 0).amax(1))

    def leave(self) -> None:
        if not self.context.status.fatal_raised:  # Every rank sees such a fault for itself.
            self.signals.run(Step(barrier=Barrier.LEAVE))
