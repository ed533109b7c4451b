"""The protocol has no deadlock, no read before arrival and no overwrite before use."""

from dataclasses import replace

import pytest
from support.barrier_model import Program
from support.protocol_model import Design, Violation, check, programs

from moe_comm.formats import ll
from moe_comm.runtime.barriers import Barriers

# Channels share no memory. So long programs of one channel go round its banks, twice for the
# smaller ones, and shorter programs of both show that neither can block the other.
ALONE = [*programs(["dispatch"], 14), *programs(["combine"], 14)]
MIXED = [*programs(["dispatch", "combine"], 8)]

NODE, RELAYS, DIRECT = Design(1, 3), Design(2, 2), Design(3, 1)
WAVES = Design(1, 3, waves=True)
LL = Design(1, 3, ll_banks=ll.BANKS)


def test_programs_include_two_micro_batches():
    sends, receives = (
        tuple(f"{half} {channel}" for channel in ("dispatch", "combine"))
        for half in ("send", "receive")
    )
    pipeline = sends[0], sends[0], receives[0], sends[1], receives[0], sends[1], *receives[1:] * 2
    assert pipeline in MIXED and len(ALONE) == 2 * 2**6


@pytest.mark.parametrize(
    "design", [NODE, WAVES, LL, RELAYS, DIRECT, Design(3, 2, pipeline_depth=2)], ids=str
)
def test_every_order_of_events_is_safe(design):
    for program in ALONE + MIXED:
        check(design, program)


@pytest.mark.parametrize(
    ("design", "change", "fault"),
    [
        (NODE, {"outbox_banks": 3}, "overwrite before use"),
        (NODE, {"inbox_banks": 1}, "deadlock"),
        (NODE, {"without": "read"}, "overwrite before use"),
        (NODE, {"without": "routed"}, "read before arrival"),
        (NODE, {"without": "dispatch"}, "read before arrival"),
        (NODE, {"without": "combine"}, "read before arrival"),
        (WAVES, {"without": "dispatch waves"}, "overwrite before use"),
        (WAVES, {"without": "combine waves"}, "read before arrival"),
        (LL, {"ll_banks": 1}, "overwrite before use"),
        (LL, {"without": "cells"}, "read before arrival"),
        (RELAYS, {"outbox_banks": 3}, "overwrite before use"),
        (RELAYS, {"relay_banks": 1}, "overwrite before use"),
        (RELAYS, {"flags_per_bank": False}, "overwrite before use: .'flag'"),
        (RELAYS, {"without": "arrived"}, "read before arrival"),
        (RELAYS, {"without": "passed"}, "read before arrival"),
        (RELAYS, {"without": "node barrier"}, "read before arrival"),
        (DIRECT, {"outbox_banks": 3}, "overwrite before use"),
    ],
    ids=str,
)
def test_every_bank_and_wait_is_needed(design, change, fault):
    with pytest.raises(Violation, match=fault):
        for program in ALONE:
            check(replace(design, **change), program)


def check_barriers(kind):
    for seed in range(300):
        check(NODE, seed, lambda design, me, seed: Program(design, me, seed, kind(int)).steps(40))


def test_a_barrier_is_left_out_only_when_that_is_safe():
    check_barriers(Barriers)


@pytest.mark.parametrize(
    "change",
    [
        {"begin_dispatch": lambda self, args: Barriers.begin_dispatch(self, args) and False},
        {"begin_combine": lambda self, args: Barriers.begin_combine(self, args) and False},
        {"end_dispatch": lambda self, args: setattr(self, "all_read", True)},
        {"_overwrite": lambda self, start, stop: None},
    ],
    ids=lambda change: next(iter(change)),
)
def test_every_rule_for_barriers_is_needed(change):
    with pytest.raises(Violation, match="overwrite before use"):
        check_barriers(type("Careless", (Barriers,), change))
