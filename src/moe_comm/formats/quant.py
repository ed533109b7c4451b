"""The sizes of rows that are cast to e4m3."""

import torch
from torch import Tensor

from moe_comm.formats.config import ceil_div
from moe_comm.formats.rows import RowFormat, empty_rows
from moe_comm.fp8_format import ScaleKind

GROUP = 128  # Channels that share a scale.
E4M3_MAX = 448.0
SMALLEST_AMAX = 1e-4


def fp8_format(hidden: int, scale: ScaleKind = "float32") -> RowFormat:
    groups = ceil_div(hidden, GROUP)
    if scale == "ue8m0":
        return RowFormat(torch.uint8, hidden, torch.int32, ceil_div(groups, 4))
    return RowFormat(torch.uint8, hidden, torch.float32, groups)


def empty_fp8(
    size: tuple[int, ...], kind: ScaleKind, column_major: bool, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Allocates `[..., H]` of e4m3 bytes, and its scales."""
    form = fp8_format(size[-1], kind)
    assert form.scale_dtype is not None
    scales = empty_rows((*size[:-1], form.scale_width), form.scale_dtype, column_major, device)
    return empty_rows(size, torch.uint8, False, device), scales
