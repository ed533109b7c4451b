"""The experts' operator in waves: the values of a pass without them, whatever each rank chooses."""

import copy
from itertools import combinations
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import dense_layer
from support.dense_layer import cheap_copies, check, close, inputs, make_layer, traced
from support.harness import arranged, dispatcher, poisoned
from support.models import small
from support.oracle import Case
from support.waves import late, scheduled

import moe_comm
from moe_comm.runtime.experts.pipeline import Pipeline
from moe_comm.runtime.experts.stages import ExpertArgs
from moe_comm.runtime.opening import on_side_stream

OPTIONS = {
    "plain": {},
    "fp8-again": {"fp8": True, "redispatch": True},
    "capacity": {"capacity": 3000},
}
TOLERANCE = {torch.float32: 0.002, torch.bfloat16: 0.03}


def opened(backend, **options):
    """A layer with its dispatcher, and a function that gives all ranks' inputs."""
    with arranged(backend) as settings:
        dtype = torch.bfloat16 if settings["device"] == "cuda" else torch.float32
        sizes = {"experts": 18, "top_k": 9, "max_tokens": 150, "dtype": dtype}
        layer = make_layer(**sizes | settings | options)

        def batches(*sizes, seed=0):
            sizes = (sizes * 8)[: dist.get_world_size()]
            return [x.to(settings["device"]) for x in inputs(sizes, seed, dtype)]

        layer(batches(2)[0])
    return layer, batches


def results(layer, x):
    """The output and the gradients that are wanted, on this rank."""
    wanted = [value for value in (x, *layer.parameters()) if value.requires_grad]
    grads = torch.autograd.grad(dense_layer.loss(out := layer(x)), wanted)
    return [out, *map(moe_comm.nn.sharding.local, grads)]


def require_same(actual, expected, reordered):
    """Rows that are `reordered` by round add up differently in the experts' gradients.

    A CPU's products also round by the number of their rows.
    """
    for number, (found, right) in enumerate(zip(actual, expected, strict=True)):
        if not found.is_cuda or (reordered and found.dim() == 3):
            close(found, right.double(), 2 * torch.finfo(found.dtype).eps + 1e-6, number)
        else:
            assert torch.equal(found, right), number


def any_schedule(backend, options, sizes):
    with late(dist.get_rank() % 2 == 0):
        layer, batches = opened(backend, **options)
        xs, seen = batches(*sizes), []
        x = xs[dist.get_rank()].clone().requires_grad_()
        with scheduled(0, share=0):
            expected = results(layer, x)
        for seed, share in (0, 1), (1, 1), (2, 0.5):
            with scheduled(seed, share) as drawn, poisoned():
                actual = results(layer, x)
            require_same(actual, expected, any(schedule.by_round for schedule in drawn))
            seen += drawn
        with scheduled(3):
            check(layer, layer, xs, 0.08 if "fp8" in options else TOLERANCE[x.dtype])
    return len(seen)


@pytest.mark.parametrize("name", OPTIONS)
def test_any_schedule_gives_the_bits_of_a_pass_without_waves(heap_backend, name, on_ranks):
    counts = on_ranks(3, any_schedule, heap_backend, OPTIONS[name], (150, 0, 140))
    assert max(counts) >= 4


@pytest.mark.parametrize("name", ["plain", "fp8-again"])
def test_a_batch_of_several_rounds(fast_backend, name, on_ranks):
    options = OPTIONS[name] | {"max_tokens": 40, "top_k": 3}
    assert min(on_ranks(3, any_schedule, fast_backend, options, (150, 1, 90))) >= 4


def careless():
    with late(False), mock.patch.object(Pipeline, "_follow", lambda *_: None):
        layer, batches = opened("model")
        spoilt = []
        for seed in range(4):
            with scheduled(seed), poisoned(), torch.no_grad():
                spoilt.append(layer(batches(150)[0]).isnan().any())
        assert any(spoilt)


def test_the_late_stream_shows_a_push_that_does_not_wait(on_ranks):
    on_ranks(2, careless)


def new_side_engine():
    with dispatcher("model", Case((2, 2))) as ep:
        engine, side, seen = ep._engine, mock.Mock(cuda_stream=1), []
        side.wait_stream = lambda stream: seen.append((stream, [*engine.siblings]))
        with mock.patch.multiple(engine.in_order(), communication=side, current=lambda: "caller"):
            assert on_side_stream(engine, 4) is on_side_stream(engine, 4)
    return seen


def test_the_communication_stream_waits_once_for_a_new_engines_tables(on_ranks):
    assert on_ranks(2, new_side_engine) == [[("caller", [4])]] * 2


def frozen(backend):
    layer, batches = opened(backend, redispatch=True, max_tokens=20)
    x = batches(30, 9, 25)[dist.get_rank()].requires_grad_()
    values = [x, *layer.parameters()]
    for trained in *combinations(range(4), 1), (0, 3), (1, 2):
        for number, value in enumerate(values):
            value.requires_grad_(number in trained)
        with scheduled(0, share=0):
            expected = results(layer, x)
        with scheduled(trained, 0.7), poisoned():
            require_same(results(layer, x), expected, True)


def test_any_input_may_be_frozen(fast_backend, on_ranks):
    on_ranks(3, frozen, fast_backend)


def compiled(backend, options):
    layer, batches = opened(backend, **options)
    with scheduled(0) as drawn:
        check(layer, traced(layer), xs := batches(150, 140), TOLERANCE[xs[0].dtype])
    assert len(drawn) >= 2


@pytest.mark.parametrize(
    "options", [{"max_tokens": 64}, {"capacity": 3000}], ids=["rounds", "capacity"]
)
def test_a_compiled_layer_has_waves(fast_backend, options, on_ranks):
    on_ranks(2, compiled, fast_backend, options)


def transformers_experts(backend, name):
    with arranged(backend) as settings, scheduled(0) as drawn:
        reference = small(name).to(device := settings.pop("device"))
        model = moe_comm.parallelize(copy.deepcopy(reference), max_tokens=100, **settings)
        ours, theirs = (net.model.layers[0].mlp.experts for net in (model, reference))
        x, weights = torch.randn(250, 32, device=device), torch.rand(250, 2, device=device)
        ids = torch.rand(250, 8, device=device).topk(2).indices
        given = x.requires_grad_(), weights.requires_grad_()
        out, expected = ours(x, ids, weights), theirs(x, ids, weights)
        close(out, expected.double(), 1e-5, "output")
        actual = torch.autograd.grad(out.sin().sum(), [*given, *ours.parameters()])
        wanted = torch.autograd.grad(expected.sin().sum(), [*given, *theirs.parameters()])
    for number, (found, right) in enumerate(zip(actual, wanted, strict=True)):
        close(dense_layer.whole(found), right.double(), 1e-4, number)
    assert drawn


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_transformers_experts_have_waves(fast_backend, name, on_ranks):
    """Three ranks hold 3, 3 and 2 of the experts."""
    on_ranks(3, transformers_experts, fast_backend, name)


def replicas(backend, options, compiles):
    """Every rank's tokens favour the same experts. Each pass takes the other's spare slots."""
    if "capacity" in options and dist.get_world_size() == 8:
        options = {"capacity": 9000}
    with late(dist.get_rank() % 2 == 0):
        layer, batches = opened(backend, redundant_experts=5, top_k=4, max_tokens=600, **options)
        run, first = traced(layer) if compiles else layer, batches(600, 20, 590)
        for seed in range(3):
            xs = [x + first[0][seed] for x in first]
            with scheduled(seed, 0.8), cheap_copies(), poisoned():
                both = lambda x: run(x) + 0 * layer(-x.detach()).detach()  # noqa: E731
                check(layer, both, xs, 0.08 if "fp8" in options else TOLERANCE[xs[0].dtype])
            load = moe_comm.expert_load(layer, reset=True)[""]
            held = load.per_expert.split(-(-18 // len(xs)))
            assert load.per_rank.max() < max(map(sum, held))


@pytest.mark.parametrize("name", [*OPTIONS, "compiled"])
def test_replicas_travel_beside_the_gemms(heap_backend, name, on_ranks):
    on_ranks(3, replicas, heap_backend, OPTIONS.get(name, {}), name == "compiled")


def out_of_memory(backend):
    layer, batches = opened(backend)
    xs, error = batches(150), torch.OutOfMemoryError("no room")
    with scheduled(0):
        with (
            mock.patch.object(ExpertArgs, "new_tensors", side_effect=error),
            pytest.raises(torch.OutOfMemoryError, match="no room"),
        ):
            layer(xs[0])
        check(layer, layer, xs, TOLERANCE[xs[0].dtype])


def test_ranks_that_all_run_out_of_memory_can_try_again(fast_backend, on_ranks):
    on_ranks(2, out_of_memory, fast_backend)


def overflow(backend):
    layer, batches = opened(backend, capacity=500)
    with scheduled(0) as drawn, torch.no_grad(), poisoned():
        assert layer(batches(150)[0]).isfinite().all() and drawn
    with pytest.raises(moe_comm.CapacityError):
        layer.check()


def test_rows_over_the_capacity_are_left_out_and_reported(heap_backend, on_ranks):
    on_ranks(2, overflow, heap_backend)


def large(backend, options):
    """With the tiles that use TMA, and waves of several turns of them."""
    sizes = {"intermediate": 160, "max_tokens": 2048}
    layer, batches = opened(backend, **sizes | options)
    x = batches(2048, 1500, 2000)[dist.get_rank()].requires_grad_()
    with scheduled(0, share=0):
        expected = results(layer, x)
    for seed in range(12):
        with scheduled(seed) as drawn:
            require_same(results(layer, x), expected, any(s.by_round for s in drawn))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"max_tokens": 600}], ids=["one round", "rounds"])
def test_large_batches(options, on_ranks):
    on_ranks(3, large, "nvshmem", options)


def in_a_graph(backend):
    layer, batches = opened(backend, capacity=9000)
    x, graph = batches(150, 140)[dist.get_rank()].requires_grad_(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream := torch.cuda.Stream()), scheduled(1) as drawn:
        stream.wait_stream(torch.cuda.default_stream())
        results(layer, x)
        with torch.cuda.graph(graph, stream=stream):
            actual = results(layer, x)
    torch.cuda.synchronize()
    for seed in 1, 2, 3:
        x.detach().copy_(batches(150, 140, seed=seed)[dist.get_rank()])
        graph.replay()
        with scheduled(0, share=0):
            require_same(actual, results(layer, x), any(s.by_round for s in drawn))
    assert drawn


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["nvshmem", "worst-3x2"])
def test_both_passes_in_a_graph(backend, on_ranks):
    on_ranks(2, in_a_graph, backend)
