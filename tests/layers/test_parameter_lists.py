"""PyTorch's tools that take all parameters as one list, with the options that CUDA defaults to."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from support.dense_layer import check, close, device, inputs, make_layer, whole
from support.models import same_state, small, texts
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import moe_comm

OPTIMIZERS = {
    "foreach-adamw": partial(optim.AdamW, lr=1e-2, eps=1e-4, foreach=True),
    "fused-adamw": partial(optim.AdamW, lr=1e-2, eps=1e-4, fused=True),
    "foreach-sgd": partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1, foreach=True),
}


def wrapped(model, wrapper):
    if wrapper == "ddp":
        return DistributedDataParallel(moe_comm.parallelize(model))
    if wrapper == "fsdp2":
        moe_comm.parallelize(model)
        mesh = init_device_mesh(device().type, (dist.get_world_size(),))
    else:
        grid = init_device_mesh(device().type, (2, 2), mesh_dim_names=("dp", "ep"))
        moe_comm.parallelize(model, grid["ep"])
        mesh = grid._flatten()
        for layer in model.model.layers:
            fully_shard(layer.mlp.experts, mesh=grid["dp"])
    for module in *model.model.layers, model:
        fully_shard(module, mesh=mesh)
    return model


def training(wrapper, kind):
    reference = small("qwen3_moe" if wrapper == "replicas" else "mixtral").to(device())
    run = wrapped(model := copy.deepcopy(reference), wrapper)
    runs = [(run, [texts()[dist.get_rank() % 2]]), (reference, texts())]
    runs = [
        (net, batches, OPTIMIZERS[kind](net.parameters()), torch.amp.GradScaler(device().type))
        for net, batches in runs
    ]
    for step, norm_type in enumerate([2, 2, torch.inf, 1]):
        norms = []
        for net, batches, optimizer, scaler in runs:
            scaler.scale(sum(net(x, labels=x).loss for x in batches) / len(batches)).backward()
            if step == 1 and (dist.get_rank() == 1 or net is reference):
                grad = next(p for n, p in net.named_parameters() if ".experts." in n).grad
                (grad.to_local() if isinstance(grad, DTensor) else grad)[-1] = torch.inf
            scaler.unscale_(optimizer)
            norms.append(clip_grad_norm_(net.parameters(), 0.5, norm_type, foreach=True))
            clip_grad_value_(net.parameters(), 0.01, foreach=True)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=step % 2 == 0)
        assert norms[1] > 0.05
        torch.testing.assert_close(whole(norms[0]), norms[1], rtol=1e-3, atol=0)
    assert runs[0][3].get_scale() == runs[1][3].get_scale() == 2**15, "one step was left out"
    same_state(model, reference.state_dict(), 1e-3)


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2", "replicas"])
def test_scaling_clipping_and_stepping_follow_one_process(wrapper, kind, in_a_job):
    in_a_job(4 if wrapper == "replicas" else 2, training, wrapper, kind)


def averaging():
    layer = make_layer()
    before = {name: whole(p) for name, p in layer.named_parameters()}
    average = optim.swa_utils.AveragedModel(
        layer, multi_avg_fn=optim.swa_utils.get_ema_multi_avg_fn(0.75)
    )
    average.update_parameters(layer)
    with torch.no_grad():
        torch._foreach_mul_([*layer.parameters()], 3)
    average.update_parameters(layer)
    for name, p in average.module.named_parameters():
        close(whole(p), 1.5 * before[name].double(), 1e-6, name)

    with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
        torch._foreach_add([layer.experts.down_proj], [before["experts.down_proj"]])


def test_a_moving_average_and_a_true_mistake(in_a_job):
    in_a_job(2, averaging)


def unsuitable():
    layer = make_layer()
    zero = partial(ZeroRedundancyOptimizer, optimizer_class=optim.AdamW)
    layer(inputs([5])[0]).sum().backward()
    for kind in optim.Rprop, optim.LBFGS, zero:
        with pytest.raises(moe_comm.MoECommError, match=r"cannot step sharded experts.*Give them"):
            kind([*layer.parameters()]).step(lambda: 0.0)
        before = layer.router.weight.clone()
        kind([layer.router.weight], lr=0.1).step(lambda: 0.0)
        assert not torch.equal(layer.router.weight, before)


def test_optimizers_that_cannot_step_experts_say_so_and_step_the_rest(in_a_job):
    in_a_job(2, unsuitable)


def bare_layer():
    grid = init_device_mesh(device().type, (1, 2), mesh_dim_names=("dp", "ep"))
    for group in None, grid["ep"]:
        layer = fully_shard(make_layer(shared_experts=8, group=group))
        assert layer.shared_experts.down_proj.weight.to_local().shape == (32, 8)
        check(layer, layer, inputs((9, 4)), reduced=True)

    layer = make_layer(experts=8, group=grid["ep"])  # The recipe for replicas, with one of them.
    assert fully_shard(layer.experts, mesh=grid["dp"]).down_proj.device_mesh.ndim == 2
    check(layer, fully_shard(layer, mesh=grid._flatten()), inputs((9, 4)), reduced=True)


def test_fully_shard_on_a_bare_layer(in_a_job):
    in_a_job(2, bare_layer)


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(7, 64, 64))


def initialised_from_meta():
    with torch.device("meta"):
        model = moe_comm.parallelize(small("mixtral"))
        layer = moe_comm.MoELayer(64, None, 7, 2, experts=Own())
    torch.manual_seed(0)
    model.to_empty(device=device()).init_weights()
    nn.init.kaiming_uniform_(layer.to_empty(device=device()).experts.module.weight)
    for name, p in (*model.named_parameters(), *layer.experts.named_parameters("experts")):
        if "experts." in name:
            values = whole(p).flatten(1)
            assert len(values[:, 0].unique()) == len(p), name
            assert values.std().item() == pytest.approx(0.022 if len(p) == 7 else 0.2, rel=0.1)
    return model.lm_head.weight.tolist()


def test_a_model_built_on_meta_gets_distinct_experts(in_a_job):
    first, second = in_a_job(2, initialised_from_meta)
    assert first == second, "dense weights are drawn alike"
