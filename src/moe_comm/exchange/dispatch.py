"""The stages of a dispatch."""

from collections.abc import Callable, Generator
from typing import NamedTuple

import torch
from torch import Tensor

from moe_comm.context import Local
from moe_comm.fp8_format import ScaleKind, empty_scales
from moe_comm.plan import (
    Arrangement,
    Batch,
    Incoming,
    Layout,
    Outgoing,
    Plan,
    Summary,
    Unwrapped,
    Wrapped,
)
from moe_comm.routing import Mail
from moe_comm.rows import RowFormat, Rows, Span, as_bytes
from moe_comm.shape import MAX_ROWS
from moe_comm.transports.base import Transport

Sizes = Callable[[], list[int]]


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


def _pack(local: Local, payload: Payload, part: slice, outbox: Rows, beside: bool) -> None:
    data, scales = payload.data, payload.scales
    if part.stop - part.start < data.shape[0]:
        data, scales = data[part], None if scales is None else scales[part]
    if payload.cast:
        local.kernels.quantize(data, outbox, payload.cast, local.target, beside)
    else:
        rows, span = _raw(data, scales), Span(data.shape[0])
        local.kernels.permute(rows, outbox, span, 1, local.target, beside)


def _tally(local: Local, request: Request, mail: Mail, early: bool) -> Sizes:
    """Starts counting a batch's rows. Calling the result is where the host waits."""
    sizes = local.tallies[early]
    local.kernels.tally(mail, request.align, sizes, local.shape, local.target)
    counted = None
    if local.device.type == "cuda":
        counted = torch.cuda.Event()
        counted.record()

    def read() -> list[int]:
        if counted is not None:
            counted.synchronize()
        local.status.raise_fatal()
        return sizes.tolist()

    return read


def _new_plan(
    local: Local, request: Request, outgoing: Outgoing, mail: Mail, sizes: Sizes | None
) -> Plan:
    shape, layout, rows = local.shape, request.layout, request.capacity
    tokens, rounds, splits = shape.ranks * shape.max_tokens, shape.waves, None
    if rows is None:
        expert_rows, tokens, largest = (sizes or _tally(local, request, mail, False))()
        rows, rounds = tokens if layout == "rank" else expert_rows, shape.rounds(largest)
        splits = torch.zeros(rounds, 2, shape.ranks, dtype=torch.int64, device="cpu")
        if rows > MAX_ROWS:
            raise ValueError(
                f"this batch brings {rows} rows to rank {shape.rank}, above the limit of "
                f"{MAX_ROWS}. Dispatch it in parts."
            )
    weighted, new = request.weights is not None, outgoing.visits.new_empty
    counts = new(shape.local_experts)
    if layout == "rank":
        incoming = Incoming.empty(tokens, 1, rounds, False, local.device)
        ids = new(rows, shape.top_k, dtype=request.ids.dtype)
        weights = new(rows, shape.top_k, dtype=torch.float32) if weighted else None
        summary = Summary(counts, new(shape.ranks), ids, weights)
    else:
        incoming = Incoming.empty(tokens, shape.top_k, rounds, weighted, local.device)
        offsets = new(shape.local_experts) if layout == "expert" else None
        summary = Summary(counts, offsets, None, None)
    arrangement = Arrangement(layout, request.align, rows, request.capacity is not None)
    return Plan(local.name, arrangement, outgoing, incoming, summary, splits)


def _new_outputs(local: Local, payload: Payload, plan: Plan) -> tuple[Tensor, Tensor | None]:
    rows, form = plan.arrangement.batch_shape(local.shape), payload.form
    dtype, scale_dtype = payload.dtypes
    tokens = torch.empty(*rows, form.width, dtype=dtype, device=local.device)
    if scale_dtype is None:
        return tokens, None
    size = *rows, form.scale_width
    return tokens, empty_scales(size, scale_dtype, payload.column_major, local.device)


def deliver(
    local: Local,
    transport: Transport,
    payload: Payload,
    route: Request | Plan,
    out: tuple[Tensor, Tensor | None] | None,
    whole: bool,
) -> Generator[None, None, Batch]:
    """`whole` says that the receive follows at once, so that the send may wait for other ranks."""
    shape, kernels, target, status = local.shape, local.kernels, local.target, local.status.words
    tokens, form = payload.data.shape[0], payload.form
    if isinstance(route, Plan):
        request, reused, outgoing, fixed = None, route, route.outgoing, route.arrangement.fixed
    else:
        request, reused, fixed = route, None, route.capacity is not None
    plan, first, sizes = reused, 0, None
    hops: list[tuple[Wrapped, Unwrapped]] = []
    while burst := shape.burst(first, shape.waves if plan is None else plan.rounds):
        legs = []
        for round_ in burst:
            part, preview = shape.round_tokens(round_, tokens), None
            leg = transport.dispatch_leg(form, part.stop - part.start, round_, fixed, reused)
            if request is not None:
                ids, weights, block = request.ids, request.weights, leg.block
                if round_ == 0:
                    outgoing = Outgoing.empty(shape, tokens, weights is not None, local.device)
                    survey = kernels.survey(ids, shape, target)
                kernels.route(ids, weights, survey, round_, block, outgoing, status, shape, target)
                # The host then learns the sizes, and launches what follows, while rows are packed.
                if whole and not fixed and round_ == 0 and (preview := leg.preview()) is not None:
                    sizes = _tally(local, request, preview, True)
            _pack(local, payload, part, leg.outbox, beside=request is not None and preview is None)
            leg.send(outgoing)
            legs.append(leg)
        yield

        for round_, leg in zip(burst, legs, strict=True):
            mail = leg.receive()
            if request is not None and mail is not None:
                plan = plan or _new_plan(local, request, outgoing, mail, sizes)
                kernels.place(mail, plan, round_, local.rows_seen, status, shape, target)
            assert plan is not None
            out = out or _new_outputs(local, payload, plan)
            arrived, rows = leg.rows(plan), _raw(*out, plan.incoming.rows)
            span = plan.span(round_, shape)
            transport.move(arrived, rows, span, plan.fan)
            transport.count(arrived, span)
            hops += leg.hops
        first = burst.stop

    assert out is not None and plan is not None
    plan = plan._replace(hops=tuple(hops)) if hops else plan
    if (align := plan.arrangement.align) > 1:
        for plane in rows.data, rows.scales:
            if plane is not None and plane.numel():
                kernels.zero_gaps(plane, plan.summary.counts, plan.summary.offsets, align, target)
    return Batch(out[0], out[1], *plan.summary, plan)
