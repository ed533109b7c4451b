"""Dispatch, the built-in experts and combine as one operator."""

import copy
from functools import partial
from itertools import combinations
from unittest import mock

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
    whole,
)
from support.harness import arranged
from support.models import small
from support.waves import stages_played
from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import moe_comm
from moe_comm import FP8Options, SigmoidRouter, SoftmaxRouter
from moe_comm.formats.experts import Activated, Activation
from moe_comm.nn.layer import _report_callback
from moe_comm.runtime.dispatch import DispatchStages
from moe_comm.runtime.experts.gemm import choose_gemm, prefers_torch
from moe_comm.runtime.experts.stages import ExpertStages
from moe_comm.utils.device import DeviceLimits

TOKENS = 9, 0, 20


def gradients(layer, x):
    wanted = [value for value in (x, *layer.parameters()) if value.requires_grad]
    return [*map(dense_layer.whole, torch.autograd.grad(layer(x).sin().sum(), wanted))]


def shapes_kept(layer, x):
    """Of the matrices that a forward pass keeps with a row for each token, or for each slot."""
    kept, layer.router = [], layer.router.requires_grad_(False)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        layer(x)
    rows = len(x), len(x) * layer.top_k
    return sorted((*t.shape, t.itemsize) for t in kept if t.dim() == 2 and len(t) in rows)


def test_only_each_token_and_the_first_gemms_output_are_kept():
    x, pre_activation = inputs([10])[0], (10 * TOP_K, 2 * 24, 4)
    assert shapes_kept(make_layer(intermediate=24), x) == [(10, HIDDEN, 4), pre_activation]
    assert shapes_kept(make_layer(intermediate=24, top_k=1), x) == [(10, 48, 4), (10, HIDDEN, 4)]
    quantised = shapes_kept(make_layer(intermediate=24, fp8=True), x)
    assert quantised == [(10, 1, 4), (10, HIDDEN, 1), pre_activation]
    layer = make_layer(intermediate=24)
    layer.experts.gate_up_proj.requires_grad_(False)
    assert shapes_kept(layer, x) == [pre_activation]


def kept_once(backend, options):
    """Each token has several rows on each rank, and the largest batch takes three rounds."""
    with arranged(backend) as settings:
        layer = make_layer(experts=18, top_k=16, **settings | options)
        layer(inputs([2])[0].to(settings["device"]))
    sizes = (30, 0, 20 if "capacity" in options else 70, 1, 9, 4)[: dist.get_world_size()]
    xs = [x.to(settings["device"]) for x in inputs(sizes)]
    tolerance = 0.08 if "fp8" in options else 0.1 if "fp8_gemms" in options else 0.002
    with stages_played() as stages:
        check(layer, layer, xs, tolerance)
    # Our GEMMs gather their rows, unless those have to be dequantised first.
    on_torch = "fp8_gemms" not in options and prefers_torch(DeviceLimits.of(xs[0].device).arch, 4)
    copies = "fp8" in options or on_torch
    assert ("expand" in stages) == copies
    assert ("keep" in stages) == copies or "capacity" in options


@pytest.mark.parametrize(
    "options",
    [{}, {"fp8": True}, {"capacity": 700}, {"fp8_gemms": True}],
    ids=["plain", "fp8", "capacity", "fp8_gemms"],
)
def test_tokens_are_kept_once_on_several_ranks(small_backend, options, on_ranks):
    on_ranks(3, kept_once, small_backend, options)


def gathered(backend, options):
    """The sizes are those of the large tiles, and not of a decode."""
    with arranged(backend) as settings:
        sizes = {"experts": 3, "max_tokens": 640, "dtype": torch.bfloat16, "intermediate": 136}
        layer = make_layer(**settings | sizes | options)
        xs = [x.to(settings["device"]) for x in inputs((600, 0, 520), dtype=torch.bfloat16)]
        layer(xs[0])
    check(layer, layer, xs[: dist.get_world_size()], 0.03)


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, {}),
        (1, {"capacity": 1900, "redispatch": True}),
        (3, {"max_tokens": 256}),
        (3, {"redispatch": True}),
        (2, {"capacity": 2600}),
    ],
    ids=["alone", "alone-again", "rounds", "again", "capacity"],
)
def test_the_gemms_gather_their_rows(fast_backend, ranks, options, on_ranks):
    on_ranks(ranks, gathered, fast_backend, options)


@pytest.mark.parametrize(
    "options", [{}, {"fp8": True}, {"fp8_gemms": True}, {"redispatch": True}, {"top_k": 1}], ids=str
)
@pytest.mark.parametrize(("dtype", "tokens"), [(torch.float32, 20), (torch.bfloat16, 700)])
def test_a_lone_rank_sends_no_messages_and_has_the_same_bits(dtype, tokens, options):
    """Only a capacity that could overflow needs a dispatch. The padding keeps this one from it."""
    x = inputs([2 * tokens], dtype=dtype)[0][::2].requires_grad_()
    mask, slots = (
        torch.arange(tokens, device=x.device) % 7 > 0,
        tokens * options.get("top_k", TOP_K),
    )

    def results(**sizes):
        layer = make_layer(dtype=dtype, **options | sizes)
        with torch.no_grad():
            found = [layer(x, mask=mask)]
        out = layer(x, mask=mask)
        found += out, *torch.autograd.grad(out, [x, *layer.parameters()], x.detach())
        ids = layer.router(x)[0][mask]
        load = moe_comm.expert_load(layer)[""]
        assert load.per_expert.tolist() == (2 * ids.flatten().bincount(minlength=EXPERTS)).tolist()
        assert load.per_rank.tolist() == [2 * ids.numel()] and not load.dropped
        moe_comm.close_layers()
        return found

    expected = results(max_tokens=tokens, capacity=slots - 1)
    with mock.patch.object(DispatchStages, "__init__", side_effect=AssertionError):
        for sizes in {"max_tokens": 8}, {"max_tokens": 999}, {"max_tokens": 999, "capacity": slots}:
            same = [*map(torch.equal, results(**sizes), expected)]
            assert all(same), (sizes, same)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_lone_rank_counts_a_recomputed_pass_once(compiled):
    layer, x = make_layer(), inputs([9])[0].requires_grad_()
    run = partial(checkpoint, layer, use_reentrant=False)
    (dense_layer.traced(lambda x: run(x)) if compiled else run)(x).sum().backward()
    assert moe_comm.expert_load(layer)[""].per_expert.sum() == 9 * TOP_K


def test_a_lone_rank_takes_no_tokens_and_reports_bad_ids():
    layer, (x,) = make_layer(), inputs([1])
    assert layer(x[:0]).shape == (0, HIDDEN)
    layer.router.forward = lambda x: (torch.full((1, TOP_K), 99).to(x.device), x[:, :TOP_K])
    assert not layer(x).any()
    with pytest.raises(ValueError, match=r"topk_idx\[0, .\] was 99"):
        layer.check()


def test_saved_tensors_may_come_back_in_other_memory():
    def shifted(saved):
        if saved.dim() != 2:
            return saved
        return saved.new_empty(len(saved), saved.shape[1] + 1)[:, 1:].copy_(saved)

    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, shifted):
        check(layer := make_layer(), layer, inputs([10]))


def planned(backend, options):
    with arranged(backend) as settings:
        layer = make_layer(**settings | options)
        layer(inputs(TOKENS)[0].to(layer.router.weight.device))
    xs = [[x.to(settings["device"]) for x in inputs(sizes)] for sizes in ((30, 5, 70), (31, 6, 69))]
    check(layer, layer, xs[0], 0.08 if "fp8" in options else 1e-4)
    with mock.patch.object(ExpertStages, "__init__", side_effect=AssertionError("not planned")):
        check(layer, layer, xs[1], 0.08 if "fp8" in options else 1e-4)


@pytest.mark.parametrize(
    "options", [{}, {"fp8": True}, {"redispatch": True}], ids=["plain", "fp8", "again"]
)
def test_both_passes_play_from_launch_plans(fast_backend, options, on_ranks):
    on_ranks(3, planned, fast_backend, options)


def same_bits(options):
    x = inputs(TOKENS)[dist.get_rank()].requires_grad_()
    expected = gradients(layer := make_layer(**options), x)
    for other in layer, make_layer(**options, redispatch=True):
        assert all(map(torch.equal, gradients(other, x), expected))
    loss = layer(x).sin().sum()
    for again in True, False:
        assert torch.equal(torch.autograd.grad(loss, x, retain_graph=again)[0], expected[0])


@pytest.mark.parametrize(
    "options",
    # With top-1 the kept tokens are as many as the rows, but in another order.
    [{}, {"fp8": True, "micro_batches": 2}, {"top_k": 1}],
    ids=["plain", "fp8", "top-1"],
)
def test_repeating_and_dispatching_again_give_the_same_bits(options, on_ranks):
    on_ranks(3, same_bits, options)


def frozen():
    layer, x = make_layer(redispatch=True), inputs(TOKENS)[dist.get_rank()].requires_grad_()
    expected, values = gradients(layer, x), [x, *layer.parameters()]
    for trained in *combinations(range(4), 1), (0, 3), (1, 2):
        for number, value in enumerate(values):
            value.requires_grad_(number in trained)
        assert all(map(torch.equal, gradients(layer, x), [expected[n] for n in trained]))


def test_any_input_may_be_frozen(on_ranks):
    on_ranks(3, frozen)


def test_tokens_that_change_before_they_are_dispatched_again_are_noticed():
    layer, x = make_layer(redispatch=True), inputs([9])[0]
    layer.router.requires_grad_(False)
    out = layer(x)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_layer_that_takes_anothers_experts_keeps_its_own_options():
    first, second = make_layer(), make_layer(max_tokens=4, capacity=3)
    second.experts = first.experts
    with pytest.raises(ValueError, match="above max_tokens=4"):
        second(inputs([9])[0])
    second(inputs([4])[0])
    with pytest.raises(moe_comm.CapacityError):
        second.check()


def test_hooks_on_the_experts_see_each_batch(caplog):
    _report_callback.cache_clear()
    layer, xs, seen = make_layer(), inputs([9]), []
    layer.experts.register_forward_hook(
        lambda _, given, y: seen.append((int(given[1].sum()), len(y)))
    )
    check(layer, layer, xs)
    assert seen == [(9 * TOP_K, 9 * TOP_K)]
    assert caplog.text.count("hooks or a wrapper") == 1
    layer.redispatch = True
    with pytest.raises(ValueError, match="redispatch=True cannot serve experts that have hooks"):
        layer(xs[0])


def test_selective_checkpointing_sees_the_operator():
    seen = []

    def policy(_, operator, *args, **kwargs):
        seen.append(str(operator))
        return CheckpointPolicy.PREFER_RECOMPUTE

    layer, contexts = make_layer(), partial(create_selective_checkpoint_contexts, policy)
    check(layer, partial(checkpoint, layer, use_reentrant=False, context_fn=contexts), inputs([9]))
    assert "moe_comm.experts_forward.default" in seen


class OnFP8(nn.Module):
    def __init__(self, like):
        super().__init__()
        self.gate_up_proj, self.down_proj = (
            nn.Parameter(dense_layer.whole(p)) for p in like.experts.parameters()
        )

    def forward(self, tokens, counts, scales, source):
        assert tokens.dtype == torch.float8_e4m3fn and scales.dtype == torch.int32
        rows = moe_comm.dequantize_fp8(tokens, scales, torch.float32, source=source)
        parts = zip(rows.split(counts.tolist()), self.gate_up_proj, self.down_proj, strict=True)
        return torch.cat([dense_layer.mlp(*part) for part in parts])


def experts_on_fp8():
    built_in = make_layer(fp8=(fp8 := FP8Options(scale="ue8m0", column_major=True)))
    layer = moe_comm.MoELayer(
        HIDDEN, None, 7, TOP_K, experts=OnFP8(built_in), fp8=fp8, dequantize=False
    )
    layer.router = built_in.router
    check(layer, layer, xs := inputs(TOKENS), 0.08)
    close(layer(xs[dist.get_rank()]), built_in(xs[dist.get_rank()]).double(), 1e-5, "output")


def test_a_users_experts_take_fp8_rows(on_ranks):
    on_ranks(3, experts_on_fp8)


def model_in_one_operator(name):
    reference = small(name).to(device())
    model = moe_comm.parallelize(copy.deepcopy(reference), redispatch=True)
    ours, theirs = (net.model.layers[0].mlp.experts for net in (model, reference))
    for experts in ours, theirs:
        experts.limit = 0.5  # So that GPT-OSS's clamps cut.
    x, weights = torch.randn(12, 32, device=device()), torch.rand(12, 2, device=device())
    ids = torch.rand(12, 8, device=device()).topk(2).indices
    given = x.requires_grad_(), weights.requires_grad_()
    traced = set()

    def compiler(graph, examples):
        traced.update(str(node.target) for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    for run in ours, torch.compile(ours, backend=compiler, fullgraph=True, dynamic=True):
        out, expected = run(x, ids, weights), theirs(x, ids, weights)
        close(out, expected.double(), 1e-5, "output")
        actual = torch.autograd.grad(out.sin().sum(), [*given, *ours.parameters()])
        wanted = torch.autograd.grad(expected.sin().sum(), [*given, *theirs.parameters()])
        for number, (found, right) in enumerate(zip(actual, wanted, strict=True)):
            close(dense_layer.whole(found), right.double(), 1e-4, number)
    assert "moe_comm.experts.default" in traced


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_transformers_experts_use_it(name, on_ranks):
    on_ranks(2, model_in_one_operator, name)


def test_a_large_batch_of_transposed_swiglu_experts():
    x, weight = (torch.randn(size, device=device()) for size in ((200, 8), (2, 8, 16)))
    gemm, ends = (
        choose_gemm(x.dtype, x.device, 2, 200),
        torch.tensor([0, 200], dtype=torch.int32, device=device()),
    )
    assert not gemm.fuses(weight, Activation())
    activated = Activated(Activation(), x.new_empty(200, 8))
    gemm.gated(x, weight, None, ends, x.new_empty(200, 16), activated)
    gate, up = (x.double() @ weight[1].double()).chunk(2, 1)
    close(activated.out, gate * gate.sigmoid() * up, 1e-5, "activation")


def test_other_activations_stay_the_models_own():
    reference = small("qwen3_moe", hidden_act="gelu").to(device())
    with pytest.raises(ValueError, match="redispatch=True serves SwiGLU and GPT-OSS"):
        moe_comm.parallelize(copy.deepcopy(reference), redispatch=True)
    model, ids = moe_comm.parallelize(copy.deepcopy(reference)), torch.arange(9)[None].to(device())
    close(model(ids).logits, reference(ids).logits.double(), 1e-4, "logits")


@pytest.mark.parametrize("kind", [SoftmaxRouter, SigmoidRouter])
def test_a_router_has_second_derivatives_and_suits_torch_func(kind):
    router, x = kind(HIDDEN, 8, 2).to(device()), inputs([5])[0]

    def loss(x):
        return router(x)[1][:, 0].square().sum()

    def by_definition(x):
        logits = x @ router.weight.double().T
        best = (logits.sigmoid() if kind is SigmoidRouter else logits.softmax(1)).topk(2).values
        return (best[:, 0] / best.sum(1)).square().sum()

    close(torch.func.grad(loss)(x), torch.func.grad(by_definition)(x.double()), 1e-4, "first")
    second = torch.autograd.functional.vhp(by_definition, x.double(), x.double())[1]
    close(torch.autograd.functional.vhp(loss, x, x)[1], second, 1e-4, "second")


def large(options):
    layer = make_layer(dtype=torch.bfloat16, max_tokens=1024, intermediate=5 * WIDTH, **options)
    xs = inputs((900, 0, 1024), dtype=torch.bfloat16)
    check(layer, layer, xs, 0.03)
    torch._dynamo.reset()
    check(layer, torch.compile(layer, backend="aot_eager", fullgraph=True), xs, 0.03)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [{}, {"capacity": 9000}, {"num_sms": 8, "redispatch": True}, {"micro_batches": 2}],
    ids=["plain", "capacity", "overlap", "halves"],
)
def test_large_batches(options, on_ranks):
    on_ranks(3, large, options)


def in_a_graph(dtype, halves):
    layer = make_layer(dtype=dtype, capacity=96, micro_batches=1 + halves)
    x, graph = inputs((2, 0, 5), 0, dtype)[dist.get_rank()], torch.cuda.CUDAGraph()
    with torch.no_grad():
        layer(x)
        with torch.cuda.graph(graph):
            out = layer(x)
        for seed in 1, 2:
            x.copy_(inputs((2, 0, 5), seed, dtype)[dist.get_rank()])
            graph.replay()
            state = {name: dense_layer.whole(p).double() for name, p in layer.named_parameters()}
            close(out, dense_layer.forward(state, x.double(), layer.router(x)[0]), 0.01, "output")


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "halves"), [(torch.float16, False), (torch.float32, True)])
def test_any_dtype_decodes_in_a_graph(dtype, halves, on_ranks):
    on_ranks(3, in_a_graph, dtype, halves)


@pytest.mark.gpu
@pytest.mark.parametrize("experts", [1023, 1024, 4096])
def test_more_experts_than_pytorchs_grouped_gemm_takes(experts):
    layer = make_layer(experts=experts, dtype=torch.bfloat16)
    x = inputs([33 * experts], dtype=torch.bfloat16)[0].requires_grad_()
    layer(x).float().square().sum().backward()
    ids, weights, _ = layer.router(x)
    for expert in 0, experts - 1:  # Only an expert's own tokens reach its gradients.
        token = (ids == expert).any(1)
        state = [whole(p).double().requires_grad_() for p in layer.experts.parameters()]
        gate, up = torch.einsum("th,tkih->tki", x[token].double(), state[0][ids[token]]).chunk(2, 2)
        rows = torch.einsum("tki,tkhi->tkh", gate * gate.sigmoid() * up, state[1][ids[token]])
        (rows * weights[token, :, None].detach()).sum(1).square().sum().backward()
        for own, dense in zip(layer.experts.parameters(), state, strict=True):
            close(own.grad[expert], dense.grad[expert], 0.03, "gradient")
