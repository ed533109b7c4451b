"""What a layer keeps between calls: buffers, pickles, errors and its dispatcher."""

import gc
import pickle
import time

import pytest
import torch
import torch.distributed as dist
from support.dense_layer import HIDDEN, TOP_K, check, device, inputs, make_layer, whole
from support.programs import python
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import moe_comm
from moe_comm import CapacityError, MoECommError, RankTimeoutError, SigmoidRouter

TOKENS = 9, 20


class FixedRouter(nn.Module):
    def __init__(self, ids):
        super().__init__()
        self.register_buffer("ids", torch.tensor(ids))

    def forward(self, x):
        ids = self.ids.expand(len(x), -1)
        return ids, x.new_ones(ids.shape)


def padding_id():
    x = inputs(TOKENS)[dist.get_rank()]
    for bad in 3, 4, 50:
        layer = make_layer(experts=3, router=FixedRouter([0, bad, 2]))
        with pytest.raises(ValueError, match=rf"topk_idx\[\d+, 1\] was {bad} .* from 0 to 2,"):
            layer(x)
    layer = make_layer(experts=3)
    check(layer, layer, inputs(TOKENS))


def test_an_id_beyond_unevenly_split_experts_is_refused(on_ranks):
    on_ranks(2, padding_id)


class Scaled(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.weight, self.shift = nn.Parameter(torch.ones(experts)), torch.arange(experts) * 10.0
        self.register_buffer("scale", torch.arange(1.0, experts + 1))
        self.register_buffer("seen", torch.zeros(experts))
        self.register_buffer("channels", torch.full((HIDDEN,), 2.0))

    def forward(self, tokens, counts):
        experts = torch.repeat_interleave(counts)
        self.seen = self.seen + counts
        scale = self.weight * self.scale + self.shift.to(tokens.device)
        return tokens * scale[experts, None] * self.channels


def per_expert_buffers():
    x = inputs(TOKENS)[dist.get_rank()]
    layer = moe_comm.MoELayer(HIDDEN, None, 5, 2, router=FixedRouter([1, 4]), experts=Scaled(5))
    torch.testing.assert_close(layer(x), x * (12 + 45) * 2)
    assert whole(layer.state_dict()["experts.module.scale"]).tolist() == [1, 2, 3, 4, 5]
    return layer.experts.module.seen.tolist()


def test_own_experts_see_their_rows_of_a_buffer(on_ranks):
    assert on_ranks(2, per_expert_buffers) == [[0, 29, 0, 0, 0], [0, 0, 0, 0, 29]]


@pytest.mark.parametrize("cast", [nn.Module.bfloat16, nn.Module.half, lambda m: m.to(torch.half)])
def test_the_routers_bias_is_never_rounded(cast):
    layer = make_layer(router=SigmoidRouter(HIDDEN, 7, TOP_K))
    layer.router.bias += 1.0001
    bias = cast(layer).router.bias
    for _ in range(100):
        bias += 0.001
    torch.testing.assert_close(bias, torch.full((7,), 1.1001, device=device()))
    rounded = {name: value.bfloat16() for name, value in layer.state_dict().items()}
    layer.load_state_dict(rounded, assign=True)
    assert layer.router.bias.dtype == torch.float32


def residual_in_place():
    xs = inputs(TOKENS)
    layer = make_layer(experts=8, device="cpu")
    x = xs[dist.get_rank()].cpu()[None].requires_grad_()
    (expected,) = torch.autograd.grad((layer(x) + x).square().sum(), x)
    mesh = dist.device_mesh.init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "ep"))
    layer = make_layer(experts=8, group=mesh["ep"], device="cpu")
    fully_shard(layer.experts, mesh=mesh["dp"])
    fully_shard(layer, mesh=mesh._flatten(), reshard_after_forward=True)
    out = layer(x)
    out += x
    out.square().sum().backward()
    torch.testing.assert_close(x.grad, expected)


def test_the_output_may_be_changed_in_place_under_fsdp2(on_ranks):
    on_ranks(2, residual_in_place)


def test_a_layer_that_has_run_loads_in_a_new_process(tmp_path):
    layer, (x,) = make_layer(), inputs((9,))
    torch.save((layer, x, layer(x).detach()), path := tmp_path / "layer.pt")
    script = (
        f"import torch; layer, x, out = torch.load({str(path)!r}, weights_only=False);"
        "torch.testing.assert_close(layer(x), out)"
    )
    assert (done := python("-c", script)).returncode == 0, done.stderr


def pickled_on_ranks(alone):
    layer, xs, rank = make_layer(), inputs(TOKENS), dist.get_rank()
    layer(xs[rank])
    everyone = [None] * 2
    dist.all_gather_object(everyone, pickle.dumps(layer))
    check(loaded := pickle.loads(everyone[rank]), loaded, xs)
    with pytest.raises(MoECommError, match=f"pickled on rank {1 - rank} of 2"):
        pickle.loads(everyone[1 - rank])
    with pytest.raises(TypeError, match="another group than the default one"):
        pickle.dumps(make_layer(group=dist.new_group([0, 1])))
    check(loaded := pickle.loads(alone), loaded, [xs[rank]])  # It holds all of its experts.


def test_pickles_on_several_ranks(on_ranks):
    on_ranks(2, pickled_on_ranks, pickle.dumps(make_layer()))


def overflow_in_a_step(micro_batches, recompute):
    """Only rank 0 overflows. Each rank repeats the call that raised, and they stay in step."""
    layer = make_layer(capacity=(2, 200)[dist.get_rank()], micro_batches=micro_batches)
    x, raised = inputs(TOKENS)[dist.get_rank()].requires_grad_(), []
    run = (lambda x: checkpoint(layer, x, use_reentrant=False)) if recompute else layer
    for step in range(3):
        try:
            out = run(x)
        except CapacityError:
            raised.append(step)
        if step in raised:
            gc.collect()  # PyTorch 2.11 keeps a failed checkpoint's hooks until then.
            out = run(x)
        out.sum().backward()
        x.grad.cpu()  # Waits for the GPU, so that the fault is known.
    try:
        moe_comm.close_layers()
    except CapacityError:
        raised.append("close")
    return raised


@pytest.mark.parametrize(("micro_batches", "recompute"), [(1, False), (2, False), (1, True)])
def test_an_overflow_is_raised_where_the_call_can_be_repeated(micro_batches, recompute, on_ranks):
    assert on_ranks(2, overflow_in_a_step, micro_batches, recompute) == [[1, 2, "close"]] * 2


def recovery(how):
    xs, rank = inputs(TOKENS), dist.get_rank()
    warm = make_layer()  # So that nothing is compiled under the short timeout.
    check(warm, warm, xs)
    layer = make_layer(timeout=3)
    check(layer, layer, xs)
    time.sleep(4.5 * rank)
    with pytest.raises(RankTimeoutError):
        layer(xs[rank])
        layer(xs[rank])
    dist.barrier()
    if how == "close":
        moe_comm.close_layers()
    else:
        layer = make_layer(timeout=3)
    check(layer, layer, xs)


@pytest.mark.parametrize("how", ["close", "new layer"])
def test_layers_recover_from_a_timeout(how, on_ranks):
    on_ranks(2, recovery, how)


def test_a_compiled_layer_outlives_its_dispatcher():
    layer = make_layer(capacity=96)
    run = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        check(layer, run, inputs((9,)))
        (dispatcher,) = layer._pool.dispatchers.values()
        moe_comm.close_layers()
        with pytest.raises(MoECommError, match="is closed"):
            dispatcher.check()
