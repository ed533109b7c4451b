"""The nvshmem transport on several nodes: a token crosses to each node once, through a relay.

Other nodes are reached only by puts. No address of theirs is known here.
"""

from collections.abc import Callable
from functools import cache, partial
from types import ModuleType

import torch
from torch import Tensor

from moe_comm import routing
from moe_comm.context import Local
from moe_comm.parcels import HEADERS, Parcels, Seating, Slots, empty_hop
from moe_comm.plan import Outgoing, Plan, Unwrapped, Wrapped
from moe_comm.routing import Block, Mail
from moe_comm.rows import LINE, RowFormat, Rows, Span, Terms
from moe_comm.shape import Shape
from moe_comm.topology import Nodes
from moe_comm.transports.base import CombineLeg, DispatchLeg, Message, row_room
from moe_comm.transports.heap import RelayLayout, within
from moe_comm.transports.links import COMBINE, DISPATCH, MEETING, Links
from moe_comm.transports.nvshmem import HeapTransport
from moe_comm.transports.world import Heap


class _Out(DispatchLeg):
    def __init__(
        self, relay: "RelayTransport", message: Message, tokens: int, routed: bool
    ) -> None:
        self._relay, self._message, self._routed = relay, message, routed
        if message.plan is not None and (message.fixed or not routed):
            self._wrapped, self._unwrapped = message.plan.hops[message.round]
        else:
            self.hops = (empty_hop(relay.parcels, tokens, relay.local.device),)
            self._wrapped, self._unwrapped = self.hops[0]
        self._banks, self.block = relay.links.banks[DISPATCH], relay.block
        self.outbox = relay.view(message.form)._replace(table=self._banks.own_write)

    def send(self, outgoing: Outgoing) -> None:
        relay, (form, tag, round_, *_), table = self._relay, self._message, self._banks.own_write
        if self._routed:
            part = relay.local.shape.round_tokens(round_, len(outgoing.ranks))
            relay.wrap(outgoing.ranks[part], self._wrapped)
        counts, leads, sent, _ = self._wrapped
        whole = RowFormat(torch.uint8, form.stride)  # A row and its scales move as one.
        outbox = relay.view(whole)._replace(table=table)
        parcels = relay.view(whole, DISPATCH)._replace(row_map=sent, table=table)
        relay.move(outbox, parcels, Span(len(sent), counts), sent.shape[1])
        relay.links.post(DISPATCH, tag, counts[1:], leads if self._routed else None, form.stride)

    def receive(self) -> Mail | None:
        self._relay.links.collect(DISPATCH, self._message.tag)
        if not self._routed:
            return None
        self._relay.unwrap(self._unwrapped)
        return self._relay.mail

    def rows(self, plan: Plan) -> Rows:
        data, scales = self.outbox[:2]
        return Rows(data, scales, plan.incoming.tokens, self._banks.read, plan.incoming.owners)


class _Back(CombineLeg):
    def __init__(self, relay: "RelayTransport", message: Message) -> None:
        form, self._tag, round_, plan, _ = message
        assert plan is not None
        self._relay, self._form, shape = relay, form, relay.local.shape
        self._wrapped, self._unwrapped = plan.hops[round_]
        # Parts of a sum stay exact within the node, so that FP8 rounds once.
        self._parts = form if form.scale_dtype is None else RowFormat(shape.dtype, shape.hidden)
        link, first = (COMBINE, form) if self._unwrapped.sums is None else (MEETING, self._parts)
        data, scales = relay.view(first)[:2]
        table = relay.links.banks[link].write
        self.inboxes = Rows(data, scales, plan.incoming.inbox_rows, table, plan.incoming.owners)

    def send(self) -> None:
        """The node's sums are made here, so that they cross the network between the halves."""
        relay, links = self._relay, self._relay.links
        counts, depths, terms, sums = self._unwrapped
        if sums is not None:
            links.collect(MEETING, self._tag)
            inbox, outbox = links.banks[MEETING].own_read, links.banks[COMBINE].own_write
            src = relay.view(self._parts, MEETING)._replace(row_map=terms, table=inbox)
            dst = relay.view(self._form, COMBINE)._replace(row_map=sums, table=outbox)
            span, fan = Span(len(sums), counts), relay.parcels.visits
            relay.add(src, dst, span, fan, Terms(depths))
        links.post(COMBINE, self._tag, counts[2:], None, self._form.stride)

    def receive(self) -> Rows:
        self._relay.links.collect(COMBINE, self._tag)
        rows, table = self._relay.view(self._form, COMBINE), self._relay.links.banks[COMBINE]
        return rows._replace(row_map=self._wrapped.returned, table=table.own_read)


def _view(
    memory: Tensor, layout: RelayLayout, parcels: Parcels, form: RowFormat, link: int | None = None
) -> Rows:
    """The slots of a link's bank, or with no link one slot, from the base of the heap."""
    rows = parcels.shape.round_size
    if link is None:
        return form.view(memory, rows * parcels.visits)
    region = (layout.dispatch, layout.inbox, layout.combine)[link]
    slots, rows = (
        (parcels.nodes, rows * parcels.visits) if link == MEETING else (parcels.slots, rows)
    )
    size = slots, rows * row_room(parcels.shape)
    return form.view(memory.as_strided(size, (region.bank_bytes // slots, 1)), rows)


class RelayTransport(HeapTransport):
    by_slot = False

    def __init__(
        self,
        native: ModuleType,
        network: ModuleType,
        heap: Heap,
        layout: RelayLayout,
        nodes: Nodes,
        relays: Nodes,
        local: Local,
    ) -> None:
        """`relays` are the nodes as the protocol sees them: `nodes`, or each rank on its own.

        The heap must be clear up to the end of its zeros on every rank before any first call.
        """
        shape, parcels = local.shape, Parcels(local.shape, len(relays[0]))
        super().__init__(native, heap, layout.zeros, local)
        self.nodes, self._layout, self._seats = nodes, layout, parcels.seats
        self._seating = Seating.of(relays, shape.rank, local.device)
        self.links = Links(network, heap, layout, parcels, self._seating, local)
        self._owners = self._seating.ranks[self.links.seat :: parcels.seats].clone()
        self.waited_ns, self.silent = self.links.waited_ns, self.links.silent
        if self.meter is not None:
            own = next(node for node in nodes if shape.rank in node)
            self.meter.puts = self.links.puts
            self.meter.near = torch.isin(self._owners, self._owners.new_tensor(own))
        heap.keep(self.links)
        self.take_shape(local)

    def take_shape(self, local: Local) -> None:
        super().take_shape(local)
        shape, memory, layout = local.shape, self._heap.memory, self._layout
        parcels = self.parcels = Parcels(shape, self._seats)
        rows = local.zero_copy_rows if local.budget is None else 0
        self.expert_rows = memory.new_empty(rows, shape.hidden, dtype=shape.dtype)
        banks, words = self.links.banks[DISPATCH], memory[:LINE].view(torch.int32)
        self.block = Block(words.new_empty(routing.block_words(shape, shape.round_size)))
        slot_lines = layout.dispatch.bank_bytes // parcels.slots // LINE
        self._slots, head_at = Slots(words, banks.own_write, slot_lines), -parcels.head_words
        header_at = head_at + HEADERS + self.links.seat * routing.header_words(shape)
        self.mail = Mail(words, banks.read, header_at, head_at, parcels.visits)
        self.view: Callable[..., Rows] = cache(partial(_view, memory, layout, parcels))

    def holds(self, shape: Shape, by_slot: bool) -> bool:
        return within(RelayLayout.of(Parcels(shape, self._seats)), self._layout)

    def dispatch_leg(self, message: Message, tokens: int, routed: bool) -> DispatchLeg:
        return _Out(self, message, tokens, routed)

    def combine_leg(self, message: Message) -> CombineLeg:
        return _Back(self, message)

    def leave(self) -> None:
        if not self.local.status.masking:
            self.links.raise_alarm(self.local.shape.rank)

    def wrap(self, visited: Tensor, wrapped: Wrapped) -> None:
        places = self.block.words, self._slots, wrapped
        self.local.kernels.wrap(visited, *places, self._seating, self.parcels, self.local.target)

    def unwrap(self, unwrapped: Unwrapped) -> None:
        local = self.local
        local.kernels.unwrap(self.mail, self._owners, unwrapped, self.parcels, local.target)
