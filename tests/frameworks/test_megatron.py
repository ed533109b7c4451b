"""Megatron-Core's flex dispatcher, with each of its DeepEP backends, in both passes."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch.distributed as dist
from support.deepep_checks import CASE, check_gradients
from support.frameworks import framework_on, grouped_experts

BACKENDS = {
    "deepep": {},
    "deepepv2": {},
    "hybridep": {"moe_hybridep_routing_map_mode": "bool"},
    "hybridep-indices": {"moe_hybridep_routing_map_mode": "indices"},
}


def new_dispatcher(oracle, name):
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.moe import fused_a2a, token_dispatcher

    assert fused_a2a.HAVE_HYBRIDEP_DENSE_ROUTING
    fused_a2a._buffer = fused_a2a._elastic_buffer = fused_a2a._hybrid_ep_buffer = None
    config = TransformerConfig(
        num_layers=1,
        hidden_size=CASE.hidden,
        num_attention_heads=1,
        num_moe_experts=CASE.experts,
        moe_router_topk=CASE.top_k,
        expert_model_parallel_size=dist.get_world_size(),
        add_bias_linear=False,
        moe_router_dtype="fp32",
        moe_token_dispatcher_type="flex",
        moe_flex_dispatcher_backend=name.partition("-")[0],
        **BACKENDS[name],
    )
    alone = dist.new_subgroups(1)[0]
    groups = SimpleNamespace(ep=dist.group.WORLD, tp_ep=dist.group.WORLD, expt_tp=alone)
    held = oracle.local.tolist()
    return token_dispatcher.MoEFlexTokenDispatcher(len(held), held, config, groups)


def both_passes(backend, name):
    with framework_on(backend) as oracle_of:
        oracle = oracle_of(CASE)
        flex = new_dispatcher(oracle, name)

        def layer(x, ids, weights):
            probs = weights.new_zeros(len(x), CASE.experts).scatter(1, ids, weights)
            sent = flex.token_dispatch(*flex.dispatch_preprocess(x, probs > 0, probs))
            rows, counts, by_row = flex.dispatch_postprocess(*sent)
            assert counts.tolist() == oracle.counts.tolist()
            y = flex.combine_preprocess(grouped_experts(oracle, rows, counts, by_row))
            return flex.combine_postprocess(flex.token_combine(y))

        check_gradients(oracle, layer)
        # Another rank now has the most tokens, which must not make it alone create a buffer.
        oracle = oracle_of(replace(CASE, tokens=(20, 1, 9), seed=1))
        check_gradients(oracle, layer)


@pytest.mark.parametrize("name", BACKENDS)
def test_both_passes(name, small_backend, on_ranks):
    on_ranks(3, both_passes, small_backend, name)
