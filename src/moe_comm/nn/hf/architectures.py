"""Finds a Transformers model's experts, and decides what does their arithmetic."""

import re
from typing import Any

from torch import Tensor, nn

from moe_comm.formats.config import DTYPES
from moe_comm.formats.quant import GROUP
from moe_comm.nn.hf import private_api
from moe_comm.nn.hf.experts import projections
from moe_comm.nn.quantised import MATRICES, MXFP4_SCALES, has_our_format, is_quantised, scales_name
from moe_comm.nn.sharding import local, sharding_of
from moe_comm.ops.grouped_mm import require_aligned

OURS = "moe_comm"
# Transformers' own implementations in PyTorch, one of which a model has unless the user chose.
_GENERIC = None, "auto", "batched_mm", "eager", "grouped_mm"
_INTERFACE = "has_gate", "has_bias", "is_transposed", "config"


def _is_packed(module: nn.Module) -> bool:
    return type(module).__name__ == "Mxfp4GptOssExperts"


def find_experts(model: nn.Module) -> dict[str, Any]:
    """Returns a model's experts modules by name. It raises if there are none, or are sharded."""
    found = {
        name: module
        for name, module in model.named_modules()
        if _is_packed(module) or all(mark in vars(module) for mark in _INTERFACE)
    }
    if not found:
        raise ValueError(f"model is a {type(model).__name__}, {_why_none(model)}")
    for name, module in found.items():
        if sharding_of(module) is not None:
            raise ValueError(f"model's {name} is sharded already. Call parallelize once.")
        if _is_packed(module) or not isinstance(getattr(module, "down_proj", None), nn.Parameter):
            raise ValueError(
                f"model's {name} has been packed for its kernels, and cannot be cut up. Build the "
                "model on the meta device, and pass checkpoint=."
            )
        block = model.get_submodule(path := name.rpartition(".")[0])
        if getattr(model, "use_kernels", False) and hasattr(block, "kernel_layer_name"):
            raise ValueError(
                f"model's {path} may run a kernel from the Hub, which needs all of its experts on "
                "one rank. Load the model with use_kernels=False."
            )
    return found


def _why_none(model: nn.Module) -> str:
    kinds = {type(module).__name__ for module in model.modules()}
    if experts := sorted(kind for kind in kinds if re.search(r"Expert|Sparse|Mo[eE]$", kind)):
        return (
            f"whose experts ({', '.join(experts)}) do not use the experts interface of "
            "Transformers 5: no one call takes tokens, expert ids and weights, so none can be "
            "sent to other ranks. Replace those blocks with moe_comm.MoELayer, which takes your "
            "router and experts."
        )
    return "with no experts. Pass a mixture-of-experts model, or build one from moe_comm.MoELayer."


def _has_our_format(module: Any) -> bool:
    """Whether its matrices are block FP8 or MXFP4, with tokens cast by their own magnitudes."""
    if not (module.has_gate and all(has_our_format(module, name) for name in MATRICES)):
        return False
    # A checkpoint scales the gate and `up` apart, so no block may have rows of both.
    apart = not (module.down_proj.is_floating_point() and module.down_proj.shape[2] % GROUP)
    return apart and getattr(module, "block_size", None) in (None, [GROUP] * 2, (GROUP, GROUP))


def runs_its_own(name: str, module: Any, asked: str | None) -> bool:
    """Whether a module's own implementation runs, in place of our GEMM. Raises if neither can."""
    parameters = {key: local(value) for key, value in module.named_parameters(recurse=False)}
    weights = projections(module)
    expected = {*weights, *(f"{weight}_bias" for weight in weights if module.has_bias)}
    quantised = any(
        p.dtype not in DTYPES or type(p) not in (nn.Parameter, Tensor) for p in parameters.values()
    )
    if quantised and _has_our_format(module):
        expected |= {scales_name(module, weight) or "" for weight in weights}
        quantised = {*parameters} != expected
    chosen = asked or private_api.implementation_of(module.config)
    # Transformers has nothing that reads MXFP4 as it is stored.
    only_ours = "down_proj" + MXFP4_SCALES in parameters
    if chosen == "deepgemm_megamoe" or (only_ours and asked not in (None, OURS)):
        raise ValueError(
            f"experts_implementation={chosen!r} cannot run on a rank's part of {name}. Choose "
            "another, or leave it out."
        )
    if chosen != OURS and not only_ours and (asked or quantised or chosen not in _GENERIC):
        return True
    if quantised or {*parameters} != expected:
        shown = {key: value.dtype for key, value in parameters.items()}
        raise ValueError(
            f"model's {name} has the parameters {shown}, and moe_comm's GEMM takes only "
            f"{sorted(expected)}: unquantised, MXFP4, or FP8 in blocks of {GROUP} by {GROUP}. Pass "
            "one of the model's own, such as experts_implementation='grouped_mm'."
        )
    for width in () if is_quantised(module) else parameters["down_proj"].shape[1:]:
        require_aligned(f"a width of {name}", width)
    return False


def implementations() -> list[str]:
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    return [*dict.fromkeys([OURS, "eager", *ALL_EXPERTS_FUNCTIONS])]
