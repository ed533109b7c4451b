"""`torch.compile` takes whole layers, forward and backward."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.dense_layer import HIDDEN, TOP_K, check, close, device, inputs, loss, make_layer, whole
from support.harness import dispatcher, oracle_for
from support.oracle import Case
from torch._dynamo import compiled_autograd
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

from moe_comm import SigmoidRouter
from moe_comm.runtime.engine import Engine

BACKEND = "nvshmem" if torch.cuda.is_available() else "gloo"


def compiled(function, **options):
    torch._dynamo.reset()
    counters.clear()
    return torch.compile(function, fullgraph=True, **options)


def changing_batches():
    layer = make_layer(shared_experts=16)
    run = compiled(layer, dynamic=True)
    for seed, tokens in enumerate([(9, 20), (33, 2), (5, 70)]):
        check(layer, run, inputs(tokens, seed))
    assert counters["stats"]["unique_graphs"] == 1


def test_inductor_compiles_once_for_any_routing_and_token_count(on_ranks):
    on_ranks(2, changing_batches)


def traced(name):
    options, tolerance = {
        "fp8-in-two-micro-batches": ({"fp8": True, "micro_batches": 2}, 0.08),
        "checkpointed-with-capacity": ({"capacity": 90, "redispatch": True}, 1e-4),
    }[name]
    layer = make_layer(**options)
    function = partial(checkpoint, layer, use_reentrant=False) if "checkpointed" in name else layer
    run = compiled(lambda x: function(x), backend="aot_eager", dynamic=True)
    for tokens in (9, 20), (0, 7):
        check(layer, run, inputs(tokens), tolerance)


@pytest.mark.parametrize("name", ["fp8-in-two-micro-batches", "checkpointed-with-capacity"])
def test_other_forms_trace(name, on_ranks):
    on_ranks(2, traced, name)


def with_compiled_autograd():
    layer, xs = make_layer(), inputs((9, 20)[: dist.get_world_size()])
    check(layer, layer, xs)
    leaves = [x := xs[dist.get_rank()].requires_grad_(), *layer.parameters()]
    expected = torch.autograd.grad(loss(layer(x)), leaves)
    layer.zero_grad()
    total = loss(layer(x))
    torch._dynamo.reset()
    # With several ranks, DTensor's own backward pass breaks the graph.
    with compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=len(xs) == 1)):
        total.backward()
    for leaf, grad in zip(leaves, expected, strict=True):
        close(whole(leaf.grad), whole(grad).double(), 1e-5, "gradient")


@pytest.mark.parametrize("ranks", [1, 2])
def test_compiled_autograd_follows_an_eager_forward_pass(ranks, in_a_job):
    """It needs NCCL on a GPU: PyTorch 2.11 gathers the gradient of an uneven DTensor here."""
    in_a_job(ranks, with_compiled_autograd)


def without_fullgraph():
    layer = make_layer()
    torch._dynamo.reset()
    run, x = torch.compile(layer, backend="aot_eager"), inputs((9, 20))
    check(layer, run, x)
    with torch.inference_mode():
        mine = x[dist.get_rank()].detach()
        close(run(mine), layer(mine).double(), 1e-5, "result")


def test_graph_breaks_and_inference_mode(on_ranks):
    on_ranks(2, without_fullgraph)


def test_sigmoid_router_balance_loss_and_autocast_trace():
    layer, x = (
        make_layer(experts=8, router=SigmoidRouter(HIDDEN, 8, TOP_K, groups=2)),
        inputs([9])[0],
    )
    run = compiled(layer, backend="aot_eager", dynamic=True)
    with torch.autocast(device().type, torch.bfloat16), torch.no_grad():
        results = (function(x, return_balance_loss=True) for function in (run, layer))
        for actual, expected in zip(*results, strict=True):
            close(actual, expected.double(), 0.01, "result")


def order():
    case = Case((6, 20))
    with dispatcher(BACKEND, case) as ep:
        oracle = oracle_for(ep, case)

        def calls(x, ids, weights):
            ep.dispatch(x * 3, ids, weights, capacity=99)  # Nothing uses this.
            first, second = (ep.dispatch(x * n, ids, weights, layout="rank") for n in (1, 2))
            late = ep.combine(second.tokens, second.plan)
            return ep.combine(first.tokens, first.plan), late

        # Only one rank compiles. If it dropped or moved a call, the two would not match.
        once, twice = (compiled(calls) if dist.get_rank() == 0 else calls)(*oracle.inputs())
        x, ids, _ = oracle.inputs()
        visits = sum(torch.isin(ids, held).any(1, keepdim=True) for held in oracle.held)
        assert torch.equal(once, x * visits) and torch.equal(twice, 2 * x * visits)
        assert torch.equal(ep.stats().rows_per_expert, 3 * oracle.counts)


def test_communication_is_neither_dropped_nor_reordered(on_ranks):
    on_ranks(2, order)


@contextmanager
def counted_calls():
    """Lists the engines' calls. A mock would keep their tensors alive, which CUDA graphs refuse."""
    made = []

    def counting(call):
        return lambda engine, args: made.append(call.__name__) or call(engine, args)

    both = {name: counting(getattr(Engine, name)) for name in ("dispatch", "combine")}
    with mock.patch.multiple(Engine, **both):
        yield made


def training_step():
    layer = make_layer(capacity=96)
    with counted_calls() as made:
        check(layer, compiled(layer, backend="aot_eager"), inputs((16, 12), 0))
    return made


def test_a_training_step_makes_five_calls(on_ranks):
    assert on_ranks(2, training_step)[0] == ["dispatch", "combine"] * 2 + ["combine"]


def cuda_graphs():
    layer = make_layer(capacity=96, dtype=torch.bfloat16)
    run = compiled(layer, mode="reduce-overhead")
    calls = []
    for seed in range(6):
        torch.compiler.cudagraph_mark_step_begin()
        with counted_calls() as made:
            check(layer, run, inputs((16, 12), seed, torch.bfloat16), 0.03)
        calls.append(len(made))
    assert calls[0] == 5 and calls[-2:] == [0, 0], calls  # A replay runs none of it in Python.


@pytest.mark.gpu
def test_reduce_overhead_with_a_fixed_capacity(on_ranks):
    on_ranks(2, cuda_graphs)
