"""vLLM's three all-to-all managers, and the prepare and finalize steps for each."""

import os
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from itertools import product
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.deepep_checks import CASE, check_close, check_in_slot_order
from support.frameworks import batched_experts, framework_on
from support.oracle import assert_same, bits, gain

from moe_comm import QuantFormat, dequantize, dequantize_fp8, quantize, quantize_fp8


def fused_moe(name):
    return import_module(f"vllm.model_executor.layers.fused_moe.{name}")


@contextmanager
def manager_of(name, **variables):
    """vLLM's own groups need its whole engine, and the managers read nothing of them here."""
    from vllm.distributed import parallel_state
    from vllm.distributed.device_communicators import all2all

    parallel = mock.Mock(enable_fault_tolerance=True, all2all_timeout_seconds=200)
    config = mock.Mock(parallel_config=parallel)
    with (
        mock.patch.dict(
            os.environ, VLLM_DEEPEP_BUFFER_SIZE_MB="8", EP_DISABLE_GIN="1", **variables
        ),
        mock.patch.multiple(parallel_state, get_dp_group=mock.Mock(), get_tp_group=mock.Mock()),
        mock.patch.object(all2all, "get_current_vllm_config", return_value=config),
    ):
        manager = getattr(all2all, f"DeepEP{name}All2AllManager")(dist.group.WORLD)
        yield manager
        manager.destroy()


def by_rank(oracle, steps, first=0):
    """A round trip in a layout with a row for each token. Ids arrive less `first`."""
    (x, ids, weights), config = oracle.inputs(), fused_moe("config").FusedMoEQuantConfig.make()
    rows, _, _, got, scores = steps.prepare_async(x, weights, ids, 12, None, False, config)()
    oracle.check_rows(rows, oracle.x, "rank")
    here = torch.isin(got + first, oracle.local) & (got >= 0)
    y = (rows.float() * (scores * gain(got + first)).where(here, 0).sum(1, keepdim=True)).bfloat16()
    out, summed = torch.empty_like(x), fused_moe("topk_weight_and_reduce").TopKWeightAndReduceNoOP()
    steps.finalize_async(out, y, scores, got, False, summed)()
    check_close(out, oracle.terms("expert").sum(1))


def by_expert(oracle, steps, fp8):
    """A round trip in a layout with a row for each token and expert, and gaps between experts."""
    x, ids, weights = oracle.inputs()
    cast = {"quant_dtype": torch.float8_e4m3fn, "block_shape": [128, 128]} if fp8 else {}
    config = fused_moe("config").FusedMoEQuantConfig.make(**cast)
    # Its own cast is a kernel of vLLM's.
    with mock.patch(
        f"{type(steps).__module__}.moe_kernel_quantize_input",
        lambda rows, *_, **__: quantize_fp8(rows) if fp8 else (rows, None),
    ):
        rows, scales, meta, got, scores = steps.prepare(x, weights, ids, 12, None, False, config)
    if fp8:
        rows, oracle.x = dequantize_fp8(rows, scales), dequantize_fp8(*quantize_fp8(oracle.x))
    assert_same(meta.expert_num_tokens.long(), oracle.counts)
    oracle.check_rows(rows, oracle.x, "expert", steps.expert_alignment)
    y = (rows.float() * scores * gain(got)).where(got >= 0, torch.nan).bfloat16()
    out, summed = torch.empty_like(x), fused_moe("topk_weight_and_reduce").TopKWeightAndReduceNoOP()
    steps.finalize_async(out, y, scores, got, False, summed)()
    check_close(out, oracle.terms("expert").sum(1))


def high_throughput(backend):
    with framework_on(backend) as oracle_of, manager_of("HT") as manager:
        oracle, ranks = oracle_of(CASE), dist.get_world_size()
        kind = fused_moe("prepare_finalize.deepep_ht").DeepEPHTPrepareAndFinalize
        steps = kind(manager.get_handle({}), ranks, ranks, int(oracle.local[0]))
        by_rank(oracle, steps)
        by_rank(oracle_of(replace(CASE, tokens=(0, 4, 9), routing="messy")), steps)


def test_high_throughput(small_backend, on_ranks):
    on_ranks(3, high_throughput, small_backend)


def elastic(backend):
    # vLLM demands a version of NCCL that the adapter does not use.
    supported = "vllm.distributed.device_communicators.all2all.has_deep_ep_v2"
    with framework_on(backend) as oracle_of, mock.patch(supported), manager_of("V2") as manager:
        oracle, ranks = oracle_of(replace(CASE, tokens=(17, 20, 32))), dist.get_world_size()
        sizes = {"num_max_tokens_per_rank": 64, "hidden": 256, "num_topk": 4, "num_experts": 12}
        buffer, first = (
            manager.get_handle(sizes | {"use_fp8_dispatch": False}),
            int(oracle.local[0]),
        )
        kind = fused_moe("prepare_finalize.deepep_v2").DeepEPV2PrepareAndFinalize
        steps = kind(buffer, ranks, ranks, first, 12, 4)
        steps.defer_globalize = True  # That step is a kernel of vLLM's.
        by_rank(oracle, steps, first)
        for waits, fp8, alignment in product((False, True), (False, True), (1, 128)):
            layout = {"do_expand": True, "do_cpu_sync": waits, "expert_alignment": alignment}
            steps = kind(buffer, ranks, ranks, first, 12, 4, fp8, **layout)
            by_expert(oracle_of(oracle.case), steps, fp8)


def test_elastic_buffer(small_backend, on_ranks):
    on_ranks(3, elastic, small_backend)


def low_latency(backend, cast):
    nvfp4 = {"VLLM_DEEPEPLL_NVFP4_DISPATCH": "1"}
    with framework_on(backend) as oracle_of, manager_of("LL", **nvfp4) as manager:
        oracle, ranks = oracle_of(replace(CASE, hidden=2048)), dist.get_world_size()
        (x, ids, weights), held = oracle.inputs(), len(oracle.local)
        sizes = {"max_num_tokens_per_dp_rank": 32, "token_hidden_size": 2048, "num_ep_ranks": ranks}
        buffer = manager.get_handle(sizes | {"num_global_experts": 12, "num_local_experts": held})
        kind = fused_moe("prepare_finalize.deepep_ll").DeepEPLLPrepareAndFinalize
        steps, scale = kind(buffer, 32, ranks, cast == "fp8"), weights.new_full((held,), 300.0)
        options = {
            "fp8": {"quant_dtype": torch.float8_e4m3fn, "block_shape": [128, 128]},
            "nvfp4": {"quant_dtype": "nvfp4", "a1_gscale": scale},
        }
        config = fused_moe("config").FusedMoEQuantConfig.make(**options.get(cast, {}))
        rows, scales, meta, *_ = steps.prepare(x, weights, ids, 12, None, False, config)
        assert_same(meta.expert_num_tokens, oracle.counts.int())
        if cast == "fp8":
            rows, oracle.x = dequantize_fp8(rows, scales), dequantize_fp8(*quantize_fp8(oracle.x))
        elif cast == "nvfp4":
            form = {"quant": QuantFormat("nvfp4"), "global_scale": scale[0]}
            scales = bits(scales).permute(5, 2, 1, 0, 4, 3).reshape(held, -1, 128)
            rows = dequantize(rows, scales.view(torch.int32)[:, : 32 * ranks], **form)
            oracle.x = dequantize(*quantize(oracle.x, **form), **form)
        oracle.check_rows(rows, oracle.x, "batched")
        out, adds = torch.empty_like(x), fused_moe("topk_weight_and_reduce")
        y, delegated = batched_experts(oracle, rows), adds.TopKWeightAndReduceDelegate()
        steps.finalize_async(out, y, weights, ids, False, delegated)[0]()
        check_in_slot_order(oracle, out)
        assert not manager.query_active_mask().any()


@pytest.mark.parametrize("cast", ["bf16", "fp8", "nvfp4"])
def test_low_latency(cast, small_backend, on_ranks):
    on_ranks(3, low_latency, small_backend, cast)
