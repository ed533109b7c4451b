"""Derivatives and tracers that moe_comm does not serve give an error, and never a wrong result."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from support.dense_layer import HIDDEN, cheap_copies, check, close, device, inputs, make_layer
from support.gradients import compare, through
from support.harness import dispatcher, oracle_for
from support.models import small, with_lora
from support.oracle import Case
from torch.autograd.forward_ad import dual_level, make_dual
from torch.fx.experimental.proxy_tensor import make_fx

import moe_comm
from moe_comm import MoECommError

FORMS = {
    "fused": {},
    "replicas": {"redundant_experts": 2, "max_tokens": 300},
    "hooked": {"micro_batches": 2},
}


def dual(value):
    return make_dual(value.detach(), torch.ones_like(value))


def refuses_a_tangent(function, value, name):
    for mode in torch.enable_grad, torch.no_grad:
        with mode(), dual_level(), pytest.raises(ValueError, match=f"{name} has a tangent"):
            function(dual(value))


@torch.no_grad()
def refuses_tracers(function, value, all_operators):
    if hasattr(torch.jit, "trace"):  # PyTorch 2.16 has none.
        with pytest.raises(MoECommError, match="trace cannot record"):
            torch.jit.trace(function, value)
    if not all_operators:
        with pytest.raises(MoECommError, match="make_fx cannot record"):
            make_fx(lambda given: function(given))(value)


def refuses_transforms(function, value, name, all_operators=False):
    refuses_a_tangent(function, value, name)
    for transformed in (
        partial(torch.func.grad(lambda given: function(given).sum()), value),
        partial(torch.func.jvp, function, (value,), (value,)),
        partial(torch.vmap(function), value[None]),
    ):
        with pytest.raises(MoECommError, match=r"under torch\.func"):
            transformed()
    refuses_tracers(function, value, all_operators)


def refuses_a_graph(loss, value):
    """The graph still gives the first derivative afterwards."""
    (expected,) = torch.autograd.grad(loss, value, retain_graph=True)
    with pytest.raises(MoECommError, match=r"create_graph=True.*no second derivative"):
        torch.autograd.grad(loss, value, create_graph=True)
    backward = partial(torch.autograd.grad, loss, value, retain_graph=True)
    refuses_a_tangent(backward, torch.ones_like(loss), "grad_output")
    with pytest.raises(MoECommError, match=r"batch of gradients.*vectorize=True"):
        backward(loss.new_ones(2), is_grads_batched=True)
    close(torch.autograd.grad(loss, value)[0], expected.double(), 1e-6, "first derivative")


@cheap_copies()
def in_a_layer(form):
    layer, xs = make_layer(**FORMS[form]), inputs([290, 9][: dist.get_world_size()])
    x = xs[dist.get_rank()].clone().requires_grad_()
    if form == "hooked":
        layer.experts.register_forward_hook(lambda *_: None)
    # With the residual, a second derivative would exist without the layer's part of it.
    for finish in torch.sin, torch.clone:
        refuses_a_graph(finish(x + layer(x)).sum(), x)

    counted = moe_comm.expert_load(layer)[""].per_expert
    refuses_transforms(layer, x.detach(), "x", all_operators=dist.get_world_size() == 1)
    assert torch.equal(moe_comm.expert_load(layer)[""].per_expert, counted)
    with torch.no_grad():
        expected = layer(x)
        with dual_level():
            close(layer(x), expected.double(), 1e-6, "with no tangent")
    check(layer, layer, xs)


@pytest.mark.parametrize(("ranks", "form"), [(1, "fused"), *((2, form) for form in FORMS)])
def test_a_layer_refuses_them_and_goes_on(ranks, form, on_ranks):
    on_ranks(ranks, in_a_layer, form)


@pytest.mark.parametrize(
    ("key", "name"), [("experts.down_proj", "down_proj"), ("router.weight", "topk_weights")]
)
def test_a_parameters_tangent_is_refused(key, name):
    layer, x = make_layer().requires_grad_(False), inputs([5])[0]
    with dual_level(), pytest.raises(ValueError, match=f"{name} has a tangent"):
        torch.func.functional_call(layer, {key: dual(layer.get_parameter(key))}, x)


def test_what_follows_the_last_layer_has_second_derivatives():
    layer, x = make_layer(), inputs([5])[0]
    head, y = torch.ones(HIDDEN, device=device(), requires_grad=True), layer(x)
    (grad,) = torch.autograd.grad((y @ head).square().sum(), head, create_graph=True)
    (second,) = torch.autograd.grad(grad.sum(), head)
    close(second, 2 * y.double().T @ y.double().sum(1), 1e-4, "second derivative")


@pytest.mark.parametrize("lora", [False, True])
def test_a_transformers_model_refuses_them(lora):
    model = moe_comm.parallelize(small("mixtral").to(device()))
    model = with_lora(model) if lora else model
    experts = next(m for name, m in model.named_modules() if name.endswith("mlp.experts"))
    x, weights = torch.randn(5, 32, device=device()), torch.rand(5, 2, device=device())
    ids = torch.rand(5, model.config.num_local_experts, device=device()).topk(2).indices
    refuses = refuses_a_tangent if lora else refuses_transforms  # PEFT fails under `torch.func`.
    refuses(lambda given: experts(given, ids, weights), x, "x")
    refuses_a_graph((x.requires_grad_() + experts(x, ids, weights)).sin().sum(), x)


def in_calls(backend, placement):
    case = Case((6, 19), dtype=torch.float32)
    with dispatcher(backend, case, placement=range(case.experts) if placement else None) as ep:
        oracle = oracle_for(ep, case)
        x, ids, weights = oracle.inputs()
        batch = ep.dispatch(x, ids, weights)
        for function, value, name in (
            (lambda x: ep.dispatch(x, ids, weights).tokens, x, "x"),
            (lambda x: ep.dispatch(x, plan=batch.plan).tokens, x, "x"),
            (lambda x: ep.dispatch_send(x.clone(), ids).wait().tokens, x, "x"),
            (lambda given: ep.dispatch(x, ids, given).tokens, weights, "topk_weights"),
            (lambda y: ep.combine(y, batch.plan), batch.tokens, "y"),
            (lambda y: ep.combine_async(y, batch.plan).wait(), batch.tokens, "y"),
            (lambda x: ep.dispatch_async(x, plan=batch.plan).wait().tokens, x, "x"),
        ):
            refuses_transforms(function, value, name)
        run, leaf = partial(through, ep, oracle, "expert"), x.clone().requires_grad_()
        refuses_a_graph(run(leaf, ids, weights).sum(), leaf)
        refuses_a_graph(ep.dispatch(leaf, ids, weights).tokens.sin().sum(), leaf)
        compare(oracle, run)


@pytest.mark.parametrize("placement", [False, True])
def test_dispatch_and_combine_refuse_them_and_go_on(fast_backend, placement, on_ranks):
    on_ranks(2, in_calls, fast_backend, placement)


def test_a_cast_keeps_second_derivatives_and_refuses_a_tangent():
    x = torch.randn(3, 128, device=device(), requires_grad=True)
    restore = partial(moe_comm.dequantize_fp8, *moe_comm.quantize_fp8(x), torch.float32)
    (grad,) = torch.autograd.grad((y := restore(source=x)).pow(3).sum(), x, create_graph=True)
    close(torch.autograd.grad(grad.sum(), x)[0], 6 * y.double(), 1e-6, "second derivative")
    refuses_a_tangent(lambda source: restore(source=source), x.detach(), "source")
    with pytest.raises(MoECommError, match="make_fx cannot record"):
        make_fx(lambda given: moe_comm.quantize_fp8(given))(x.detach())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_make_fx_records_a_pass_that_goes_through_operators(mode):
    layer, (first, second) = make_layer(), inputs([5, 5])
    expected = layer(second)
    with mode():
        graph = make_fx(layer)(first)
    assert "moe_comm.experts" in graph.code and "moe_comm.top_k" in graph.code
    close(graph(second), expected.double(), 1e-6, "output")
