"""Loads a checkpoint so that each rank reads only its own experts."""

import os
from collections.abc import Callable
from typing import Any

from torch import nn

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
    _keep_training_state(model, loaded)
    model.__dict__ = loaded.__dict__
