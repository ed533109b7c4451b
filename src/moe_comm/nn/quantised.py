"""Experts whose two matrices are stored quantised, as parameters in the formats of checkpoints.

Block FP8 is e4m3 `[E, out, in]`. MXFP4 is bytes, `[E, out, in / 32, 16]` or `[E, out, in / 2]`.
`Quantised` has the shapes of their scales, whose names are the matrix's with a suffix.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from moe_comm.formats.config import ceil_div
from moe_comm.formats.quant import GROUP, MX_GROUP
from moe_comm.formats.rows import as_bytes
from moe_comm.nn.balance.replicas import SlotWeights
from moe_comm.nn.balance.slots import slots_of
from moe_comm.ops.grouped_mm import grouped_mm
from moe_comm.ops.quantised_mm import quantised_mm
from moe_comm.runtime.experts.spec import Weights

MATRICES = "gate_up_proj", "down_proj"
FP8_SCALES, MXFP4_SCALES = "_scale_inv", "_scales"


def scales_name(module: nn.Module, name: str) -> str | None:
    """The name of a matrix's scales, if it has any."""
    if hasattr(module, name + FP8_SCALES):
        return name + FP8_SCALES
    return name + MXFP4_SCALES if hasattr(module, name + MXFP4_SCALES) else None


def is_quantised(module: nn.Module) -> bool:
    return scales_name(module, "down_proj") is not None


def has_our_format(module: nn.Module, name: str) -> bool:
    if (key := scales_name(module, name)) is None:
        return False
    data, scales = getattr(module, name), getattr(module, key)
    if data.dtype == torch.float8_e4m3fn:
        size = data.shape[0], *(ceil_div(n, GROUP) for n in data.shape[1:])
        return scales.dtype in (torch.float32, torch.float8_e8m0fnu) and scales.shape == size
    size = *data.shape[:2], sizes_of(data)[1] // MX_GROUP
    packed = data.dtype in (torch.uint8, torch.int8)
    return packed and scales.itemsize == 1 and scales.shape == size


def sizes_of(data: Tensor) -> tuple[int, int]:
    """A quantised matrix's `out` and `in`."""
    return data.shape[1], data.shape[2:].numel() * (1 if data.is_floating_point() else 2)


def _scales(module: nn.Module, held: SlotWeights, name: str) -> Tensor:
    """For this rank's slots, as the kernels take them."""
    key, data = scales_name(module, name) or "", getattr(module, name)
    scales = getattr(module, key)
    if data.itemsize != 1 or scales.itemsize == 2:
        raise ValueError(
            f"the experts' {name} is quantised, but has been cast to {data.dtype}, and its scales "
            f"to {scales.dtype}. Load them again, and change the model's dtype only before that."
        )
    rows = held.weight(module, key, scales)
    if not data.is_floating_point():
        return as_bytes(rows)
    return rows if rows.itemsize == 4 else (as_bytes(rows).int() << 23).view(torch.float32)


def _require_unparametrized(module: Any, name: str) -> None:
    if is_parametrized(module, name):
        kind = type(module.parametrizations[name][0]).__name__
        raise ValueError(
            f"the experts' {name} is quantised, and {kind} would change its codes with no "
            "regard to their scales. Remove that parametrization. LoRA works after parallelize."
        )


def has_adapters(module: nn.Module) -> bool:
    """Whether any must multiply the rows."""
    return len(slots_of(module).adapted) > 0 and is_quantised(module)


def weight_of(module: nn.Module, name: str) -> Tensor:
    """A parameter as this call uses it."""
    adapted = slots_of(module).adapted
    return adapted[name].weight if name in adapted else getattr(module, name)


def operator_weights(module: nn.Module, held: SlotWeights, *biases: Tensor) -> Weights:
    """For `RoutedCall.fused`. The experts may be quantised or not."""
    gate_up, down = (held.matrix(module, name, weight_of(module, name)) for name in MATRICES)
    weights = Weights(gate_up, down, *biases)
    if not is_quantised(module):
        return weights
    for name in MATRICES:
        _require_unparametrized(module, name)
    gate_up, down = (matrix.detach().flatten(2) for matrix in (gate_up, down))
    scales = [_scales(module, held, name).detach() for name in MATRICES]
    return Weights(gate_up, down, *weights[2:4], *scales)


def project(
    module: nn.Module, held: SlotWeights, name: str, x: Tensor, ends: Tensor, transposed: bool
) -> Tensor:
    """Rows times their experts' matrix. `transposed` tells of one that is not quantised."""
    weight = held.weight(module, name, weight_of(module, name))
    if not is_quantised(module):
        return grouped_mm(x, weight if transposed else weight.mT, ends)
    _require_unparametrized(module, name)
    scales, adapted = _scales(module, held, name).detach(), slots_of(module).adapted
    out = quantised_mm(x, weight.detach().flatten(2), scales, ends)
    for adapter in adapted[name].adapters if name in adapted else ():
        first, second = (held.weight(module, name, factor) for factor in adapter)
        out = out + grouped_mm(grouped_mm(x, first.mT, ends), second.mT, ends)
    return out
