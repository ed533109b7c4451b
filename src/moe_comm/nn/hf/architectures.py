"""Finds a Transformers model's experts, and decides what does their arithmetic."""

import re
from typing import Any

from torch import nn

from moe_comm.formats.config import DTYPES
from moe_comm.nn.hf import private_api
from moe_comm.nn.hf.experts import projections
from moe_comm.nn.sharding import sharding_of
from moe_comm.ops.grouped_mm import require_aligned

OURS = "moe_comm"
# Transformers' own implementations in PyTorch, one of which a model has unless the user chose.
_GENERIC = None, "auto", "batched_mm", "eager", "grouped_mm"
_INTERFACE = "has_gate", "has_bias", "is_transposed", "config"


def is_mxfp4(module: nn.Module) -> bool:
    return type(module).__name__ == "Mxfp4GptOssExperts"


def find_experts(model: nn.Module) -> dict[str, Any]:
    """Returns a model's experts modules by name. It raises if there are none, or are sharded."""
    found = {
        name: module
        for name, module in model.named_modules()
        if is_mxfp4(module) or all(mark in vars(module) for mark in _INTERFACE)
    }
    if not found:
        raise ValueError(f"model is a {type(model).__name__}, {_why_none(model)}")
    for name, module in found.items():
        if sharding_of(module) is not None:
            raise ValueError(f"model's {name} is sharded already. Call parallelize once.")
        if is_mxfp4(module) and not hasattr(module, "forward_routed"):
            raise ValueError(f"model's {name} is MXFP4. Use Transformers 5.27 or later for that.")
        if not isinstance(getattr(module, "down_proj", None), nn.Parameter):
            raise ValueError(
                f"model's {name} has been packed for its kernels, and cannot be cut up. Build the "
                "model on the meta device, and pass checkpoint=."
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


def runs_its_own(name: str, module: Any, asked: str | None) -> bool:
    """Whether a module's own implementation runs, in place of our GEMM. Raises if neither can."""
    if is_mxfp4(module) and asked is None:
        return True
    parameters = dict(module.named_parameters(recurse=False))
    quantised = any(
        p.dtype not in DTYPES or type(p) is not nn.Parameter for p in parameters.values()
    )
    chosen = asked or private_api.implementation_of(module.config)
    if chosen == "deepgemm_megamoe" or (asked and is_mxfp4(module)):
        raise ValueError(
            f"experts_implementation={chosen!r} cannot run on a rank's part of {name}. Choose "
            "another, or leave it out."
        )
    if chosen != OURS and (asked or quantised or chosen not in _GENERIC):
        return True
    weights = projections(module)
    expected = {*weights, *(f"{weight}_bias" for weight in weights if module.has_bias)}
    if quantised or {*parameters} != expected:
        shown = {key: value.dtype for key, value in parameters.items()}
        raise ValueError(
            f"model's {name} has the parameters {shown}, and moe_comm's GEMM takes only "
            f"{sorted(expected)}, unquantised. Pass one of the model's own, such as "
            "experts_implementation='grouped_mm'."
        )
    for width in parameters["down_proj"].shape[1:]:
        require_aligned(f"a width of {name}", width)
    return False


def implementations() -> list[str]:
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    return [OURS, "eager", *ALL_EXPERTS_FUNCTIONS]
