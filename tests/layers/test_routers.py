"""The built-in routers on 16-bit tokens, whose projection is moe_comm's."""

import math
from functools import partial

import pytest
import torch
from support.dense_layer import close, device, traced
from support.harness import poisoned
from torch.autograd.forward_ad import dual_level, make_dual, unpack_dual

from moe_comm import SigmoidRouter, SoftmaxRouter

KINDS = pytest.mark.parametrize("kind", [SoftmaxRouter, SigmoidRouter])
HIDDEN, EXPERTS = 520, 200  # Neither is a multiple of a tile, and there are three parts.


def made(kind, tokens, dtype=torch.bfloat16, hidden=HIDDEN):
    torch.manual_seed(0)
    x = torch.randn(tokens, 2 * hidden).to(device(), dtype)[:, ::2].requires_grad_()
    return kind(hidden, EXPERTS, 3).to(device(), dtype), x


def check(router, run, x):
    """Rounding may decide between two experts, so the oracle is given the choice."""
    with poisoned():
        ids, *results = run(x, return_logits=True)
    exact = [value.detach().double().requires_grad_() for value in (x, router.weight)]
    logits, sigmoid = exact[0] @ exact[1].T, isinstance(router, SigmoidRouter)
    scores = logits.sigmoid() if sigmoid else logits.softmax(1)
    picked = scores.gather(1, ids)
    close(picked, scores.topk(3).values, 0.01, "choice")
    expected = picked / picked.sum(1, keepdim=True), scores / scores.sum(1, keepdim=True), logits
    for found, right in zip(results, expected, strict=True):
        close(found, right, 1e-5 if sigmoid else 0.01, "results")
        direction = torch.randn_like(found)
        grads = torch.autograd.grad(found, (x, router.weight), direction, retain_graph=True)
        wanted = torch.autograd.grad(right, exact, direction.double(), retain_graph=True)
        for grad, oracle in zip(grads, wanted, strict=True):
            close(grad, oracle, 0.02, "gradient")
    return results[2].dtype


@KINDS
@pytest.mark.parametrize("tokens", [0, 5, 40, 700])
def test_results_and_gradients_are_the_definitions(kind, tokens):
    router, x = made(kind, tokens)
    assert check(router, router, x) == (torch.float32 if kind is SigmoidRouter else x.dtype)


@KINDS
def test_a_router_compiles_and_follows_autocast(kind):
    router, x = made(kind, 9, torch.float16)
    with torch._functorch.config.patch(donated_buffer=False):
        check(router, traced(router, dynamic=True), x)
    router, x = made(kind, 9, torch.float32)
    dtype = check(router, torch.autocast(device().type, torch.bfloat16)(router.forward), x)
    assert dtype == (torch.float32 if kind is SigmoidRouter else torch.bfloat16)


@KINDS
def test_a_second_derivative_reaches_the_weight(kind):
    def penalty(router, x):
        (grad,) = torch.autograd.grad(router(x)[2].square().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.float().square().sum(), router.weight)[0]

    router, x = made(kind, 9)
    found = penalty(router, x)
    close(found, penalty(router.float(), x.detach().float().requires_grad_()), 0.05, "second")


@pytest.mark.gpu
@KINDS
@pytest.mark.parametrize(("dtype", "hidden"), [(torch.bfloat16, 7168), (torch.float16, HIDDEN)])
@torch.no_grad()
def test_a_routers_bits_do_not_depend_on_the_batch(kind, dtype, hidden):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("promised only on Hopper")
    router, x = made(kind, 6000, dtype, hidden)
    whole = router(x, return_logits=True)
    close(whole[3], x.double() @ router.weight.double().T, 0.004, "logits")
    for count in 1, 33, 700:  # Each of the other tiles, with and without parts.
        part = router(x[5 : 5 + count], return_logits=True)
        assert all(torch.equal(a, b[5 : 5 + count]) for a, b in zip(part, whole, strict=True))


@KINDS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_tangent_passes_through_a_router(kind, dtype):
    router, x = made(kind, 9, dtype)
    x, tangent, weight = x.detach(), torch.randn_like(x), router.weight.detach().double()

    def by_definition(x):
        scores = (x @ weight.T).sigmoid() if kind is SigmoidRouter else (x @ weight.T).softmax(1)
        return scores / scores.sum(1, keepdim=True)

    expected = torch.func.jvp(by_definition, (x.double(),), (tangent.double(),))[1]
    for mode in torch.enable_grad, torch.no_grad:
        with mode(), dual_level():
            found = unpack_dual(router(make_dual(x, tangent))[2]).tangent
        close(found, expected, 0.02, "tangent")


@KINDS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("result", [1, 2, 3], ids=["weights", "probabilities", "logits"])
def test_a_routers_backward_pass_takes_a_batch_of_gradients_or_a_tangent(kind, dtype, result):
    router, x = made(kind, 9, dtype)
    out = router(x, return_logits=True)[result]
    backward = partial(torch.autograd.grad, out, (x, router.weight), retain_graph=True)
    directions = torch.stack([torch.randn_like(out) for _ in range(2)])
    in_turn = [torch.stack(grads) for grads in zip(*map(backward, directions), strict=True)]
    batched = backward(directions, is_grads_batched=True)
    with dual_level():  # The pass is linear, so its tangent is its result for the tangent.
        tangents = [unpack_dual(grad).tangent for grad in backward(make_dual(*directions))]
    for found, tangent, expected in zip(batched, tangents, in_turn, strict=True):
        close(found, expected.double(), 0.01, "batch")
        close(tangent, expected[1].double(), 0.01, "tangent")


@KINDS
@pytest.mark.parametrize("lead", [(), (2, 3), (0, 4)])
def test_tokens_may_have_any_leading_axes(kind, lead):
    router, x = made(kind, math.prod(lead))
    shaped = router(x.reshape(*lead, HIDDEN), return_logits=True)
    for found, flat in zip(shaped, router(x, return_logits=True), strict=True):
        assert torch.equal(found, flat.view(*lead, flat.shape[1]))
    on_meta = router.to("meta")(x.reshape(*lead, HIDDEN).to("meta"))
    assert [part.shape for part in on_meta] == [part.shape for part in shaped[:3]]
    with pytest.raises(ValueError, match=rf"x has shape \[2, 7\].*{HIDDEN}"):
        router(torch.zeros(2, 7))
