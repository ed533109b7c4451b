"""Expert parallelism for Transformers models, through the experts interface that they share."""

import copy
import os
from collections.abc import Collection
from functools import partial
from typing import Any, TypeVar, Unpack

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from moe_comm.nn.balance.slots import BalanceOptions, Slots
from moe_comm.nn.data_parallel import leave_out_experts
from moe_comm.nn.hf import generation, libraries, loading, private_api, saving
from moe_comm.nn.hf.architectures import find_experts, implementations, runs_its_own
from moe_comm.nn.hf.experts import ParallelForward, forward_of
from moe_comm.nn.hf.padding import Padding
from moe_comm.nn.pool import DispatcherOptions, Pool
from moe_comm.nn.quantised import MATRICES, is_quantised, scales_name
from moe_comm.nn.sharding import Sharding, sharded_experts
from moe_comm.runtime import validate
from moe_comm.utils import checks

Model = TypeVar("Model", bound=nn.Module)


def _shard(
    model: nn.Module,
    names: Collection[str],
    group: object,
    device: torch.device,
    fp8: bool,
    fp8_gemms: bool,
    redispatch: bool,
    implementation: str | None,
    balance: BalanceOptions,
    options: DispatcherOptions,
) -> None:
    """Checks every experts module before it changes any. `names` are those to expect."""
    experts, forwards, configs = find_experts(model), {}, {}
    if lost := sorted({*names} - {*experts}):
        raise ValueError(
            f"checkpoint's quantiser replaces {lost[0]} with a module that does not use the "
            "experts interface. Use an FP8, MXFP4 or unquantised checkpoint."
        )
    for name, module in experts.items():
        sharding = Sharding.of(group, module.down_proj.shape[0], device)
        own, config = runs_its_own(name, module, implementation), None
        sharding.check(module)
        if own and implementation is not None:
            # The model's own config stays as it is: `generate` changes it.
            if id(module.config) not in configs:
                configs[id(module.config)] = copy.deepcopy(module.config)
            private_api.select_implementation(config := configs[id(module.config)], implementation)
        pool = Pool.of(sharding, balance.table(sharding).width, options)
        slots = Slots(sharding, pool, balance, device, False)
        for option, given in ("redispatch", redispatch), ("fp8_gemms", fp8_gemms):
            if given and (own or private_api.known_activation(module) is None):
                more = ", and use gradient checkpointing" * (option == "redispatch")
                raise ValueError(
                    f"{option}=True serves SwiGLU and GPT-OSS experts on moe_comm's GEMM, and "
                    f"{name} is neither. Leave it out{more}."
                )
        forwards[name] = ParallelForward(
            module, slots, fp8, own, config, redispatch=redispatch, fp8_gemms=fp8_gemms
        )
    for name, forward in forwards.items():
        forward.slots.sharding.shard(module := experts[name], device)
        forward.slots.sharding.mark(module)
        forward.slots.attach(module)
        forward.install()


def _join_the_job(device: torch.device | str | int | None) -> None:
    """Under `torchrun`, starts the default group, which a Trainer script does only later."""
    if dist.is_initialized() or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return
    if device is None and torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    dist.init_process_group("nccl" if validate.device(device).type == "cuda" else "gloo")


def _follow_masks(model: nn.Module) -> None:
    """Experts take the mask of the innermost model that they are in."""
    from transformers import PreTrainedModel

    for _, outer in reversed([*model.named_modules()]):
        forwards = filter(None, map(forward_of, outer.modules()))
        if isinstance(outer, PreTrainedModel) and (
            left := [forward for forward in forwards if forward.padding is None]
        ):
            padding = Padding(outer)
            for forward in left:
                forward.padding = padding


def _has_quantised_experts(module: nn.Module) -> bool:
    """Whether they run on our GEMM."""
    forward = forward_of(module)
    return forward is not None and not forward.own and is_quantised(module)


def adapt(model: nn.Module) -> None:
    """Replaces the methods that would otherwise see only this rank's experts."""
    from transformers import PreTrainedModel

    libraries.install()
    modules: list[Any] = [*model.modules()]
    for module in modules:
        if not isinstance(module, PreTrainedModel):
            continue
        if sharded_experts(module) or any(map(_has_quantised_experts, module.modules())):
            module.save_pretrained = partial(saving.save_pretrained, module)
        if sharded_experts(module):
            for name in "generate", "generate_batch", "init_continuous_batching":
                if hasattr(module, name):
                    setattr(module, name, partial(getattr(generation, name), module))
    if {part.ranks == dist.get_world_size() for part in sharded_experts(model).values()} == {True}:
        leave_out_experts(model)  # Then DDP itself can wrap it.


def parallelize(
    model: Model,
    group: "dist.ProcessGroup | DeviceMesh | None" = None,
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    fp8: bool = False,
    fp8_gemms: bool = False,
    redispatch: bool = False,
    experts_implementation: str | None = None,
    redundant_experts: int = 0,
    capacity_factor: float | None = None,
    average_gradients: bool = True,
    device: torch.device | str | int | None = None,
    **options: Unpack[DispatcherOptions],
) -> Model:
    """Shards the experts of a Transformers 5 model in place, moves it to `device`, and returns it.

    Every rank then calls the model in the same order, each on its own inputs. The experts'
    gradients are those of the mean of the ranks' losses. Every rank calls `generate` and
    `save_pretrained` too. Tokens that `attention_mask` marks as padding go to no expert.

    Args:
        model: Its routers, activations and biases stay its own. It may have PEFT adapters.
        group: A process group, or one dimension of a device mesh. None is the default group, which
            is started here if the job has several ranks and has not yet done so.
        checkpoint: A name or path for `from_pretrained`. Each rank reads only its own experts from
            it. Build `model` on the meta device for this.
        fp8: Whether tokens are dispatched as e4m3.
        experts_implementation: What runs on a rank's experts: `"moe_comm"` for our grouped GEMM,
            or a name that Transformers knows. By default it is ours, unless the experts are
            quantised in a format other than block FP8 and MXFP4, or the model was loaded with a
            kernel such as `"sonicmoe"`.
        fp8_gemms, redispatch, redundant_experts, capacity_factor, average_gradients: As for
            `MoELayer`.
        device: The model's GPU if it is on one; else the current GPU, or the CPU if there is none.
        options: For the `Dispatcher`. `max_tokens` is 4,096 by default.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}. Pass a Transformers model.")
    checks.choice("fp8", fp8, (False, True))
    checks.choice("fp8_gemms", fp8_gemms, (False, True))
    checks.choice("redispatch", redispatch, (False, True))
    if experts_implementation is not None:
        checks.choice("experts_implementation", experts_implementation, implementations())
    if checkpoint is not None and private_api.saves_adapters(model):
        raise ValueError(
            f"checkpoint={checkpoint!r} would replace the model's adapters. Add them afterwards."
        )
    experts = find_experts(model)
    present = next(iter(experts.values())).down_proj.device
    device = present if device is None and present.type == "cuda" else device
    if group is None:
        _join_the_job(device)
    place = validate.device(device)
    balance = BalanceOptions(redundant_experts, capacity_factor, average_gradients)

    def shard(target: nn.Module) -> None:
        choices = fp8, fp8_gemms, redispatch, experts_implementation, balance
        _shard(target, experts, group, place, *choices, options)

    if checkpoint is None:
        shard(model)
    else:
        loading.load(model, checkpoint, shard)
    if checkpoint is not None or present.type != "meta":
        model.to(place)
    _follow_masks(model)
    for module in filter(_has_quantised_experts, model.modules()):
        for name in MATRICES:
            for key in name, scales_name(module, name) or "":
                getattr(module, key).requires_grad_(False)
    if sharded_experts(model) or any(map(_has_quantised_experts, model.modules())):
        adapt(model)
    return model


def parallelize_like(sharded: nn.Module, model: Model, checkpoint: str | None) -> Model:
    """Loads a frozen model, with its experts on the ranks and the kernels of a sharded one's."""
    like = next(filter(None, map(forward_of, sharded.modules())))
    kernels = like.config and private_api.implementation_of(like.config)
    return parallelize(
        model,
        like.slots.sharding.mesh,
        checkpoint=checkpoint,
        fp8=like.fp8,
        fp8_gemms=like.fp8_gemms,
        experts_implementation=kernels,
        device=like.slots.routed.device,
        **like.slots.pool.options(),
    )
