"""A call that recurs is taped, and a later one with arguments of the same traits is replayed.

Those traits have passed the checks before, so a replay needs none. Every microsecond here counts.
"""

from collections.abc import Callable, Generator
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, is_grad_enabled

from moe_comm import packing, tape
from moe_comm.context import Local
from moe_comm.exchange.combine import Summing
from moe_comm.exchange.dispatch import Delivery, count
from moe_comm.plan import Batch, Counted, Layout, Packed, Plan, Summary
from moe_comm.shape import MAX_ROWS
from moe_comm.tape import Launch, Slots, Tape, traits
from moe_comm.transports.base import Transport

T = TypeVar("T")

# A key, whose first part says that the call has no pause; the slots, with None for what the call
# itself makes; and the rows of the batch.
Call = tuple[tuple[Any, ...], Slots, int]

# The slots of a dispatch, after x and its scales, ids and weights.
_TOKENS, _SCALES, _WORDS, _COUNTS, _ENDS, _IDS, _WEIGHTS, _SURVEY = range(4, 12)
_PER_ROW = _TOKENS, _SCALES, _IDS, _WEIGHTS

_MOST_KEYS = 1024
_BAD_ARGUMENT = AttributeError, IndexError, TypeError, RuntimeError, ValueError  # For the checks.
_SIZES = int, type(None)


def _plan_traits(plan: Any) -> tuple[tuple[Any, ...] | None, int]:
    """None unless its sizes are fixed; and its rows. Strides mean little below two of those."""
    if (packed := plan.packed) is None or packed.sizes.numel():
        return None, 0
    trained = packed.weights is not None and packed.weights.requires_grad
    rows, *more = packed.rows.shape
    return (plan.dispatcher, packed.form, packed.tokens.shape, min(rows, 2), *more, trained), rows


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
            slots[_WORDS:_IDS] = plan.packed.words, counts, None if ends is counts else ends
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


def _new_batch(name: str, shared: tuple[Any, ...], slots: Any, _: None) -> Batch:
    summary = Summary(*slots[_COUNTS:_SURVEY])
    plan = packing.folded(name, Packed(slots[_WORDS], *shared), summary)
    return Batch(slots[_TOKENS], slots[_SCALES], *summary, plan)


def _counted_batch(name: str, shared: tuple[Any, ...], slots: Any, counted: Counted) -> Batch:
    summary, tokens = Summary(*slots[_COUNTS:_SURVEY]), slots[_TOKENS]
    packed = Packed._make((slots[_WORDS], *shared[:3], shared[3].new_empty(len(tokens), 0), None))
    return Batch(tokens, slots[_SCALES], *summary, packing.folded(name, packed, summary, counted))


def _batch_along(slots: Any, plan: Plan) -> Batch:
    return Batch(slots[_TOKENS], slots[_SCALES], *plan.summary, plan)


def _last(slots: Slots, _: object) -> Tensor | None:
    return slots[-1]


class Halves:
    """A whole dispatch whose host waits for its row count between two tapes."""

    def __init__(self, local: Local, layout: Layout, send: Tape, receive: Tape | None) -> None:
        self._local, self._layout, self._send, self._receive = local, layout, send, receive

    def stages(self, slots: Any, delivery: Callable[[], Delivery]) -> Generator[None, None, Batch]:
        """The delivery takes over if the second tape does not serve."""
        local, tally = self._local, self._local.tallies[True]
        tally.cleared(local.shape.local_experts)
        self._send.run(slots, 0, None, stream := local.target.stream())
        counted = count(local, tally)
        rows = counted.rows(self._layout)
        if self._receive and counted.largest <= local.shape.max_tokens and rows <= MAX_ROWS:
            return self._receive.run(slots, rows, counted, stream)
        return (yield from delivery().resumed(slots[_WORDS], slots[_SURVEY]))


class Replays(dict[tuple[Any, ...], Any]):
    """The tapes of one engine by key, or their `Halves`. A key that was met once has None."""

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

    def _taping(
        self, call: Call, stages: Generator[None, None, T]
    ) -> Generator[None, None, tuple[T, list[list[Launch]]]]:
        assert self.transport is not None
        lists: list[list[Launch]] = []
        result = yield from tape.record(stages, None if call[0][0] else self.transport.flush, lists)
        return result, lists

    def _cut(
        self, slots: Slots, lists: list[list[Launch]], made: Slots
    ) -> tuple[list[Any] | None, list[int]]:
        """The stretches, and the slots that the call made. `made` is how it left the last ones."""
        new = [at for at in range(len(slots) - len(made), len(slots)) if slots[at] is None]
        for at in new:
            slots[at] = made[at - len(slots)]
        native = None if self.transport is None else self.transport.native
        return None if native is None else tape.cut(native, lists, slots), new

    def record_dispatch(
        self, call: Call, delivery: Delivery, reused: bool
    ) -> Generator[None, None, Batch]:
        batch, lists = yield from self._taping(call, delivery.stages())
        (key, slots, _), plan, local, payload = call, batch.plan, delivery.local, delivery.payload
        waited = not reused and plan.counted is not None
        copied = slots[0] is None or payload.data.dtype != slots[0].dtype  # By autocast.
        if copied or plan.packed is None or (waited and len(batch.tokens) < 2):
            return batch
        made = [plan.packed.words, *plan.summary, delivery.survey]
        made = [batch.tokens, batch.scales, *([None] * len(made) if reused else made)]
        stretches, new = self._cut(slots, lists, made)
        if stretches is None:
            return batch
        shared, target = (plan.dispatcher, plan.packed[1:]), local.target
        if reused:
            self[key] = Tape(target, stretches, slots, new, _batch_along, _PER_ROW)
        elif not waited:
            self[key] = Tape(target, stretches, slots, new, partial(_new_batch, *shared))
        else:
            early, result = {_WORDS, _SURVEY}, partial(_counted_batch, *shared)
            send = Tape(target, stretches[:1], slots, early, _last)
            receive = Tape(target, stretches[1:], slots, {*new} - early, result, _PER_ROW)
            # The stride of column-major scales follows the rows.
            layout = plan.arrangement.layout
            self[key] = Halves(local, layout, send, None if payload.column_major else receive)
        return batch

    def record_sums(
        self, call: Call, stages: Generator[None, None, Tensor], in_place: bool = False
    ) -> Generator[None, None, Tensor]:
        out, lists = yield from self._taping(call, stages)
        key, slots, _ = call
        if in_place:  # The launches have the address of the whole region, and not of y.
            slots[0] = None
        stretches, new = self._cut(slots, lists, [out])
        if stretches is not None and self.transport is not None:
            self[key] = Tape(self.transport.local.target, stretches, slots, new, _last)
        return out
