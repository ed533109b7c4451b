import torch
from torch import Tensor

from moe_comm.formats import routing
from moe_comm.formats.config import EPConfig
from moe_comm.formats.maps import BatchLayout, KeptMeta, RecvMaps
from moe_comm.formats.routing import RecvRouting
from moe_comm.formats.rows import Span
from moe_comm.formats.status import OVERFLOW
from moe_comm.formats.waves import RoundOrder
from moe_comm.plan import BatchMeta
from moe_comm.reference_kernels.addressing import words_at
from moe_comm.utils.device import DeviceLimits


def _words(received: RecvRouting, owner: int, start: int, count: int) -> Tensor:
    return words_at(received.words, received.table[owner], start, count)


def _headers(received: RecvRouting, config: EPConfig) -> Tensor:
    size = routing.COUNTS + config.local_experts
    headers = [_words(received, r, received.header_at, size) for r in range(config.ranks)]
    return torch.stack(headers).long()


def _padded(counts: Tensor, align: int) -> Tensor:
    return counts + -counts % align


def _starts(sizes: Tensor, pitch: int) -> Tensor:
    return (
        torch.arange(len(sizes), device=sizes.device) * pitch if pitch else sizes.cumsum(0) - sizes
    )


def recv_counts(
    received: RecvRouting, align: int, sizes: Tensor, config: EPConfig, limits: DeviceLimits
) -> None:
    headers = _headers(received, config)
    counts = sizes[3 : 3 + config.local_experts] = headers[:, routing.COUNTS :].sum(0)
    sizes[0] = _padded(counts, align).sum()
    sizes[1], sizes[2] = headers[:, routing.TOTAL].sum(), headers[:, routing.TOKENS].max()


def _records(received: RecvRouting, headers: Tensor, config: EPConfig) -> tuple[Tensor, Tensor]:
    """This round's, and the owner of each."""
    runs, size = headers[:, [routing.START, routing.RECORDS]].tolist(), routing.record_words(config)
    base = received.records_at
    parts = [_words(received, r, base + at * size, n * size) for r, (at, n) in enumerate(runs)]
    return torch.cat(parts).view(-1, size), torch.repeat_interleave(headers[:, routing.RECORDS])


def count_round(
    received: RecvRouting, round_: int, counts: Tensor, config: EPConfig, limits: DeviceLimits
) -> None:
    records, owner = _records(received, _headers(received, config), config)
    expert = records[:, routing.SLOTS :][:, : config.top_k]
    cells = (owner[:, None] * config.local_experts + expert)[expert >= 0]
    counts[0] = counts.sum(0) if round_ else 0
    counts[1] = cells.bincount(minlength=counts[1].numel()).view_as(counts[1])


def _write_meta(
    meta: BatchMeta | KeptMeta, batch: BatchLayout, per_expert: Tensor, per_owner: Tensor
) -> int:
    """Returns the rows that are needed."""
    layout, align, capacity, pitch = batch
    sizes = per_owner if layout == "rank" else _padded(per_expert, align)
    needed = max(sizes.tolist(), default=0) if layout == "batched" else int(sizes.sum())
    if meta.offsets is not None:
        meta.offsets[:] = (_starts(sizes, pitch) + sizes).clamp(max=capacity)
    if layout == "expert":
        per_expert = per_expert.minimum((capacity - sizes.cumsum(0) + sizes).clamp(min=0))
    meta.counts[:] = per_expert.clamp(max=capacity) if layout == "batched" else per_expert
    spare: slice | Tensor = slice(needed, None)
    if pitch:
        spare = (torch.arange(pitch, device=sizes.device) >= sizes[:, None]).flatten()
    if meta.topk_idx is not None:
        meta.topk_idx[spare] = -1
    if meta.topk_weights is not None:
        meta.topk_weights[spare] = 0
    return needed


def build_recv_maps(
    received: RecvRouting,
    maps: RecvMaps,
    meta: BatchMeta,
    kept: KeptMeta,
    batch: BatchLayout,
    span: Span,
    seen: Tensor,
    status: Tensor,
    config: EPConfig,
    limits: DeviceLimits,
    order: RoundOrder | None = None,
    sources: Tensor | None = None,
) -> None:
    (layout, align, capacity, pitch), round_ = batch, span.round
    headers = _headers(received, config)
    counts, per_owner = headers[:, routing.COUNTS :], headers[:, routing.TOTAL]
    if round_ == 0:
        maps.bounds[0] = 0
        seen += counts.sum(0)
        for copy in meta, kept:
            needed = _write_meta(copy, batch, counts.sum(0), per_owner)
        kept.overflowed[0] = needed > capacity
        if needed > capacity:
            status[OVERFLOW] = needed << 32 | capacity

    records, owner = _records(received, headers, config)
    expert, place, weight = records[:, routing.SLOTS :].split(config.top_k, dim=1)
    here, weight = expert >= 0, weight.view(torch.float32)
    items = slice(int(maps.bounds[round_]), int(maps.bounds[round_]) + len(records))
    maps.bounds[round_ + 1] = items.stop
    maps.owners[items] = owner
    maps.tokens[items] = token = records[:, routing.TOKEN]
    maps.origins[items] = records[:, routing.ORIGIN]
    maps.inbox_rows[items] = token * received.fanout + records[:, routing.DST_INDEX]

    if layout == "rank":
        firsts = _starts(per_owner, pitch) + headers[:, routing.EARLIER]
        number = torch.arange(len(owner), device=owner.device) - torch.searchsorted(owner, owner)
        row = firsts[owner] + number
        fits = row < capacity
        maps.num_valid[items] = 1
        maps.rows[items, 0] = torch.where(fits, row, -1)
        maps.slots[items, 0] = records[:, routing.DST_INDEX]
        for copy in meta, kept:
            assert copy.topk_idx is not None
            copy.topk_idx[row[fits]] = expert[fits].to(copy.topk_idx.dtype)
            if copy.topk_weights is not None:
                copy.topk_weights[row[fits]] = torch.where(here, weight, 0.0)[fits]
        return

    firsts = counts.cumsum(0) - counts
    if order is not None:
        earlier, now = order.counts
        stops = earlier.sum() + now.sum(0).cumsum(0)
        firsts = stops - now.sum(0) + now.cumsum(0) - now - earlier
        order.ends[:] = stops.clamp(max=capacity)
    elif layout == "expert":
        padded = _padded(counts.sum(0), align)
        firsts = firsts + padded.cumsum(0) - padded
    row = firsts[owner[:, None], expert.clamp(min=0)] + place
    fits = here & (row < capacity)
    if layout == "batched":
        row = row + expert * capacity
    used_first = (~here).argsort(dim=1, stable=True)
    maps.num_valid[items] = here.sum(1)
    maps.rows[items] = torch.where(fits, row, -1).gather(1, used_first)
    maps.slots[items] = used_first
    if maps.weights is not None:
        maps.weights[items] = weight.gather(1, used_first)
    if sources is not None:
        sources[row[fits]] = (items.start + fits.nonzero()[:, 0]).int()
