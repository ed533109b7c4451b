"""Every private interface of PyTorch and Triton that moe_comm uses.

Each is looked up at first use, so a renamed one cannot break `import moe_comm`. If it is gone, a
public equivalent takes its place with a warning; where there is none, that use raises an error.
"""

import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property, partial
from pkgutil import resolve_name
from typing import Any

import torch
from torch.autograd import forward_ad

from moe_comm import stored
from moe_comm.errors import MoECommError

SUPPORTED = (
    "PyTorch 2.11 to 2.16, Triton 3.6 to 3.9, Transformers 5.17 to 5.27, Accelerate 1.15 or 1.16 "
    "and PEFT 0.22"
)
TRITON_SCRATCH = 2  # Pointers that Triton appends to a kernel's parameters. Ours use neither.


def public_empty(size: Any, strides: Any, dtype: torch.dtype, device: Any = "cuda") -> torch.Tensor:
    return torch.empty_strided(size, strides, dtype=dtype, device=device)


# Attributes of this module: the private name, and the public equivalent. The first two save host
# time (docs/performance.md). `torch.compiler.disable` would add 1.5 s to `import moe_comm`.
ALTERNATIVES: dict[str, tuple[str, Any]] = {
    "empty_cuda": ("torch._C:_dynamo.guards._empty_strided_cuda", public_empty),
    "raw_stream": (
        "torch._C:_cuda_getCurrentRawStream",
        lambda gpu: torch.cuda.current_stream(gpu).cuda_stream,
    ),
    "disable_dynamo": ("torch:_disable_dynamo", torch.compiler.disable),
    "in_a_mode": ("torch._C:_len_torch_dispatch_stack", lambda: 1),  # A `TorchDispatchMode`.
    "profiler_enabled": ("torch.autograd:_profiler_enabled", lambda: True),
}


def __getattr__(name: str) -> Any:
    if name not in ALTERNATIVES:
        raise AttributeError(name)
    private, found = ALTERNATIVES[name]
    try:
        found = resolve_name(private)
    except (AttributeError, ImportError):
        logging.getLogger("moe_comm").warning("%s is gone, so moe_comm is slower.", private)
    globals()[name] = found
    return found


@contextmanager
def needed_for(purpose: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, ImportError, KeyError, ValueError) as error:
        raise MoECommError(
            f"{purpose} needs a private interface that has changed ({error}). Use {SUPPORTED}."
        ) from error


def backend_name(group: Any, device: torch.device) -> str | None:
    """The backend that serves a device. `get_backend_config` knows only registered groups."""
    with needed_for("the collective transport"):
        served = any(kind.type == device.type for kind in group._device_types)
        return str(group._get_backend(device).name()).lower() if served else None


def spin(cycles: int) -> None:
    """Keeps the current stream busy for so many of the GPU's cycles."""
    with needed_for("moe-comm selftest"):
        torch.cuda._sleep(cycles)


def symmetric_memory_backend(device: torch.device) -> str | None:
    with needed_for("the nvshmem transport"):
        return resolve_name("torch.distributed._symmetric_memory:get_backend")(device)


@cache
def order_operators(library: torch.library.Library, *names: str) -> None:
    """Gives operators an ordered effect. The public `register_effect` takes only `custom_op`s."""
    with needed_for("torch.compile"):
        ordered = resolve_name("torch._library.effects:EffectType.ORDERED")
        for name in names:
            library._register_effectful_op(name, ordered)


def tracing_checkpoint() -> bool:
    """Whether Dynamo is tracing a function that is under activation checkpointing."""
    with needed_for("torch.compile"):
        translator = resolve_name("torch._dynamo.symbolic_convert:InstructionTranslator")
        tracer = translator.current_tx().output.current_tracer
        while tracer is not None and "checkpoint" not in str(tracer.source_target):
            tracer = tracer.parent
        return tracer is not None


def count_in_graph() -> int:
    """1 at its first call while Dynamo traces a graph, 2 at the second, and so on."""
    with needed_for("torch.compile"):
        translator = resolve_name("torch._dynamo.symbolic_convert:InstructionTranslator")
        graph = vars(translator.current_tx().output)
    graph["moe_comm_count"] = graph.get("moe_comm_count", 0) + 1
    return int(graph["moe_comm_count"])


def assume_constant_result(function: Any) -> Any:
    """`torch.compiler`'s function of this name, without its 1.5 s of imports."""
    function._dynamo_marked_constant = True
    return function


def _run_traced_call(context: Any) -> None:
    """Calls `function(module)`, which are locals of the frame that Dynamo is tracing."""
    with needed_for("torch.compile"):
        function, module = (
            context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()
            for name in ("function", "module")
        )
        call = partial(function.get_function(), module.value)
    call()


def run_while_tracing(function: Callable[[Any], None], module: object) -> None:
    """Calls `function(module)`. The compiler does so as it traces, and leaves it out of its graph.

    `assume_constant_result` takes no module in PyTorch 2.11. Given its `id`, a graph would serve
    only that module.
    """
    if torch.compiler.is_dynamo_compiling():
        from torch._dynamo.comptime import comptime

        comptime(_run_traced_call)
    else:
        function(module)


def version_of(tensor: torch.Tensor) -> int | None:
    """A counter that every in-place change raises. Inference tensors have none."""
    with needed_for("noticing a change in place"):
        return None if tensor.is_inference() else tensor._version


def at_end_of_backward(action: Callable[[], None]) -> None:
    with needed_for("an attention mask"):
        torch.autograd.Variable._execution_engine.queue_callback(action)


def mark_static(tensor: torch.Tensor) -> None:
    """Has the compiler's CUDA graphs use a tensor where it is, and not a copy of it."""
    tensor._dynamo_static_input_type = "unguarded"  # type: ignore[attr-defined]


def local_tensor(dtensor: Any) -> torch.Tensor:
    """The tensor that a DTensor holds. `to_local` may return a view of it."""
    with needed_for("redundant_experts"):
        return dtensor._local_tensor


def can_skip_steps(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it leaves all as it is when its attribute `found_inf` holds 1, as fused ones do."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def is_fully_sharded(module: torch.nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether a module has hooks other than FSDP2's, which would see its inputs or its output."""
    forward = len(module._forward_pre_hooks) + len(module._forward_hooks)
    backward = len(module._backward_pre_hooks) + len(module._backward_hooks)
    return forward + backward > 2 * hasattr(module, "_get_fsdp_state")


def has_state_dict_hook(module: torch.nn.Module, hook: Callable[..., Any]) -> bool:
    return hook in module._state_dict_hooks.values()


def in_torch_func() -> bool:
    return torch._C._are_functorch_transforms_active()


def in_a_transform() -> bool:
    """Whether forward-mode AD, one of `torch.func`'s transforms or `jit.trace` is under way."""
    return forward_ad._current_level >= 0 or in_torch_func() or torch.jit.is_tracing()


def is_batched(*grads: torch.Tensor | None) -> bool:
    """Whether one comes from `is_grads_batched=True`, whose vmap is not `torch.func`'s."""
    if torch.compiler.is_compiling():  # The question would break compiled autograd's graph.
        return False
    for grad in grads:
        if grad is not None and torch._C._functorch.is_legacy_batchedtensor(grad):
            return True
    return False


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a kernel can read it: a mere tensor or parameter, not meta, outside a transform."""
    if not torch.compiler.is_dynamo_compiling() and torch.compiler.is_compiling():
        return True  # `torch.export` traces on fake tensors.
    mere = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return mere and not (tensor.is_meta or in_a_transform())


def is_async_collective(tensor: torch.Tensor) -> bool:
    """Whether it is a functional collective's result. Their module takes a second to import."""
    module = sys.modules.get("torch.distributed._functional_collectives")
    return isinstance(tensor, getattr(module, "AsyncCollectiveTensor", ()))


def reshape_result(tensor: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """`view` for a tensor that nothing else refers to. Autograd does not see a view in it."""
    return torch.ops.aten._unsafe_view.default(tensor, shape)


def ignore_in_ddp(model: torch.nn.Module, names: set[str]) -> None:
    ignored = {*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *names}
    with needed_for("data_parallel"):
        ddp = torch.nn.parallel.DistributedDataParallel
        ddp._set_params_and_buffers_to_ignore_for_model(model, ignored)


@cache
def accept_earlier_meshes() -> None:
    """Lets DTensors work that an earlier PyTorch pickled, whose meshes lack today's fields.

    A class's attribute stands in for each such field. A new mesh has its own, which comes first.
    """
    resolve_name("torch.distributed.device_mesh:DeviceMesh")._preserve_rank_order = False
    layouts = sys.modules.get("torch.distributed._mesh_layout")
    if layouts and hasattr(layouts, "_FlatLayout"):
        axes = cached_property(lambda old: tuple(map(layouts._FlatLayout, old.shape, old.stride)))
        axes.__set_name__(layouts._MeshLayout, "axes")
        layouts._MeshLayout.axes = axes


def aten_operators(prefixes: tuple[str, ...]) -> list[Any]:
    """Every overload of the ATen operators whose names begin so, but those that take `out`."""
    with needed_for("sharding experts"):
        names = (name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names())
        chosen = (name.partition(".") for name in names if name.startswith(prefixes))
        return [
            getattr(getattr(torch.ops.aten, name), overload or "default")
            for name, _, overload in chosen
            if not overload.endswith("out")
        ]


def wrap_dtensor_operator(operator: Any, wrapper: Callable[..., Any]) -> None:
    """From now on, an operator given a DTensor runs `wrapper(as_before, *args, **kwargs)`."""
    with needed_for("sharding experts"):
        dispatcher = resolve_name("torch.distributed.tensor:DTensor._op_dispatcher")
        earlier = dispatcher._custom_op_handlers.get(operator)

    def as_before(*args: Any, **kwargs: Any) -> Any:
        handlers = dispatcher._custom_op_handlers
        handlers.pop(operator, None)
        handlers.update({operator: earlier} if earlier else {})
        try:
            return operator(*args, **kwargs)
        finally:
            handlers[operator] = handler

    def handler(_: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return wrapper(as_before, *args, **kwargs)

    dispatcher._custom_op_handlers[operator] = handler


def fsdp_dtype(module: torch.nn.Module) -> torch.dtype | None:
    """The `param_dtype` of the innermost `fully_shard` that a module is within."""
    with needed_for("FSDP2's mp_policy"):
        states = resolve_name("torch.distributed._composable_state:_module_state_mapping")
        around = {
            len(inner): root._get_fsdp_state()._mp_policy.param_dtype
            for root in list(states)
            if hasattr(root, "_get_fsdp_state") and module in (inner := {*root.modules()})
        }
    return around[min(around)] if around else None


@stored.private
class _Registry(dict[str, Any]):
    """The composable APIs that were applied to a module. FSDP2 passes over one with `replicate`."""

    def __contains__(self, name: object) -> bool:
        return name in self.keys() or (name == "replicate" and "fully_shard" not in self.keys())


def hide_from_fsdp(module: torch.nn.Module) -> None:
    """Has `fully_shard` leave out a module, unless it is applied to that module itself."""
    with needed_for("sharding experts"):
        key = resolve_name("torch.distributed._composable.contract:REGISTRY_KEY")
        vars(module).setdefault(key, _Registry())


def hash_callees_first(function: Any) -> None:
    """Makes a kernel's key in Triton's cache the same in every process.

    Triton 3.6 counts a callee's constants only if it has hashed that callee before. So the key
    would depend on which kernels were compiled earlier.
    """
    with needed_for("a Triton kernel"):
        from triton.runtime.jit import JITCallable

        if function.hash is None:
            for name in function.fn.__code__.co_names:
                if isinstance(callee := function.fn.__globals__.get(name), JITCallable):
                    hash_callees_first(callee)
            hash(function)


def gluon_reinterpret(shared_memory: Any) -> Any:
    """The method that gives shared memory another shape. Later versions have made it public."""
    with needed_for("Hopper's large GEMMs"):
        return getattr(shared_memory, "reinterpret", None) or shared_memory._reinterpret


def tma_boxes(compiled: Any) -> list[tuple[int, list[int]]]:
    """The swizzle mode and the box that the compiler chose for each of a kernel's descriptors."""
    with needed_for("a launch plan"):
        chosen = compiled.metadata.tensordesc_meta or ()
        return [(each["swizzle"], each["block_size"]) for each in chosen]


def triton_abi(compiled: Any) -> tuple[int, int, int, tuple[Any, ...]]:
    """Returns a compiled kernel's handle, threads, shared bytes and the types of its arguments."""
    with needed_for("a launch plan"):
        types, facts = tuple(compiled.src.signature.values()), compiled.metadata
        ours = sum(kind != "constexpr" for kind in re.findall("'([^']+)'", str(types)))
        # A descriptor is followed by its shape and its strides.
        ours += sum(2 * len(box) for _, box in tma_boxes(compiled)) + TRITON_SCRATCH
        ptx = compiled.asm.get("ptx")  # With TRITON_STORE_BINARY_ONLY=1 there is none to compare.
        found = len(set(re.findall(r"\.param [^,)]*_param_(\d+)", ptx))) if ptx else ours
        if found != ours or facts.global_scratch_size:
            raise ValueError(f"{compiled.name} takes {found} parameters, and {ours} were expected")
        return compiled.function, 32 * facts.num_warps, facts.shared, types
