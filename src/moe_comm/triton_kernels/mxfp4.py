"""MXFP4 weights to the values that a GEMM multiplies, in registers."""

import triton
import triton.language as tl

from moe_comm.formats.quant import MX_GROUP

MX = tl.constexpr(MX_GROUP)
SHORTFALL = tl.constexpr(2.0**32)  # By which the values of `mxfp4_to_bfloat16` are too small.
# From four bytes of e2m1 and each one's factor to four pairs of bfloat16. A product moves a code's
# sign and its other bits to their places, where they read 2^126 times too small.
_UNPACK = tl.constexpr(
    """{
    .reg .b32 low, high, zero, pair;
    and.b32 low, $4, 0x0F0F0F0F;
    shr.u32 high, $4, 4;
    and.b32 high, high, 0x0F0F0F0F;
    mov.b32 zero, 0x80008000;
    """
    + "".join(
        f"""prmt.b32 pair, low, high, 0x8{4 + n}8{n};
        mul.lo.u32 pair, pair, 0x1040;
        and.b32 pair, pair, 0x81C081C0;
        fma.rn.bf16x2 ${n}, pair, ${5 + n}, zero;
        """
        for n in range(4)
    )
    + "}"
)
_REGISTERS, _FOUR_PAIRS = tl.constexpr("=&r,=&r,=&r,=&r,r,r,r,r,r"), tl.constexpr((tl.uint32,) * 4)


@triton.jit
def _from_ue8m0(powers: tl.tensor) -> tl.tensor:
    return (powers.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _factors(powers: tl.tensor) -> tl.tensor:
    """Those of `_UNPACK`, each twice as bfloat16."""
    factors = (_from_ue8m0(powers) * (2.0**126 / SHORTFALL)).to(tl.uint32, bitcast=True)
    return factors | factors >> 16


@triton.jit
def _from_pairs(pairs: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    halves = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
    return halves.reshape(ROWS, halves.numel // ROWS).to(tl.bfloat16, bitcast=True)


@triton.jit
def words_to_bfloat16(words: tl.tensor, powers: tl.tensor) -> tl.tensor:
    """As `mxfp4_to_bfloat16`, from int32 `[rows, groups, 4]`."""
    factors = _factors(powers)[:, :, None]
    operands = words, factors, factors, factors, factors
    a, b, c, d = tl.inline_asm_elementwise(_UNPACK, _REGISTERS, operands, _FOUR_PAIRS, True, 1)
    return _from_pairs(tl.join(tl.join(a, c), tl.join(b, d)), words.shape[0])


@triton.jit
def mxfp4_to_bfloat16(code: tl.tensor, powers: tl.tensor, DEALT: tl.constexpr) -> tl.tensor:
    """In five instructions a byte. Values are SHORTFALL times too small, so that factors fit.

    With DEALT, the groups take turns to give a pair of channels.
    """
    grouped = code.reshape(powers.shape[0], powers.shape[1], MX // 2)
    operands = tl.broadcast(grouped, _factors(powers)[:, :, None])
    pairs = tl.inline_asm_elementwise(_UNPACK, _REGISTERS, operands, tl.uint32, True, 4)
    if DEALT:
        pairs = pairs.permute(0, 2, 1)
    return _from_pairs(pairs, code.shape[0])


@triton.jit
def mxfp4_to_float32(code: tl.tensor, powers: tl.tensor) -> tl.tensor:
    # Moved into a float32, whose exponent bias is 126 higher, e2m1 reads 2^126 times too small.
    word = tl.interleave(code & 15, code >> 4).to(tl.uint32) * 0x10400000 & 0x81C00000
    values = word.to(tl.float32, bitcast=True).reshape(powers.shape[0], powers.shape[1], MX)
    values = values * 2.0**126 * _from_ue8m0(powers)[:, :, None]
    return values.reshape(code.shape[0], 2 * code.shape[1])
