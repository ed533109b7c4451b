"""PEFT's LoRA on sharded experts.

Every rank has the adapters whole, like any dense parameter, so PEFT saves and loads them as usual.
Only their product changes: each rank forms that of its own experts, as a DTensor like the weight.
The ranks then exchange their parts of the gradient.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from moe_comm.cluster.group import Group
from moe_comm.nn.balance.slots import slots_of
from moe_comm.nn.hf import private_api, saving
from moe_comm.nn.hf.private_api import Patch
from moe_comm.nn.sharding import Sharding, local, sharded_experts, sharding_of
from moe_comm.ops.define import needs_grad
from moe_comm.ops.own_rows import own_rows


def _sharding(wrapper: Any) -> Sharding | None:
    sharding = sharding_of(wrapper.get_base_layer())
    return sharding if sharding is not None and sharding.ranks > 1 else None


def _own_factors(wrapper: Any, sharding: Sharding, adapter: str) -> tuple[Tensor, Tensor, float]:
    weight, name = wrapper.get_param(), wrapper.parameter_name
    if weight.dim() != 3 or weight.itemsize == 1:
        raise ValueError(
            f"target_parameters has {name}, of {weight.dtype} and shape {list(weight.shape)}. On "
            "sharded experts, LoRA takes only weight matrices that are not quantised."
        )
    if any(isinstance(module, FSDPModule) for module in wrapper.modules()):
        raise ValueError(
            f"target_parameters has {name}, and fully_shard was applied to those experts. Their "
            "adapters are dense parameters, so apply it only to the blocks around them."
        )
    slots = slots_of(base := wrapper.get_base_layer())
    slots.put_in_order(base)
    left, right, scaling = private_api.unpatched(wrapper, "get_delta_factors")(adapter)
    if not needs_grad(left, right):
        return sharding.part(left), sharding.part(right), scaling
    name = slots.pool.any_name(local(weight).device)
    # Each rank's gradient is whole, so data parallelism's mean of them changes nothing.
    scale = slots.divisor / sharding.ranks
    left, right = (own_rows(factor, sharding.held, name, scale) for factor in (left, right))
    return left, right, scaling


def _factors(original: Callable[..., Any], wrapper: Any, adapter_name: str) -> Any:
    if (sharding := _sharding(wrapper)) is None:
        return original(wrapper, adapter_name)
    left, right, scaling = _own_factors(wrapper, sharding, adapter_name)
    return sharding.spread(left.contiguous()), sharding.spread(right.contiguous()), scaling


def _delta(original: Callable[..., Any], wrapper: Any, adapter_name: str, *args: Any) -> Tensor:
    if (sharding := _sharding(wrapper)) is None:
        return original(wrapper, adapter_name, *args)
    left, right, scaling = _own_factors(wrapper, sharding, adapter_name)
    return sharding.spread((left @ right * scaling).to(left.dtype))


def _merge(
    original: Callable[..., Any], wrapper: Any, safe_merge: bool = False, adapter_names: Any = None
) -> None:
    """PEFT's safe merge assigns to `.data`, which a DTensor ignores. Its other is in place."""
    if not safe_merge or (sharding := _sharding(wrapper)) is None:
        return original(wrapper, safe_merge, adapter_names)
    for name in wrapper.active_adapters if adapter_names is None else adapter_names:
        if name in wrapper.lora_A and name not in wrapper.merged_adapters:
            merged = local(wrapper.get_param()) + local(wrapper.get_delta_weight(name))
            if not all(Group(sharding.group).gather(bool(merged.isfinite().all()))):
                raise ValueError(f"adapter {name!r} would make the weights NaN or infinite.")
    return original(wrapper, False, adapter_names)


def _is_sharded(tuner: Any, *_: object) -> bool:
    return bool(sharded_experts(tuner))


def install() -> None:
    wrapper = "peft.tuners.lora.layer:ParamWrapper"
    patches = [
        Patch(wrapper, "get_delta_factors", _factors),
        Patch(wrapper, "get_delta_weight", _delta),
        Patch(wrapper, "merge", _merge),
        Patch("peft:PeftModel", "save_pretrained", saving.save_adapters),
    ]
    private_api.patch_all(patches, ("peft.tuners.tuners_utils:BaseTuner", "forward"), _is_sharded)
