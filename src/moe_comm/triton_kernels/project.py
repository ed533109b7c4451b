"""A router's projection of 16-bit tokens, with the same bits for a token in any batch.

Each part of the channels is multiplied on its own, and the parts are added in order. So a small
batch can have a block for each part, and leave that sum to `top_k`.
"""

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.formats.config import ceil_div
from moe_comm.formats.experts import router_part
from moe_comm.triton_kernels.gemm_tiles import GemmTile, fitted
from moe_comm.triton_kernels.launch import checked, launch, pdl_wait, pdl_wait_alone
from moe_comm.utils.device import DeviceLimits

_TILES = GemmTile(16, 32, 256, 1, 4), GemmTile(64, 64, 64, 5, 4), GemmTile(64, 128, 64, 4, 4)


@triton.jit(do_not_specialize=["tokens"])
def _project(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    PART: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    if ROWS > 16:
        pdl_wait_alone(USE_PDL)
    else:
        pdl_wait(USE_PDL)
    ACROSS: tl.constexpr = (EXPERTS + COLS - 1) // COLS
    DEPTH: tl.constexpr = HIDDEN if PARTS == 1 else PART
    units = tl.cdiv(tokens, ROWS) * ACROSS * PARTS
    for unit in range(tl.program_id(0), units, tl.num_programs(0)):
        part, tile = unit % PARTS, unit // PARTS
        rows = (tile // ACROSS * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        cols = tile % ACROSS * COLS + tl.arange(0, COLS)[None, :]
        total, product = tl.zeros((ROWS, COLS), tl.float32), tl.zeros((ROWS, COLS), tl.float32)
        for done in range(0, DEPTH, STEP):
            at = part * PART + done + tl.arange(0, STEP)
            a = tl.load(x + rows * HIDDEN + at[None, :], (rows < tokens) & (at < HIDDEN), other=0)
            inside = (cols < EXPERTS) & (at < HIDDEN)[:, None]
            b = tl.load(weight + cols * HIDDEN + at[:, None], inside, other=0)
            product = tl.dot(a, b, product)
            if DEPTH > PART:
                if (done + STEP) % PART == 0:
                    total, product = total + product, tl.zeros((ROWS, COLS), tl.float32)
        cells = out + (rows * PARTS + part) * EXPERTS + cols
        tl.store(cells, total + product, (rows < tokens) & (cols < EXPERTS))


@checked
def project(x: Tensor, weight: Tensor, out: Tensor, size: int, limits: DeviceLimits) -> None:
    """`[T, H]` times `[E, H]`, transposed. All are contiguous.

    `out` is `[T, 1, E]`, or float32 with a row for each part. Only the speed depends on `size`,
    which is 0 for a few tokens, 1 for many, and 2 for enough large tiles to fill the GPU.
    """
    (tokens, parts, experts), hidden = out.shape, x.shape[1]
    tile = fitted(_TILES[size], _TILES[size].rows, experts, hidden, x.itemsize)
    units = ceil_div(tokens, tile.rows) * ceil_div(experts, tile.cols) * parts
    constants = experts, hidden, router_part(hidden), parts, *tile[:3]
    launch(_project, limits, units, tile.warps, (x, weight, out), (tokens,), constants, tile.stages)
