"""Every private interface of Transformers, Accelerate and PEFT that moe_comm uses or replaces."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from importlib import import_module
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_comm.errors import MoECommError
from moe_comm.formats.experts import Activation
from moe_comm.nn.sharding import local
from moe_comm.utils.private_api import has_hooks, needed_for


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute for the length of a scope."""
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(before)


class Patch(NamedTuple):
    """A class's method, or a module's function, will run `wrapper(original, self, ...)`."""

    path: str
    name: str
    wrapper: Callable[..., Any]

    def check(self) -> None:
        """Raises unless the method is there, with the arguments that the wrapper names."""
        theirs = inspect.signature(getattr(resolve_name(self.path), self.name)).parameters
        _, _, *ours = inspect.signature(self.wrapper).parameters.values()
        named = [p.name for p in ours if p.kind is p.POSITIONAL_OR_KEYWORD]
        given = [p.name for p in theirs.values() if p.kind is not p.VAR_POSITIONAL][1:]
        passes_on = len(named) < len(ours)
        if given[: len(named) if passes_on else None] != named:
            raise ValueError(f"{self.name} takes {given}, and {named} were expected")

    def apply(self) -> None:
        kind = resolve_name(self.path)
        original = getattr(kind, self.name)

        @wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            return self.wrapper(original, *args, **kwargs)

        setattr(kind, self.name, method)


def patch_all(patches: list[Patch], entry: tuple[str, str], applies: Callable[..., bool]) -> None:
    """Applies all of a library's patches, or none if any does not fit.

    The public method `entry` then raises, if `applies` is true of its arguments.
    """
    try:
        with needed_for(f"{entry[0].partition(':')[2]} with sharded experts"):
            for patch in patches:
                patch.check()
    except MoECommError as error:
        problem = str(error)

        def refuse(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if applies(*args, *kwargs.values()):
                raise MoECommError(problem)
            return original(*args, **kwargs)

        patches = [Patch(*entry, refuse)]
    for patch in patches:
        patch.apply()


def wrap_experts(wrapper: Any, experts: int) -> None:
    """Tells PEFT's wrapper of a parameter that it holds a matrix for each of so many experts."""
    wrapper.num_experts, wrapper._param_ndim = experts, 3


def implementation_of(config: Any) -> str | None:
    return config._experts_implementation


def unwrapped(callback: Any, model: nn.Module) -> nn.Module:
    """The model that one of TRL's callbacks works on."""
    return callback._unwrap_model(model)


def select_implementation(config: Any, implementation: str) -> None:
    """Chooses a config's experts. The public setter is on the whole model."""
    config._experts_implementation = implementation


def gate_of(experts: Any) -> Any:
    """The activation of an experts module that has a gate."""
    return experts._apply_gate


@torch.compiler.assume_constant_result
def _gate_name(kind: Any) -> str:
    """The compiler runs this while it traces, since it does not see a function's own names."""
    gate = gate_of(kind)
    return f"{getattr(gate, '__module__', '')}:{getattr(gate, '__qualname__', '')}"


def known_activation(experts: Any) -> Activation | None:
    """An experts module's activation, if it is SwiGLU or GPT-OSS's, and no norm follows."""
    if not experts.has_gate or getattr(experts, "has_post_expert_norm", False):
        return None
    name = None if "_apply_gate" in vars(experts) else _gate_name(type(experts))
    if name == "transformers.models.gpt_oss.modeling_gpt_oss:GptOssExperts._apply_gate":
        return Activation(experts.alpha, 1.0, experts.limit, True)
    limit = None
    if name == "transformers.integrations.finegrained_fp8:FP8Experts._apply_gate":
        others = "swiglu_alpha", "gate_softcap", "limit_after_act"
        if any(getattr(experts, other, None) for other in others):
            return None
        limit = experts.limit
    elif name != "transformers.integrations.moe:_default_apply_gate":
        return None
    silu = type(experts.act_fn).__name__ in ("SiLU", "SiLUActivation")
    return Activation(limit=float(limit or 0)) if silu and not has_hooks(experts.act_fn) else None


def post_norm_of(experts: Any) -> Any:
    return experts._apply_post_expert_norm


def set_expert_parallel(experts: Any, post_norm: Callable[[Tensor, Tensor], Tensor]) -> None:
    """Has a module's implementation skip the id past its last expert."""
    experts._is_expert_parallel, experts._apply_post_expert_norm = True, post_norm


def is_expert_parallel(experts: Any) -> bool:
    return getattr(experts, "_is_expert_parallel", False)


def expert_parallel_registry() -> Any:
    """Transformers' names for ways to send tokens, or None in a release that has none."""
    try:
        return resolve_name("transformers.distributed.expert_parallel:EPImplementationInterface")
    except (AttributeError, ImportError):
        return None


def inputs_require_grad(model: Any) -> bool:
    """Whether `enable_input_require_grads` is in force."""
    return hasattr(model, "_require_grads_hook")


def _load_empty_parts(model: nn.Module, report: Any) -> None:
    """A converter that stacks a rank's experts fails if that has none."""
    for name, value in [*model.named_parameters()]:
        if name in report.conversion_errors and not local(value).numel():
            del report.conversion_errors[name]
            report.missing_keys.discard(name)
            new: Any = nn.Parameter(torch.empty_like(value, device="cpu"), value.requires_grad)
            new._is_hf_initialized = True
            path, _, key = name.rpartition(".")
            setattr(model.get_submodule(path), key, new)


def before_loading_weights(kind: Any, action: Callable[[nn.Module], None]) -> Any:
    """A subclass of a model's class, whose `from_pretrained` runs `action` on the empty model."""
    with needed_for("checkpoint="):
        load = kind._load_pretrained_model

    def act_and_load(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        action(model)
        whole = model.get_parameter
        # A converter transposes what lacks its parameter's shape, and is given only a rank's part.
        with replaced(model, "get_parameter", lambda name: local(whole(name))):
            result = load(model, *args, **kwargs)
        _load_empty_parts(model, result[0])
        return result

    # The loader finds a model's conversions by the name and the module of its class.
    members: Any = {
        "_load_pretrained_model": staticmethod(act_and_load),
        "__module__": kind.__module__,
    }
    if load_parts := getattr(kind, name := "_load_and_finalize_distributed_pretrained_model", None):

        def act_and_load_parts(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
            action(model)
            return load_parts(model, *args, **kwargs)

        members[name] = act_and_load_parts
    return type(kind.__name__, (kind,), members)


def saves_adapters(model: Any) -> bool:
    """Whether a model's `save_pretrained` writes only its PEFT adapters."""
    return hasattr(type(model), "get_base_model") or getattr(model, "_hf_peft_config_loaded", False)


def saving_only(model: Any, state: dict[str, Tensor], metadata: dict[str, str]) -> ExitStack:
    """A scope in which `save_pretrained` writes `state`. With a quantiser it ignores its own."""
    scope = ExitStack()
    if (quantizer := getattr(model, "hf_quantizer", None)) is not None:
        name = "get_state_dict_and_metadata"
        scope.enter_context(replaced(quantizer, name, lambda _: (state, dict(metadata))))
    return scope


def in_original_format(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Gives tensors the names and shapes that the model's published checkpoints have."""
    with needed_for("save_pretrained"):
        revert = resolve_name("transformers.core_model_loading:revert_weight_conversion")
    return revert(model, state)


def accelerate_allows_dtensors() -> AbstractContextManager[None]:
    """A scope in which Accelerate applies DDP to a model that has DTensors."""
    return replaced(import_module("accelerate.accelerator"), "model_has_dtensor", lambda _: False)


def trainer_keeps_groups_whole() -> AbstractContextManager[None]:
    """A scope in which Trainer does not give each device mesh a parameter group of its own."""
    return replaced(import_module("transformers.trainer"), "has_mixed_dtensor", lambda _: False)


def as_unprepared(model: nn.Module) -> nn.Module:
    """Lets Accelerate prepare a model again."""
    vars(model).pop("_is_accelerate_prepared", None)
    return model


def prepared_by(accelerator: Any) -> tuple[list[nn.Module], list[Any]]:
    return accelerator._models, accelerator._optimizers
