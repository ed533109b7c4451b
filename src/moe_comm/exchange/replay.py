"""Calls of fixed sizes are taped, and a later one with arguments of the same traits is replayed.

Those traits have passed the checks before, so a replay needs none. Every microsecond here counts.
"""

from collections.abc import Generator
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, is_grad_enabled

from moe_comm import tape
from moe_comm.exchange.combine import Summing
from moe_comm.exchange.dispatch import Delivery, Payload
from moe_comm.plan import Batch, Packed, Plan, Summary
from moe_comm.tape import Launch, Slots, Tape, traits
from moe_comm.transports.base import Transport

T = TypeVar("T")

# A key, whose first part says that no other call runs between the halves; and the slots, with None
# for what the call itself makes.
Call = tuple[tuple[Any, ...], Slots]

_MOST_TAPES = 1024
_BAD_ARGUMENT = AttributeError, TypeError, RuntimeError, ValueError  # The checks will say which.
_SIZES = int, type(None)
_ABSENT: Any = None


def _plan_traits(plan: Any) -> tuple[Any, ...] | None:
    """None unless its sizes are fixed."""
    if (packed := plan.packed) is None or packed.sizes.numel():
        return None
    trained = packed.weights is not None and packed.weights.requires_grad
    return plan.dispatcher, packed.form, packed.tokens.shape, packed.rows.shape, trained


def dispatch_call(
    alone: bool, x: Any, ids: Any, weights: Any, options: Any, plan: Any, out: Any
) -> Call | None:
    """The slots are x and its scales, ids, weights, the batch's two, words, summary and survey."""
    try:
        data, scales = x if type(x) is tuple else (x, None)
        rows, row_scales = out if type(out) is tuple else (out, None)
        slots = [data, scales, ids, weights, rows, row_scales, None, None, None, None, None, None]
        along = None
        if plan is not None:
            if (along := _plan_traits(plan)) is None:
                return None
            counts, ends = plan.summary[:2]
            slots[6:9] = plan.packed.words, counts, None if ends is counts else ends
        layout, align, capacity, fp8 = options
        # Other types could be equal to these, or have no hash.
        if not (type(layout) is str and type(align) is int and type(capacity) in _SIZES):
            return None
        cast = (fp8.scale, fp8.column_major) if type(fp8) is not bool else fp8
        key = alone, traits(slots[:6]), layout, align, capacity, cast, along, is_grad_enabled()
        return key, slots
    except _BAD_ARGUMENT:
        return None


def combine_call(
    alone: bool, y: Any, plan: Any, fp8: Any, zero_copy: Any, out: Any, how: Summing
) -> Call | None:
    """The slots are y, the owner's weights and biases, words and the result."""
    try:
        if (
            (along := _plan_traits(plan)) is None
            or type(fp8) is not bool
            or type(zero_copy) is not bool
        ):
            return None
        given = y, how.slot_weights, *how.biases
        # Rows that are read in place are named by their numbers, so their address counts.
        place = y.data_ptr() if zero_copy else None
        key = alone, traits((*given, out)), fp8, place, how[:2], along, is_grad_enabled()
        return key, [*given, plan.packed.words, out]
    except _BAD_ARGUMENT:
        return None


def _new_batch(name: str, shared: tuple[Any, ...], slots: Any, _: None) -> Batch:
    """As `packing.folded` makes its plan."""
    summary, packed = Summary(*slots[7:11]), Packed(slots[6], *shared)
    plan = Plan(name, _ABSENT, _ABSENT, _ABSENT, summary, None, (), packed)
    return Batch(slots[4], slots[5], *summary, plan)


def _batch_along(slots: Any, plan: Plan) -> Batch:
    return Batch(slots[4], slots[5], *plan.summary, plan)


def _sums(slots: Slots, _: Plan) -> Tensor | None:
    return slots[-1]


class Replays(dict[tuple[Any, ...], Tape]):
    """The tapes of one engine, by key."""

    def __init__(self, transport: Transport) -> None:
        self.transport = None if transport.native is None else transport

    def close(self) -> None:
        self.transport = None
        self.clear()

    def _taping(
        self, call: Call, stages: Generator[None, None, T]
    ) -> Generator[None, None, tuple[T, list[list[Launch]]]]:
        assert self.transport is not None
        lists: list[list[Launch]] = []
        return (
            yield from tape.record(stages, None if call[0][0] else self.transport.flush, lists)
        ), lists

    def _keep(self, call: Call, lists: list[list[Launch]], made: Slots, result: Any) -> None:
        """`made` holds the last slots, as the call left them."""
        key, slots = call
        new = [at for at in range(len(slots) - len(made), len(slots)) if slots[at] is None]
        for at in new:
            slots[at] = made[at - len(slots)]
        if (transport := self.transport) is None or transport.native is None:
            return
        if stretches := tape.cut(transport.native, lists, slots):
            if len(self) == _MOST_TAPES:
                del self[next(iter(self))]
            self[key] = Tape(transport.local.target, stretches, slots, new, result)

    def record_dispatch(
        self, call: Call, delivery: Delivery, payload: Payload, reused: bool
    ) -> Generator[None, None, Batch]:
        batch, lists = yield from self._taping(call, delivery.stages())
        x, plan = call[1][0], batch.plan
        if x is None or payload.data.dtype != x.dtype or plan.packed is None:
            return batch  # Autocast has made a copy.
        if reused:
            self._keep(call, lists, [batch.tokens, batch.scales, *[None] * 6], _batch_along)
        else:
            made = [batch.tokens, batch.scales, plan.packed.words, *plan.summary, delivery.survey]
            self._keep(call, lists, made, partial(_new_batch, plan.dispatcher, plan.packed[1:]))
        return batch

    def record_combine(
        self, call: Call, stages: Generator[None, None, Tensor], in_place: bool
    ) -> Generator[None, None, Tensor]:
        out, lists = yield from self._taping(call, stages)
        if in_place:  # The launches have the address of the whole region, and not of y.
            call[1][0] = None
        self._keep(call, lists, [out], _sums)
        return out
