"""Faults that show only while a call runs, and the life of a dispatcher."""

import logging
import pickle
import time
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import LAYOUTS, dispatcher, oracle_for, round_trip
from oracle import Case, assert_same

from moe_comm import CapacityError, Dispatcher, MoECommError, RankTimeoutError
from moe_comm.local.pool import RankPool

CASE = Case((6, 20, 3))


def overflow(backend, zero_copy):
    with dispatcher(backend, CASE, zero_copy_rows=50) as ep:
        oracle = oracle_for(ep, CASE)
        x, ids, _ = oracle.inputs()
        for layout in LAYOUTS:
            batch = ep.dispatch(x, ids, layout=layout, capacity=2)
            y = ep.combine_buffer(batch.plan).fill_(1)
            out = ep.combine(y, batch.plan, zero_copy=zero_copy)
            with pytest.raises(CapacityError, match=f"Pass capacity={oracle.rows_needed(layout)} "):
                ep.check()
            # Each row that fitted comes back as a 1, and those left out as nothing.
            kept = 2 if layout == "rank" else int(batch.counts.sum())
            totals = torch.tensor([kept, -out[:, 0].sum().item()])
            dist.all_reduce(totals)
            assert kept and totals.sum() == 0
            round_trip(ep, CASE, layout)

        ep.dispatch(x, ids, capacity=2)
        if ep.device.type == "cuda":
            torch.cuda.synchronize()
        with pytest.raises(CapacityError):
            ep.dispatch(x, ids)
        ep.dispatch(x, ids, capacity=2)
        with pytest.raises(CapacityError):
            ep.close()


@pytest.mark.parametrize("zero_copy", [False, True])
def test_overflow_is_raised_and_survived(zero_copy, backend, on_ranks):
    on_ranks(3, overflow, backend, zero_copy)


def bad_ids(backend):
    with dispatcher(backend, CASE) as ep:
        x, ids, weights = oracle_for(ep, CASE).inputs()
        for bad, shown in (16, "16"), (-2, "-2"), (2**40 + 3, "2147483647 or beyond"):
            ids[2, 1] = bad
            with pytest.raises(ValueError, match=rf"topk_idx\[2, 1\] was {shown} .* 0 to 15"):
                ep.dispatch(x, ids, weights)
            batch = ep.dispatch(x, ids, weights, layout="batched")
            with pytest.raises(ValueError, match=r"topk_idx\[2, 1\]"):
                ep.check()
            ids[2, 1] = -1
            assert_same(batch.counts, ep.dispatch(x, ids, weights).counts)


def test_ids_out_of_range(backend, on_ranks):
    on_ranks(3, bad_ids, backend)


def silent_rank(backend, during):
    with dispatcher(backend, CASE) as warm:
        round_trip(warm, CASE, "expert")
    with dispatcher(backend, CASE, timeout=1.5) as ep:
        batch, _ = round_trip(ep, CASE, "expert")
        inputs, start = oracle_for(ep, CASE).inputs(), time.monotonic()
        if dist.get_rank() != 1:
            with pytest.raises(RankTimeoutError, match=r"ranks \[1\] within timeout=1.5") as error:
                for _ in range(30):  # The queue drains after one timeout, not after thirty.
                    if during == "combine":
                        ep.combine(batch.tokens, batch.plan)
                    else:
                        ep.dispatch(*inputs, capacity=99 if during == "fixed" else None)
                ep.check()
            assert pickle.loads(pickle.dumps(error.value)).ranks == (1,)
            assert time.monotonic() - start < 30
            with pytest.raises(RankTimeoutError):
                ep.dispatch(*inputs)
        dist.barrier()
    with dispatcher(backend, CASE) as ep:
        round_trip(ep, CASE, "expert")


@pytest.mark.parametrize("during", ["dispatch", "fixed", "combine"])
def test_a_silent_rank_is_named(during, heap_backend, on_ranks):
    on_ranks(3, silent_rank, heap_backend, during)


def silent_rank_over_gloo():
    ep = dispatcher("gloo", CASE, timeout=1)
    if dist.get_rank() == 0:
        with pytest.raises(MoECommError, match="all-to-all failed"):
            ep.dispatch(*oracle_for(ep, CASE).inputs())
        with pytest.raises(MoECommError, match="out of step"):
            ep.dispatch(*oracle_for(ep, CASE).inputs())


def test_a_wait_over_gloo_is_bounded():
    pool = RankPool(2, {"CUDA_VISIBLE_DEVICES": ""})
    pool.run(silent_rank_over_gloo, limit=60)
    pool.close(grace=0)


def disagree(backend):
    with pytest.raises(ValueError, match="hidden is 64 on rank 0 but 65 on rank 2"):
        dispatcher(backend, replace(CASE, hidden=64 + dist.get_rank() // 2))


def test_ranks_must_agree_on_sizes(backend, on_ranks):
    on_ranks(3, disagree, backend)


def lifetime(backend):
    with dispatcher(backend, CASE) as other:
        for _ in range(3):
            with dispatcher(backend, CASE) as ep:
                oracle = oracle_for(ep, CASE)
                batch, out = round_trip(ep, CASE, "expert")
                round_trip(other, CASE, "rank")
                call = ep.dispatch_send(*oracle.inputs())
            ep.close()
            for attempt in call.wait, ep.check, ep.stats:
                with pytest.raises(MoECommError, match="is closed"):
                    attempt()
            oracle.check_batch(batch, "expert")
            oracle.check_sum(out, "expert")


def test_results_outlive_the_dispatcher(backend, on_ranks):
    on_ranks(3, lifetime, backend)


def heaps_are_reused():
    addresses = set()
    for cycle in range(8):
        ep = dispatcher("nvshmem", replace(CASE, max_tokens=2**15), zero_copy_rows=99)
        addresses.add(ep.combine_buffer(round_trip(ep, CASE, "rank")[0].plan).data_ptr())
        if cycle % 2:
            ep.close()
        del ep
    assert len(addresses) == 1


@pytest.mark.gpu
def test_closed_and_dropped_dispatchers_return_their_heaps(on_ranks):
    on_ranks(3, heaps_are_reused)


def choose(device, subgroup=False, **options):
    """The transport that `auto` picks, and what it logs."""
    group = dist.new_group([0, 1]) if subgroup else None
    if subgroup and dist.get_rank() == 2:
        return None
    sizes = {"num_experts": 16, "hidden": 64, "top_k": 4, "max_tokens": 32}
    with mock.patch.object(logging.getLogger("moe_comm"), "log") as log:
        ep = Dispatcher(group, device=device, **sizes, **options)
    with ep:
        round_trip(ep, replace(CASE, tokens=CASE.tokens[: 3 - subgroup]), "expert")
    level, text, *values = log.call_args.args
    return ep.transport, level, text % tuple(values)


def test_auto_on_a_cpu_subgroup(on_ranks):
    message = "moe_comm uses the collective transport: the device is a CPU."
    assert on_ranks(3, choose, "cpu", True)[:2] == [("collective", logging.INFO, message)] * 2


def choose_on_a_gpu():
    return choose("cuda"), choose("cuda", ranks_per_node=2), choose("cuda", True)


@pytest.mark.gpu
def test_auto_on_a_gpu_warns_once_when_it_falls_back(on_ranks):
    (fast, nodes, subgroup), (_, other_rank, _), _ = on_ranks(3, choose_on_a_gpu)
    assert fast[:2] == ("nvshmem", logging.INFO)
    assert nodes[:2] == subgroup[:2] == ("collective", logging.WARNING)
    assert "ranks_per_node=2 does not divide" in nodes[2] and "one set of ranks" in subgroup[2]
    assert other_rank[:2] == ("collective", logging.INFO)
