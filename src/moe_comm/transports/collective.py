"""The transport over `torch.distributed`'s all-to-all, for CPUs and where NVSHMEM cannot run.

A row crosses once for each (token, rank). When the host may sync, just those rows are sent. When
it may not, the sizes must be known in advance, and each pair of ranks exchanges M rows.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from moe_comm import routing
from moe_comm.context import Local
from moe_comm.errors import MoECommError
from moe_comm.group import Group
from moe_comm.plan import Outgoing, Plan
from moe_comm.routing import Block, Mail
from moe_comm.rows import RowFormat, Rows, Span
from moe_comm.shape import round_up
from moe_comm.transports.base import CombineLeg, DispatchLeg, Transport


@contextmanager
def _named_failure() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise MoECommError(
            "an all-to-all failed. Check that every rank is alive and makes the same calls in the "
            f"same order. torch.distributed says: {error}"
        ) from error


class _Exchange:
    """An all-to-all of the rows of a matrix, under way."""

    def __init__(
        self, transport: "CollectiveTransport", rows: Tensor, sent: list[int], received: list[int]
    ) -> None:
        self._transport, self._result, self._work = transport, rows, None
        if transport.group.size > 1:
            self._result = rows.new_empty(sum(received), rows.shape[1])
            with _named_failure():
                self._work = dist.all_to_all_single(
                    self._result, rows, received, sent, transport.group.handle, async_op=True
                )

    def wait(self) -> Tensor:
        if self._work is not None:
            with _named_failure():
                if self._transport.capturable:
                    # Given a timeout, NCCL would block the host. The group's own bounds it.
                    self._work.wait()
                else:
                    self._work.wait(timedelta(seconds=self._transport.local.status.timeout))
        return self._result.view(-1)


class _Wire:
    """How one round's rows are ordered between owners and expert ranks: by rank, then token."""

    def __init__(self, local: Local, splits: Tensor | None) -> None:
        """`splits` is `[2, R]`: the tokens that this rank owns and serves, by peer."""
        self._local, self._exact = local, splits is not None
        padded = [local.shape.max_tokens] * local.shape.ranks
        sizes: list[list[int]] = [padded, padded] if splits is None else splits.tolist()
        self.owned, self.served = sizes

    def owner_rows(self, ranks: Tensor) -> Tensor:
        """int32 `[T, S]`: the row of each of a token's visits."""
        if self._exact:
            order = torch.where(ranks < 0, self._local.shape.ranks, ranks).flatten()
            rows = order.argsort(stable=True).argsort().view_as(ranks)
        else:
            tokens = torch.arange(len(ranks), device=ranks.device)
            rows = ranks * self._local.shape.max_tokens + tokens[:, None]
        return torch.where(ranks < 0, -1, rows).int()

    def expert_rows(self, plan: Plan, round_: int) -> Tensor:
        """int32 `[N]`: the row of each incoming token of this round."""
        owners, tokens = plan.incoming.owners, plan.incoming.tokens
        if not self._exact:
            return owners * self._local.shape.max_tokens + tokens
        items = torch.arange(len(owners), dtype=torch.int32, device=owners.device)
        return items - plan.incoming.bounds[round_]

    def buffer(self, sizes: list[int], form: RowFormat) -> Tensor:
        return torch.empty(sum(sizes), form.stride, dtype=torch.uint8, device=self._local.device)


class _Scatter(DispatchLeg):
    def __init__(
        self,
        transport: "CollectiveTransport",
        form: RowFormat,
        tokens: int,
        round_: int,
        fixed: bool,
        plan: Plan | None,
    ) -> None:
        self._transport, self._local = transport, transport.local
        self._form, self._round, self._fixed, self._plan = form, round_, fixed, plan
        memory = torch.empty(tokens * form.stride, dtype=torch.uint8, device=self._local.device)
        self.outbox = form.view(memory)
        words = 0 if plan is not None else routing.block_words(self._local.shape, max(tokens, 1))
        self.block = Block(memory.new_empty(words, dtype=torch.int32))

    def _send_routing(self) -> None:
        """Each rank gets its header and M records, of which the header says how many count."""
        shape, words = self._local.shape, self.block.words
        headers = words[: shape.ranks * routing.header_words(shape)].view(shape.ranks, -1)
        size = round_up(
            headers.shape[1] + shape.max_tokens * routing.record_words(shape), routing.LINE_WORDS
        )
        starts = headers[:, routing.START, None].long() * routing.record_words(shape)
        cells = starts + torch.arange(size - headers.shape[1], device=words.device)
        records = words[(cells + routing.records_start(shape)).clamp_(max=len(words) - 1)]
        self._letters = torch.cat([headers, records], dim=1)
        self._letters[:, routing.START].zero_()
        self._routing = _Exchange(self._transport, self._letters, *[[1] * shape.ranks] * 2)

    def _send_rows(self, splits: Tensor | None) -> None:
        wire = self._wire = _Wire(self._local, splits)
        buffer = wire.buffer(wire.owned, self._form)
        rows = self._form.view(buffer.view(-1))._replace(row_map=wire.owner_rows(self._ranks))
        self._transport.move(self.outbox, rows, Span(len(self._ranks)), self._ranks.shape[1])
        self._payload = _Exchange(self._transport, buffer, wire.owned, wire.served)

    def send(self, outgoing: Outgoing) -> None:
        ranks = outgoing.ranks
        self._ranks = ranks[self._local.shape.round_tokens(self._round, len(ranks))]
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
    def __init__(
        self, transport: "CollectiveTransport", form: RowFormat, plan: Plan, round_: int
    ) -> None:
        self._transport, self._form = transport, form
        local = transport.local
        wire = self._wire = _Wire(local, None if plan.splits is None else plan.splits[round_])
        self._ranks = plan.outgoing.ranks[local.shape.round_tokens(round_, plan.num_tokens)]
        self._buffer = wire.buffer(wire.served, form)
        rows = form.view(self._buffer.view(-1))
        self.inboxes = rows._replace(row_map=wire.expert_rows(plan, round_))

    def send(self) -> None:
        wire = self._wire
        self._exchange = _Exchange(self._transport, self._buffer, wire.served, wire.owned)

    def receive(self) -> Rows:
        row_map = self._wire.owner_rows(self._ranks)
        return self._form.view(self._exchange.wait())._replace(row_map=row_map)


class CollectiveTransport(Transport):
    name = "collective"
    heap_bytes = 0

    def __init__(self, group: Group, local: Local) -> None:
        self.group, self.local = group, local
        backend = group.backend(local.device.type) if group.size > 1 else "nccl"
        if backend is None:
            raise ValueError(
                f"device={local.device} is not served by this group's backend. Use a gloo group "
                "for the CPU, and an NCCL or gloo group for GPUs."
            )
        self.capturable = backend == "nccl"
        size = local.zero_copy_rows, local.shape.hidden
        self.expert_rows = torch.empty(size, dtype=local.shape.dtype, device=local.device)

    def dispatch_leg(
        self, form: RowFormat, tokens: int, round_: int, fixed: bool, plan: Plan | None
    ) -> DispatchLeg:
        return _Scatter(self, form, tokens, round_, fixed, plan)

    def combine_leg(self, form: RowFormat, plan: Plan, round_: int) -> CombineLeg:
        return _Gather(self, form, plan, round_)

    def move(self, src: Rows, dst: Rows, span: Span, fan: int) -> None:
        self.local.kernels.permute(src, dst, span, fan, self.local.target)

    def close(self) -> None:
        del self.expert_rows
