"""The adapter with repeated ids, ids of any type, and DeepEP's order of a sum."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from support.deepep_checks import CASE, MESSY, MIB, check_close, check_in_slot_order, routed
from support.harness import as_deep_ep, marked
from support.oracle import Case, assert_same, gain

# Every rank is full, and has one expert or two: a row for each slot would not fit.
FULL = Case((4, 4, 4), experts=6, hidden=32)
ZERO_EXPERTS = [0, 3, 0, 0], [0.5, 0.5, 0, 0]


def repeating(oracle_of):
    """Engines' unused slots, one expert in every slot, and a mixture with -1."""
    for ids, weights in ZERO_EXPERTS, ([5] * 4, [0.125, 0.25, 0.5, 1]), (None, None):
        oracle = oracle_of(FULL)
        if ids is not None:
            oracle.ids[:], oracle.weights[:] = torch.tensor(ids), torch.tensor(weights)
        yield oracle.sharing_rows()


def repeats_in_low_latency(backend):
    with as_deep_ep(backend) as (deep_ep, oracle_of):
        buffer = deep_ep.Buffer(dist.group.WORLD, 0, 8 * MIB, True)
    for oracle in repeating(oracle_of):
        x, ids, weights = oracle.inputs()
        rows, counts, handle, _, _ = buffer.low_latency_dispatch(x, ids, 4, 6, use_fp8=False)
        assert_same(counts, oracle.counts.int())
        oracle.check_rows(rows, oracle.x, "batched")
        y = (rows.float() * gain(oracle.local)[:, None, None]).bfloat16()
        buffer.get_next_low_latency_combine_buffer(handle).copy_(y)
        for zero_copy in False, True:
            out = buffer.low_latency_combine(y, ids, weights, handle, zero_copy=zero_copy)[0]
            check_in_slot_order(oracle, out)
    buffer.destroy()  # It would raise any overflow.


def test_repeats_share_a_row_in_low_latency_mode(small_backend, on_ranks):
    on_ranks(3, repeats_in_low_latency, small_backend)


def check_expanded(oracle, rows, weights, combine):
    """Each row has its slots' weights, and each slot gets its row's gradient back."""
    count, (_, ids, _) = len(oracle.token_of_row), oracle.inputs()
    oracle.check_rows(rows, oracle.x, "expert")
    experts = oracle.local[oracle.expert_of_row]
    named = oracle.ids[oracle.token_of_row] == experts[:, None]
    torch.testing.assert_close(
        weights[:count], (oracle.weights[oracle.token_of_row] * named).sum(1)
    )
    gains = torch.zeros_like(weights)
    gains[:count] = gain(experts)
    out, by_slot = combine((rows.float() * (weights * gains)[:, None]).bfloat16(), gains)
    check_close(out, oracle.terms("expert").sum(1))
    assert_same(by_slot, gain(ids).where(ids >= 0, 0))


def repeats_in_expanded_layouts(backend):
    with as_deep_ep(backend) as (deep_ep, oracle_of):
        elastic = deep_ep.ElasticBuffer(dist.group.WORLD, 8 * MIB, 0, 4)
        hybrid = deep_ep.HybridEPBuffer(dist.group.WORLD, 32, 4, 6 // dist.get_world_size())
    for oracle in repeating(oracle_of):
        x, ids, weights = oracle.inputs()
        rows, _, by_row, handle, _ = elastic.dispatch(
            x, ids, weights, num_experts=6, do_expand=True, do_cpu_sync=False
        )
        assert_same(handle.num_unaligned_recv_tokens_per_expert, oracle.counts.int())
        check_expanded(oracle, rows, by_row, lambda y, w, h=handle: elastic.combine(y, h, w)[:2])
        assert_same(elastic.dispatch(x, None, weights, handle=handle, do_expand=True)[2], by_row)

        # A compact handle counts every slot, and then has room for each.
        handle = elastic.dispatch(x, ids, num_experts=6, do_cpu_sync=False)[3]
        rows = elastic.dispatch(x, handle=handle, do_expand=True)[0]
        slots = (oracle.ids[None] == oracle.local[:, None, None]).nonzero()[:, 1]
        assert handle.psum_num_recv_tokens_per_expert[-1] == len(slots)
        assert_same(rows[: len(slots)], oracle.x[slots])

        dense = torch.zeros(len(x), 7, device=x.device).scatter_add(1, ids % 7, weights)[:, :6]
        torch.testing.assert_close(
            deep_ep.hybrid_ep_buffer.indices_to_map(ids, weights, len(x), 6)[1], dense
        )
        for given in {"topk_weights": weights}, {"probs": dense}:
            rows, by_row, _, counts, handle = hybrid.dispatch_with_permute(
                hidden=x, topk_idx=ids, num_permuted_tokens=len(oracle.token_of_row), **given
            )
            assert counts.tolist() == oracle.counts.tolist() and not handle[-1].any()

            def combine(y, probs, handle=handle, ids=ids):
                out, dense = hybrid.combine_with_unpermute(hidden=y, probs=probs, handle=handle)
                return out, dense.gather(1, ids.clamp(min=0)).where(ids >= 0, 0)

            check_expanded(oracle, rows, by_row, combine)
            again = hybrid.dispatch_with_permute(hidden=x, handle=handle, **given)
            assert_same(again[1], by_row)
    elastic.destroy()


def test_repeats_share_a_row_in_the_expanded_layouts(small_backend, on_ranks):
    on_ranks(3, repeats_in_expanded_layouts, small_backend)


def any_integers(backend):
    with as_deep_ep(backend) as (deep_ep, oracle_of):
        group, oracle = dist.group.WORLD, oracle_of(CASE)
        buffer, elastic = deep_ep.Buffer(group, 4 * MIB), deep_ep.ElasticBuffer(group, 4 * MIB)
        hybrid = deep_ep.HybridEPBuffer(group, 256, 32, len(oracle.local))
    import hybrid_ep_cpp

    assert hasattr(hybrid_ep_cpp.HybridEpConfigInstance(), "topk")
    x, ids, weights = oracle.inputs()
    for dtype in torch.int8, torch.uint8, torch.int16, torch.uint16, torch.uint32, torch.uint64:
        given = ids.to(dtype)
        rows = buffer.dispatch(x, topk_idx=given, **routed(buffer, given, 12))[0]
        oracle.check_rows(rows, oracle.x, "rank")
        rows = buffer.low_latency_dispatch(x, given, 32, 12, use_fp8=False)[0]
        oracle.check_rows(rows, oracle.x, "batched")
        oracle.check_rows(elastic.dispatch(x, given, num_experts=12)[0], oracle.x, "rank")
        rows = hybrid.dispatch_with_permute(hidden=x, topk_idx=given, topk_weights=weights)[0]
        oracle.check_rows(rows, oracle.x, "expert")
    with pytest.raises(TypeError, match=r"topk_idx has dtype torch\.float32"):
        elastic.dispatch(x, weights, num_experts=12)


def test_ids_may_have_any_integer_type(one_node_backend, on_ranks):
    on_ranks(3, any_integers, one_node_backend)


def elastic_sums(backend):
    with as_deep_ep(backend) as (deep_ep, oracle_of):
        buffer = deep_ep.ElasticBuffer(dist.group.WORLD, 2 * MIB, 0, 32)
    # In float32, another order changes the bits of many sums.
    oracle = oracle_of(replace(MESSY, tokens=(9, 0, 31, 7), top_k=6, dtype=torch.float32))
    x, ids, _ = oracle.inputs()
    expected, places = x * 0.1, torch.full_like(ids, -1)
    sent = [0] * 4
    for token, row in enumerate(ids.tolist()):
        ranks = [next((r for r in range(4) if e in oracle.held[r]), None) for e in row]
        for slot, rank in enumerate(ranks):
            if rank is not None and rank not in ranks[slot + 1 :]:
                expected[token] += x[token] * gain(rank)
            if rank is not None and rank not in ranks[:slot]:
                places[token, slot], sent[rank] = sent[rank], sent[rank] + 1
    for sync in True, False:
        rows, _, _, handle, _ = buffer.dispatch(x, ids, num_experts=14, do_cpu_sync=sync)
        assert_same(buffer.combine(rows * gain(oracle.rank), handle, bias=x * 0.1)[0], expected)
        assert_same(handle.dst_buffer_slot_idx, places.int())
    assert deep_ep.buffers.elastic.EPHandle is type(handle)
    assert deep_ep.buffers.legacy.Buffer is deep_ep.Buffer
    assert deep_ep.utils.event.EventOverlap is deep_ep.EventOverlap


@pytest.mark.parametrize("backend", marked("gloo", "model", "nvshmem"))
def test_elastic_adds_ranks_in_the_order_of_their_last_slots(backend, on_ranks):
    on_ranks(4, elastic_sums, backend)


def changed_ids(backend):
    with as_deep_ep(backend) as (deep_ep, oracle_of):
        buffer = deep_ep.Buffer(dist.group.WORLD, 0, 8 * MIB, True)
    oracle = oracle_of(CASE)
    x, ids, weights = oracle.inputs()
    with torch.inference_mode():
        rows, _, handle, _, hook = buffer.low_latency_dispatch(
            x, ids, 20, 12, torch.zeros_like(oracle.local), use_fp8=False, return_recv_hook=True
        )
    hook()
    # Expert 5's slots are taken out, and so are others. Its rows must not be read.
    y = (rows.float() * gain(oracle.local)[:, None, None]).bfloat16()
    y[oracle.local == 5] = torch.nan
    oracle.ids[oracle.ids == 5], oracle.ids[::2, 1] = -1, -1
    ids, weights = oracle.inputs()[1], weights.where(ids != 5, torch.nan)
    for zero_copy, order in (False, [0, 1, 2, 3]), (True, [0, 1, 2, 3]), (False, [2, 0, 3, 1]):
        buffer.get_next_low_latency_combine_buffer(handle).copy_(y)
        slots = ids[:, order].int(), weights[:, order]
        check_in_slot_order(
            oracle, buffer.low_latency_combine(y, *slots, handle, zero_copy=zero_copy)[0]
        )
    ids[0, 1] = next(e for e in range(12) if e not in oracle_of(CASE).inputs()[1][0])
    buffer.low_latency_combine(y, ids, weights, handle)
    with pytest.raises(ValueError, match=r"topk_idx\[0, 1\] was .* only those that the token was"):
        buffer.destroy()


def test_a_low_latency_combine_follows_its_own_ids(small_backend, on_ranks):
    on_ranks(3, changed_ids, small_backend)
