"""Calls of fixed sizes are taped, and a later one with arguments of the same traits is replayed.

Those traits have passed the checks before, so a replay needs none.
"""

from collections.abc import Callable, Generator
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from moe_comm import tape
from moe_comm.exchange.combine import Summing
from moe_comm.exchange.dispatch import Delivery, Payload
from moe_comm.packing import folded
from moe_comm.plan import Batch, Packed, Plan, Summary
from moe_comm.tape import Launch, Slots, Tape, traits
from moe_comm.transports.base import Transport

T = TypeVar("T")

_MOST_TAPES = 1024
_BAD_ARGUMENT = AttributeError, TypeError, RuntimeError  # The checks will say what is wrong.

# A dispatch's slots are its data, scales, ids and weights, then these, and last its survey.
_TOKENS, _SCALES, _WORDS, _SUMMARY = 4, 5, 6, slice(7, 11)


def _plan_traits(plan: Plan) -> tuple[Any, ...] | None:
    """None unless its sizes are fixed."""
    if (packed := plan.packed) is None or packed.sizes.numel():
        return None
    trained = packed.weights is not None and packed.weights.requires_grad
    return plan.dispatcher, packed.form, packed.tokens.shape, packed.rows.shape, trained


def _pair(value: Any) -> tuple[Any, ...]:
    return value if type(value) is tuple else (value, None)


def _batch(name: str, shared: tuple[Any, ...], slots: Any) -> Batch:
    summary = Summary(*slots[_SUMMARY])
    plan = folded(name, Packed(slots[_WORDS], *shared), summary)
    return Batch(slots[_TOKENS], slots[_SCALES], *summary, plan)


def _batch_along(plan: Plan, slots: Any) -> Batch:
    return Batch(slots[_TOKENS], slots[_SCALES], *plan.summary, plan)


class Call(Generic[T]):
    """A call that can be taped. `slots` has None for what the call itself makes."""

    __slots__ = "_key", "_replays", "_result", "_slots", "known"

    def __init__(
        self,
        replays: "Replays",
        key: tuple[Any, ...],
        slots: Slots,
        result: Callable[[Slots], T] | None,
    ) -> None:
        self._replays, self._key, self._slots, self._result = replays, key, slots, result
        self.known = replays.tapes.get(key)

    def replay(self) -> Generator[None, None, T]:
        assert self.known is not None
        recorded, result = self.known
        return recorded.play(self._slots, self._result or result)

    def _taping(
        self, stages: Generator[None, None, T]
    ) -> Generator[None, None, tuple[T, list[list[Launch]]]]:
        lists: list[list[Launch]] = []
        alone, transport = self._key[0], self._replays.transport
        assert transport is not None
        return (yield from tape.record(stages, None if alone else transport.flush, lists)), lists

    def _keep(self, lists: list[list[Launch]], made: Slots, result: Any) -> None:
        """`made` holds the last slots, as the call left them."""
        replays, slots = self._replays, self._slots
        new = [at for at in range(len(slots) - len(made), len(slots)) if slots[at] is None]
        for at in new:
            slots[at] = made[at - len(slots)]
        if (transport := replays.transport) is None or transport.native is None:
            return
        if recorded := tape.cut(transport.native, transport.local.target, lists, slots, new):
            if len(replays.tapes) == _MOST_TAPES:
                del replays.tapes[next(iter(replays.tapes))]
            replays.tapes[self._key] = recorded, result


class Dispatch(Call[Batch]):
    __slots__ = ()

    def record(self, delivery: Delivery, payload: Payload) -> Generator[None, None, Batch]:
        x = self._slots[0]
        batch, lists = yield from self._taping(delivery.stages())
        if x is None or payload.data.dtype != x.dtype:  # Autocast has made a copy.
            return batch
        plan = batch.plan
        made: Slots = [batch.tokens, batch.scales, *[None] * 6]
        like = None
        if self._result is None and plan.packed is not None:
            made[2:] = plan.packed.words, *plan.summary, delivery.survey
            like = partial(_batch, plan.dispatcher, plan.packed[1:])
        self._keep(lists, made, like)
        return batch


class Combine(Call[Tensor]):
    __slots__ = ()

    def record(self, stages: Generator[None, None, Tensor]) -> Generator[None, None, Tensor]:
        out, lists = yield from self._taping(stages)
        self._keep(lists, [out], list.pop)
        return out


class Replays:
    """The tapes of one engine. `alone` says that no other call runs between a call's halves."""

    def __init__(self, transport: Transport) -> None:
        self.transport = None if transport.native is None else transport
        self.tapes: dict[tuple[Any, ...], tuple[Tape, Any]] = {}

    def close(self) -> None:
        self.transport, self.tapes = None, {}

    def dispatch(
        self, alone: bool, given: tuple[Any, ...], options: tuple[Any, ...], plan: Plan | None
    ) -> Dispatch | None:
        """`given` is x, the ids, the weights and out."""
        if self.transport is None:
            return None
        try:
            x, ids, weights, out = given
            slots = [*_pair(x), ids, weights, *_pair(out), None, None, None, None, None, None]
            along = None if plan is None else _plan_traits(plan)
            kinds = tuple(map(type, options))  # True is equal to 1.
            key = alone, traits(given), options, kinds, along, torch.is_grad_enabled()
            if plan is None:
                return Dispatch(self, key, slots, None)
            if along is None or plan.packed is None:
                return None
            counts, ends = plan.summary[:2]
            slots[_WORDS : _WORDS + 3] = plan.packed.words, counts, None if ends is counts else ends
            return Dispatch(self, key, slots, partial(_batch_along, plan))
        except _BAD_ARGUMENT:
            return None

    def combine(
        self,
        alone: bool,
        y: Tensor,
        plan: Plan,
        fp8: bool,
        zero_copy: bool,
        out: Tensor | None,
        how: Summing,
    ) -> Combine | None:
        if self.transport is None:
            return None
        try:
            if (along := _plan_traits(plan)) is None or plan.packed is None:
                return None
            # Rows that are read in place are named by their numbers, so their address counts.
            place = y.data_ptr() if zero_copy else None
            options = fp8, type(fp8), type(zero_copy), place, *how[:2], torch.is_grad_enabled()
            key = alone, traits((y, out, *how[2:])), options, along
            rows = None if zero_copy and self.transport.peer_lines is not None else y
            slots = [rows, plan.packed.words, how.slot_weights, *how.biases, out]
            return Combine(self, key, slots, None)
        except _BAD_ARGUMENT:
            return None
