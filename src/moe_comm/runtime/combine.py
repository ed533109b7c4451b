"""The stages of a combine, and the order in which they run."""

from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor

from moe_comm.formats import tags
from moe_comm.formats.maps import RecvMaps
from moe_comm.formats.quant import row_format
from moe_comm.formats.rows import LINE, RowFormat, Rows, Span, Terms
from moe_comm.runtime.barriers import Barriers
from moe_comm.runtime.combine_args import CombineArgs
from moe_comm.runtime.launch_plan import Player, Stages
from moe_comm.transports.base import CombineTransfer, Message, Transport
from moe_comm.transports.nvshmem.gemm_signals import Counters
from moe_comm.transports.nvshmem.intranode import IntranodeTransport

COMBINE = "push", "send_and_wait", "sum"  # A round that has no pause.
CHAINED_COMBINES = ("push_to_sum",), ("barrier_to_sum",)  # The same if it is `chained`.


class CombineStages(Stages):
    """Each expert rank sends the owner one sum for a token, and the owner adds those by rank.

    With zero-copy only row numbers are sent, and the owner reads the rows where they are.
    """

    RANGES: ClassVar = {
        **{name: (name,) for name in ("push", "send", "wait")},
        **{"send_and_wait": ("send", "wait"), "sum": ("sum",), "barrier": ()},
        **dict.fromkeys(("push_to_sum", "barrier_to_sum"), ("push", "send", "wait", "sum")),
    }
    args: CombineArgs

    def __init__(self, transport: Transport, args: CombineArgs) -> None:
        super().__init__(transport, args)
        if not (transport.chains and args.can_chain()):
            self.names = [name for name in self.names if (name,) not in CHAINED_COMBINES]
        self._transfers: dict[int, CombineTransfer] = {}
        self._own: Tensor | None = None  # `y`, if this rank's own rows were left there.
        layout, width = args.plan_layout.spec.layout, args.y.shape[-1]
        self._in_place = args.zero_copy and transport.peer_lines is not None
        self._by_slot = layout != "rank" if self._in_place else args.mode.by_slot
        self._fan = self.context.config.top_k if self._by_slot else self.context.config.fanout
        if self._in_place:
            form, bits = RowFormat(torch.int32, LINE // 4), tags.ZERO_COPY
        else:
            form = row_format(width) if args.fp8 else RowFormat(args.y.dtype, width)
            bits = tags.BY_SLOT * self._by_slot
        tag = tags.tag(
            self.context.config, layout, form, None, bits | tags.COMBINE | tags.FIXED * args.fixed
        )
        tag = tags.along_plan(tag | self.context.fatal, args.serial, args.label)
        self._message = Message(form, tag, args, bool(bits & tags.BY_SLOT))

    def _row_indices(self, inboxes: Rows) -> Tensor:
        """The inbox of a zero-copy combine, as int32 `[tokens, fan]`."""
        size = self.context.config.round_size * self._fan
        return inboxes.data.view(-1)[:size].view(-1, self._fan)

    def _maps_to_push(self, inboxes: Rows) -> RecvMaps:
        """If a GEMM is still writing the rows, it first pushes some of them as they are written."""
        args, maps = self.args, self.args.recv_maps()
        if (follows := args.mode.follows) is None:
            return maps
        assert isinstance(self.transport, IntranodeTransport)
        strides, counts = (args.signals.stride(0), args.signals.stride(1)), args.kept_meta().counts
        gemm = Counters(args.signals, *strides, counts, args.experts, *follows[:2])
        left = args.unsent_maps()
        self.transport.push_finished()(
            gemm, args.y, inboxes, args.span(), (maps, left), follows.sms
        )
        return left

    def _results(self, maps: RecvMaps) -> tuple[Rows, Terms]:
        """What an expert rank adds up."""
        args, mode = self.args, self.args.mode
        weights = maps.weights if args.row_weights is None else args.row_weights
        terms = Terms(maps.num_valid, weights if mode.weighted else None, scale=mode.scale)
        rows = maps.rows if args.row_map is None else args.row_map
        return Rows(args.y, row_map=None if mode.per_token else rows), terms

    def _match(self, beside_push: bool) -> None:
        """Applies the caller's own ids and weights, if there are any, to the plan's slots."""
        if (args := self.args).slot_ids is not None:
            context, given = self.context, (args.slot_ids, args.slot_weights, args.send_maps())
            written = *args.matched_slots(), context.status.words
            context.kernels.match_slots(
                *given, *written, context.config, context.limits, beside_push
            )

    def barrier(self) -> None:
        if self.transport.has_barriers:
            self.transport.combine(self._message).barrier()

    def push(self) -> None:
        self._push()
        self._match(beside_push=self.transport.has_launch_plans)

    def _push(self) -> None:
        args, mode, transport, context = self.args, self.args.mode, self.transport, self.context
        transfer = self._transfers[args.round] = transport.combine(self._message)
        maps, inboxes, span = self._maps_to_push(transfer.inboxes), transfer.inboxes, args.span()
        if self._in_place:
            assert inboxes.table is not None
            places = args.first_row, self._row_indices(inboxes), inboxes.table
            return context.kernels.send_row_indices(maps, *places, span, context.limits)
        results, terms = self._results(maps)
        plain = args.plan_layout.spec.layout == "rank" and terms.weights is None and mode.scale == 1
        # A caller's `out` might overlap `y`, which could then not be read late.
        may_stay = not args.written and args.bias is None and not mode.per_token
        if self._by_slot:
            context.kernels.scatter_by_topk(args.y, inboxes, maps, span, context.limits)
        elif not (plain or mode.per_token) or inboxes.scales is not None:
            transport.reduce(results, inboxes, span, args.plan_layout.fan, terms)
        elif may_stay and transport.push_others(results, inboxes, span):
            self._own = args.y
        else:
            transport.copy(results, inboxes, span, 1)
        transport.count(inboxes, span)

    def send(self) -> None:
        self._transfers[self.args.round].send()

    def wait(self) -> None:
        self._transfers[self.args.round].wait()

    def send_and_wait(self) -> None:
        self._transfers[self.args.round].send_and_wait()

    def _arrived(self, transfer: CombineTransfer, by_rank: bool) -> tuple[Rows, Terms]:
        """What an owner adds up. `by_rank` asks for each term's rank, needed or not."""
        args, transport, maps, own = self.args, self.transport, self.args.send_maps(), self._own
        slot_ranks, weights = maps.slot_ranks, maps.slot_weights if args.mode.weighted else None
        if args.slot_ids is not None:
            slot_ranks, weights = args.matched_slots()
        ranks = args.of_round(slot_ranks if self._by_slot else maps.ranks)
        rows = transfer.rows()
        if self._in_place:
            lookups = self._row_indices(transfer.inboxes), transport.peer_lines, ranks, rows.table
            rows = Rows(transport.expert_rows, None, *lookups)
        silent = transport.silent if self.context.status.masking else None
        terms = Terms(
            None if self._by_slot else args.of_round(maps.num_dst_ranks),
            args.of_round(weights) if self._by_slot else None,
            ranks if by_rank or self._by_slot or silent is not None or own is not None else None,
            silent,
            tuple(args.of_round(b) for b in (args.bias, args.second_bias) if b is not None),
            own=None if own is None else (self.context.config.rank, own),
        )
        return rows, terms

    def sum(self) -> None:
        """The owner's sums, over a token's slots or over its destination ranks."""
        args, transport, tokens = self.args, self.transport, self.args.round_tokens()
        rows, terms = self._arrived(self._transfers.pop(args.round), False)
        transport.reduce(rows, Rows(args.of_round(args.out)), Span(tokens), self._fan, terms)
        if self._in_place:
            transport.count(rows, Span(tokens * self._fan))

    def push_to_sum(self, after_barrier: bool = False) -> None:
        with self.transport.chained():
            if after_barrier:
                self.barrier()
            self.push()
            self.send_and_wait()
            self.sum()

    def barrier_to_sum(self) -> None:
        self.push_to_sum(after_barrier=True)


def run_combine(
    transport: Transport, args: CombineArgs, play: Player, barriers: Barriers, whole: bool
) -> Iterator[Tensor | None]:
    """Yields the sums. Unless it is `whole`, it first yields None after each group of sends."""
    depth, rounds = transport.context.config.pipeline_depth, range(args.rounds)
    fused = whole and depth == 1  # Whether a round's signal and wait share a launch.
    for first in rounds[::depth]:
        group = rounds[first : first + depth]
        for args.round in group:
            waits = barriers.begin_combine(args)
            stages = ("barrier",) * waits + (COMBINE if fused else ("push", "send"))
            play(CHAINED_COMBINES[waits] if fused and args.chained else stages, args)
        if not whole:
            yield None
        for args.round in group:
            if not fused:
                play(("wait", "sum"), args)
            barriers.end_combine(args)
    yield args.result()
