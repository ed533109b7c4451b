import torch
import torch.nn.functional as F
from torch import Tensor

from moe_comm.formats import routing
from moe_comm.formats.config import EPConfig
from moe_comm.formats.maps import NOWHERE, Destinations, SendMaps
from moe_comm.formats.routing import Segments, SendRouting
from moe_comm.formats.status import BAD_ID
from moe_comm.reference_kernels.addressing import words_at
from moe_comm.reference_kernels.dispatch_layout import is_token_in_rank, ranks_of
from moe_comm.utils.device import DeviceLimits


def _targets(ids: Tensor, config: EPConfig) -> tuple[Tensor, Tensor, Tensor]:
    """Each slot's expert and rank (E and R for none), and bool `[T, R]`: each token's ranks."""
    experts = torch.where((ids >= 0) & (ids < config.experts), ids, config.experts).long()
    ranks = ranks_of(ids, config.ranks, config.experts)
    return experts, ranks, is_token_in_rank(ranks, config.ranks)


def _first_slots(experts: Tensor, config: EPConfig) -> Tensor:
    """For each slot, the one whose row it uses."""
    if config.shares_rows:
        return (experts[:, :, None] == experts[:, None, :]).int().argmax(2)
    return torch.arange(config.top_k, device=experts.device).expand_as(experts)


def _with_rows(experts: Tensor, config: EPConfig) -> Tensor:
    """The experts of the slots that have a row of their own, and E for the others."""
    own = _first_slots(experts, config) == torch.arange(config.top_k, device=experts.device)
    return experts.where(own, config.experts)


def _dst_indices(ranks: Tensor, in_rank: Tensor, config: EPConfig) -> Tensor:
    """`[T, R]`: each rank's place among those of a token."""
    if not config.by_last_slot:
        return in_rank.cumsum(1) - 1
    slots = torch.arange(config.top_k, device=ranks.device).expand_as(ranks)
    last = ranks.new_full((len(ranks), config.ranks + 1), config.top_k)
    last.scatter_reduce_(1, ranks.long(), slots.to(ranks), "amax", include_self=False)
    return last[:, :-1].argsort(dim=1).argsort(dim=1)


def _histogram(ids: Tensor, groups: Tensor, count: int, config: EPConfig) -> Tensor:
    """`[count, E + R]`: for each group of tokens, ids by expert and then tokens by rank."""
    experts, _, in_rank = _targets(ids, config)
    by_expert = experts.new_zeros(count, config.experts + 1)
    experts = _with_rows(experts, config)
    by_expert.index_put_((groups[:, None], experts), experts.new_ones(()), accumulate=True)
    by_rank = experts.new_zeros(count, config.ranks).index_add_(0, groups, in_rank.long())
    return torch.cat([by_expert[:, :-1], by_rank], dim=1)


def histogram(ids: Tensor, table: Tensor, config: EPConfig, limits: DeviceLimits) -> None:
    segments = Segments.of(config, len(ids))
    token = torch.arange(len(ids), device=ids.device)
    round_, within = token // config.round_size, token % config.round_size
    segment = round_ * segments.per_round + within // segments.tokens
    table[:] = _histogram(ids, segment + 1, segments.total + 1, config).cumsum(0)


def places_of(experts: Tensor) -> Tensor:
    """For each id, how many equal ids come before it."""
    ordered, order = experts.flatten().sort(stable=True)
    places = torch.empty_like(order)
    places[order] = torch.arange(len(order), device=order.device)
    places[order] -= torch.searchsorted(ordered, ordered)
    return places.view_as(experts)


def _write(
    block: SendRouting, headers: list[Tensor], records: Tensor, sizes: list[int], config: EPConfig
) -> None:
    at = block.records_at(config)
    if block.table is None:
        words_at(block.words, 0, at, records.numel()).copy_(records.flatten())
    for rank, (header, run) in enumerate(zip(headers, records.split(sizes), strict=True)):
        if block.table is None:
            words_at(block.words, 0, rank * routing.header_words(config), len(header)).copy_(header)
        else:
            words_at(block.words, block.table[rank], 0, len(header)).copy_(header)
            words_at(block.words, block.table[rank], at, run.numel()).copy_(run.flatten())


def record_id(status: Tensor, ids: Tensor, bad: Tensor, first_token: int) -> None:
    for row, slot in bad.nonzero()[:1].tolist():
        shown = min(max(int(ids[row, slot]), -(2**31)), 2**31 - 1) & 0xFFFFFFFF
        status[BAD_ID] = ((first_token + row) * ids.shape[1] + slot + 1) << 32 | shown


def route(
    ids: Tensor,
    weights: Tensor | None,
    histogram: Tensor | None,
    round_: int,
    block: SendRouting,
    maps: SendMaps,
    status: Tensor,
    config: EPConfig,
    limits: DeviceLimits,
    destinations: Destinations = NOWHERE,
) -> None:
    E, R, K = config.experts, config.ranks, config.top_k
    part, segments = config.round_tokens(round_, len(ids)), Segments.of(config, len(ids))
    if histogram is None:
        whole = _histogram(ids, ids.new_zeros(len(ids), dtype=torch.long), 1, config)[0]
        earlier = whole * min(round_, 1)
    else:
        whole, earlier = histogram[-1], histogram[segments.first_of(round_)]
    experts, ranks, in_rank = _targets(ids[part], config)
    firsts = torch.tensor(config.first_experts(), device=ids.device)

    per_rank = in_rank.sum(0)
    starts = per_rank.cumsum(0) - per_rank
    fields = starts * (block.table is None), per_rank, earlier[E:], whole[E:], starts * 0 + len(ids)
    counts = whole[:E].split(firsts.diff().tolist())
    headers = list(map(torch.cat, zip(torch.stack(fields, dim=1), counts, strict=True)))

    peer, token = in_rank.T.nonzero(as_tuple=True)
    dst_index = _dst_indices(ranks, in_rank, config)[token, peer]
    records = block.words.new_zeros(len(token), routing.record_words(config))
    records[:, routing.TOKEN], records[:, routing.DST_INDEX] = token, dst_index
    records[:, routing.ORIGIN] = token
    local, place, weight = records[:, routing.SLOTS :].split(K, dim=1)
    local[:] = torch.where(ranks[token] == peer[:, None], experts[token] - firsts[peer, None], -1)
    places = places_of(_with_rows(experts, config)).gather(1, _first_slots(experts, config))
    place[:] = (F.pad(earlier[:E], (0, 1))[experts] + places)[token]
    if weights is not None and maps.slot_weights is not None:
        maps.slot_weights[part] = weights[part]
        weight[:] = maps.slot_weights[part][token].view(torch.int32)
    _write(block, headers, records, per_rank.tolist(), config)
    if destinations.rows is not None:
        number = (in_rank.cumsum(0) - 1)[token, peer].int()
        destinations.rows[token, dst_index] = destinations.first_row + number

    maps.ranks[part] = -1
    maps.ranks[part][token, dst_index] = peer.int()
    maps.num_dst_ranks[part] = in_rank.sum(1)
    maps.slot_ranks[part] = torch.where(ranks < R, ranks, -1)
    if maps.slot_ids is not None:
        maps.slot_ids[part] = experts
    record_id(status, ids[part], (ids[part] < -1) | (ids[part] >= E), part.start)
