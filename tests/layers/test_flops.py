"""`FlopCounterMode` counts what it would for the same experts as plain matrix products."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.dense_layer import EXPERTS, HIDDEN, TOP_K, WIDTH, device, inputs, make_layer
from support.models import small
from torch.utils.flop_counter import FlopCounterMode

import moe_comm

TOKENS = 9, 20


def count(function, x, trained):
    """In the forward pass alone, and in both if any of `trained` needs a gradient."""
    with torch.no_grad(), FlopCounterMode(display=False) as forward:
        function(x.detach())
    with FlopCounterMode(display=False) as both:
        if trained := [value for value in (x, *trained) if value.requires_grad]:
            function(x).sum().backward(inputs=trained)
    return forward.get_total_flops(), both.get_total_flops()


def plain(x, hidden, width, experts, top_k, frozen=()):
    """Every token passes through `top_k` experts, which may as well be the same one."""
    sizes = {"router": (experts, hidden), "gate_up": (2 * width, hidden), "down": (hidden, width)}
    weights = [torch.ones(size, requires_grad=name not in frozen) for name, size in sizes.items()]

    def layer(x):
        gate, up = F.linear(x.repeat(top_k, 1), weights[1]).chunk(2, 1)
        return F.linear(F.silu(gate) * up, weights[2]) * F.linear(x, weights[0]).sum()

    return count(layer, torch.ones(x.shape, requires_grad=x.requires_grad), weights)


def of_a_layer(dtype, options, frozen):
    layer = make_layer(dtype=dtype, device=device(), **options)
    x = inputs(TOKENS, dtype=dtype)[dist.get_rank()].requires_grad_("x" not in frozen)
    for name in {"gate_up", "down"} & {*frozen}:
        getattr(layer.experts, f"{name}_proj").requires_grad_(False)
    expected = plain(x, HIDDEN, WIDTH, EXPERTS, TOP_K, frozen)
    assert count(layer, x, layer.parameters()) == expected and expected[0] > 0


@pytest.mark.parametrize(
    ("ranks", "dtype", "options", "frozen"),
    [
        (1, torch.bfloat16, {}, ()),
        (2, torch.float32, {"redispatch": True}, ("x",)),
        (2, torch.bfloat16, {"capacity": 99}, ("gate_up",)),
        (2, torch.bfloat16, {"fp8_gemms": True}, ("down",)),
    ],
    ids=str,
)
def test_a_layer(ranks, dtype, options, frozen, on_ranks):
    on_ranks(ranks, of_a_layer, dtype, options, frozen)


def of_transformers_experts():
    """GPT-OSS stores its matrices transposed."""
    model = moe_comm.parallelize(small("gpt_oss").to(device()))
    config, experts = model.config, model.model.layers[0].mlp.experts
    x = torch.randn(5, config.hidden_size, device=device())
    ids = torch.arange(config.num_experts_per_tok, device=device()).repeat(5, 1)
    found, _ = count(lambda given: experts(given, ids, ids.float()), x, ())
    sizes = config.hidden_size, config.intermediate_size, 0, config.num_experts_per_tok
    assert found == plain(x, *sizes)[0] > 0


def test_transformers_experts(on_ranks):
    on_ranks(2, of_transformers_experts)


def of_hooked_experts():
    """A hook takes the experts out of the fused operator, and the ranks count their own rows."""
    layer, x = make_layer(device=device()), inputs(TOKENS)[dist.get_rank()].requires_grad_()
    layer.experts.register_forward_hook(lambda *_: None)
    return count(layer, x, layer.parameters()), plain(x, HIDDEN, WIDTH, EXPERTS, TOP_K)


def test_experts_that_are_called_as_a_module(on_ranks):
    found, expected = torch.tensor(on_ranks(2, of_hooked_experts)).sum(0)
    assert torch.equal(found, expected)
