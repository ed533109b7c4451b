"""The stages of a combine."""

from collections.abc import Generator
from typing import NamedTuple

import torch
from torch import Tensor

from moe_comm import tags
from moe_comm.context import Local
from moe_comm.fp8_format import fp8_format
from moe_comm.plan import Plan
from moe_comm.ranges import stage
from moe_comm.rows import LINE, RowFormat, Rows, Span, Terms
from moe_comm.transports.base import CombineLeg, Message, Transport


class Summing(NamedTuple):
    """Other ways to add up than the plan's."""

    weighted: bool = True  # False leaves the plan's weights out.
    # Each row travels as it is, and its owner adds in slot order and rounds once. Not for the
    # rank layout, and only where the transport has `by_slot`.
    by_slot: bool = False
    slot_weights: Tensor | None = None  # float32 [T, K]: by slot or zero-copy, the owner's weights.
    biases: tuple[Tensor, ...] = ()  # Up to two of [T, H], with which a sum begins.
    scale: float = 1.0  # The weight of every row that is pushed with no other.
    per_token: bool = False  # `y` has a row for each incoming token, which is pushed as it is.


PLAIN = Summing()


def _of_round(tensor: Tensor, part: slice) -> Tensor:
    return tensor if part.stop - part.start == tensor.shape[0] else tensor[part]


def _output(rows: Tensor, plan: Plan, out: Tensor | None) -> Tensor:
    return rows.new_empty(plan.num_tokens, rows.shape[-1]) if out is None else out


def _leg(
    local: Local, transport: Transport, form: RowFormat, plan: Plan, round_: int, traits: int
) -> CombineLeg:
    layout, _, _, fixed = plan.arrangement
    tag = tags.tag(local.shape, layout, form, None, traits | tags.FIXED * fixed) | local.vital
    return transport.combine_leg(Message(form, tag, round_, plan, fixed))


def _add_up(
    local: Local,
    transport: Transport,
    rows: Rows,
    plan: Plan,
    round_: int,
    out: Tensor,
    how: Summing,
    own: Tensor | None = None,
) -> None:
    """The owner's sums of one round, over slots or over the ranks that a token visits."""
    part, outgoing = local.shape.round_tokens(round_, plan.num_tokens), plan.outgoing
    depths, weights = None, None
    if how.by_slot:
        ranks, weights = outgoing.slot_ranks, how.slot_weights
        if weights is None and how.weighted:
            weights = outgoing.slot_weights
    else:
        ranks, depths = outgoing.ranks, outgoing.visits
    silent = transport.silent if local.status.masking else None
    terms = Terms(
        None if depths is None else _of_round(depths, part),
        None if weights is None else _of_round(weights, part),
        _of_round(ranks, part) if how.by_slot or silent is not None or own is not None else None,
        silent,
        tuple(_of_round(bias, part) for bias in how.biases),
        own=None if own is None else (local.shape.rank, own),
    )
    sums, span = Rows(_of_round(out, part)), Span(part.stop - part.start)
    with stage("sum"):
        transport.add(rows, sums, span, ranks.shape[1], terms)


def push(
    local: Local,
    transport: Transport,
    y: Tensor,
    plan: Plan,
    out: Tensor | None = None,
    fp8: bool = False,
    how: Summing = PLAIN,
) -> Generator[None, None, Tensor]:
    """Each expert rank sends the owner one sum for a token, and the owner adds those by rank."""
    shape, kernels, incoming = local.shape, local.kernels, plan.incoming
    form = fp8_format(y.shape[-1]) if fp8 else RowFormat(y.dtype, y.shape[-1])
    results = Rows(y, row_map=None if how.per_token else incoming.rows)
    terms = Terms(incoming.depths, incoming.weights if how.weighted else None, scale=how.scale)
    # A caller's `out` might overlap `y`, which could then not be read late.
    may_stay, own = out is None and not how.biases and not how.per_token, None
    unweighted, out = terms.weights is None and how.scale == 1, _output(y, plan, out)
    copies = how.per_token or (plan.arrangement.layout == "rank" and unweighted)
    for first in range(0, plan.rounds, shape.waves):
        legs = {}
        for round_ in shape.burst(first, plan.rounds):
            leg = _leg(local, transport, form, plan, round_, tags.BY_SLOT * how.by_slot)
            span, legs[round_] = plan.span(round_, shape), leg
            with stage("push"):
                if how.by_slot:
                    kernels.spread(y, leg.inboxes, incoming, span, local.target)
                elif not copies or leg.inboxes.scales is not None:
                    transport.add(results, leg.inboxes, span, plan.fan, terms)
                elif may_stay and transport.push_others(results, leg.inboxes, span):
                    own = y
                else:
                    transport.move(results, leg.inboxes, span, 1)
            transport.count(leg.inboxes, span)
            with stage("send"):
                leg.send()
        yield

        for round_, leg in legs.items():
            with stage("wait"):
                rows = leg.receive()
            _add_up(local, transport, rows, plan, round_, out, how, own)
    return out


def pull(
    local: Local, transport: Transport, first_row: int, plan: Plan, out: Tensor | None, how: Summing
) -> Generator[None, None, Tensor]:
    """Only row numbers are sent. The owner reads the rows where the experts wrote them."""
    shape, how = local.shape, how._replace(by_slot=plan.arrangement.layout != "rank")
    peers = plan.outgoing.slot_ranks if how.by_slot else plan.outgoing.ranks
    fan, out = peers.shape[1], _output(transport.expert_rows, plan, out)
    for round_ in range(plan.rounds):
        form = RowFormat(torch.int32, LINE // 4)
        leg, span = (
            _leg(local, transport, form, plan, round_, tags.ZERO_COPY),
            plan.span(round_, shape),
        )
        numbers = leg.inboxes.data.view(-1)[: shape.round_size * fan].view(-1, fan)
        local.kernels.announce(
            plan.incoming, first_row, numbers, leg.inboxes.table, span, local.target
        )
        leg.send()
        yield

        these = _of_round(peers, shape.round_tokens(round_, plan.num_tokens))
        results = Rows(
            transport.expert_rows,
            row_map=numbers,
            map_table=leg.receive().table,
            table=transport.peer_lines,
            peers=these,
        )
        _add_up(local, transport, results, plan, round_, out, how)
        transport.count(results, Span(these.numel()))
    return out
