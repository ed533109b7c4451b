"""Checkpoints, DDP and FSDP2. These need more collectives than gloo has for GPU tensors."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.dense_layer import check, close, inputs, loss, make_layer, whole
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import moe_comm
from moe_comm.cli.launcher.pool import RankPool

TOKENS = 9, 0, 20, 4


@pytest.fixture(scope="module")
def ranks():
    with RankPool(4, {"CUDA_VISIBLE_DEVICES": ""}) as pool:
        yield pool


def mesh():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ep"))


def with_ddp():
    grid = mesh()
    layer = make_layer(seed=dist.get_rank(), group=grid["ep"], shared_experts=8)
    with pytest.raises(ValueError, match="spread over 2 of 4 ranks, but replicas has 1"):
        moe_comm.data_parallel(layer)
    model = moe_comm.data_parallel(layer, grid.get_group("dp"))
    check(layer, model, inputs(TOKENS), reduced=True)

    once, x = [whole(p.grad) for p in layer.parameters()], inputs(TOKENS)[dist.get_rank()]
    with model.no_sync():
        loss(model(x)).backward()
    loss(model(x)).backward()
    for (name, p), grad in zip(layer.named_parameters(), once, strict=True):
        close(whole(p.grad), 3 * grad.double(), 1e-5, name)

    layer = make_layer()
    check(layer, moe_comm.data_parallel(layer), inputs(TOKENS), reduced=True)


def test_ddp(ranks):
    ranks.run(with_ddp, limit=120)


def with_plain_ddp(on_pairs):
    layer = make_layer(seed=dist.get_rank(), group=mesh()["ep"] if on_pairs else None)
    outer = DistributedDataParallel(torch.nn.Sequential(layer))
    check(layer, outer, inputs(TOKENS), reduced=True)


@pytest.mark.parametrize("on_pairs", [False, True])
def test_ddp_itself_takes_a_model_with_layers(on_pairs, ranks):
    ranks.run(with_plain_ddp, on_pairs, limit=120)


class Products(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(8, 64, 64) / 8)

    def forward(self, tokens, counts):
        parts = zip(tokens.split(counts.tolist()), self.weight, strict=True)
        return torch.cat([rows @ weight for rows, weight in parts])


def with_a_policy():
    torch.manual_seed(0)
    layer = moe_comm.MoELayer(64, None, 8, 8, experts=Products(), device="cpu")
    weight = whole(layer.experts.module.weight).double().requires_grad_()
    router, xs = layer.router.weight.detach().double(), inputs(TOKENS)
    model = torch.nn.Sequential(layer)
    fully_shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    (out := model(xs[dist.get_rank()])).float().sum().backward()
    outs = [
        torch.einsum("te,th,ehw->tw", (x.double() @ router.T).softmax(1), x.double(), weight)
        for x in xs
    ]
    (sum(part.sum() for part in outs) / 4).backward()
    assert (out.dtype, layer.experts.module.weight.grad.dtype) == (torch.bfloat16, torch.float32)
    close(out, outs[dist.get_rank()], 0.02, "output")
    close(whole(layer.experts.module.weight.grad), weight.grad, 0.02, "gradient")


def test_fsdp2s_policy_reaches_own_experts(ranks):
    ranks.run(with_a_policy, limit=120)


def fully_sharded(seed=0):
    grid = mesh()
    layer = make_layer(seed, experts=8, group=grid["ep"], shared_experts=8, device="meta")
    fully_shard(layer.experts, mesh=grid["dp"])
    fully_shard(layer, mesh=grid._flatten())
    layer.to_empty(device="cpu")
    for module in layer.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    # On CPUs every shard of the router has drawn the same numbers, so experts would tie.
    layer.router.weight.detach().to_local().mul_(1 + dist.get_rank() / 4)
    return layer


def with_fsdp():
    layer = fully_sharded()
    assert layer.experts.down_proj.to_local().shape[0] == 2
    assert len({float(expert.sum()) for expert in whole(layer.experts.down_proj)}) == 8
    check(layer, layer, inputs(TOKENS), reduced=True)


def test_fsdp2(ranks):
    ranks.run(with_fsdp, limit=120)


def everything(layer, optimizer):
    return {
        (name, key): whole(value)
        for name, p in layer.named_parameters()
        for key, value in {"value": p, **optimizer.state[p]}.items()
    }


def moved_between(folder, experts):
    """From 4 ranks to 2 copies on 2, and then to FSDP2 or to one rank each."""
    layer = make_layer(experts=experts, shared_experts=8)
    optimizer = torch.optim.Adam(layer.parameters())
    model = moe_comm.data_parallel(layer)
    loss(model(inputs(TOKENS)[dist.get_rank()])).backward()
    optimizer.step()
    saved, state = everything(layer, optimizer), get_state_dict(layer, optimizer)
    dcp.save(dict(zip(("model", "optimizer"), state, strict=True)), checkpoint_id=folder)

    sizes = {"seed": 1, "experts": experts, "shared_experts": 8}
    alone = dist.new_subgroups(1)[0]
    others = [make_layer(group=group, **sizes) for group in (mesh()["ep"], alone)]
    for other in [fully_sharded(1)] if experts == 8 else others:
        optimizer = torch.optim.Adam(other.parameters())
        state = dict(zip(("model", "optimizer"), get_state_dict(other, optimizer), strict=True))
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(
            other, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        torch.testing.assert_close(everything(other, optimizer), saved, rtol=0, atol=0)
    return {name: tuple(value.shape) for name, value in layer.state_dict().items()}


@pytest.mark.parametrize("experts", [5, 8])
def test_checkpoints_load_on_other_ranks(experts, ranks, tmp_path):
    # Stored checkpoints depend on these names and shapes.
    assert ranks.run(moved_between, tmp_path, experts, limit=120)[0] == {
        "router.weight": (experts, 64),
        "experts.gate_up_proj": (experts, 64, 64),
        "experts.down_proj": (experts, 64, 32),
        "shared_experts.gate_up_proj.weight": (16, 64),
        "shared_experts.down_proj.weight": (64, 8),
    }
