"""Tensors that the caller changes, reuses, overlaps or wraps, and rows that nobody wrote."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from support.gradients import compare, dense, through
from support.harness import LAYOUTS, dispatcher, oracle_for, poisoned, round_trip
from support.oracle import Case, assert_same, gain
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from moe_comm import dequantize_fp8, quantize_fp8

CASE = Case((6, 20, 3), dtype=torch.float32)


def saved_outputs(backend):
    with dispatcher(backend, CASE) as ep:
        x, ids, weights = oracle_for(ep, CASE).inputs()
        batch = ep.dispatch(x, ids, weights, capacity=200)
        cast = ep.dispatch(x, plan=batch.plan, fp8=True)
        rows, scales, sums = batch.tokens.clone(), cast.scales, x.clone()
        for _ in range(2):  # The second time, each call has a launch plan.
            for out, write in (
                (rows, lambda: ep.dispatch(x, ids, weights, capacity=200, out=rows)),
                (rows, lambda: ep.dispatch_send(x, plan=batch.plan, out=rows).wait()),
                (
                    scales,
                    lambda: ep.dispatch(x, plan=batch.plan, fp8=True, out=(cast.tokens, scales)),
                ),
                (sums, lambda: ep.combine(batch.tokens, batch.plan, out=sums)),
                (sums, lambda: ep.combine_async(batch.tokens, batch.plan, out=sums).wait()),
            ):
                loss = (out * torch.ones_like(out, requires_grad=True)).sum()
                write()
                with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                    loss.backward()
        with torch.inference_mode():
            ep.combine(batch.tokens, batch.plan, out=x.clone())


def test_autograd_sees_a_write_to_out(small_backend, on_ranks):
    on_ranks(3, saved_outputs, small_backend)


def changed_weights(backend):
    with dispatcher(backend, CASE) as ep:
        oracle = oracle_for(ep, CASE)

        def run(x, ids, weights):
            batch = ep.dispatch(x, ids, used := weights * 1, layout="batched")
            used *= 2.5
            ids.zero_()
            return ep.combine(batch.tokens.sin() * gain(oracle.local)[:, None, None], batch.plan)

        compare(oracle, run)

        x, ids, weights = oracle.inputs()
        batch, factor = ep.dispatch(x.requires_grad_(), ids, weights), x.new_ones(())
        weights *= factor.requires_grad_()
        ep.combine(batch.tokens, batch.plan).sum().backward()
        assert factor.grad is None


def test_weights_that_change_after_the_dispatch(small_backend, on_ranks):
    on_ranks(3, changed_weights, small_backend)


def old_plan(backend):
    with dispatcher(backend, CASE) as ep:
        oracle = oracle_for(ep, CASE)
        x, ids, weights = oracle.inputs()
        direction, factor = oracle.x.flip(0).cos(), gain(oracle.local)[:, None, None]
        _, of_x, of_weights = dense(oracle, direction)
        inputs = x.requires_grad_(), weights.requires_grad_()
        plan = (batch := ep.dispatch(x * x.new_ones(()), ids, weights, layout="batched")).plan
        for _ in range(3):
            out = ep.combine(batch.tokens.sin() * factor, plan)
            grads = torch.autograd.grad(out, inputs, direction[oracle.mine])
            torch.testing.assert_close(grads, (of_x, of_weights), rtol=1e-4, atol=1e-4)
            batch = ep.dispatch(x, plan=plan)


def test_a_plan_trains_again_after_its_backward_pass(small_backend, on_ranks):
    on_ranks(3, old_plan, small_backend)


def overlapping(backend):
    case = replace(CASE, tokens=(100, 70, 5))  # Several rounds.
    with dispatcher(backend, case, zero_copy_rows=2000) as ep:
        oracle = oracle_for(ep, case)
        batch, expected = round_trip(ep, case, "expert")
        x, y = oracle.inputs()[0], oracle.experts(batch, "expert")
        memory = x.new_zeros(len(x) + len(y), case.hidden)
        for start in 0, len(y) // 2, max(len(y) - len(x), 0):
            shared, rows = memory[start : start + len(x)], memory[: len(y)]
            ep.dispatch(shared.copy_(x), plan=batch.plan, out=rows)
            assert_same(rows, batch.tokens)
            assert_same(ep.combine(rows.copy_(y), batch.plan, out=shared), expected)

        with pytest.raises(ValueError, match="out has strides"):
            ep.combine(y, batch.plan, out=memory.as_strided(x.shape, (1, 1)))
        region = ep.combine_buffer(batch.plan).copy_(y)
        with pytest.raises(ValueError, match="out overlaps y"):
            ep.combine(
                region, batch.plan, zero_copy=True, out=region.as_strided(x.shape, x.stride())
            )
        for _ in range(3):  # Rows of the region that no combine reads are ordinary memory.
            out = ep.combine_buffer(batch.plan, first_row=1000).as_strided(x.shape, x.stride())
            oracle.check_sum(ep.combine(region, batch.plan, zero_copy=True, out=out), "expert")


def test_out_that_overlaps_an_input(small_backend, on_ranks):
    on_ranks(3, overlapping, small_backend)


def negated(tensor):
    """The same values, in memory that holds their negatives."""
    return torch.complex(tensor, -tensor).conj().imag


@torch.no_grad()
def wrapped(backend):
    with dispatcher(backend, CASE) as ep:
        oracle = oracle_for(ep, CASE)
        x, ids, weights = oracle.inputs()
        for wrap in (lambda tensor: tensor), AsyncCollectiveTensor, negated, torch.nn.Parameter:
            routing = AsyncCollectiveTensor(ids) if wrap is AsyncCollectiveTensor else ids
            batch = ep.dispatch(wrap(x), routing, wrap(weights), capacity=200)
            oracle.check_batch(batch, "expert", capacity=200)
            y = oracle.experts(batch, "expert")
            oracle.check_sum(ep.combine(wrap(y), batch.plan), "expert")
            data, scales = quantize_fp8(wrap(x))
            assert_same(dequantize_fp8(data, wrap(scales)), dequantize_fp8(*quantize_fp8(x)))
        with pytest.raises(ValueError, match="out is a negated view"):
            ep.combine(y, batch.plan, out=negated(x))
        mesh = DeviceMesh.from_group(dist.group.WORLD, ep.device.type)
        with pytest.raises(TypeError, match=r"topk_weights is a DTensor.*to_local"):
            ep.dispatch(x, ids, DTensor.from_local(weights, mesh), capacity=200)
    with torch.enable_grad(), dispatcher(backend, CASE) as ep:
        wrap = AsyncCollectiveTensor
        compare(oracle, lambda x, ids, w: through(ep, oracle, "expert", x, wrap(ids), w))


def test_tensors_whose_values_are_not_in_their_memory(small_backend, on_ranks):
    on_ranks(3, wrapped, small_backend)


def only_experts_train(backend):
    with dispatcher(backend, CASE) as ep, poisoned():
        oracle = oracle_for(ep, CASE)
        forms = (
            ep.dispatch,
            *(
                lambda *args, send=send, **options: send(*args, **options).wait()
                for send in (ep.dispatch_send, ep.dispatch_async)
            ),
        )
        for dispatch, layout in zip(forms * 3, sorted(LAYOUTS * 3), strict=True):
            batch = dispatch(*oracle.inputs(), layout=layout, capacity=200)
            scale = batch.tokens.new_ones((), requires_grad=True)
            ep.combine(batch.tokens * scale, batch.plan).sum().backward()
            weights = (
                oracle.weights.mul(oracle.here).sum(1) if layout != "rank" else oracle.here.any(1)
            )
            expected = (oracle.x.sum(1) * weights).sum()
            torch.testing.assert_close(scale.grad, expected, rtol=1e-4, atol=1e-3)


def test_spare_rows_are_zero_when_only_the_experts_need_gradients(small_backend, on_ranks):
    on_ranks(3, only_experts_train, small_backend)
