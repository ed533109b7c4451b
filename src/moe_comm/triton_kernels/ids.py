"""Reading top-k ids.

A token's *leader* for a rank is its first slot that goes there, so counting leaders counts tokens.
KP and RP are K and R rounded up to a power of two.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.formats import placement
from moe_comm.triton_kernels.addressing import Plane, plane
from moe_comm.triton_kernels.constants import BAD_ID

CHOICES = tl.constexpr(placement.CHOICES)


def id_plane(ids: Tensor, choices: Tensor | None) -> Plane:
    """With a placement, `row_map` is its choices, and `limit` the number of experts."""
    if choices is None:
        return plane(ids)
    return plane(ids)._replace(row_map=choices, limit=math.prod(choices.shape) // placement.CHOICES)


@triton.jit
def slots_of(ids: Plane, token: tl.tensor, given: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """Applies any placement. An id past the last expert goes as far past the last of E slots."""
    if ids.row_map is not None:
        known, beyond = (given >= 0) & (given < ids.limit), given + (E - ids.limit)
        cell = (token % CHOICES).to(tl.int32) * ids.limit + given.to(tl.int32)
        unknown = tl.where((given < 0) | (beyond < given), given, beyond)
        given = tl.where(known, tl.load(ids.row_map + cell, known, other=0), unknown)
    return given


@triton.jit
def first_expert(rank: tl.tensor, E: tl.constexpr, R: tl.constexpr) -> tl.tensor:
    return rank * (E // R) + tl.minimum(rank, E % R)


@triton.jit
def _quotient(value: tl.tensor, DIVISOR: tl.constexpr) -> tl.tensor:
    """`value // DIVISOR` by a 32-bit multiplication, for values from 0 to 2^18.

    LLVM narrows a division of small values to 16 bits, and packs two of those in a register. ptxas
    12.8 to 13.0 can then lose the constant of an `add.s16x2`.
    """
    inverse = tl.full(value.shape, 2**31 // DIVISOR + 1, tl.uint32)
    return tl.umulhi(value.to(tl.uint32) * 2, inverse).to(tl.int32)


@triton.jit
def rank_of(expert: tl.tensor, E: tl.constexpr, R: tl.constexpr) -> tl.tensor:
    if E <= R:
        rank = expert
    elif E % R == 0:
        rank = _quotient(expert, E // R)
    else:
        past_extras = tl.maximum(expert - E % R, 0)
        rank = tl.maximum(_quotient(expert, E // R + 1), _quotient(past_extras, E // R))
    return rank


@triton.jit
def held_by(given: tl.tensor, rank: tl.tensor, E: tl.constexpr, R: tl.constexpr) -> tl.tensor:
    """Whether a rank holds an id's expert. Ids that are out of range are held by no real rank."""
    low = first_expert(rank, E, R)
    if given.dtype == tl.int64:
        given = tl.where(given >> 32 == 0, given, -1).to(tl.int32)
    return (given - low).to(tl.uint32) < (first_expert(rank + 1, E, R) - low).to(tl.uint32)


@triton.jit
def target_of(given: tl.tensor, E: tl.constexpr, R: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The expert and the rank of an id; E and R for one that selects nothing."""
    chosen = (given >= 0) & (given < E)
    expert = tl.where(chosen, given, E).to(tl.int32)
    return expert, tl.where(chosen, rank_of(expert, E, R), R)


@triton.jit
def load_slots(side: Plane, token: tl.tensor, slot: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    offset = token.to(tl.int64) * side.row_stride + slot.to(tl.int64) * side.col_stride
    return tl.load(side.base + offset, wanted, other=-1)


@triton.jit
def targets(
    ids: Plane,
    token: tl.tensor,
    slot: tl.tensor,
    wanted: tl.tensor,
    E: tl.constexpr,
    R: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    return target_of(slots_of(ids, token, load_slots(ids, token, slot, wanted), E), E, R)


@triton.jit
def record_id(status: tl.tensor, given: tl.tensor, cell: tl.tensor, bad: tl.tensor) -> None:
    """Records a `bad` id, and its place in the flattened `topk_idx`."""
    shown = tl.minimum(tl.maximum(given.to(tl.int64), -0x80000000), 0x7FFFFFFF) & 0xFFFFFFFF
    fault = (cell.to(tl.int64) + 1) << 32 | shown
    tl.store(status + BAD_ID + shown * 0, fault, bad)


@triton.jit
def report_bad_ids(
    status: tl.tensor, given: tl.tensor, cell: tl.tensor, wanted: tl.tensor, E: tl.constexpr
) -> None:
    record_id(status, given, cell, wanted & ((given < -1) | (given >= E)))


@triton.jit
def read_ids(
    ids: Plane,
    token: tl.tensor,
    slot: tl.tensor,
    end: tl.tensor,
    E: tl.constexpr,
    R: tl.constexpr,
    K: tl.constexpr,
    SHARED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each slot's expert, and its rank if it is a leader, else R.

    With SHARED, a slot that repeats an earlier one of its token has the expert E.
    """
    real = (token < end) & (slot < K)
    expert, rank = targets(ids, token, slot, real, E, R)
    low, high = first_expert(rank, E, R), first_expert(rank + 1, E, R)
    first_slot = ids.base + token.to(tl.int64) * ids.row_stride
    for sibling in tl.range(K - 1, loop_unroll_factor=4):
        cell = first_slot + tl.cast(sibling, tl.int64) * ids.col_stride
        other = tl.load(cell, real & (slot > sibling), other=-1)
        rank = tl.where((other >= low) & (other < high), R, rank)
        if SHARED:
            expert = tl.where(other == expert, E, expert)
    return expert, rank
