"""The adapter's heap, sizes that differ between ranks, and handles that are rebuilt."""

import gc
import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.deepep_checks import CASE, MIB, check_close, check_in_slot_order, experts, routed
from support.harness import as_deep_ep, marked
from support.oracle import Case, assert_same

from moe_comm import MoECommError


def hinted(backend):
    with as_deep_ep(backend) as (deep_ep, oracle_of):
        ranks = dist.get_world_size()
        size = deep_ep.Buffer.get_low_latency_rdma_size_hint(128, 7168, ranks, 256)
        buffer = deep_ep.Buffer(dist.group.WORLD, 0, size, True)
    assert buffer._engines.base().transport.heap_bytes <= 128 * MIB
    device = buffer._engines.device
    for top_k in 1, 8, 11:
        engine = buffer._engines.engine(device, 7168, torch.bfloat16, 256, top_k, None, 128, True)
        assert engine.config.fixed_rounds == 1 or ranks < 8
    # The normal mode passes through the same heap.
    oracle = oracle_of(Case((300,) + (2,) * (ranks - 1), 256, 7168, 8, routing="distinct"))
    x, ids, weights = oracle.inputs()
    keywords = routed(buffer, ids, 256)
    rows, *_, handle, _ = buffer.dispatch(x, topk_idx=ids, topk_weights=weights, **keywords)
    oracle.check_sum(buffer.combine(experts(oracle, rows, "rank"), handle)[0], "rank")
    buffer.destroy()


@pytest.mark.parametrize("backend", marked("model", "nvshmem"))
def test_the_hinted_heap_is_small_and_serves_both_modes(backend, on_ranks):
    on_ranks(8, hinted, backend)


def unequal(backend):
    rank, group = dist.get_rank(), dist.group.WORLD
    with as_deep_ep(backend) as (deep_ep, oracle_of):
        held = 12 // group.size()
        hybrid = deep_ep.HybridEPBuffer(group, 8, (300, 900, 20)[rank % 3], held, use_mnnvl=False)
        small = deep_ep.HybridEPBuffer(
            group, 8, 64, held, num_of_hybrid_ep_ranks_per_nvlink_domain=8
        )
        elastic = deep_ep.ElasticBuffer(group, num_max_tokens_per_rank=40 + 30 * rank, hidden=8)
        buffer = deep_ep.Buffer(group, (2 + rank) * MIB, rank * MIB, True)
    assert hybrid.configurer.buffer_config.max_num_of_tokens_per_rank == 900

    def through(hybrid, tokens, **options):
        oracle = oracle_of(replace(CASE, tokens=tokens, hidden=8, weighted=False))
        x, ids, _ = oracle.inputs()
        rows, *_, handle = hybrid.dispatch_with_permute(
            hidden=x, topk_idx=ids, num_permuted_tokens=oracle.rows_needed("expert"), **options
        )
        oracle.check_rows(rows, oracle.x, "expert")
        y = experts(oracle, rows, "expert")
        out, _ = hybrid.combine_with_unpermute(hidden=y, handle=handle, num_dispatched_tokens=1)
        oracle.check_sum(out, "expert")

    through(hybrid, (300, 900, 20), non_blocking=True)
    through(small, (40, 100, 0), use_host_meta=False, num_dispatched_tokens=1)
    through(small, (40, 600, 0))  # A blocking call makes room on every rank.
    through(small, (1000, 7, 0), non_blocking=True)

    oracle = oracle_of(replace(CASE, tokens=(40, 70, 3), hidden=8))
    x, ids, _ = oracle.inputs()
    rows = elastic.dispatch(x, ids, num_experts=12, do_cpu_sync=False)[0]
    oracle.check_rows(rows, oracle.x, "rank")
    rows = buffer.low_latency_dispatch(x, ids, 70, 12, use_fp8=False)[0]
    oracle.check_rows(rows, oracle.x, "batched")

    if "x" not in backend:
        x, ids, _ = oracle_of(replace(CASE, tokens=(2000, 7, 0), hidden=8)).inputs()
        with pytest.raises(MoECommError, match="more tokens than max_num_of_tokens_per_rank"):
            small.dispatch_with_permute(
                hidden=x, topk_idx=ids, num_permuted_tokens=9, non_blocking=True
            )
            small.dispatch_with_permute(hidden=x, topk_idx=ids)  # The host learns of it here.


def test_ranks_may_give_different_sizes(small_backend, on_ranks):
    on_ranks(3, unequal, small_backend)


def widths(backend):
    with as_deep_ep(backend) as (deep_ep, oracle_of):
        buffer = deep_ep.Buffer(dist.group.WORLD, 0, 4 * MIB, True)
    for width in 512, 8, 20000:  # The last is too wide for one round, and to be read in place.
        oracle = oracle_of(replace(CASE, hidden=width, tokens=(6, 8, 3)))
        x, ids, weights = oracle.inputs()
        narrow = torch.zeros(len(x), 128, dtype=x.dtype, device=x.device)
        handle = buffer.low_latency_dispatch(narrow, ids, 8, 12, use_fp8=False)[2]
        size = len(oracle.local), 8 * dist.get_world_size(), 1
        y = experts(oracle, x.new_empty(size), "batched")
        rebuilt = (*handle[:3], width, handle[4])
        with mock.patch("moe_comm.compat.low_latency._warn_once") as warn:
            buffer.get_next_low_latency_combine_buffer(rebuilt).copy_(y)
        assert warn.called == (width == 20000 and backend in ("model", "nvshmem"))
        for given in handle, rebuilt, list(rebuilt):
            check_in_slot_order(oracle, buffer.low_latency_combine(y, ids, weights, given)[0])
        for zero_copy in False, True:
            into = torch.empty_like(x)
            out, _, hook = buffer.low_latency_combine(
                y, ids, weights, rebuilt, zero_copy=zero_copy, return_recv_hook=True, out=into
            )
            hook()
            assert out is into
            check_in_slot_order(oracle, out)
    out = buffer.low_latency_combine(y[..., :40].float(), ids, weights, handle)[0]
    assert out.dtype == torch.float32
    check_close(out, oracle.terms("expert").sum(1)[:, :40], 1e-6)


def test_a_low_latency_combine_may_have_any_width(small_backend, on_ranks):
    on_ranks(3, widths, small_backend)


def rebuilt_handles(backend):
    with as_deep_ep(backend) as (deep_ep, oracle_of):
        buffer = deep_ep.Buffer(dist.group.WORLD, 4 * MIB)
        hybrid = deep_ep.HybridEPBuffer(dist.group.WORLD, 256, 32, 4)
    oracle = oracle_of(CASE)
    x, ids, _ = oracle.inputs()
    rows, *_, handle, _ = buffer.dispatch(x, topk_idx=ids, **routed(buffer, ids, 12))
    fields, route = tuple(handle), weakref.ref(handle.route)
    del handle
    assert_same(buffer.dispatch(x, fields)[0], rows)
    oracle.check_sum(buffer.combine(experts(oracle, rows, "rank"), fields)[0], "rank")
    for wrong in (1, 2), tuple(part.clone() for part in fields if part is not None):
        with pytest.raises(TypeError, match="handle is a tuple that is not from this kind"):
            buffer.combine(rows, wrong)
    with pytest.raises(TypeError, match="not from this kind"):
        buffer.get_next_low_latency_combine_buffer(fields)
    del fields
    gc.collect()
    assert route() is None

    rows, *_, handle = hybrid.dispatch_with_permute(hidden=x, topk_idx=ids)
    assert_same(hybrid.dispatch_with_permute(hidden=x, handle=tuple(handle))[0], rows)


def test_a_tuple_of_a_handles_fields_stands_for_it(one_node_backend, on_ranks):
    on_ranks(3, rebuilt_handles, one_node_backend)
