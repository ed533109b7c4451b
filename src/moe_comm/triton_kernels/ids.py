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
def rank_of(expert: tl.tensor, E: tl.constexpr, R: tl.constexpr) -> tl.tensor:
    if E % R == 0:
        rank = expert // (E // R)
    elif E < R:
        rank = expert
    else:
        rank = tl.maximum(expert // (E // R + 1), (expert - E % R) // (E // R))
    return rank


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
    """The expert and the rank of each slot; E and R for a slot that selects nothing."""
    raw = slots_of(ids, token, load_slots(ids, token, slot, wanted), E)
    chosen = (raw >= 0) & (raw < E)
    expert = tl.where(chosen, raw, E).to(tl.int32)
    return expert, tl.where(chosen, rank_of(expert, E, R), R)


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
