"""The cast to e4m3, with one scale for each 128 channels."""

import math

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.formats import quant
from moe_comm.formats.config import ceil_div, power_of_two
from moe_comm.formats.rows import Rows
from moe_comm.fp8_format import Fp8Cast
from moe_comm.triton_kernels.addressing import Plane, locate, plane
from moe_comm.triton_kernels.launch import checked, launch, pdl_finish, pdl_wait
from moe_comm.utils.device import DeviceLimits

GROUP = tl.constexpr(quant.GROUP)
E4M3_MAX = tl.constexpr(quant.E4M3_MAX)
SMALLEST_AMAX = tl.constexpr(quant.SMALLEST_AMAX)
SMALLEST_GRADIENT = tl.constexpr(quant.SMALLEST_GRADIENT)

# Warps, and groups of channels in a tile.
SM_LIMITED = 32, 256
WHOLE_GPU = 8, 64
_ACROSS = 4  # Of those groups, how many lie side by side.


def has_e4m3(limits: DeviceLimits) -> bool:
    return limits.arch >= 90  # sm_89 has it too, but there Triton 3.6 casts by way of float16.


@triton.jit
def encode(values: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """float32 to e4m3 bytes: to nearest even, saturating, and 0x7F for NaN."""
    if NATIVE:
        code = values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        size = tl.minimum(tl.abs(values), E4M3_MAX)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
        # Beside 2^14, float32 has e4m3's smallest step, 2^-9: the addition does the rounding.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
        sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
        word = sign | tl.where(size < 0.015625, subnormal, normal)
        code = tl.where(values != values, 0x7F, word).to(tl.uint8)
    return code


@triton.jit
def decode(code: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    if NATIVE:
        values = code.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        # Moved into a float16, whose exponent bias is 8 higher, the bits read 256 times too small.
        word = code.to(tl.int32)
        half = tl.where(word & 0x7F == 0x7F, 0x7E00, (word & 0x80) << 8 | (word & 0x7F) << 7)
        values = half.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return values


@triton.jit
def choose_scales(amax: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the scale to store, and the factor that brings values into e4m3's range."""
    LEAST: tl.constexpr = SMALLEST_GRADIENT if KIND == "gradient" else SMALLEST_AMAX
    amax = tl.where(amax > LEAST, amax, LEAST)
    scale = amax * (1.0 / E4M3_MAX)
    if KIND != "float32":
        exponent = (scale.to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23
        scale = (exponent << 23).to(tl.float32, bitcast=True)
        factor = (tl.maximum(254 - exponent, 0) << 23).to(tl.float32, bitcast=True)
    else:
        # An exact division: the default, approximate one changes some bytes.
        factor = tl.div_rn(E4M3_MAX, amax)
    return scale, factor


@triton.jit
def scale_cells(scales: Plane, start: tl.tensor, group: tl.tensor) -> tl.tensor:
    """The address of a group's scale: a float32, or one byte of an int32."""
    if scales.base.dtype.element_ty == tl.int32:
        word = start + (group // 4).to(tl.int64) * scales.col_stride
        cell = word.to(tl.pointer_type(tl.uint8)) + group % 4
    else:
        cell = start + group.to(tl.int64) * scales.col_stride
    return cell


@triton.jit
def stored(scales: Plane, scale: tl.tensor, group: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """What goes into those cells: the scale, or its exponent."""
    if scales.base.dtype.element_ty == tl.int32:
        exponent = scale.to(tl.int32, bitcast=True) >> 23
        value = tl.where(group * GROUP < WIDTH, exponent, 0).to(tl.uint8)
    else:
        value = scale
    return value


@triton.jit
def load_scales(cell: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    scale = tl.load(cell, wanted, other=0)
    if scale.dtype == tl.uint8:
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return scale


@triton.jit(do_not_specialize=["rows"])
def _quantize(
    src: Plane,
    dst: Plane,
    scales: Plane,
    window: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    KIND: tl.constexpr,
    NATIVE: tl.constexpr,
    ROWS: tl.constexpr,
    ACROSS: tl.constexpr,
    SKIP_WAIT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL, SKIP_WAIT)
    # A tile is a few groups of several rows, so that it writes neighbouring scales in any order.
    STRIPS: tl.constexpr = (GROUPS + ACROSS - 1) // ACROSS
    lane = tl.arange(0, ROWS * ACROSS)
    first = 0
    if window is not None:
        first, rows = tl.load(window), tl.load(window + 1)
    for tile in range(tl.program_id(0), tl.cdiv(rows - first, ROWS) * STRIPS, tl.num_programs(0)):
        row = first + lane // ACROSS + tile // STRIPS * ROWS
        group = lane % ACROSS + tile % STRIPS * ACROSS
        cols = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        source, real = locate(src, row, (row < rows) & (group < GROUPS))
        inside = real[:, None] & (cols < WIDTH)
        cell = source[:, None] + cols.to(tl.int64) * src.col_stride
        values = tl.load(cell, inside, other=0).to(tl.float32)
        scale, factor = choose_scales(tl.max(tl.abs(values), axis=1), KIND)
        place, _ = locate(dst, row, real)
        tl.store(place[:, None] + cols, encode(values * factor[:, None], NATIVE), inside)
        start, _ = locate(scales, row, real)
        tl.store(scale_cells(scales, start, group), stored(scales, scale, group, WIDTH), real)
    pdl_finish(USE_PDL, SKIP_WAIT)


@checked
def quantize(
    x: Tensor,
    dst: Rows,
    kind: Fp8Cast,
    limits: DeviceLimits,
    skip_wait: bool = False,
    window: Tensor | None = None,
) -> None:
    """Casts the rows of `x` into the first rows of `dst`, whose data is uint8.

    A `window`, int32 `[2]`, has the first row to cast and the end.
    """
    assert dst.scales is not None
    rows, groups = math.prod(x.shape[:-1]), dst.scales.shape[-1] * (4 if kind == "ue8m0" else 1)
    warps, tile = SM_LIMITED if limits.sm_limited else WHOLE_GPU
    across = min(_ACROSS, power_of_two(groups))
    sizes, native = (x.shape[-1], groups), has_e4m3(limits)
    units = ceil_div(rows, tile // across) * ceil_div(groups, across)
    operands = plane(x), plane(dst.data, dst), plane(dst.scales, dst), window
    constants = *sizes, kind, native, tile // across, across, skip_wait
    launch(_quantize, limits, units, warps, operands, (rows,), constants)
