"""Chooses the replicas to keep from the experts' load. Every rank comes to the same ones.

It evens out the ranks as if each expert's tokens were split evenly among its replicas, which is
what a decode call does. A large batch's own split then absorbs most of what differs from that load.
"""

import heapq
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from moe_comm.nn.balance.table import Table

_EVEN = 1.02  # Busiest over mean, at which no change is worth its copies.
_LEAST_GAIN = 0.005  # Of the mean.


def _slot_loads(table: Table, load: Tensor) -> tuple[Tensor, Tensor]:
    """`[R, slots]` ids and rows. A slot that is empty or absent has -1 and 0."""
    ids = torch.tensor(table.placement(), device="cpu").view(len(table.primaries), -1)
    copies = ids[ids >= 0].bincount(minlength=len(load))
    return ids, (load / copies)[ids] * (ids >= 0)


def imbalance(table: Table, load: Tensor) -> float:
    by_rank = _slot_loads(table, load)[1].sum(1)
    return float(by_rank.max() / by_rank.mean())


def _fill_spares(table: Table, load: Tensor, node_of: Sequence[int]) -> Table:
    """Gives each spare slot to the expert with the most rows for each copy."""
    rows, copies, ranks = load.tolist(), Counter(range(len(load))), range(len(node_of))
    heap = sorted((-count, expert) for expert, count in enumerate(rows))
    for _ in range(sum(map(len, table.spares))):
        copies[expert := heapq.heappop(heap)[1]] += 1
        if copies[expert] < len(ranks):
            heapq.heappush(heap, (-rows[expert] / copies[expert], expert))
    missing, held = copies - Counter(copies.keys()), [[*own] for own in table.primaries]
    for rank in ranks:  # A replica that is still wanted stays where it is.
        for expert in table.spares[rank]:
            if missing[expert] > 0:
                held[rank].append(expert)
                missing[expert] -= 1
    room = [len(slots) for slots in table.slots()]
    busy = [sum(rows[e] / copies[e] for e in experts) for experts in held]
    for expert in sorted(missing.elements(), key=lambda e: -rows[e] / copies[e]):
        nodes = {node_of[rank] for rank in ranks if expert in held[rank]}
        if free := [r for r in ranks if len(held[r]) < room[r] and expert not in held[r]]:
            rank = min(free, key=lambda r: (node_of[r] in nodes, busy[r]))
            held[rank].append(expert)
            busy[rank] += rows[expert] / copies[expert]
    return _from_slots(
        table, [own + [-1] * (n - len(own)) for own, n in zip(held, room, strict=True)]
    )


def _from_slots(like: Table, slots: list[list[int]]) -> Table:
    sizes = zip(slots, map(len, like.primaries), map(len, like.slots()), strict=True)
    return like.with_spares(row[own:every] for row, own, every in sizes)


def _swap(table: Table, load: Tensor) -> Table:
    """Swaps a spare slot of the busiest rank with one elsewhere, while that helps."""
    ids, rows = _slot_loads(table, load)
    column = torch.arange(ids.shape[1], device="cpu")
    primary, present = (
        column < ids.new_tensor([*map(len, lists)])[:, None]
        for lists in (table.primaries, table.slots())
    )
    movable = present & ~primary
    while (by_rank := rows.sum(1)).max() > _EVEN * by_rank.mean():
        busiest = int(by_rank.argmax())
        # The axes are the busiest rank's slot, the other rank, and that one's slot.
        shift = rows[busiest, :, None, None] - rows
        worst = torch.maximum(by_rank[busiest] - shift, by_rank[:, None] + shift)
        same = (ids[busiest, :, None, None] == ids) & (ids >= 0)
        allowed = movable[busiest, :, None, None] & movable & ~same.any(2, True) & ~same.any(0)
        worst = worst.where(allowed, torch.inf)
        if worst.min() > by_rank[busiest] - _LEAST_GAIN * by_rank.mean():
            break
        own, *other = map(int, torch.unravel_index(worst.argmin(), worst.shape))
        places = [busiest, other[0]], [own, other[1]]
        ids[places], rows[places] = ids[places].flip(0), rows[places].flip(0)
    return _from_slots(table, ids.tolist())


def plan(table: Table, load: Tensor, node_of: Sequence[int]) -> Table:
    """Returns a table like this one, and as near to it as an even load allows."""
    load, empty = load.double().cpu(), any(-1 in spares for spares in table.spares)
    if not load.any():
        return table
    new = _swap(_fill_spares(table, load, node_of), load)
    gain = imbalance(table, load) - max(imbalance(new, load), _EVEN)
    return new if gain > _LEAST_GAIN or empty else table
