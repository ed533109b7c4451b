"""`MoELayer` against a dense computation: on the GPU if there is one."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from support import dense_layer
from support.dense_layer import (
    EXPERTS,
    HIDDEN,
    TOP_K,
    WIDTH,
    check,
    close,
    device,
    inputs,
    make_layer,
)
from support.own_experts import Scaled
from torch import nn
from torch.utils.checkpoint import checkpoint

import moe_comm
from moe_comm import CapacityError, SigmoidRouter, SoftmaxRouter

TOKENS = 9, 0, 20


class Looped(nn.Module):
    """As users write experts: one at a time, and none that has no rows."""

    def __init__(self, experts=EXPERTS):
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.randn(experts, 2 * WIDTH, HIDDEN) / 8)
        self.down_proj = nn.Parameter(torch.randn(experts, HIDDEN, WIDTH) / 6)

    def forward(self, tokens, counts):
        parts = (
            zip(tokens.split(counts.tolist()), self.gate_up_proj, self.down_proj, strict=True)
            if len(tokens)
            else ()
        )
        outs = [dense_layer.mlp(*part) for part in parts if len(part[0])]
        return torch.cat(outs) if outs else torch.empty_like(tokens)


FORMS = {
    "plain": ({}, TOKENS, 1e-4),
    "rounds": ({}, (70, 1, 0), 1e-4),
    "a-rank-with-no-expert": ({"experts": 4}, TOKENS, 1e-4),
    "shared-and-two-micro-batches": ({"shared_experts": 16, "micro_batches": 2}, (9, 1, 20), 1e-4),
    "capacity": ({"capacity": 90}, TOKENS, 1e-4),
    "fp8": ({"fp8": True}, TOKENS, 0.08),
    "float16-dispatched-again": ({"dtype": torch.float16, "redispatch": True}, (70, 1, 0), 0.006),
    "bfloat16-with-idle-experts": ({"dtype": torch.bfloat16, "experts": 48}, (2, 0, 3), 0.03),
}


def against_the_oracle(name):
    options, tokens, tolerance = FORMS[name]
    layer, xs = make_layer(**options), inputs(tokens, dtype=options.get("dtype", torch.float32))
    check(layer, layer, xs, tolerance)
    x = xs[dist.get_rank()]
    expected = layer(x)
    with torch.inference_mode():
        assert torch.equal(layer(x[None])[0], expected)


@pytest.mark.parametrize("name", FORMS)
def test_forward_and_backward(name, on_ranks):
    on_ranks(3, against_the_oracle, name)


def test_one_process():
    layer = make_layer(shared_experts=8)
    assert type(layer.experts.down_proj) is nn.Parameter and layer.local_experts == range(EXPERTS)
    check(layer, layer, inputs([40]))


def own_experts():
    torch.manual_seed(0)
    layer = dense_layer.moe_comm.MoELayer(HIDDEN, None, 4, TOP_K, experts=Looped(4), max_tokens=32)
    check(layer, layer, inputs(TOKENS))


def test_only_unused_parameters_of_own_experts_get_zeros():
    """Zeros for all would be as large as the experts, and be added to their gradients."""
    computed = []

    class Watched(Scaled):
        def forward(self, tokens, counts):
            with torch.no_grad():
                self.weight.clamp_(max=4)  # As weight clipping does.
            (weight := self.weight.view(-1)).register_hook(computed.append)
            return tokens * weight.repeat_interleave(counts)[:, None]

    experts = Watched(5)
    experts.unused = nn.Parameter(torch.ones(5, 3))
    layer = moe_comm.MoELayer(HIDDEN, None, 5, 2, experts=experts)
    used, unused = torch.autograd.grad(layer(inputs([9])[0]).sum(), [*experts.parameters()])
    assert used.any() and used.data_ptr() == computed[0].data_ptr() and not unused.any()


def test_a_users_own_experts(on_ranks):
    on_ranks(3, own_experts)


def training_tools():
    layer = make_layer(shared_experts=16)
    for reentrant in True, False:
        check(layer, partial(checkpoint, layer, use_reentrant=reentrant), inputs(TOKENS))
    with torch.autocast(device().type, torch.bfloat16):
        check(layer, layer, inputs(TOKENS), 0.03)
        assert layer(inputs(TOKENS)[0]).dtype == torch.bfloat16


def test_activation_checkpointing_and_autocast(on_ranks):
    on_ranks(3, training_tools)


def one_heap():
    first, second = make_layer(timeout=99), make_layer(seed=1, timeout=99)
    third, x = copy.deepcopy(first), inputs(TOKENS)[0]
    assert torch.equal(first(x), third(x)) and not torch.equal(first(x), second(x))
    (only,) = {ep for layer in (first, second, third) for ep in layer._pool.dispatchers.values()}
    assert only.transport == ("nvshmem" if x.is_cuda else "collective")
    return dense_layer.whole(first.experts.down_proj).cpu().tolist()


def test_layers_share_a_heap_and_start_the_same_on_any_number_of_ranks(on_ranks):
    alone = make_layer().experts.down_proj
    assert on_ranks(3, one_heap)[0] == alone.tolist() and not torch.equal(alone[0], alone[3])


def test_overflow_is_raised():
    layer, x = make_layer(capacity=2), inputs([9])[0]
    layer(x).sum().item()
    with pytest.raises(CapacityError, match="Pass capacity=27"):
        layer(x)


def test_sigmoid_router_against_its_definition():
    torch.manual_seed(0)
    router, x = (
        SigmoidRouter(HIDDEN, 12, 4, groups=4, top_groups=2, scale=2.5),
        torch.randn(30, HIDDEN),
    )
    router.bias.normal_(0, 0.5)
    for token, ids, weights, _ in zip(x, *router(x), strict=True):
        scores = (router.weight @ token).sigmoid()
        biased = (scores + router.bias).tolist()
        groups = sorted(range(4), key=lambda g: -sum(sorted(biased[3 * g : 3 * g + 3])[1:]))[:2]
        best = sorted((e for e in range(12) if e // 3 in groups), key=lambda e: -biased[e])[:4]
        assert ids.tolist() == best
        torch.testing.assert_close(weights, 2.5 * scores[best] / scores[best].sum())


def test_balance_loss():
    layer, x = make_layer(), inputs([50])[0]
    _, loss = layer(x, return_balance_loss=True)
    probabilities = (x @ layer.router.weight.T).softmax(1)
    chosen = probabilities.topk(TOP_K).indices.flatten().bincount(minlength=EXPERTS) / (50 * TOP_K)
    expected = EXPERTS * chosen @ probabilities.mean(0)
    close(loss, expected, 1e-5, "loss")
    close(
        *(torch.autograd.grad(v, layer.router.weight)[0] for v in (loss, expected)), 1e-4, "router"
    )
    assert layer(x[:0], return_balance_loss=True)[1] == 0


class FirstThree(nn.Module):
    def forward(self, x):
        return torch.arange(3, device=x.device).expand(len(x), 3), x.new_ones(len(x), 3)


def test_a_users_own_router():
    layer, x = make_layer(router=FirstThree()), inputs([5])[0]
    experts = layer.experts.gate_up_proj, layer.experts.down_proj
    expected = sum(dense_layer.mlp(x, experts[0][n], experts[1][n]) for n in range(3))
    close(layer(x), expected, 1e-4, "output")
    with pytest.raises(ValueError, match="Have the router return them third"):
        layer(x, return_balance_loss=True)
    ids = layer.router(x.requires_grad_())[0]
    layer.router.forward = lambda _: (ids, None)  # As in a dispatch, each weight is then 1.
    close(layer(x), expected, 1e-4, "output")
    layer.router.forward = lambda _: (ids, 1.0)
    with pytest.raises(TypeError, match="topk_weights is a float"):
        layer(x)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: make_layer(intermediate=20), ValueError, "intermediate=20 .* multiple of 8"),
        (lambda: make_layer(intermediate=None), ValueError, "both given or both missing"),
        (lambda: make_layer(top_k=8), ValueError, "top_k=8 is out of range"),
        (lambda: make_layer(micro_batches=3), ValueError, "micro_batches=3"),
        (lambda: make_layer(dequantize=False), ValueError, "Pass fp8=True and experts too"),
        (lambda: make_layer(router="sigmoid"), TypeError, "router='sigmoid' is not a module"),
        (lambda: make_layer(sms=3), TypeError, r"\['sms'\] are unknown"),
        (lambda: make_layer()(torch.zeros(2, 5)), ValueError, r"x has shape \[2, 5\]"),
        (lambda: SigmoidRouter(8, 12, 4, groups=4), ValueError, "must hold top_k=4"),
        (lambda: SoftmaxRouter(8, 12, 4, normalize=1), ValueError, "normalize=1"),
        (
            lambda: dense_layer.moe_comm.MoELayer(HIDDEN, None, 5, 2, experts=Looped(4)),
            ValueError,
            "all 5 experts on its first axis",
        ),
    ],
)
def test_bad_arguments(call, error, text):
    with pytest.raises(error, match=text):
        call()
