"""Loads a checkpoint so that each rank reads only its own experts."""

import copy
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from moe_comm.formats.quant import MX_GROUP
from moe_comm.nn import optimizers
from moe_comm.nn.balance.slots import has_slots
from moe_comm.nn.hf import private_api
from moe_comm.nn.hf.architectures import find_experts
from moe_comm.nn.quantised import MATRICES, MXFP4_SCALES


def _keep_training_state(model: Any, loaded: Any) -> None:
    """`from_pretrained` makes a new model, which is trainable and in evaluation mode."""
    before = dict(model.named_modules())
    loaded.train(model.training)  # Hub kernels follow the mode, and some have no backward pass.
    for name, module in loaded.named_modules():
        if (old := before.get(name)) is None:
            continue
        module.training = old.training
        vars(module).update({k: v for k, v in vars(old).items() if "_checkpointing" in k})
        trained = {key: p.requires_grad for key, p in old.named_parameters(recurse=False)}
        for key, parameter in module.named_parameters(recurse=False):
            if not trained.get(key, any(trained.values())):  # A quantiser adds scales.
                parameter.requires_grad_(False)
    if private_api.inputs_require_grad(model):
        loaded.enable_input_require_grads()


def _load(
    model: Any, checkpoint: str | os.PathLike[str], shard: Callable[[nn.Module], None], **more: Any
) -> Any:
    sharding_first = private_api.before_loading_weights(type(model), shard)
    kept = {"config": model.config, "dtype": model.dtype, "use_kernels": model.use_kernels}
    return sharding_first.from_pretrained(checkpoint, **kept | more)


def _quantization(config: Any) -> dict[str, Any]:
    given = getattr(config, "quantization_config", None) or {}
    return given if isinstance(given, dict) else vars(given)


def _is_mxfp4(config: Any) -> bool:
    fields = _quantization(config)
    return fields.get("quant_method") == "mxfp4" and not fields.get("dequantize")


def _load_mxfp4(
    model: Any, checkpoint: str | os.PathLike[str], shard: Callable[[nn.Module], None]
) -> Any:
    """Loads the bytes as they are. Transformers' quantiser would pack them for its kernels."""
    from transformers.quantizers.quantizers_utils import should_convert_module

    config = copy.deepcopy(model.config)
    given = vars(config).pop("quantization_config")
    left_out = _quantization(model.config).get("modules_to_not_convert")

    def make_room_and_shard(empty: nn.Module) -> None:
        for path, module in find_experts(empty).items():
            for name in MATRICES if should_convert_module(path, left_out) else ():
                experts, depth, width = (matrix := getattr(module, name)).shape
                size = experts, width, depth // MX_GROUP
                for key, shape in (name, (*size, MX_GROUP // 2)), (name + MXFP4_SCALES, size):
                    setattr(
                        module, key, nn.Parameter(matrix.new_empty(shape, dtype=torch.uint8), False)
                    )
        shard(empty)

    names = {f"{name}_blocks": f"{name}(?!_)" for name in MATRICES}  # Saving reverses these.
    loaded = _load(model, checkpoint, make_room_and_shard, config=config, key_mapping=names)
    loaded.config.quantization_config = given
    return loaded


def load(
    model: Any, checkpoint: str | os.PathLike[str], shard: Callable[[nn.Module], None]
) -> None:
    """`shard` is given the model without weights, after a quantiser has replaced its modules."""
    loaded = (_load_mxfp4 if _is_mxfp4(model.config) else _load)(model, checkpoint, shard)
    if not any(map(has_slots, loaded.modules())):
        raise ValueError(
            f"checkpoint={checkpoint!r} was loaded whole, by a path of Transformers that cannot "
            "load a rank's part. Save it with a plain save_pretrained, and pass that."
        )
    _keep_training_state(model, loaded)
    for old in model.parameters():
        optimizers.replace(old, None)
    model.__dict__ = loaded.__dict__
