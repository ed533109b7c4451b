"""The forms of a call: reused plans, own outputs, halves, other streams and zero-copy."""

import itertools
import json
import math
import pickle
import random
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from support.harness import LAYOUTS, dispatcher, oracle_for, round_trip, stall
from support.oracle import Case, assert_same, spread
from torch.utils import _pytree

from moe_comm import MoECommError

CASE = Case((6, 20, 3))
ROUNDS = Case((100, 0, 33))


def reuse(backend):
    with dispatcher(backend, CASE) as ep:
        forms = [(ROUNDS, "expert", 8), (ROUNDS, "rank", 1), (CASE, "batched", 1)]
        plans = [round_trip(ep, *form)[0].plan for form in forms]
        for plan, (case, layout, align) in zip(plans, forms, strict=True):
            leaves, spec = _pytree.tree_flatten(plan)
            assert all(isinstance(leaf, torch.Tensor | int | str | None) for leaf in leaves)
            copy = _pytree.tree_unflatten(pickle.loads(pickle.dumps(leaves)), spec)
            oracle = oracle_for(ep, case)
            oracle.x = -3 * oracle.x.flip(0)
            batch = ep.dispatch(oracle.inputs()[0], plan=copy)
            oracle.check_batch(batch, layout, align)
            for _ in range(2):
                oracle.check_sum(ep.combine(oracle.experts(batch, layout, align), plan), layout)


def test_plans_are_plain_and_outlive_other_calls(backend, on_ranks):
    on_ranks(3, reuse, backend)


def own_outputs(backend):
    with dispatcher(backend, CASE) as ep:
        oracle = oracle_for(ep, CASE)
        for layout in LAYOUTS:
            rows = (len(ep.local_experts), 48) if layout == "batched" else (48,)
            memory = oracle.x.new_full((*(n + 1 for n in rows), CASE.hidden + 16), 9)
            tokens = memory[(*map(slice, rows), slice(CASE.hidden))]
            batch = ep.dispatch(*oracle.inputs(), layout=layout, capacity=48, out=tokens)
            assert batch.tokens is tokens and (memory[..., CASE.hidden :] == 9).all()
            oracle.check_batch(batch, layout, capacity=48)
            out = spread(oracle.inputs()[0])
            assert ep.combine(oracle.experts(batch, layout), batch.plan, out=out) is out
            oracle.check_sum(out, layout)


def test_caller_owned_outputs(backend, on_ranks):
    on_ranks(3, own_outputs, backend)


def two_in_flight(backend):
    delays = random.Random(dist.get_rank())
    forms = (CASE, "batched"), (ROUNDS, "expert"), (replace(ROUNDS, tokens=(1, 70, 9)), "rank")
    with dispatcher(backend, CASE) as ep:
        for pair, order in itertools.product(itertools.permutations(forms, 2), [(0, 1), (1, 0)]):
            oracles, layouts = [oracle_for(ep, c) for c, _ in pair], [form for _, form in pair]
            stall(ep, delays.random() * 2e-3)
            sent = [ep.dispatch_send(*oracles[i].inputs(), layout=layouts[i]) for i in (0, 1)]
            with pytest.raises(MoECommError, match=r"2 dispatch calls are in flight.*wait\(\)"):
                ep.dispatch(*oracles[0].inputs())
            returning = []
            for i in order:
                batch = sent[i].wait()
                assert sent[i].wait() is batch
                oracles[i].check_batch(batch, layouts[i])
                stall(ep, delays.random() * 2e-3)
                y = oracles[i].experts(batch, layouts[i])
                returning.append(ep.combine_send(y, batch.plan))
            with pytest.raises(MoECommError, match="2 combine calls are in flight"):
                ep.combine_send(y, batch.plan)
            for i in order:
                oracles[order[i]].check_sum(returning[i].wait(), layouts[order[i]])


def test_two_micro_batches_in_flight(backend, on_ranks):
    on_ranks(3, two_in_flight, backend)


@pytest.mark.gpu
def test_two_micro_batches_in_flight_over_nccl(on_ranks):
    on_ranks(3, two_in_flight, "nccl")


def late_peer(backend):
    with dispatcher(backend, CASE) as ep:
        oracle = oracle_for(ep, CASE)
        batch, _ = round_trip(ep, CASE, "batched")
        y = oracle.experts(batch, "batched")
        sends = (
            lambda: ep.dispatch_send(*oracle.inputs(), layout="batched"),
            lambda: ep.combine_send(y, batch.plan),
        )
        # A combine's sum for a node is part of its send, and needs the whole node.
        node = next(node for node in ep.nodes if 1 in node) if len(ep.nodes) > 1 else (1,)
        results = []
        for send, late in zip(sends, [(1,), node], strict=True):
            if dist.get_rank() not in late:
                call = send()
                ep.check()  # The GPU falls idle though rank 1 has not begun.
            dist.barrier()
            results.append((send() if dist.get_rank() in late else call).wait())
        oracle.check_batch(results[0], "batched")
        oracle.check_sum(results[1], "batched")


def test_a_send_holds_nothing_while_a_peer_is_late(heap_backend, on_ranks):
    on_ranks(3, late_peer, heap_backend)


def largest_grid(backend, num_sms, folder):
    case = Case((700, 600, 520), max_tokens=700, num_sms=num_sms)
    with dispatcher(backend, case, zero_copy_rows=4000) as ep:
        inputs = oracle_for(ep, case).inputs()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for layout, align in ("rank", 1), ("expert", 16):
                ep.dispatch(*inputs, layout=layout, align=align, fp8=True)
                batch = ep.dispatch(*inputs, layout=layout, align=align)
                ep.combine(batch.tokens, batch.plan)
                ep.combine(ep.combine_buffer(batch.plan), batch.plan, zero_copy=True)
            ep.check()
    trace = folder / f"{num_sms}-{dist.get_rank()}.json"
    profile.export_chrome_trace(str(trace))
    events = json.loads(trace.read_text())["traceEvents"]
    return max(math.prod(event["args"]["grid"]) for event in events if event.get("cat") == "kernel")


def test_num_sms_bounds_every_kernel(gpu_backend, on_ranks, tmp_path):
    assert set(on_ranks(3, largest_grid, gpu_backend, 2, tmp_path)) == {2}


def pipeline(backend, zero_copy):
    """One kind of call, always two deep, with a rank that is slow to read what it was sent."""
    with dispatcher(backend, CASE, zero_copy_rows=200) as ep:
        oracle = oracle_for(ep, CASE)
        x, plan = oracle.inputs()[0], ep.dispatch(*oracle.inputs(), capacity=100).plan
        y = oracle.experts(ep.dispatch(x, plan=plan), "expert")

        def combine(step):
            rows = y * 2**step
            if zero_copy:
                rows = ep.combine_buffer(plan, first_row=step % 2 * 100).copy_(rows)
            return ep.combine_send(rows, plan, zero_copy=zero_copy)

        def run(send):
            calls = [send(0)]
            for step in range(1, 12):
                calls.append(send(step))
                stall(ep, 0.01 * (dist.get_rank() == step // 4))
                calls[-2].wait()
            return [call.wait() for call in calls]

        batches, sums = run(lambda step: ep.dispatch_send(x * 2**step, plan=plan)), run(combine)
        for step, (batch, out) in enumerate(zip(batches, sums, strict=True)):
            oracle.check_rows(batch.tokens / 2**step, oracle.x, "expert")
            oracle.check_sum(out / 2**step, "expert")


@pytest.mark.parametrize("zero_copy", [False, True])
def test_no_bank_is_overwritten_before_it_is_read(zero_copy, backend, on_ranks):
    on_ranks(3, pipeline, backend, zero_copy)


def zero_copy(backend, case):
    with dispatcher(backend, case, zero_copy_rows=1000) as ep:
        oracle = oracle_for(ep, case)
        for layout in LAYOUTS[: 2 if max(case.tokens) > case.max_tokens else 3]:
            batch = ep.dispatch(*oracle.inputs(), layout=layout)
            y = ep.combine_buffer(batch.plan, first_row=dist.get_rank())
            y.copy_(oracle.experts(batch, layout))
            call = ep.combine_send(y, batch.plan, zero_copy=True)
            if y.numel():
                with pytest.raises(MoECommError, match="hold a combine that is in flight"):
                    ep.combine_buffer(batch.plan, first_row=dist.get_rank())
            oracle.check_sum(call.wait(), layout)


@pytest.mark.parametrize("case", [CASE, ROUNDS, replace(CASE, weighted=False, routing="none")])
def test_zero_copy(case, backend, on_ranks):
    on_ranks(3, zero_copy, backend, case)


def asynchronous(backend):
    with dispatcher(backend, CASE) as ep:
        for case in CASE, ROUNDS:
            oracle = oracle_for(ep, case)
            x, ids, weights = oracle.inputs()
            late = torch.zeros_like(x)
            stall(ep, 0.02)
            call = ep.dispatch_async(late.copy_(x), ids, weights)
            assert (call.event is None) == (ep.device.type == "cpu")
            batch = call.wait()
            stall(ep, 0.02 * dist.get_rank())
            out = ep.combine_async(oracle.gained(batch, "expert"), batch.plan).wait().clone()
            oracle.check_batch(batch, "expert")
            oracle.check_sum(out, "expert")


def test_asynchronous_calls(backend, on_ranks):
    on_ranks(3, asynchronous, backend)


def overlap(backend):
    with dispatcher(backend, CASE) as ep:
        oracle = oracle_for(ep, CASE)
        inputs = oracle.inputs()
        for _ in range(2):  # The first pass loads kernels and allocates, which may sync.
            dist.barrier()
            ready = torch.cuda.current_stream().record_event()
            stall(ep, 1.0)
            call = ep.dispatch_async(*inputs, layout="batched", after=ready)
            call.event.synchronize()
            overlapped = not torch.cuda.current_stream().query()
            oracle.check_batch(call.wait(), "batched")
        assert overlapped

        # Calls on unrelated streams still run in order, and a receive may be on another stream.
        first, second = torch.cuda.Stream(), torch.cuda.Stream()
        with torch.cuda.stream(first):
            stall(ep, 0.05)
            call = ep.dispatch_send(*inputs, layout="batched")
        with torch.cuda.stream(second):
            doubled = ep.dispatch(inputs[0] * 2, *inputs[1:], layout="batched")
            oracle.check_batch(call.wait(), "batched")
            oracle.check_rows(doubled.tokens / 2, oracle.x, "batched")


def test_streams(gpu_backend, on_ranks):
    on_ranks(3, overlap, gpu_backend)


def stats(backend):
    with dispatcher(backend, CASE) as ep:
        batch, _ = round_trip(ep, ROUNDS, "expert")
        round_trip(ep, CASE, "rank")
        ep.dispatch(oracle_for(ep, ROUNDS).inputs()[0], plan=batch.plan)
        counts = oracle_for(ep, ROUNDS).counts + oracle_for(ep, CASE).counts
        assert_same(ep.stats(reset=True).rows_per_expert, counts)
        assert not ep.stats().rows_per_expert.any()
        if ep.transport == "collective":
            assert ep.stats()[1:] == (None, None)
            return
        inputs = oracle_for(ep, CASE).inputs()
        dist.barrier()
        stall(ep, 0.6 * (dist.get_rank() == 2))
        ep.dispatch(*inputs, layout="rank")
        _, dispatch_wait, combine_wait = ep.stats()
        assert dist.get_rank() == 2 or dispatch_wait.argmax() == 2
        assert dist.get_rank() == 2 or 0.2e9 < dispatch_wait[2] < 60e9
        assert not combine_wait.any()


def test_running_counts(backend, on_ranks):
    on_ranks(3, stats, backend)
