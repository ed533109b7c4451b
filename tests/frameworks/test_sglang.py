"""SGLang's two DeepEP dispatchers."""

import os
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.deepep_checks import (
    CASE,
    aligned,
    check_close,
    check_compact,
    check_in_slot_order,
    experts,
    weighted_experts,
)
from support.frameworks import batched_experts, framework_on
from support.oracle import assert_same

from moe_comm import QuantFormat, quantize, quantize_fp8


@contextmanager
def module_of(name):
    """A dispatcher's module, with stand-ins for what it asks of a running server."""
    module = import_module(f"sglang.srt.layers.moe.token_dispatcher.{name}")
    utils = import_module("sglang.srt.layers.moe.utils")
    most = {f"SGLANG_DEEPEP{v}_NUM_MAX_DISPATCH_TOKENS_PER_RANK": "32" for v in ("", "_V2")}
    with (
        mock.patch.dict(os.environ, most),
        mock.patch.object(utils, "get_server_args", return_value=None),
        mock.patch.object(module, "get_resources", return_value=mock.Mock(buffers={})),
        mock.patch.object(module, "get_parallel"),
        mock.patch.object(module, "get_is_extend_in_batch") as is_prefill,
    ):
        yield module, is_prefill


def sizes_of(oracle):
    held = {"num_experts": 12, "num_local_experts": len(oracle.local)}
    shape = {"router_topk": 4, "hidden_size": oracle.case.hidden, "params_dtype": torch.bfloat16}
    return {"group": dist.group.WORLD, **held, **shape}


def both_modes(backend, hooked):
    with (
        framework_on(backend) as oracle_of,
        module_of("deepep") as (deepep, is_prefill),
        mock.patch.object(deepep.deep_gemm_wrapper, "ENABLE_JIT_DEEPGEMM", True),
        mock.patch.object(deepep, "_is_mnnvl_fabric_supported", return_value=False),
    ):
        oracle, scale = oracle_of(CASE), oracle_of(CASE).weights.new_tensor(300.0)
        x, ids, weights = oracle.inputs()
        dispatcher = deepep.DeepEPDispatcher(
            **sizes_of(oracle), async_finish=True, return_recv_hook=hooked
        )
        routing = mock.Mock(topk_ids=ids.int(), topk_weights=weights)
        for cast in "bf16", "fp8", "nvfp4":
            is_prefill.return_value = True
            dispatcher.set_quant_config({"dispatcher_output_dtype": "bf16"})
            rows, _, *routed, counts = dispatcher.dispatch(x, routing)
            check_compact(oracle, rows, *routed)
            assert counts == aligned(oracle, 128)
            oracle.check_sum(dispatcher.combine((experts(oracle, rows, "rank"), *routed)), "rank")

            is_prefill.return_value = False
            options = {"input_global_scale": scale if cast == "nvfp4" else None}
            dispatcher.set_quant_config({"dispatcher_output_dtype": cast} | options)
            rows, scales, *routed, counts, _, _ = dispatcher.dispatch(x, routing)
            assert_same(counts, oracle.counts.int())
            if cast == "nvfp4":
                rows = rows.permute(2, 0, 1)
                expected = quantize(oracle.x, QuantFormat("nvfp4"), global_scale=scale)[0]
            elif cast == "fp8":
                expected, expected_scales = quantize_fp8(oracle.x)
                oracle.check_rows(scales, expected_scales, "batched")
            else:
                expected, y = oracle.x, batched_experts(oracle, rows)
            oracle.check_rows(rows, expected, "batched")
            check_in_slot_order(oracle, dispatcher.combine((y, *routed)))


@pytest.mark.parametrize("hooked", [False, True], ids=["events", "hooks"])
def test_one_buffer_serves_both_modes(hooked, small_backend, on_ranks):
    on_ranks(3, both_modes, small_backend, hooked)


def elastic(backend):
    with (
        framework_on(backend) as oracle_of,
        module_of("deepep_v2") as (deepep, is_prefill),
        mock.patch.object(deepep, "_get_allow_hybrid_mode", return_value=True),
    ):
        oracle = oracle_of(replace(CASE, seed=1))
        x, ids, weights = oracle.inputs()
        dispatcher = deepep.DeepEPv2Dispatcher(**sizes_of(oracle), use_fp8_dispatch=False)
        for is_prefill.return_value in True, False:
            batch = dispatcher.dispatch(x, mock.Mock(topk_ids=ids, topk_weights=weights))
            assert batch.is_expanded and batch.use_masked_gemm != is_prefill.return_value
            oracle.check_rows(batch.hidden_states, oracle.x, "expert", 128)
            y = weighted_experts(oracle, batch.hidden_states, batch.topk_weights, 128)
            out = dispatcher.combine(deepep.DeepEPv2CombineInput(y, None))
            check_close(out, oracle.terms("expert").sum(1))


def test_elastic_buffer(small_backend, on_ranks):
    on_ranks(3, elastic, small_backend)
