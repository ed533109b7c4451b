"""The adapter's errors name its own arguments, and it masks ranks as DeepEP does."""

import os
import pickle
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.deepep_checks import CASE, MIB, check_in_slot_order, routed
from support.harness import as_deep_ep, marked
from support.oracle import gain

from moe_comm import CapacityError, MoECommError, RankTimeoutError


@contextmanager
def raises(kind, text):
    """`text` is searched for in the message and its note."""
    with pytest.raises(kind, match=f"(?s){text}") as caught:
        yield
    copy = pickle.loads(pickle.dumps(caught.value))
    assert str(copy) == str(caught.value) and len(getattr(copy, "__notes__", ())) <= 1


def bad_calls(backend):
    with as_deep_ep(backend) as (deep_ep, oracle_of):
        group = dist.group.WORLD
        buffer = deep_ep.Buffer(group, 4 * MIB, 4 * MIB, True)
        elastic, hybrid = deep_ep.ElasticBuffer(group, MIB), deep_ep.HybridEPBuffer(group, 8, 8, 4)
        with raises(ValueError, "is True on rank 0.*is enable_shrink"):
            deep_ep.Buffer(group, MIB, enable_shrink=group.rank() == 0)
    oracle = oracle_of(CASE)
    x, ids, weights = oracle.inputs()
    keywords = routed(buffer, ids, 12) | {"topk_idx": ids}
    handle = buffer.dispatch(x, **keywords)[4]
    with raises(ValueError, 'but plan was made for.*"plan" is the handle'):
        buffer.dispatch(x[1:], handle)
    with raises(ValueError, "expert_alignment=100000"):
        elastic.dispatch(x, ids, num_experts=12, expert_alignment=100000, do_expand=True)
    for options, text in [
        ({"pad_multiple": 100000}, "pad_multiple=100000"),
        ({"num_permuted_tokens": -1}, "num_permuted_tokens=-1"),
        ({"num_of_experts": 10**6}, "^num_experts=1000000.*is num_of_experts"),
        ({"hidden": x[0]}, "hidden"),
        ({"scaling_factor": weights[1:]}, r"^x\[1\] has shape.*is scaling_factor"),
    ]:
        with raises(ValueError, text):
            hybrid.dispatch_with_permute(**{"hidden": x, "topk_idx": ids} | options)

    calls = [
        buffer.low_latency_dispatch(x, ids, 32, 12, use_fp8=False, return_recv_hook=True)
        for _ in range(2)
    ]
    with raises(MoECommError, r"Call wait\(\) on one.*is the hook"):
        buffer.low_latency_dispatch(x, ids, 32, 12, return_recv_hook=True)
    for *_, hook in calls:
        hook()
    with raises(ValueError, "^x has shape"):
        buffer.low_latency_combine(x, ids, weights, calls[0][2])

    buffer.dispatch(x, **keywords, num_worst_tokens=2)
    needed = len(oracle.tokens_here)
    with raises(CapacityError, f"Pass capacity={needed} or more.*is num_worst_tokens"):
        buffer.destroy()

    with raises(MoECommError, "a row for each token and expert"):
        elastic.dispatch(x, ids, num_experts=12, do_expand=group.rank() == 0)
    with raises(MoECommError, "same calls|is the buffer"):
        elastic.barrier()


def test_errors_name_the_adapters_arguments(one_node_backend, on_ranks):
    on_ranks(3, bad_calls, one_node_backend)


def silent_rank(backend):
    with as_deep_ep(backend) as (deep_ep, oracle_of):
        buffers = []
        for shrinks in True, False:
            dist.barrier()
            with mock.patch.dict(os.environ, MOE_COMM_TIMEOUT="5"):
                buffers += [deep_ep.Buffer(dist.group.WORLD, 0, MIB, True, enable_shrink=shrinks)]
    (masking, plain), oracle = buffers, oracle_of(CASE)
    x, ids, weights = oracle.inputs()

    def round_trip(buffer):
        rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, 32, 12, use_fp8=False)
        y = (rows * gain(oracle.local)[:, None, None]).bfloat16()
        return buffer.low_latency_combine(y, ids, weights, handle)[0]

    masking.clean_low_latency_buffer(32, 256, 12)
    check_in_slot_order(oracle, round_trip(masking))
    dist.barrier()
    if oracle.rank != 1:
        masking.clean_low_latency_buffer(32, 256, 12)
        masking.low_latency_query_mask_buffer(masks := ids.new_zeros(3))
        assert masks.tolist() == [0, 1, 0]
        check_in_slot_order(oracle, round_trip(masking), without=1)
        with raises(RankTimeoutError, r"ranks \[1\] within timeout=5 s.*MOE_COMM_TIMEOUT"):
            plain.low_latency_dispatch(x, ids, 32, 12, return_recv_hook=True)[-1]()
            plain.destroy()
    dist.barrier()

    # As vLLM recovers: every rank zeroes the buffer, and cleans its masks.
    masking.get_local_buffer_tensor(torch.int8, use_rdma_buffer=True).zero_()
    masking.low_latency_clean_mask_buffer()
    masking.low_latency_query_mask_buffer(masks := ids.new_ones(3))
    assert masks.tolist() == [0, 0, 0]
    dist.barrier()
    for _ in range(5):
        check_in_slot_order(oracle, round_trip(masking))
    dist.barrier()


@pytest.mark.parametrize("backend", marked("gloo", "model", "nvshmem"))
def test_cleaning_masks_a_silent_rank(backend, on_ranks):
    on_ranks(3, silent_rank, backend)


def hybrid_in_a_graph(backend):
    with as_deep_ep(backend) as (deep_ep, oracle_of):
        buffer = deep_ep.HybridEPBuffer(dist.group.WORLD, 256, 32, 4)
    oracle, graph = oracle_of(CASE), torch.cuda.CUDAGraph()
    x, ids, _ = oracle.inputs()
    with torch.cuda.graph(graph):
        with raises(MoECommError, "Pass non_blocking=True and num_permuted_tokens"):
            buffer.dispatch_with_permute(hidden=x, topk_idx=ids)
        *_, handle = buffer.dispatch_with_permute(
            hidden=x, topk_idx=ids, num_permuted_tokens=200, non_blocking=True
        )
        # Megatron's backward pass does not say non_blocking=True.
        rows = buffer.dispatch_with_permute(hidden=x, handle=handle, num_permuted_tokens=200)[0]
    graph.replay()
    oracle.check_rows(rows, oracle.x, "expert")


@pytest.mark.parametrize("backend", marked("nvshmem"))
def test_a_hybrid_dispatch_along_a_handle_can_be_captured(backend, on_ranks):
    on_ranks(3, hybrid_in_a_graph, backend)
