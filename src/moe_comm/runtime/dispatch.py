"""The stages of a dispatch, and the order in which they run."""

from collections.abc import Iterator
from typing import ClassVar

import torch

from moe_comm.formats import tags
from moe_comm.formats.config import MAX_ROWS
from moe_comm.formats.maps import Destinations
from moe_comm.formats.quant import in_blocks
from moe_comm.formats.routing import RecvRouting
from moe_comm.formats.rows import Rows, Span
from moe_comm.formats.waves import RoundOrder
from moe_comm.plan import Batch
from moe_comm.runtime.barriers import Barriers
from moe_comm.runtime.dispatch_args import DispatchArgs
from moe_comm.runtime.launch_plan import Player, Stages
from moe_comm.transports.base import DispatchTransfer, Message, Transport
from moe_comm.utils.device import allocator
from moe_comm.utils.symbolic import minimum

# A call of one round that has no pause and no host sync.
DISPATCH = "histogram", "route", "pack", "send_and_wait", "place", "pull", "zero_gaps"
CHAINED_DISPATCH = "pack_to_pull", "zero_gaps"  # The same along a plan, if it is `chained`.


class DispatchStages(Stages):
    """Each stage works on round `args.round`."""

    RANGES: ClassVar = {
        **{name: (name,) for name in ("route", "pack", "send", "wait", "place", "pull")},
        **{"histogram": ("route",), "send_and_wait": ("send", "wait")},
        **{"barrier": (), "notify": (), "count": (), "zero_gaps": ()},
        "pack_to_pull": ("pack", "send", "wait", "pull"),
    }
    args: DispatchArgs

    def __init__(self, transport: Transport, args: DispatchArgs) -> None:
        super().__init__(transport, args)
        self._transfers: dict[int, DispatchTransfer] = {}
        # Whether owners write their rows straight into the other ranks' batches.
        self._pushes = args.extent is not None and transport.peer_lines is not None
        present = {
            "barrier": self._pushes,
            "pull": not self._pushes,
            "histogram": args.large,
            "route": args.routed,
            "notify": args.syncs and transport.notifies,
            "count": args.syncs,
            "place": args.routed,
            "pack_to_pull": transport.chains and args.can_chain(),
            "zero_gaps": args.plan_layout.spec.align > 1,
        }
        self.names = [name for name in self.names if present.get(name, True)]

    def _transfer(self) -> DispatchTransfer:
        args, context = self.args, self.context
        if args.round not in self._transfers:
            layout, _, weighted = args.plan_layout.spec
            bits = tags.WEIGHTED * weighted if args.routed else tags.REUSED
            bits |= tags.FIXED * args.fixed
            details: object = args.wire.cast
            if args.extent is not None:
                bits, details = (
                    bits | tags.ZERO_COPY,
                    (details, args.wire.column_major, args.extent),
                )
            tag = tags.tag(context.config, layout, args.wire.form, details, bits)
            serial = args.serial + args.unread * self.transport.has_barriers
            tag = tags.along_plan(tag, serial, args.label)
            # A new plan's later rounds need every rank that was counted in the first.
            later = tags.FATAL_ON_TIMEOUT * minimum(args.round, 1) * args.routed
            tag, nvfp4 = tag + (context.fatal or later), args.wire.cast == "nvfp4"
            message = Message(args.wire.form, tag, args, nvfp4=nvfp4)
            self._transfers[args.round] = self.transport.dispatch(message, args.routed)
        return self._transfers[args.round]

    def _peers_batches(self) -> Rows:
        return self.args.rows_received()._replace(table=self.transport.peer_lines)

    def barrier(self) -> None:
        self._transfer().barrier()

    def histogram(self) -> None:
        args, context = self.args, self.context
        context.kernels.histogram(args.ids, args.histogram, context.config, context.limits)

    def route(self) -> None:
        args, context = self.args, self.context
        given = args.ids, args.weights, args.histogram, args.round
        written = self._transfer().block, args.send_maps(), context.status.words
        to = Destinations(context.config.rank * args.pitch, args.dst_rows if self._pushes else None)
        context.kernels.route(*given, *written, context.config, context.limits, to)

    def notify(self) -> None:
        """Exchanges counts first, so that the host can allocate while the rows are packed."""
        self._count(self._transfer().notify())

    def pack(self, chained: bool = False) -> None:
        args, context, outbox = self.args, self.context, self._transfer().outbox
        rows, span = Rows(*map(args.of_round, args.rows_given()[:2])), Span(args.round_tokens())
        skip_wait = args.routed and args.fixed  # It follows `route`, and needs nothing from it.
        if in_blocks(args.wire.cast):
            cast = args.wire.cast, args.global_scale, context.status.words
            context.kernels.quantize_blocks(rows.data, outbox, *cast, context.limits, skip_wait)
        elif args.wire.cast:
            context.kernels.quantize(rows.data, outbox, args.wire.cast, context.limits, skip_wait)
        elif chained:
            self.transport.copy(rows, outbox, span, 1)
        elif not self._pushes:
            context.kernels.permute(rows, outbox, span, 1, context.limits, skip_wait)
        if self._pushes:
            ranks, fan = args.send_maps().ranks, context.config.fanout
            batches = self._peers_batches()._replace(row_map=args.dst_rows, peers=ranks)
            self.transport.copy(outbox if args.wire.cast else rows, batches, span, fan)
            self.transport.count(batches, Span(span.most * fan))

    def send(self) -> None:
        self._transfer().send()

    def wait(self) -> None:
        self._transfer().wait()

    def send_and_wait(self) -> None:
        self._transfer().send_and_wait()

    def count(self) -> None:
        self._count(self._transfer().received)

    def _count(self, received: RecvRouting) -> None:
        context, align = self.context, self.args.plan_layout.spec.align
        words = context.host_counts.words
        context.kernels.recv_counts(received, align, words, context.config, context.limits)

    def place(self, order: RoundOrder | None = None) -> None:
        args, context = self.args, self.context
        plan = args.recv_maps(), args.meta(), args.kept_meta(), args.batch_layout(), args.span()
        shared = context.rows_seen, context.status.words, context.config, context.limits
        received = self._transfer().received
        if order is not None:
            context.kernels.count_round(received, args.round, order.counts, *shared[2:])
        context.kernels.build_recv_maps(received, *plan, *shared, order, args.sources)
        self._transfer().keep_routing()

    def pull(self) -> None:
        args, arrived, span = self.args, self._transfer().rows(), self.args.span()
        places, fan = args.recv_maps().rows, args.plan_layout.fan
        if args.once:
            places, fan = args.token_rows, 1
        self.transport.copy(arrived, args.rows_received()._replace(row_map=places), span, fan)
        self.transport.count(arrived, span)
        del self._transfers[args.round]

    def pack_to_pull(self) -> None:
        """For maps that are there already."""
        with self.transport.chained():
            self.pack(chained=True)
            self.send_and_wait()
            self.pull()

    def zero_gaps(self) -> None:
        args, context, align = self.args, self.context, self.args.plan_layout.spec.align
        counts, ends, *_ = args.kept_meta()
        assert ends is not None
        for plane in args.rows_received()[:2]:
            if plane is not None:
                context.kernels.zero_gaps(plane, counts, ends, align, context.limits)


def _learn_sizes(transport: Transport, args: DispatchArgs) -> None:
    """Waits on the host for the counts, and allocates the batch."""
    context, config = transport.context, transport.context.config
    counts = context.host_counts.take(config.local_experts)
    context.status.raise_fatal()
    args.rows = counts.tokens if args.plan_layout.spec.layout == "rank" else counts.expert_rows
    if args.rows > MAX_ROWS:
        raise ValueError(
            f"this batch brings {args.rows} rows to rank {config.rank}, above the limit of "
            f"{MAX_ROWS}. Dispatch it in parts."
        )
    args.room, args.rounds = counts.tokens, config.rounds(counts.largest)
    args.syncs, args.expert_counts = False, counts.per_expert
    args.allocate(allocator(context.device), args.batch_shapes())


def _keep_sizes(transport: Transport, args: DispatchArgs) -> None:
    """Makes `Plan.sizes`. Before the batch is placed, only a transport's splits need it."""
    context = transport.context
    splits = [0] * (2 * context.config.ranks * args.rounds * transport.keeps_splits)
    # Ranks that have masked each other may have made different numbers of dispatches.
    serial = 0 if context.status.masking else context.host_counts.taken % tags.SERIALS
    sizes = [args.room, args.rounds, serial, *splits]
    args.sizes = torch.tensor(sizes, dtype=torch.int32, device="cpu")


def run_dispatch(
    transport: Transport, args: DispatchArgs, play: Player, barriers: Barriers, whole: bool
) -> Iterator[Batch | None]:
    """Yields the batch. Unless it is `whole`, it first yields None after each group of sends."""
    context = transport.context
    start = ("barrier",) * barriers.begin_dispatch(args) + ("histogram",)
    first, depth = 0, context.config.pipeline_depth
    fused = whole and depth == 1  # Whether a round's signal and wait share a launch.
    if fused and args.syncs and transport.notifies and not context.status.masking:
        # Unless the call is chained, its rows are packed while the host waits.
        play((*start, "route", "notify", *("pack", "send_and_wait") * (not args.chained)), args)
        _learn_sizes(transport, args)
        play(("place", "pack_to_pull" if args.chained else "pull"), args)
        _keep_sizes(transport, args)
        first = 1
    else:
        play(start, args)
    while first < args.rounds:
        if fused and not args.syncs:
            args.round, first = first, first + 1
            play(CHAINED_DISPATCH[:1] if args.chained and not args.routed else DISPATCH[1:-1], args)
            continue
        group = range(first, min(first + depth, args.rounds))
        for args.round in group:
            play(("route", "pack", "send"), args)
        if not whole:
            yield None
        for args.round in group:
            if args.syncs:
                play(("wait", "count"), args)
                _learn_sizes(transport, args)
                _keep_sizes(transport, args)
                play(("place", "pull"), args)
            else:
                play(("wait", "place", "pull"), args)
        first = group.stop
    if args.plan_layout.spec.align > 1:
        play(("zero_gaps",), args)
    barriers.end_dispatch(args)
    yield args.batch()
