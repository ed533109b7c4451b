"""A model goes on after a rank is killed: with fewer ranks, or with another in its place."""

import multiprocessing
import os
import signal

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.dense_layer import check, close, inputs, make_layer, whole
from support.models import small, texts

import moe_comm


def join(folder, name, rank, size):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{folder}/{name}", rank=rank, world_size=size)


def train(layer, optimizer):
    check(layer, layer, inputs((9, 40, 3)[: dist.get_world_size()]))
    norm = torch.nn.utils.clip_grad_norm_(layer.experts.parameters(), 1e9)
    grads = torch.cat([whole(weight.grad).flatten() for weight in layer.experts.parameters()])
    close(whole(norm), grads.norm().double(), 1e-5, "norm")
    layer.router.weight.grad = None  # Without DDP the ranks' routers would part.
    optimizer.step()


def lives(rank, folder, size):
    """Rank 1 is killed. Rank 3 is a newcomer, and takes its place."""
    options = {"redundant_experts": 3, "timeout": 30 if torch.cuda.is_available() else 15}
    if rank < 3:
        join(folder, "first", rank, 3)
        layer = make_layer(**options)
        train(layer, optimizer := torch.optim.SGD(layer.parameters(), 0.01))
        dcp.save({"model": layer.state_dict(), "step": 1}, checkpoint_id=folder / "saved")
        if state := moe_comm.full_state_dict(layer):
            torch.save(state, folder / "whole")
        train(layer, optimizer)
        dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError):
            layer(inputs([9])[0])
            layer.check()
    join(folder, "second", {0: 0, 2: 1, 3: 2}[rank], size)
    if rank == 3:
        (layer := make_layer(1, **options)).load_state_dict(torch.load(folder / "whole"))
    else:
        assert moe_comm.regroup(layer, folder / "saved") is layer
        with pytest.raises(moe_comm.MoECommError, match="SGD was made before"):
            optimizer.step()
    assert len(layer.local_experts) == len(layer.experts.down_proj.to_local())
    saved = torch.load(folder / "whole")
    assert all(torch.equal(whole(v).cpu(), saved[k].cpu()) for k, v in layer.state_dict().items())
    optimizer = torch.optim.SGD(layer.parameters(), 0.01)
    for _ in range(2):
        train(layer, optimizer)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.alone
@pytest.mark.parametrize("size", [2, 3])
def test_training_goes_on_after_a_rank_is_killed(size, tmp_path, monkeypatch):
    # Under MPS, a client that is killed can take the others with it.
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    start = multiprocessing.get_context(
        "spawn" if torch.cuda.is_available() else "forkserver"
    ).Process
    ranks = [
        start(target=lives, args=(rank, tmp_path, size), daemon=True) for rank in range(size + 1)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(200)
    assert [process.exitcode for process in ranks] == [0, -signal.SIGKILL, 0, 0][: size + 1]


def to_one_rank_and_back():
    reference, ids = small("gpt_oss", intermediate_size=32), texts()[dist.get_rank()]
    state = {key: value.clone() for key, value in reference.state_dict().items()}
    model = moe_comm.parallelize(reference, average_gradients=False)
    expected, alone = model(ids).logits, [dist.new_group([n]) for n in range(2)][dist.get_rank()]
    model(ids).logits.sum().backward()
    experts = model.model.layers[0].mlp.experts
    grad = whole(experts.down_proj.grad)
    for group, held in (alone, 8), (None, 4):
        moe_comm.regroup(model, state, group)
        assert len(moe_comm.nn.sharding.local(experts.down_proj)) == held
        close(model(ids).logits, expected.double(), 1e-5, "logits")
    model(ids).logits.sum().backward()
    close(whole(experts.down_proj.grad), grad.double(), 1e-5, "gradient")
    assert len(model.generate(ids, max_new_tokens=2)) == len(ids)


def test_a_transformers_model_keeps_its_options(on_ranks):
    on_ranks(2, to_one_rank_and_back)


def test_a_wrong_checkpoint_changes_nothing(tmp_path):
    layer, (x,) = moe_comm.quantize_experts(make_layer()), inputs([5])
    expected, state = layer(x), {key: value.clone() for key, value in layer.state_dict().items()}
    twice = {f"{name}.{key}": value for name in ("a", "b") for key, value in state.items()}
    for checkpoint, says in [
        (tmp_path, "neither a folder"),
        ({k: v for k, v in state.items() if "scale" not in k}, "no experts.gate_up_proj_scale_inv"),
        (state | {"experts.down_proj": state["experts.down_proj"][:3]}, "no experts.down_proj of"),
        (
            make_layer().state_dict() | {k: v for k, v in state.items() if "scale" in k},
            "no experts.gate_up_proj of",
        ),
        (twice, r"under each of \['a.', 'b.'\]"),
    ]:
        with pytest.raises(ValueError, match=says):
            moe_comm.regroup(layer, checkpoint)
        assert torch.equal(layer(x), expected)
    with moe_comm.frozen_weights(layer), pytest.raises(ValueError, match="frozen_weights"):
        moe_comm.regroup(layer, state)
    assert torch.equal(moe_comm.regroup(layer, state)(x), expected)


def with_ranks_swapped(rank, folder):
    join(folder, "first", rank, 2)
    dcp.save((layer := make_layer()).state_dict(), checkpoint_id=folder / "saved")
    saved = {key: whole(value) for key, value in layer.state_dict().items()}
    join(folder, "second", 1 - rank, 2)
    dcp.load(state := (layer := make_layer(1)).state_dict(), checkpoint_id=folder / "saved")
    layer.load_state_dict(state)
    assert all(torch.equal(whole(value), saved[key]) for key, value in layer.state_dict().items())
    train(layer, torch.optim.SGD(layer.parameters(), 0.01))
    dist.destroy_process_group()


def test_a_new_layer_loads_its_own_experts_after_the_ranks_are_numbered_anew(tmp_path):
    torch.multiprocessing.spawn(with_ranks_swapped, (tmp_path,), 2, daemon=True)
