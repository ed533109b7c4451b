"""Faults that show only while a call runs."""

import logging
import pickle
import time
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.harness import LAYOUTS, dispatcher, marked, oracle_for, round_trip, topology
from support.oracle import Case, assert_same

from moe_comm import CapacityError, MoECommError, RankTimeoutError
from moe_comm.cluster.group import Group
from moe_comm.formats import tags
from moe_comm.formats.status import BAD_ID, OVERFLOW
from moe_comm.runtime import dispatch
from moe_comm.transports.collective import CollectiveTransport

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
        round_trip(warm, CASE, "expert", capacity=99)
        round_trip(warm, CASE, "expert")
    rank, graph = dist.get_rank(), torch.cuda.CUDAGraph() if during == "replay" else None
    with dispatcher(backend, CASE, timeout=1.5, zero_copy_rows=200) as ep:
        for _ in range(2):  # Each inbox then holds rows, which make wild row numbers.
            batch, _ = round_trip(ep, CASE, "expert")
        y = ep.combine_buffer(batch.plan)
        inputs = oracle_for(ep, CASE).inputs()
        calls = {
            "dispatch": lambda: ep.dispatch(*inputs),
            "fixed": lambda: ep.dispatch(*inputs, capacity=99),
            "combine": lambda: ep.combine(batch.tokens, batch.plan),
            "zero-copy": lambda: ep.combine(y, batch.plan, zero_copy=True),
            "replay": graph and graph.replay,
        }
        if graph:
            with torch.cuda.graph(graph):
                ep.combine((batch := calls["fixed"]()).tokens, batch.plan)

        def fails():
            with pytest.raises(RankTimeoutError, match=r"ranks \[1\] within timeout=1.5") as error:
                # A queue drains after one timeout, and a rank that stops sooner gets no blame.
                for _ in range(1 + 10 * rank):
                    calls[during]()
                ep.check()
            assert pickle.loads(pickle.dumps(error.value)).ranks == (1,)
            with pytest.raises(RankTimeoutError):
                ep.dispatch(*inputs)

        if rank != 1:
            fails()
        dist.barrier()
        if rank == 1 and not topology(backend):  # When it wakes up, it takes nothing for good.
            fails()
    with dispatcher(backend, CASE) as ep:
        round_trip(ep, CASE, "expert")


@pytest.mark.parametrize("during", ["dispatch", "fixed", "combine"])
def test_a_silent_rank_is_named(during, backend, on_ranks):
    on_ranks(3, silent_rank, backend, during)


@pytest.mark.parametrize("backend", marked("model", "nvshmem"))
def test_a_silent_ranks_row_numbers_are_not_followed(backend, on_ranks):
    on_ranks(3, silent_rank, backend, "zero-copy")


def test_a_rank_that_is_silent_under_replay_is_named(gpu_backend, on_ranks):
    on_ranks(3, silent_rank, gpu_backend, "replay")


@pytest.mark.gpu
def test_a_silent_rank_is_named_over_nccl(on_ranks):
    on_ranks(3, silent_rank, "nccl", "fixed")


def absent_at_construction(backend):
    if dist.get_rank() != 1:
        with pytest.raises(RankTimeoutError) as error:
            dispatcher(backend, CASE, timeout=0.5)
        assert error.value.ranks == (1,)
    dist.barrier()
    time.sleep(0.5 * (dist.get_rank() == 2))  # A late rank is waited for.
    with dispatcher(backend, CASE) as ep:
        time.sleep(0.5 * (dist.get_rank() == 0))
        round_trip(ep, CASE, "expert")


def test_a_rank_that_misses_construction_is_named(one_node_backend, on_ranks):
    on_ranks(3, absent_at_construction, one_node_backend)


def test_a_step_that_never_returns_is_bounded():
    with pytest.raises(MoECommError, match=r"NVSHMEM did not return in 0\.1 s"):
        Group(None, 0.1).run_with_timeout(lambda: time.sleep(1), torch.device("cpu"))


def one_rank_fails(backend):
    with dispatcher(backend, CASE, timeout=3 if topology(backend) else 200) as ep:
        oracle, rank = oracle_for(ep, CASE), dist.get_rank()
        x, ids, weights = oracle.inputs()
        if rank == 1:  # Bad input sends nothing, so the rank can try again.
            with pytest.raises(ValueError, match="x has shape"):
                ep.dispatch(x[:, 1:], ids, weights)
        round_trip(ep, CASE, "expert")
        no_memory = mock.patch(
            "moe_comm.runtime.dispatch_args.DispatchArgs.batch_shapes",
            side_effect=torch.OutOfMemoryError,
        )
        with no_memory if rank == 1 else nullcontext(), pytest.raises(RuntimeError) as error:
            batch = ep.dispatch(x, ids, weights)
            ep.check()
            oracle.check_batch(batch, "expert")
            ep.combine(batch.tokens, batch.plan)
            ep.check()
        if rank == 1:
            assert error.type is torch.OutOfMemoryError
            with pytest.raises(MoECommError, match=r"out of step.*OutOfMemoryError"):
                ep.dispatch(x, ids, weights)
        else:
            assert error.value.ranks == (1,)
        dist.barrier()


def test_bad_input_or_no_memory_on_one_rank_hangs_no_other(small_backend, on_ranks):
    """On one node they are told at once: their timeout is longer than this test's limit."""
    on_ranks(3, one_rank_fails, small_backend, limit=150)


@torch.no_grad()
def masking(backend):
    options = {"mask_silent_ranks": True, "zero_copy_rows": 999}
    calls = (CASE, "batched"), (replace(CASE, tokens=(70, 9, 0)), "expert"), (CASE, "rank")
    with dispatcher(backend, CASE, **options) as warm:  # A compile could outlast the timeout.
        for case, layout in calls:
            batch, _ = round_trip(warm, case, layout)
            warm.combine(warm.combine_buffer(batch.plan).zero_(), batch.plan, zero_copy=True)
    with dispatcher(backend, CASE, timeout=2, **options) as ep:
        round_trip(ep, CASE, "batched")
        assert ep.masked_ranks() == ()
        for case, layout in calls:
            if dist.get_rank() == 1:
                break
            inputs = (oracle := oracle_for(ep, case)).inputs()
            oracle.without(1)
            with mock.patch.object(logging.getLogger("moe_comm"), "warning") as warning:
                batch = ep.dispatch(*inputs, layout=layout)
                ep.check()
            assert ep.masked_ranks() == (1,) and warning.call_count == (layout == "batched")
            oracle.check_batch(batch, layout)
            y = ep.combine_buffer(batch.plan).copy_(oracle.experts(batch, layout))
            for zero_copy in False, True:
                oracle.check_sum(ep.combine(y, batch.plan, zero_copy=zero_copy), layout)
        dist.barrier()


def test_a_silent_rank_can_be_masked(small_backend, on_ranks):
    on_ranks(3, masking, small_backend)


def disagree(backend):
    odd = dist.get_rank() == 2
    with pytest.raises(ValueError, match="hidden is 64 on rank 0 but 65 on rank 2"):
        dispatcher(backend, replace(CASE, hidden=64 + odd))
    with pytest.raises(ValueError, match=r"dtype is torch\.bfloat16 on rank 0 but torch\.float16"):
        dispatcher(backend, replace(CASE, dtype=torch.float16 if odd else CASE.dtype))
    with (
        mock.patch("moe_comm.__version__", f"1.{odd:d}"),
        pytest.raises(ValueError, match=r"version is '1\.0'.*'1\.1'"),
    ):
        dispatcher(backend, CASE)

    differences = [
        ({"fp8": True}, "quantised rows"),
        ({"layout": "rank"}, "layout='rank'"),
        ({"capacity": 99}, "a fixed row count"),
        ({"topk_weights": None}, "no topk_weights"),
        (None, "quantised rows|made different calls"),
    ]
    for options, shown in differences:
        with dispatcher(backend, CASE) as ep, pytest.raises(MoECommError, match=shown):
            x, ids, weights = oracle_for(ep, CASE).inputs()
            batch = ep.dispatch(
                x, ids, **{"topk_weights": weights} | (options if odd and options else {})
            )
            assert not options or not batch.plan.expert_counts, (
                "a dispatch that waits must raise by itself"
            )
            options or ep.combine(batch.tokens, batch.plan, fp8=odd)
            ep.check()
        dist.barrier()


def test_ranks_that_disagree_all_see_the_difference(small_backend, on_ranks):
    on_ranks(3, disagree, small_backend)


def dispatch_against_combine():
    with dispatcher("gloo", CASE) as ep:
        x, ids, _ = oracle_for(ep, CASE).inputs()
        batch = ep.dispatch(x, ids)
        with pytest.raises(MoECommError, match=r"called \w+, but rank") as error:
            ep.combine(batch.tokens, batch.plan) if dist.get_rank() else ep.dispatch(x, ids)
    return str(error.value).partition(".")[0]


def test_a_dispatch_is_not_taken_for_a_combine(on_ranks):
    assert on_ranks(3, dispatch_against_combine)[:2] == [
        "rank 2 called combine, but rank 0 called dispatch",
        "rank 0 called dispatch, but rank 1 called combine",
    ]


def different_plans(backend, call, capacity, mask=False):
    with dispatcher(backend, CASE, mask_silent_ranks=mask) as ep:
        x, ids, _ = oracle_for(ep, CASE).inputs()
        batches = [ep.dispatch(x, (ids + shift) % 16, capacity=capacity) for shift in (0, 5)]
        for batch in batches:  # Both plans then share a launch plan.
            ep.combine(ep.dispatch(x, plan=batch.plan).tokens, batch.plan)
        tokens, plan = (batch := batches[dist.get_rank() == 2]).tokens, batch.plan
        with pytest.raises(MoECommError, match=r"plan of another dispatch|made different calls"):
            ep.combine(tokens, plan) if call == "combine" else ep.dispatch(x, plan=plan)
            ep.check()
        dist.barrier()


@pytest.mark.parametrize("capacity", [None, 200])
@pytest.mark.parametrize("call", ["combine", "dispatch"])
def test_the_plans_of_different_dispatches_are_noticed(call, capacity, small_backend, on_ranks):
    on_ranks(3, different_plans, small_backend, call, capacity)


@pytest.mark.parametrize("capacity", [None, 200])
@pytest.mark.parametrize("call", ["combine", "dispatch"])
@pytest.mark.parametrize("backend", marked("gloo", "model", "nvshmem"))
def test_different_plans_are_noticed_under_masking(call, capacity, backend, on_ranks):
    on_ranks(3, different_plans, backend, call, capacity, True)


def tags_in_rows(call):
    """NCCL's way, over gloo."""

    def opened(*args):
        transport = CollectiveTransport(*args)
        transport.tags_in_rows = True
        return transport

    with mock.patch("moe_comm.transports.select.CollectiveTransport", opened):
        with dispatcher("gloo", rounds := replace(CASE, tokens=(5, 0, 3), max_tokens=5)) as ep:
            for layout in LAYOUTS:
                round_trip(ep, rounds, layout, capacity=200)
        different_plans("gloo", call, 200)


@pytest.mark.parametrize("call", ["combine", "dispatch"])
def test_a_tag_that_travels_with_the_rows(call, on_ranks):
    on_ranks(3, tags_in_rows, call)


@pytest.mark.gpu
@pytest.mark.parametrize("capacity", [None, 200])
@pytest.mark.parametrize("call", ["combine", "dispatch"])
def test_different_plans_are_noticed_over_nccl(call, capacity, on_ranks):
    on_ranks(3, different_plans, "nccl", call, capacity)


def different_replays(backend):
    with dispatcher(backend, CASE) as ep:
        x, ids, _ = oracle_for(ep, CASE).inputs()
        round_trip(ep, CASE, "expert", capacity=200)
        graphs = [torch.cuda.CUDAGraph() for _ in range(2)]
        batches = [ep.dispatch(x, (ids + shift) % 16, capacity=200) for shift in (0, 5)]
        for graph, batch in zip(graphs, batches, strict=True):
            with torch.cuda.graph(graph):
                ep.combine(batch.tokens, batch.plan)
            graph.replay()
            ep.check()
        graphs[dist.get_rank() == 2].replay()
        with pytest.raises(MoECommError, match="plan of another dispatch"):
            ep.check()
        dist.barrier()


@pytest.mark.parametrize("backend", marked("nvshmem", "nccl"))
def test_ranks_that_replay_different_graphs_are_noticed(backend, on_ranks):
    on_ranks(3, different_replays, backend)


def waits_too_late(backend):
    """The others would take this rank's dispatch as proof that it has read their rows."""
    with dispatcher(backend, CASE, zero_copy_rows=200) as ep:
        inputs = oracle_for(ep, CASE).inputs()
        plan = ep.dispatch(*inputs, capacity=200).plan
        call = ep.combine_send(ep.combine_buffer(plan).zero_(), plan, zero_copy=True)
        if dist.get_rank() != 2:
            call.wait()
        with pytest.raises(MoECommError, match=r"has not called wait\(\) on the same combines"):
            ep.dispatch(*inputs, capacity=200)
            ep.check()
        dist.barrier()


@pytest.mark.parametrize("backend", marked("model", "nvshmem"))
def test_a_wait_in_another_order_is_noticed(backend, on_ranks):
    on_ranks(3, waits_too_late, backend)


def test_a_serial_number_changes_only_the_checksum():
    for tag in 0, 2**23 - 1, 0x2ABCDE:
        changed = {tags.along_plan(tag, serial) ^ tag for serial in range(tags.SERIALS)}
        assert changed == {*range(0, tags.FATAL_ON_TIMEOUT, 2**9)}


def late_fault(backend, word, value, error):
    """An earlier call's fault that shows only while a dispatch waits belongs to the next one."""
    with dispatcher(backend, CASE) as ep:
        oracle, status = oracle_for(ep, CASE), ep._engine.context.status
        learn = dispatch._learn_sizes
        late = lambda *args: (learn(*args), status.record(word, value))  # noqa: E731
        with mock.patch.object(dispatch, "_learn_sizes", late):
            batch = ep.dispatch(*oracle.inputs())
        oracle.check_sum(ep.combine(oracle.experts(batch, "expert"), batch.plan), "expert")
        with pytest.raises(error):
            ep.dispatch(*oracle.inputs())
        round_trip(ep, CASE, "expert")


@pytest.mark.parametrize(
    "fault", [(OVERFLOW, (9 << 32) + 2, CapacityError), (BAD_ID, (1 << 32) + 99, ValueError)]
)
def test_an_earlier_fault_is_never_raised_after_a_send(fault, one_node_backend, on_ranks):
    on_ranks(3, late_fault, one_node_backend, *fault)
