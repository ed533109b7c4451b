"""`fp8_gemms`: both passes in FP8, from weights of higher precision."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import dense_layer
from support.dense_layer import cheap_copies, check, close, device, inputs, make_layer, traced
from support.harness import arranged, poisoned
from support.models import small, texts
from support.waves import late, scheduled, stages_played

import moe_comm
from moe_comm.runtime.experts.fp8_training import TrainingArgs, TrainingStages

TOLERANCE = 0.1  # Each cast adds some 2.6%, and a gradient has up to nine behind it.
OPTIONS = {
    "plain": {"intermediate": 136},
    "cast-at-once": {"intermediate": 128},
    "idle-rank": {"experts": 2, "top_k": 2},
    "again": {"redispatch": True},
    "capacity": {"capacity": 3000},
    "replicas": {"redundant_experts": 5, "top_k": 4, "max_tokens": 600, "intermediate": 128},
}


def gradients(module, x, factor=1.0):
    x = x.clone().requires_grad_()
    wanted = [x, *(weight for weight in module.parameters() if weight.requires_grad)]
    return torch.autograd.grad(dense_layer.loss(module(x)) * factor, wanted)


def on_several_ranks(backend, options):
    with late(dist.get_rank() % 2 == 0):
        with arranged(backend) as settings:
            dtype = torch.bfloat16 if settings["device"] == "cuda" else torch.float32
            sizes = {"experts": 18, "top_k": 9, "max_tokens": 150, "dtype": dtype}
            layer = make_layer(fp8_gemms=True, **sizes | settings | options)
            xs = inputs(((400, 0, 140) * 4)[: dist.get_world_size()], 0, dtype)
            xs = [
                (x + xs[0][0] * ("redundant_experts" in options)).to(settings["device"]) for x in xs
            ]
            xs = [x[:150] if "capacity" in options else x for x in xs]
            layer(xs[0][:2])
        for seed, share in (0, 0), (1, 1), (2, 0.6):
            with scheduled(seed, share), cheap_copies(), poisoned():
                check(layer, layer, xs, TOLERANCE)


@pytest.mark.parametrize("name", OPTIONS)
def test_both_passes_with_and_without_waves(heap_backend, name, on_ranks):
    on_ranks(3, on_several_ranks, heap_backend, OPTIONS[name])


def test_each_pass_casts_the_weights_once():
    layer = make_layer(fp8_gemms=True)
    with stages_played() as stages:
        gradients(layer, inputs([30])[0])
    assert stages.count("cast_weights") == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_casting_within_the_activations_backward_pass_keeps_the_bits(dtype):
    """But for the router's gradient, whose terms are added in another order."""
    (x,) = inputs([700], 0, dtype)
    if x.is_cuda and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")

    def gradients_with(max_tokens):
        """Each number gets a dispatcher, and so launch plans, of its own."""
        layer = make_layer(fp8_gemms=True, intermediate=256, max_tokens=max_tokens, dtype=dtype)
        with mock.patch.object(TrainingStages, "_cast_columns", autospec=True) as casts:
            casts.side_effect = cast_columns
            return *torch.autograd.grad(layer(x), [*layer.parameters()], x), casts.call_count

    cast_columns = TrainingStages._cast_columns
    router, *experts, casts = gradients_with(701)
    with mock.patch.object(TrainingArgs, "casts_gradients", return_value=False):
        expected_router, *expected, separate_casts = gradients_with(702)
    assert (casts, separate_casts) == (2, 4)
    close(router, expected_router.double(), 0.01, "router")
    assert all(map(torch.equal, experts, expected))


def test_it_is_in_fp8_and_compiles():
    layer, xs = make_layer(fp8_gemms=True), inputs([30])
    check(layer, traced(layer), xs, TOLERANCE)
    for found, exact in zip(gradients(layer, xs[0]), gradients(make_layer(), xs[0]), strict=True):
        assert (found - exact).norm() > 0.02 * exact.norm()


@pytest.mark.parametrize("tokens", [5, 300])
def test_tiny_gradients_keep_their_precision(tokens):
    """A mean over a large batch makes them far smaller than any token."""
    layer, (x,) = make_layer(fp8_gemms=True, max_tokens=512), inputs([tokens])
    for tiny, usual in zip(gradients(layer, x, 2.0**-50), gradients(layer, x), strict=True):
        close(tiny * 2.0**50, usual.double(), 1e-6, "gradient")


@pytest.mark.gpu
@pytest.mark.parametrize("hidden, width", [(1152, 384), (272, 136)])
def test_large_batches_and_a_graph(hidden, width):
    sizes = {"hidden": hidden, "intermediate": width, "max_tokens": 4096, "dtype": torch.bfloat16}
    layer, x = make_layer(fp8_gemms=True, **sizes), torch.randn(3000, hidden).cuda().bfloat16()
    with poisoned():
        check(layer, layer, [x], TOLERANCE)
    layer = copy.deepcopy(layer)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        gradients(layer, x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        found = gradients(layer, x)
    x.neg_()
    graph.replay()
    assert all(map(torch.equal, found, gradients(copy.deepcopy(layer), x)))


def transformers_model(name):
    exact, cast = (moe_comm.parallelize(small(name), fp8_gemms=on) for on in (False, True))
    ids = texts()[dist.get_rank()]
    for model in exact, cast:
        model(ids, labels=ids).loss.backward()
    for (key, right), found in zip(exact.named_parameters(), cast.parameters(), strict=True):
        if ".experts." in key:
            close(dense_layer.whole(found.grad), dense_layer.whole(right.grad), 0.15, key)
            assert not torch.equal(found.grad.to_local(), right.grad.to_local())


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_parallelize_takes_the_keyword(name, on_ranks):
    on_ranks(2, transformers_model, name)


def losses(fp8_gemms):
    """Of a residual layer that learns to predict a noisy teacher's classes."""
    layer = make_layer(fp8_gemms=fp8_gemms, experts=4, max_tokens=128, device=device())
    teacher, found = make_layer(1, experts=4, max_tokens=128), []
    optimizer, generator = (
        torch.optim.AdamW(layer.parameters(), 3e-3),
        torch.Generator().manual_seed(0),
    )
    for _ in range(300):
        x = torch.randn(128, layer.hidden, generator=generator).to(device())
        with torch.no_grad():
            target = (2 * x + 20 * teacher(x)).softmax(1)
        with torch.autocast(x.device.type, torch.bfloat16):
            (loss := F.cross_entropy(8 * layer(x).float(), target)).backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return torch.tensor(found).view(-1, 20).mean(1)


def test_training_follows_the_loss_in_bfloat16():
    exact, cast = losses(False), losses(True)
    assert exact[-1] < 0.9 * exact[0]
    assert ((cast - exact).abs() < 0.01 * exact).all(), (exact, cast)


def test_experts_that_it_cannot_serve_are_refused():
    with pytest.raises(ValueError, match="fp8_gemms=True serves only SwiGLU experts"):
        moe_comm.MoELayer(64, None, 7, 3, experts=torch.nn.Identity(), fp8_gemms=True)
    with pytest.raises(ValueError, match="fp8_gemms='yes'"):
        make_layer(fp8_gemms="yes")
    (layer := make_layer(fp8_gemms=True)).experts.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="fp8_gemms=True cannot serve experts that have hooks"):
        layer(inputs([3])[0])
