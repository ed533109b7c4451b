"""Load counts, spare slots and replicas, against a dense model in one process."""

import copy
import pickle
from types import MethodType
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import dense_layer
from support.dense_layer import (
    EXPERTS,
    HIDDEN,
    cheap_copies,
    close,
    device,
    inputs,
    loss,
    make_layer,
    whole,
)
from support.harness import arranged
from support.models import RECENT, same_state, small, texts, with_lora
from support.own_experts import Counting, Scaled
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import moe_comm
from moe_comm import MoECommError, expert_load, frozen_weights, parallelize, rebalance
from moe_comm.cli.launcher.pool import RankPool
from moe_comm.nn.balance import slots
from moe_comm.runtime import replicas

TOKENS = 30, 2, 25


@pytest.fixture(scope="module")
def cpu_ranks():
    """For collectives that gloo lacks for GPU tensors."""
    with RankPool(4, {"CUDA_VISIBLE_DEVICES": ""}) as pool:
        yield pool


def skewed(seed, tokens=TOKENS):
    """Tokens that lean one way, so that a few experts get most of them."""
    lean = 2 * inputs([1], 100 + seed)[0]
    return [x + lean for x in inputs(tokens, seed)]


def state_of(layer):
    return {name: whole(value).double() for name, value in layer.state_dict().items()}


def busiest(load):
    return float(load.per_rank.max() / load.per_rank.double().mean())


def adam(parameters):
    return torch.optim.AdamW(parameters, 3e-3, eps=1e-3, foreach=True)


class Run:
    """A layer in training, beside the dense model."""

    def __init__(self, layer, call=None, tokens=TOKENS, averages=False):
        call = layer if call is None else call
        self.layer, self.call, self.tokens, self.averages = layer, call, tokens, averages
        self.dense = {name: value.requires_grad_() for name, value in state_of(layer).items()}
        self.optimizer, self.reference = adam(layer.parameters()), adam(self.dense.values())

    def backward(self, seed):
        xs = skewed(seed, self.tokens)
        outs = [dense_layer.forward(self.dense, x.double()) for x in xs]
        (sum(map(loss, outs)) / len(xs)).backward()
        out = self.call(xs[dist.get_rank()].requires_grad_())
        close(out, outs[dist.get_rank()], 2e-4, f"output {seed}")
        loss(out).backward()

    def step(self):
        if not self.averages:
            dist.all_reduce(self.layer.router.weight.grad.div_(len(self.tokens)))
        for optimizer in self.optimizer, self.reference:
            optimizer.step()
            optimizer.zero_grad()

    @cheap_copies()
    def train(self, seeds):
        """Returns the busiest rank's load over the mean, as the worst of these steps."""
        worst = 0
        for seed in seeds:
            self.backward(seed)
            self.step()
            worst = max(worst, busiest(expert_load(self.layer, reset=True)[""]))
        for name, value in state_of(self.layer).items():
            close(value, self.dense[name].detach(), 2e-4, name)
        return worst


# With these, a layer that has a capacity exchanges its counts.
LARGE = {"max_tokens": 600, "capacity": 1400}
MANY = 200, 2, 250


def training(form, options):
    layer = make_layer(**options)
    call = {
        "eager": layer,
        "recomputed": lambda x: checkpoint(layer, x, use_reentrant=False),
        "reentrant": lambda x: checkpoint(layer, x, use_reentrant=True),
        "compiled": dense_layer.traced(layer, dynamic=True),
    }[form]
    run = Run(layer, call, MANY)
    worst, spares = run.train(range(3)), options["redundant_experts"]
    assert worst > 1.3 if spares == 0 else worst < 1.15 or spares < 3, worst

    run.backward(0)
    asked = torch.cat([layer.router(x)[0] for x in skewed(0, MANY)]).flatten().cpu()
    load = expert_load(layer)[""]
    assert torch.equal(load.per_expert, asked.bincount(minlength=EXPERTS))
    assert load.per_rank.sum() == len(asked) and load.dropped == 0


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("eager", {"redundant_experts": 0}),
        ("eager", {"redundant_experts": 1}),
        *((form, {"redundant_experts": 6}) for form in ("eager", "recomputed", "compiled")),
        *((form, {"redundant_experts": 4, **LARGE}) for form in ("eager", "compiled")),
        ("reentrant", {"redundant_experts": 3}),
        ("eager", {"redundant_experts": 6, "micro_batches": 2}),
        ("eager", {"redundant_experts": 6, "redispatch": True}),
    ],
    ids=lambda value: (
        "-".join(f"{k}{v}" for k, v in value.items()) if type(value) is dict else None
    ),
)
def test_each_batch_is_balanced_and_training_follows_one_process(form, options, on_ranks):
    on_ranks(3, training, form, {"max_tokens": 256} | options)


@cheap_copies()
def passes_in_any_order(backend, options):
    """Each pass has other replicas in the same slots, and two layers have the same weights."""
    with arranged(backend) as more:
        ranks, options = dist.get_world_size(), options | more
        tokens = (*MANY, 0, 40, 90)[:ranks]
        layer, tied = (make_layer(redundant_experts=ranks, **options) for _ in range(2))
        tied.router, tied.experts.down_proj = layer.router, layer.experts.down_proj
        tied.experts.gate_up_proj = layer.experts.gate_up_proj
        dense = {name: value.requires_grad_() for name, value in state_of(layer).items()}
        passes = []
        for seed, call in enumerate((layer, layer, tied)):
            xs = [x.double().requires_grad_() for x in skewed(seed, tokens)]
            sum(loss(dense_layer.forward(dense, x)) / ranks for x in xs).backward()
            x = xs[dist.get_rank()].detach().float().requires_grad_()
            passes.append((x, loss(call(x)), ranks * xs[dist.get_rank()].grad))
        for x, value, expected in passes:
            value.backward()
            close(x.grad, expected, 2e-4, "x")
        for name, value in layer.experts.named_parameters("experts"):
            close(whole(value.grad), dense[name].grad, 2e-4, name)

        out = layer(x)
        with torch.no_grad():
            layer.experts.down_proj.to_local().mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()
        moe_comm.close_layers()


@pytest.mark.parametrize("options", [{"max_tokens": 256}, LARGE], ids=["waits", "capacity"])
def test_forward_passes_before_their_backward_passes(small_backend, options, on_ranks):
    on_ranks(3, passes_in_any_order, small_backend, options)


@torch.no_grad()
def worth_a_copy():
    layer = make_layer(redundant_experts=3, max_tokens=256).eval()
    x = skewed(0, MANY)[dist.get_rank()]
    plain = make_layer(max_tokens=256)
    plain(x)
    for cost, used in (1, True), (1000, False):
        with (
            cheap_copies(cost),
            mock.patch.object(replicas, "fetching", wraps=replicas.fetching) as fetch,
        ):
            layer(x)
        rows = expert_load(layer, reset=True)[""].per_rank
        assert fetch.called == used != torch.equal(rows, expert_load(plain)[""].per_rank)


def test_no_replica_is_fetched_that_is_not_worth_its_copy(on_ranks):
    on_ranks(3, worth_a_copy)


def without_a_second_wait(backend, form):
    """Rank 2 has no experts. The second batch is not worth a replica."""
    with arranged(backend) as more, mock.patch.object(replicas, "choose", wraps=replicas.choose):
        layer = make_layer(experts=4, redundant_experts=3, max_tokens=256, **more)
        call = {
            "eager": layer,
            "recomputed": lambda x: checkpoint(layer, x, use_reentrant=False),
            "compiled": dense_layer.traced(layer, dynamic=True),
        }[form]
        for cost in 1, 1000:
            with cheap_copies(cost):
                dense_layer.check(layer, call, skewed(0, MANY))
            assert expert_load(layer, reset=True)[""].per_rank[2].bool() == (cost == 1)
        assert {made.args[-1] for made in replicas.choose.call_args_list} == {False}
        layer.eval()(skewed(0)[dist.get_rank()])
        assert replicas.choose.call_args.args[-1]
        moe_comm.close_layers()


@pytest.mark.parametrize("form", ["eager", "recomputed", "compiled"])
def test_in_training_the_host_does_not_wait_for_the_choice(fast_backend, form, on_ranks):
    on_ranks(3, without_a_second_wait, fast_backend, form)


@cheap_copies()
def like_layers():
    layers = [make_layer(seed, redundant_experts=3, max_tokens=256) for seed in range(3)]
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    for layer in layers:
        call = torch.compile(layer, backend=counter, fullgraph=True)
        dense_layer.check(layer, call, skewed(0, MANY))
    assert counter.frame_count == 1


def test_like_layers_with_spare_slots_compile_once(on_ranks):
    on_ranks(3, like_layers)


WRITES = (
    lambda p: p.mul_(2),
    lambda p: p.data.mul_(2),
    lambda p: torch._foreach_mul_([p], 2),
    lambda p: p.to_local().data.mul_(2),
)


@torch.no_grad()
@cheap_copies(1000)  # So that only kept replicas even the load.
def serving(options):
    model = nn.ModuleDict({"a": make_layer(0, 9, redundant_experts=6, **options)})
    model["b"], layer = make_layer(1, 9), model["a"]
    x, early = skewed(0, (200, 200, 200))[dist.get_rank()], layer.state_dict()

    def run():
        return [part(x) for part in model.values()], expert_load(model, reset=True)

    outs, before = run()
    for part, out in zip(model.values(), outs, strict=True):
        close(out, dense_layer.forward(state_of(part), x.double()), 1e-4, "before")
    layer(x)
    assert torch.equal(rebalance(model)["a"].per_rank, before["a"].per_rank)
    assert torch.equal(run()[1]["a"].per_rank, before["a"].per_rank)
    compiled = dense_layer.traced(layer)
    with frozen_weights(model), mock.patch.object(replicas, "fetch", side_effect=AssertionError):
        again, after = run()
        torch.testing.assert_close([*again, compiled(x)], [*outs, outs[0]])
        # With a capacity this is a decode call, whose tokens are split evenly among the replicas.
        most = 1.15 if layer.capacity else 1.05
        assert busiest(after["a"]) <= most < busiest(before["a"]), (before, after)
        assert torch.equal(expert_load(model)["a"].per_rank, after["a"].per_rank)

    expected = outs[0].double()
    for write in *WRITES, lambda _: early["experts.down_proj"].mul_(2):
        write(layer.experts.down_proj)
        close(compiled(x), expected := 2 * expected, 1e-4, "changed")
        with frozen_weights(model):
            close(layer(x), expected, 1e-4, "changed, and frozen again")
    with frozen_weights(model):
        layer.load_state_dict(state_of(make_layer(0, 9)))
        close(layer(x), expected := outs[0].double(), 1e-4, "loaded")
        with torch.enable_grad(), cheap_copies():  # This pass takes the spare slots.
            layer(-x).sum().backward()
        close(layer(x), expected, 1e-4, "after a pass with gradients")
        with pytest.raises(MoECommError, match="down_proj was replaced within frozen_weights"):
            torch.func.functional_call(layer, {"experts.down_proj": early["experts.down_proj"]}, x)
    for same in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), layer.half().float():
        with frozen_weights(same), torch.inference_mode():
            close(same(x), expected, 0.05, "copied or cast")


@pytest.mark.parametrize("options", [{}, {"capacity": 1800}], ids=["waits", "capacity"])
def test_frozen_weights_keep_the_replicas_that_rebalance_chose(options, on_ranks):
    on_ranks(3, serving, {"max_tokens": 200} | options)


def captured(run):
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = run()
    return graph, out


@torch.no_grad()
def decoding_in_a_graph():
    layer = make_layer(redundant_experts=6, capacity=200, dtype=torch.bfloat16)
    x = skewed(0)[dist.get_rank()].bfloat16()
    expected = layer(x).double()
    with frozen_weights(layer):
        graph, out = captured(lambda: layer(x))
        before = rebalance(layer)[""]
        graph.replay()
        close(out, expected, 0.01, "replayed")
        assert busiest(expert_load(layer)[""]) < busiest(before)
    for write in WRITES:
        write(layer.experts.down_proj)
        graph.replay()
        close(out, expected := 2 * expected, 0.01, "changed")
    expert_load(layer, reset=True)
    with frozen_weights(layer):
        graph.replay()
    close(out, expected, 0.01, "frozen again")
    assert busiest(expert_load(layer)[""]) < busiest(before)


@cheap_copies()
def training_in_a_graph():
    layer, rank = make_layer(redundant_experts=6, **LARGE), dist.get_rank()
    x = skewed(0, MANY)[rank]

    def both_passes():
        return torch.autograd.grad(loss(layer(x)), [*layer.experts.parameters()])

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        both_passes()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        grads = both_passes()
    for seed in 1, 2:
        with torch.no_grad():
            layer.experts.down_proj.data.mul_(2)
        x.copy_((xs := skewed(seed, MANY))[rank])
        dense = {name: value.requires_grad_() for name, value in state_of(layer).items()}
        sum(loss(dense_layer.forward(dense, part.double())) / 3 for part in xs).backward()
        expert_load(layer, reset=True)
        graph.replay()
        for (name, _), grad in zip(layer.experts.named_parameters("experts"), grads, strict=True):
            close(whole(grad), dense[name].grad, 2e-4, name)
        assert busiest(expert_load(layer)[""]) < 1.15


@pytest.mark.gpu
@pytest.mark.parametrize("work", [decoding_in_a_graph, training_in_a_graph])
def test_a_graph_is_balanced_and_uses_the_weights_as_they_are(work, on_ranks):
    on_ranks(3, work)


def one_graph(self, tokens, counts):
    rows = torch.arange(tokens.shape[0], device=tokens.device)
    experts = torch.bucketize(rows, counts.cumsum(0), right=True).clamp(max=len(counts) - 1)
    return tokens * (self.weight + self.offset)[experts, None]


@cheap_copies()
def own_experts(folder):
    def make(kind, spares):
        torch.manual_seed(0)
        options = {"experts": kind(EXPERTS), "redundant_experts": spares}
        return moe_comm.MoELayer(HIDDEN, None, EXPERTS, 3, **options)

    dcp.save(make(Scaled, 0).state_dict(), checkpoint_id=folder)
    layer, x = make(Scaled, 4), skewed(0, (*MANY, 9))[dist.get_rank()]
    layer.experts.module.offset.zero_()
    dcp.load(layer.state_dict(), checkpoint_id=folder)  # A rank reads only its own rows.
    ids, weights, _ = layer.router(x)
    expected = x.double() * (weights * (2 * ids + 1)).sum(1, True)
    close(layer(x), expected, 1e-5, "chosen by the batch")
    assert busiest(rebalance(layer)[""]) < 1.2
    with frozen_weights(layer), torch.no_grad():
        close(layer(x), expected, 1e-5, "kept")
    layer.experts.module.forward = MethodType(one_graph, layer.experts.module)
    compiled = dense_layer.traced(layer, fullgraph=torch.__version__ >= "2.13")
    with mock.patch.object(slots, "_warn_once") as warn:
        close(compiled(x), expected, 1e-5, "compiled")
        assert "no replicas" in str(warn.call_args) and "per-expert buffers" in str(warn.call_args)
        masking = make_layer(redundant_experts=4, mask_silent_ranks=True)
        dense_layer.check(masking, masking, skewed(0, (*TOKENS, 9)))
        assert "mask_silent_ranks is set" in str(warn.call_args)
    for mode in torch.enable_grad, torch.inference_mode:
        with mode(), pytest.raises(MoECommError, match=r"changes seen.* redundant_experts"):
            make(Counting, 4)(x)


def test_replicas_read_buffers_and_may_not_change_them(cpu_ranks, tmp_path):
    cpu_ranks.run(own_experts, tmp_path, limit=120)


def resumed(folder):
    tokens = *TOKENS, 9
    first = Run(make_layer(redundant_experts=1), tokens=tokens)
    first.train(range(3))
    dcp.save(dict(enumerate(get_state_dict(first.layer, first.optimizer))), checkpoint_id=folder)
    for spares in 0, 4:
        second = Run(make_layer(1, redundant_experts=spares), tokens=tokens)
        second.train([8])
        state = dict(enumerate(get_state_dict(second.layer, second.optimizer)))
        dcp.load(state, checkpoint_id=folder)
        given = {"model_state_dict": state[0], "optim_state_dict": state[1]}
        set_state_dict(second.layer, second.optimizer, **given)
        second.dense, second.reference = copy.deepcopy((first.dense, first.reference))
        second.train([3, 5])


def test_a_checkpoint_loads_with_any_spare_slots(cpu_ranks, tmp_path):
    cpu_ranks.run(resumed, tmp_path, limit=120)


def data_parallel(form):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ep"))
    group = None if form == "fsdp" else mesh["ep"]
    model = layer = make_layer(experts=8, group=group, redundant_experts=2)
    if form == "ddp":
        model = moe_comm.data_parallel(layer, mesh.get_group("dp"))
    else:
        if form == "fsdp-2d":
            fully_shard(layer.experts, mesh=mesh["dp"])
        fully_shard(layer, mesh=mesh._flatten())
    with mock.patch.object(replicas, "fetching", wraps=replicas.fetching) as fetch:
        Run(layer, model, (*TOKENS, 9), averages=True).train(range(4))
    assert fetch.called


@pytest.mark.parametrize("form", ["ddp", "fsdp", "fsdp-2d"])
def test_data_parallelism(form, cpu_ranks):
    cpu_ranks.run(data_parallel, form, limit=120)


@cheap_copies()
def in_transformers(name, implementation, spares, lora=False):
    reference, rank = small(name).to(device()), dist.get_rank()
    options = {"experts_implementation": implementation, "redundant_experts": spares}
    model = parallelize(copy.deepcopy(reference), max_tokens=16, **options)
    if lora:
        model, reference = with_lora(model), with_lora(reference)
    optimizers = [torch.optim.SGD(net.parameters(), 0.05, 0.9) for net in (model, reference)]
    for step in range(3):
        batches = [(ids + step) % (4 + 9 * step) for ids in texts()]
        ours, theirs = model(batches[rank], labels=batches[rank]).loss, []
        theirs += (reference(ids, labels=ids).loss for ids in batches)
        close(ours, theirs[rank].double(), 1e-4, f"loss {step}")
        (ours + sum(theirs) / 2).backward()
        for parameter in model.parameters():
            if parameter.grad is not None and type(parameter) is nn.Parameter:
                dist.all_reduce(parameter.grad.div_(2))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        loads = rebalance(model, optimizers[0]) if spares else expert_load(model, reset=True)
        assert all(model.get_submodule(key).experts is not None for key in loads)
        assert {int(load.per_rank.sum()) for load in loads.values()} == {2 * (14 + 19)}
    same_state(model, reference.state_dict(), 1e-3)
    prompt, options = batches[rank][:1], {"max_new_tokens": 2 + rank, "do_sample": False}
    assert torch.equal(*(net.generate(prompt, **options) for net in (model, reference)))


@pytest.mark.parametrize(
    "case",
    [
        ("qwen3_moe", None, 0),
        ("mixtral", "grouped_mm", 2),
        ("gpt_oss", None, 2),
        ("qwen3_moe", None, 2, True),
        *[("ergo", None, 1)] * RECENT,
    ],
    ids=str,
)
def test_transformers_models(case, on_ranks):
    on_ranks(2, in_transformers, *case)


def refusals():
    for name, value in ("redundant_experts", -1), ("redundant_experts", 99), ("capacity_factor", 0):
        with pytest.raises(ValueError, match=f"{name}={value} is out of range"):
            make_layer(**{name: value})
    with pytest.raises(ValueError, match="model has no sharded experts"):
        expert_load(nn.Linear(1, 1))
    with pytest.raises(ValueError, match="other layers or placements on some ranks"):
        rebalance(nn.ModuleDict({f"stage{dist.get_rank()}": make_layer()}))
    layer = make_layer()
    with pytest.raises(TypeError, match="optimizer is a str"):
        rebalance(layer, "adam")
    layer(skewed(0)[dist.get_rank()])
    with pytest.raises(ValueError, match=r"no spare slots.* redundant_experts=3"):
        rebalance(layer)
    assert expert_load(layer)[""].per_expert.sum() == 3 * sum(TOKENS)


def test_bad_arguments(on_ranks):
    on_ranks(3, refusals)


def test_the_picture():
    load = moe_comm.ExpertLoad(torch.ones(4).long(), torch.tensor([3, 1]), 0)
    figure = moe_comm.plot_load({"a": load}, {"a": load._replace(per_rank=torch.tensor([2, 2]))})
    drawn = [axes.images[0].get_array().tolist() for axes in figure.axes[:2]]
    assert drawn == [[[1.5, 0.5]], [[1, 1]]]
    with pytest.raises(TypeError, match="Pass a result of expert_load"):
        moe_comm.plot_load(load)
