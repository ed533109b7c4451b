"""Loads a checkpoint so that each rank reads only its own experts."""

import os
from collections.abc import Callable
from typing import Any

from torch import nn

from moe_comm.nn import optimizers
from moe_comm.nn.balance.slots import has_slots
from moe_comm.nn.hf import private_api


def _keep_training_state(model: Any, loaded: Any) -> None:
    """`from_pretrained` makes a new model, which is trainable and in evaluation mode."""
    before = dict(model.named_modules())
    for name, module in loaded.named_modules():
        if (old := before.get(name)) is None:
            module.training = model.training
            continue
        module.training = old.training
        vars(module).update({k: v for k, v in vars(old).items() if "_checkpointing" in k})
        trained = {key: p.requires_grad for key, p in old.named_parameters(recurse=False)}
        for key, parameter in module.named_parameters(recurse=False):
            if not trained.get(key, any(trained.values())):  # A quantiser adds scales.
                parameter.requires_grad_(False)
    if private_api.inputs_require_grad(model):
        loaded.enable_input_require_grads()


def load(
    model: Any, checkpoint: str | os.PathLike[str], shard: Callable[[nn.Module], None]
) -> None:
    """`shard` is given the model without weights, after a quantiser has replaced its modules."""
    sharding_first = private_api.before_loading_weights(type(model), shard)
    loaded = sharding_first.from_pretrained(checkpoint, config=model.config, dtype=model.dtype)
    if not any(map(has_slots, loaded.modules())):
        raise ValueError(
            f"checkpoint={checkpoint!r} was loaded whole, by a path of Transformers that cannot "
            "load a rank's part. Save it with a plain save_pretrained, and pass that."
        )
    _keep_training_state(model, loaded)
    for old in model.parameters():
        optimizers.replace(old, None)
    model.__dict__ = loaded.__dict__
