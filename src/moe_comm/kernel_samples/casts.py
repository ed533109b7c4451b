"""Samples for the casts, which must give the reference's bits."""

from collections.abc import Iterator

import torch
from torch import Tensor

from moe_comm.formats.quant import TILE_ROWS, empty_tiles
from moe_comm.formats.rows import Rows
from moe_comm.kernel_samples.draw import (
    Draw,
    blank,
    filled,
    laid_like,
    number_like,
    rows_for,
    shape_like,
    status,
)
from moe_comm.kernel_samples.experts import window_like
from moe_comm.kernel_samples.sample import Sample
from moe_comm.utils.device import DeviceLimits

__all__ = ["dequantize_blocks", "quantize", "quantize_blocks", "tile_scales"]


def values_to_cast(draw: Draw, rows: Tensor) -> Tensor:
    """Fills rows with values whose size differs from row to row, and returns them."""
    return rows.copy_(draw.normal(*rows.shape) * draw.normal(*rows.shape[:-1], 1).mul(2).exp2())


def global_scale_like(scale: Tensor | None) -> Tensor | None:
    return None if scale is None else filled(torch.tensor([37.3], dtype=torch.float32))


def _cast(draw: Draw, x: Tensor, dst: Rows) -> tuple[Tensor, Rows]:
    rows = laid_like(x, (*shape_like(x, rows_for(x.shape[-1])), x.shape[-1]))
    return values_to_cast(draw, rows), draw.rows_like(dst, rows.shape[:-1].numel())


def quantize(
    draw: Draw,
    x: Tensor,
    dst: Rows,
    kind: str,
    limits: DeviceLimits,
    skip_wait: bool = False,
    window: Tensor | None = None,
) -> Iterator[Sample]:
    rows, place = _cast(draw, x, dst)
    yield Sample((rows, place, kind, limits, skip_wait, window_like(window, len(rows))))


def quantize_blocks(
    draw: Draw,
    x: Tensor,
    dst: Rows,
    kind: str,
    global_scale: Tensor | None,
    _status: object,
    limits: DeviceLimits,
    skip_wait: bool = False,
) -> Iterator[Sample]:
    rest = kind, global_scale_like(global_scale), status(), limits, skip_wait
    yield Sample((*_cast(draw, x, dst), *rest))


def dequantize_blocks(
    draw: Draw,
    src: Rows,
    out: Tensor,
    kind: str,
    global_scale: Tensor | None,
    _status: object,
    limits: DeviceLimits,
) -> Iterator[Sample]:
    rows = draw.rows_like(src, rows_for(out.shape[-1]))
    assert rows.scales is not None
    draw.fill(rows.data, 0, 256)
    draw.fill_bytes(rows.scales, *((0x20, 0x50) if kind == "nvfp4" else (120, 130)))
    plain = laid_like(out, (*rows.data.shape[:-1], out.shape[-1]))
    args = rows, plain, kind, global_scale_like(global_scale), status(), limits
    yield Sample(args, rounds=True)


def tile_scales(
    draw: Draw, scales: Tensor, counts: Tensor | None, _out: object, limits: DeviceLimits
) -> Iterator[Sample]:
    rows, groups = number_like(scales.shape[-2], 2 * TILE_ROWS + 9), [3] * (scales.dim() - 2)
    own = draw.fill(laid_like(scales, (*groups, rows, scales.shape[-1])), 0, 2**31 - 1)
    used = None if counts is None else filled(draw.ints(1, rows + 1, *groups or [1]))
    yield Sample((own, used, blank(torch.int32, *empty_tiles(own).shape), limits))
