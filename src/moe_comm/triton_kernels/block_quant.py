"""The casts to MXFP8 and NVFP4, their inverse, and the tiles in which GEMMs read their scales.

They use no instruction of Blackwell's, so every GPU gives the same bits.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.formats import quant
from moe_comm.formats.config import ceil_div, power_of_two
from moe_comm.formats.rows import Rows
from moe_comm.fp8_format import BlockKind
from moe_comm.triton_kernels.addressing import Plane, cells, locate, plane, tile_of
from moe_comm.triton_kernels.constants import BAD_SCALE
from moe_comm.triton_kernels.launch import Tile, Tiling, checked, launch, pdl_finish, pdl_wait
from moe_comm.triton_kernels.quant import decode, encode, has_e4m3, scale_cells
from moe_comm.utils.device import DeviceLimits

NVFP4 = tl.constexpr(quant.BLOCKS["nvfp4"])  # A kernel tells the formats apart by their blocks.
E2M1_MAX = tl.constexpr(quant.E2M1_MAX)
E4M3_TINY = tl.constexpr(quant.E4M3_TINY)
TILE_ROWS = tl.constexpr(quant.TILE_ROWS)
LEAST_SCALE, GREATEST_SCALE = map(tl.constexpr, quant.GLOBAL_SCALES)
INFINITY = tl.constexpr(0x7F800000)  # Its bits. Those of a NaN are above.
_WHOLE, _WHOLE_BITS = tl.constexpr(2.0**23), tl.constexpr(0x4B000000)

SM_LIMITED = Tiling(warps=32, bytes_per_thread=32, widest=1024)
WHOLE_GPU = Tiling(warps=4, bytes_per_thread=128, widest=128)
_TILE_WORDS = 8  # Of each row, that a program moves into tiles.


@triton.jit
def _as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _as_bits(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def _e2m1_size(values: tl.tensor, largest: tl.tensor) -> tl.tensor:
    """In the low three bits, the code of a float32's size: to nearest even, up to `largest`."""
    # As a function of the size, the code is the least of three lines. Beside 2^23, float32's step
    # is 1, so the additions do the rounding.
    size = tl.abs(values)
    lines = size * 2 + _WHOLE, size + (_WHOLE + 2), size * 0.5 + (_WHOLE + 4)
    code = tl.minimum(_as_bits(lines[0]), _as_bits(lines[1]))
    return tl.minimum(code, tl.minimum(_as_bits(lines[2]), _WHOLE_BITS + largest))


@triton.jit
def _to_e2m1(blocks: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """float32 `[rows, blocks, 16]` to bytes of two values. Blocks that are not wanted give 0."""
    low, high = tl.split(tl.reshape(blocks, (blocks.shape[0], blocks.shape[1], NVFP4 // 2, 2)))
    largest, sign_bits = tl.where(wanted, 7, 0)[:, :, None], tl.where(wanted, 0x88, 0)[:, :, None]
    signs = _as_bits(high) >> 28 << 4 | (low.to(tl.uint32, bitcast=True) >> 28).to(tl.int32)
    sizes = _e2m1_size(low, largest) + _e2m1_size(high, largest) * 16
    return (sizes | signs & sign_bits).to(tl.uint8)


@triton.jit
def _from_e2m1(code: tl.tensor) -> tl.tensor:
    # Moved into a float16, whose exponent bias is 14 higher, the bits read 2^14 times too small.
    half = (code & 8) << 12 | (code & 7) << 9
    return half.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit
def tensor_scale(global_scale: tl.tensor, status: tl.tensor) -> tl.tensor:
    """What NVFP4's block scales are relative to: the inverse of the global scale.

    For a scale that is out of range it records a fault, and returns NaN.
    """
    one = tl.full((), 1.0, tl.float32)
    if global_scale is not None:
        given = tl.load(global_scale)
        usable = (given >= LEAST_SCALE) & (given <= GREATEST_SCALE)
        fault = given.to(tl.uint32, bitcast=True).to(tl.int64) + 2**32
        tl.store(status + BAD_SCALE, fault, ~usable)
        one = tl.div_rn(one, _as_float(tl.where(usable, _as_bits(given), INFINITY + 1)))
    return one


@triton.jit
def _larger(one: tl.tensor, other: tl.tensor) -> tl.tensor:
    return tl.maximum(one, other, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def cast_blocks(
    values: tl.tensor, per_tensor: tl.tensor, BLOCK: tl.constexpr, NATIVE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Casts `[rows, cols]`. Returns its bytes, and a byte for each BLOCK columns."""
    ROWS: tl.constexpr = values.shape[0]
    COLS: tl.constexpr = values.shape[1]
    blocks = tl.reshape(values.to(tl.float32), (ROWS, COLS // BLOCK, BLOCK))
    if NATIVE:
        amax = _as_bits(tl.reduce(tl.abs(blocks), 2, _larger))
    else:  # As integers, a NaN is the largest too. Triton's interpreter is slow to call `_larger`.
        amax = tl.max(_as_bits(blocks) & 0x7FFFFFFF, axis=2)
    if BLOCK == NVFP4:
        ones = tl.full(amax.shape, 1.0, tl.float32)
        # Dividing a zero would take the division's slow branch.
        sixth = tl.div_rn(tl.where(amax == 0, ones, _as_float(amax)), ones * E2M1_MAX)
        wanted = tl.div_rn(sixth, ones * per_tensor) * (amax != 0)
        scales = encode(tl.where(wanted < E4M3_TINY, E4M3_TINY, wanted), NATIVE)
        inverse = tl.div_rn(tl.full((), 1.0, tl.float32), per_tensor)
        factor = tl.div_rn(ones * inverse, decode(scales, NATIVE))
        data = tl.reshape(
            _to_e2m1(blocks * factor[:, :, None], amax <= INFINITY), (ROWS, COLS // 2)
        )
    else:
        # 448 is 1.75 * 2^8, so a mantissa above 1.75 takes the next power of two.
        exponent = tl.maximum(((tl.minimum(amax, INFINITY) + 0x1FFFFF) >> 23) - 8, 0)
        inverse = tl.where(exponent == 0, 127 << 23, (254 - exponent) << 23)
        inverse = tl.where(amax < INFINITY, inverse, tl.where(amax == INFINITY, 1 << 22, amax))
        scales = tl.where(amax < INFINITY, exponent, 254 + (amax > INFINITY)).to(tl.uint8)
        data = tl.reshape(encode(blocks * _as_float(inverse)[:, :, None], NATIVE), (ROWS, COLS))
    return data, scales


@triton.jit
def _load_tile(
    src: Plane,
    tile: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> tl.tensor:
    """`[ROWS, COLS]`, with zeros beyond the edges."""
    row, first = tile_of(tile, 0, WIDTH, ROWS, COLS)
    source, real = locate(src, row, row < rows)
    if BLOCK == NVFP4:
        # With one load, two threads would share a block, and both would make its divisions.
        HALF: tl.constexpr = NVFP4 // 2
        index = tl.arange(0, COLS // 2)
        cols = first + index // HALF * NVFP4 + index % HALF
        cols = tl.max_contiguous(tl.multiple_of(cols, HALF), HALF)
        low = tl.load(cells(src, source, cols), real[:, None] & (cols < WIDTH)[None, :], other=0)
        cols += HALF
        high = tl.load(cells(src, source, cols), real[:, None] & (cols < WIDTH)[None, :], other=0)
        halves = tl.reshape(tl.join(low, high), (ROWS, COLS // NVFP4, HALF, 2))
        values = tl.reshape(tl.permute(halves, (0, 1, 3, 2)), (ROWS, COLS))
    else:
        cols = first + tl.arange(0, COLS)
        values = tl.load(cells(src, source, cols), real[:, None] & (cols < WIDTH)[None, :], other=0)
    return values


@triton.jit(do_not_specialize=["rows"])
def _quantize_blocks(
    src: Plane,
    dst: Plane,
    scales: Plane,
    global_scale: tl.tensor,
    status: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PER_BYTE: tl.constexpr,
    NATIVE: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    SKIP_WAIT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL, SKIP_WAIT)
    per_tensor = tensor_scale(global_scale, status)
    tiles = tl.cdiv(rows, ROWS) * ((WIDTH + COLS - 1) // COLS)
    # Each tile is loaded while the one before it is cast, which in NVFP4 takes as long.
    ahead = _load_tile(src, tl.program_id(0), rows, WIDTH, BLOCK, ROWS, COLS)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        values = ahead
        ahead = _load_tile(src, tile + tl.num_programs(0), rows, WIDTH, BLOCK, ROWS, COLS)
        data, kept = cast_blocks(values, per_tensor, BLOCK, NATIVE)
        row, first = tile_of(tile, 0, WIDTH, ROWS, COLS)
        real = row < rows
        # Without this hint the division could hide the alignment that vector stores need.
        byte = tl.multiple_of(first // PER_BYTE, COLS // PER_BYTE) + tl.arange(0, COLS // PER_BYTE)
        if BLOCK == NVFP4:  # Longer stores would pass a thread's 16 values through shared memory.
            byte = tl.max_contiguous(byte, 8)
        place, _ = locate(dst, row, real)
        inside = real[:, None] & (byte < WIDTH // PER_BYTE)[None, :]
        tl.store(place[:, None] + byte[None, :], data, inside)
        block = (first // BLOCK + tl.arange(0, COLS // BLOCK))[None, :]
        start, _ = locate(scales, row, real)
        kept = tl.where(block * BLOCK < WIDTH, kept, 0)
        inside = real[:, None] & (block // 4 * (4 * BLOCK) < WIDTH)
        # In two dimensions, Triton would turn them in shared memory and store them by column.
        places = scale_cells(scales, start[:, None], block)
        tl.store(tl.ravel(places), tl.ravel(kept), tl.ravel(inside))
    pdl_finish(USE_PDL, SKIP_WAIT)


def _tile(width: int, itemsize: int, limits: DeviceLimits) -> Tile:
    return (SM_LIMITED if limits.sm_limited else WHOLE_GPU).tile(width, itemsize, quant.GROUP)


@checked
def quantize_blocks(
    x: Tensor,
    dst: Rows,
    kind: BlockKind,
    global_scale: Tensor | None,
    status: Tensor,
    limits: DeviceLimits,
    skip_wait: bool = False,
) -> None:
    """Casts the rows of `x` into the first rows of `dst`: uint8 data, and int32 scales."""
    rows, width = math.prod(x.shape[:-1]), x.shape[-1]
    tile = _tile(width, x.itemsize, limits)
    operands = plane(x), plane(dst.data, dst), plane(dst.scales, dst), global_scale, status
    form = quant.BLOCKS[kind], quant.per_byte(kind), has_e4m3(limits)
    constants = width, *form, tile.rows, tile.cols, skip_wait
    units = tile.units(rows, width)
    launch(_quantize_blocks, limits, units, tile.warps, operands, (rows,), constants)


@triton.jit(do_not_specialize=["rows"])
def _dequantize_blocks(
    src: Plane,
    scales: Plane,
    dst: Plane,
    global_scale: tl.tensor,
    status: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PER_BYTE: tl.constexpr,
    NATIVE: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    per_tensor = tensor_scale(global_scale, status)
    tiles = tl.cdiv(rows, ROWS) * ((WIDTH + COLS - 1) // COLS)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        row, first = tile_of(tile, 0, WIDTH, ROWS, COLS)
        byte = tl.multiple_of(first // PER_BYTE, COLS // PER_BYTE) + tl.arange(0, COLS // PER_BYTE)
        source, real = locate(src, row, row < rows)
        inside = real[:, None] & (byte < WIDTH // PER_BYTE)[None, :]
        data = tl.load(cells(src, source, byte), inside, other=0)
        block = (first // BLOCK + tl.arange(0, COLS // BLOCK))[None, :]
        start, _ = locate(scales, row, real)
        inside = real[:, None] & (block * BLOCK < WIDTH)
        kept = tl.load(scale_cells(scales, start[:, None], block), inside, other=0)
        if BLOCK == NVFP4:
            pairs = data.to(tl.int32)
            values = tl.join(_from_e2m1(pairs), _from_e2m1(pairs >> 4))
            factor = decode(kept, NATIVE) * per_tensor
        else:
            values, bits = decode(data, NATIVE), kept.to(tl.int32) << 23
            factor = _as_float(tl.where((kept == 0) | (kept == 255), bits | 1 << 22, bits))
        values = tl.reshape(values, (ROWS, COLS // BLOCK, BLOCK)) * factor[:, :, None]
        cols = first + tl.arange(0, COLS)
        place, _ = locate(dst, row, real)
        inside = real[:, None] & (cols < WIDTH)[None, :]
        tl.store(cells(dst, place, cols), tl.reshape(values, (ROWS, COLS)), inside)


@checked
def dequantize_blocks(
    src: Rows,
    out: Tensor,
    kind: BlockKind,
    global_scale: Tensor | None,
    status: Tensor,
    limits: DeviceLimits,
) -> None:
    rows, width = math.prod(out.shape[:-1]), out.shape[-1]
    tile = _tile(width, out.itemsize, limits)
    operands = plane(src.data), plane(src.scales), plane(out), global_scale, status
    form = quant.BLOCKS[kind], quant.per_byte(kind), has_e4m3(limits)
    constants, units = (width, *form, tile.rows, tile.cols), tile.units(rows, width)
    launch(_dequantize_blocks, limits, units, tile.warps, operands, (rows,), constants)


@triton.jit(do_not_specialize=["groups", "rows"])
def _tile_scales(
    src: Plane,
    dst: tl.tensor,
    counts: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    WORDS: tl.constexpr,
    COLS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    STRIPS: tl.constexpr = (WORDS + COLS - 1) // COLS
    tiles = tl.cdiv(rows, TILE_ROWS)
    place = tl.arange(0, TILE_ROWS)
    # Groups vary fastest, since only the first tiles of each may be in use.
    for unit in range(tl.program_id(0), tiles * STRIPS * groups, tl.num_programs(0)):
        group, strip, tile = unit % groups, unit // groups % STRIPS, unit // groups // STRIPS
        used = rows
        if counts is not None:
            used = tl.minimum(tl.load(counts + group), rows)
        if tile * TILE_ROWS < used:
            row = tile * TILE_ROWS + place % 4 * 32 + place // 4
            word = strip * COLS + tl.arange(0, COLS)
            start, real = locate(src, group * rows + row, row < used)
            inside = (word < WORDS)[None, :]
            values = tl.load(cells(src, start, word), real[:, None] & inside, other=0)
            first = ((group * tiles + tile).to(tl.int64) * WORDS + word) * TILE_ROWS
            tl.store(dst + first[None, :] + place[:, None], values, inside)


@checked
def tile_scales(scales: Tensor, counts: Tensor | None, out: Tensor, limits: DeviceLimits) -> None:
    """Moves int32 `[..., rows, words]` to tiles. Those past a group's count are not written."""
    groups, (rows, words) = math.prod(scales.shape[:-2]), scales.shape[-2:]
    cols = min(power_of_two(words), _TILE_WORDS)
    units = groups * ceil_div(rows, quant.TILE_ROWS) * ceil_div(words, cols)
    operands = plane(scales), out, counts
    launch(_tile_scales, limits, units, 4, operands, (groups, rows), (words, cols))
