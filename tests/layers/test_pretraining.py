"""The auxiliary losses, the bias update, the capacity factor and the scale of gradients."""

import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from support import dense_layer
from support.dense_layer import EXPERTS, HIDDEN, TOP_K, close, inputs, loss, make_layer, whole
from torch.utils.checkpoint import checkpoint

import moe_comm
from moe_comm.nn.balance import losses

TOKENS = 30, 2, 25
traced = partial(dense_layer.traced, dynamic=True)


@pytest.mark.parametrize("kind", [moe_comm.SoftmaxRouter, moe_comm.SigmoidRouter])
def test_z_loss(kind):
    layer, (x,) = make_layer(router=kind(HIDDEN, EXPERTS, TOP_K)), inputs([9])
    weight = layer.router.weight
    expected = (x.double() @ weight.double().T).exp().sum(1).log().square().mean()
    for run in layer, traced(layer):
        _, _, z = run(x, return_balance_loss=True, return_z_loss=True)
        close(z, expected, 1e-5, "z")
        grads = (
            torch.autograd.grad(value, weight, retain_graph=value is expected)[0]
            for value in (z, expected)
        )
        close(*grads, 1e-4, "gradient")
    assert layer(x[:0], return_z_loss=True)[1] == 0


def global_balance(form):
    layer, seen = make_layer(global_balance=True), []
    call = partial(traced(layer) if form == "compiled" else layer, return_balance_loss=True)
    call = partial(checkpoint, call, use_reentrant=False) if form == "recomputed" else call
    weight, optimizer = layer.router.weight, torch.optim.SGD(layer.parameters(), 0)
    for seed in range(4):
        xs = [x + inputs([1], 9 + seed)[0] for x in inputs(TOKENS, seed)]
        probabilities = (torch.cat(xs).double() @ weight.double().T).softmax(1)
        seen += probabilities.topk(TOP_K).indices.flatten().tolist()
        shares = weight.new_tensor([seen.count(e) / len(seen) for e in range(EXPERTS)])
        expected = EXPERTS * (shares * probabilities.mean(0)).sum()
        out, balance = call(xs[dist.get_rank()])
        (0 * out.sum() + balance).backward()
        for ours, theirs in (
            (balance.detach(), expected),
            (weight.grad, *torch.autograd.grad(expected, weight)),
        ):
            dist.all_reduce(mean := ours / 3)
            close(mean, theirs, 1e-4, seed)
        optimizer.zero_grad()
        if seed % 2:
            optimizer.step()
            seen.clear()


@pytest.mark.parametrize("form", ["eager", "recomputed", "compiled"])
def test_the_balance_loss_of_the_global_batch(form, on_ranks):
    on_ranks(3, global_balance, form)


def two_passes_first(reentrant):
    """Each pass must be recomputed with the shares that it had at first."""
    grads = []
    for wrap in (lambda f, x: f(x)), partial(checkpoint, use_reentrant=reentrant):
        layer = make_layer(global_balance=True)
        xs = [inputs(TOKENS, seed)[dist.get_rank()] + inputs([1], 9 + seed)[0] for seed in (0, 1)]
        call = partial(layer, return_balance_loss=True)
        for out, balance in [wrap(call, x.requires_grad_()) for x in xs]:
            (0 * out.sum() + balance).backward()
        grads.append(layer.router.weight.grad)
    close(grads[1], grads[0].double(), 1e-5, "router")


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_global_batch_with_two_passes_before_their_recomputation(reentrant, on_ranks):
    on_ranks(3, two_passes_first, reentrant)


@pytest.mark.parametrize("passes", [4, 5])
def test_more_waiting_passes_than_the_global_batch_remembers(passes, monkeypatch):
    monkeypatch.setattr(losses, "_PASSES", 4)
    call = partial(make_layer(global_balance=True), return_balance_loss=True)
    xs = [x.requires_grad_() for x in inputs([5] * passes)]
    total = sum(checkpoint(call, x, use_reentrant=False)[1] for x in xs)
    refusal = pytest.raises(moe_comm.MoECommError, match="remembers 4 checkpointed")
    with refusal if passes > 4 else nullcontext():
        total.backward()
        assert all(x.grad.any() for x in xs)


@torch.no_grad()
def bias_update():
    torch.manual_seed(0)
    layer = make_layer(router=moe_comm.SigmoidRouter(HIDDEN, EXPERTS, TOP_K))
    xs, loads = [x + inputs([1], 5)[0] for x in inputs(TOKENS)], []
    for _ in range(25):
        counts = layer.router(torch.cat(xs))[0].flatten().bincount(minlength=EXPERTS).float()
        expected = layer.router.bias + 0.01 * (counts.mean() - counts).sign()
        layer.train()(xs[dist.get_rank()])
        layer.eval()(-xs[dist.get_rank()])  # Evaluation does not count, nor does a reset matter.
        moe_comm.expert_load(layer, reset=True)
        moe_comm.update_router_bias(layer, 0.01)
        torch.testing.assert_close(layer.router.bias, expected)
        loads.append(counts.max() / counts.mean())
    assert loads[-1] < 1.25 < loads[0]
    with pytest.raises(ValueError, match="no router with a bias"):
        moe_comm.update_router_bias(make_layer())


def test_the_bias_update_evens_the_load(on_ranks):
    on_ranks(3, bias_update)


def dropping(compiled, spares):
    layer = make_layer(capacity_factor=0.8, redundant_experts=spares)
    x, dropped = inputs(TOKENS)[dist.get_rank()].requires_grad_(), 0
    ids, weights, _ = layer.router(x)
    experts = whole(layer.experts.gate_up_proj), whole(layer.experts.down_proj)
    expected, room = torch.zeros_like(x).double(), math.ceil(0.8 * ids.numel() / EXPERTS)
    for expert, matrices in enumerate(zip(*experts, strict=True)):
        pairs = sorted((ids == expert).nonzero().tolist(), key=lambda at: -weights[*at].item())
        dropped += len(pairs[room:])
        for token, slot in pairs[:room]:
            expected[token] += weights[token, slot] * dense_layer.mlp(x[token], *matrices)
    for _ in range(2):
        out = (traced(layer) if compiled else layer)(x)
        close(out, expected, 1e-4, "output")
        grads = (
            torch.autograd.grad(loss(y), x, retain_graph=y is expected)[0] for y in (out, expected)
        )
        close(*grads, 1e-4, "gradient")
        dist.all_reduce(total := torch.tensor(dropped))
        load = moe_comm.expert_load(layer, reset=True)[""]
        assert 0 < total == load.dropped and load.per_expert.sum() == TOP_K * sum(TOKENS)


@pytest.mark.parametrize("case", [(False, 0), (False, 3), (True, 0)], ids=str)
def test_a_capacity_factor_drops_the_lightest_and_counts_them(case, on_ranks):
    on_ranks(3, dropping, *case)


def summed():
    """Sequence parallelism: each rank has some of the tokens of one loss."""
    layer, xs = make_layer(average_gradients=False), inputs(TOKENS)
    state = {name: whole(p).double().requires_grad_() for name, p in layer.named_parameters()}
    loss(dense_layer.forward(state, torch.cat(xs).double())).backward()
    loss(layer(xs[dist.get_rank()])).backward()
    for name, parameter in layer.experts.named_parameters("experts"):
        close(whole(parameter.grad), state[name].grad, 1e-4, name)


def test_gradients_of_the_sum(on_ranks):
    on_ranks(3, summed)
