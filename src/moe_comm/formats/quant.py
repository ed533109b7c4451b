"""The sizes of quantised rows."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from moe_comm.formats.config import ceil_div
from moe_comm.formats.rows import RowFormat, empty_rows
from moe_comm.fp8_format import BlockKind, Cast

if TYPE_CHECKING:
    from typing_extensions import TypeIs

GROUP = 128  # The channels that share a scale in FP8,
BLOCKS: dict[str, int] = {"mxfp8": 32, "nvfp4": 16}  # and in the other formats.
MX_GROUP = 32  # The weights that share a scale in MXFP4.
E4M3_MAX = 448.0
E4M3_TINY = 2.0**-6  # Its smallest normal value.
E2M1_MAX = 6.0
SMALLEST_AMAX = 1e-4
SMALLEST_GRADIENT = 2.0**-100  # In its place, for the cast of that name.
GLOBAL_SCALES = 2.0**-126, 2.0**126  # NVFP4's least and greatest, whose inverses are normal too.
TILE_ROWS = 128  # A GEMM reads block scales in tiles of so many rows and one int32.


def in_blocks(cast: Cast | None) -> "TypeIs[BlockKind]":
    return cast in BLOCKS


def row_format(hidden: int, cast: Cast = "float32") -> RowFormat:
    if cast == "nvfp4" and hidden % 2:
        raise ValueError(
            f"rows of {hidden} channels cannot be cast to nvfp4, which has two in a byte. Pad them "
            "to an even number."
        )
    width, groups = hidden // per_byte(cast), ceil_div(hidden, BLOCKS.get(cast, GROUP))
    if cast in ("float32", "pow2", "gradient"):
        return RowFormat(torch.uint8, width, torch.float32, groups)
    return RowFormat(torch.uint8, width, torch.int32, ceil_div(groups, 4))


def per_byte(cast: str | None) -> int:
    return 2 if cast == "nvfp4" else 1


def data_dtype(cast: str) -> torch.dtype:
    """That of the quantised tokens that a caller gets."""
    return torch.uint8 if cast == "nvfp4" else torch.float8_e4m3fn


def empty_quantized(
    size: tuple[int, ...], cast: Cast, column_major: bool, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Allocates the bytes of `[..., H]` when it is cast, and its scales."""
    form = row_format(size[-1], cast)
    assert form.scale_dtype is not None
    scales = empty_rows((*size[:-1], form.scale_width), form.scale_dtype, column_major, device)
    return empty_rows((*size[:-1], form.width), torch.uint8, False, device), scales


def empty_tiles(scales: Tensor) -> Tensor:
    """Allocates the tiles for `[..., rows, words]` of scales."""
    *groups, rows, words = scales.shape
    return scales.new_empty(*groups, ceil_div(rows, TILE_ROWS), words, 32, 4)
