"""An MoE layer at Qwen3-30B-A3B's shape: the time and memory of its passes, and decoding.

One rank is compared with SonicMoE, Transformers and Liger's fused MoE, if they are installed. It
also runs inference, on quantised experts too, and beside vLLM's layers if that is installed.
Several are compared with a layer on DeepEP if that is installed, and with one on
`all_to_all_single`, which over gloo is good only for its memory.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import harness
import inference
import other_layers
import rivals
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import Record
from other_layers import Layer
from torch import Tensor, nn

from moe_comm import MoELayer
from moe_comm.nn.sharding import local


def new_layer(options: argparse.Namespace, like: Any = None, **more: Any) -> Any:
    """It shares the router and the experts of `like`."""
    sizes = options.hidden, options.width, options.experts, options.top_k
    more = {"max_tokens": max(options.tokens), "ranks_per_node": options.ranks_per_node} | more
    layer = MoELayer(*sizes, dtype=torch.bfloat16, **more)
    if like is not None:
        layer.router, layer.experts = like.router, like.experts
    return layer


def new_tokens(options: argparse.Namespace, tokens: int) -> Tensor:
    return torch.randn(1, tokens, options.hidden, dtype=torch.bfloat16, device="cuda")


def bare_gemms(layer: Any, x: Tensor) -> dict[str, harness.Call]:
    """The six GEMMs alone: PyTorch's grouped ones, and `bmm` with the rows split evenly."""
    counts = layer.router(x)[0].flatten().bincount(minlength=layer.num_experts).cpu()
    dist.all_reduce(counts)
    ends = counts[layer.local_experts].cumsum(0).int().cuda()
    weights = [local(parameter).detach() for parameter in layer.experts.parameters()]
    sides = [[x.new_empty(int(ends[-1]), n).normal_() for n in w.shape[1:]] for w in weights]

    def grouped() -> None:
        for weight, (grad, rows) in zip(weights, sides, strict=True):
            for left, right in (rows, weight.mT), (grad, weight), (grad.T, rows):
                F.grouped_mm(left, right, offs=ends)

    def dense() -> None:
        for weight, pair in zip(weights, sides, strict=True):
            size = len(ends), len(pair[0]) // len(ends)
            grad, rows = (side[: size[0] * size[1]].unflatten(0, size) for side in pair)
            for left, right in (rows, weight.mT), (grad, weight), (grad.mT, rows):
                torch.bmm(left, right)

    return {"grouped_us": grouped, "dense_us": dense}


def both_passes(module: Layer, layer: nn.Module, x: Tensor) -> harness.Call:
    """`layer` has the parameters."""
    direction, leaves = torch.randn_like(x), [x, *layer.parameters()]

    def call() -> None:
        for leaf in leaves:
            leaf.grad = None
        module(x).backward(direction)

    return call


def memory(module: Layer, layer: nn.Module, x: Tensor) -> Record:
    """What a forward pass keeps, beside its output, and the most that both passes allocate."""
    layer.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = module(x)
    kept = torch.cuda.memory_allocated() - before - out.nbytes
    out.backward(out.detach())
    sizes = {"kept_mib": kept, "peak_mib": torch.cuda.max_memory_allocated() - before}
    return {name: round(max(harness.everyone(size)) / 2**20) for name, size in sizes.items()}


def in_a_graph(layer: nn.Module, x: Tensor) -> harness.Call:
    """Both passes in a CUDA graph, which leaves out the host."""
    # A leaf that is older than the capture would have its gradient added on another stream.
    x, direction, graph = x.detach().requires_grad_(), torch.randn_like(x), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        expected = torch.autograd.grad(layer(x), [x, *layer.parameters()], direction)[0].float()
    with torch.cuda.graph(graph, stream=stream):
        grads = torch.autograd.grad(layer(x), [x, *layer.parameters()], direction)
    graph.replay()
    harness.require_close(grads[0], expected, 1e-6)
    return partial(lambda *_: graph.replay(), layer, x, direction)  # Which keeps them alive.


def candidates(options: argparse.Namespace, layer: Any) -> dict[str, Any]:
    """The layers to time, by name."""
    alone, makers = dist.get_world_size() == 1, dict[str, Callable[[], Any]]()
    compiled = partial(torch.compile, fullgraph=True, dynamic=True)
    makers["moe_comm"], makers["moe_comm compiled"] = lambda: layer, lambda: compiled(layer)
    makers["moe_comm redispatch"] = partial(new_layer, options, layer, redispatch=True)
    makers["moe_comm fp8_gemms"] = partial(new_layer, options, layer, fp8_gemms=True)
    if alone and find_spec("sonicmoe"):
        makers["sonic"] = partial(other_layers.Sonic, layer)
    if alone and find_spec("transformers"):
        makers["transformers"] = block = partial(other_layers.transformers_block, options, layer)
        makers["transformers compiled"] = lambda: compiled(block())
    if alone and find_spec("liger_kernel"):
        makers["liger"] = partial(other_layers.liger, layer)
    if not alone and rivals.real_deep_ep():
        example = new_tokens(options, max(options.tokens))
        makers["deep_ep"] = partial(other_layers.on_deep_ep, layer, options.deep_ep_sms, example)
    if not alone:
        makers["all_to_all_single"] = partial(other_layers.all_to_all, layer)
    return {name: make() for name, make in makers.items() if name in (options.layers or makers)}


def passes_of(
    options: argparse.Namespace, name: str, module: Any, layer: Any, x: Tensor
) -> tuple[dict[str, harness.Call], Record]:
    """Checks a candidate against `layer`. Returns its calls to time, and its `memory`."""
    results = [
        (out := each(x), *torch.autograd.grad(out, x, x.detach())) for each in (module, layer)
    ]
    for actual, expected in zip(*results, strict=True):
        # Rounding in a router changes the experts of a few tokens.
        harness.require_close(actual.detach(), expected.detach().float(), 0.2)
    del results, out
    owner = module if name == "sonic" else layer
    calls: dict[str, harness.Call]
    calls = {"forward_us": partial(module, x), "both_us": both_passes(module, owner, x)}
    calls["both_us"]()
    sizes = memory(module, owner, x)
    if name == "all_to_all_single" and dist.get_backend() == "gloo":
        return {}, sizes
    if name == "sonic":
        calls["graph_us"] = in_a_graph(module, x)
    elif name in ("moe_comm", "moe_comm fp8_gemms") and dist.get_world_size() == 1:
        fixed = {"capacity": x.shape[1] * options.top_k, "fp8_gemms": module.fp8_gemms}
        calls["graph_us"] = in_a_graph(new_layer(options, module, **fixed), x)
    if options.profile and name in ("moe_comm", "moe_comm fp8_gemms", "sonic", "deep_ep"):
        harness.profile_later(f"{name}, {x.shape[1]} tokens", calls["both_us"])
    return calls, sizes


def training(options: argparse.Namespace, layer: Any) -> list[Record]:
    modules, records = candidates(options, layer), []
    for tokens in options.tokens:
        x = new_tokens(options, tokens)
        calls: dict[tuple[str | None, str], harness.Call]
        calls = {(None, kind): call for kind, call in bare_gemms(layer, x[0]).items()}
        sizes = dict[str, Record]()
        for name, module in modules.items():
            harness.say(f"checking {name} on {tokens} tokens")  # Its first call may compile.
            own, sizes[name] = passes_of(options, name, module, layer, x.requires_grad_())
            calls |= {(name, kind): call for kind, call in own.items()}
        times = defaultdict[str | None, Record](dict)
        for (owner, kind), time in harness.in_rotation(calls).items():
            times[owner][kind] = time
        records.append(harness.report(tokens=tokens, **times[None]))
        for name in modules:
            if found := times[name]:
                found["over_dense"] = found["both_us"] / times[None]["dense_us"]
            records.append(harness.report(tokens=tokens, layer=name, **sizes[name], **found))
    (dispatcher,) = layer._pool.dispatchers.values()
    return [*records, harness.report(heap_mib=dispatcher.heap_bytes / 2**20)]


def run(options: argparse.Namespace) -> list[Record]:
    torch.manual_seed(0)
    layer = new_layer(options)
    torch.manual_seed(1 + dist.get_rank())
    records = [] if options.no_training else training(options, layer)
    if dist.get_world_size() == 1:
        records += inference.run(options, layer)
    return records


def arguments() -> argparse.ArgumentParser:
    parser = harness.parser(__doc__, ranks=1)
    parser.set_defaults(hidden=2048)
    parser.add_argument("--tokens", type=int, nargs="+", default=[4096, 16384], help="a rank")
    parser.add_argument("--decode", type=int, nargs="*", default=[1, 8, 128], help="tokens")
    parser.add_argument("--deep-ep-sms", type=int, default=16, help="for its transfers")
    parser.add_argument("--layers", nargs="+", help="only these, by their names in the results")
    parser.add_argument("--formats", nargs="*", default=["fp8", "mxfp4"], help="of stored experts")
    parser.add_argument("--no-training", action="store_true", help="only the forward pass")
    parser.add_argument("--experts", type=int, default=128, help="in all")
    parser.add_argument("--width", type=int, default=768, help="of an expert")
    parser.add_argument("--top-k", type=int, default=8, help="experts for a token")
    return parser


if __name__ == "__main__":
    harness.main(run, arguments().parse_args())
