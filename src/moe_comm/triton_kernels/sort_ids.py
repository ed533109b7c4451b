"""All the routing of a small batch on a lone rank, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.formats.config import ceil_div
from moe_comm.formats.maps import SortedIds
from moe_comm.triton_kernels.addressing import Plane, plane
from moe_comm.triton_kernels.ids import load_slots, report_bad_ids
from moe_comm.triton_kernels.launch import checked, launch, pdl_wait
from moe_comm.utils.device import DeviceLimits

_UNIT, _STEP = tl.constexpr(8), tl.constexpr(1024)  # Slots or experts; the slots compared at once.


@triton.jit
def _rows_before(
    ids: Plane, slots: tl.tensor, expert: tl.tensor, slot: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    """How many slots name a lower expert, or the same one and come before `slot`."""
    before = tl.zeros((_UNIT, _STEP), tl.int32)
    for first in range(0, slots, _STEP):
        others = first + tl.arange(0, _STEP)[None, :]
        theirs = load_slots(ids, others // K, others % K, others < slots)
        earlier = (theirs < expert) | ((theirs == expert) & (others < slot))
        before += ((theirs >= 0) & earlier).to(tl.int32)
    return tl.sum(before, 1, keep_dims=True)


@triton.jit(do_not_specialize=["tokens"])
def _sort_ids(
    ids: Plane,
    weights: Plane,
    out: SortedIds,
    seen: tl.tensor,
    status: tl.tensor,
    tokens: tl.tensor,
    E: tl.constexpr,
    K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    FOR_ENDS: tl.constexpr = (E + _UNIT - 1) // _UNIT
    slots, lanes = tokens * K, tl.arange(0, _UNIT)[:, None]
    for unit in range(tl.program_id(0), tl.cdiv(slots, _UNIT) + FOR_ENDS, tl.num_programs(0)):
        if unit < FOR_ENDS:
            experts = unit * _UNIT + lanes
            tl.store(out.ends + experts, _rows_before(ids, slots, experts, slots, K), experts < E)
        else:
            slot = (unit - FOR_ENDS) * _UNIT + lanes
            given = load_slots(ids, slot // K, slot % K, slot < slots)
            weight = load_slots(weights, slot // K, slot % K, slot < slots)
            row, chosen = _rows_before(ids, slots, given, slot, K), (given >= 0) & (given < E)
            tl.store(out.rows + slot, tl.where(chosen, row, -1), slot < slots)
            tl.store(out.weights + slot, weight, slot < slots)
            tl.store(out.sources + row, slot // K, chosen)
            tl.atomic_add(seen + given, 1, chosen, "relaxed")
            report_bad_ids(status, given, slot, slot < slots, E)


@checked
def sort_ids(
    ids: Tensor, weights: Tensor, out: SortedIds, seen: Tensor, status: Tensor, limits: DeviceLimits
) -> None:
    """Orders rows by expert and then by slot, and adds each expert's count to `seen`."""
    (tokens, top_k), experts = ids.shape, out.ends.shape[0]
    units = ceil_div(experts, _UNIT.value) + ceil_div(tokens * top_k, _UNIT.value)
    operands = plane(ids), plane(weights), out, seen, status
    launch(_sort_ids, limits, units, 8, operands, (tokens,), (experts, top_k))
