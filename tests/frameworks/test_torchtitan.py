"""torchtitan's operators for `ElasticBuffer` and `HybridEPBuffer`."""

from dataclasses import replace
from functools import cache

import pytest
import torch
import torch.distributed as dist
from support.deepep_checks import CASE, check_close, check_gradients
from support.frameworks import framework_on, grouped_experts
from support.oracle import gain

REGION = {"remat_region_name": "experts", "recompute": False}


@cache
def operators():
    """torchtitan registers its operators for CUDA alone. The same functions serve the CPU."""
    from torchtitan.distributed.deepep import deepep, hybridep

    library = torch.library.Library("deepep", "IMPL")
    for name in "dispatch", "combine":
        library.impl(
            name,
            torch.library.get_kernel(f"deepep::{name}", "CUDA").call_boxed,
            "CPU",
            with_keyset=True,
        )
    for name in "dispatch", "combine", "dispatch_bwd", "combine_bwd":
        defined = getattr(hybridep, f"_{name}_impl")
        defined.register_kernel("cpu")(defined._init_fn)
    return deepep, hybridep, library


def elastic(backend):
    with framework_on(backend) as oracle_of:
        (deepep, *_), oracle = operators(), oracle_of(CASE)
        deepep._buffer = None
        deepep.get_buffer(dist.group.WORLD, hidden=256, num_max_tokens_per_rank=32, num_topk=4)

        def layer(x, ids, weights):
            options = {"num_tokens_per_rank": 32, "cuda_graph_compatible": True}
            held = len(oracle.local)
            rows, counts, scores, state = deepep.dispatch_tokens(
                x, ids, weights, held, 12, **options, **REGION
            )
            out = deepep.combine_tokens(grouped_experts(oracle, rows, counts, scores), state)
            deepep.sync_combine()
            return out

        check_gradients(oracle, layer)
        # Without gradients it uses the expanded layout and no host sync, here with repeated ids.
        oracle = oracle_of(replace(CASE, routing="messy", seed=1))
        x, ids, weights = oracle.inputs()
        with torch.no_grad():
            out = layer(x, ids, weights)
        check_close(out, (weights * (ids >= 0) * gain(ids)).sum(1, keepdim=True) * x.float().sin())


def test_elastic_buffer(small_backend, on_ranks):
    on_ranks(3, elastic, small_backend)


def hybrid(backend, factor):
    with framework_on(backend) as oracle_of:
        (_, hybridep, _), oracle = operators(), oracle_of(replace(CASE, tokens=(9, 9, 9)))
        hybridep._buffer, group, held = None, dist.group.WORLD, len(oracle.local)
        hybridep.get_buffer(group, 256, 32, held)

        def layer(x, ids, weights):
            options = {"non_blocking_expert_capacity_factor": factor, "pad_multiple": 8}
            rows, counts, scores, state = hybridep.dispatch_tokens(
                x, ids, weights, held, 12, group, **options, **REGION
            )
            y = grouped_experts(oracle, rows, counts, scores)
            return hybridep.combine_tokens(y, state, remat_region_name="combine", pad_multiple=8)

        check_gradients(oracle, layer)
        assert factor is None or not hybridep.check_hybridep_over_budget().any()


@pytest.mark.parametrize("factor", [None, 1.0], ids=["blocking", "non-blocking"])
def test_hybrid_buffer(factor, small_backend, on_ranks):
    on_ranks(3, hybrid, small_backend, factor)
