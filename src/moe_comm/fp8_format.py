"""The forms that FP8 scales take."""

from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from moe_comm.rows import RowFormat
from moe_comm.shape import ceil_div, round_up

GROUP = 128  # Channels that share a scale.
E4M3_MAX = 448.0
SMALLEST_AMAX = 1e-4

ScaleKind = Literal["float32", "pow2", "ue8m0"]


@dataclass(frozen=True, kw_only=True)
class FP8Options:
    """How tokens are cast to e4m3, with one scale for each 128 channels.

    Attributes:
        scale: `"float32"` is the group's largest magnitude over 448. `"pow2"` rounds that up to
            a power of two. `"ue8m0"` stores that power's biased exponent as a byte, four to an
            int32, lowest byte first.
        column_major: Whether scales are stored column by column, each column padded to a
            multiple of 16 bytes, as DeepGEMM reads them. Their shape is the same either way.
    """

    scale: ScaleKind = "float32"
    column_major: bool = False

    def __post_init__(self) -> None:
        if self.scale not in get_args(ScaleKind):
            raise ValueError(f"scale={self.scale!r} is unknown. Use one of {get_args(ScaleKind)}.")
        if not isinstance(self.column_major, bool):
            raise TypeError(f"column_major={self.column_major!r} must be True or False.")


def fp8_format(hidden: int, scale: ScaleKind = "float32") -> RowFormat:
    groups = ceil_div(hidden, GROUP)
    if scale == "ue8m0":
        return RowFormat(torch.uint8, hidden, torch.int32, ceil_div(groups, 4))
    return RowFormat(torch.uint8, hidden, torch.float32, groups)


def empty_scales(
    size: tuple[int, ...], dtype: torch.dtype, column_major: bool, device: torch.device
) -> Tensor:
    """Allocates `[..., rows, width]` scales."""
    if not column_major:
        return torch.empty(size, dtype=dtype, device=device)
    *groups, rows, width = size
    padded = round_up(rows, max(1, 16 // dtype.itemsize))
    return torch.empty(*groups, width, padded, dtype=dtype, device=device).mT[..., :rows, :]


def empty_fp8(
    size: tuple[int, ...], kind: ScaleKind, column_major: bool, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Allocates `[..., H]` of e4m3 bytes, and its scales."""
    form = fp8_format(size[-1], kind)
    assert form.scale_dtype is not None
    scales = empty_scales((*size[:-1], form.scale_width), form.scale_dtype, column_major, device)
    return torch.empty(size, dtype=torch.uint8, device=device), scales
