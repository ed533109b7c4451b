"""Tapes for a whole dispatch whose host waits for its row count: one to send, then the rest."""

from collections.abc import Callable, Generator
from functools import partial
from typing import Any

from moe_comm import packing
from moe_comm.exchange.dispatch import Delivery, count
from moe_comm.exchange.replay import (
    COUNTS,
    PER_ROW,
    SCALES,
    SURVEY,
    TOKENS,
    WORDS,
    Call,
    Replays,
    last_slot,
    slots_of,
)
from moe_comm.plan import Batch, Counted, Packed, Summary
from moe_comm.shape import MAX_ROWS
from moe_comm.tape import Launch, Tape


def _batch(name: str, shared: tuple[Any, ...], slots: Any, counted: Counted) -> Batch:
    summary, tokens = Summary(*slots[COUNTS:SURVEY]), slots[TOKENS]
    packed = Packed._make((slots[WORDS], *shared[:3], shared[3].new_empty(len(tokens), 0), None))
    return Batch(tokens, slots[SCALES], *summary, packing.folded(name, packed, summary, counted))


class Halves:
    def __init__(self, delivery: Delivery, send: Tape) -> None:
        assert delivery.request is not None
        self._local, self._form, self._send = delivery.local, delivery.request.form, send
        # The stride of column-major scales follows the rows, so no tape could serve twice.
        self._by_column = delivery.payload.column_major
        self._rests: dict[tuple[int, bool], Tape | None] = {}  # By rounds, and whether rows come.

    def stages(
        self, replays: Replays, slots: Any, delivery: Callable[[], Delivery]
    ) -> Generator[None, None, Batch]:
        local, tally = self._local, self._local.tallies[True]
        tally.cleared(local.shape.local_experts)
        self._send.run(slots, 0, None, stream := local.target.stream())
        counted = count(local, tally)
        rows, rounds = counted.rows(self._form.layout), local.shape.rounds(counted.largest)
        rest = self._rests.get((rounds, rows > 0))
        if rest is None or rows > MAX_ROWS:
            return (yield from self.record_rest(replays, slots, delivery()))
        if rounds > 1:
            slots[WORDS] = packing.grown(local, slots[WORDS], self._form, len(slots[0]), rounds)
        return rest.run(slots, rows, counted, stream)

    def record_rest(
        self, replays: Replays, slots: Any, delivery: Delivery
    ) -> Generator[None, None, Batch]:
        stages, lists = delivery.resumed(slots[WORDS], slots[SURVEY]), list[list[Launch]]()
        batch = yield from stages if self._by_column else replays.taping(stages, True, lists)
        if lists and (packed := batch.plan.packed) is not None:
            slots[WORDS], result = packed.words, partial(_batch, self._local.name, packed[1:])
            rest = replays.cut(lists, slots, slots_of(batch, delivery), result, PER_ROW)
            self._rests[batch.plan.rounds, len(batch.tokens) > 0] = rest
        return batch


def record(replays: Replays, call: Call, delivery: Delivery) -> Generator[None, None, Batch]:
    (key, slots, _), lists = call, list[list[Launch]]()
    next(replays.taping(delivery.stages(), False, lists))
    assert delivery.words is not None
    made = {WORDS: delivery.words, SURVEY: delivery.survey}
    if (send := replays.cut(lists, slots, made, last_slot)) is None:
        return (yield from delivery.resumed(delivery.words, delivery.survey))
    halves = replays[key] = Halves(delivery, send)
    return (yield from halves.record_rest(replays, slots, delivery))
