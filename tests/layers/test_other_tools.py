"""PyTorch's own tools on sharded experts give one process's result, or an error with a remedy."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import dense_layer
from support.dense_layer import EXPERTS, HIDDEN, close, device, inputs, loss, make_layer, whole
from support.models import same_state, small, texts
from support.own_experts import Counting
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

import moe_comm
from moe_comm import MoECommError, full_state_dict, parallelize

TOKENS = 9, 20


def from_rank_0(value):
    dist.broadcast_object_list(shared := [value])
    return shared[0]


def saved_by_one_rank():
    layer, x = make_layer(), inputs(TOKENS)[dist.get_rank()]
    optimizer = torch.optim.Adam(layer.parameters())
    loss(layer(x)).backward()
    optimizer.step()
    model = parallelize(small("mixtral"))
    torch.save({"layer": layer, "optimizer": optimizer.state_dict()}, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)["layer"]
    assert torch.equal(loaded(x), layer(x))
    copy.deepcopy(model), copy.copy(layer.experts), pickle.dumps(model)
    for state in (
        layer.state_dict(),
        optimizer.state_dict(),
        model.state_dict(),
        dict(model.named_parameters()),
        {"state_dict": {key: value.cpu() for key, value in layer.state_dict().items()}},
    ):
        with pytest.raises(MoECommError, match=r"one rank's part.*full_state_dict"):
            torch.save(state, io.BytesIO())
        copy.deepcopy(state)


def test_one_ranks_part_is_not_saved_as_if_it_were_whole(on_ranks):
    on_ranks(2, saved_by_one_rank)


def one_tensor_at_a_time():
    reference, model = small("gpt_oss", num_local_experts=3), small("gpt_oss", num_local_experts=3)
    found = dict(moe_comm.named_full_tensors(parallelize(model)))
    assert all(type(value) is torch.Tensor for value in found.values())
    torch.testing.assert_close(found, dict(reference.to(device()).state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("ranks", [2, 4])
def test_every_rank_gets_whole_tensors_by_name(ranks, on_ranks):
    on_ranks(ranks, one_tensor_at_a_time)


def counting_layer():
    torch.manual_seed(0)
    return moe_comm.MoELayer(HIDDEN, None, EXPERTS, 3, experts=Counting(EXPERTS), device="cpu")


def buffers_by_expert(folder):
    layer, xs, key = counting_layer(), [x.cpu() for x in inputs(TOKENS)], "experts.module.seen"
    model = moe_comm.data_parallel(layer)
    for _ in range(3):
        model(xs[dist.get_rank()]).sum().backward()
    expected = 3.0 * layer.router(torch.cat(xs))[0].flatten().bincount(minlength=EXPERTS)
    state = from_rank_0(full_state_dict(layer))
    assert torch.equal(state[key], expected)
    options = StateDictOptions(full_state_dict=True)
    assert torch.equal(get_model_state_dict(layer, options=options)[key], expected)

    dcp.save(layer.state_dict(), checkpoint_id=folder)
    dcp.load(plain := {key: torch.zeros(EXPERTS)}, checkpoint_id=folder)
    assert torch.equal(plain[key], expected)
    for load in (
        lambda new: dcp.load(new.state_dict(), checkpoint_id=folder),
        lambda new: new.load_state_dict(layer.state_dict()),
        lambda new: new.load_state_dict(state),
    ):
        load(new := counting_layer())
        assert torch.equal(whole(new.state_dict()[key]), expected)


def test_each_ranks_rows_of_a_buffer_are_kept(on_ranks, tmp_path):
    on_ranks(2, buffers_by_expert, tmp_path)


def unfit_optimizers():
    model, experts = small("mixtral").to(device()), Counting(EXPERTS).to(device())
    early = [torch.optim.SGD(net.parameters(), 1) for net in (model, experts)]
    ids = texts()[dist.get_rank()]
    parallelize(model)(ids, labels=ids).loss.backward()
    layer = moe_comm.MoELayer(HIDDEN, None, EXPERTS, 3, experts=experts)
    layer(inputs(TOKENS)[dist.get_rank()]).sum().backward()
    before = model.lm_head.weight.clone()
    for optimizer in early:
        with pytest.raises(MoECommError, match=r"SGD was made before.* Make it after parallelize"):
            optimizer.step()
    assert torch.equal(model.lm_head.weight, before)
    torch.optim.SGD(model.parameters(), 1).step()
    assert not torch.equal(model.lm_head.weight, before)


def test_an_optimizer_that_would_not_train_the_experts_is_refused(on_ranks):
    on_ranks(2, unfit_optimizers)


def transformers_adafactor(parameters):
    from transformers import Adafactor

    return Adafactor(parameters, beta1=0.5)


OPTIMIZERS = {
    "transformers-adafactor": transformers_adafactor,
    "adafactor": lambda p: torch.optim.Adafactor(p, 0.1, foreach=False),
    "adafactor-foreach": lambda p: torch.optim.Adafactor(p, 0.1, foreach=True),
    "adagrad": lambda p: torch.optim.Adagrad(p, 0.1, eps=1e-3),
    "nadam": lambda p: torch.optim.NAdam(p, eps=1e-3),
    "radam": torch.optim.RAdam,
    "asgd": torch.optim.ASGD,
}


def same_steps(name):
    layer = make_layer(device="cpu")
    with torch.no_grad():  # So that a rank's norms are far from those of the whole.
        layer.experts.down_proj.to_local().mul_(1 + 3 * dist.get_rank())
    dense = {key: whole(value).requires_grad_() for key, value in layer.named_parameters()}
    start = {key: value.detach().clone() for key, value in dense.items()}
    optimizers = [OPTIMIZERS[name]([*p]) for p in (layer.parameters(), dense.values())]
    for seed in range(3):
        xs = [x.cpu() for x in inputs(TOKENS, seed)]
        (sum(loss(dense_layer.forward(dense, x)) for x in xs) / 2).backward()
        loss(layer(xs[dist.get_rank()])).backward()
        dist.all_reduce(layer.router.weight.grad.div_(2))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for key, value in layer.named_parameters():
        close(whole(value) - start[key], (dense[key] - start[key]).detach().double(), 2e-2, key)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_take_one_processs_steps(name, on_ranks):
    if name == "adafactor-foreach" and torch.__version__ < "2.13":
        pytest.skip("DTensor lacks one of its operators, and says so")
    on_ranks(2, same_steps, name)


def tied():
    def make():
        model = small("mixtral").to(device())
        first, second = (layer.mlp.experts for layer in model.model.layers)
        second.down_proj = first.down_proj
        return model

    model, reference = parallelize(make(), redundant_experts=2), make()
    first, second = (layer.mlp.experts for layer in model.model.layers)
    assert first.down_proj is second.down_proj
    ids = texts()[dist.get_rank()]
    model(ids, labels=ids).loss.backward()
    (sum(reference(ids, labels=ids).loss for ids in texts()) / 2).backward()
    expected = reference.model.layers[0].mlp.experts.down_proj.grad
    close(whole(first.down_proj.grad), expected.double(), 1e-3, "gradient")
    moe_comm.rebalance(model)
    options = {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(ids, **options), reference.generate(ids, **options))
    same_state(pickle.loads(pickle.dumps(model)), reference.state_dict(), 0)


def test_tied_experts_stay_tied(on_ranks):
    on_ranks(2, tied)


@torch.no_grad()
def bias_of_transformers(form):
    model = small("deepseek_v3")
    gate = model.model.layers[1].mlp.gate
    bias = torch.full((8,), 3.0)
    del gate.e_score_correction_bias
    if form == "parameter":
        gate.e_score_correction_bias = nn.Parameter(bias)
    else:
        gate.register_buffer("e_score_correction_bias", bias.bfloat16())
    parallelize(model).train()(texts()[dist.get_rank()])
    (load,) = moe_comm.expert_load(model).values()
    moe_comm.update_router_bias(model)
    expected = 3 + 1e-3 * (load.per_expert.double().mean() - load.per_expert).sign()
    torch.testing.assert_close(gate.e_score_correction_bias.cpu(), expected.float())
    assert expected.min() < 3 < expected.max()
    model(texts()[dist.get_rank()])


@pytest.mark.parametrize("form", ["parameter", "bfloat16"])
def test_any_router_bias_is_updated(form, on_ranks):
    on_ranks(2, bias_of_transformers, form)


def joined():
    layer = moe_comm.MoELayer(16, 16, 4, 2)
    with pytest.raises(MoECommError, match="named_full_tensors"):
        nn.utils.parameters_to_vector(layer.parameters())
    weight = layer.experts.down_proj.detach()
    assert torch.equal(whole(torch.cat([weight, weight], 1)), whole(weight).repeat(1, 2, 1))


def test_one_vector_of_all_parameters_is_refused_with_a_remedy(on_ranks):
    on_ranks(2, joined)
