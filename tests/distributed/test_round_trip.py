"""Dispatch and combine against the oracle, for every kind of shape and routing."""

import random
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from support.harness import LAYOUTS, dispatcher, oracle_for, round_trip, stall
from support.oracle import Case, assert_same

CASES = {
    "8-ranks": Case((32, 0, 7, 1, 32, 19, 0, 30), experts=64, top_k=8, hidden=256),
    "1-rank": Case((13,), dtype=torch.float32, hidden=1),
    "3-ranks-odd-strided": Case((5, 0, 32), experts=10, top_k=3, hidden=77, strided=True),
    "5-ranks-3-experts": Case((4, 9, 1, 0, 6), experts=3, top_k=2, dtype=torch.float16),
    "7-ranks-widest": Case(
        (9, 1, 0, 3, 2, 40, 5),
        experts=4096,
        top_k=64,
        hidden=8,
        max_tokens=40,
        id_dtype=torch.int32,
    ),
    "unweighted": Case((6, 20, 3), weighted=False),
    "all-to-one-expert": Case((32, 32, 32), routing="one"),
    "nothing-routed": Case((4, 0, 2), routing="none"),
    "no-tokens": Case((0, 0, 0)),
    "rounds": Case((100, 0, 33)),
    "rounds-of-one-token": Case((2, 5, 1), max_tokens=1),
    "segments-in-rounds-on-2-sms": Case((1500, 600, 520), max_tokens=700, num_sms=2),
    "long-rows-in-rounds-on-3-sms": Case((50, 0, 21), hidden=4104, num_sms=3),
    "long-rows-on-3-sms": Case((30, 0, 21), hidden=4104, num_sms=3),
}


def every_layout(backend, case):
    with dispatcher(backend, case) as ep:
        oracle = oracle_for(ep, case)
        assert list(ep.local_experts) == oracle.local.tolist()
        for layout, align in ("expert", 1), ("expert", 16), ("rank", 1):
            round_trip(ep, case, layout, align)
            if max(case.tokens) <= case.max_tokens:
                for spare in 0, 5:
                    round_trip(ep, case, layout, align, oracle.rows_needed(layout, align) + spare)
        if max(case.tokens) <= case.max_tokens:
            round_trip(ep, case, "batched", capacity=oracle.rows_needed("batched"))
            if case.routing != "one":  # Repeated ids can outgrow the default capacity.
                round_trip(ep, case, "batched")


@pytest.mark.parametrize("name", CASES)
def test_every_layout(name, backend, on_ranks):
    on_ranks(len(CASES[name].tokens), every_layout, backend, CASES[name])


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["nccl", "gloo-gpu", "nvshmem-from-nccl"])
@pytest.mark.parametrize("name", ["unweighted", "rounds", "no-tokens"])
def test_other_groups_and_transports(name, backend, on_ranks):
    on_ranks(3, every_layout, backend, CASES[name])


def rounds_against_one_round(backend, case):
    results = []
    for max_tokens in case.max_tokens, max(case.tokens):
        with dispatcher(backend, replace(case, max_tokens=max_tokens)) as ep:
            results.append([round_trip(ep, case, layout) for layout in ("expert", "rank")])
    for (batch, out), (whole_batch, whole_out) in zip(*results, strict=True):
        assert_same(batch.tokens, whole_batch.tokens)
        assert_same(out, whole_out)


def test_rounds_give_the_bits_of_one_round(backend, on_ranks):
    on_ranks(3, rounds_against_one_round, backend, CASES["rounds"])


@st.composite
def cases(draw):
    return Case(
        tokens=tuple(draw(st.lists(st.integers(0, 40), min_size=3, max_size=3))),
        experts=draw(st.integers(1, 70)),
        hidden=draw(st.integers(1, 300)),
        top_k=draw(st.integers(1, 9)),
        max_tokens=draw(st.integers(8, 48)),
        dtype=draw(st.sampled_from([torch.bfloat16, torch.float16, torch.float32])),
        id_dtype=draw(st.sampled_from([torch.int32, torch.int64])),
        strided=draw(st.booleans()),
        weighted=draw(st.booleans()),
        seed=draw(st.integers(0, 999)),
    )


def one_layout(backend, case, layout, align):
    with dispatcher(backend, case) as ep:
        round_trip(ep, case, layout, align if layout == "expert" else 1)


def test_random_shapes(backend, on_ranks):
    # On a GPU each new shape compiles kernels.
    @settings(max_examples={"gloo": 60, "model": 60, "model-3x2": 12}.get(backend, 4))
    @given(cases(), st.sampled_from(["expert", "rank"]), st.integers(1, 9))
    def check(case, layout, align):
        on_ranks(3, one_layout, backend, case, layout, align)

    check()


def soak(backend, case, rounds):
    """Calls are queued in bursts and checked afterwards, so that ranks drift apart."""
    shared, mine = random.Random(0), random.Random(1 + dist.get_rank())
    with dispatcher(backend, case) as ep:
        for burst in range(rounds // 10):
            calls = []
            for seed in range(burst * 10, burst * 10 + 10):
                tokens = tuple(shared.randint(0, case.max_tokens) for _ in case.tokens)
                oracle = oracle_for(ep, replace(case, tokens=tokens, seed=seed))
                layout = shared.choice(LAYOUTS)
                capacity = shared.choice([None, oracle.rows_needed(layout)])
                calls.append((oracle, layout, capacity, oracle.inputs()))
            results = []
            for oracle, layout, capacity, inputs in calls:
                stall(ep, mine.choice([0, 0, 0, 1e-4, 1e-3]))
                batch = ep.dispatch(*inputs, layout=layout, capacity=capacity)
                stall(ep, mine.choice([0, 0, 0, 1e-4, 1e-3]))
                results.append((batch, ep.combine(oracle.gained(batch, layout), batch.plan)))
            ep.check()
            for (oracle, layout, capacity, _), (batch, out) in zip(calls, results, strict=True):
                oracle.check_batch(batch, layout, capacity=capacity)
                oracle.check_sum(out, layout)


def test_fresh_routing_and_random_delays(backend, on_ranks):
    rounds = {"nvshmem": 1000, "gloo": 50, "model": 50, "model-3x2": 30}.get(backend, 100)
    on_ranks(8, soak, backend, CASES["8-ranks"], rounds)


def repeat(backend, case):
    delays = random.Random(dist.get_rank())
    with dispatcher(backend, case) as ep:
        for layout in "expert", "rank":
            first, first_out = round_trip(ep, case, layout)
            for _ in range(5):
                stall(ep, delays.random() * 2e-3)
                batch, out = round_trip(ep, case, layout)
                assert_same(batch.tokens, first.tokens)
                assert_same(out, first_out)


def test_same_input_gives_the_same_bits(backend, on_ranks):
    on_ranks(8, repeat, backend, CASES["8-ranks"])


def beyond_int32():
    """More than 2^31 elements in one batch. The oracle would need too much memory."""
    case = Case((), experts=8, hidden=7168, top_k=8, max_tokens=38000)
    with dispatcher("nvshmem", case) as ep:
        x = torch.randn(38000, 7168, dtype=torch.bfloat16, device="cuda")
        batch = ep.dispatch(x, torch.arange(8, device="cuda").expand(38000, 8))
        assert batch.tokens.numel() > 2**31
        assert all(torch.equal(rows, x) for rows in batch.tokens.view(8, 38000, 7168))
        assert torch.equal(ep.combine(batch.tokens, batch.plan), 8 * x)
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_offsets_have_64_bits(on_ranks):
    on_ranks(1, beyond_int32)
