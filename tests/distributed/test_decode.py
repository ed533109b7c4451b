"""Decode calls take few launches, and give the staged kernels' bits beside any kind of peer."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.harness import (
    GPU,
    LAYOUTS,
    dispatcher,
    marked,
    oracle_for,
    poisoned,
    round_trip,
    stall,
)
from support.oracle import Case, assert_same

from moe_comm import FP8Options, MoECommError, quantize_fp8
from moe_comm.runtime.launch_plan import LaunchPlan
from moe_comm.transports.context import RankContext

CASE = Case((6, 20, 3))
WIDE = 7168 if GPU else 256
CASES = {
    "wide": Case((1, 0, 32), experts=100, hidden=WIDE, top_k=8, id_dtype=torch.int32),
    "few-sms": Case((9, 32, 1), experts=2, hidden=WIDE // 4, dtype=torch.float16, num_sms=2),
    "most-slots": Case((5, 2, 7), experts=300, top_k=32, dtype=torch.float32, weighted=False),
    "few-tokens": Case((1, 0, 8), experts=100, hidden=WIDE, top_k=8),
    "large-peer": Case((2, 520, 0), max_tokens=520),
}

ONE_NODE, DIRECT_PUTS = ("model", "nvshmem"), ("model-3x1", "nvshmem-3x1", "worst-3x1")


def staged(wanted):
    return mock.patch.object(RankContext, "decodes", False) if wanted else nullcontext()


@torch.no_grad()
def every_form(backend, case, is_staged):
    """Checks every form of call against the oracle, and returns the sums."""
    sums, rows = [], sum(case.tokens) * case.top_k + 8 * case.experts
    with staged(is_staged), dispatcher(backend, case, zero_copy_rows=20000) as ep, poisoned():
        oracle = oracle_for(ep, case)
        for layout, way in zip((*LAYOUTS, "expert"), ("_send", "", "", ""), strict=True):
            capacity = 64 + oracle.rows_needed(layout) if layout == "batched" else rows
            options = {"layout": layout, "align": 8 if layout == "expert" else 1}
            fp8 = FP8Options(scale="ue8m0" if way else "float32", column_major=layout != "rank")
            cast = ep.dispatch(*oracle.inputs(), capacity=capacity, fp8=fp8, **options)
            for actual, expected in zip(
                (cast.tokens, cast.scales), quantize_fp8(oracle.x, fp8), strict=True
            ):
                oracle.check_rows(actual, expected, **options)
            stall(ep, 1e-3 * dist.get_rank())  # A late peer leaves only some blocks at work.
            batch = getattr(ep, f"dispatch{way}")(*oracle.inputs(), capacity=capacity, **options)
            batch = batch.wait() if way else batch
            oracle.check_batch(batch, capacity=capacity, **options)
            y = oracle.experts(batch, **options)
            for zero_copy in False, True:
                y = ep.combine_buffer(batch.plan).copy_(y) if zero_copy else y
                out = getattr(ep, f"combine{way}")(y, batch.plan, zero_copy=zero_copy)
                sums.append(out.wait() if way else out)
                oracle.check_sum(sums[-1], layout)
    return sums


def same_bits(backend, case):
    expected = every_form(backend, case, True)
    for is_staged in False, dist.get_rank() == 2:
        for actual, wanted in zip(every_form(backend, case, is_staged), expected, strict=True):
            assert_same(actual, wanted)


@pytest.mark.parametrize("backend", marked(*ONE_NODE, *DIRECT_PUTS[::2]))
@pytest.mark.parametrize("name", CASES)
def test_decode_gives_the_staged_kernels_bits(name, backend, on_ranks):
    on_ranks(3, same_bits, backend, CASES[name])


@contextmanager
def counting(ep):
    """Yields a list that gets an entry for each launch."""
    launches, transport, play = [], ep._engine.transport, LaunchPlan.play

    def counted(plan, stages, args):
        launches.extend(name for name in stages for _ in plan.launches.get(name, ()))
        play(plan, stages, args)

    barrier = mock.Mock(side_effect=lambda: launches.append("readers"))
    with (
        mock.patch.object(LaunchPlan, "play", counted),
        mock.patch.object(transport, "wait_for_readers", barrier),
    ):
        yield launches


@torch.no_grad()
def launches(backend, expected, tokens=6):
    def whole(y_of, zero_copy, /, **options):
        batch = ep.dispatch(*inputs, **options)
        ep.combine(y_of(batch), batch.plan, zero_copy=zero_copy)

    def split(y_of, zero_copy, /, **options):
        batch = ep.dispatch_send(*inputs, **options).wait()
        ep.combine_send(y_of(batch), batch.plan, zero_copy=zero_copy).wait()

    def plain(batch):
        return torch.zeros_like(batch.tokens, dtype=CASE.dtype)

    # It is sized for prefill.
    with dispatcher(backend, replace(CASE, max_tokens=4096), zero_copy_rows=24576) as ep:
        inputs, counts = oracle_for(ep, Case((tokens,) * 3, max_tokens=tokens)).inputs(), []
        batched = {"layout": "batched", "capacity": 999, "fp8": True}
        with counting(ep) as made:
            for options in batched, {"layout": "rank", "zero_copy": True}:
                for form in whole, split:
                    for back in (plain, False), (lambda batch: ep.combine_buffer(batch.plan), True):
                        form(*back, **options)
                        made.clear()
                        form(*back, **options)
                        counts.append(len(made))
    assert counts == expected * 2


@pytest.mark.parametrize("backend", marked(*ONE_NODE))
def test_a_round_trip_is_four_launches_or_three(backend, on_ranks):
    on_ranks(3, launches, backend, [4, 3, 6, 5], 33)
    on_ranks(3, launches, backend, [3, 3, 6, 5])


@pytest.mark.parametrize("backend", marked(*DIRECT_PUTS[:2]))
def test_a_round_trip_with_direct_puts_is_six_launches(backend, on_ranks):
    on_ranks(3, launches, backend, [6, 6, 8, 8])


def prefill_and_decode(backend):
    prefill, small = Case((70, 0, 33), max_tokens=96), Case((2, 8, 0), max_tokens=8)
    with dispatcher(backend, prefill) as ep:
        decode = ep.with_max_tokens(8)
        config = decode._engine.config
        assert config.fixed_rounds == 1 and decode.heap_bytes == ep.heap_bytes
        rows = 0
        for through, case in [(ep, prefill), (decode, small)] * 3:
            batch, _ = round_trip(through, case, "batched")
            assert batch.tokens.shape[1] == config.ranks * case.max_tokens
            rows += batch.counts
        assert_same(ep.stats().rows_per_expert, rows.long())

        oracles = oracle_for(ep, prefill), oracle_for(ep, small)
        pending = [
            through.dispatch_send(*oracle.inputs(), layout="batched")
            for through, oracle in zip((ep, decode), oracles, strict=True)
        ]
        for each, oracle in zip(pending, oracles, strict=True):
            oracle.check_batch(each.wait(), "batched")

        with pytest.raises(ValueError, match="plan comes from another dispatcher"):
            ep.combine(batch.tokens, batch.plan)
        with pytest.raises(ValueError, match="max_tokens=9"):
            decode.with_max_tokens(9)
        decode.close()
        with pytest.raises(MoECommError, match="closed"):
            ep.dispatch(*oracles[0].inputs())


def test_one_dispatcher_serves_prefill_and_decode(backend, on_ranks):
    on_ranks(3, prefill_and_decode, backend)
