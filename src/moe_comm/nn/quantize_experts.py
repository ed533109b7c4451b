"""Replaces a model's expert weights by quantised ones."""

from typing import Any, Literal, TypeVar, get_args

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from moe_comm import stored
from moe_comm.formats.config import ceil_div
from moe_comm.formats.experts import Quantised
from moe_comm.formats.quant import E2M1_MAX, GROUP, MX_GROUP
from moe_comm.nn import optimizers
from moe_comm.nn.balance.slots import experts_in, slots_of
from moe_comm.nn.experts import SwiGLUExperts
from moe_comm.nn.hf.experts import forward_of
from moe_comm.nn.parallelize import adapt
from moe_comm.nn.quantised import FP8_SCALES, MATRICES, MXFP4_SCALES, is_quantised
from moe_comm.nn.sharding import local
from moe_comm.reference_kernels.block_quant import E2M1, to_e2m1
from moe_comm.transports.kernels import kernels_for
from moe_comm.utils import checks
from moe_comm.utils.device import DeviceLimits, on_device

Model = TypeVar("Model", bound=nn.Module)
Format = Literal["fp8", "mxfp4"]


def _to_fp8(weight: Tensor) -> tuple[Tensor, Tensor]:
    blocks = (ceil_div(n, GROUP) for n in weight.shape[1:])
    scales = weight.new_empty(len(weight), *blocks, dtype=torch.float32)
    out = Quantised(weight.new_empty(weight.shape, dtype=torch.uint8), scales)
    if not weight.is_meta:
        with on_device(device := weight.device):
            kernels_for(device).quantize_weights(weight, out, DeviceLimits.of(device))
    return out.data.view(torch.float8_e4m3fn), scales


def _to_mxfp4(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Each group takes the better of two scales: the least that clips nothing, and half of that."""
    size = *weight.shape[:2], weight.shape[2] // MX_GROUP
    data = weight.new_empty(*size, MX_GROUP // 2, dtype=torch.uint8)
    scales = weight.new_empty(size, dtype=torch.uint8)
    for expert, matrix in enumerate(() if weight.is_meta else weight):
        groups = matrix.float().contiguous().unflatten(1, (-1, MX_GROUP))
        widest = (groups.abs().amax(2, keepdim=True) / E2M1_MAX).log2().ceil().clamp(-125, 127)
        powers = torch.stack([widest, widest - 1])
        codes = to_e2m1(groups / powers.exp2())
        errors = (groups.new_tensor(E2M1)[codes & 7] - groups.abs() / powers.exp2()).norm(
            dim=3, keepdim=True
        )
        halved = errors[1] < 2 * errors[0]
        code = codes[1].where(halved, codes[0])
        data[expert] = code[..., ::2] | code[..., 1::2] << 4
        scales[expert] = (widest - halved.float() + 127).squeeze(2)
    return data, scales


def _require_quantisable(name: str, module: Any, kind: Format) -> None:
    forward = forward_of(module)
    what = f"model's {name or 'experts'}"
    if is_quantised(module):
        raise ValueError(f"{what} is quantised already. Call quantize_experts once.")
    if not (isinstance(module, SwiGLUExperts) or (forward and not forward.own and module.has_gate)):
        raise ValueError(
            f"{what} does not have gated experts on moe_comm's GEMM. Quantise it by other means, "
            "or pass the other layers one by one."
        )
    for key in MATRICES:
        weight = getattr(module, key)
        if isinstance(weight, DTensor) and weight.placements != (Shard(0),):
            raise ValueError(f"{what} is sharded by FSDP2. Call quantize_experts before that.")
        depth = weight.shape[1 if getattr(module, "is_transposed", False) else 2]
        if kind == "mxfp4" and depth % MX_GROUP:
            raise ValueError(
                f"format='mxfp4' needs widths that are multiples of {MX_GROUP}, and {what} has "
                f"{depth}. Use format='fp8'."
            )


@stored.private
def _require_same_format(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """`load_state_dict` would convert values to codes, with no regard to the scales."""
    for name in MATRICES:
        own, given = getattr(module, name), state.get(key := prefix + name)
        if isinstance(given, Tensor) and given.dtype != own.dtype:
            state[key] = own
            rest[-1].append(
                f"{key} is {given.dtype}, and these experts are quantised to {own.dtype}. Load it "
                "before quantize_experts."
            )


@torch.no_grad()
def quantize_experts(model: Model, format: Format = "fp8") -> Model:
    """Quantises the routed experts of a model in place, and returns it. They are then frozen.

    Every rank calls it. On the meta device it only changes the parameters' shapes and dtypes, so
    that the model can load the state of one that was quantised.

    Args:
        model: An `MoELayer` with SwiGLU experts, a model of those, or one from `parallelize`.
        format: `"fp8"` is e4m3 with a float32 scale for each 128 by 128 weights. Tokens then travel
            and are multiplied in e4m3 too. `"mxfp4"` is e2m1 with a power of two for each 32.
    """
    found = experts_in(model)
    checks.choice("format", format, get_args(Format))
    for name, module in found.items():
        _require_quantisable(name, module, format)
    cast, suffix = (_to_fp8, FP8_SCALES) if format == "fp8" else (_to_mxfp4, MXFP4_SCALES)
    made: dict[int, list[nn.Parameter]] = {}  # So that tied weights stay tied.
    keys = {(name, key): id(getattr(part, key)) for name, part in found.items() for key in MATRICES}
    for (name, key), tie in keys.items():
        (slots := slots_of(module := found[name])).put_in_order(module)
        if tie not in made:
            own = local(old := getattr(module, key)).detach()
            parts = cast(own.mT if getattr(module, "is_transposed", False) else own)
            made[tie] = [slots.sharding.parameter(part, False) for part in parts]
            optimizers.replace(old, None)
        for attribute, parameter in zip((key, key + suffix), made[tie], strict=True):
            setattr(module, attribute, parameter)
    for module in found.values():
        module.register_load_state_dict_pre_hook(_require_same_format)
        slots_of(module).keep_replicas(module)
    if not all(isinstance(module, SwiGLUExperts) for module in found.values()):
        adapt(model)
    return model
