"""The transport over `torch.distributed`'s all-to-all, for CPUs and where NVSHMEM cannot run.

A row crosses once for each (token, rank). When the host may sync, just those rows are sent. When
it may not, the sizes must be known in advance, and each pair of ranks exchanges M rows.
"""

import torch
from torch import Tensor

from moe_comm import routing, tags
from moe_comm.context import Local
from moe_comm.group import Group
from moe_comm.plan import Outgoing, Plan
from moe_comm.routing import Block, Mail
from moe_comm.rows import RowFormat, Rows, Span
from moe_comm.shape import Shape, round_up
from moe_comm.transports.all_to_all import AllToAll, AmongTheLiving, Peers
from moe_comm.transports.base import CombineLeg, DispatchLeg, Message, Transport
from moe_comm.transports.heap import HeapLayout


class _Wire:
    """How one round's rows are ordered between owners and expert ranks: by rank, then token."""

    def __init__(self, local: Local, splits: Tensor | None) -> None:
        """`splits` is `[2, R]`: the tokens that this rank owns and serves, by peer."""
        self._local, self._exact = local, splits is not None
        padded = [local.shape.round_size] * local.shape.ranks
        sizes: list[list[int]] = [padded, padded] if splits is None else splits.tolist()
        self.owned, self.served = sizes

    def owner_rows(self, ranks: Tensor) -> Tensor:
        """int32 `[T, S]`: the row of each of a token's visits."""
        if self._exact:
            order = torch.where(ranks < 0, self._local.shape.ranks, ranks).flatten()
            rows = order.argsort(stable=True).argsort().view_as(ranks)
        else:
            tokens = torch.arange(len(ranks), device=ranks.device)
            rows = ranks * self._local.shape.round_size + tokens[:, None]
        return torch.where(ranks < 0, -1, rows).int()

    def expert_rows(self, plan: Plan, round_: int) -> Tensor:
        """int32 `[N]`: the row of each incoming token of this round."""
        owners, tokens = plan.incoming.owners, plan.incoming.tokens
        if not self._exact:
            return owners * self._local.shape.round_size + tokens
        items = torch.arange(len(owners), dtype=torch.int32, device=owners.device)
        return items - plan.incoming.bounds[round_]

    def buffer(self, sizes: list[int], form: RowFormat) -> Tensor:
        return torch.empty(sum(sizes), form.stride, dtype=torch.uint8, device=self._local.device)


class _Scatter(DispatchLeg):
    def __init__(
        self, transport: "CollectiveTransport", message: Message, tokens: int, routed: bool
    ) -> None:
        self._transport, self._local = transport, transport.local
        form, self._tag, self._round, plan, self._fixed = message
        self._form, self._plan = form, None if routed else plan
        memory = torch.empty(tokens * form.stride, dtype=torch.uint8, device=self._local.device)
        self.outbox = form.view(memory)
        words = 0 if not routed else routing.block_words(self._local.shape, max(tokens, 1))
        self.block = Block(memory.new_empty(words, dtype=torch.int32))

    def _send_routing(self) -> None:
        """Each rank gets its header and M records, of which the header says how many count."""
        shape, words = self._local.shape, self.block.words
        headers = words[: shape.ranks * routing.header_words(shape)].view(shape.ranks, -1)
        size = round_up(
            headers.shape[1] + shape.round_size * routing.record_words(shape), routing.LINE_WORDS
        )
        starts = headers[:, routing.START, None].long() * routing.record_words(shape)
        cells = starts + torch.arange(size - headers.shape[1], device=words.device)
        records = words[(cells + routing.records_start(shape)).clamp_(max=len(words) - 1)]
        self._letters = torch.cat([headers, records], dim=1)
        self._letters[:, routing.START].zero_()
        self._routing = self._transport.exchange(self._letters, *[[1] * shape.ranks] * 2)

    def _send_rows(self, splits: Tensor | None) -> None:
        wire = self._wire = _Wire(self._local, splits)
        buffer = wire.buffer(wire.owned, self._form)
        rows = self._form.view(buffer.view(-1))._replace(row_map=wire.owner_rows(self._ranks))
        self._transport.move(self.outbox, rows, Span(len(self._ranks)), self._ranks.shape[1])
        self._payload = self._transport.exchange(buffer, wire.owned, wire.served)

    def send(self, outgoing: Outgoing) -> None:
        ranks = outgoing.ranks
        self._ranks = ranks[self._local.shape.round_tokens(self._round, len(ranks))]
        self._transport.peers.meet(self._tag)
        if self._plan is None:
            self._send_routing()
        if self._fixed:
            self._send_rows(None)
        elif self._plan is not None and self._plan.splits is not None:
            self._send_rows(self._plan.splits[self._round])

    def receive(self) -> Mail | None:
        if self._plan is not None:
            return None
        shape, words = self._local.shape, self._routing.wait()
        if not self._fixed:
            letters = self._letters, words.view_as(self._letters)
            self._splits = torch.stack([side[:, routing.RECORDS] for side in letters]).cpu()
            self._send_rows(self._splits)
        lines = self._letters.shape[1] // routing.LINE_WORDS
        table = torch.arange(shape.ranks, device=words.device) * lines
        return Mail(words, table, 0, routing.header_words(shape), shape.fanout)

    def rows(self, plan: Plan) -> Rows:
        if self._plan is None and plan.splits is not None:
            plan.splits[self._round] = self._splits
        rows = self._form.view(self._payload.wait())
        return rows._replace(row_map=self._wire.expert_rows(plan, self._round))


class _Gather(CombineLeg):
    def __init__(self, transport: "CollectiveTransport", message: Message) -> None:
        self._transport, local, (self._form, self._tag, round_, plan, _) = (
            transport,
            transport.local,
            message,
        )
        assert plan is not None
        wire = self._wire = _Wire(local, None if plan.splits is None else plan.splits[round_])
        part, by_slot = local.shape.round_tokens(round_, plan.num_tokens), self._tag & tags.BY_SLOT
        self._ranks = plan.outgoing.ranks[part]
        self._slot_ranks = plan.outgoing.slot_ranks[part] if by_slot else None
        # By slot, each row on the wire has room for all K.
        width = self._form.stride * (local.shape.top_k if by_slot else 1)
        self._buffer = wire.buffer(wire.served, RowFormat(torch.uint8, width))
        rows = self._form.view(self._buffer.view(-1))
        self.inboxes = rows._replace(row_map=wire.expert_rows(plan, round_))

    def send(self) -> None:
        self._transport.peers.meet(self._tag)
        self._exchange = self._transport.exchange(self._buffer, self._wire.served, self._wire.owned)

    def receive(self) -> Rows:
        row_map = self._wire.owner_rows(self._ranks)
        if (slot_ranks := self._slot_ranks) is not None:
            visited = slot_ranks[:, :, None] == self._ranks[:, None, :]
            slots = torch.arange(slot_ranks.shape[1], device=slot_ranks.device)
            row_map = ((visited * row_map[:, None, :]).sum(2) * len(slots) + slots).int()
        return self._form.view(self._exchange.wait())._replace(row_map=row_map)


class CollectiveTransport(Transport):
    name = "collective"
    heap_bytes = 0

    def __init__(self, group: Group, local: Local) -> None:
        self.peers = Peers(group, local)
        self.capturable, self.silent = self.peers.backend == "nccl", self.peers.silent
        self._spare: Tensor | None = None
        self.take_shape(local)

    def take_shape(self, local: Local) -> None:
        self.local, rows = local, local.zero_copy_rows if local.budget is None else 0
        size = rows, local.shape.hidden
        self.expert_rows = torch.empty(size, dtype=local.shape.dtype, device=local.device)

    def holds(self, shape: Shape, by_slot: bool) -> bool:
        """Its buffers come from PyTorch. They are kept near the size of a heap."""
        return shape.round_size == 1 or HeapLayout.of(shape, 0).size <= (self.local.budget or 0)

    def spare_memory(self) -> Tensor:
        if self._spare is None:
            self._spare = self.silent.new_zeros(self.local.budget or 0, dtype=torch.uint8)
        return self._spare

    def exchange(
        self, rows: Tensor, sent: list[int], received: list[int]
    ) -> AllToAll | AmongTheLiving:
        kind = AmongTheLiving if self.local.status.masking else AllToAll
        return kind(self.peers, rows, sent, received)

    def dispatch_leg(self, message: Message, tokens: int, routed: bool) -> DispatchLeg:
        return _Scatter(self, message, tokens, routed)

    def combine_leg(self, message: Message) -> CombineLeg:
        return _Gather(self, message)

    def move(self, src: Rows, dst: Rows, span: Span, fan: int) -> None:
        self.local.kernels.permute(src, dst, span, fan, self.local.target)

    def leave(self) -> None:
        if self.peers.group.size > 1 and not self.local.status.fatal_raised:
            self.peers.group.roll.leave()

    def rejoin(self) -> None:
        if self.peers.group.size > 1:
            self.peers.group.roll.catch_up()

    def close(self) -> None:
        del self.expert_rows
        self._spare = None
