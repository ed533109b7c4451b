"""A call that recurs is taped, and a later one with arguments of the same traits is replayed.

Those traits have passed the checks before, so a replay needs none. Every microsecond here counts.
"""

from collections.abc import Callable, Generator
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, is_grad_enabled

from moe_comm import packing, tape
from moe_comm.exchange.combine import Summing
from moe_comm.exchange.dispatch import Delivery
from moe_comm.plan import Batch, Packed, Plan, Summary
from moe_comm.tape import Launch, Slots, Tape, traits
from moe_comm.transports.base import Transport

T = TypeVar("T")

# A key, whose first part says that the call has no pause; the slots, with None for what the call
# itself makes; and the rows of the batch.
Call = tuple[tuple[Any, ...], list[Any], int]

# The slots of a dispatch, after x and its scales, ids and weights.
TOKENS, SCALES, WORDS, COUNTS, _ENDS, _IDS, _WEIGHTS, SURVEY = range(4, 12)
PER_ROW = TOKENS, SCALES, _IDS, _WEIGHTS

_MOST_KEYS = 1024
_BAD_ARGUMENT = AttributeError, IndexError, TypeError, RuntimeError, ValueError  # For the checks.
_SIZES = int, type(None)


def _plan_traits(plan: Any) -> tuple[tuple[Any, ...] | None, int]:
    """None unless its sizes are fixed; and its rows. Strides mean little below two of those."""
    if (packed := plan.packed) is None or (learnt := packed.sizes.numel()) > 2:
        return None, 0
    rounds = packed.sizes.tolist()[1] if learnt else 0
    trained = packed.weights is not None and packed.weights.requires_grad
    rows, *more = packed.rows.shape
    sizes = packed.tokens.shape, rounds, min(rows, 2), *more
    return (plan.dispatcher, packed.form, sizes, trained), rows


def dispatch_call(
    pauseless: bool, x: Any, ids: Any, weights: Any, options: Any, plan: Any, out: Any
) -> Call | None:
    try:
        data, scales = x if type(x) is tuple else (x, None)
        tokens, more = out if type(out) is tuple else (out, None)
        slots = [data, scales, ids, weights, tokens, more, None, None, None, None, None, None]
        layout, align, capacity, fp8 = options
        # Other types could be equal to these, or have no hash.
        if not (type(layout) is str and type(align) is int and type(capacity) in _SIZES):
            return None
        cast = (fp8.scale, fp8.column_major) if type(fp8) is not bool else fp8
        along, rows = (None, 0) if plan is None else _plan_traits(plan)
        if plan is not None:
            if along is None:
                return None
            counts, ends = plan.summary[:2]
            slots[WORDS:_IDS] = plan.packed.words, counts, None if ends is counts else ends
            if out is not None or capacity is not None or (type(cast) is tuple and cast[1]):
                along = *along, rows  # The checks or the strides depend on them.
        key = pauseless, traits(slots[:6]), layout, align, capacity, cast, along, is_grad_enabled()
        return key, slots, rows
    except _BAD_ARGUMENT:
        return None


def _row_traits(y: Any, rows: int) -> tuple[Any, ...]:
    count, *more = y.shape
    seen = type(y), y.dtype, y.device, y.requires_grad, y.stride(), y.data_ptr() % 16
    return *seen, count == rows, *more


def combine_call(
    pauseless: bool, y: Any, plan: Any, fp8: Any, zero_copy: Any, out: Any, how: Summing, end: int
) -> Call | None:
    """The slots are y, the owner's weights and biases, words and the result.

    `end` is the address at which the zero-copy region ends.
    """
    try:
        along, rows = _plan_traits(plan)
        if along is None or type(fp8) is not bool or type(zero_copy) is not bool:
            return None
        given = how.slot_weights, *how.biases
        # Rows that are read in place are named by their numbers, so their address counts.
        place = (y.data_ptr(), y.data_ptr() + y.nbytes <= end) if zero_copy else None
        seen = _row_traits(y, rows), traits((*given, out)), is_grad_enabled()
        key = pauseless, seen, fp8, place, how[:2], how[4:], along
        return key, [y, *given, plan.packed.words, out], rows
    except _BAD_ARGUMENT:
        return None


def weigh_call(grads: Tensor, y: Tensor, dots: Tensor, plan: Any, scale: float) -> Call | None:
    along, rows = _plan_traits(plan)
    key = True, _row_traits(grads, rows), _row_traits(y, rows), scale, along
    return None if along is None else (key, [grads, y, dots, plan.packed.words, None], rows)


def slots_of(batch: Batch, delivery: Delivery) -> dict[int, Tensor | None]:
    """What a dispatch with a new plan has made."""
    made = batch.tokens, batch.scales, delivery.words, *batch.plan.summary, delivery.survey
    return dict(enumerate(made, TOKENS))


def _new_batch(name: str, shared: tuple[Any, ...], slots: Any, _: None) -> Batch:
    summary = Summary(*slots[COUNTS:SURVEY])
    plan = packing.folded(name, Packed(slots[WORDS], *shared), summary)
    return Batch(slots[TOKENS], slots[SCALES], *summary, plan)


def _batch_along(slots: Any, plan: Plan) -> Batch:
    return Batch(slots[TOKENS], slots[SCALES], *plan.summary, plan)


def last_slot(slots: Slots, _: object) -> Tensor | None:
    return slots[-1]


class Replays(dict[tuple[Any, ...], Any]):
    """The tapes of one engine by key, or `halves.Halves`. A key that was met once has None."""

    def __init__(self, transport: Transport) -> None:
        self.transport = None if transport.native is None else transport
        self.end = transport.expert_rows.data_ptr() + transport.expert_rows.nbytes

    def close(self) -> None:
        self.transport = None
        self.clear()

    def recurs(self, call: Call) -> bool:
        """Taping costs time, which sizes that come only once would not repay."""
        if call[0] in self:
            return True
        if len(self) >= _MOST_KEYS:
            del self[next(iter(self))]
        self[call[0]] = None
        return False

    def taping(
        self, stages: Generator[None, None, T], pauseless: bool, into: list[list[Launch]]
    ) -> Generator[None, None, T]:
        assert self.transport is not None
        return tape.record(stages, None if pauseless else self.transport.flush, into)

    def cut(
        self,
        lists: list[list[Launch]],
        slots: Slots,
        made: dict[int, Tensor | None],
        result: Callable[[Any, Any], Any],
        per_row: tuple[int, ...] = (),
    ) -> Tape | None:
        """`made` fills the slots that are empty. The tape makes those anew."""
        new = [at for at in made if slots[at] is None]
        for at in new:
            slots[at] = made[at]
        if self.transport is None or self.transport.native is None:
            return None
        stretches, target = (
            tape.cut(self.transport.native, lists, slots),
            self.transport.local.target,
        )
        return None if stretches is None else Tape(target, stretches, slots, new, result, per_row)

    def record_dispatch(self, call: Call, delivery: Delivery) -> Generator[None, None, Batch]:
        """For one that does not wait on the host."""
        (key, slots, _), lists = call, list[list[Launch]]()
        batch = yield from self.taping(delivery.stages(), key[0], lists)
        assert batch.plan.packed is not None
        if delivery.request is None:
            made = {TOKENS: batch.tokens, SCALES: batch.scales}
            self[key] = self.cut(lists, slots, made, _batch_along, PER_ROW)
        else:
            result = partial(_new_batch, batch.plan.dispatcher, batch.plan.packed[1:])
            self[key] = self.cut(lists, slots, slots_of(batch, delivery), result)
        return batch

    def record_sums(
        self, call: Call, stages: Generator[None, None, Tensor], in_place: bool = False
    ) -> Generator[None, None, Tensor]:
        (key, slots, _), lists = call, list[list[Launch]]()
        out = yield from self.taping(stages, key[0], lists)
        if in_place:  # The launches have the address of the whole region, and not of y.
            slots[0] = None
        self[key] = self.cut(lists, slots, {len(slots) - 1: out}, last_slot)
        return out
