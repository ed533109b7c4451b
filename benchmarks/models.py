"""`parallelize` on one rank, against the same Transformers model with its own grouped GEMM.

Each model has two layers of a published model's sizes, random weights and a small vocabulary. The
experts alone are timed on uniform and skewed routing, and the whole model through `forward`,
`generate` and `Trainer`. With version 5.27, Transformers' own token dispatch is timed too. On
one rank, that shows what it costs without a link.
"""

import argparse
import copy
import fnmatch
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import chain, pairwise, product
from typing import Any

import harness
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from harness import Record
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

import moe_comm

VOCABULARY, LENGTH, NEW_TOKENS = 4096, 512, 32
# What differs from the defaults of each architecture's config, which are a published model's.
MODELS: dict[str, dict[str, Any]] = {
    "qwen3_moe": {"head_dim": 128},
    "mixtral": {},
    "gpt_oss": {"num_local_experts": 32},
    "qwen3_next": {"layer_types": ["full_attention"] * 2},
}


class OwnExperts(nn.Module):
    """A user's SwiGLU experts for `MoELayer`, on PyTorch's grouped GEMM."""

    def __init__(self, like: Any) -> None:
        super().__init__()
        self.gate_up_proj, self.down_proj = like.gate_up_proj, like.down_proj

    def forward(self, tokens: Tensor, counts: Tensor) -> Tensor:
        ends = counts.cumsum(0, dtype=torch.int32)
        gate, up = F.grouped_mm(tokens, self.gate_up_proj.mT, offs=ends).chunk(2, 1)
        return F.grouped_mm(F.silu(gate) * up, self.down_proj.mT, offs=ends)


def as_experts(theirs: Any, top_k: int, max_tokens: int) -> Callable[..., Tensor]:
    """An `MoELayer` with `OwnExperts`, which is called as Transformers calls its experts."""
    (count, hidden, _), router = theirs.down_proj.shape, harness.Recorded()
    own = OwnExperts(theirs)
    layer = moe_comm.MoELayer(
        hidden, None, count, top_k, router=router, experts=own, max_tokens=max_tokens
    )

    def call(x: Tensor, ids: Tensor, weights: Tensor) -> Any:
        router.ids, router.weights = ids, weights
        return layer(x)

    return call


def with_their_dispatch(theirs: Any) -> dict[str, Any]:
    """A copy with Transformers' expert parallelism, if the model has a plan for token dispatch."""
    is_recent = find_spec("transformers.distributed.expert_parallel")
    if not is_recent or "ep_dispatch_experts" not in (theirs.ep_plan or {}).values():
        return {}
    from transformers.distributed.expert_parallel import apply_expert_parallelism

    names = [name for name, _ in chain(theirs.named_parameters(), theirs.named_modules())]
    plan = {n: style for key, style in theirs.ep_plan.items() for n in fnmatch.filter(names, key)}
    group = dist.new_group(backend=dist.get_default_backend_for_device(theirs.device))
    mesh = DeviceMesh.from_group(group, theirs.device.type)
    return {"transformers_ep": apply_expert_parallelism(copy.deepcopy(theirs), mesh, mesh, plan)}


def compare(calls: dict[str, harness.Call], repeats: int) -> Record:
    return {f"{name}_us": us for name, us in harness.in_rotation(calls, 3, repeats).items()}


def experts_alone(
    options: argparse.Namespace, models: dict[str, Any], **labels: str
) -> list[Record]:
    """Both passes. Under skew, expert e is chosen in proportion to 1 / (e + 1)."""
    sides = {name: model.model.layers[0].mlp.experts for name, model in models.items()}
    theirs, config = sides["transformers"], models["transformers"].config
    top_k, count, records = config.num_experts_per_tok, len(theirs.down_proj), []
    if labels["model"] == "qwen3_moe":
        sides["own_experts"] = as_experts(theirs, top_k, max(options.tokens))

    def both_passes(experts: Any, x: Tensor, ids: Tensor, weights: Tensor) -> None:
        owner = experts if isinstance(experts, nn.Module) else theirs
        torch.autograd.grad(experts(x, ids, weights), [x, weights, *owner.parameters()], x.detach())

    for tokens, skew in product(options.tokens, (0, 1)):
        x = theirs.down_proj.new_empty(tokens, config.hidden_size).normal_().requires_grad_()
        chances = torch.arange(1.0, count + 1, device=x.device) ** -skew
        ids = chances.expand(tokens, -1).multinomial(top_k)
        inputs = x, ids, x.new_full(ids.shape, 1 / top_k).requires_grad_()
        with torch.no_grad():
            for experts in sides.values():
                harness.require_close(experts(*inputs), theirs(*inputs).float(), 0.02)
        times = compare({name: partial(both_passes, e, *inputs) for name, e in sides.items()}, 3)
        records.append(harness.report(**labels, call="experts", tokens=tokens, skew=skew, **times))
    return records


def trainer_step(model: Any, ids: Tensor) -> float:
    """The median microseconds of a step with SGD."""
    ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            torch.cuda.synchronize()
            ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=len(ids),
            num_train_epochs=1,
            optim="sgd",
            save_strategy="no",
            disable_tqdm=True,
        )
        data = [{"input_ids": row, "labels": row} for row in ids.cpu()] * 7
        trainer = transformers.Trainer(model, settings, train_dataset=data, callbacks=[Clock()])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return round(1e6 * statistics.median(later - end for end, later in pairwise(ends[1:])))


def whole_model(models: dict[str, Any], **labels: str) -> list[Record]:
    ids = torch.randint(VOCABULARY, (8, LENGTH), device=models["moe_comm"].device)
    with torch.no_grad():
        # Rounding changes the experts of a few tokens.
        theirs = models["transformers"](ids).logits.float()
        for model in models.values():
            harness.require_close(model(ids).logits, theirs, 0.2)
        times = compare({name: partial(model, ids) for name, model in models.items()}, 3)
    records = [harness.report(**labels, call="forward", tokens=ids.numel(), **times)]
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "pad_token_id": 0}
    times = compare({n: partial(m.generate, ids[:, :8], **lengths) for n, m in models.items()}, 1)
    times = {name: round(us / NEW_TOKENS) for name, us in times.items()}
    records.append(harness.report(**labels, call="generate", tokens=len(ids), **times))
    times = {f"{name}_us": trainer_step(model, ids) for name, model in models.items()}
    return [*records, harness.report(**labels, call="Trainer", tokens=ids.numel(), **times)]


def run(options: argparse.Namespace) -> list[Record]:
    records = []
    for case in options.models:
        name, _, dtype = case.partition(":")
        sizes = {"num_hidden_layers": 2, "vocab_size": VOCABULARY, "eos_token_id": 1}
        config = transformers.AutoConfig.for_model(name, **sizes | MODELS[name])
        with torch.device("cuda"):
            theirs = transformers.AutoModelForCausalLM.from_config(
                config, dtype=dtype or "bfloat16", experts_implementation="grouped_mm"
            ).eval()
        ours = moe_comm.parallelize(copy.deepcopy(theirs), max_tokens=max(options.tokens))
        models = {"moe_comm": ours, "transformers": theirs} | with_their_dispatch(theirs)
        records += experts_alone(options, models, model=case)
        records += [] if dtype else whole_model(models, model=case)
    return records


def arguments() -> argparse.ArgumentParser:
    parser = harness.parser(__doc__, ranks=1)
    parser.add_argument(
        "--tokens", type=int, nargs="+", default=[128, 8192], help="for the experts"
    )
    parser.add_argument(
        "--models",
        nargs="+",
        default=[*MODELS, "qwen3_moe:float16"],
        help="with a dtype, only the experts are timed",
    )
    return parser


if __name__ == "__main__":
    harness.main(run, arguments().parse_args())
