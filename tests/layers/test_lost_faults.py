"""A layer's faults are raised before a step, a checkpoint or a text depends on them, or logged."""

import copy
import pickle
import subprocess
import sys
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.dense_layer import close, device, inputs, make_layer
from support.harness import arranged
from support.models import small
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import moe_comm
from moe_comm import CapacityError, MoECommError
from moe_comm.formats.status import BAD_ID
from moe_comm.nn.balance.slots import slots_of
from moe_comm.ops import order

TOKENS = 9, 20


def weights_of(model):
    return [getattr(p, "_local_tensor", p).detach().clone() for p in model.parameters()]


def refused_step(model, step):
    before = weights_of(model)
    with pytest.raises(CapacityError, match=r"call zero_grad\(\) and repeat or skip this step"):
        step()
    assert all(map(torch.equal, weights_of(model), before))


def overflow_before_a_step(backend, form):
    rank = dist.get_rank()
    with arranged(backend) as settings:
        layer = make_layer(capacity=2 if rank == 1 else 200, **settings)
        x = inputs([9])[0].to(settings["device"])
        layer(x[:0])
    optimizer = torch.optim.AdamW(layer.parameters())
    step = torch.compile(optimizer.step, backend="eager") if form == "compiled" else optimizer.step

    def both_passes():
        optimizer.zero_grad()
        layer(x).sum().backward()

    if form != "closure":
        both_passes()
    refused_step(layer, partial(step, both_passes) if form == "closure" else step)
    layer.capacity, before = 200, weights_of(layer)
    both_passes()
    step()
    layer.check()
    assert not torch.equal(weights_of(layer)[0], before[0])


def test_no_rank_steps_after_an_overflow(small_backend, on_ranks):
    on_ranks(3, overflow_before_a_step, small_backend, "plain")


@pytest.mark.parametrize("form", ["closure", "compiled"])
def test_nor_in_other_forms_of_step(one_node_backend, form, on_ranks):
    on_ranks(2, overflow_before_a_step, one_node_backend, form)


def test_nor_does_a_lone_rank():
    layer = make_layer(capacity=2)
    layer(inputs([9])[0]).sum().backward()
    refused_step(layer, torch.optim.SGD(layer.parameters(), 0.1).step)
    layer.check()


def overflow_in_one_copy(wrapper):
    mesh = init_device_mesh(device().type, (2, 2), mesh_dim_names=("dp", "ep"))
    model = make_layer(experts=8, group=mesh["ep"], capacity=2 if dist.get_rank() == 3 else 200)
    if wrapper == "ddp":
        model = moe_comm.data_parallel(model, mesh.get_group("dp"))
    elif wrapper == "plain-ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        fully_shard(model.experts, mesh=mesh["dp"])
        fully_shard(model, mesh=mesh._flatten())
    model(inputs([9])[0]).sum().backward()
    refused_step(model, torch.optim.SGD(model.parameters(), 0.1).step)


@pytest.mark.parametrize("wrapper", ["ddp", "plain-ddp", "fsdp2"])
def test_nor_do_the_other_copies_of_the_model(wrapper, in_a_job):
    in_a_job(4, overflow_in_one_copy, wrapper)


def captured_steps():
    layer, x = make_layer(capacity=2 if dist.get_rank() else 200), inputs([9])[0]
    ids = torch.full((9, 3), -1, device="cuda")
    layer.router.register_forward_hook(lambda _, __, routed: (ids, routed[1]))
    optimizer = torch.optim.AdamW(layer.parameters(), 0.1, fused=True, capturable=True)

    def step(optimizer):
        layer(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        step(optimizer)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            step(optimizer)
        for expert, steps in (0, True), (6, False), (0, True):  # Expert 6 is on rank 1.
            before, ids[:, 0] = weights_of(layer), expert
            graph.replay()
            assert all(map(torch.equal, weights_of(layer), before)) != steps
            if not steps:
                with pytest.raises(CapacityError):
                    layer.check()
        if dist.get_rank():
            refused = pytest.raises(MoECommError, match="Create the optimizer with fused=True")
            with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream), refused:
                torch.optim.SGD(layer.parameters(), 0.1).step()
    moe_comm.close_layers()


@pytest.mark.gpu
def test_a_captured_step_skips_itself_after_an_overflow(on_ranks):
    on_ranks(2, captured_steps)


@pytest.mark.parametrize(
    "save",
    [
        *(moe_comm.MoELayer.check, lambda _: moe_comm.check_layers(), moe_comm.MoELayer.state_dict),
        *(moe_comm.full_state_dict, pickle.dumps),
    ],
)
def test_a_fault_of_the_last_call_is_raised_once_and_before_a_checkpoint(save):
    layer = pickle.loads(pickle.dumps(make_layer(capacity=2)))
    with torch.no_grad():
        layer(inputs([9])[0])
    with pytest.raises(CapacityError, match="Pass capacity=27 or more"):
        save(layer)
    save(layer)


def fault_on_one_rank(folder):
    model = moe_comm.parallelize(copy.deepcopy(small("mixtral")))
    prompt = torch.ones(1, 3, dtype=torch.int64, device=model.device)
    experts, odd = model.model.layers[-1].mlp.experts, dist.get_rank() == 1
    model(prompt)
    (status,) = (ep._engine.context.status for ep in slots_of(experts).pool.dispatchers.values())
    for save in moe_comm.full_state_dict, lambda model: model.save_pretrained(folder):
        status.record(BAD_ID, (1 << 32 | 99) * odd)
        with pytest.raises(ValueError if odd else MoECommError, match=r"topk_idx\[0, 0\] was"):
            save(model)
    assert not [*folder.iterdir()]

    with mock.patch("moe_comm.nn.hf.generation._Order.finish", autospec=True) as finish:
        finish.side_effect = lambda *_: status.record(BAD_ID, 1 << 32 | 99)
        with pytest.raises(ValueError, match=r"topk_idx\[0, 0\] was"):
            model.generate(prompt, attention_mask=prompt, max_new_tokens=1)


def test_one_ranks_fault_stops_a_save_on_all_and_ends_its_generate(on_ranks, tmp_path):
    on_ranks(2, fault_on_one_rank, tmp_path)


@pytest.mark.parametrize("ending", ["", "del layer"])
def test_a_fault_that_nothing_raises_is_logged(ending):
    program = f"""if True:
        import torch, moe_comm
        layer = moe_comm.MoELayer(16, 8, 4, 2, capacity=1, transport="collective")
        layer(torch.ones(5, 16, device=layer.router.weight.device))
        {ending}"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0 and done.stderr.count("results were wrong") == 1, done.stderr
    assert "CapacityError: a dispatch on rank 0 needed 10 rows" in done.stderr


def empty_rank_without_a_gradient():
    layer, rank = make_layer(timeout=121), dist.get_rank()
    x = inputs((9, 0))[rank].requires_grad_(rank == 0)
    with pytest.raises(MoECommError, match="On a rank with no tokens too, call requires_grad_"):
        layer(x).sum().backward()
        torch.optim.SGD(layer.parameters(), 0.1).step()
    moe_comm.close_layers()


def test_inputs_that_differ_in_requiring_a_gradient_stop_the_step(on_ranks):
    on_ranks(2, empty_rank_without_a_gradient)


def side_by_side_in_a_checkpoint(swapped):
    """Two layers that nothing but their place in the program tells apart."""
    layers, rank = [make_layer(seed, capacity=96, timeout=122) for seed in (0, 1)], dist.get_rank()
    x = inputs(TOKENS)[rank].requires_grad_()

    def both(x):
        return checkpoint(lambda x: layers[0](x) - layers[1](x), x, use_reentrant=False)

    expected = [out := both(x), *torch.autograd.grad(out.square().sum(), x)]
    torch._dynamo.reset()
    run, label = torch.compile(both, fullgraph=True, backend="aot_eager"), order.tags.label
    if not swapped:
        results = [out := run(x), *torch.autograd.grad(out.square().sum(), x)]
        for result, wanted in zip(results, expected, strict=True):
            close(result, wanted.double(), 1e-5, "result")
        return
    # As if rank 1's compiler had run the second layer first.
    reordered = mock.patch.object(order.tags, "label", lambda n, back: label(3 - n, back))
    with pytest.raises(MoECommError, match="compiled a checkpointed function differently"):
        with reordered if rank else torch.enable_grad():
            run(x)
        moe_comm.check_layers()
    moe_comm.close_layers()


@pytest.mark.parametrize("swapped", [False, True])
def test_checkpointed_calls_that_are_compiled_in_another_order_raise(swapped, on_ranks):
    on_ranks(2, side_by_side_in_a_checkpoint, swapped)
