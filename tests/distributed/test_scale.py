"""Large sizes, long runs, small GPUs, and sequences of calls that nobody thought of."""

import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from support.harness import (
    LAYOUTS,
    dispatcher,
    marked,
    oracle_for,
    poisoned,
    round_trip,
    stall,
    topology,
)
from support.oracle import Case, assert_same

from moe_comm import quantize_fp8
from moe_comm.formats import tags
from moe_comm.utils.device import DeviceLimits

CASE = Case((6, 20, 3))

STEP = st.tuples(
    st.sampled_from(["whole", "halves", "async", "again", "fp8", "zero_copy", "one_way"]),
    st.sampled_from(LAYOUTS),
    st.booleans(),
    st.sampled_from(["messy", "one", "none"]),
    st.tuples(*[st.sampled_from([0, 1, 5, 8, 19])] * 3),
)


def sequence(backend, steps):
    """A call's second half is put off until the next call has begun."""
    small, later = replace(CASE, max_tokens=8), []
    with dispatcher(backend, small, zero_copy_rows=1200) as ep:
        for seed, (way, layout, fixed, routing, tokens) in enumerate(steps):
            fixed = fixed or layout == "batched"
            case = replace(
                small,
                tokens=tuple(min(n, 8) if fixed else n for n in tokens),
                routing=routing,
                seed=seed,
            )
            oracle, options = (
                oracle_for(ep, case),
                {"layout": layout, "capacity": 200 if fixed else None},
            )
            inputs = oracle.inputs()
            if way in ("halves", "async"):
                batch = (ep.dispatch_send if way == "halves" else ep.dispatch_async)(
                    *inputs, **options
                ).wait()
            else:
                batch = ep.dispatch(*inputs, **options, fp8=way == "fp8")
            if way == "again":
                batch = ep.dispatch(inputs[0], plan=batch.plan)
            oracle.check_summary(batch, layout, capacity=options["capacity"])
            oracle.check_rows(
                batch.tokens, quantize_fp8(oracle.x)[0] if way == "fp8" else oracle.x, layout
            )
            if way != "one_way":
                y = oracle.experts(batch, layout)
                if way == "zero_copy":
                    while later:
                        later.pop(0)()
                    y = ep.combine_buffer(batch.plan).copy_(y)
                call = ep.combine_send(y, batch.plan, zero_copy=way == "zero_copy")
                later.append(
                    lambda oracle=oracle, call=call, layout=layout: oracle.check_sum(
                        call.wait(), layout
                    )
                )
            while len(later) > 1:
                later.pop(0)()
        for finish in later:
            finish()


@settings(max_examples=10)
@given(steps=st.lists(STEP, min_size=3, max_size=7))
def test_random_sequences_of_calls(steps, small_backend, on_ranks):
    on_ranks(3, sequence, small_backend, steps)


def long_lived(backend):
    """As if a little under 2^32 messages had gone by."""
    with dispatcher(backend, CASE, zero_copy_rows=999) as ep:
        transport, count = ep._engine.transport, 2**32 - 4 * 3
        if topology(backend):
            channels = transport.channels
            channels.counters.fill_(count - count % 24)  # Every count of banks divides 24.
        else:
            transport.signals.skip_to([count] * 2)
            transport.signals.counters[4] = 0
        ep.check()
        dist.barrier()
        for step in range(16):
            round_trip(ep, replace(CASE, seed=step), LAYOUTS[step % 3])
        counters = (
            transport.channels.counters[:, 1]
            if topology(backend)
            else transport.signals.counters[:4]
        )
        assert 2**32 < counters.min() < 2**63 >> tags.COUNT_SHIFT


@pytest.mark.parametrize("backend", marked("model", "model-3x2", "nvshmem", "worst-3x2"))
def test_epochs_pass_2_to_the_32(backend, on_ranks):
    on_ranks(3, long_lived, backend)


def deterministic(backend):
    with dispatcher(backend, CASE) as ep:
        oracle = oracle_for(ep, CASE)
        inputs, busy = oracle.inputs(), torch.randn(2048, 2048, device=ep.device)
        with poisoned():
            results = []
            for layout in LAYOUTS * 3:
                for _ in range(20 if busy.is_cuda else 0):
                    busy.sin_()
                call = ep.dispatch_async(*inputs, layout=layout)
                stall(ep, 2e-3)
                batch = call.wait()
                results.append(
                    (layout, batch, ep.combine_async(oracle.gained(batch, layout), batch.plan))
                )
        for number, (layout, batch, call) in enumerate(results):
            oracle.check_batch(batch, layout)
            oracle.check_sum(call.wait(), layout)
            assert_same(call.wait(), results[number % 3][2].wait())


def test_deterministic_mode_beside_a_busy_stream(small_backend, on_ranks):
    on_ranks(3, deterministic, small_backend)


def small_card(sms, sm_limited):
    case = Case((300, 128, 1), experts=288, hidden=512, top_k=8, max_tokens=300)
    limits = DeviceLimits.of(torch.device("cuda", 0))._replace(sms=sms, sm_limited=sm_limited)
    with (
        mock.patch.object(DeviceLimits, "of", lambda *_: limits),
        dispatcher("nvshmem", case) as ep,
    ):
        for layout in LAYOUTS:
            round_trip(ep, case, layout)


@pytest.mark.gpu
@pytest.mark.parametrize(("sms", "sm_limited"), [(78, False), (78, True), (8, False), (8, True)])
def test_288_experts_fit_any_number_of_sms(sms, sm_limited, on_ranks):
    on_ranks(3, small_card, sms, sm_limited)


def huge(backend):
    """Rank 0 receives 2.4 billion elements, in several rounds."""
    tokens, hidden, top_k = 24576, 8192, 4
    case = replace(CASE, experts=12, hidden=hidden, top_k=top_k, max_tokens=8192)
    with dispatcher(backend, case) as ep:
        every = [
            torch.randn(
                tokens,
                hidden,
                generator=torch.Generator("cuda").manual_seed(rank),
                device="cuda",
                dtype=case.dtype,
            )
            for rank in range(3)
        ]
        x, ids = every[dist.get_rank()], torch.arange(top_k, device="cuda").repeat(tokens, 1)
        for fp8 in True, False:
            batch = ep.dispatch(x, ids, fp8=fp8)
            if dist.get_rank() == 0:
                assert batch.tokens.numel() > 2**31
                for number, rows in enumerate(batch.tokens.split(tokens)):
                    expected = quantize_fp8(every[number % 3])[0] if fp8 else every[number % 3]
                    assert torch.equal(rows.view(torch.uint8), expected.view(torch.uint8))
        batch.tokens[-1:] *= 2  # The last row is the last rank's last token.
        expected = x * top_k
        expected[-1] += x[-1] * (dist.get_rank() == 2)
        assert torch.equal(ep.combine(batch.tokens, batch.plan), expected)
    del batch
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements_on_one_rank(on_ranks):
    on_ranks(3, huge, "nvshmem")


def peak_memory(tokens):
    case = Case((tokens,) * 3, hidden=1024, max_tokens=512, routing="distinct")
    with dispatcher("nvshmem", case) as ep:
        inputs, before = oracle_for(ep, case).inputs(), torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        batch = ep.dispatch(*inputs)
        ep.combine(batch.tokens, batch.plan)
        return torch.cuda.max_memory_allocated() - before, ep.heap_bytes


@pytest.mark.gpu
def test_ten_times_the_batch_takes_ten_times_the_memory(on_ranks):
    for usual, large in zip(
        on_ranks(3, peak_memory, 512), on_ranks(3, peak_memory, 5120), strict=True
    ):
        assert large[0] < 11 * usual[0] and large[1] == usual[1]


def soak(backend, calls, wide=False):
    """Each result is compared on the GPU with one that the oracle has passed.

    With `wide`, rows go by TMA on a few SMs, and asynchronous calls are chained.
    """
    base = replace(CASE, hidden=1024, num_sms=4) if wide else CASE
    shared, mine = random.Random(0), random.Random(1 + dist.get_rank())
    with dispatcher(backend, base, zero_copy_rows=1200) as ep:
        forms, wrong = [], torch.zeros((), dtype=torch.bool, device=ep.device)
        for seed in range(24):
            case = replace(base, tokens=tuple(shared.choices([0, 1, 7, 32], k=3)), seed=seed)
            oracle, layout = oracle_for(ep, case), LAYOUTS[seed % 3]
            options = {"layout": layout, "capacity": None if seed % 4 == 0 else 200}
            batch, out = round_trip(ep, case, **options)
            y = ep.combine_buffer(batch.plan).copy_(oracle.experts(batch, layout))
            oracle.check_sum(pulled := ep.combine(y, batch.plan, zero_copy=True), layout)
            index, tokens = oracle.positions(layout)
            if seed % 6 == 1:  # The same rows, each source rank's in a place of its own.
                options, rows = {"layout": layout, "zero_copy": True}, y[index]
                batch = ep.dispatch(*oracle.inputs(), **options)
                index = (batch.topk_idx >= 0).any(1).nonzero(as_tuple=True)
                y = torch.zeros_like(batch.tokens).index_put_(index, rows)
            forms.append(
                (oracle.inputs(), options, index, oracle.x[tokens], y.clone(), out, pulled)
            )
        for _ in range(calls // 2):
            inputs, options, index, rows, y, out, pulled = shared.choice(forms)
            way = shared.randrange(4)
            if mine.random() < 0.05:
                stall(ep, mine.random() * 5e-4)
            send = (ep.dispatch, ep.dispatch, ep.dispatch_send, ep.dispatch_async)[way]
            batch = send(*inputs, **options)
            batch = batch if way < 2 else batch.wait()
            wrong |= (batch.tokens[index] != rows).any()
            if way == 1:
                result = ep.combine(
                    ep.combine_buffer(batch.plan).copy_(y), batch.plan, zero_copy=True
                )
            else:
                call = (ep.combine_send, None, ep.combine, ep.combine_async)[way](y, batch.plan)
                result = call if way == 2 else call.wait()
            wrong |= (result != (pulled if way == 1 else out)).any()
        assert not wrong


@pytest.mark.parametrize("backend", marked("model", "model-3x2", "nvshmem", "worst-3x2"))
def test_soak(backend, on_ranks):
    on_ranks(3, soak, backend, {"nvshmem": 100_000, "worst-3x2": 4000}.get(backend, 40))


@pytest.mark.gpu
def test_soak_on_a_few_sms(on_ranks):
    on_ranks(3, soak, "nvshmem", 20_000, True)
