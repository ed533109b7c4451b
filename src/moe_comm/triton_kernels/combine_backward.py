"""The expert rank's part of a weighted combine's backward pass."""

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.formats.config import ceil_div
from moe_comm.formats.maps import RecvMaps
from moe_comm.triton_kernels.addressing import Plane, cells, locate, plane
from moe_comm.triton_kernels.launch import Tiling, checked, launch, pdl_wait
from moe_comm.utils.device import DeviceLimits

SM_LIMITED = Tiling(warps=32, bytes_per_thread=32, widest=1024)
WHOLE_GPU = Tiling(warps=4, bytes_per_thread=32, widest=2048)


@triton.jit
def _store_dots(
    dots: tl.tensor,
    values: tl.tensor,
    maps: RecvMaps,
    items: tl.tensor,
    entry: tl.tensor,
    end: tl.tensor,
    K: tl.constexpr,
) -> None:
    slot = tl.load(maps.slots + items * K + entry, items < end)
    tl.store(dots + items * K + slot, values, items < end)


@triton.jit(do_not_specialize=["rounds"])
def _combine_backward(
    grads: Plane,
    y: Plane,
    dots: tl.tensor,
    maps: RecvMaps,
    rounds: tl.tensor,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    SCALE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    end = tl.load(maps.bounds + rounds)
    for first in range(tl.program_id(0) * ROWS, end, tl.num_programs(0) * ROWS):
        items = (first + tl.arange(0, ROWS)).to(tl.int64)
        depth = tl.load(maps.num_valid + items, items < end, other=0)
        for entry in range(tl.max(depth)):
            position = items * K + entry
            row = tl.load(maps.rows + position, entry < depth, other=-1)
            place, found = locate(grads, row, row >= 0)
            dot = tl.zeros((ROWS,), tl.float32)
            for start in range(0, WIDTH, COLS):
                cols = start + tl.arange(0, COLS)
                inside = found[:, None] & (cols < WIDTH)[None, :]
                values = tl.load(cells(grads, place, cols), inside, other=0).to(tl.float32)
                if y.base is not None:
                    results = tl.load(cells(y, locate(y, row, found)[0], cols), inside, other=0)
                    dot += tl.sum(values * results.to(tl.float32), 1)
                if maps.weights is not None:
                    values *= SCALE * tl.load(maps.weights + position, found)[:, None]
                else:
                    values *= SCALE
                # Several warps may hold one cell, and all must have read it.
                tl.debug_barrier()
                tl.store(cells(grads, place, cols), values, inside)
            if y.base is not None:
                _store_dots(dots, dot, maps, items, entry, end, K)
        if y.base is not None:
            for entry in range(tl.max(depth), K):
                _store_dots(dots, tl.zeros((ROWS,), tl.float32), maps, items, entry, end, K)


@checked
def combine_backward(
    grads: Tensor,
    y: Tensor | None,
    dots: Tensor | None,
    maps: RecvMaps,
    scale: float,
    limits: DeviceLimits,
) -> None:
    """Multiplies each row of `grads` by `scale` and by its weight.

    Before that, its dot product with the same row of `y` goes to `dots[item, slot]`. A slot with
    no row gets zero.
    """
    (items, top_k), width = maps.rows.shape, grads.shape[-1]
    tile = (SM_LIMITED if limits.sm_limited else WHOLE_GPU).tile(width, grads.itemsize)
    units = ceil_div(items, tile.rows)
    operands = plane(grads), plane(y), dots, maps
    numbers = (maps.bounds.shape[0] - 1,)
    constants = top_k, width, tile.rows, tile.cols, scale
    launch(_combine_backward, limits, units, tile.warps, operands, numbers, constants)
