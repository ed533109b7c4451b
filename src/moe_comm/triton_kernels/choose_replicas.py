"""Chooses a batch's replicas from its counts (see `formats.spares`).

It is one block, and uses only integers, so every rank comes to the same answer.
"""

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.formats import placement, spares
from moe_comm.formats.config import EPConfig, power_of_two
from moe_comm.formats.spares import Costs, Spares
from moe_comm.triton_kernels.ids import CHOICES
from moe_comm.triton_kernels.launch import checked, launch, pdl_wait
from moe_comm.triton_kernels.placement import STRIDE, WHOLE
from moe_comm.utils.device import DeviceLimits

ONE_MORE = tl.constexpr(spares.ONE_MORE)
_FAR = tl.constexpr(2**46)  # Above any load.


@triton.jit
def _largest(values: tl.tensor, index: tl.tensor, allowed: tl.tensor, N: tl.constexpr) -> tl.tuple:
    """The largest allowed value, or -1, and the first `index`, below N, that has it."""
    key = tl.max(tl.where(allowed, (values + 1) * N + (N - 1 - index), 0))
    return key // N - 1, (N - 1 - key % N).to(tl.int32)


@triton.jit
def _at(values: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(chosen, values, 0))


@triton.jit(
    do_not_specialize=["row_stride", "own_rank", "first_point", "count", "sends", "near", "far"]
)
def _choose_replicas(
    counts: tl.tensor,
    nodes: tl.tensor,
    choices: tl.tensor,
    fetch: tl.tensor,
    row_stride: tl.tensor,
    own_rank: tl.tensor,
    first_point: tl.tensor,
    count: tl.tensor,
    sends: tl.tensor,
    near: tl.tensor,
    far: tl.tensor,
    E: tl.constexpr,
    R: tl.constexpr,
    L: tl.constexpr,
    S: tl.constexpr,
    RP: tl.constexpr,
    LP: tl.constexpr,
    NP: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A rank has at most L experts and S spare slots. NP is at least R S."""
    pdl_wait(USE_PDL)
    rank, row, step = tl.arange(0, RP), tl.arange(0, LP)[None, :], tl.arange(0, NP)
    expert = rank[:, None] * L + row
    real = (row < L) & (expert < E)
    total = tl.zeros((RP, LP), tl.int64)
    for source in tl.range(R, loop_unroll_factor=4):
        total += tl.load(counts + source * row_stride + expert, real, other=0)
    for choice in range(CHOICES):
        tl.store(choices + choice * E + expert, rank[:, None] * (L + S) + row, real)
    for first in range(0, 2 * S + 2 * sends, NP):
        word = first + step
        is_row = (word >= 2 * S) & (word < 2 * S + sends)
        tl.store(fetch + 1 + word, tl.where(is_row, 0, -1), word < 2 * S + 2 * sends)
    node = rank * 0
    if nodes is not None:
        node = tl.load(nodes + rank, rank < R, other=0)

    # Each step gives the idlest rank with a free slot a replica of the busiest rank's busiest
    # expert, and the rows that bring it to the mean. The quickest number of steps is kept.
    left, load = total, tl.sum(total, 1)
    mean = (tl.sum(load) + R - 1) // R
    free = tl.where(rank < R, S - (rank + (S - 1) * R >= count).to(tl.int32), 0)
    sent, outgoing, incoming = rank * 0, rank * 0, rank * 0
    givers, takers, rows_of, starts, ends = step * 0, step * 0, step * 0, step * 0, step * 0
    best, made, kept, most_sent = tl.max(load), count * 0, count * 0, count * 0
    going = best > mean
    while going:
        top, giver = _largest(load, rank, rank < R, RP)
        gives = rank == giver
        cost = tl.where(node == _at(node, gives), near, far)
        found, taker = _largest(_FAR - load - cost, rank, (free > 0) & (load + 1 < top), RP)
        takes = rank == taker
        has, given = _largest(left, row, gives[:, None] & real, LP)
        cell, idle = gives[:, None] & (row == given), _at(load, takes)
        rows = tl.minimum(has, tl.where(idle < mean, mean - idle, (top - idle) // 2))
        going = (top > mean) & (_at(sent, gives) < sends) & (found >= 0) & (rows > 0)

        whole, now, price = tl.maximum(_at(total, cell), 1), step == made, _at(cost, takes)
        givers, takers = tl.where(now, giver, givers), tl.where(now, taker, takers)
        rows_of = tl.where(now, given, rows_of)
        starts = tl.where(now, ((whole - has) * WHOLE // whole).to(tl.int32), starts)
        ends = tl.where(now, ((whole - has + rows) * WHOLE // whole).to(tl.int32), ends)
        left -= tl.where(cell, rows, 0)
        load += tl.where(takes, rows, 0) - tl.where(gives, rows, 0)
        free, sent, made = free - takes.to(tl.int32), sent + gives.to(tl.int32), made + 1
        outgoing += tl.where(gives, price, 0)
        incoming += tl.where(takes, price, 0)
        time = tl.max(load) + tl.max(tl.maximum(outgoing, incoming)) + made * near // ONE_MORE
        better = going & (time < best)
        best, kept = tl.where(better, time, best), tl.where(better, made, kept)
        most_sent = tl.where(better, tl.max(sent), most_sent)

    tl.store(fetch, most_sent)
    tl.debug_barrier()  # Other threads wrote the values that are replaced below.
    order = (takers.to(tl.int64) * E + givers * L + rows_of) * NP + step
    choices_row = tl.arange(0, CHOICES)
    point = (first_point + choices_row * STRIDE * (WHOLE // CHOICES)) % WHOLE
    for number in range(kept):
        this = step == number
        source, target, own = _at(givers, this), _at(takers, this), _at(rows_of, this)
        before = (step < kept) & (order < _at(order, this))
        place = tl.sum((before & (takers == target)).to(tl.int32))
        turn = tl.sum((before & (givers == source)).to(tl.int32))
        slot = target * (L + S) + tl.minimum(tl.maximum(E - target * L, 0), L) + place
        inside = (_at(starts, this) <= point) & (point < _at(ends, this))
        tl.store(choices + choices_row * E + source * L + own, slot, inside)
        tl.store(fetch + 1 + place, source * L + own, target == own_rank)
        tl.store(fetch + 1 + S + place, source, target == own_rank)
        tl.store(fetch + 1 + 2 * S + turn, own, source == own_rank)
        tl.store(fetch + 1 + 2 * S + sends + turn, target, source == own_rank)


@checked
def choose_replicas(
    counts: Tensor,
    nodes: Tensor | None,
    choices: Tensor,
    fetch: Tensor,
    spares: Spares,
    costs: Costs,
    config: EPConfig,
    limits: DeviceLimits,
) -> None:
    """Writes a placement's `choices` and this rank's `Fetch`, given int32 `counts` of `[R, E]` ids.

    No rank sends more copies than `fetch` has room for. `nodes` has each rank's, if they differ.
    """
    sizes = spares.experts, spares.ranks, spares.each, spares.most
    padded = [power_of_two(n) for n in (spares.ranks, spares.each, spares.ranks * spares.most)]
    sends = (fetch.shape[0] - 1) // 2 - spares.most
    numbers = counts.stride(0), config.rank, placement.first_point(config), spares.total, sends
    warps = min(max(padded[0] * padded[1] // 256, 1), 16)
    operands = counts, nodes, choices, fetch
    launch(_choose_replicas, limits, 1, warps, operands, (*numbers, *costs), (*sizes, *padded))
