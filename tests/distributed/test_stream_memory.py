"""Memory and captures that are shared between streams."""

import pytest
import torch
from support.harness import dispatcher, oracle_for, stall
from support.oracle import Case

pytestmark = pytest.mark.gpu

CASE = Case((6, 20, 3))


def scribble():
    """Takes whatever small blocks the current stream has free, and fills them with NaN."""
    return [
        torch.full((2**n,), -1, dtype=torch.int32, device="cuda")
        for n in range(4, 15)
        for _ in range(20)
    ]


def converted_under_autocast(ep, oracle):
    x, ids, weights = oracle.inputs()
    producer, rows = torch.cuda.Stream(), torch.full_like(x, torch.nan, dtype=torch.float32)
    producer.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(producer):
        stall(ep, 0.1)
        rows.copy_(x)
    with torch.autocast("cuda", CASE.dtype):
        call = ep.dispatch_async(rows, ids, weights, capacity=800, after=producer.record_event())
    del rows
    scribble()
    oracle.check_batch(batch := call.wait(), "expert", capacity=800)

    y = oracle.gained(batch, "expert").float()
    stall(ep, 0.1)
    with torch.autocast("cuda", CASE.dtype):
        call = ep.combine_async(y, batch.plan)
    del y
    scribble()
    oracle.check_sum(call.wait(), "expert")


def dropped_plan(ep, oracle):
    x, side = oracle.inputs()[0], torch.cuda.Stream()
    for capacity in None, 800:
        batch = ep.dispatch(*oracle.inputs(), capacity=capacity)
        y = oracle.gained(batch, "expert")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            stall(ep, 0.1)
            out, again = ep.combine(y, batch.plan), ep.dispatch(x, plan=batch.plan).tokens
        expected = batch.tokens[: int(batch.offsets[-1])]
        del batch
        scribble()
        torch.cuda.current_stream().wait_stream(side)
        oracle.check_sum(out, "expert")
        assert torch.equal(again[: len(expected)], expected)


def halves_captured_on_two_streams(ep, oracle):
    inputs, graphs = oracle.inputs(), [torch.cuda.CUDAGraph() for _ in range(3)]
    with torch.cuda.graph(graphs[0], stream=torch.cuda.Stream()):
        first = ep.dispatch_send(*inputs, layout="batched")
    with torch.cuda.graph(graphs[1], stream=torch.cuda.Stream()):
        batch = first.wait()
        second = ep.combine_send(oracle.gained(batch, "batched"), batch.plan)
    with torch.cuda.graph(graphs[2], stream=torch.cuda.Stream()):
        out = second.wait()
        assert first.wait() is batch
    for graph in graphs:
        graph.replay()
    oracle.check_batch(first.wait(), "batched")
    oracle.check_sum(out, "batched")


@torch.no_grad()
def twice(backend, scenario):
    with dispatcher(backend, CASE) as ep:
        for _ in range(2):  # The first pass loads kernels and allocates, which may sync.
            scenario(ep, oracle_for(ep, CASE))
            ep.check()


@pytest.mark.parametrize("backend", ["nvshmem", "nccl", "worst-3x2"])
@pytest.mark.parametrize(
    "scenario", [converted_under_autocast, dropped_plan, halves_captured_on_two_streams]
)
def test_memory_that_another_stream_uses(scenario, backend, on_ranks):
    on_ranks(3, twice, backend, scenario)
