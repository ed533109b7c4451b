"""Owners write their rows straight into the batches of other ranks."""

import random
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from support.harness import dispatcher, marked, oracle_for, stall
from support.oracle import Case, assert_same

from moe_comm import FP8Options, MoECommError, quantize_fp8

CASE = Case((6, 20, 3))
ROWS = 8 * CASE.max_tokens  # A batch on the most ranks that any backend has.
CASES = {
    "small": CASE,
    "odd": Case((0, 32, 1), hidden=131, weighted=False, strided=True, id_dtype=torch.int32),
    "large": Case((600, 9, 530), hidden=144, max_tokens=600),
}
RANK = {"layout": "rank", "zero_copy": True}


def closed_up(batch, oracle):
    """The batch without its unused rows, and where the others were."""
    pitch = oracle.case.max_tokens
    counts = torch.tensor([int((oracle.tokens_here < end).sum()) for end in oracle.ends])
    counts = counts.diff(prepend=counts[:1] * 0).to(batch.offsets)
    assert_same(batch.offsets, counts + pitch * torch.arange(len(counts)).to(counts))
    used = (torch.arange(pitch).to(counts) < counts[:, None]).flatten()
    assert len(batch.tokens) == len(used) and (batch.topk_idx[~used] == -1).all()
    assert batch.topk_weights is None or not batch.topk_weights[~used].any()
    parts = {
        name: getattr(batch, name) for name in ("tokens", "scales", "topk_idx", "topk_weights")
    }
    kept = {
        name: part.view(torch.uint8)[used].view(part.dtype) if part.itemsize == 1 else part[used]
        for name, part in parts.items()
        if part is not None
    }
    return replace(batch, **kept, offsets=counts.cumsum(0).int()), used


def check(batch, oracle):
    oracle.check_batch(closed_up(batch, oracle)[0], "rank")


@torch.no_grad()
def every_form(backend, case):
    with dispatcher(backend, case, zero_copy_rows=16 * case.max_tokens + 3) as ep:
        oracle = oracle_for(ep, case)
        x, *routing = oracle.inputs()
        for first_row, combine in (0, "copy"), (3, "buffer"), (3, "in place"):
            batch = ep.dispatch(x, *routing, first_row=first_row, **RANK)
            check(batch, oracle)
            y = oracle.gained(batch, "rank")
            y[~closed_up(batch, oracle)[1]] = torch.nan
            if combine != "copy":
                y = (ep.combine_buffer(batch.plan) if combine == "buffer" else batch.tokens).copy_(
                    y
                )
            if combine == "buffer":
                check(batch, oracle)
            oracle.check_sum(ep.combine(y, batch.plan, zero_copy=combine != "copy"), "rank")
        check(ep.dispatch(x, plan=batch.plan), oracle)
        for fp8 in FP8Options(), FP8Options(scale="ue8m0", column_major=True):
            for given, cast in (x, fp8), (quantize_fp8(x, fp8), FP8Options(column_major=True)):
                batch = ep.dispatch_send(given, *routing, fp8=cast, first_row=1, **RANK).wait()
                assert (batch.scales.stride(0) == 1) == cast.column_major or batch.scales.shape[
                    1
                ] == 1
                rows = closed_up(batch, oracle)[0]
                for actual, expected in zip(
                    (rows.tokens, rows.scales), quantize_fp8(oracle.x, fp8), strict=True
                ):
                    oracle.check_rows(actual, expected, "rank")


@pytest.mark.parametrize("name", CASES)
def test_rows_arrive_in_place(name, small_backend, on_ranks):
    on_ranks(3, every_form, small_backend, CASES[name])


@torch.no_grad()
def slow_experts(backend):
    """Each step has one slow rank, whose views the others must leave alone until it is done."""
    shared, kept = random.Random(0), []
    with dispatcher(backend, CASE, zero_copy_rows=4 * ROWS) as ep:
        oracles = [oracle_for(ep, replace(CASE, seed=seed)) for seed in range(4)]
        inputs = [oracle.inputs() for oracle in oracles]
        for _ in range(30):
            chosen, slow = shared.sample(range(4), shared.randint(1, 2)), shared.randrange(3)
            calls = [
                ep.dispatch_send(*inputs[which], first_row=2 * ROWS * place, **RANK)
                for place, which in enumerate(chosen)
            ]
            sums, way = [], shared.choice(["none", "copy", "buffer", "in place"])
            for which, batch in zip(chosen, [call.wait() for call in calls], strict=True):
                stall(ep, 0.004 * (dist.get_rank() == slow))
                kept.append((which, replace(batch, tokens=batch.tokens.clone()), None))
                y = oracles[which].gained(batch, "rank")
                if way in ("buffer", "in place"):
                    y = (ep.combine_buffer(batch.plan) if way == "buffer" else batch.tokens).copy_(
                        y
                    )
                if way != "none":
                    sums.append((which, ep.combine_send(y, batch.plan, zero_copy=way != "copy")))
            stall(ep, 0.004 * (dist.get_rank() == (slow + 1) % 3))
            kept += [(which, None, call.wait()) for which, call in sums]
        for which, batch, out in kept:
            check(batch, oracles[which]) if batch else oracles[which].check_sum(out, "rank")


@pytest.mark.parametrize("backend", marked("model", "nvshmem"))
def test_no_view_is_overwritten_while_it_is_valid(backend, on_ranks):
    on_ranks(3, slow_experts, backend)


@torch.no_grad()
def replayed():
    with dispatcher("nvshmem", CASE, zero_copy_rows=2 * ROWS) as ep:
        oracles = [oracle_for(ep, replace(CASE, seed=seed)) for seed in range(3)]
        inputs, graphs = [oracle.inputs() for oracle in oracles], []

        def step(which, combines):
            batch = ep.dispatch(*inputs[which], **RANK)
            stall(ep, 0.002 * (dist.get_rank() == which))
            seen = replace(batch, tokens=batch.tokens.clone())
            y = ep.combine_buffer(batch.plan).copy_(oracles[which].gained(batch, "rank"))
            return which, seen, ep.combine(y, batch.plan, zero_copy=True) if combines else None

        # The second graph leaves a view in use, though none was when the first was captured.
        step(0, True)
        for steps in [(0, True), (1, True)], [(2, False)]:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                graphs.append((graph, [step(*options) for options in steps]))
        shared = random.Random(0)
        for _ in range(20):
            for graph, _ in shared.choices(graphs, k=3) + graphs[::-1]:
                graph.replay()
            graphs[1][0].replay()
            for which, batch, out in [step(1, True), *graphs[0][1], *graphs[1][1]]:
                check(batch, oracles[which])
                assert out is None or oracles[which].check_sum(out, "rank") is None


@pytest.mark.gpu
def test_views_are_safe_in_any_order_of_replays(on_ranks):
    on_ranks(3, replayed)


def refused(backend):
    rows = 3 * CASE.max_tokens
    with dispatcher(backend, CASE, zero_copy_rows=2 * rows + 1) as ep:
        oracle = oracle_for(ep, CASE)
        x, ids, weights = oracle.inputs()
        batch = ep.dispatch(x, ids, weights, **RANK)
        for wrong, text in (
            ({"layout": "expert"}, "Use layout='rank'"),
            ({"capacity": rows}, "capacity was passed with zero_copy=True"),
            ({"plan": batch.plan}, "plan was passed with zero_copy=True"),
            ({"out": x.new_empty(rows, CASE.hidden)}, "out was passed with zero_copy=True"),
            ({"zero_copy": 1}, "zero_copy=1 is not supported"),
            ({"zero_copy": False, "first_row": 2}, "first_row=2 places a zero-copy batch"),
            ({"first_row": rows + 2}, f"zero_copy_rows={2 * rows + 2} or more"),
            ({"x": batch.tokens[: len(x)]}, r"Pass x\.clone\(\)"),
            ({"x": x.clone().requires_grad_()}, "x requires grad"),
        ):
            with pytest.raises(ValueError, match=text):
                ep.dispatch(**{"x": x, "topk_idx": ids, "topk_weights": weights} | RANK | wrong)
        with pytest.raises(ValueError, match="Pass first_row to that dispatch"):
            ep.combine_buffer(batch.plan, first_row=1)
        call = ep.combine_send(ep.combine_buffer(batch.plan).zero_(), batch.plan, zero_copy=True)
        with pytest.raises(MoECommError, match="hold a combine that is in flight"):
            ep.dispatch(x, ids, weights, first_row=1, **RANK)
        call.wait()

        gain = torch.ones((), device=ep.device, requires_grad=True)
        loss = (batch.tokens * gain).sum()
        call = ep.dispatch_send(x, ids, weights, **RANK)
        with pytest.raises(MoECommError, match="hold a dispatch that is in flight"):
            ep.dispatch_send(x, ids, weights, **RANK)
        check(call.wait(), oracle)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

        with pytest.raises(MoECommError, match="another first_row"):
            ep.dispatch(x, ids, weights, first_row=dist.get_rank() // 2, **RANK)
            ep.check()


@pytest.mark.parametrize("backend", marked("gloo", "model", "nvshmem"))
def test_what_a_zero_copy_dispatch_refuses(backend, on_ranks):
    on_ranks(3, refused, backend)
