"""The stages of a dispatch."""

from collections.abc import Generator
from typing import NamedTuple

import torch
from torch import Tensor

from moe_comm import packing, routing, tags
from moe_comm.context import Local
from moe_comm.exchange.streams import wait_for
from moe_comm.fp8_format import ScaleKind, empty_scales
from moe_comm.packing import Form
from moe_comm.plan import Arrangement, Batch, Hop, Incoming, Layout, Outgoing, Plan, Summary
from moe_comm.ranges import stage
from moe_comm.routing import Mail
from moe_comm.rows import RowFormat, Rows, Span, as_bytes
from moe_comm.shape import MAX_ROWS
from moe_comm.transports.base import DispatchLeg, Message, Transport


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
        self._local, self._transport, self._payload, self._out = local, transport, payload, out
        self._request = route if isinstance(route, Request) else None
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
        self._tally: Tensor | None = None
        self._counted: torch.cuda.Event | None = None
        self._hops: list[Hop] = []
        self.survey: Tensor | None = None

    def stages(self) -> Generator[None, None, Batch]:
        shape, first = self._local.shape, 0
        self._begin()
        while burst := shape.burst(first, self._plan.rounds if self._plan else shape.waves):
            legs = [self._send(round_) for round_ in burst]
            yield
            for round_, leg in zip(burst, legs, strict=True):
                self._receive(round_, leg)
            first = burst.stop
        return self._end()

    def _begin(self) -> None:
        local, request, tokens = self._local, self._request, self._payload.data.shape[0]
        if request is not None:
            weighted = request.weights is not None
            if request.capacity is None:
                self._outgoing = Outgoing.empty(local.shape, tokens, weighted, local.device)
            else:
                form = Form(request.layout, request.align, True, weighted)
                summary = _new_summary(local, request, request.capacity)
                self._plan = packing.blank(local, form, tokens, request.capacity, summary)
            self.survey = routing.survey_table(local.shape, tokens, local.device)
        if self._plan is not None:
            self._outgoing = self._plan.outgoing

    def _send(self, round_: int) -> DispatchLeg:
        local, request, shape = self._local, self._request, self._local.shape
        part, preview = shape.round_tokens(round_, self._payload.data.shape[0]), None
        # Every round of a new plan needs the counts of the ranks that had a part in the first.
        vital = tags.VITAL if request is not None and round_ else local.vital
        message = Message(self._payload.form, self._tag | vital, round_, self._plan, self.fixed)
        leg = self._transport.dispatch_leg(message, part.stop - part.start, request is not None)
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
        local, (data, scales, cast, *_) = self._local, self._payload
        if part.stop - part.start < data.shape[0]:
            data, scales = data[part], None if scales is None else scales[part]
        if cast:
            local.kernels.quantize(data, outbox, cast, local.target, beside)
        else:
            rows, span = _raw(data, scales), Span(data.shape[0])
            local.kernels.permute(rows, outbox, span, 1, local.target, beside)

    def _start_tally(self, request: Request, mail: Mail, early: bool) -> Tensor:
        local = self._local
        self._tally = local.tallies[early][: 3 + local.shape.local_experts]
        local.kernels.tally(mail, request.align, self._tally, local.shape, local.target)
        if local.device.type == "cuda":
            self._counted = torch.cuda.Event()
            self._counted.record()
        return self._tally

    def _counted_plan(self, request: Request, mail: Mail) -> Plan:
        """This is where the host waits."""
        local, shape, by_rank = self._local, self._local.shape, request.layout == "rank"
        tally = self._start_tally(request, mail, False) if self._tally is None else self._tally
        if self._counted is not None:
            wait_for(self._counted)
        local.status.raise_fatal()
        expert_rows, tokens, largest, *counts = tally.tolist()
        rows, rounds = tokens if by_rank else expert_rows, shape.rounds(largest)
        if rows > MAX_ROWS:
            raise ValueError(
                f"this batch brings {rows} rows to rank {shape.rank}, above the limit of "
                f"{MAX_ROWS}. Dispatch it in parts."
            )
        fan, weighted = (1, False) if by_rank else (shape.top_k, request.weights is not None)
        return Plan(
            local.name,
            Arrangement(request.layout, request.align, rows, False),
            self._outgoing,
            Incoming.empty(tokens, fan, rounds, weighted, local.device),
            _new_summary(local, request, rows),
            torch.zeros(rounds, 2, shape.ranks, dtype=torch.int64, device="cpu"),
            counted=tuple(counts),
        )

    def _receive(self, round_: int, leg: DispatchLeg) -> None:
        with stage("wait"):
            local, mail = self._local, leg.receive()
        if self._request is not None and mail is not None:
            plan = self._plan = self._plan or self._counted_plan(self._request, mail)
            totals = local.rows_seen, local.status.words
            with stage("place"):
                local.kernels.place(mail, plan, round_, *totals, local.shape, local.target)
            self._hops += leg.hops
        assert self._plan is not None
        plan = self._plan
        self._out = self._out or _new_outputs(local, self._payload, plan)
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
                    self._local.kernels.zero_gaps(plane, *ends, align, self._local.target)
        return Batch(self._out[0], self._out[1], *plan.summary, plan)
