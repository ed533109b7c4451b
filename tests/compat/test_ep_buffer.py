"""What DeepEP 2.5's `EPBuffer` adds: deferred epilogues, and redundant experts."""

import pytest
import torch
import torch.distributed as dist
from support.deepep_checks import CASE, check_close, check_compact, experts
from support.harness import as_deep_ep, stall
from support.oracle import assert_same

DEFERRED = {"async_with_compute_stream": True, "defer_epilogue": True}


def new_buffer(deep_ep, **options):
    return deep_ep.EPBuffer(dist.group.WORLD, None, 32, CASE.hidden, CASE.top_k, **options)


def deferred(backend):
    with as_deep_ep(backend) as (deep_ep, oracle_of):
        buffer, oracle = new_buffer(deep_ep), oracle_of(CASE)
        x, ids, weights = oracle.inputs()
        with pytest.raises(ValueError, match="async_with_compute_stream=True"):
            buffer.dispatch(x, ids, weights, num_experts=12, defer_epilogue=True)
        event = buffer.dispatch(x, ids, weights, num_experts=12, **DEFERRED)
        rows, their_ids, their_weights, handle = event.wait()
        assert event.wait() is None and handle.topk_idx is ids
        check_compact(oracle, rows, their_ids, their_weights)
        y, bias = experts(oracle, rows, "rank"), x.flip(1)
        expected, *_ = buffer.combine(y, handle, bias=bias)
        check_close(expected, oracle.terms("rank").sum(1) + bias)

        with pytest.raises(TypeError, match="not from this kind of dispatch"):
            buffer.combine(y, None, bias=bias, **DEFERRED)
        biases = [torch.full_like(bias, torch.nan) for _ in range(3)]
        events = [buffer.combine(y, handle, their_weights, part, **DEFERRED) for part in biases]
        plain = buffer.combine(y, handle, **DEFERRED)
        for event, part in zip(events, biases, strict=True):
            stall(x, 0.005)
            part.copy_(bias)  # As a shared expert would, beside the transfer.
            out, returned = event.current_stream_wait()
            assert_same(out, expected)
            assert_same(returned, weights)
        oracle.check_sum(plain.wait()[0], "rank")


def test_a_deferred_epilogue_returns_the_results_and_reads_the_bias_late(small_backend, on_ranks):
    on_ranks(3, deferred, small_backend)


def redundant(backend):
    with as_deep_ep(backend) as (deep_ep, _):
        plan, shapes = deep_ep.BufferAllocator(), [(64, 512), (7,)]
        slots = [plan.allocate((3, *shapes[0]), torch.bfloat16), plan.allocate((3, 7), torch.uint8)]
        grads = plan.allocate((3, 1000), torch.float32)
        buffer = new_buffer(deep_ep, lb_allocation_plan_or_num_bytes=plan)
        size, device = buffer.num_nvlink_ranks, grads.device
        node, me = divmod(dist.get_rank(), size)
        generator = torch.Generator().manual_seed(node)
        mapping = torch.randint(-1, 2 * size, (size, 3), generator=generator, dtype=torch.int32)
        mapping[0, :2], mapping[-1, 2] = 2 * size - 1, -1
        wholes = [
            torch.randint(1, 99, (2 * size, *shape), generator=generator).to(device, slot.dtype)
            for shape, slot in zip(shapes, slots, strict=True)
        ]
        own = slice(2 * me, 2 * me + 2)
        buffer.lb_prefetch_weights(
            slots, [whole[own] for whole in wholes], mapping.to(device)
        ).wait()
        for slot, whole in zip(slots, wholes, strict=True):
            for row, expert in zip(slot, mapping[me].tolist(), strict=True):
                assert_same(row, whole[expert] * (expert >= 0))

        every, totals = (
            torch.randn(n, 1000, generator=generator).to(device) for n in (3 * size, 2 * size)
        )
        grads.copy_(every[3 * me : 3 * me + 3])
        buffer.lb_reduce_grads(grads, found := totals[own].clone(), mapping.to(device)).wait()
        for row, expert in zip(every, mapping.flatten().tolist(), strict=True):
            totals[expert] += row * (expert >= 0)
        assert_same(found, totals[own])
        with pytest.raises(ValueError, match="redundancy_mapping has the expert 99"):
            buffer.lb_reduce_grads(grads, found, torch.full_like(mapping, 99))
        with pytest.raises(ValueError, match="7 bytes a slot"):
            buffer.lb_prefetch_weights(slots[1], wholes[0], mapping)


def test_redundant_experts_get_their_weights_and_return_their_gradients(small_backend, on_ranks):
    on_ranks(3, redundant, small_backend)
