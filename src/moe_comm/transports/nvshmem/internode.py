"""The nvshmem transport on several nodes: a token crosses to each node once, through a relay.

Other nodes are reached only by puts. No address of theirs is known here.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial
from types import ModuleType

import torch
from torch import Tensor

from moe_comm.cluster.topology import Nodes
from moe_comm.formats import routing
from moe_comm.formats.config import EPConfig
from moe_comm.formats.maps import NodeRecvMaps, NodeSendMaps
from moe_comm.formats.node_message import (
    HEADERS,
    DirectPuts,
    MessageBanks,
    NodeMessageLayout,
    RankMap,
)
from moe_comm.formats.routing import RecvRouting, SendRouting
from moe_comm.formats.rows import LINE, RowFormat, Rows, Span, Terms, row_room
from moe_comm.transports.base import CombineTransfer, DispatchTransfer, Message
from moe_comm.transports.context import RankContext
from moe_comm.transports.nvshmem.bootstrap import Heap
from moe_comm.transports.nvshmem.decode import DirectDecodeKernel
from moe_comm.transports.nvshmem.heap import RelayLayout, within
from moe_comm.transports.nvshmem.intranode import HeapTransport
from moe_comm.transports.nvshmem.rdma import COMBINE, DISPATCH, NODE_BARRIER, RdmaChannels
from moe_comm.utils.launch import leaves


class Outbound(DispatchTransfer):
    def __init__(self, transport: "InternodeTransport", message: Message, routed: bool) -> None:
        self._transport, self._message, self._routed = transport, message, routed
        self._banks, self.block = transport.channels.banks[DISPATCH], transport.block
        self.outbox = transport.view(message.form)._replace(table=self._banks.own_write)
        self.received = transport.received

    def messages(self) -> tuple[SendRouting, Rows, DirectPuts]:
        """Where each rank's routing and rows go, for a kernel that writes direct puts itself."""
        table, distances = self._banks.write, self._transport.rank_map.positions
        puts = DirectPuts(distances, *self._message.view.node_send_maps())
        return SendRouting(self.received.words, table), self.outbox._replace(table=table), puts

    def _gather(self) -> None:
        """Copies each token from the outbox into its nodes' messages."""
        transport, (form, _, view, *_), table = (
            self._transport,
            self._message,
            self._banks.own_write,
        )
        counts, _, sent, _ = maps = view.node_send_maps()
        if self._routed:
            transport.pack_node_messages(view.of_round(view.send_maps().ranks), maps)
        whole = RowFormat(torch.uint8, form.stride)  # A row and its scales move as one.
        outbox = transport.view(whole)._replace(table=table)
        messages = transport.view(whole, DISPATCH)._replace(row_map=sent, table=table)
        transport.copy(outbox, messages, Span(sent.shape[0], counts), sent.shape[1])

    def put(self, wait: bool) -> None:
        message, routed = self._message, self._routed
        counts, header_bytes, *_ = message.view.node_send_maps()
        sizes = counts[1:], header_bytes if routed else None, message.form.stride
        self._transport.channels.put_signal(DISPATCH, message.stamp(routed), *sizes, wait)

    def send(self) -> None:
        self._gather()
        self.put(False)

    def send_and_wait(self) -> None:
        self._gather()
        self.put(not self._transport.rewrites)
        if self._transport.rewrites:
            self.wait()

    def wait(self) -> None:
        transport, (form, _, view, *_) = self._transport, self._message
        stamp = self._message.stamp(self._routed)
        if not transport.rewrites:
            return transport.channels.wait_signal(DISPATCH, stamp)
        counts = None if self._routed else view.node_recv_maps().counts[2:]
        transport.channels.wait_and_rewrite(stamp, counts, form.stride, transport.messages)

    def keep_routing(self) -> None:
        self._transport.unpack_node_messages(self._message.view.node_recv_maps())

    def rows(self) -> Rows:
        maps, (data, scales, *_) = self._message.view.recv_maps(), self.outbox
        return Rows(data, scales, maps.tokens, self._banks.read, maps.owners)


class _Back(CombineTransfer):
    def __init__(self, transport: "InternodeTransport", message: Message) -> None:
        self._transport, config = transport, transport.context.config
        (form, _, view, *_), self._stamp = message, message.stamp(False)
        self._form, self._view = form, view
        # Parts of a sum stay exact within the node, so that FP8 rounds once.
        self._parts = form if form.scale_dtype is None else RowFormat(config.dtype, config.hidden)
        direct, maps = transport.messages.node_size == 1, view.recv_maps()
        data, scales, *_ = transport.view(form if direct else self._parts)
        table = transport.channels.banks[COMBINE if direct else NODE_BARRIER].write
        self.inboxes = Rows(data, scales, maps.inbox_rows, table, maps.owners)

    def _put(self, wait: bool) -> None:
        """Adds up the node's parts of each sum at its relay, and puts the sums to their owners."""
        transport, channels = self._transport, self._transport.channels
        counts, num_valid, terms, sums = self._view.node_recv_maps()
        if sums is not None:
            channels.wait_signal(NODE_BARRIER, self._stamp)
            inbox, outbox = channels.banks[NODE_BARRIER].own_read, channels.banks[COMBINE].own_write
            src = transport.view(self._parts, NODE_BARRIER)._replace(row_map=terms, table=inbox)
            dst = transport.view(self._form, COMBINE)._replace(row_map=sums, table=outbox)
            span, fan = Span(sums.shape[0], counts), transport.messages.fanout
            transport.reduce(src, dst, span, fan, Terms(num_valid))
        channels.put_signal(COMBINE, self._stamp, counts[2:], None, self._form.stride, wait)

    def send(self) -> None:
        self._put(False)

    def send_and_wait(self) -> None:
        self._put(True)

    def wait(self) -> None:
        self._transport.channels.wait_signal(COMBINE, self._stamp)

    def rows(self) -> Rows:
        rows, banks = self._transport.view(self._form, COMBINE), self._transport.channels.banks
        row_map = self._view.node_send_maps().returned
        return rows._replace(row_map=row_map, table=banks[COMBINE].own_read)


def _view(
    memory: Tensor,
    layout: RelayLayout,
    messages: NodeMessageLayout,
    form: RowFormat,
    channel: int | None = None,
) -> Rows:
    """Views the slots of a channel's bank as rows; with no channel, a single slot."""
    rows = messages.config.round_size
    if channel is None:
        return form.view(memory, rows * messages.fanout)
    region, slots = (layout.dispatch, layout.inbox, layout.combine)[channel], messages.slots
    if channel == NODE_BARRIER:
        slots, rows = messages.nodes, rows * messages.fanout
    size = slots, rows * row_room(messages.config)
    return form.view(memory.as_strided(size, (region.bank_bytes // slots, 1)), rows)


class InternodeTransport(HeapTransport):
    by_slot = False

    def __init__(
        self,
        native: ModuleType,
        network: ModuleType,
        heap: Heap,
        layout: RelayLayout,
        nodes: Nodes,
        relays: Nodes,
        context: RankContext,
    ) -> None:
        """`relays` are the nodes as the protocol sees them: `nodes`, or each rank on its own.

        The heap must be clear up to the end of its zeros on every rank before any first call.
        """
        config, messages = context.config, NodeMessageLayout(context.config, len(relays[0]))
        super().__init__(native, heap, layout.zeros, context)
        self.nodes, self._layout, self._node_size = nodes, layout, messages.node_size
        # Whether this rank writes what arrives once more, before its node's other ranks read it.
        self.rewrites = messages.node_size > 1 and not context.peers_see_puts
        self.rank_map = RankMap.of(relays, config.rank, context.device)
        self.channels = RdmaChannels(network, heap, layout, messages, self.rank_map, context)
        self.least_sms = 1 + self.channels.rewriters * self.rewrites
        self._owners = self.rank_map.ranks[self.channels.local_rank :: messages.node_size].clone()
        self.waited_ns, self.silent = self.channels.waited_ns, self.channels.silent
        if self.meter is not None:
            own = next(node for node in nodes if config.rank in node)
            self.meter.puts = self.channels.puts
            self.meter.near = torch.isin(self._owners, self._owners.new_tensor(own))
        self.set_config(context)

    def set_config(self, context: RankContext) -> None:
        super().set_config(context)
        self.channels = self.channels.on(context.limits)
        config, memory, layout = context.config, self._heap.memory, self._layout
        messages = self.messages = NodeMessageLayout(config, self._node_size)
        rows = context.zero_copy_rows if context.shared_heap is None else 0
        self.expert_rows = memory.new_empty(rows, config.hidden, dtype=config.dtype)
        banks, words = self.channels.banks[DISPATCH], memory[:LINE].view(torch.int32)
        self.block = SendRouting(words.new_empty(routing.block_words(config, config.round_size)))
        slot_lines = layout.dispatch.bank_bytes // messages.slots // LINE
        self._slots, head_at = (
            MessageBanks(words, banks.own_write, slot_lines),
            -messages.head_words,
        )
        header_at = head_at + HEADERS + self.channels.local_rank * routing.header_words(config)
        self.received = RecvRouting(words, banks.read, header_at, head_at, messages.fanout)
        self.decode: DirectDecodeKernel | None = None
        if context.decodes and self._node_size == 1:
            where = self.received, self.rank_map.positions
            self.decode = DirectDecodeKernel(self.extension, *where, context)
        self.view: Callable[..., Rows] = cache(partial(_view, memory, layout, messages))

    def holds(self, config: EPConfig, by_slot: bool) -> bool:
        return within(RelayLayout.of(NodeMessageLayout(config, self._node_size)), self._layout)

    def tensors(self) -> Iterable[Tensor]:
        own = *super().tensors(), self.silent, self.block.words, self._owners, self.rank_map
        return leaves((*own, *self.channels.banks))

    def dispatch(self, message: Message, routed: bool) -> DispatchTransfer:
        return Outbound(self, message, routed)

    def combine(self, message: Message) -> CombineTransfer:
        return _Back(self, message)

    def leave(self) -> None:
        if not self.context.status.masking:
            self.channels.raise_alarm(self.context.config.rank)

    def pack_node_messages(self, ranks: Tensor, maps: NodeSendMaps) -> None:
        places = self.block.words, self._slots, maps, self.rank_map
        self.context.kernels.pack_node_messages(ranks, *places, self.messages, self.context.limits)

    def unpack_node_messages(self, maps: NodeRecvMaps) -> None:
        places = self.received, self._owners, maps
        self.context.kernels.unpack_node_messages(*places, self.messages, self.context.limits)
