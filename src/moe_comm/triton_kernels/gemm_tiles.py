"""The tiles of the grouped GEMMs."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from moe_comm.formats.config import power_of_two
from moe_comm.formats.experts import FEW_ROWS, MANY_ROWS, SOME_ROWS
from moe_comm.formats.waves import TILE_COLUMNS, TILE_ROWS

_ROOMY = 90, 100, 103  # The architectures with 227 KiB of shared memory for a block, and not 99.
DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
MXFP4_STEP = 256  # Of `hopper_mxfp4`. A row's 128 bytes are read faster than twice 64.


class GemmTile(NamedTuple):
    rows: int
    cols: int
    depth: int  # Of a step, in 16-bit elements unless the weights are quantised.
    stages: int
    warps: int


LARGE = GemmTile(TILE_ROWS, TILE_COLUMNS, 64, 4, 8)


def tile_for(rows_each: int, itemsize: int, arch: int) -> GemmTile:
    """For experts with about this many rows. A few are bound by reading the weights."""
    if rows_each <= FEW_ROWS:
        return GemmTile(16, 64, 128, 3, 4)
    if rows_each <= SOME_ROWS or itemsize == 4:
        return GemmTile(64, 128, 64, 3, 4)
    return LARGE if arch in _ROOMY else GemmTile(128, 128, 32, 4, 8)


def quantised_tile(rows_each: int, fp8: bool, itemsize: int, depth: int, arch: int) -> GemmTile:
    """The same for quantised weights. `fp8` says that rows are e4m3. `itemsize` is a result's."""
    if itemsize == 4 and not fp8:
        return GemmTile(16 if rows_each <= FEW_ROWS else 64, 64, 64, 3, 4)
    if rows_each <= FEW_ROWS:
        return GemmTile(16, 64, 128, 5, 4) if fp8 and depth > 1024 else GemmTile(16, 128, 128, 4, 4)
    if rows_each <= SOME_ROWS:
        return GemmTile(64 if fp8 else 32, 128, 128, 3, 4)
    if fp8:
        return GemmTile(128, 128, 128, 3, 8)
    return GemmTile(256 if arch in _ROOMY and rows_each > MANY_ROWS else 128, 128, 64, 3, 8)


def mxfp4_tile(rows_each: int) -> GemmTile:
    """For `hopper_mxfp4`."""
    if rows_each <= FEW_ROWS:
        return GemmTile(16, 64, MXFP4_STEP, 3, 4)
    return GemmTile(32, 128, MXFP4_STEP, 2, 4)


@cache
def fitted(tile: GemmTile, rows: int, cols: int, depth: int, itemsize: int) -> GemmTile:
    """No larger than the problem, and no smaller than the tensor cores take."""
    most = tile.rows, tile.cols, tile.depth * 2 // itemsize
    sizes = zip((rows, cols, depth), most, strict=True)
    rows, cols, depth = (max(min(power_of_two(size), limit), 16) for size, limit in sizes)
    return GemmTile(rows, cols, depth, tile.stages, 4 if rows * cols < 2**14 else tile.warps)


def precision(dtype: torch.dtype) -> str:
    fast = dtype != torch.float32 or torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if fast else "ieee"


@triton.jit
def halves(tile: tl.tensor) -> tl.tuple:
    return tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))
