"""Makes Accelerate and Trainer take a model with sharded experts. Other models are not affected.

Accelerate refuses DDP for a model with DTensors, and both save only what rank 0 holds.
Transformers' switch for its own sharded models rules out resuming, so it is not used.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

from torch import nn

from moe_comm.cluster.group import Group
from moe_comm.nn.data_parallel import find_replicas, keep_equal, leave_out_experts
from moe_comm.nn.hf import fsdp, optimizer_state, private_api, saving
from moe_comm.nn.hf.private_api import Patch
from moe_comm.nn.sharding import sharded_experts
from moe_comm.nn.state_dict import full_state_dict, placeholder

Original = Callable[..., Any]


def _is_ours(accelerator: Any, *models: nn.Module) -> bool:
    """Whether any of the models has sharded experts, and Accelerate would use DDP."""
    return accelerator.distributed_type.startswith("MULTI_") and any(map(sharded_experts, models))


def _prepare_model(
    original: Original,
    accelerator: Any,
    model: nn.Module,
    device_placement: bool | None = None,
    evaluation_mode: bool = False,
) -> nn.Module:
    fsdp.require_supported(accelerator, model)
    if not _is_ours(accelerator, model):
        return original(accelerator, model, device_placement, evaluation_mode)
    if evaluation_mode:
        # Otherwise a `train()` after `evaluate()` gets no DDP, and the ranks' weights drift apart.
        return private_api.as_unprepared(original(accelerator, model, False, True))
    experts = leave_out_experts(model)
    # DDP refuses a model that leaves it nothing to train.
    no_ddp = {p for p in model.parameters() if p.requires_grad} <= {*experts}
    with private_api.accelerate_allows_dtensors():
        prepared = original(accelerator, model, False, no_ddp)
    if no_ddp and (replicas := find_replicas(model)) is not None:
        keep_equal(experts, replicas, None)
    return prepared


def _get_state_dict(original: Original, accelerator: Any, model: Any, unwrap: bool = True) -> Any:
    if not _is_ours(accelerator, model):
        return original(accelerator, model, unwrap)
    return full_state_dict(accelerator.unwrap_model(model) if unwrap else model)


def _save_state(original: Original, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    models, optimizers = private_api.prepared_by(accelerator)
    save = partial(original, accelerator, *args, **kwargs)
    return optimizer_state.save(optimizers, save) if _is_ours(accelerator, *models) else save()


def _load_state(original: Original, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    (models, optimizers), folders = private_api.prepared_by(accelerator), list[str]()
    if not _is_ours(accelerator, *models):
        return original(accelerator, *args, **kwargs)
    with ExitStack() as scope:
        hook = accelerator.register_load_state_pre_hook(lambda _, folder: folders.append(folder))
        scope.enter_context(hook)
        scope.enter_context(optimizer_state.loading(optimizers, lambda: folders[0]))
        for model in models:  # safetensors looks for tied weights by their addresses.
            state = {key: placeholder(value) for key, value in model.state_dict().items()}
            scope.enter_context(private_api.replaced(model, "state_dict", state.copy))
        # By default every GPU would get all of the experts, on their way to the model.
        return original(accelerator, *args, **{"map_location": "cpu"} | kwargs)


def _save_model(
    original: Original, trainer: Any, output_dir: str | None = None, _internal_call: bool = False
) -> None:
    model, save = trainer.model, partial(original, trainer, output_dir, _internal_call)
    if not _is_ours(trainer.accelerator, model):
        return save()
    folder, saves = output_dir or trainer.args.output_dir, trainer.args.should_save
    # Trainer would make it on rank 0 alone, and leave the others waiting if that failed.
    Group(None).run_on_all(partial(os.makedirs, folder, exist_ok=True) if saves else lambda: None)
    if private_api.saves_adapters(model):
        with saving.with_whole_adapters(model):
            return save()
    if not hasattr(model, "save_pretrained"):  # Trainer then saves the state dict.
        state = full_state_dict(model)
        with private_api.replaced(model, "state_dict", lambda: state):
            return save()
    # Trainer resumes with `load_state_dict`, so its checkpoints need the model's own keys.
    save_pretrained = partial(model.save_pretrained, save_original_format=not _internal_call)
    with private_api.replaced(model, "save_pretrained", save_pretrained):
        if not saves:
            save_pretrained(folder)
        return save()


def _save_optimizer(original: Original, trainer: Any, output_dir: str) -> None:
    def save_the_rest() -> str:
        original(trainer, output_dir)
        return output_dir

    optimizer_state.save(_optimizers(trainer), save_the_rest)


def _create_optimizer(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """With a plain Trainer's parameter groups, each can resume the other's checkpoints."""
    with private_api.trainer_keeps_groups_whole() if _optimizers(trainer) else nullcontext():
        return original(trainer, *args, **kwargs)


def _load_optimizer(original: Original, trainer: Any, checkpoint: str) -> None:
    if not _optimizers(trainer):
        return original(trainer, checkpoint)
    schedule, groups = trainer.lr_scheduler, len(trainer.optimizer.param_groups)

    def load(state_dict: dict[str, Any], own: Original = schedule.load_state_dict) -> None:
        own(optimizer_state.fit_schedule(groups, state_dict))

    with (
        optimizer_state.loading(_optimizers(trainer), lambda: checkpoint),
        private_api.replaced(schedule, "load_state_dict", load),
    ):
        return original(trainer, checkpoint)


def _clips_by_itself(original: Original, trainer: Any, model: nn.Module) -> bool:
    """Trainer's own clipping of DTensors does not undo float16's loss scale. Accelerate's does."""
    return not _is_ours(trainer.accelerator, model) and original(trainer, model)


def _optimizers(trainer: Any) -> list[Any]:
    return [trainer.optimizer] if _is_ours(trainer.accelerator, trainer.model) else []


def has_sharded_model(*values: object) -> bool:
    """Among some arguments, or in a Trainer that is one."""
    models = (getattr(v, "model", v) if not isinstance(v, nn.Module) else v for v in values)
    return any(isinstance(model, nn.Module) and sharded_experts(model) for model in models)


def install() -> None:
    accelerator, trainer = "accelerate:Accelerator", "transformers:Trainer"
    for_accelerate = [
        Patch(accelerator, "prepare", fsdp.prepare),
        Patch(accelerator, "prepare_model", _prepare_model),
        Patch(accelerator, "get_state_dict", _get_state_dict),
        Patch(accelerator, "save_state", _save_state),
        Patch(accelerator, "load_state", _load_state),
    ]
    for_trainer = [
        Patch(trainer, "save_model", _save_model),
        Patch(trainer, "_has_mixed_mesh_grads", _clips_by_itself),
        Patch(trainer, "create_optimizer", _create_optimizer),
        Patch(trainer, "_save_optimizer_and_scheduler", _save_optimizer),
        Patch(trainer, "_load_optimizer_and_scheduler", _load_optimizer),
    ]
    private_api.patch_all(for_accelerate, (accelerator, "prepare"), has_sharded_model)
    private_api.patch_all(for_trainer, (trainer, "train"), has_sharded_model)
