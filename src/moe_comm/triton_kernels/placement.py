"""Turns expert ids into slots, and splits a batch among replicas (see `formats.placement`)."""

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.formats import placement
from moe_comm.formats.config import EPConfig, ceil_div, power_of_two
from moe_comm.formats.placement import Replicas
from moe_comm.triton_kernels.addressing import Plane, plane
from moe_comm.triton_kernels.ids import CHOICES, id_plane, load_slots, slots_of
from moe_comm.triton_kernels.launch import checked, launch, pdl_wait
from moe_comm.utils.device import DeviceLimits

_IDS = 1024  # In a unit of work.
_MOST_BINS = tl.constexpr(256)

STRIDE, WHOLE, STEPS, SLOT, EXPERT, NODE, COLUMN_OF_SLOT, SAME_EXPERT, SAME_NODE, SAME_RANK = (
    tl.constexpr(getattr(placement, name))
    for name in (
        *("STRIDE", "WHOLE", "STEPS", "SLOT", "EXPERT", "NODE", "COLUMN_OF_SLOT"),
        *("SAME_EXPERT", "SAME_NODE", "SAME_RANK"),
    )
)


@triton.jit
def _add_counts(
    counts: tl.tensor, ids: tl.tensor, wanted: tl.tensor, many: tl.tensor, BINS: tl.constexpr
) -> None:
    """Atomics on one address take turns, so many ids for a few counts are added up first."""
    if BINS > _MOST_BINS:
        tl.atomic_add(counts + ids, 1, wanted, "relaxed")
    elif many:
        sums = tl.histogram(tl.where(wanted, ids, 0).to(tl.int32), BINS, wanted)
        tl.atomic_add(counts + tl.arange(0, BINS), sums, sums > 0, "relaxed")
    else:
        tl.atomic_add(counts + ids, 1, wanted, "relaxed")


@triton.jit(do_not_specialize=["tokens"])
def _to_slots(
    ids: Plane,
    keep: Plane,
    out: tl.tensor,
    per_expert: tl.tensor,
    per_slot: tl.tensor,
    tokens: tl.tensor,
    SLOTS: tl.constexpr,
    K: tl.constexpr,
    B: tl.constexpr,
    BINS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    for unit in range(tl.program_id(0), tl.cdiv(tokens * K, B), tl.num_programs(0)):
        cell = unit * B + tl.arange(0, B)
        token, real = cell // K, cell < tokens * K
        given = load_slots(ids, token, cell % K, real)
        known = (given >= 0) & (given < ids.limit)
        slot = slots_of(ids, token, given, SLOTS)
        if keep.base is not None:
            slot = tl.where(known & (load_slots(keep, token, cell % K, real) == 0), -1, slot)
        if out is not None:
            tl.store(out + cell, slot, real)
        full = (unit + 1) * B <= tokens * K
        if per_expert is not None:
            _add_counts(per_expert, given, known, full, BINS)
        if per_slot is not None:
            _add_counts(per_slot, slot, known & (slot >= 0), full, BINS)


@checked
def to_slots(
    ids: Tensor,
    keep: Tensor | None,
    choices: Tensor,
    out: Tensor | None,
    per_expert: Tensor | None,
    per_slot: Tensor | None,
    config: EPConfig,
    limits: DeviceLimits,
) -> None:
    """Writes each id's slot, or -1 where the uint8 `keep` is zero, and adds to the counts.

    `per_expert` counts the ids as they were given, and `per_slot` those that were kept.
    """
    operands = id_plane(ids, choices), plane(keep), out, per_expert, per_slot
    units, bins = ceil_div(ids.shape[0] * ids.shape[1], _IDS), max(power_of_two(config.experts), 32)
    constants = config.experts, ids.shape[1], _IDS, bins
    launch(_to_slots, limits, units, 8, operands, (ids.shape[0],), constants)


@triton.jit
def _row(table: tl.tensor, row: tl.constexpr, SLOTS: tl.constexpr, SP: tl.constexpr) -> tl.tensor:
    """Columns past the last repeat it. All that they hold is zero."""
    return tl.load(table + row * SLOTS + tl.minimum(tl.arange(0, SP), SLOTS - 1))


@triton.jit
def _run(table: tl.tensor, row: tl.constexpr, SLOTS: tl.constexpr, SP: tl.constexpr) -> tl.tuple:
    return _row(table, row, SLOTS, SP), _row(table, row + 1, SLOTS, SP)


@triton.jit
def _run_sums(values: tl.tensor, run: tl.tuple) -> tl.tensor:
    sums = tl.cumsum(values)
    return tl.gather(sums, run[1], 0) - tl.gather(sums - values, run[0], 0)


@triton.jit
def _normal(values: tl.tensor, run: tl.tuple) -> tl.tensor:
    return values / tl.maximum(_run_sums(values, run), 1e-9)


@triton.jit(do_not_specialize=["row_stride", "own_rank", "first_point"])
def _split_batch(
    counts: tl.tensor,
    table: tl.tensor,
    nodes: tl.tensor,
    choices: tl.tensor,
    row_stride: tl.tensor,
    own_rank: tl.tensor,
    first_point: tl.tensor,
    E: tl.constexpr,
    R: tl.constexpr,
    SLOTS: tl.constexpr,
    SP: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Shares are float64: each is the difference of two prefix sums, and may be tiny."""
    pdl_wait(USE_PDL)
    column = tl.arange(0, SP)
    expert, node = _row(table, EXPERT, SLOTS, SP), _row(table, NODE, SLOTS, SP)
    real, own_node = (column < SLOTS) & (expert >= 0), tl.load(nodes + own_rank)
    same, by_rank = _run(table, SAME_EXPERT, SLOTS, SP), _run(table, SAME_RANK, SLOTS, SP)
    by_slot = _row(table, COLUMN_OF_SLOT, SLOTS, SP)
    total, local, mine = column * 0, column * 0, column * 0
    for rank in tl.range(R, loop_unroll_factor=4):
        count = tl.load(counts + rank * row_stride + expert, real, other=0)
        its_node = tl.load(nodes + rank) + column * 0
        total += count
        local += tl.where(its_node == node, count, 0)
        mine += tl.where(its_node == own_node, count, 0)

    # Each step shifts an expert's rows from its busier ranks to its idler ones.
    shares = _normal(real.to(tl.float64), same)
    everything = tl.maximum(tl.sum(shares * total), 1.0)
    for _ in range(STEPS):
        load = _run_sums(tl.gather(shares * total, by_slot, 0), by_rank) * (R / everything)
        load = tl.minimum(tl.maximum(load, 0.25), 4.0)
        shares = _normal(shares / (load * load), same)

    # A node's tokens fill its own replicas first, and the rest share the room that is left.
    whole = tl.maximum(total, 1).to(tl.float64)
    room = tl.maximum(_run_sums(shares, _run(table, SAME_NODE, SLOTS, SP)), 1e-9)
    stays = shares * tl.minimum(local / whole / room, 1.0)
    near = tl.where(node == own_node, stays, 0.0)
    leaves = tl.maximum(mine / whole - _run_sums(near, same), 0.0)
    own = _normal(tl.where(real, near + leaves * _normal(shares - stays, same) + 1e-6, 0.0), same)

    parts, slot = (own * WHOLE).to(tl.int32), _row(table, SLOT, SLOTS, SP)
    before = tl.cumsum(parts) - parts
    start = before - tl.gather(before, same[0], 0)
    end = tl.where(column == same[1], WHOLE, start + parts)
    for row in range(CHOICES):
        point = (first_point + row * STRIDE * (WHOLE // CHOICES)) % WHOLE
        tl.store(choices + row * E + expert, slot, real & (start <= point) & (point < end))


@checked
def split_batch(
    counts: Tensor, replicas: Replicas, choices: Tensor, config: EPConfig, limits: DeviceLimits
) -> None:
    """Writes the `choices` that even out the ranks' rows, given int32 `counts` of `[R, E]` ids."""
    size, operands = power_of_two(config.experts), (counts, replicas.table, replicas.nodes, choices)
    numbers = counts.stride(0), config.rank, placement.first_point(config)
    constants = choices.shape[1], config.ranks, config.experts, size
    launch(_split_batch, limits, 1, min(max(size // 64, 1), 16), operands, numbers, constants)
