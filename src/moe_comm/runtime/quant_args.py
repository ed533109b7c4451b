"""Checks the arguments that choose a cast."""

import torch
from torch import Tensor

from moe_comm.fp8_format import QuantFormat
from moe_comm.utils import checks


def checked_format(quant: object) -> QuantFormat:
    if not isinstance(quant, QuantFormat):
        raise TypeError(f"quant={quant!r} is not understood. Pass a QuantFormat.")
    return quant


def require_nvfp4(cast: str | None) -> None:
    if cast != "nvfp4":
        raise ValueError(
            "global_scale belongs to a cast to nvfp4. Pass quant=QuantFormat('nvfp4'), or leave it "
            "out."
        )


def checked_global_scale(value: object, cast: str | None, device: torch.device) -> Tensor:
    """Returns it as float32 `[1]`."""
    require_nvfp4(cast)
    value = value.detach() if isinstance(value, Tensor) else value
    scale = checks.tensor("global_scale", value, None, (torch.float32,), device)
    if scale.numel() != 1:
        raise ValueError(f"global_scale has shape {list(scale.shape)}. Pass one element.")
    return scale.view(1)
