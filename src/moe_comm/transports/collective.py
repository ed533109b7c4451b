"""The transport over `torch.distributed`'s all-to-all, for CPUs and where NVSHMEM cannot run.

A row crosses once for each (token, rank). When the host may sync, just those rows are sent. When
it may not, the sizes must be known in advance, and each pair of ranks exchanges M rows. Over NCCL
one more row then has the message's tag, since the hosts see neither the plan nor a graph's replay.
"""

import torch
from torch import Tensor

from moe_comm.cluster.group import Group
from moe_comm.formats import routing, tags
from moe_comm.formats.config import EPConfig, round_up
from moe_comm.formats.plan_buffer import PlanView
from moe_comm.formats.routing import RecvRouting, SendRouting
from moe_comm.formats.rows import RowFormat, Rows, Span
from moe_comm.transports.all_to_all import AllToAll, MaskedAllToAll
from moe_comm.transports.base import CombineTransfer, DispatchTransfer, Message, Transport
from moe_comm.transports.context import RankContext
from moe_comm.transports.nvshmem.heap import HeapLayout
from moe_comm.transports.peers import Peers


def _compare(said: Tensor, tag: int, context: RankContext) -> None:
    """`said` has each rank's tag, and this rank's is `tag`."""
    own, backward = context.config.rank, tags.is_backward(tag)
    context.kernels.compare_tags(said, own, backward, context.status.words, context.limits)


class _Wire:
    """How one round's rows are ordered between owners and expert ranks: by rank, then token."""

    def __init__(self, transport: "CollectiveTransport", splits: Tensor | None) -> None:
        """`splits` is `[2, R]`: the tokens that this rank owns and serves, by peer."""
        context = self._context = transport.context
        self._exact = splits is not None
        self._has_tags = transport.tags_in_rows and not self._exact
        self._pitch = context.config.round_size + self._has_tags
        padded = [self._pitch] * context.config.ranks
        sizes: list[list[int]] = [padded, padded] if splits is None else splits.tolist()
        self.owned, self.served = sizes

    def owner_rows(self, ranks: Tensor) -> Tensor:
        """int32 `[T, S]`: a token's row for each of its destination ranks."""
        if self._exact:
            order = torch.where(ranks < 0, self._context.config.ranks, ranks).flatten()
            rows = order.argsort(stable=True).argsort().view_as(ranks)
        else:
            tokens = torch.arange(len(ranks), device=ranks.device)
            rows = ranks * self._pitch + tokens[:, None]
        return torch.where(ranks < 0, -1, rows).int()

    def expert_rows(self, view: PlanView) -> Tensor:
        """int32: the row of each token that is received in this round."""
        bounds, owners, tokens, *_ = view.recv_maps()
        if not self._exact:
            return owners * self._pitch + tokens
        items = torch.arange(len(owners), dtype=torch.int32, device=owners.device)
        return items - bounds[view.round]

    def buffer(self, sizes: list[int], form: RowFormat) -> Tensor:
        return torch.empty(sum(sizes), form.stride, dtype=torch.uint8, device=self._context.device)

    def _tags(self, buffer: Tensor) -> Tensor:
        """int32 `[R]`: the last word of each rank's part."""
        return buffer.view(self._context.config.ranks, -1).view(torch.int32)[:, -1]

    def write_tag(self, buffer: Tensor, tag: int, view: PlanView) -> None:
        if self._has_tags:
            words, (serial, overflowed) = self._tags(buffer), view.serial_words()
            torch.bitwise_xor(serial.expand_as(words), tag, out=words)
            if tag & (tags.REUSED | tags.COMBINE):
                words.add_(overflowed, alpha=tags.OVERFLOWED)

    def checked(self, buffer: Tensor, tag: int) -> Tensor:
        """Returns what has arrived, and records a fault if the ranks' tags in it differ."""
        if self._has_tags:
            _compare(self._tags(buffer), tag, self._context)
        return buffer


class _Scatter(DispatchTransfer):
    def __init__(self, transport: "CollectiveTransport", message: Message, routed: bool) -> None:
        self._transport, self._context, self._routed = transport, transport.context, routed
        self._form, self._tag, self._view = form, _, view = message[:3]
        tokens, device = view.round_tokens(), self._context.device
        memory = torch.empty(tokens * form.stride, dtype=torch.uint8, device=device)
        self.outbox = form.view(memory)
        words = routing.block_words(self._context.config, max(tokens, 1)) if routed else 0
        self.block = SendRouting(memory.new_empty(words, dtype=torch.int32))
        self._has_scale = message.nvfp4 and self._context.config.ranks > 1

    def _send_routing(self) -> None:
        """Each rank gets its header and M records, of which the header says how many count."""
        config, words = self._context.config, self.block.words
        headers = words[: config.ranks * routing.header_words(config)].view(config.ranks, -1)
        record = routing.record_words(config)
        size = round_up(headers.shape[1] + config.round_size * record, routing.LINE_WORDS)
        starts = headers[:, routing.START, None].long() * record
        cells = starts + torch.arange(size - headers.shape[1], device=words.device)
        records = words[(cells + routing.records_start(config)).clamp_(max=len(words) - 1)]
        self._sent_routing = torch.cat([headers, records], dim=1)
        self._sent_routing[:, routing.START].zero_()
        self._routing = self._transport.exchange(self._sent_routing, *[[1] * config.ranks] * 2)

    def _send_rows(self, splits: Tensor | None) -> None:
        wire = self._wire = _Wire(self._transport, splits)
        buffer = wire.buffer(wire.owned, self._form)
        ranks = self._view.of_round(self._view.send_maps().ranks)
        rows = self._form.view(buffer.view(-1))._replace(row_map=wire.owner_rows(ranks))
        self._transport.copy(self.outbox, rows, Span(len(ranks)), ranks.shape[1])
        wire.write_tag(buffer, self._tag, self._view)
        self._payload = self._transport.exchange(buffer, wire.owned, wire.served)

    def send(self) -> None:
        transport, scale = self._transport, self._view.global_scale
        self._tag = transport.begin(self._tag, self._view, self._routed)
        self._masked = self._context.status.silent() if self._context.status.masking else None
        if self._has_scale:
            ones = [1] * self._context.config.ranks
            bits = transport.default_scale if scale is None else scale.view(torch.int32)
            self._scales = transport.exchange(bits.repeat(len(ones), 1), ones, ones)
        if self._routed:
            self._send_routing()
        if self._view.fixed or not self._routed:
            self._send_rows(self._view.splits())

    def wait(self) -> None:
        if not self._routed:
            return
        config, words = self._context.config, self._routing.wait()
        if not self._view.fixed:
            sides = self._sent_routing, words.view_as(self._sent_routing)
            self._splits = torch.stack([side[:, routing.RECORDS] for side in sides]).cpu()
            self._send_rows(self._splits)
        lines = self._sent_routing.shape[1] // routing.LINE_WORDS
        table = torch.arange(config.ranks, device=words.device) * lines
        self.received = RecvRouting(words, table, 0, routing.header_words(config), config.fanout)

    def _compare_scales(self, bits: Tensor) -> None:
        """A rank with another global scale counts as having another tag. A masked one has none."""
        differs = (bits != bits[self._context.config.rank]) & (self._transport.silent == 0)
        _compare(differs.int() * tags.CHECKSUM_STEP ^ self._tag, self._tag, self._context)

    def rows(self) -> Rows:
        if self._routed and (splits := self._view.splits()) is not None:
            splits.copy_(self._splits)
        if self._has_scale:
            self._compare_scales(self._scales.wait())
        rows = self._form.view(self._wire.checked(self._payload.wait(), self._tag))
        if self._masked is not None and self._routed and self._view.rounds > 1:
            # The batch has room for rows that a rank which has just died will never send.
            lost = {*self._context.status.silent()} - {*self._masked}
            self._transport.peers.mark_failed(sorted(lost), True)
        return rows._replace(row_map=self._wire.expert_rows(self._view))


class _Gather(CombineTransfer):
    def __init__(self, transport: "CollectiveTransport", message: Message) -> None:
        self._transport, context = transport, transport.context
        self._form, self._tag, self._view, self._by_slot = form, _, view, by_slot = message[:4]
        wire = self._wire = _Wire(transport, view.splits())
        # By slot, each row on the wire has room for all K.
        width = form.stride * (context.config.top_k if by_slot else 1)
        self._buffer = wire.buffer(wire.served, RowFormat(torch.uint8, width))
        self.inboxes = form.view(self._buffer.view(-1))._replace(row_map=wire.expert_rows(view))

    def send(self) -> None:
        self._tag = self._transport.begin(self._tag, self._view, False)
        self._wire.write_tag(self._buffer, self._tag, self._view)
        self._exchange = self._transport.exchange(self._buffer, self._wire.served, self._wire.owned)

    def wait(self) -> None:
        self._arrived = self._wire.checked(self._exchange.wait(), self._tag)

    def rows(self) -> Rows:
        ranks, _, slot_ranks = map(self._view.of_round, self._view.send_maps()[:3])
        row_map = self._wire.owner_rows(ranks)
        if self._by_slot:
            matches = slot_ranks[:, :, None] == ranks[:, None, :]
            slots = torch.arange(slot_ranks.shape[1], device=slot_ranks.device)
            row_map = ((matches * row_map[:, None, :]).sum(2) * len(slots) + slots).int()
        return self._form.view(self._arrived)._replace(row_map=row_map)


class CollectiveTransport(Transport):
    name = "collective"
    heap_bytes = 0
    keeps_splits = True

    def __init__(self, group: Group, context: RankContext) -> None:
        self.peers = Peers(group, context)
        self.capturable, self.silent = self.peers.backend == "nccl", self.peers.silent
        self._spare: Tensor | None = None
        self.tags_in_rows = self.peers.backend != "gloo" and group.size > 1
        self._serial = self.silent.new_zeros(1, dtype=torch.int32)
        self.default_scale = self.silent.new_ones(1, dtype=torch.float32).view(torch.int32)
        self.set_config(context)
        if self.capturable and not context.status.masking:
            # NCCL connects at its first use, which it could not do in a graph's capture.
            ones = [1] * group.size
            self.exchange(self.silent.new_zeros(group.size, 1), ones, ones).wait()

    def set_config(self, context: RankContext) -> None:
        self.context, rows = context, context.zero_copy_rows if context.shared_heap is None else 0
        size = rows, context.config.hidden
        self.expert_rows = torch.empty(size, dtype=context.config.dtype, device=context.device)

    def holds(self, config: EPConfig, by_slot: bool) -> bool:
        """Its buffers come from PyTorch. They are kept near the size of a heap."""
        budget = self.context.shared_heap or 0
        return config.round_size == 1 or HeapLayout.of(config, 0).size <= budget

    def spare_memory(self) -> Tensor:
        if self._spare is None:
            self._spare = self.silent.new_zeros(self.context.shared_heap or 0, dtype=torch.uint8)
        return self._spare

    def exchange(self, rows: Tensor, sent: list[int], got: list[int]) -> AllToAll | MaskedAllToAll:
        kind = MaskedAllToAll if self.context.status.masking else AllToAll
        return kind(self.peers, rows, sent, got)

    def begin(self, tag: int, view: PlanView, routed: bool) -> int:
        """Passes a message's host barrier, and returns the tag that the hosts have compared.

        A new plan gets a serial number, and any other's joins the tag. It is that of the dispatch's
        barrier, on which even ranks that have masked each other agree. Reading it waits for the
        GPU, so over NCCL it is `_Wire` that sends it. A plan that was made with a sync, and without
        masking, has its number in the tag already, and cannot have overflowed.
        """
        words, overflowed = view.serial_words(), 0
        if self.peers.group.size == 1:
            if view.fixed and tags.is_backward(tag):
                _compare(words[1:] * tags.OVERFLOWED, tag, self.context)
        elif view.fixed or self.context.status.masking:
            if routed and self.tags_in_rows:  # On the device, so that each replay has its own.
                self._serial.add_(tags.CHECKSUM_STEP)
                torch.bitwise_and(self._serial, tags.CHECKSUM, out=words[:1])
            elif routed:
                words[:1].fill_(self.peers.barriers % tags.SERIALS)
            elif not self.tags_in_rows:
                serial, overflowed = words.tolist()
                tag = tags.along_plan(tag, serial)
        self.peers.host_barrier(tag, bool(overflowed))
        return tag

    def messages_begun(self) -> int:
        return self.peers.barriers

    def dispatch(self, message: Message, routed: bool) -> DispatchTransfer:
        return _Scatter(self, message, routed)

    def combine(self, message: Message) -> CombineTransfer:
        return _Gather(self, message)

    def leave(self) -> None:
        self.peers.leave()

    def rejoin(self) -> None:
        self.peers.rejoin()

    def close(self) -> None:
        self.peers.close()
        del self.expert_rows
        self._spare = None
