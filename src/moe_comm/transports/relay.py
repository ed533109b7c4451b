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
from moe_comm.parcels import HEADERS, Parcels, Seating, Slots
from moe_comm.plan import Outgoing, Plan, Unwrapped, Wrapped
from moe_comm.routing import Block, Mail
from moe_comm.rows import LINE, RowFormat, Rows, Span
from moe_comm.topology import Nodes
from moe_comm.transports.base import CombineLeg, DispatchLeg, row_room
from moe_comm.transports.heap import RelayLayout
from moe_comm.transports.links import COMBINE, DISPATCH, MEETING, Links
from moe_comm.transports.nvshmem import HeapTransport
from moe_comm.transports.world import Heap


class _Out(DispatchLeg):
    def __init__(
        self, relay: "RelayTransport", form: RowFormat, round_: int, plan: Plan | None
    ) -> None:
        self._relay, self._form, self._round, self._new = relay, form, round_, plan is None
        if plan is not None:
            self._wrapped = plan.hops[round_][0]
        self._banks, self.block = relay.links.banks[DISPATCH], relay.block
        self.outbox = relay.view(form)._replace(table=self._banks.own_write)

    def send(self, outgoing: Outgoing) -> None:
        relay, stride, table = self._relay, self._form.stride, self._banks.own_write
        if self._new:
            part = relay.local.shape.round_tokens(self._round, len(outgoing.ranks))
            self._wrapped = relay.wrap(outgoing.ranks[part])
        counts, leads, sent, _ = self._wrapped
        whole = RowFormat(torch.uint8, stride)  # A row and its scales move as one.
        outbox = relay.view(whole)._replace(table=table)
        parcels = relay.view(whole, DISPATCH)._replace(row_map=sent, table=table)
        relay.move(outbox, parcels, Span(len(sent), counts), sent.shape[1])
        relay.links.post(DISPATCH, counts[1:], leads if self._new else None, stride)

    def receive(self) -> Mail | None:
        self._relay.links.collect(DISPATCH)
        if not self._new:
            return None
        self.hops = ((self._wrapped, self._relay.unwrap()),)
        return self._relay.mail

    def rows(self, plan: Plan) -> Rows:
        data, scales = self.outbox[:2]
        return Rows(data, scales, plan.incoming.tokens, self._banks.read, plan.incoming.owners)


class _Back(CombineLeg):
    def __init__(self, relay: "RelayTransport", form: RowFormat, plan: Plan, round_: int) -> None:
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
        relay, links, local = self._relay, self._relay.links, self._relay.local
        counts, depths, terms, sums = self._unwrapped
        if sums is not None:
            links.collect(MEETING)
            inbox, outbox = links.banks[MEETING].own_read, links.banks[COMBINE].own_write
            src = relay.view(self._parts, MEETING)._replace(row_map=terms, table=inbox)
            dst = relay.view(self._form, COMBINE)._replace(row_map=sums, table=outbox)
            span, fan = Span(len(sums), counts), relay.parcels.visits
            local.kernels.reduce(src, dst, span, fan, depths, None, local.target)
        links.post(COMBINE, counts[2:], None, self._form.stride)

    def receive(self) -> Rows:
        self._relay.links.collect(COMBINE)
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
    def __init__(
        self,
        native: ModuleType,
        network: ModuleType,
        heap: Heap,
        nodes: Nodes,
        relays: Nodes,
        local: Local,
    ) -> None:
        """`relays` are the nodes as the protocol sees them: `nodes`, or each rank on its own.

        The heap must be clear up to the end of its zeros on every rank before any first call.
        """
        shape, memory = local.shape, heap.memory
        self.nodes, self.parcels = nodes, Parcels(shape, len(relays[0]))
        parcels, layout = self.parcels, RelayLayout.of(self.parcels)
        super().__init__(native, heap, layout.zeros, local)
        self._seating = Seating.of(relays, shape.rank, memory.device)
        self.links = Links(network, heap, layout, parcels, self._seating, local)
        self._owners = self._seating.ranks[self.links.seat :: parcels.seats].clone()
        self.waited_ns = self.links.waited_ns
        if self.meter is not None:
            own = next(node for node in nodes if shape.rank in node)
            self.meter.puts = self.links.puts
            self.meter.near = torch.isin(self._owners, self._owners.new_tensor(own))
        self.expert_rows = memory.new_empty(local.zero_copy_rows, shape.hidden, dtype=shape.dtype)

        banks, words = self.links.banks[DISPATCH], memory[:LINE].view(torch.int32)
        self.block = Block(words.new_empty(routing.block_words(shape, shape.round_size)))
        slot_lines = layout.dispatch.bank_bytes // parcels.slots // LINE
        self._slots, head_at = Slots(words, banks.own_write, slot_lines), -parcels.head_words
        header_at = head_at + HEADERS + self.links.seat * routing.header_words(shape)
        self.mail = Mail(words, banks.read, header_at, head_at, parcels.visits)
        self.view: Callable[..., Rows] = cache(partial(_view, memory, layout, parcels))

    def dispatch_leg(
        self, form: RowFormat, tokens: int, round_: int, fixed: bool, plan: Plan | None
    ) -> DispatchLeg:
        return _Out(self, form, round_, plan)

    def combine_leg(self, form: RowFormat, plan: Plan, round_: int) -> CombineLeg:
        return _Back(self, form, plan, round_)

    def wrap(self, visited: Tensor) -> Wrapped:
        new, nodes, local = visited.new_empty, self.parcels.nodes, self.local
        wrapped = Wrapped(new(1 + nodes), new(nodes), new(visited.shape), new(visited.shape))
        local.kernels.wrap(
            visited,
            self.block.words,
            self._slots,
            wrapped,
            self._seating,
            self.parcels,
            local.target,
        )
        return wrapped

    def unwrap(self) -> Unwrapped:
        new, parcels, local = self._owners.new_empty, self.parcels, self.local
        counts, most = new(2 + parcels.nodes), parcels.nodes * local.shape.round_size
        if parcels.seats == 1:
            unwrapped = Unwrapped(counts, None, None, None)
        else:
            unwrapped = Unwrapped(counts, new(most), new(most, parcels.visits), new(most))
        local.kernels.unwrap(self.mail, self._owners, unwrapped, parcels, local.target)
        return unwrapped
