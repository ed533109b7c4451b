"""Expert parallelism for Transformers models, through the experts interface that they share."""

import copy
import os
from functools import partial
from typing import Any, TypeVar, Unpack

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from moe_comm.formats.config import DTYPES
from moe_comm.fp8 import dequantize_fp8
from moe_comm.nn.grouped_mm import grouped_mm, require_aligned
from moe_comm.nn.pool import DispatcherOptions, Pool, compute_dtype
from moe_comm.nn.sharding import Sharding, local, sharding_of
from moe_comm.runtime import validate
from moe_comm.utils import checks, private_api

Model = TypeVar("Model", bound=nn.Module)

_IMPLEMENTATION = "moe_comm"


def _projections(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def _experts_forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    x, (pool, held, fp8) = hidden_states.to(compute_dtype(hidden_states)), self._moe_comm
    calls = pool.calls(x, int(x.shape[-1]), int(top_k_index.shape[-1]))
    batch = calls.dispatch(x, pool.guard_ids(top_k_index), top_k_weights, fp8=fp8)
    rows = batch.tokens
    if batch.scales is not None:
        rows = dequantize_fp8(rows, batch.scales, x.dtype, source=batch.source)
    ends = batch.offsets[:held]

    def project(name: str, rows: Tensor) -> Tensor:
        weight = local(getattr(self, name))
        out = grouped_mm(rows.to(x.dtype), weight if self.is_transposed else weight.mT, ends)
        if not self.has_bias:
            return out
        numbers = torch.arange(rows.shape[0], dtype=torch.int32, device=rows.device)
        biases = local(getattr(self, f"{name}_bias")).to(out.dtype)
        return out + nn.functional.embedding(torch.bucketize(numbers, ends, right=True), biases)

    first, second = _projections(self)
    activation = private_api.gate_of(self) if self.has_gate else self.act_fn
    y = project(second, activation(project(first, rows)))
    return calls.combine(y, batch.plan).to(hidden_states.dtype)


def _find_experts(model: nn.Module) -> list[Any]:
    """Returns a model's experts modules, having checked them all."""
    marks = "has_gate", "has_bias", "is_transposed", "config"
    found: dict[str, Any] = {
        name: module
        for name, module in model.named_modules()
        if all(hasattr(module, mark) for mark in marks)
    }
    if not found:
        raise ValueError(
            f"model is a {type(model).__name__}, with no experts that use the experts interface of "
            "Transformers 5. Pass a mixture-of-experts model, or build one from moe_comm.MoELayer."
        )
    for name, module in found.items():
        if sharding_of(module) is not None:
            raise ValueError(f"model's {name} is sharded already. Call parallelize once.")
        weights, parameters = _projections(module), dict(module.named_parameters())
        expected = {*weights, *(f"{weight}_bias" for weight in weights if module.has_bias)}
        if {*parameters} != expected or any(p.dtype not in DTYPES for p in parameters.values()):
            shown = {key: value.dtype for key, value in parameters.items()}
            raise ValueError(
                f"model's {name} has the parameters {shown}. Load it unquantised, so that it has "
                f"only {sorted(expected)}, in bfloat16, float16 or float32."
            )
        for width in parameters["down_proj"].shape[1:]:
            require_aligned(f"a width of {name}", width)
    return list(found.values())


def _shard(
    model: nn.Module, group: object, device: torch.device, fp8: bool, options: DispatcherOptions
) -> None:
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    ALL_EXPERTS_FUNCTIONS.register(_IMPLEMENTATION, _experts_forward)
    configs = {}
    for module in _find_experts(model):
        sharding = Sharding.of(group, module.down_proj.shape[0], device)
        module._moe_comm = Pool.of(sharding, options), len(sharding.held), fp8
        sharding.shard(module, device)
        sharding.mark(module)
        # The model's own config stays as it is: `generate` changes it, and checkpoints store it.
        if id(module.config) not in configs:
            configs[id(module.config)] = module.config, copy.deepcopy(module.config)
        module.config = configs[id(module.config)][1]
        private_api.select_experts(module.config, _IMPLEMENTATION)


def _load(model: Any, checkpoint: str | os.PathLike[str], shard: Any) -> None:
    """Loads a checkpoint into a sharded model, so that each rank reads only its own experts."""
    kind = type(model)

    def __init__(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        kind.__init__(self, *args, **kwargs)
        shard(self)

    # The loader finds a model's conversions by the name and the module of its class.
    sharded: Any = type(
        kind.__name__, (kind,), {"__init__": __init__, "__module__": kind.__module__}
    )
    loaded = sharded.from_pretrained(checkpoint, config=model.config, dtype=model.dtype)
    model.__dict__ = loaded.__dict__


def parallelize(
    model: Model,
    group: "dist.ProcessGroup | DeviceMesh | None" = None,
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    fp8: bool = False,
    device: torch.device | str | int | None = None,
    **options: Unpack[DispatcherOptions],
) -> Model:
    """Shards the experts of a Transformers 5 model in place, moves it to `device`, and returns it.

    Every rank then calls the model in the same order, each on its own inputs. The experts'
    gradients are those of the mean of the ranks' losses.

    Args:
        model: Its routers, activations and biases stay its own.
        group: A process group, or one dimension of a device mesh. None is the default group.
        checkpoint: A name or path for `from_pretrained`. Each rank reads only its own experts from
            it. Build `model` on the meta device for this.
        fp8: Whether tokens are dispatched as e4m3.
        device: The model's GPU if it is on one; else the current GPU, or the CPU if there is none.
        options: For the `Dispatcher`. `max_tokens` is 4,096 by default.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}. Pass a Transformers model.")
    checks.choice("fp8", fp8, (False, True))
    present = _find_experts(model)[0].down_proj.device
    place = validate.device(present if device is None and present.type == "cuda" else device)
    shard = partial(_shard, group=group, device=place, fp8=fp8, options=options)
    if checkpoint is None:
        shard(model)
    else:
        _load(model, checkpoint, shard)
    if checkpoint is not None or present.type != "meta":
        model.to(place)
    if hasattr(model, "generate") and Sharding.of(group, 1, place).mesh is not None:
        # A rank whose text has ended must go on serving its experts.
        generator: Any = model
        generator.generate = partial(generator.generate, synced_gpus=True)
    return model
