"""The cost model of the experts' waves, and the links that it is told of."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_comm.cluster.gpus import Gpu
from moe_comm.formats.config import EPConfig
from moe_comm.formats.link import Link
from moe_comm.formats.waves import MOST_CUTS
from moe_comm.runtime.experts.schedule import Machine, Model, Part, Work, choose_schedule
from moe_comm.runtime.experts.workload import FLOPS
from moe_comm.transports.nvshmem.costs import link_of

NVLINK = Machine(132, 4.5e6, 1, None, Link(420e3))
H100 = Gpu("H100", "a", 90, 132, nvlinks=18, pcie=64.0)


def forward(hidden, width, experts, tokens, rounds=1, filled=None):
    sizes = experts, 8 * tokens, 16 * tokens // 3, tokens, rounds, filled or rounds, 2
    matrices = (hidden, 2 * width), (width, hidden)
    return Work(*sizes, 2 * hidden, 2 * hidden, 0, 0, 0, matrices, ())


@settings(max_examples=150)
@given(
    st.sampled_from([(64, 8), (2048, 768), (7168, 2048)]),
    st.sampled_from([1, 2, 3, 16, 500]),
    st.sampled_from([100, 4096, 10**5]),
    st.sampled_from([(1, 1), (2, 1.125), (3, 3), (20, 7.5)]),
    st.sampled_from([Link(), Link(420e3), Link(2e4, 2e4), Link(2e5, math.inf, 7e3, 6, 16)]),
    st.sampled_from([None, 2, 40]),
    st.integers(0, 2),
    st.booleans(),
    st.booleans(),
)
def test_every_schedule_can_run(shape, experts, tokens, rounds, link, sms, later, by_round, more):
    work = forward(*shape, experts, tokens, *rounds)
    work = work._replace(afterwards=work.in_waves[:later], fetched_bytes=10**7 * more)
    work = work._replace(pushed_bytes=0) if more and later == 1 else work
    model = Model(NVLINK._replace(link=link, transfer_sms=sms), work, by_round)
    schedule = model.fastest()
    assert len(schedule.parts) == (work.rounds if by_round else 1)
    assert by_round or work.rounds == 1 or schedule.parts == (Part(),)
    for pulled, pushed in schedule.parts:
        cuts = [*pulled, *pushed]
        assert cuts == sorted(cuts) and all(0 < cut < experts for cut in cuts)
        assert max(len(pulled), len(pushed)) <= MOST_CUTS
    waves = sum(part.waves for part in schedule.parts)
    assert 0 <= schedule.alone.start <= schedule.alone.stop <= waves and schedule.beside <= later
    assert schedule.sms == sms if sms else link.least_sms <= schedule.sms <= 33
    # Nothing can end before its transfers do.
    assert model.time(schedule) >= 0.99 * model.transfers()


@pytest.mark.parametrize("tokens", [1, 64, 256])
def test_a_small_batch_has_no_waves(tokens):
    assert choose_schedule(NVLINK, forward(2048, 768, 16, tokens), False, False) is None


@pytest.mark.parametrize("tokens, waves", [(2048, 0), (4096, 5)])
def test_waves_that_the_host_could_not_launch_in_time_are_left_out(tokens, waves):
    machine, eager = NVLINK._replace(flops=FLOPS[90]), forward(2048, 768, 16, tokens)
    schedule = choose_schedule(machine, eager, False, False)
    assert (schedule.parts[0].waves if schedule else 0) == waves
    fixed = choose_schedule(machine, eager._replace(eager=False), False, False)
    assert fixed.parts[0].waves > waves
    backward = eager._replace(afterwards=eager.in_waves, routes=False)
    assert choose_schedule(machine, backward, False, False).parts == (Part(),)


def test_a_long_pass_is_cut_the_same_eagerly_and_for_a_graph():
    work = forward(7168, 2048, 32, 8192)
    work = work._replace(afterwards=work.in_waves, routes=False)
    eager, fixed = (Model(NVLINK, work._replace(eager=on), False) for on in (True, False))
    assert eager.fastest() == fixed.fastest()
    assert eager.time(eager.fastest()) == fixed.time(fixed.fastest())


def test_one_expert_has_no_waves_but_its_backward_pass_hides_the_combine():
    work = forward(4096, 14336, 1, 2048)
    slow = NVLINK._replace(link=Link(50e3))
    assert choose_schedule(slow, work, False, False) is None
    assert choose_schedule(slow, work._replace(afterwards=work.in_waves), False, False).beside


def test_long_gemms_get_their_sms_back():
    schedule = choose_schedule(NVLINK, forward(7168, 2048, 32, 8192), False, False)
    ((pulled, pushed),) = schedule.parts
    assert schedule.alone == range(len(pulled), len(pulled) + 1) and pushed[0] - pulled[-1] >= 16


def test_a_slow_link_gets_no_more_sms_than_fill_it():
    slow = NVLINK._replace(link=Link(50e3))
    assert choose_schedule(slow, forward(2048, 768, 16, 8192), False, False).sms <= 2


def test_relays_get_the_sms_that_their_copies_need():
    """The network is the longer part, so at best the GEMMs cost nothing."""
    relayed = NVLINK._replace(link=Link(183e3, network_rate=16e3, relayed=6.3))
    model = Model(relayed, work := forward(7168, 2048, 4, 4096, 20), True)
    in_turn = Model(relayed, work, False).in_turn()
    assert in_turn - model.time(model.fastest()) > 0.7 * (in_turn - model.transfers())


@pytest.mark.parametrize(
    ("gpu", "ranks", "sharing", "node_size", "in_host", "gb_per_s"),
    [
        (H100, 1, 1, 1, False, None),
        (H100, 1, 1, 1, True, None),
        (H100, 8, 8, 8, False, None),
        (H100, 8, 1, 8, False, 369 * 8 / 7),
        (H100._replace(nvlinks=8), 2, 1, 2, False, 164 * 2),
        (H100._replace(nvlinks=0), 4, 1, 4, False, 52.48 * 4 / 3),
        (H100._replace(nvlinks=None, pcie=None), 2, 1, 2, False, 26.24 * 2),
        (H100, 2, 2, 2, True, 26.24),
        (H100, 16, 1, 8, False, 369 * 8 / 7),
        (H100, 16, 1, 1, False, math.inf),
    ],
)
def test_links(gpu, ranks, sharing, node_size, in_host, gb_per_s):
    config = EPConfig(0, ranks, 64, 64, 8, 64, torch.bfloat16)
    link = link_of(config, gpu, sharing, node_size, "ibgda", in_host)
    assert (link and link.rate / 1e3) == pytest.approx(gb_per_s)
    assert link is None or (link.network_rate < math.inf) == (node_size < ranks)
