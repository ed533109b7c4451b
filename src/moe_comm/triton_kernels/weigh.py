"""The expert rank's part of a weighted combine's backward pass."""

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.plan import Incoming
from moe_comm.shape import Target, ceil_div
from moe_comm.triton_kernels.addressing import Plane, cells, locate, plane
from moe_comm.triton_kernels.launch import launch, take_turn
from moe_comm.triton_kernels.tiling import Tiling

BOUNDED = Tiling(warps=32, bytes_per_thread=32, widest=1024)
WHOLE = Tiling(warps=4, bytes_per_thread=32, widest=2048)


@triton.jit
def _store_dots(
    dots: tl.tensor,
    values: tl.tensor,
    incoming: Incoming,
    items: tl.tensor,
    entry: tl.tensor,
    end: tl.tensor,
    K: tl.constexpr,
) -> None:
    slot = tl.load(incoming.slots + items * K + entry, items < end)
    tl.store(dots + items * K + slot, values, items < end)


@triton.jit(do_not_specialize=["rounds"])
def _weigh(
    grads: Plane,
    y: Plane,
    dots: tl.tensor,
    incoming: Incoming,
    rounds: tl.tensor,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    SCALE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    take_turn(CHAINED)
    end = tl.load(incoming.bounds + rounds)
    for first in range(tl.program_id(0) * ROWS, end, tl.num_programs(0) * ROWS):
        items = (first + tl.arange(0, ROWS)).to(tl.int64)
        depth = tl.load(incoming.depths + items, items < end, other=0)
        for entry in range(tl.max(depth)):
            position = items * K + entry
            row = tl.load(incoming.rows + position, entry < depth, other=-1)
            place, found = locate(grads, row, row >= 0)
            dot = tl.zeros((ROWS,), tl.float32)
            for start in range(0, WIDTH, COLS):
                cols = start + tl.arange(0, COLS)
                inside = found[:, None] & (cols < WIDTH)[None, :]
                values = tl.load(cells(grads, place, cols), inside, other=0).to(tl.float32)
                if y.base is not None:
                    results = tl.load(cells(y, locate(y, row, found)[0], cols), inside, other=0)
                    dot += tl.sum(values * results.to(tl.float32), 1)
                if incoming.weights is not None:
                    values *= SCALE * tl.load(incoming.weights + position, found)[:, None]
                else:
                    values *= SCALE
                # Several warps may hold one cell, and all must have read it.
                tl.debug_barrier()
                tl.store(cells(grads, place, cols), values, inside)
            if y.base is not None:
                _store_dots(dots, dot, incoming, items, entry, end, K)
        if y.base is not None:
            for entry in range(tl.max(depth), K):
                _store_dots(dots, tl.zeros((ROWS,), tl.float32), incoming, items, entry, end, K)


def weigh(
    grads: Tensor,
    y: Tensor | None,
    dots: Tensor | None,
    incoming: Incoming,
    scale: float,
    target: Target,
) -> None:
    """Multiplies each row of `grads` by `scale` and by its weight.

    Before that, its dot product with the same row of `y` goes to `dots[item, slot]`. A slot with
    no row gets zero.
    """
    (items, top_k), width = incoming.rows.shape, grads.shape[-1]
    tile = (BOUNDED if target.bounded else WHOLE).tile(width, grads.itemsize)
    if items:
        launch(
            _weigh,
            target,
            ceil_div(items, tile.rows),
            tile.warps,
            (plane(grads), plane(y), dots, incoming),
            (incoming.bounds.shape[0] - 1,),
            (top_k, width, tile.rows, tile.cols, scale),
        )
