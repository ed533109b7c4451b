"""Hands out the zero-copy rows that no call in flight is using."""

import math
from typing import get_args

from torch import Tensor

from moe_comm.errors import MoECommError
from moe_comm.plan import Plan
from moe_comm.runtime.args import CallArgs
from moe_comm.runtime.scheduler import Kind, Scheduler
from moe_comm.runtime.zero_copy import rows_of, take_rows
from moe_comm.transports.base import Transport
from moe_comm.utils import checks


def _in_flight(scheduler: Scheduler, region: Tensor, kind: Kind) -> list[range]:
    return [rows_of(rows, region) for rows in scheduler.held(kind) if rows.numel()]


def require_free(scheduler: Scheduler, region: Tensor, rows: range) -> None:
    for kind in get_args(Kind):
        for busy in _in_flight(scheduler, region, kind):
            if max(rows.start, busy.start) < min(rows.stop, busy.stop):
                raise MoECommError(
                    f"rows {busy.start} to {busy.stop} hold a {kind} that is in flight. Call its "
                    f"wait() first, or pass first_row={busy.stop}."
                )


def free_row(scheduler: Scheduler, transport: Transport, rows: int) -> int:
    """Where to put so many rows of results: after those in flight, if they fit there."""
    busy = _in_flight(scheduler, transport.expert_rows, "combine")
    if all(taken.start >= rows for taken in busy):
        return 0
    after = max(taken.stop for taken in busy)
    return after if after + rows <= transport.context.zero_copy_rows else 0


def combine_buffer(
    scheduler: Scheduler, transport: Transport, plan: Plan, first_row: int
) -> Tensor:
    """`Dispatcher.combine_buffer` describes it."""
    config, region = transport.context.config, transport.expert_rows
    size = CallArgs(transport.context, plan).batch_layout().shape(config)
    first_row = checks.integer("first_row", first_row, 0)
    if plan.extent is not None:
        if first_row:
            raise ValueError(
                f"first_row={first_row} was passed with the plan of a zero-copy dispatch, whose "
                "results follow its batch. Pass first_row to that dispatch."
            )
        first_row = plan.extent[1]
    require_free(scheduler, region, rows := take_rows(region, first_row, math.prod(size)))
    with scheduler.streams:
        scheduler.barriers.notice_graphs()
        if not scheduler.barriers.all_read:
            transport.wait_for_readers()
    return region[rows.start : rows.stop].view(*size, config.hidden)
