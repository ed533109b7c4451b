"""Calls inside CUDA graphs."""

import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.harness import dispatcher, oracle_for, round_trip, stall
from support.oracle import Case

from moe_comm import MoECommError, quantize_fp8

pytestmark = pytest.mark.gpu

CASE = Case((6, 20, 3))
PREFILL = Case((100, 0, 33))


@torch.no_grad()
def plain(ep, oracle, inputs, layout, capacity):
    batch = ep.dispatch(*inputs, layout=layout, capacity=capacity)
    return batch, ep.combine(oracle.gained(batch, layout), batch.plan)


def odd(ep, oracle, inputs, layout, capacity):
    """Three dispatches and one combine, so that the two channels' banks fall out of phase."""
    ep.dispatch(*inputs, layout=layout, capacity=capacity, fp8=True)
    batch, out = plain(ep, oracle, inputs, layout, capacity)
    return ep.dispatch(inputs[0], plan=batch.plan), out


def halves(ep, oracle, inputs, layout, capacity):
    other = ep.dispatch_send(-inputs[0], *inputs[1:], layout=layout, capacity=capacity)
    call = ep.dispatch_send(*inputs, layout=layout, capacity=capacity)
    other = ep.combine_send(other.wait().tokens, other.wait().plan)
    batch = call.wait()
    call = ep.combine_send(oracle.gained(batch, layout), batch.plan)
    other.wait()
    return batch, call.wait()


def overlapped(ep, oracle, inputs, layout, capacity):
    batch = ep.dispatch_async(*inputs, layout=layout, capacity=capacity).wait()
    return batch, ep.combine_async(oracle.gained(batch, layout), batch.plan).wait()


def zero_copy(ep, oracle, inputs, layout, capacity):
    batch = ep.dispatch(*inputs, layout=layout, capacity=capacity)
    y = ep.combine_buffer(batch.plan).copy_(oracle.gained(batch, layout))
    return batch, ep.combine(y, batch.plan, zero_copy=True)


GRAPHS = [
    (plain, (32, 32, 32), "batched", None),
    (odd, (1, 0, 8), "expert", 60),
    (halves, (6, 20, 3), "rank", 60),
    (overlapped, (2, 2, 9), "batched", None),
    (zero_copy, (6, 20, 3), "batched", None),
    (overlapped, (5, 1, 1), "expert", 50),
]


def replay_in_any_order(backend, replays):
    shared, mine = random.Random(0), random.Random(1 + dist.get_rank())
    with dispatcher(backend, CASE, zero_copy_rows=600) as ep:
        graphs = []
        for step, tokens, layout, capacity in GRAPHS:
            oracle = oracle_for(ep, replace(CASE, tokens=tokens))
            inputs, graph = oracle.inputs(), torch.cuda.CUDAGraph()
            step(ep, oracle, inputs, layout, capacity)
            with torch.cuda.graph(graph):
                results = step(ep, oracle, inputs, layout, capacity)
            graphs.append((graph, oracle, inputs, results, layout, capacity))
        for seed in range(1, replays):
            graph, first, inputs, (batch, out), layout, capacity = shared.choice(graphs)
            oracle = oracle_for(ep, replace(first.case, seed=seed))
            for _ in range(shared.randint(0, 2)):
                graph.replay()
            for static, new in zip(inputs, oracle.inputs(), strict=True):
                static.copy_(new)
            stall(ep, mine.random() * 1e-3)
            graph.replay()
            if shared.random() < 0.3:
                round_trip(ep, replace(PREFILL, seed=seed), shared.choice(["expert", "rank"]))
            ep.check()
            oracle.check_batch(batch, layout, capacity=capacity)
            oracle.check_sum(out, layout)
        for graph, *_ in graphs:
            graph.reset()


def test_graphs_replay_in_any_order_between_eager_calls(gpu_backend, on_ranks):
    on_ranks(3, replay_in_any_order, gpu_backend, 150 if gpu_backend == "nvshmem" else 40)


def test_graphs_over_nccl(on_ranks):
    on_ranks(3, replay_in_any_order, "nccl", 20)


def first_call_is_captured(backend):
    case = replace(CASE, hidden=384, seed=5)  # No other test has loaded this size's kernels.
    with dispatcher(backend, case) as ep:
        oracle = oracle_for(ep, case)
        inputs, send, receive = oracle.inputs(), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(send):
            call = ep.dispatch_send(*inputs, layout="batched", fp8=True)
        with torch.cuda.graph(receive):
            batch = call.wait()
        for _ in range(3):
            send.replay()
            receive.replay()
        ep.check()
        oracle.check_rows(batch.tokens, quantize_fp8(oracle.x)[0], "batched")
        for _ in range(3):
            send.replay()
        with pytest.raises(MoECommError, match="more than two sends"):
            ep.check()


def test_halves_in_two_graphs_with_no_warm_up(gpu_backend, on_ranks):
    on_ranks(3, first_call_is_captured, gpu_backend)


def refusals():
    with dispatcher("nvshmem", CASE) as ep, dispatcher("gloo-gpu", CASE) as over_gloo:
        oracle = oracle_for(ep, CASE)
        inputs = oracle.inputs()
        call = ep.dispatch_send(*inputs, layout="batched")
        attempts = [
            (lambda: dispatcher("nvshmem", CASE), "Create the dispatcher before the capture"),
            (lambda: ep.dispatch(*inputs), "Pass capacity, or layout='batched'"),
            (lambda: over_gloo.dispatch(*inputs, capacity=99), "Use an NCCL group"),
            (lambda: ep.dispatch(*inputs, capacity=99), "sent outside a CUDA graph"),
            (call.wait, "sent outside a CUDA graph"),
            (ep.check, "after the replay"),
            (ep.close, "after the last replay"),
        ]
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            inputs[0].neg()
            for attempt, remedy in attempts:
                with pytest.raises(MoECommError, match=remedy):
                    attempt()
        oracle.check_batch(call.wait(), "batched")


def test_what_cannot_be_captured_says_what_to_do(on_ranks):
    on_ranks(3, refusals)


def never_syncs(backend):
    with dispatcher(backend, CASE, zero_copy_rows=600) as ep:
        oracle = oracle_for(ep, CASE)
        inputs = oracle.inputs()
        plan = ep.dispatch(*inputs).plan
        torch.cuda.set_sync_debug_mode("error")
        try:
            # The debug mode does not see the host watch its own memory.
            with mock.patch(
                "moe_comm.formats.recv_counts.HostCounts.take",
                side_effect=RuntimeError("synchronize"),
            ):
                for step, _, layout, _ in GRAPHS:
                    step(ep, oracle, inputs, layout, 96)
                ep.combine(ep.dispatch(inputs[0], plan=plan).tokens, plan)
                ep.stats()
                with pytest.raises(RuntimeError, match="synchroniz"):
                    ep.dispatch(*inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("backend", ["nvshmem", "nccl", "nvshmem-3x2", "nvshmem-8x1"])
def test_fixed_sizes_and_plans_never_sync_with_the_host(backend, on_ranks):
    on_ranks(3, never_syncs, backend)
