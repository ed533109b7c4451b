"""PEFT's LoRA on sharded experts.

Every rank has the adapters whole, like any dense parameter, so PEFT saves and loads them as usual.
Only their product changes: each rank forms that of its own experts.
The ranks then exchange their parts of the gradient.

A quantised weight cannot take that product. Its adapters multiply the rows instead.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from moe_comm.cluster.group import Group
from moe_comm.nn.balance.slots import Adapted, Adapter, has_slots, slots_of
from moe_comm.nn.hf import private_api, saving
from moe_comm.nn.hf.experts import forward_of
from moe_comm.nn.hf.private_api import Patch
from moe_comm.nn.quantised import MATRICES, is_quantised, sizes_of
from moe_comm.nn.sharding import Sharding, local, moved, sharded_experts, sharding_of
from moe_comm.ops.define import needs_grad
from moe_comm.ops.own_rows import own_rows


def _sharding(wrapper: Any) -> Sharding | None:
    sharding = sharding_of(wrapper.get_base_layer())
    return sharding if sharding is not None and sharding.ranks > 1 else None


def _is_quantised(wrapper: Any) -> bool:
    """Whether its parameter is a quantised matrix that runs on our GEMM."""
    base = wrapper.get_base_layer()
    ours = has_slots(base) and not getattr(forward_of(base), "own", False)
    return ours and wrapper.parameter_name in MATRICES and is_quantised(base)


def _features(original: Callable[..., Any], wrapper: Any, module: Any) -> Any:
    """The adapters of a quantised matrix have the shapes that they would have without that."""
    if not _is_quantised(wrapper):
        return original(wrapper, module)
    private_api.wrap_experts(wrapper, (weight := wrapper.get_param()).shape[0])
    transposed = getattr(wrapper.get_base_layer(), "is_transposed", False)
    return sizes_of(weight)[:: -1 if transposed else 1]


def _place(
    original: Callable[..., Any], wrapper: Any, adapter_name: str, device: Any = None
) -> None:
    """PEFT would cast them to the weight's dtype."""
    if not _is_quantised(wrapper):
        return original(wrapper, adapter_name, device)
    for side in wrapper.lora_A, wrapper.lora_B:
        if adapter_name in side:
            moved(side[adapter_name], wrapper.get_param().device)
    return None


@contextmanager
def _activate(
    original: Callable[..., Any], wrapper: Any, active_adapters: list[str]
) -> Iterator[None]:
    """PEFT would register a parametrization, which no compiled DTensor can take."""
    active = [adapter for adapter in active_adapters if adapter in wrapper.lora_A]
    quantised = _is_quantised(wrapper)
    if not (active and (quantised or _sharding(wrapper) is not None)):
        with original(wrapper, active_adapters):
            yield
        return
    slots, name = slots_of(wrapper.get_base_layer()), wrapper.parameter_name
    factors = [_own_factors(wrapper, slots.sharding, adapter) for adapter in active]
    weight, adapters = wrapper.get_param(), []
    if quantised:
        adapters = [Adapter(right, left * scaling) for left, right, scaling in factors]
    else:
        with torch.autocast(weight.device.type, enabled=False):
            for left, right, scaling in factors:
                weight = torch.baddbmm(local(weight), left, right, alpha=scaling)
    slots.adapted[name] = Adapted(weight, adapters)
    try:
        yield
    finally:
        del slots.adapted[name]


def _own_factors(wrapper: Any, sharding: Sharding, adapter: str) -> tuple[Tensor, Tensor, float]:
    base, weight, name = wrapper.get_base_layer(), wrapper.get_param(), wrapper.parameter_name
    quantised = _is_quantised(wrapper)
    if not quantised and (weight.dim() != 3 or weight.itemsize == 1 or is_quantised(base)):
        raise ValueError(
            f"target_parameters has {name}, of {weight.dtype} and shape {list(weight.shape)}. On "
            "sharded experts, LoRA takes only weight matrices: unquantised, or quantised ones that "
            "run on moe_comm's GEMM."
        )
    if any(isinstance(module, FSDPModule) for module in wrapper.modules()):
        raise ValueError(
            f"target_parameters has {name}, and fully_shard was applied to those experts. Their "
            "adapters are dense parameters, so apply it only to the blocks around them."
        )
    slots = slots_of(base)
    slots.put_in_order(base)
    if quantised:
        first, second = (side[adapter].weight for side in (wrapper.lora_A, wrapper.lora_B))
        left = second.unflatten(1, (-1, sharding.experts)).permute(2, 0, 1)
        right, scaling = first.unflatten(0, (sharding.experts, -1)), wrapper.scaling[adapter]
    else:
        left, right, scaling = wrapper.get_delta_factors(adapter)
    if sharding.ranks == 1 or not needs_grad(left, right):
        return sharding.part(left), sharding.part(right), scaling
    name = slots.pool.any_name(local(weight).device)
    # Each rank's gradient is whole, so data parallelism's mean of them changes nothing.
    scale = slots.divisor / sharding.ranks
    left, right = (own_rows(factor, sharding.held, name, scale) for factor in (left, right))
    return left, right, scaling


def _delta(original: Callable[..., Any], wrapper: Any, adapter_name: str, *args: Any) -> Tensor:
    if (sharding := _sharding(wrapper)) is None:
        return original(wrapper, adapter_name, *args)
    left, right, scaling = _own_factors(wrapper, sharding, adapter_name)
    return sharding.spread((left @ right * scaling).to(left.dtype))


def _merge(
    original: Callable[..., Any], wrapper: Any, safe_merge: bool = False, adapter_names: Any = None
) -> None:
    """PEFT's safe merge assigns to `.data`, which a DTensor ignores. Its other is in place."""
    if _is_quantised(wrapper):
        raise ValueError(
            f"{wrapper.parameter_name} is quantised, so a merge would round its adapters away. "
            "Keep them apart, or load them into the model in higher precision and merge there."
        )
    if not safe_merge or (sharding := _sharding(wrapper)) is None:
        return original(wrapper, safe_merge, adapter_names)
    for name in wrapper.active_adapters if adapter_names is None else adapter_names:
        if name in wrapper.lora_A and name not in wrapper.merged_adapters:
            merged = local(wrapper.get_param()) + local(wrapper.get_delta_weight(name))
            if not all(Group(sharding.group).gather(bool(merged.isfinite().all()))):
                raise ValueError(f"adapter {name!r} would make the weights NaN or infinite.")
    return original(wrapper, False, adapter_names)


def _is_sharded(tuner: Any, *_: object) -> bool:
    return bool(sharded_experts(tuner)) or any(
        has_slots(m) and is_quantised(m) for m in tuner.modules()
    )


def install() -> None:
    wrapper = "peft.tuners.lora.layer:ParamWrapper"
    patches = [
        Patch(wrapper, "get_delta_weight", _delta),
        Patch(wrapper, "_get_in_out_features", _features),
        Patch(wrapper, "_move_adapter_to_device_of_base_layer", _place),
        Patch(wrapper, "_activate_lora", _activate),
        Patch(wrapper, "merge", _merge),
        Patch("peft:PeftModel", "save_pretrained", saving.save_adapters),
    ]
    private_api.patch_all(patches, ("peft.tuners.tuners_utils:BaseTuner", "forward"), _is_sharded)
