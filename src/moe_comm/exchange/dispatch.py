"""The stages of a dispatch."""

from collections.abc import Generator
from typing import NamedTuple

import torch
from torch import Tensor

from moe_comm import packing, routing, tags
from moe_comm.context import Local
from moe_comm.fp8_format import ScaleKind, empty_scales
from moe_comm.packing import Form
from moe_comm.plan import (
    Arrangement,
    Batch,
    Counted,
    Hop,
    Incoming,
    Layout,
    Outgoing,
    Plan,
    Summary,
)
from moe_comm.ranges import stage
from moe_comm.routing import Mail
from moe_comm.rows import RowFormat, Rows, Span, as_bytes
from moe_comm.shape import MAX_ROWS
from moe_comm.tally import Tally
from moe_comm.tape import RowCount
from moe_comm.transports.base import DispatchLeg, Message, Transport

# A plan that a tape can replay has room for all that its rounds could bring, up to so many tokens.
_MOST_ROOM = 2**22


class Payload(NamedTuple):
    data: Tensor
    scales: Tensor | None  # Those that came with the data.
    cast: ScaleKind | None
    column_major: bool
    form: RowFormat

    @property
    def dtypes(self) -> tuple[torch.dtype, torch.dtype | None]:
        """Of the batch's tokens and scales."""
        if self.cast:
            return torch.float8_e4m3fn, self.form.scale_dtype
        return self.data.dtype, None if self.scales is None else self.scales.dtype


class Request(NamedTuple):
    """A route that has no plan yet."""

    ids: Tensor
    weights: Tensor | None
    layout: Layout
    align: int
    capacity: int | None

    @property
    def form(self) -> Form:
        return Form(self.layout, self.align, self.capacity is not None, self.weights is not None)


def _raw(data: Tensor, scales: Tensor | None, row_map: Tensor | None = None) -> Rows:
    return Rows(as_bytes(data), None if scales is None else as_bytes(scales), row_map)


def _new_summary(local: Local, request: Request, rows: int) -> Summary:
    shape, counts = local.shape, request.ids.new_empty(local.shape.local_experts, dtype=torch.int32)
    if request.layout != "rank":
        return Summary(counts, torch.empty_like(counts) if request.layout == "expert" else None)
    ids = request.ids.new_empty(rows, shape.top_k)
    weights = None if request.weights is None else torch.empty_like(ids, dtype=torch.float32)
    return Summary(counts, counts.new_empty(shape.ranks), ids, weights)


def _new_outputs(local: Local, payload: Payload, plan: Plan) -> tuple[Tensor, Tensor | None]:
    rows, form = plan.arrangement.batch_shape(local.shape), payload.form
    dtype, scale_dtype = payload.dtypes
    tokens = torch.empty(*rows, form.width, dtype=dtype, device=local.device)
    if scale_dtype is None:
        return tokens, None
    size = *rows, form.scale_width
    return tokens, empty_scales(size, scale_dtype, payload.column_major, local.device)


def count(local: Local, tally: Tally) -> Counted:
    """This is where the host waits."""
    counted = tally.read(local.shape.local_experts)
    local.status.raise_fatal()
    return counted


class Delivery:
    """One dispatch. `whole` says that its receive follows at once, so its send may wait."""

    def __init__(
        self,
        local: Local,
        transport: Transport,
        payload: Payload,
        route: Request | Plan,
        out: tuple[Tensor, Tensor | None] | None,
        whole: bool,
    ) -> None:
        self.local, self._transport, self.payload, self._out = local, transport, payload, out
        self.request = route if isinstance(route, Request) else None
        self._plan = route if isinstance(route, Plan) else None
        if isinstance(route, Plan):
            layout, self.fixed = route.arrangement.layout, route.arrangement.fixed
            traits = tags.REUSED
        else:
            layout, self.fixed = route.layout, route.capacity is not None
            traits = tags.WEIGHTED * (route.weights is not None)
        traits |= tags.FIXED * self.fixed
        self._tag = tags.tag(local.shape, layout, payload.form, payload.cast, traits)
        self._previews = whole and not self.fixed and not local.status.masking
        self._tally: Tally | None = None
        self._hops: list[Hop] = []
        self.words: Tensor | None = None  # Of a new plan that may have fixed sizes.
        self._resumed = False
        self.survey: Tensor | None = None

    def resumed(self, words: Tensor, survey: Tensor | None) -> Generator[None, None, Batch]:
        """Goes on from a first round that a tape has sent, and has had counted."""
        self.words, self.survey, self._resumed = words, survey, True
        self._tally = self.local.tallies[True]
        return self.stages()

    def stages(self) -> Generator[None, None, Batch]:
        shape, first = self.local.shape, 0
        self._begin()
        while burst := shape.burst(first, self._plan.rounds if self._plan else shape.waves):
            legs = [self._send(round_) for round_ in burst]
            yield
            for round_, leg in zip(burst, legs, strict=True):
                self._receive(round_, leg)
            first = burst.stop
        return self._end()

    def _begin(self) -> None:
        local, request, tokens = self.local, self.request, self.payload.data.shape[0]
        if request is None:
            assert self._plan is not None
            self._outgoing = self._plan.outgoing
            return
        shape, form = local.shape, request.form
        if not self._resumed:
            self.survey = routing.survey_table(shape, tokens, local.device)
            if form.fixed or (shape.fixed_rounds == 1 and self._transport.plain_legs):
                self.words = packing.new_words(local, form, tokens)
        if self.words is None:
            self._outgoing = Outgoing.empty(shape, tokens, form.weighted, local.device)
        elif request.capacity is None:
            self._outgoing = packing.outgoing(local, self.words, form, tokens)
        else:
            self._plan = self._plan_in_words(request, request.capacity)

    def _plan_in_words(self, request: Request, rows: int, batches: int = 1) -> Plan:
        assert self.words is not None
        local, form, tokens = self.local, request.form, self.payload.data.shape[0]
        if batches > 1:
            self.words = packing.grown(local, self.words, form, tokens, batches)
        packed = packing.around(local, self.words, form, tokens, rows, batches)
        plan = packing.unpack(local, packed, _new_summary(local, request, rows))
        if not self.fixed:
            plan = plan._replace(arrangement=plan.arrangement._replace(rows=RowCount(rows)))
        self._outgoing = plan.outgoing
        return plan

    def _send(self, round_: int) -> DispatchLeg:
        local, request, shape = self.local, self.request, self.local.shape
        part, preview = shape.round_tokens(round_, self.payload.data.shape[0]), None
        # Every round of a new plan needs the counts of the ranks that had a part in the first.
        vital = tags.VITAL if request is not None and round_ else local.vital
        message = Message(self.payload.form, self._tag | vital, round_, self._plan, self.fixed)
        leg = self._transport.dispatch_leg(message, part.stop - part.start, request is not None)
        if self._resumed and round_ == 0:
            return leg
        if request is not None:
            with stage("route"):
                if round_ == 0 and self.survey is not None:
                    local.kernels.survey(request.ids, self.survey, shape, local.target)
                given = request.ids, request.weights, self.survey, round_
                places = leg.block, self._outgoing, local.status.words
                local.kernels.route(*given, *places, shape, local.target)
            # The host then learns the sizes, and launches what follows, while rows are packed.
            if self._previews and round_ == 0 and (preview := leg.preview()) is not None:
                self._start_tally(request, preview, early=True)
        with stage("pack"):
            self._pack(part, leg.outbox, beside=request is not None and preview is None)
        with stage("send"):
            leg.send(self._outgoing)
        return leg

    def _pack(self, part: slice, outbox: Rows, beside: bool) -> None:
        local, (data, scales, cast, *_) = self.local, self.payload
        if part.stop - part.start < data.shape[0]:
            data, scales = data[part], None if scales is None else scales[part]
        if cast:
            local.kernels.quantize(data, outbox, cast, local.target, beside)
        else:
            rows, span = _raw(data, scales), Span(data.shape[0])
            local.kernels.permute(rows, outbox, span, 1, local.target, beside)

    def _start_tally(self, request: Request, mail: Mail, early: bool) -> Tally:
        local = self.local
        self._tally = local.tallies[early]
        words = self._tally.cleared(local.shape.local_experts)
        local.kernels.tally(mail, request.align, words, local.shape, local.target)
        return self._tally

    def _counted_plan(self, request: Request, mail: Mail) -> Plan:
        local, shape = self.local, self.local.shape
        counted = count(local, self._tally or self._start_tally(request, mail, False))
        rows, rounds = counted.rows(request.layout), shape.rounds(counted.largest)
        if rows > MAX_ROWS:
            raise ValueError(
                f"this batch brings {rows} rows to rank {shape.rank}, above the limit of "
                f"{MAX_ROWS}. Dispatch it in parts."
            )
        # Every rank learns the same rounds, and so makes the same kind of plan.
        roomy = rounds == 1 or rounds * shape.ranks * shape.max_tokens <= _MOST_ROOM
        if self.words is not None and roomy:
            return self._plan_in_words(request, rows, rounds)._replace(counted=counted)
        fan, weighted = shape.top_k, request.weights is not None
        if request.layout == "rank":
            fan, weighted = 1, False
        return Plan(
            local.name,
            Arrangement(request.layout, request.align, rows, False),
            self._outgoing,
            Incoming.empty(counted.tokens, fan, rounds, weighted, local.device),
            _new_summary(local, request, rows),
            torch.zeros(rounds, 2, shape.ranks, dtype=torch.int64, device="cpu"),
            counted=counted,
        )

    def _receive(self, round_: int, leg: DispatchLeg) -> None:
        with stage("wait"):
            local, mail = self.local, leg.receive()
        if self.request is not None and mail is not None:
            plan = self._plan = self._plan or self._counted_plan(self.request, mail)
            totals = local.rows_seen, local.status.words
            with stage("place"):
                local.kernels.place(mail, plan, round_, *totals, local.shape, local.target)
            self._hops += leg.hops
        assert self._plan is not None
        plan = self._plan
        self._out = self._out or _new_outputs(local, self.payload, plan)
        arrived, span = leg.rows(plan), plan.span(round_, local.shape)
        with stage("pull"):
            self._transport.move(arrived, _raw(*self._out, plan.incoming.rows), span, plan.fan)
        self._transport.count(arrived, span)

    def _end(self) -> Batch:
        assert self._out is not None and self._plan is not None
        plan = self._plan._replace(hops=tuple(self._hops)) if self._hops else self._plan
        if (align := plan.arrangement.align) > 1:
            for plane in _raw(*self._out)[:2]:
                if plane is not None and plane.numel():
                    ends = plan.summary[:2]
                    self.local.kernels.zero_gaps(plane, *ends, align, self.local.target)
        return Batch(self._out[0], self._out[1], *plan.summary, plan)
