"""Asynchronous calls under `num_sms`, whose launches are merged so that they keep their SMs."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.harness import dispatcher, oracle_for, round_trip, stall
from support.oracle import Case, assert_same

from moe_comm import RankTimeoutError, quantize_fp8
from moe_comm.runtime.streams import Streams

WIDE = Case((700, 0, 530), hidden=1032, max_tokens=700, num_sms=4)
CASES = {
    "wide": WIDE,
    "rounds": replace(
        WIDE, tokens=(90, 1, 33), max_tokens=32, hidden=4104, dtype=torch.float16, num_sms=3
    ),
    "float32": replace(WIDE, hidden=256, dtype=torch.float32, num_sms=1),
    "drawn-runs": replace(WIDE, tokens=(300, 0, 230), hidden=4104, num_sms=2),
    "short-rows": replace(WIDE, hidden=64),
    "unaligned": replace(WIDE, hidden=515, strided=True),
}


@contextmanager
def chaining(backend, case, **options):
    """A CPU has nothing to merge, but its stages then come in the same order."""
    with dispatcher(backend, case, **options) as ep:
        on_cpu, transport = ep.device.type == "cpu", ep._engine.transport
        transport.chains |= on_cpu
        assert transport.chains
        with mock.patch.object(Streams, "beside", lambda _: 1) if on_cpu else nullcontext():
            yield ep


def same_bits(backend, case):
    with chaining(backend, case) as ep:
        oracle = oracle_for(ep, case)
        x, ids, weights = oracle.inputs()
        for turn, layout in enumerate(("rank", "expert", "rank")):
            _, expected = round_trip(ep, case, layout)
            stall(ep, 0.01 * (dist.get_rank() == turn))
            if dist.get_rank() == turn:  # Ranks need not make the same form of call.
                batch = ep.dispatch(x, ids, weights, layout=layout)
            else:
                batch = ep.dispatch_async(x, ids, weights, layout=layout).wait()
            again = ep.dispatch_async(-x, plan=batch.plan).wait()
            y = oracle.experts(batch, layout)
            sums = [ep.combine_async(rows, batch.plan).wait() for rows in (-y, 2 * y, y)]
            ep.check()
            oracle.check_batch(batch, layout)
            oracle.check_rows(again.tokens, -oracle.x, layout)
            oracle.check_sum(sums[-1], layout)
            assert_same(sums[-1], expected)
            assert torch.equal(sums[0], -expected)
        cast = ep.dispatch(x, ids, fp8=True)
        for given, options in (x, {"fp8": True}), (quantize_fp8(x), {}):
            found = ep.dispatch_async(given, ids, **options).wait()
            assert_same(found.tokens, cast.tokens)
            assert_same(found.scales, cast.scales)


@pytest.mark.parametrize("case", CASES)
def test_chained_calls_give_the_same_bits(fast_backend, case, on_ranks):
    on_ranks(3, same_bits, fast_backend, CASES[case])


def in_a_graph():
    with chaining("nvshmem", case := replace(WIDE, tokens=(700, 600, 530))) as ep:
        oracle = oracle_for(ep, case)
        x, ids, weights = oracle.inputs()
        plan = ep.dispatch(x, ids, weights, layout="rank", capacity=1900).plan

        def there_and_back():
            batch = ep.dispatch_async(x, plan=plan).wait()
            return ep.combine_async(oracle.gained(batch, "rank"), plan).wait()

        there_and_back()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            there_and_back()
            ep.check()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = there_and_back()
        for _ in range(5):
            x.copy_(oracle.x.neg_()[oracle.mine])
            graph.replay()
            oracle.check_sum(out, "rank")
        return [event.name for event in profile.events() if "moe_comm::" in event.name]


@pytest.mark.gpu
def test_a_call_along_a_plan_is_one_launch_and_replays(on_ranks):
    for names in on_ranks(3, in_a_graph):
        assert len(names) == 2 and all("chain_kernel" in name for name in names), names


def with_a_silent_rank(backend):
    with chaining(backend, WIDE) as ep:
        round_trip(ep, WIDE, "rank")  # So that no compile outlasts the timeout.
    with chaining(backend, WIDE, timeout=2) as ep:
        batch, _ = round_trip(ep, WIDE, "rank")
        if dist.get_rank() != 1:
            with pytest.raises(RankTimeoutError) as error:
                ep.dispatch_async(oracle_for(ep, WIDE).inputs()[0], plan=batch.plan).wait()
                ep.combine_async(batch.tokens, batch.plan).wait()
                ep.check()
            assert list(error.value.ranks) == [1]
        dist.barrier()


def test_a_chained_call_names_a_silent_rank(fast_backend, on_ranks):
    on_ranks(3, with_a_silent_rank, fast_backend)
