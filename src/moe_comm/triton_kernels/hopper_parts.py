"""What Hopper's large GEMMs have in common.

They are in Gluon, which is Triton with explicit warps and layouts. A tile has 128 rows and 256
columns. A loader fills a ring of stages in shared memory, and two warpgroups each multiply half of
the tile's rows at their own pace. The loader also finds out where a tile is, and leaves a note.
"""

from typing import TypeAlias

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from moe_comm.formats.waves import TILE_COLUMNS, TILE_ROWS
from moe_comm.triton_kernels.gemm_parts import is_stored
from moe_comm.utils import private_api

WARPS = 4  # Those that the launch names. The kernels add the others.
ROWS, COLS = tl.constexpr(TILE_ROWS), tl.constexpr(TILE_COLUMNS)
SIDE_ROWS = tl.constexpr(TILE_ROWS // 2)  # A warpgroup's.
STAGES = tl.constexpr(4)
ONE_WARP = tl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))
FOUR_WARPS = tl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
PLAIN = tl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_NOTED = tl.constexpr(8)  # The tiles that have notes. The loader is at most STAGES + 1 ahead.
_TO_BFLOAT16, _TO_FLOAT16 = (tl.constexpr(f"cvt.rn.{n}x2.f32 $0, $2, $1;") for n in ("bf16", "f16"))

# Later versions of Triton have renamed these.
load_block = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
store_block = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
load_cells = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
reinterpret = private_api.gluon_reinterpret(gl.shared_memory_descriptor)

Shared: TypeAlias = gl.shared_memory_descriptor


@gluon.constexpr_function
def by_rows(each: int, lanes: int) -> gl.BlockedLayout:
    """A layout in which so many lanes share a row, and each has so many neighbouring columns."""
    return gl.BlockedLayout([1, each], [32 // lanes, lanes], [4, 1], [1, 0])


@gluon.jit
def narrowed(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """float32 to 16 bits, in pairs. One at a time, as Triton would, runs on the slowest pipe."""
    if DTYPE.is_bf16():
        pairs = gl.inline_asm_elementwise(_TO_BFLOAT16, "=r,f,f", (values,), gl.bfloat16, True, 2)
    else:
        pairs = gl.inline_asm_elementwise(_TO_FLOAT16, "=r,f,f", (values,), gl.float16, True, 2)
    return pairs


@gluon.jit
def new_barriers(ARRIVALS: tl.constexpr, COUNT: tl.constexpr = STAGES) -> Shared:
    """One for each stage."""
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(COUNT):
        mbarrier.init(barriers.index(stage), ARRIVALS)
    return barriers


@gluon.jit
def stage_of(stages: Shared, count: tl.tensor) -> Shared:
    """`count` numbers the steps of all of this block's tiles."""
    return stages.index(count % stages.shape[0])


@gluon.jit
def wait_until_full(ring: tl.tuple, count: tl.tensor) -> None:
    mbarrier.wait(stage_of(ring.full, count), count // ring.full.shape[0] & 1)


@gluon.jit
def wait_until_empty(ring: tl.tuple, count: tl.tensor) -> None:
    mbarrier.wait(stage_of(ring.empty, count), count // ring.empty.shape[0] & 1 ^ 1)


@gluon.jit
def release(ring: tl.tuple, count: tl.tensor, wanted: tl.tensor = True) -> None:
    tl.debug_barrier()  # One thread arrives for all four warps.
    mbarrier.arrive(stage_of(ring.empty, count), pred=wanted)


@gluon.jit
def sources_of(
    sources: tl.tensor, first: tl.tensor, stop: tl.tensor, COUNT: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tensor:
    """A column for `gather`, with -1 from `stop` on. Nothing waits for it until it is used."""
    if sources is None:
        found = 0
    else:
        rows = first + gl.arange(0, COUNT, gl.SliceLayout(1, LAYOUT))
        found = gl.load(sources + rows, rows < stop, -1)[:, None]
    return found


@gluon.jit
def gather(
    block: Shared,
    full: Shared,
    x: tl.tensor,
    rows: tl.tensor,
    stored: tl.tensor,
    col: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Loads some of so many `stored` rows. What does not exist is loaded as zeros.

    Each thread arrives at `full` once all that it has asked for is there. As in Triton's own
    pipelines, no proxy fence follows. It would wait for the epilogue's stores.
    """
    cols = col + gl.arange(0, block.shape[1], gl.SliceLayout(0, rows.type.layout))[None, :]
    real = is_stored(rows, stored)
    if WIDTH % block.shape[1]:
        real &= cols < WIDTH
    load_cells(block, x + cols + rows.to(gl.int64) * WIDTH, real)
    async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def new_notes(WORDS: tl.constexpr) -> Shared:
    return gl.allocate_shared_memory(gl.int32, [_NOTED * WORDS, 1], PLAIN)


@gluon.jit
def _word(ring: tl.tuple, tile: tl.tensor, WORD: tl.constexpr) -> Shared:
    return ring.notes.index(tile % _NOTED * (ring.notes.shape[0] // _NOTED) + WORD)


@gluon.jit
def write_note(ring: tl.tuple, tile: tl.tensor, words: tl.tuple, LOADER: tl.constexpr) -> None:
    """It can be read once the tile's first stage is full. LOADER is the layout of its warps."""
    for n in gl.static_range(len(words)):
        _word(ring, tile, n).store(gl.full([1], words[n], gl.int32, LOADER))


@gluon.jit
def read_note(ring: tl.tuple, tile: tl.tensor, WORD: tl.constexpr) -> tl.tensor:
    return _word(ring, tile, WORD).load(FOUR_WARPS).item()


@gluon.jit
def tile_of_gradient(unit: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """A unit's expert, and its first row and its tile of columns in that one's gradient."""
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    TILES: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS * ACROSS
    return unit // TILES, unit % TILES // ACROSS * ROWS, unit % ACROSS
