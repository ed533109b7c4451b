"""What callers may do to a batch, a mode, a scale or a group without getting a wrong value."""

import pytest
import torch
import torch.distributed as dist
from support.harness import LAYOUTS, dispatcher, oracle_for, round_trip
from support.oracle import Case, assert_same

import moe_comm
from moe_comm import CapacityError, MoECommError, QuantFormat

CASE, NVFP4 = Case((6, 20, 3), id_dtype=torch.int32), QuantFormat("nvfp4")


def scribble(batch):
    for part in batch.counts, batch.offsets, batch.topk_idx, batch.topk_weights:
        if part is not None:
            part.fill_(1)


@torch.inference_mode()
def changed_batches(backend):
    with dispatcher(backend, CASE) as ep:
        oracle = oracle_for(ep, CASE)
        for layout, capacity in ((layout, rows) for layout in LAYOUTS for rows in (None, 299)):
            align = 8 if layout == "expert" else 1
            batch = ep.dispatch(*oracle.inputs(), layout=layout, align=align, capacity=capacity)
            for call in ep.dispatch, lambda *x, **plan: ep.dispatch_send(*x, **plan).wait():
                scribble(batch)
                batch = call(oracle.inputs()[0], plan=batch.plan)
                oracle.check_batch(batch, layout, align, capacity)
            scribble(batch)
            oracle.check_sum(ep.combine(oracle.experts(batch, layout, align), batch.plan), layout)


def test_a_change_to_a_batch_does_not_reach_its_plan(small_backend, on_ranks):
    on_ranks(3, changed_batches, small_backend)


def changed_in_training(backend):
    with dispatcher(backend, CASE) as ep:
        oracle = oracle_for(ep, CASE)
        x, ids, weights = oracle.inputs()
        first = ep.dispatch(x.requires_grad_(), ids, weights.requires_grad_(), layout="rank")
        first.counts.zero_()
        first.topk_weights.mul_(5)
        again = ep.dispatch(x, plan=first.plan)
        with torch.no_grad():
            oracle.check_batch(again, "rank")
        again.topk_weights.sum().backward()
        assert_same(weights.grad, (ids >= 0).float())


def test_nor_does_it_reach_a_gradient(one_node_backend, on_ranks):
    on_ranks(3, changed_in_training, one_node_backend)


def halves_in_different_modes(backend):
    with dispatcher(backend, CASE) as ep, torch.no_grad():
        oracle = oracle_for(ep, CASE)
        for first, capacity in (True, None), (True, 199), (False, None):
            with torch.inference_mode(first):
                call = ep.dispatch_send(*oracle.inputs(), capacity=capacity, align=4)
            with torch.inference_mode(not first):
                batch = call.wait()
            oracle.check_batch(batch, "expert", 4, capacity)
            assert batch.tokens.is_inference() == first
            with torch.inference_mode(first):
                y, out = oracle.experts(batch, "expert", 4), torch.empty_like(oracle.inputs()[0])
                call = ep.combine_send(y, batch.plan, out=out)
            with torch.inference_mode(not first):
                oracle.check_sum(call.wait(), "expert")


def test_a_call_may_be_received_in_another_inference_mode(small_backend, on_ranks):
    on_ranks(3, halves_in_different_modes, small_backend)


def beside_a_receive():
    rank, note = dist.get_rank(), torch.zeros(5)
    pending = dist.irecv(note, (rank - 1) % 3)
    with dispatcher("gloo", CASE, mask_silent_ranks=True, timeout=20) as ep:
        round_trip(ep, CASE, "expert")
        assert not ep.masked_ranks()
    dist.send(torch.full((5,), 1.0 + rank), (rank + 1) % 3)
    pending.wait()
    return note[0].item()


def test_masking_leaves_the_callers_own_receive_alone(on_ranks):
    assert on_ranks(3, beside_a_receive) == [3, 1, 2]


def test_views_report_the_placement_that_they_route_by():
    sizes = {"num_experts": 3, "hidden": 8, "top_k": 1, "max_tokens": 8}
    with moe_comm.Dispatcher(**sizes, placement=[0, 1, 2]) as ep, torch.no_grad():
        small, other = ep.with_max_tokens(2), ep.with_placement([1, 0, 2])
        x = torch.ones(1, 8, dtype=torch.bfloat16, device=ep.device)
        for changed, table in (ep, (2, 1, 0)), (small, (1, 0, 2)), (ep, (0, 2, 1)):
            changed.set_placement(table)
            assert ep.placement == small.placement == table and other.placement == (1, 0, 2)
            assert small.dispatch(x, x[:, :1].long() * 0).counts.argmax() == table.index(0)


BAD_SCALES = 0.0, -2.0, float("inf"), float("nan"), 1e-42


@torch.no_grad()
def bad_scales(backend):
    with dispatcher(backend, CASE) as ep:
        routed = oracle_for(ep, CASE).inputs()
        for value, capacity in zip(BAD_SCALES, (None, 199, None, 199, 199), strict=True):
            cast = {"quant": NVFP4, "global_scale": torch.tensor(value, device=ep.device)}
            batch = ep.dispatch(*routed, capacity=capacity, **cast)
            with pytest.raises(ValueError, match=f"global_scale was {torch.tensor(value):g} in a"):
                ep.check()
            rows = moe_comm.dequantize(batch.tokens, batch.scales, NVFP4)
            assert rows[: batch.offsets[-1]].isnan().all()
        round_trip(ep, CASE, "expert")


def test_a_global_scale_out_of_range_is_raised(small_backend, on_ranks):
    on_ranks(3, bad_scales, small_backend)


@pytest.mark.parametrize("value", BAD_SCALES)
def test_so_is_one_in_a_cast_on_its_own(value, device):
    x, scale = torch.randn(5, 64, device=device), torch.tensor(value, device=device)
    rows = moe_comm.quantize(x, NVFP4)
    for call, given in (moe_comm.quantize, [x]), (moe_comm.dequantize, rows):
        with pytest.raises(ValueError, match="global_scale was"):
            call(*given, NVFP4, global_scale=scale)
            x.cpu()  # On a GPU, the next cast raises it.
            moe_comm.quantize(x, NVFP4)
    assert moe_comm.dequantize(*rows, NVFP4).isfinite().all()


@torch.no_grad()
def differing_scales(backend, form):
    with dispatcher(backend, CASE) as ep:
        x, ids, weights = oracle_for(ep, CASE).inputs()
        route = {"topk_idx": ids, "capacity": None if form == "syncs" else 199}
        if form == "along a plan":
            route = {"plan": ep.dispatch(x, ids, weights).plan}
        scale, odd = torch.ones(1, device=ep.device), dist.get_rank() == 1
        ep.dispatch(x, **route, quant=NVFP4, global_scale=None if odd else scale)
        ep.check()  # Those are equal.
        with pytest.raises(MoECommError, match=r"another global_scale|made different calls"):
            ep.dispatch(x, **route, quant=NVFP4, global_scale=scale * (1 + odd))
            ep.check()


@pytest.mark.parametrize("form", ["syncs", "fixed", "along a plan"])
def test_ranks_with_different_global_scales_all_raise(small_backend, form, on_ranks):
    on_ranks(3, differing_scales, small_backend, form)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["fixed", "along a plan"])
def test_they_do_over_nccl_too(form, on_ranks):
    on_ranks(3, differing_scales, "nccl", form)


@torch.no_grad()
def one_rank_overflows(backend, options):
    with dispatcher(backend, CASE, **options) as ep:
        oracle = oracle_for(ep, CASE)
        for layout in LAYOUTS:
            batch = ep.dispatch(
                *oracle.inputs(), layout=layout, capacity=1 if dist.get_rank() == 1 else 199
            )
            ep.combine(batch.tokens, batch.plan)
            with pytest.raises(CapacityError, match="left out the rest"):
                ep.check()
            round_trip(ep, CASE, layout, capacity=199)


def test_every_rank_learns_of_an_overflow(backend, on_ranks):
    on_ranks(3, one_rank_overflows, backend, {})


@pytest.mark.parametrize(
    ("backend", "options"),
    [("gloo", {"mask_silent_ranks": True}), pytest.param("nccl", {}, marks=pytest.mark.gpu)],
)
def test_so_it_does_on_the_collective_transports_other_paths(backend, options, on_ranks):
    on_ranks(3, one_rank_overflows, backend, options)


def differing_gradients(backend, odd):
    with dispatcher(backend, CASE, timeout=200) as ep:
        x, ids, weights = oracle_for(ep, CASE).inputs()
        for name, tensor in ("x", x), ("weights", weights):
            tensor.requires_grad_(name != odd or dist.get_rank() != 1)
        batch = ep.dispatch(x, ids, weights)
        out = ep.combine(batch.tokens, batch.plan)
        with pytest.raises(MoECommError, match=r"must require a gradient|made different calls"):
            out.sum().backward()
            ep.check()


@pytest.mark.parametrize("odd", ["x", "weights"])
def test_ranks_that_differ_in_what_requires_a_gradient_all_raise(small_backend, odd, on_ranks):
    on_ranks(3, differing_gradients, small_backend, odd)


def placed_in_a_first_capture():
    case = Case((257, 20, 3), top_k=8, max_tokens=257)
    with dispatcher("nvshmem", case, placement=[*range(16), 0, 5]) as ep, torch.no_grad():
        x, ids, weights = oracle_for(ep, case).inputs()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            batch = ep.dispatch(x, ids, weights, capacity=3000)
            out = ep.combine(batch.tokens, batch.plan)
        eager = ep.dispatch(x, ids, weights, capacity=3000)  # Before the graph has ever run.
        expected = x.float() * (weights * (ids >= 0)).sum(1, keepdim=True)
        for result in ep.combine(eager.tokens, eager.plan), graph.replay() or out:
            torch.testing.assert_close(result.float(), expected, rtol=0.02, atol=0.02)


@pytest.mark.gpu
def test_a_first_call_with_replicas_can_be_captured(on_ranks):
    on_ranks(3, placed_in_a_first_capture)
