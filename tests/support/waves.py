"""Schedules for layers that are too small to get any, and a hostile order for two streams."""

import random
from collections import deque
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist

from moe_comm.formats.waves import MOST_CUTS
from moe_comm.runtime import launch_plan
from moe_comm.runtime.experts import pipeline, workload
from moe_comm.runtime.experts.schedule import Part, Schedule
from moe_comm.runtime.experts.stages import ExpertArgs
from moe_comm.runtime.side_stream import SideStream
from moe_comm.transports.nvshmem.intranode import HeapTransport
from moe_comm.utils.launch import map_leaves


def random_schedule(chance, work, by_round):
    def part():
        if work.rounds > 1 and not by_round:
            return Part()
        pulled, pushed = (chance.choice([0, 1, 2, MOST_CUTS]) for _ in range(2))
        cuts = sorted(chance.randint(0, work.experts) for _ in range(pulled + pushed))
        return Part((*cuts[:pulled],), (*cuts[pulled:],))

    parts = tuple(part() for _ in range(work.rounds if by_round else 1))
    waves = sum(part.waves for part in parts)
    alone = range(*sorted(chance.randint(0, waves) for _ in range(2)))
    return Schedule(4, parts, alone, chance.randint(0, len(work.afterwards)))


@contextmanager
def scheduled(seed, share=1.0):
    """Each rank draws schedules of its own, for that `share` of its passes. Yields those drawn."""
    drawn = []

    def choose(machine, work, by_round, forced):
        chance = random.Random(repr((seed, dist.get_rank(), work)))
        if not work.experts or not (forced or chance.random() < share):
            return None
        drawn.append(random_schedule(chance, work, by_round))
        return drawn[-1]

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(workload, "_choose", choose))
        # Whatever link the transport is given, it has this one.
        link = property(lambda _: workload.Link(1), lambda *_: None)
        stack.enter_context(mock.patch.object(HeapTransport, "link", link, create=True))
        yield drawn


class LateStream(SideStream):
    """For a CPU: the launches of one of the two streams run only when the other waits for them."""

    current = None

    def __init__(self, late_side, streams):
        super().__init__(streams)
        self.late_side, self.queue, self.ran = late_side, deque(), 0
        LateStream.current = self

    def mark(self, on_side):
        return self.ran + len(self.queue) if on_side == self.late_side else 0

    def wait(self, event, on_side):
        while on_side != self.late_side and self.ran < (event or 0):
            self.queue.popleft()()
            self.ran += 1

    def join(self):
        self.wait(self.mark(self.late_side), not self.late_side)
        super().join()

    @staticmethod
    def play(launches, args, stream):
        side = LateStream.current
        for kernel, symbols in launches:
            call = partial(kernel, *map_leaves(partial(launch_plan._resolve, args), symbols))
            if side is not None and side.forked and bool(stream) == side.late_side:
                side.queue.append(call)
            else:
                call()


class SlowStream(SideStream):
    """For a GPU: one of the two streams pauses at each of its events."""

    def __init__(self, late_side, streams):
        super().__init__(streams)
        self.late_side = late_side

    def pause(self, on_side):
        if on_side == self.late_side and self.forked:
            with torch.cuda.stream(self._streams[on_side]):
                torch.cuda._sleep(1_000_000)

    def mark(self, on_side):
        event = super().mark(on_side)
        self.pause(on_side)
        return event

    def wait(self, event, on_side):
        super().wait(event, on_side)
        self.pause(on_side)

    def join(self):
        if self.forked:
            self.wait(SideStream.mark(self, True), False)
        self.forked = False


@contextmanager
def late(side):
    """The communication stream runs as late as its events allow, or else the caller's does."""

    def stream(streams):
        return (SlowStream if streams.communication else LateStream)(side, streams)

    with (
        mock.patch.object(pipeline, "SideStream", stream),
        mock.patch.object(launch_plan, "_play_in_python", LateStream.play),
    ):
        yield


@contextmanager
def stages_played():
    """Yields a list that gets the name of each of the experts' stages that runs."""
    stages, play = [], ExpertArgs.play
    with mock.patch.object(ExpertArgs, "play", lambda a, *n: stages.extend(n) or play(a, *n)):
        yield stages
