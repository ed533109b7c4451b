"""A model of the flag and bank protocol, and a checker that covers every order of its events.

Each rank is a list of steps, and each put is a process of its own, which may run at any time after
it is posted. A wait is for one particular signal, and signals are never taken back. So one run
shows whether any can deadlock, and what it finds to happen before what holds in all of them. Two
uses of a place that are not so ordered could come in either order, and are reported.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import product

from moe_comm.transports.base import WINDOW
from moe_comm.transports.nvshmem import heap

HALVES = "send", "receive"


class Violation(Exception):
    pass


@dataclass(frozen=True)
class Design:
    nodes: int
    node_size: int
    pipeline_depth: int = 1
    outbox_banks: int = heap.OUTBOX_BANKS
    inbox_banks: int = heap.INBOX_BANKS
    relay_banks: int = heap.RELAY_INBOX_BANKS
    without: str = ""  # The flag whose waits are left out.
    flags_per_bank: bool = True
    waves: bool = False
    ll_banks: int = 0  # Of the LL protocol, if whole calls offer it.


def one_node(design, me, call, n, done, barrier=True):
    """The steps of one half of message n. `done` counts the combines that this rank has read."""
    ranks = range(design.node_size)
    publish = [("signal", ("read", me, m)) for m in range(done)]
    if call == "send dispatch":
        yield from (("write", ("routing", rank, n % design.outbox_banks, me), n) for rank in ranks)
        yield from [("signal", ("routed", me, n)), *publish]
        if n % 2:  # Some dispatches look ahead for their size.
            yield from (("wait", ("routed", rank, n)) for rank in ranks)
            yield from (("read", ("routing", me, n % design.outbox_banks, r), n) for r in ranks)
        yield "write", ("outbox", me, n % design.outbox_banks), n
        yield "signal", ("dispatch", me, n)
    elif call == "receive dispatch":
        yield from [*publish, *(("wait", ("dispatch", rank, n)) for rank in ranks)]
        for rank in ranks:
            yield "read", ("routing", me, n % design.outbox_banks, rank), n
            yield "read", ("outbox", rank, n % design.outbox_banks), n
    elif call == "send combine":
        yield from publish
        if n >= design.inbox_banks and barrier:
            yield from (("wait", ("read", rank, n - design.inbox_banks)) for rank in ranks)
        yield from (("write", ("inbox", rank, n % design.inbox_banks, me), n) for rank in ranks)
        yield "signal", ("combine", me, n)
    else:
        yield from [*publish, *(("wait", ("combine", rank, n)) for rank in ranks)]
        yield from (("read", ("inbox", me, n % design.inbox_banks, rank), n) for rank in ranks)


def in_waves(design, me, call, n, done):
    """`one_node` for a pipeline, whose rows move on a second stream, at any later time.

    The rank goes on with its GEMMs, and waits for that stream before it sets its next flag.
    """
    steps, channel = [*one_node(design, me, call, n, done)], call.split()[1]
    moves = [step for step in steps if step[1][0] in ("outbox", "inbox")]
    if call not in ("receive dispatch", "send combine") or me % 2:  # Odd ranks have no waves.
        yield from steps
        return
    first, moved = steps.index(moves[0]), (f"{channel} waves", me, n)
    rest = [step for step in steps[first:] if step not in moves]
    yield from [*steps[:first], *(step for step in rest if step[0] != "signal")]
    yield "put", [*moves, *moves, ("signal", moved)]
    yield from [("wait", moved), *(step for step in rest if step[0] == "signal")]


def offered(design, me, channel, n, done):
    """A whole call by the LL protocol. Every third message, rank 0 makes an ordinary one.

    Cells travel apart from the offer, and may arrive at any time before their rank's next fence.
    """
    ranks, bank = range(design.node_size), n % design.ll_banks
    ordinary = [
        step for half in HALVES for step in one_node(design, me, f"{half} {channel}", n, done)
    ]
    # A dispatch that looks ahead for its size has no fixed row count, and so is never offered.
    if channel == "dispatch" and n % 2 and n % 3 == 2:
        yield from ordinary
        return
    if n % 3 == 2 and me == 0:
        yield from ordinary
        return
    yield "signal", ("offer", channel, me, n)
    if channel == "dispatch":  # A barrier takes an offer for the peer's word that it has come.
        yield "signal", ("routed", me, n)
    yield from (("signal", ("read", me, m)) for m in range(done))
    for rank in ranks:
        cells = "cells", channel, rank, bank, me
        yield "put", [("write", cells, n), ("signal", (*cells, n))]
    if n % 3 == 2:
        yield "wait", (channel, 0, n)
        yield from (("wait", ("cells", channel, rank, bank, me, n)) for rank in ranks)
        yield from ordinary
        return
    yield from (("wait", ("offer", channel, rank, n)) for rank in ranks)
    for cells in (("cells", channel, me, bank, rank) for rank in ranks):
        yield from [("wait", (*cells, n)), ("read", cells, n)]


def relayed(design, me, call, n, done):
    node, local_rank = divmod(me, design.node_size)
    nodes, node_peers = (
        range(design.nodes),
        range(me - local_rank, me - local_rank + design.node_size),
    )
    half, channel = call.split()
    bank, inbox = n % (design.outbox_banks * design.pipeline_depth), n % design.relay_banks

    def slot(rank, source):
        mine = source == rank // design.node_size
        return channel, rank, bank, "out" if mine else "in", source

    if half == "send":
        if channel == "combine" and design.node_size > 1:
            yield from (("write", ("inbox", peer, inbox, me), n) for peer in node_peers)
            yield "signal", ("node barrier", me, n)
            yield from (("wait", ("node barrier", peer, n)) for peer in node_peers)
            yield from (("read", ("inbox", me, inbox, peer), n) for peer in node_peers)
        for other in nodes:
            source, peer = (channel, me, bank, "out", other), other * design.node_size + local_rank
            yield "write", source, n
            if other != node:
                flag = "flag", channel, peer, node, bank * design.flags_per_bank
                arrival = "arrived", channel, peer, node, n
                copy = ("read", source, n), ("write", slot(peer, node), n)
                yield "put", [*copy, ("write", flag, n), ("signal", arrival)]
        return
    # A relay passes each message on as it comes, whatever the others do.
    for other in nodes:
        arrival = [("wait", ("arrived", channel, me, other, n))] * (other != node)
        if channel == "combine":
            yield from [*arrival, ("read", slot(me, other), n)]
        else:
            yield "put", [*arrival, ("signal", ("passed", me, other, n))]
    if channel == "dispatch":
        yield from (
            ("wait", ("passed", peer, other, n)) for peer, other in product(node_peers, nodes)
        )
        yield from (("read", slot(peer, other), n) for peer, other in product(node_peers, nodes))


def steps(design, me, program):
    counts, calls = defaultdict(int), list(program)
    while calls:
        call = calls.pop(0)
        n, done, second = counts[call], counts["receive combine"], call.replace(*HALVES)
        if design.ll_banks and call != second and n == counts[second] and calls[:1] == [second]:
            yield from offered(design, me, call.split()[1], n, done)
            counts[call] = counts[calls.pop(0)] = n + 1
            continue
        for _ in range(design.pipeline_depth):
            half = relayed if design.nodes > 1 else in_waves if design.waves else one_node
            yield from half(design, me, call, counts[call], counts["receive combine"])
            counts[call] += 1


@dataclass
class Process:
    steps: list  # Backwards.
    past: int = 0  # A bit for each read and write that has happened before.


@dataclass
class Place:
    message: int | None = None
    write: int = 0
    reads: int = 0


@dataclass
class Run:
    design: Design
    processes: list
    signals: dict = field(default_factory=dict)
    places: dict = field(default_factory=lambda: defaultdict(Place))
    event: int = 1

    def use(self, process, kind, name, message):
        place, self.event = self.places[name], self.event << 1
        if kind == "read":
            if place.message is not None and place.message > message:
                raise Violation(f"overwrite before use: {name}, message {message}")
            if place.message != message or place.write & ~process.past:
                raise Violation(f"read before arrival: {name}, message {message}")
            place.reads |= self.event
        else:
            if (place.write | place.reads) & ~process.past:
                raise Violation(f"overwrite before use: {name}, by message {message}")
            self.places[name] = Place(message, self.event)
        process.past |= self.event

    def advance(self, process):
        """Takes one step, if it can."""
        kind, what, *message = process.steps[-1]
        if kind == "wait" and what[0] != self.design.without:
            if what not in self.signals:
                return False
            process.past |= self.signals[what]
        elif kind == "signal":
            self.signals.setdefault(what, process.past)
        elif kind == "put":
            self.processes.append(Process(what[::-1], process.past))
        elif kind != "wait":
            self.use(process, kind, what, *message)
        process.steps.pop()
        return True


def check(design, program, steps=steps):
    ranks = range(design.nodes * design.node_size)
    run = Run(design, [Process([*steps(design, me, program)][::-1]) for me in ranks])
    while run.processes:
        moved = False
        for process in run.processes:
            while process.steps and run.advance(process):
                moved = True
        if not moved:
            raise Violation(f"deadlock at {[process.steps[-1] for process in run.processes]}")
        run.processes = [process for process in run.processes if process.steps]


def programs(channels, length, flying=(0, 0)):
    """Every sequence of halves that keeps to the window and leaves nothing in flight."""
    if length == 0:
        yield ()
        return
    for index, channel in enumerate(channels):
        for half, change in ("send", 1), ("receive", -1):
            after = tuple(n + change * (i == index) for i, n in enumerate(flying))
            if 0 <= after[index] <= WINDOW and sum(after) < length:
                rest = programs(channels, length - 1, after)
                yield from ((f"{half} {channel}", *tail) for tail in rest)
