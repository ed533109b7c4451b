"""The uses of each kind of buffer that `tests/frameworks` does not reach."""

import inspect
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.deepep_checks import (
    CASE,
    MIB,
    aligned,
    check_compact,
    check_gradients,
    check_in_slot_order,
    experts,
    routed,
    row_weights,
)
from support.harness import as_deep_ep, stall
from support.oracle import assert_same, gain

from moe_comm import FP8Options, quantize_fp8

OVERLAPPED = {"async_finish": True, "allocate_on_comm_stream": True}
OVERLAPPED_V2 = {"async_with_compute_stream": True, "allocate_on_comm_stream": True}


def late(x):
    """A copy that a stream which does not wait for the current one would read too soon."""
    copy = torch.zeros_like(x)
    stall(x, 0.005)
    return copy.copy_(x)


def two_threads(deep_ep, oracle_of):
    assert find_spec("deep_ep") and hasattr(deep_ep, "ElasticBuffer")
    buffer = deep_ep.Buffer(
        group=dist.group.WORLD,
        num_nvl_bytes=8 * MIB,
        num_rdma_bytes=0,
        low_latency_mode=False,
        num_qps_per_rank=1,
        allow_nvlink_for_low_latency_mode=True,
        allow_mnnvl=False,
        explicitly_destroy=True,
        enable_shrink=False,
    )
    held, ranks = weakref.ref(buffer), dist.get_world_size()
    deep_ep.Buffer.set_num_sms(4)

    def send(oracle):
        x, ids, weights = oracle.inputs()
        x, previous = late(x), deep_ep.Buffer.capture()
        keywords = routed(held(), ids, oracle.case.experts, previous_event=previous, **OVERLAPPED)
        config = deep_ep.Buffer.get_dispatch_config(ranks)
        return held().dispatch(
            x=x, handle=None, topk_idx=ids, topk_weights=weights, config=config, **keywords
        )

    def finish(oracle, rows, ids, weights, counts, handle, event):
        assert event.event is not None and counts == aligned(oracle, 1)
        event.current_stream_wait()
        check_compact(oracle, rows, ids, weights)
        y, config = late(experts(oracle, rows, "rank")), deep_ep.Buffer.get_combine_config(ranks)
        out, none, event = held().combine(
            x=y, handle=handle, topk_weights=None, config=config, async_finish=True
        )
        event.current_stream_wait()
        assert none is None
        oracle.check_sum(out, "rank")

    # Two micro-batches, each on a thread of its own, take turns.
    oracles = oracle_of(CASE), oracle_of(replace(CASE, tokens=(0, 4, 9), seed=1))
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        turns = list(zip((first, second), oracles, strict=True))
        sent = [thread.submit(send, oracle).result() for thread, oracle in turns]
        for (thread, oracle), results in zip(turns, sent, strict=True):
            thread.submit(finish, oracle, *results).result()
    deep_ep.Buffer.set_num_sms(20)
    buffer.destroy()
    assert buffer.runtime is None
    del buffer
    assert held() is None


def masks_and_recovery(deep_ep, oracle_of):
    oracle, ranks = oracle_of(replace(CASE, hidden=512)), dist.get_world_size()
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank=32, hidden=512, num_ranks=ranks, num_experts=12
    )
    with mock.patch.dict(os.environ, MOE_COMM_TIMEOUT="30"):
        buffer = deep_ep.Buffer(dist.group.WORLD, 8 * MIB, size, True, 4, enable_shrink=True)
    x, ids, weights = oracle.inputs()

    def step(without=None, scale="ue8m0"):
        options = {"round_scale": scale != "float32", "use_ue8m0": scale == "ue8m0"}
        rows, counts, handle, _, hook = buffer.low_latency_dispatch(
            x, ids, 32, 12, use_fp8=True, async_finish=False, return_recv_hook=True, **options
        )
        hook()
        if without is None:
            assert_same(counts, oracle.counts.int())
            for part, cast in zip(
                rows, quantize_fp8(oracle.x, FP8Options(scale=scale)), strict=True
            ):
                oracle.check_rows(part, cast, "batched")
        plain = buffer.low_latency_dispatch(x, ids, 32, 12, use_fp8=False)[0]
        y, out = (plain * gain(oracle.local)[:, None, None]).bfloat16(), torch.empty_like(x)
        result, _, hook = buffer.low_latency_combine(
            y, ids, weights, handle, zero_copy=False, return_recv_hook=True, out=out
        )
        hook()
        assert result is out
        check_in_slot_order(oracle, out, without)

    def masks():
        status = ids.new_full((ranks,), 9).int()
        buffer.low_latency_query_mask_buffer(status)
        return status.tolist()

    step(scale="float32")
    if oracle.rank != 1:  # It misses these calls, and comes back.
        buffer.low_latency_update_mask_buffer(1, mask=True)
        step(without=1)
        assert masks() == [rank == 1 for rank in range(ranks)]
    elif ranks == 6:  # Between nodes it cannot catch up, and has to make them on its own.
        for rank in range(ranks):
            buffer.low_latency_update_mask_buffer(rank, mask=True)
        for _ in range(2):
            rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, 32, 12, use_fp8=False)
        assert not buffer.low_latency_combine(rows, ids, weights, handle)[0].any()
    dist.barrier()
    memory = buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True).zero_()
    assert len(memory) == size and not memory.any()
    buffer.low_latency_clean_mask_buffer()
    assert not any(masks())
    dist.barrier()
    step()
    rows, _, handle, event, _ = buffer.low_latency_dispatch(
        late(x), ids, 32, 12, use_fp8=False, async_finish=True
    )
    event.current_stream_wait()
    y = late(experts(oracle, rows, "batched"))
    out, event, _ = buffer.low_latency_combine(y, ids, weights, handle, async_finish=True)
    event.current_stream_wait()
    check_in_slot_order(oracle, out)


def elastic_pairs_without_a_sync(deep_ep, oracle_of):
    buffer = deep_ep.ElasticBuffer(
        group=dist.group.WORLD,
        num_max_tokens_per_rank=64,
        hidden=256,
        num_topk=4,
        use_fp8_dispatch=True,
        allow_hybrid_mode=False,
        num_allocated_qps=8,
        prefer_overlap_with_compute=False,
        allow_multiple_reduction=False,
        explicitly_destroy=True,
    )
    sms = buffer.get_theoretical_num_sms(num_experts=12, num_topk=4)
    assert sms >= 4 and sms % 2 == 0 and buffer.num_max_tokens_per_rank == 64
    for most, tokens in (32, CASE.tokens), (4, (1, 0, 3)):
        oracle = oracle_of(replace(CASE, tokens=tokens))
        (_, ids, weights), pair = oracle.inputs(), quantize_fp8(oracle.x, FP8Options(scale="ue8m0"))
        rows, *routing, handle, event = buffer.dispatch(
            x=tuple(part[oracle.mine] for part in pair),
            topk_idx=ids,
            topk_weights=weights,
            num_experts=12,
            num_max_tokens_per_rank=most,
            do_expand=False,
            do_cpu_sync=False,
        )
        assert isinstance(handle, deep_ep.EPHandle) and event.event is None
        assert handle.psum_num_recv_tokens_per_scaleup_rank[-1] == len(oracle.tokens_here)
        oracle.check_rows(rows[1], pair[1], "rank")
        oracle.x, plain = pair[0], oracle.x
        check_compact(oracle, rows[0], *routing, most * dist.get_world_size())
        oracle.x = plain
        out, _, event = buffer.combine(
            late(experts(oracle, rows[0], "rank")), handle, **OVERLAPPED_V2
        )
        event.current_stream_wait()
        oracle.check_sum(out, "rank")
    buffer.destroy()


def elastic_handles(deep_ep, oracle_of):
    buffer = deep_ep.ElasticBuffer(
        dist.group.WORLD, 4 * MIB, 0, 32, sl_idx=0, allow_multiple_reduction=False
    )
    oracle, ranks = oracle_of(CASE), dist.get_world_size()
    (x, ids, weights), (data, scales) = oracle.inputs(), quantize_fp8(oracle.x)
    sizes = torch.tensor(aligned(oracle, 128)).to(ids)
    for expand, sync in (True, True), (True, False), (False, True):
        layout, alignment = ("expert", 128) if expand else ("rank", 1)
        seen = torch.ones_like(oracle.counts).int()
        rows, got_ids, got_weights, handle, event = buffer.dispatch(
            (data[oracle.mine], scales[oracle.mine]),
            ids,
            weights,
            seen,
            num_experts=12,
            expert_alignment=128,
            num_sms=4,
            do_expand=expand,
            do_cpu_sync=sync,
            use_tma_aligned_col_major_sf=True,
            previous_event=buffer.capture(),
            **OVERLAPPED_V2,
        )
        assert event.event is not None and (got_ids is None) == expand
        event.current_stream_wait()
        count, held = oracle.rows_needed(layout, alignment), len(oracle.local)
        count = count if sync else -(-(ranks * 32 * min(4, held) + 127 * held) // 128) * 128
        assert len(rows[0]) == count and rows[1].stride() == (1, -(-count // 4) * 4)
        oracle.check_rows(rows[0], data, layout, alignment)
        oracle.check_rows(rows[1], scales, layout, alignment)
        ends = sizes.cumsum(0) - (sizes - oracle.counts) * expand
        assert_same(handle.psum_num_recv_tokens_per_expert, ends.int())
        assert handle.num_recv_tokens_per_expert_list == aligned(oracle, 128) * sync
        assert torch.equal(seen, handle.num_unaligned_recv_tokens_per_expert + 1)
        before = [int((oracle.tokens_here < end).sum()) for end in oracle.ends]
        assert handle.psum_num_recv_tokens_per_scaleup_rank.tolist() == before
        origins = [r * 32 + t for r, n in enumerate(oracle.case.tokens) for t in range(n)]
        metadata = handle.recv_src_metadata[: before[-1]]
        assert metadata[:, 0].tolist() == [origins[token] for token in oracle.tokens_here]

        y = experts(oracle, rows[0], layout, alignment)
        out, sums, _ = buffer.combine(y, handle, topk_weights=got_weights)
        assert_same(sums, weights)
        if expand:
            places = metadata[:, 2:]
            assert torch.equal(places >= 0, oracle.here[oracle.tokens_here])
            assert_same(got_weights[places[places >= 0]], oracle.weights[oracle.here])
            unweighted = oracle_of(replace(CASE, weighted=False))
            check_in_slot_order(unweighted, out)
        else:
            oracle.check_sum(out, "rank")
        # A handle repeats its route with new weights, in either layout.
        again, _, doubled, same, _ = buffer.dispatch(
            x, None, weights * 2, handle=handle, do_expand=True
        )
        oracle.check_rows(again, oracle.x, "expert", 128)
        assert_same(doubled[oracle.positions("expert", 128)[0]], row_weights(oracle) * 2)
        assert same is handle
    buffer.barrier(with_cpu_sync=True)
    assert buffer.get_physical_domain_size() == ((3, 2) if ranks == 6 else (1, ranks))


def hybrid_gradients_and_overflow(deep_ep, oracle_of):
    from deep_ep.hybrid_ep_buffer import indices_to_map

    oracle, group = oracle_of(CASE), dist.group.WORLD
    held = len(oracle.local)
    buffer = deep_ep.HybridEPBuffer(
        group=group, hidden_dim=256, max_num_of_tokens_per_rank=32, num_local_experts=held
    )
    sizes = vars(buffer.configurer.buffer_config)
    assert buffer.group is group and sizes == {
        "hidden_dim": 256,
        "max_num_of_tokens_per_rank": 32,
        "num_of_experts_per_rank": held,
    }
    assert "fuse_permute_dispatch" in inspect.signature(buffer.dispatch_with_permute).parameters
    handles = []

    class Dispatch(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, routing_map, probs, options):
            rows, probs, _, counts, ctx.handle = buffer.dispatch_with_permute(
                hidden=x,
                routing_map=routing_map,
                probs=probs,
                scaling_factor=None,
                pad_multiple=8,
                **options,
            )
            assert counts.dtype == torch.int64 and counts.tolist() == aligned(oracle, 8)
            assert len(ctx.handle) == 11 and ctx.handle[-1].tolist() == [0]
            assert counts.is_cuda == (x.is_cuda and bool(options))
            oracle.check_rows(rows, oracle.x, "expert", 8)
            handles.append(ctx.handle)
            return rows, probs

        @staticmethod
        def backward(ctx, rows, probs):
            of_x, of_probs = buffer.combine_with_unpermute(
                hidden=rows, probs=probs, handle=ctx.handle, pad_multiple=8
            )
            return of_x, None, of_probs, None

    class Combine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y, handle):
            ctx.handle, ctx.rows = handle, len(y)
            return buffer.combine_with_unpermute(hidden=y, handle=handle, pad_multiple=8)[0]

        @staticmethod
        def backward(ctx, grad):
            options = {"handle": ctx.handle, "pad_multiple": 8, "num_permuted_tokens": ctx.rows}
            return buffer.dispatch_with_permute(hidden=grad, **options)[0], None

    def layer(x, ids, weights, **options):
        rows, probs = Dispatch.apply(x, *indices_to_map(ids, weights, len(x), 12), options)
        factors = torch.zeros_like(probs)
        factors[oracle.positions("expert", 8)[0]] = gain(oracle.local[oracle.expert_of_row])
        return Combine.apply(
            (rows.float().sin() * (probs * factors)[:, None]).bfloat16(), handles.pop()
        )

    check_gradients(oracle, layer)
    check_gradients(
        oracle, lambda *inputs: layer(*inputs, non_blocking=True, num_permuted_tokens=200)
    )

    _, ids, weights = oracle.inputs()
    for rows, dropped in (2, 1), (len(oracle.token_of_row), 0):
        (data, scales), options = (
            quantize_fp8(oracle.x),
            {"non_blocking": True, "num_permuted_tokens": rows},
        )
        got, probs, got_scales, _, handle = buffer.dispatch_with_permute(
            hidden=data[oracle.mine],
            scaling_factor=scales[oracle.mine],
            topk_idx=ids,
            topk_weights=weights,
            num_of_experts=12,
            **options,
        )
        assert handle[-1].tolist() == [dropped]
        assert_same(probs, row_weights(oracle)[:rows])
        assert_same(got.view(torch.uint8), data.view(torch.uint8)[oracle.token_of_row[:rows]])
        assert_same(got_scales, scales[oracle.token_of_row[:rows]])


def using(backend, use):
    with as_deep_ep(backend) as adapter:
        use(*adapter)


USES = [
    two_threads,
    masks_and_recovery,
    elastic_pairs_without_a_sync,
    elastic_handles,
    hybrid_gradients_and_overflow,
]


@pytest.mark.parametrize("use", USES)
def test_use(use, small_backend, on_ranks):
    on_ranks(3, using, small_backend, use)
