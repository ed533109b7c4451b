"""A token's output has the same bits whatever else is in its batch."""

import pytest
import torch
import torch.distributed as dist

import moe_comm

TOKENS = 4096


def alone_and_together(dtype, hidden, width, experts, top_k, options):
    torch.manual_seed(0)
    layer = moe_comm.MoELayer(hidden, width, experts, top_k, dtype=dtype, **options)
    torch.manual_seed(1 + dist.get_rank())
    x = torch.randn(TOKENS, hidden, dtype=dtype, device="cuda")
    whole = layer(x).detach()
    assert whole.isfinite().all() and whole.any()
    with torch.no_grad():
        assert torch.equal(layer(x), whole)
        for count in 1, 7, 100, 300, 1000:  # Each of the GEMM's tiles, and unequal ranks.
            part = slice(11, 11 + count + dist.get_rank())
            assert torch.equal(layer(x[part]), whole[part]), count
        layer.capacity = dist.get_world_size() * 8 * top_k  # For the decode kernels.
        assert torch.equal(layer(x[:8]), whole[:8])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ranks", "dtype", "shape", "options"),
    [
        (1, torch.bfloat16, (512, 256, 16, 4), {}),
        (2, torch.bfloat16, (2048, 768, 32, 8), {}),
        (3, torch.float16, (264, 136, 11, 5), {}),
        (3, torch.bfloat16, (512, 256, 16, 4), {"fp8": True, "max_tokens": 1024}),
    ],
    ids=["alone", "qwen", "uneven", "fp8-in-rounds"],
)
def test_a_tokens_bits_do_not_depend_on_its_batch(ranks, dtype, shape, options, on_ranks):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("elsewhere, large batches use PyTorch's GEMM")
    on_ranks(ranks, alone_and_together, dtype, *shape, options)
