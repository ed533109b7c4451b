"""Makes TRL's trainers take a model with sharded experts. Other models are not affected."""

import sys
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moe_comm.nn.hf import private_api
from moe_comm.nn.hf.private_api import Patch
from moe_comm.nn.hf.training import Original, has_sharded_model
from moe_comm.nn.sharding import sharded_experts
from moe_comm.nn.state_dict import named_full_tensors, on_every_rank

_WITH_A_REFERENCE = "DPOTrainer", "GRPOTrainer", "KTOTrainer", "RLOOTrainer"
# What TRL gives its loader when the user has set nothing.
_USUAL_OPTIONS = {"attn_implementation", "device_map", "dtype", "trust_remote_code"}


def _reference(load: Original, policy: Any, path: str, **options: Any) -> Any:
    """The model at `path`, of which each rank reads only the experts that it has of `policy`."""
    from moe_comm.nn.parallelize import parallelize_like

    if {*options} - _USUAL_OPTIONS:  # Such as a revision, which names other weights.
        return parallelize_like(policy, load(path, **options).eval(), None)
    dtype = options.get("dtype")
    with torch.device("meta"):
        model = type(policy)(type(policy.config).from_dict(policy.config.to_dict()))
    model.set_attn_implementation(options["attn_implementation"])
    dtype = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    return parallelize_like(policy, model.to(dtype or policy.dtype).eval(), path)


def _init(original: Original, trainer: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    """TRL would load the reference model whole, on every rank."""
    init = partial(original, trainer, model, *args, **kwargs)
    if not has_sharded_model(model) or private_api.saves_adapters(model):
        return init()
    module = sys.modules[original.__module__]
    load = partial(_reference, module.create_model_from_path, model)
    with private_api.replaced(module, "create_model_from_path", load):
        return init()


@torch.no_grad()
def _mix(model: nn.Module, target: nn.Module, alpha: float) -> None:
    for old, new in zip(target.parameters(), model.parameters(), strict=True):
        old.lerp_((new if isinstance(old, DTensor) else on_every_rank(new)).to(old.dtype), alpha)


def _sync_reference(original: Original, callback: Any, *args: Any, **kwargs: Any) -> None:
    """A reference that the user has passed may be whole."""
    if not has_sharded_model(kwargs.get("model")):
        return original(callback, *args, **kwargs)
    with private_api.replaced(callback, "sync_target_model", _mix):
        return original(callback, *args, **kwargs)


def _begin_average(
    original: Original, callback: Any, *args: Any, model: Any, **kwargs: Any
) -> None:
    """BEMA follows whole copies of the experts, on its own device."""
    begin, own = (
        partial(original, callback, *args, model=model, **kwargs),
        private_api.unwrapped(callback, model),
    )
    if not sharded_experts(own):
        return begin()
    state = {name: value.to(callback.device) for name, value in named_full_tensors(own)}
    parameters = [
        (
            name,
            nn.Parameter(state[name], value.requires_grad) if isinstance(value, DTensor) else value,
        )
        for name, value in own.named_parameters()
    ]
    with (
        private_api.replaced(own, "state_dict", state.copy),
        private_api.replaced(own, "named_parameters", parameters.copy),
    ):
        return begin()


@torch.no_grad()
def _update_average(
    original: Original,
    callback: Any,
    args: Any,
    state: Any,
    control: Any,
    model: Any,
    **kwargs: Any,
) -> None:
    steps = state.global_step - callback.update_after
    if steps >= 0 and not steps % callback.update_freq:
        own = private_api.unwrapped(callback, model)
        for name, copy in zip(callback.param_names, callback.thetat_params, strict=True):
            if isinstance(value := own.get_parameter(name), DTensor) and value is not copy:
                copy.copy_(on_every_rank(value))
    return original(callback, args, state, control, model, **kwargs)


def _parameters_for_vllm(original: Original, generation: Any) -> Iterator[tuple[str, Tensor]]:
    return ((name, on_every_rank(value)) for name, value in original(generation))


def _merge_for_vllm(original: Original, layer: Any, weight: Tensor) -> Tensor:
    """TRL has gathered the weight, and an adapter's product is sharded as that was."""
    if isinstance(weight, DTensor) or not sharded_experts(layer):
        return original(layer, weight)
    sharded = layer.get_delta_weight
    with private_api.replaced(layer, "get_delta_weight", lambda name: on_every_rank(sharded(name))):
        return original(layer, weight)


@cache
def _install() -> None:
    callbacks, vllm = "trl.trainer.callbacks", "trl.generation.vllm_generation"
    patches = [
        *(Patch(f"trl:{name}", "__init__", _init) for name in _WITH_A_REFERENCE),
        Patch(f"{callbacks}:SyncRefModelCallback", "on_step_end", _sync_reference),
        Patch(f"{callbacks}:BEMACallback", "on_train_begin", _begin_average),
        Patch(f"{callbacks}:BEMACallback", "on_step_end", _update_average),
        Patch(f"{vllm}:VLLMGeneration", "_iter_model_params", _parameters_for_vllm),
        Patch(vllm, "_merge_lora", _merge_for_vllm),
    ]
    private_api.patch_all(patches, ("trl:GRPOTrainer", "train"), has_sharded_model)


def install_if_imported() -> None:
    """TRL's trainers take seconds to import, and may import vLLM."""
    if "trl" in sys.modules:
        _install()


def _init_any_trainer(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> None:
    if has_sharded_model(*args, *kwargs.values()):
        install_if_imported()
    return original(trainer, *args, **kwargs)


def watch_trainers() -> None:
    """Serves a TRL that is imported after `parallelize`, though its first reference is whole."""
    Patch("transformers:Trainer", "__init__", _init_any_trainer).apply()
