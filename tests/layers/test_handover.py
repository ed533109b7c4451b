"""A small batch's second GEMM starts on an expert while the first still runs."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.dense_layer import make_layer

import moe_comm
from moe_comm.runtime.experts.gemm import ExpertGemm


@torch.no_grad()
def replayed(kind):
    """A graph's passes reuse their memory, so a GEMM that starts early reads another's rows."""
    sizes = {"hidden": 2048, "intermediate": 768, "experts": 32, "top_k": 4, "max_tokens": 99}
    sizes |= {"dtype": torch.bfloat16, "capacity": 396 * dist.get_world_size()}
    torch.manual_seed(1 + dist.get_rank())
    xs = [torch.randn(n, 2048, device="cuda").bfloat16() for n in (1, 1, 9, 9, 99, 99, 3)]
    xs[5] = xs[5][:1] + xs[5] / 8  # A few experts get all of these.

    def layer():
        return moe_comm.quantize_experts(make_layer(**sizes), kind) if kind else make_layer(**sizes)

    with mock.patch.object(ExpertGemm, "hands_over", False):
        expected = torch.cat([*map(layer(), xs)])
    moe_comm.close_layers()
    own = layer()
    assert torch.equal(torch.cat([*map(own, xs)]), expected) and expected.any()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        wrong = (torch.cat([*map(own, xs)]) != expected).sum()
    assert sum(graph.replay() or wrong.clone() for _ in range(200)) == 0
    moe_comm.close_layers()


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "kind"), [(1, None), (1, "mxfp4"), (2, None)])
def test_the_bits_are_those_of_gemms_in_turn(ranks, kind, on_ranks):
    on_ranks(ranks, replayed, kind)
