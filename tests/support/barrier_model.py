"""Programs for `protocol_model` that use zero-copy rows, and whose barriers `Barriers` chooses.

The zero-copy rows are a few blocks, each as large as a batch, with a part for each owner. Experts
read a view at the last moment at which it is valid.
"""

import random
from collections import deque
from itertools import product
from types import SimpleNamespace

from support.protocol_model import one_node

from moe_comm.transports.base import WINDOW

BLOCKS = 4


class Program:
    """One rank's steps for random calls that keep to the manual. Ranks share the seed."""

    def __init__(self, design, me, seed, barriers):
        self.design, self.me, self.barriers = design, me, barriers
        self.chance, self.ranks = random.Random(seed), range(design.node_size)
        self.flying = {"dispatch": deque(), "combine": deque()}
        self.sent = {"dispatch": 0, "combine": 0}
        self.plans, self.views = [], {}  # The plans that have arrived, and valid views by block.
        self.writes = 0  # Numbers the contents of blocks.

    def half(self, call, n, barrier=True):
        done = self.sent["combine"] - len(self.flying["combine"])
        return one_node(self.design, self.me, call, n, done, barrier)

    def busy(self):
        return {call.block for calls in self.flying.values() for call in calls}

    def all_rows(self, kind, block, contents):
        return ((kind, ("rows", self.me, block, owner), contents) for owner in self.ranks)

    def give_up(self, block):
        if plan := self.views.pop(block, None):
            yield from self.all_rows("read", block, plan.contents)

    def send_dispatch(self):
        n, block = self.sent["dispatch"], self.chance.choice([None, 0, 0, 0, 1, 2, 2])
        block = None if block in self.busy() else block
        self.writes += 1
        args = SimpleNamespace(n=n, block=block, contents=self.writes, send_buffer=object())
        args.extent = None if block is None else (block, block + 1)
        args.wire = self.chance.choice(["plain"] * 7 + ["cast"])
        yield from self.give_up(block)
        if self.barriers.begin_dispatch(args):
            yield "signal", ("entered", self.me, n)
            yield from (("wait", ("entered", rank, n)) for rank in self.ranks)
        for rank in self.ranks if args.extent else ():
            # The rows of another format lie across the parts of other owners.
            part = (self.me + (args.wire == "cast")) % len(self.ranks)
            yield "write", ("rows", rank, block, part), args.contents
        yield from self.half("send dispatch", n)
        self.flying["dispatch"].append(args)
        self.sent["dispatch"] += 1

    def receive_dispatch(self):
        args = self.flying["dispatch"].popleft()
        yield from self.half("receive dispatch", args.n)
        self.barriers.end_dispatch(args)
        self.plans = [*self.plans[-2:], args]
        if args.extent:
            self.views[args.block] = args

    def send_combine(self):
        plan, n = self.chance.choice(self.plans + self.plans[-1:] * 3), self.sent["combine"]
        valid = self.views.get(plan.block) is plan
        if valid:
            yield from self.give_up(plan.block)
        block = self.chance.randrange(BLOCKS) if plan.block is None else plan.block + 1
        block = (
            None if block in {*self.busy(), *self.views} or self.chance.random() < 0.3 else block
        )
        if valid and plan.wire == "plain" and self.chance.random() < 0.3:
            block = plan.block  # The experts work in place.
        elif block is not None and not self.barriers.all_read:  # This is `combine_buffer`.
            done = n - len(self.flying["combine"])
            yield from (("signal", ("read", self.me, m)) for m in range(done))
            yield from (("wait", ("read", r, m)) for r, m in product(self.ranks, range(done)))
        self.writes += 1
        args = SimpleNamespace(n=n, block=block, contents=self.writes, plan=plan, rows=1)
        args.zero_copy, args.send_buffer = block is not None, plan.send_buffer
        if args.zero_copy:
            yield from self.all_rows("write", block, args.contents)
        yield from self.half("send combine", n, self.barriers.begin_combine(args))
        self.flying["combine"].append(args)
        self.sent["combine"] += 1

    def receive_combine(self):
        yield from self.half("receive combine", (args := self.flying["combine"][0]).n)
        parts = [self.me] if args.plan.extent else self.ranks
        for rank, part in product(self.ranks, parts) if args.zero_copy else ():
            yield "read", ("rows", rank, args.block, part), args.contents
        self.barriers.end_combine(self.flying["combine"].popleft())

    def steps(self, length):
        for turn in range(length + 2 * WINDOW):
            allowed = {
                self.send_dispatch: turn < length and len(self.flying["dispatch"]) < WINDOW,
                self.send_combine: turn < length
                and self.plans
                and len(self.flying["combine"]) < WINDOW,
                self.receive_dispatch: self.flying["dispatch"],
                self.receive_combine: self.flying["combine"],
            }
            if halves := [half for half, can in allowed.items() if can]:
                yield from self.chance.choice(halves)()
