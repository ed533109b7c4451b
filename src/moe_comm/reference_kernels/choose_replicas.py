from typing import NamedTuple

import torch
from torch import Tensor

from moe_comm.formats.config import EPConfig, ceil_div
from moe_comm.formats.placement import CHOICES, STRIDE, WHOLE, first_point
from moe_comm.formats.spares import ONE_MORE, Costs, Fetch, Spares, fetch_words
from moe_comm.utils.device import DeviceLimits


class _Replica(NamedTuple):
    rank: int
    expert: int
    start: int  # Of its share of the expert's tokens, in parts of `WHOLE`.
    end: int


def _choose(
    total: list[int], node_of: list[int], spares: Spares, sends: int, costs: Costs
) -> list[_Replica]:
    ranks, left = range(spares.ranks), [*total]
    load = [sum(total[expert] for expert in spares.held(rank)) for rank in ranks]
    free, sent = [spares.on(rank) for rank in ranks], [0] * len(ranks)
    outgoing, incoming = [0] * len(ranks), [0] * len(ranks)
    mean, made, best = ceil_div(sum(load), len(ranks)), list[_Replica](), (max(load), 0)
    while (top := max(load)) > mean and sent[giver := load.index(top)] < sends:
        cost = [costs[node != node_of[giver]] for node in node_of]
        takers = [rank for rank in ranks if free[rank] and load[rank] + 1 < top]
        if not (takers and spares.held(giver)):  # A rank with no experts has only replicas.
            break
        taker = min(takers, key=lambda rank: load[rank] + cost[rank])
        expert = max(spares.held(giver), key=left.__getitem__)
        wanted = mean - load[taker] if load[taker] < mean else (top - load[taker]) // 2
        if not (rows := min(left[expert], wanted)):
            break
        start, end = (
            (total[expert] - left[expert] + n) * WHOLE // total[expert] for n in (0, rows)
        )
        made.append(_Replica(taker, expert, start, end))
        left[expert] -= rows
        load[giver], load[taker] = top - rows, load[taker] + rows
        free[taker], sent[giver] = free[taker] - 1, sent[giver] + 1
        outgoing[giver] += cost[taker]
        incoming[taker] += cost[taker]
        time = max(load) + max(outgoing + incoming) + len(made) * costs.within_node // ONE_MORE
        best = min(best, (time, len(made)))
    return made[: best[1]]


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
    node_of = [0] * spares.ranks if nodes is None else nodes.tolist()
    sends, width = len(Fetch.of(fetch, spares.most).rows), spares.each + spares.most
    made = _choose(counts.sum(0).tolist(), node_of, spares, sends, costs)
    experts = torch.arange(spares.experts, device="cpu")
    choices[:] = experts // spares.each * width + experts % spares.each
    steps = torch.arange(CHOICES, device="cpu") * STRIDE * (WHOLE // CHOICES)
    points = (first_point(config) + steps) % WHOLE
    taken: list[list[int]] = [[] for _ in node_of]
    for rank, expert, start, end in sorted(made):
        slot = rank * width + len(spares.held(rank)) + len(taken[rank])
        choices[(start <= points) & (points < end), expert] = slot
        taken[rank].append(expert)
    fetch.copy_(fetch_words(taken, spares, config.rank, sends))
