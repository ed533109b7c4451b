"""The stages of a combine."""

from collections.abc import Generator

import torch
from torch import Tensor

from moe_comm.context import Local
from moe_comm.fp8_format import fp8_format
from moe_comm.plan import Plan
from moe_comm.rows import LINE, RowFormat, Rows, Span
from moe_comm.transports.base import Transport


def _of_round(tensor: Tensor, part: slice) -> Tensor:
    return tensor if part.stop - part.start == tensor.shape[0] else tensor[part]


def _output(rows: Tensor, plan: Plan, out: Tensor | None) -> Tensor:
    return rows.new_empty(plan.num_tokens, rows.shape[-1]) if out is None else out


def push(
    local: Local, transport: Transport, y: Tensor, plan: Plan, out: Tensor | None, fp8: bool
) -> Generator[None, None, Tensor]:
    """Each expert rank sends the owner one sum for a token, and the owner adds those by rank."""
    shape, reduce, incoming = local.shape, local.kernels.reduce, plan.incoming
    form = fp8_format(y.shape[-1]) if fp8 else RowFormat(y.dtype, y.shape[-1])
    results, out = Rows(y, row_map=incoming.rows), _output(y, plan, out)
    copies = plan.arrangement.layout == "rank" and incoming.weights is None
    for first in range(0, plan.rounds, shape.waves):
        legs = {}
        for round_ in shape.burst(first, plan.rounds):
            leg = legs[round_] = transport.combine_leg(form, plan, round_)
            span = plan.span(round_, shape)
            if copies and leg.inboxes.scales is None:
                transport.move(results, leg.inboxes, span, 1)
            else:
                depths, weights = incoming.depths, incoming.weights
                reduce(results, leg.inboxes, span, plan.fan, depths, weights, local.target)
            transport.count(leg.inboxes, span)
            leg.send()
        yield

        for round_, leg in legs.items():
            part = shape.round_tokens(round_, plan.num_tokens)
            sums, visits = Rows(_of_round(out, part)), _of_round(plan.outgoing.visits, part)
            reduce(leg.receive(), sums, Span(len(visits)), shape.fanout, visits, None, local.target)
    return out


def pull(
    local: Local, transport: Transport, first_row: int, plan: Plan, out: Tensor | None
) -> Generator[None, None, Tensor]:
    """Only row numbers are sent. The owner reads the rows where the experts wrote them."""
    shape, kernels, outgoing = local.shape, local.kernels, plan.outgoing
    if plan.arrangement.layout == "rank":
        peers, weights = outgoing.ranks, None
    else:
        peers, weights = outgoing.slot_ranks, outgoing.slot_weights
    fan, out = peers.shape[1], _output(transport.expert_rows, plan, out)
    for round_ in range(plan.rounds):
        leg = transport.combine_leg(RowFormat(torch.int32, LINE // 4), plan, round_)
        numbers = leg.inboxes.data.view(-1)[: shape.max_tokens * fan].view(-1, fan)
        span = plan.span(round_, shape)
        kernels.announce(plan.incoming, first_row, numbers, leg.inboxes.table, span, local.target)
        leg.send()
        yield

        part = shape.round_tokens(round_, plan.num_tokens)
        results = Rows(
            transport.expert_rows,
            row_map=numbers,
            map_table=leg.receive().table,
            table=transport.peer_lines,
            peers=_of_round(peers, part),
        )
        sums, span = Rows(_of_round(out, part)), Span(part.stop - part.start)
        scaled = None if weights is None else _of_round(weights, part)
        kernels.reduce(results, sums, span, fan, None, scaled, local.target)
        transport.count(results, Span(span.most * fan))
    return out
