import torch
import torch.nn.functional as F
from torch import Tensor

from moe_comm import routing
from moe_comm.plan import Outgoing
from moe_comm.routing import Block, Segments
from moe_comm.shape import Shape, Target
from moe_comm.status import BAD_ID
from moe_comm.torch_kernels.addressing import moved
from moe_comm.torch_kernels.census import homes, visited_ranks


def _targets(ids: Tensor, shape: Shape) -> tuple[Tensor, Tensor, Tensor]:
    """Each slot's expert and rank (E and R for none), and bool `[T, R]`: the ranks visited."""
    experts = torch.where((ids >= 0) & (ids < shape.experts), ids, shape.experts).long()
    ranks = homes(ids, shape.ranks, shape.experts)
    return experts, ranks, visited_ranks(ranks, shape.ranks)


def _histogram(ids: Tensor, groups: Tensor, count: int, shape: Shape) -> Tensor:
    """`[count, E + R]`: for each group of tokens, ids by expert and then tokens by rank."""
    experts, _, visited = _targets(ids, shape)
    by_expert = experts.new_zeros(count, shape.experts + 1)
    by_expert.index_put_((groups[:, None], experts), experts.new_ones(()), accumulate=True)
    by_rank = experts.new_zeros(count, shape.ranks).index_add_(0, groups, visited.long())
    return torch.cat([by_expert[:, :-1], by_rank], dim=1)


def survey(ids: Tensor, table: Tensor, shape: Shape, target: Target) -> None:
    segments = Segments.of(shape, len(ids))
    assert segments is not None
    token = torch.arange(len(ids), device=ids.device)
    round_, within = token // shape.round_size, token % shape.round_size
    segment = round_ * segments.per_round + within // segments.tokens
    table[:] = _histogram(ids, segment + 1, segments.total + 1, shape).cumsum(0)


def _places(experts: Tensor) -> Tensor:
    """For each id, how many equal ids come before it."""
    ordered, order = experts.flatten().sort(stable=True)
    places = torch.empty_like(order)
    places[order] = torch.arange(len(order), device=order.device)
    places[order] -= torch.searchsorted(ordered, ordered)
    return places.view_as(experts)


def route(
    ids: Tensor,
    weights: Tensor | None,
    surveyed: Tensor | None,
    round_: int,
    block: Block,
    outgoing: Outgoing,
    status: Tensor,
    shape: Shape,
    target: Target,
) -> None:
    E, R, K = shape.experts, shape.ranks, shape.top_k
    words = block.words if block.table is None else moved(block.words, block.table[0])
    part, segments = shape.round_tokens(round_, len(ids)), Segments.of(shape, len(ids))
    if segments is None or surveyed is None:
        whole = _histogram(ids, ids.new_zeros(len(ids), dtype=torch.long), 1, shape)[0]
        earlier = whole * min(round_, 1)
    else:
        whole, earlier = surveyed[-1], surveyed[segments.first_of(round_)]
    experts, ranks, visited = _targets(ids[part], shape)
    firsts = torch.tensor(shape.first_experts(), device=ids.device)

    headers = words[: R * routing.header_words(shape)].view(R, -1)
    per_rank = visited.sum(0)
    headers[:, routing.START] = per_rank.cumsum(0) - per_rank
    headers[:, routing.RECORDS] = per_rank
    headers[:, routing.EARLIER] = earlier[E:]
    headers[:, routing.TOTAL] = whole[E:]
    headers[:, routing.TOKENS] = len(ids)
    for rank, counts in enumerate(whole[:E].split(firsts.diff().tolist())):
        headers[rank, routing.COUNTS : routing.COUNTS + len(counts)] = counts

    peer, token = visited.T.nonzero(as_tuple=True)
    visit = (visited.cumsum(1) - 1)[token, peer]
    size = routing.record_words(shape)
    records = words[routing.records_start(shape) :][: len(token) * size].view(-1, size)
    records[:, routing.TOKEN], records[:, routing.VISIT] = token, visit
    records[:, routing.ORIGIN] = token
    local, place, weight = records[:, routing.SLOTS :].split(K, dim=1)
    local[:] = torch.where(ranks[token] == peer[:, None], experts[token] - firsts[peer, None], -1)
    place[:] = (F.pad(earlier[:E], (0, 1))[experts] + _places(experts))[token]
    if weights is not None and outgoing.slot_weights is not None:
        outgoing.slot_weights[part] = weights[part]
        weight[:] = outgoing.slot_weights[part][token].view(torch.int32)

    outgoing.ranks[part] = -1
    outgoing.ranks[part][token, visit] = peer.int()
    outgoing.visits[part] = visited.sum(1)
    outgoing.slot_ranks[part] = torch.where(ranks < R, ranks, -1)
    for row, slot in ((ids[part] < -1) | (ids[part] >= E)).nonzero()[:1].tolist():
        shown = min(max(int(ids[part][row, slot]), -(2**31)), 2**31 - 1) & 0xFFFFFFFF
        status[BAD_ID] = ((part.start + row) * K + slot + 1) << 32 | shown
