"""The oracle for `MoELayer`: every expert runs on every token, in one process."""

from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor

import moe_comm
from moe_comm.formats.spares import Costs
from moe_comm.runtime import replicas

HIDDEN, WIDTH, EXPERTS, TOP_K = 64, 32, 7, 3


def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def make_layer(seed=0, experts=EXPERTS, **options):
    torch.manual_seed(seed)
    sizes = {"hidden": HIDDEN, "intermediate": WIDTH, "num_experts": experts, "top_k": TOP_K}
    return moe_comm.MoELayer(**sizes | {"max_tokens": 32, "timeout": 120} | options)


@contextmanager
def cheap_copies(rows=1):
    """Lets small batches be worth replicas."""
    with mock.patch.dict(replicas.COSTS, dict.fromkeys(("cpu", "cuda"), Costs(rows, 2 * rows))):
        yield


def traced(layer, **options):
    """Ranks serve many tests, whose compiles would add up to Dynamo's limit."""
    torch.compiler.reset()
    return torch.compile(layer, **{"backend": "aot_eager", "fullgraph": True} | options)


def whole(value):
    """Through the CPU, since gloo has few collectives for GPU tensors."""
    if not isinstance(value, DTensor):
        return value.detach().clone()
    sharded = value.device_mesh.ndim == 1 and value.placements[0].is_shard()
    if not (sharded and value.is_cuda) or dist.get_backend() == "nccl":
        return value.detach().full_tensor()
    parts = [None] * value.device_mesh.size()
    dist.all_gather_object(
        parts, value.detach().to_local().cpu(), group=value.device_mesh.get_group()
    )
    return torch.cat(parts).to(value.device)


def inputs(tokens, seed=0, dtype=torch.float32):
    """Every rank's."""
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(count, HIDDEN, generator=generator).to(device(), dtype) for count in tokens]


def mlp(x, gate_up, down):
    gate, up = (x @ gate_up.T).chunk(2, -1)
    return (F.silu(gate) * up) @ down.T


def forward(state, x, ids=None):
    probabilities = (x @ state["router.weight"].T).softmax(1)
    ids = probabilities.topk(TOP_K).indices if ids is None else ids
    weights = probabilities * torch.zeros_like(probabilities).scatter(1, ids, 1)
    weights = weights / weights.sum(1, keepdim=True)
    prefix = next(name for name in state if name.endswith("gate_up_proj"))[: -len("gate_up_proj")]
    experts = zip(state[f"{prefix}gate_up_proj"], state[f"{prefix}down_proj"], strict=True)
    out = sum(weights[:, [number]] * mlp(x, *expert) for number, expert in enumerate(experts))
    if "shared_experts.down_proj.weight" in state:
        out = out + mlp(x, *(state[f"shared_experts.{n}_proj.weight"] for n in ("gate_up", "down")))
    return out


def loss(out):
    return out.float().sin().sum()


def close(actual, expected, tolerance, name):
    assert actual.shape == expected.shape, name
    error = (actual.double() - expected).norm()
    assert error <= tolerance * expected.norm(), (name, float(error / expected.norm()))


def check(layer, run, xs, tolerance=1e-4, reduced=False):
    """`run` calls the layer. With `reduced`, it averages the ranks' gradients itself."""
    rank, ranks = (dist.get_rank() if len(xs) > 1 else 0), len(xs)
    state = {name: whole(p).double().requires_grad_() for name, p in layer.named_parameters()}
    layer.zero_grad()
    x = xs[rank].clone().requires_grad_()
    out = run(x)
    loss(out).backward()

    # Rounding may decide between two experts, so in low precision the oracle is given the choice.
    with torch.no_grad():
        choices = [layer.router(part)[0] if tolerance > 1e-3 else None for part in xs]
    doubles = [part.double().requires_grad_() for part in xs]
    outs = [forward(state, part, ids) for part, ids in zip(doubles, choices, strict=True)]
    own = torch.autograd.grad(loss(outs[rank]), [doubles[rank], *state.values()], retain_graph=True)
    mean = torch.autograd.grad(sum(map(loss, outs)) / ranks, [*state.values()])
    close(out, outs[rank], tolerance, "output")
    close(x.grad, own[0], tolerance, "x")
    for (name, p), alone, averaged in zip(layer.named_parameters(), own[1:], mean, strict=True):
        expected = averaged if reduced or name.startswith("experts") else alone
        close(whole(p.grad), expected, tolerance, name)
