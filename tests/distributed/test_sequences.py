"""Seeded random sequences of calls, streams, edits, drops and caught errors, on poisoned memory."""

import gc
from dataclasses import dataclass, replace
from typing import Any

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.harness import LAYOUTS, dispatcher, needs_gpu, oracle_for, poisoned, stall
from support.oracle import Case

from moe_comm import CapacityError

CASE = Case((6, 20, 3))
FORM, FLAG = st.sampled_from(["", "_send", "_async"]), st.booleans()
ANY, RANK = st.integers(0, 99), st.integers(0, 2)
TOKENS = st.tuples(*[st.sampled_from([7, 0, 1, 32, 70])] * 3)
STEPS = {
    "dispatch": (TOKENS, st.sampled_from(LAYOUTS), FORM, st.tuples(*[FLAG] * 5), ANY),
    "dispatch_again": (ANY, FORM, FLAG, FLAG),
    "combine": (ANY, FORM, FLAG, FLAG),
    "wait": (st.sampled_from(["dispatch", "combine"]), ANY),
    "drop_a_plan": (ANY,),
    "change_stream": (RANK, FLAG),
    "pass_a_bad_argument": (RANK,),
    "overflow": (RANK,),
}
STEP = st.one_of(st.tuples(st.just(name), *args) for name, args in STEPS.items())


@dataclass
class Route:
    oracle: Any
    layout: str
    capacity: int | None
    plan: Any
    y: Any


class Calls:
    """One rank's state. Each step is a method, which does nothing if it has nothing to act on."""

    def __init__(self, ep):
        self.ep, self.routes, self.checked = ep, [], 0
        self.in_flight = {"dispatch": [], "combine": []}  # Each call's second half.
        self.gpu, self.use_after = ep.device.type == "cuda", False
        self.streams = self.gpu and [
            torch.cuda.current_stream(),
            *map(torch.cuda.Stream, [None] * 2),
        ]

    def call(self, kind, form, args, options, then, autocast=False):
        """Makes a call. Once it has ended, `then` checks the result, and inputs are spoiled."""
        if len(self.in_flight[kind]) == 2:
            self.in_flight[kind].pop(0)()
        if autocast:
            args = args[0].float(), *args[1:]
        if self.gpu and self.use_after and form == "_async":
            options = options | {"after": torch.cuda.current_stream().record_event()}
        with torch.autocast(self.ep.device.type, CASE.dtype, enabled=autocast):
            result = getattr(self.ep, kind + form)(*args, **options)

        def finish():
            value = result.wait() if form else result
            for used in args:
                if isinstance(used, torch.Tensor):
                    used.fill_(torch.nan if used.is_floating_point() else 99)
            then(value)
            self.checked += 1

        self.in_flight[kind].append(finish) if form else finish()

    def dispatch(self, tokens, layout, form, flags, seed):
        fixed, weighted, strided, autocast, grad = flags
        capacity = 800 if fixed or layout == "batched" else None
        tokens = tuple(min(n, CASE.max_tokens) for n in tokens) if capacity else tokens
        case = replace(CASE, tokens=tokens, weighted=weighted, strided=strided, seed=seed)
        oracle = oracle_for(self.ep, case)

        def keep(batch):
            oracle.check_batch(batch, layout, capacity=capacity)
            y = oracle.experts(batch, layout)
            self.routes.append(Route(oracle, layout, capacity, batch.plan, y))

        options = {"layout": layout, "capacity": capacity}
        with torch.set_grad_enabled(grad):
            self.call("dispatch", form, oracle.inputs(), options, keep, autocast)

    def dispatch_again(self, which, form, own_out, autocast):
        if not self.routes:
            return
        route = self.routes[which % len(self.routes)]
        out = torch.empty(route.y.shape, dtype=CASE.dtype, device=self.ep.device)

        def check(batch):
            route.oracle.check_batch(batch, route.layout, capacity=route.capacity)

        options = {"plan": route.plan, "out": out if own_out else None}
        self.call("dispatch", form, route.oracle.inputs()[:1], options, check, autocast)

    def combine(self, which, form, own_out, autocast):
        if not self.routes:
            return
        route = self.routes[which % len(self.routes)]
        options = {"out": route.oracle.inputs()[0] if own_out else None}

        def check(out):
            route.oracle.check_sum(out, route.layout)

        self.call("combine", form, (route.y.clone(), route.plan), options, check, autocast)

    def wait(self, kind, which):
        if calls := self.in_flight[kind]:
            calls.pop(which % len(calls))()

    def drop_a_plan(self, which):
        if self.routes:
            del self.routes[which % len(self.routes)]
        gc.collect(0)

    def change_stream(self, which, use_after):
        self.use_after = use_after
        if self.gpu:
            self.streams[which].wait_stream(torch.cuda.current_stream())
            torch.cuda.set_stream(self.streams[which])
            stall(self.ep, 0.002)

    def pass_a_bad_argument(self, rank):
        x, ids, _ = (oracle := oracle_for(self.ep, CASE)).inputs()
        if oracle.rank == rank:
            with pytest.raises(ValueError, match="x has shape"):
                self.ep.dispatch(x[:, 1:], ids, capacity=800)

    def overflow(self, rank):
        if len(self.in_flight["dispatch"]) == 2:
            return
        oracle = oracle_for(self.ep, CASE)
        self.ep.dispatch(*oracle.inputs(), capacity=1 if oracle.rank == rank else 800)
        if oracle.rank == rank:
            with pytest.raises(CapacityError):
                self.ep.check()

    def teardown(self):
        for calls in self.in_flight.values():
            while calls:
                calls.pop()()
        self.change_stream(0, False)
        self.ep.check()


def play(backend, steps):
    with dispatcher(backend, CASE) as ep, poisoned():
        calls = Calls(ep)
        for name, *args in steps:
            getattr(calls, name)(*args)
        calls.teardown()
    return calls.checked


def test_random_sequences_of_calls(small_backend, on_ranks):
    checked = []

    @settings(max_examples=40 if needs_gpu(small_backend) else 10)
    @given(st.lists(STEP, min_size=40, max_size=60))
    def check(steps):
        checked.append(min(on_ranks(3, play, small_backend, steps)))

    check()
    assert sum(checked) > 100, checked
