"""`quantize_experts`, and layers that run on what it makes."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.dense_layer import cheap_copies, close, device, make_layer, traced, whole
from support.harness import arranged, poisoned
from support.quantised import check_quantised, matrix
from support.waves import late, scheduled
from torch.nn.utils import parametrize

import moe_comm
from moe_comm import quantize_experts

FORMATS = "fp8", "mxfp4"
TOLERANCE = {torch.float32: 0.004, torch.bfloat16: 0.03, torch.float16: 0.01}
SIZES = {"hidden": 288, "intermediate": 160}  # Neither is a multiple of 128.


def tokens(count, layer, seed=0):
    generator = torch.Generator().manual_seed(seed + dist.is_initialized() * 7 * rank())
    return torch.randn(count, layer.hidden, generator=generator).to(layer.router.weight)


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def opened(backend, kind, **options):
    with arranged(backend) as settings:
        dtype = torch.bfloat16 if settings["device"] == "cuda" else torch.float32
        layer = quantize_experts(make_layer(**SIZES | settings | {"dtype": dtype} | options), kind)
        layer(tokens(2, layer))
    return layer


def check(layer, x, run=None, fused=True):
    with poisoned():
        check_quantised(layer, layer if run is None else run, x, TOLERANCE[x.dtype], fused)


def on_several_ranks(backend, kind):
    """The last rank has no experts."""
    layer = opened(backend, kind, experts=4)
    for counts in (5, 0, 1), (70, 3, 40):
        check(layer, tokens((counts * 4)[rank()], layer))


@pytest.mark.parametrize("kind", FORMATS)
def test_quantised_experts_give_the_oracles_values(fast_backend, kind, on_ranks):
    on_ranks(3, on_several_ranks, fast_backend, kind)


def in_waves_with_replicas(backend, kind):
    with late(rank() % 2 == 0):
        sizes = {"experts": 18, "top_k": 4, "max_tokens": 600, "hidden": 64, "intermediate": 32}
        layer = opened(backend, kind, redundant_experts=5, **sizes)
        bias = torch.randn(64, generator=torch.Generator().manual_seed(0)).to(layer.router.weight)
        with scheduled(1, 0.8), cheap_copies():
            check(layer, x := tokens((600, 20, 590)[rank() % 3], layer) + bias)
        load = moe_comm.expert_load(layer)[""]
        assert load.per_rank.max() < max(
            map(sum, load.per_expert.split(-(-18 // len(load.per_rank))))
        )
    with torch.no_grad(), moe_comm.frozen_weights(layer):
        expected = layer(x[:9])
        moe_comm.rebalance(layer)
        close(layer(x[:9]), expected.double(), 0.01, "with kept replicas")


@pytest.mark.parametrize("kind", FORMATS)
def test_they_have_waves_and_replicas(heap_backend, kind, on_ranks):
    on_ranks(3, in_waves_with_replicas, heap_backend, kind)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("route", ["compiled", "hooked", "hooked and compiled"])
def test_other_routes(kind, route):
    layer = quantize_experts(make_layer(**SIZES), kind)
    if "hooked" in route:
        layer.experts.register_forward_hook(lambda *_: None)
    check(
        layer,
        tokens(20, layer),
        traced(layer) if "compiled" in route else layer,
        "hooked" not in route,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    "sizes, dtype",
    [
        (SIZES, torch.bfloat16),
        ({"hidden": 1152, "intermediate": 384}, torch.bfloat16),
        (SIZES, torch.float16),
    ],
)
def test_every_size_of_tile_and_a_graph(kind, sizes, dtype):
    layer = quantize_experts(make_layer(**sizes, dtype=dtype, max_tokens=4096), kind)
    for count in 3, 100, 3000:
        check(layer, x := tokens(count, layer))
    with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer(x)
    x.neg_()
    graph.replay()
    assert torch.equal(out, layer(x))


@pytest.mark.parametrize("kind, limit", [("fp8", 0.03), ("mxfp4", 0.125)])
def test_the_weights_are_near_the_originals_and_frozen(kind, limit):
    layer = make_layer(**SIZES)
    with torch.no_grad():
        for weight in layer.experts.parameters():
            weight.normal_().mul_(torch.logspace(-2, 2, len(weight)).to(weight)[:, None, None])
    before = {name: whole(weight) for name, weight in layer.experts.named_parameters()}
    assert quantize_experts(layer, kind) is layer
    for name, weight in before.items():
        for found, right in zip(matrix(layer.experts, name), weight, strict=True):
            close(found, right.double(), limit, name)
    assert not any(weight.requires_grad for weight in layer.experts.parameters())


def stored_and_loaded(kind):
    layer = quantize_experts(make_layer(**SIZES), kind)
    expected = layer(x := tokens(9, layer))
    torch.save(moe_comm.full_state_dict(layer), file := io.BytesIO())
    dist.broadcast_object_list(files := [file.getvalue()])
    empty = quantize_experts(make_layer(**SIZES, device="meta"), kind).to_empty(device=device())
    empty.load_state_dict(torch.load(io.BytesIO(files[0])))
    torch.save(layer, file := io.BytesIO())
    for other in (
        empty,
        copy.deepcopy(layer),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        assert torch.equal(other(x), expected)


@pytest.mark.parametrize("kind", FORMATS)
def test_they_are_stored_and_loaded_without_a_copy_in_higher_precision(kind, on_ranks):
    on_ranks(2, stored_and_loaded, kind)


def with_other_tools(kind, folder):
    """Two copies of a layer of one rank, and then a sharded checkpoint."""
    alone = [dist.new_group([number]) for number in range(2)][rank()]
    layer = quantize_experts(make_layer(rank(), group=alone, device="cpu"), kind)
    copies = moe_comm.data_parallel(layer, replicas=dist.group.WORLD)
    copies(x := tokens(9, layer)).sum().backward()
    first = quantize_experts(make_layer(0, group=alone, device="cpu"), kind)
    assert torch.equal(layer(x), first(x))

    saved, loaded = (quantize_experts(make_layer(seed, device="cpu"), kind) for seed in (0, 1))
    dcp.save(saved.state_dict(), checkpoint_id=folder)
    dcp.load(state := loaded.state_dict(), checkpoint_id=folder)
    loaded.load_state_dict(state)
    assert torch.equal(loaded(x), saved(x))


@pytest.mark.parametrize("kind", FORMATS)
def test_they_suit_data_parallelism_and_distributed_checkpoints(kind, on_ranks, tmp_path):
    on_ranks(2, with_other_tools, kind, tmp_path)


def test_misuse_is_refused_and_loses_nothing():
    plain, layer = make_layer(intermediate=40), make_layer(intermediate=40)
    with pytest.raises(ValueError, match=r"format='int4'"):
        quantize_experts(layer, "int4")
    with pytest.raises(ValueError, match=r"multiples of 32, .* has 40\. Use format='fp8'"):
        quantize_experts(layer, "mxfp4")
    with pytest.raises(ValueError, match="no experts of moe_comm's"):
        quantize_experts(layer.router)
    with pytest.raises(ValueError, match="does not have gated experts"):
        quantize_experts(moe_comm.MoELayer(64, None, 7, 3, experts=torch.nn.Identity()))
    x = tokens(5, layer)
    assert torch.equal(layer(x), plain(x))

    optimizer, expected = torch.optim.SGD(layer.parameters()), quantize_experts(layer)(x)
    with pytest.raises(moe_comm.MoECommError, match="SGD was made before"):
        optimizer.step()
    with pytest.raises(ValueError, match="quantised already"):
        quantize_experts(layer)
    with pytest.raises(moe_comm.MoECommError, match="cannot be initialised"):
        layer.experts.reset_parameters()
    with pytest.raises(RuntimeError, match="Load it before quantize_experts"):
        layer.load_state_dict(plain.state_dict(), strict=False)
    assert torch.equal(layer(x), expected)
    other = copy.deepcopy(layer)
    parametrize.register_parametrization(other.experts, "down_proj", torch.nn.Identity())
    with pytest.raises(ValueError, match="Identity would change its codes"):
        other(x)
    for dtype in torch.bfloat16, torch.float32:
        with pytest.raises(ValueError, match=f"has been cast to {dtype}"):
            layer.to(dtype)(x.to(dtype))
