"""Load counts, spare slots and rebalancing, against a dense model in one process."""

import copy
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import dense_layer
from support.dense_layer import EXPERTS, HIDDEN, close, device, inputs, loss, make_layer, whole
from support.models import RECENT, same_state, small, texts, with_lora
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import moe_comm
from moe_comm import expert_load, parallelize, rebalance
from moe_comm.cli.launcher.pool import RankPool
from moe_comm.nn.balance.slots import slots_of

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

    def train(self, seeds):
        moved = False
        for seed in seeds:
            self.backward(seed)
            if seed % 3 == 1:  # Gradients move too, and an optimizer follows without being named.
                rebalance(self.layer)
            self.step()
            if seed % 3 != 1:
                rebalance(self.layer, self.optimizer)
            moved |= slots_of(self.layer.experts).moved
        for name, value in state_of(self.layer).items():
            close(value, self.dense[name].detach(), 2e-4, name)
        return moved


def training(form, options):
    layer = make_layer(**options)
    call = {
        "eager": layer,
        "recomputed": lambda x: checkpoint(layer, x, use_reentrant=False),
        "compiled": torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True),
    }[form]
    run = Run(layer, call)
    moved = run.train(range(6))
    assert moved or options["redundant_experts"] > 1

    run.backward(0)
    asked = torch.cat([layer.router(x)[0] for x in skewed(0)]).flatten().cpu()
    load = expert_load(layer)[""]
    assert torch.equal(load.per_expert, asked.bincount(minlength=EXPERTS))
    assert load.per_rank.sum() == len(asked) and load.dropped == 0


@pytest.mark.parametrize("spares", [0, 1, 6])
@pytest.mark.parametrize("form", ["eager", "recomputed", "compiled"])
def test_training_with_rebalancing_follows_one_process(form, spares, on_ranks):
    on_ranks(3, training, form, {"redundant_experts": spares})


@pytest.mark.parametrize("options", [{"micro_batches": 2}, {"capacity": 200}], ids=str)
def test_spare_slots_with_other_options(options, on_ranks):
    on_ranks(3, training, "eager", {"redundant_experts": 3, **options})


@torch.no_grad()
def serving():
    model = nn.ModuleDict({"a": make_layer(0, 9, redundant_experts=6), "b": make_layer(1, 9)})
    x = skewed(0, (200, 200, 200))[dist.get_rank()]

    def run():
        return [layer(x) for layer in model.values()], expert_load(model)

    memory = weakref.ref(model["a"].experts.down_proj.to_local().untyped_storage())
    (outs, before), _ = run(), run()
    assert memory() is None  # The weights have moved to where the spare slots fit too.
    for layer, out in zip(model.values(), outs, strict=True):
        close(out, dense_layer.forward(state_of(layer), x.double()), 1e-4, "before")
    assert torch.equal(rebalance(model)["a"].per_rank, 2 * before["a"].per_rank)
    again, after = run()
    torch.testing.assert_close(again, outs)
    assert busiest(after["a"]) <= 1.05 < busiest(before["a"])
    assert busiest(after["b"]) <= busiest(before["b"])

    tables = [slots_of(layer.experts).table for layer in model.values()]
    rebalance(model)  # The same load moves nothing.
    assert tables == [slots_of(layer.experts).table for layer in model.values()]
    assert run()[1]["a"].per_expert.sum() == expert_load(model, reset=True)["a"].per_rank.sum()
    assert not expert_load(model)["a"].per_expert.any()

    # Replicas follow a change in place, a load, a cast and a copy.
    layer, expected = model["a"], outs[0].double()
    layer.experts.down_proj.mul_(2)
    close(layer(x), 2 * expected, 1e-4, "changed")
    layer.load_state_dict(state_of(make_layer(0, 9)))
    for same in layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        close(same(x), expected, 1e-4, "loaded or copied")
    close(layer.half().float()(x), expected, 0.05, "cast")
    with torch.inference_mode():
        close(layer(x), expected, 0.05, "inference")


def test_rebalancing_evens_the_load_and_keeps_the_outputs(on_ranks):
    on_ranks(3, serving)


@torch.no_grad()
def captured():
    layer = make_layer(redundant_experts=6, capacity=200, dtype=torch.bfloat16)
    x = skewed(0)[dist.get_rank()].bfloat16()
    expected = layer(x).double()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer(x)
    before = rebalance(layer)[""]
    graph.replay()
    graph.replay()
    close(out, expected, 0.01, "replayed")
    after = expert_load(layer)[""]
    assert torch.equal(after.per_expert, 2 * before.per_expert) and busiest(after) < busiest(before)


@pytest.mark.gpu
def test_a_graph_counts_and_follows_a_rebalance(on_ranks):
    on_ranks(3, captured)


class Scaled(nn.Module):
    """Experts with a buffer that they read, and one that they update."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.arange(1.0, EXPERTS + 1))
        self.register_buffer("offset", torch.arange(float(EXPERTS)))
        self.register_buffer("calls", torch.zeros(EXPERTS))

    def forward(self, tokens, counts):
        self.calls += 1
        return tokens * (self.weight + self.offset).repeat_interleave(counts)[:, None]


def own_experts(spares):
    torch.manual_seed(0)
    layer = moe_comm.MoELayer(HIDDEN, None, EXPERTS, 3, experts=Scaled(), redundant_experts=spares)
    for seed in range(4):
        x = skewed(seed)[dist.get_rank()]
        ids, weights, _ = layer.router(x)
        close(layer(x), x.double() * (weights * (2 * ids + 1)).sum(1, True), 1e-5, "output")
        rebalance(layer)
    held = slots_of(layer.experts).table.primaries[dist.get_rank()]
    assert (layer.experts.module.calls[[*held]] == 4).all()


@pytest.mark.parametrize("spares", [0, 3])
def test_the_buffers_of_own_experts_follow(spares, on_ranks):
    on_ranks(3, own_experts, spares)


def resumed(folder):
    tokens = *TOKENS, 9
    first = Run(make_layer(redundant_experts=1), tokens=tokens)
    assert first.train(range(3)) and slots_of(first.layer.experts).moved
    dcp.save(dict(enumerate(get_state_dict(first.layer, first.optimizer))), checkpoint_id=folder)
    for spares in 0, 4:
        second = Run(make_layer(1, redundant_experts=spares), tokens=tokens)
        second.train([8])  # It has another placement by then.
        state = dict(enumerate(get_state_dict(second.layer, second.optimizer)))
        dcp.load(state, checkpoint_id=folder)
        given = {"model_state_dict": state[0], "optim_state_dict": state[1]}
        set_state_dict(second.layer, second.optimizer, **given)
        second.dense, second.reference = copy.deepcopy((first.dense, first.reference))
        second.train([3, 5])


def test_a_checkpoint_loads_with_any_placement(cpu_ranks, tmp_path):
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
    Run(layer, model, (*TOKENS, 9), averages=True).train(range(4))
    assert max(map(max, filter(None, slots_of(layer.experts).table.spares))) >= 0


@pytest.mark.parametrize("form", ["ddp", "fsdp", "fsdp-2d"])
def test_data_parallelism(form, cpu_ranks):
    cpu_ranks.run(data_parallel, form, limit=120)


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
        loads = rebalance(model, optimizers[0])
        assert all(model.get_submodule(key).experts is not None for key in loads)
        assert {int(load.per_rank.sum()) for load in loads.values()} == {2 * (14 + 19)}
    same_state(model, reference.state_dict(), 1e-3)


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
    optimizer = adam(layer.parameters())
    optimizer.state[layer.experts.down_proj]["packed"] = torch.zeros(99)
    layer(skewed(0)[dist.get_rank()])
    with pytest.raises(ValueError, match="state 'packed'"):
        rebalance(layer, optimizer)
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
