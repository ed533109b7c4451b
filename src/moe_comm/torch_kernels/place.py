import torch
from torch import Tensor

from moe_comm import routing
from moe_comm.plan import Plan
from moe_comm.routing import Mail
from moe_comm.shape import Shape, Target
from moe_comm.status import OVERFLOW
from moe_comm.torch_kernels.addressing import words_at


def _words(mail: Mail, owner: int, start: int, count: int) -> Tensor:
    return words_at(mail.words, mail.table[owner], start, count)


def _headers(mail: Mail, shape: Shape) -> Tensor:
    size = routing.COUNTS + shape.local_experts
    return torch.stack([_words(mail, r, mail.header_at, size) for r in range(shape.ranks)]).long()


def _padded(counts: Tensor, align: int) -> Tensor:
    return (counts + align - 1) // align * align


def tally(mail: Mail, align: int, sizes: Tensor, shape: Shape, target: Target) -> None:
    headers = _headers(mail, shape)
    counts = sizes[3 : 3 + shape.local_experts] = headers[:, routing.COUNTS :].sum(0)
    sizes[0] = _padded(counts, align).sum()
    sizes[1], sizes[2] = headers[:, routing.TOTAL].sum(), headers[:, routing.TOKENS].max()


def _summarise(plan: Plan, per_expert: Tensor, per_owner: Tensor, status: Tensor) -> None:
    (layout, align, capacity, _), summary = plan.arrangement, plan.summary
    sizes = per_owner if layout == "rank" else _padded(per_expert, align)
    needed = max(sizes.tolist(), default=0) if layout == "batched" else int(sizes.sum())
    if needed > capacity:
        status[OVERFLOW] = needed << 32 | capacity
    if summary.offsets is not None:
        summary.offsets[:] = sizes.cumsum(0).clamp(max=capacity)
    if layout == "expert":
        per_expert = per_expert.minimum((capacity - sizes.cumsum(0) + sizes).clamp(min=0))
    summary.counts[:] = per_expert.clamp(max=capacity) if layout == "batched" else per_expert
    if summary.topk_idx is not None:
        summary.topk_idx[needed:] = -1
    if summary.topk_weights is not None:
        summary.topk_weights[needed:] = 0


def place(
    mail: Mail, plan: Plan, round_: int, seen: Tensor, status: Tensor, shape: Shape, target: Target
) -> None:
    (layout, align, capacity, _), incoming, summary = plan.arrangement, plan.incoming, plan.summary
    headers, size = _headers(mail, shape), routing.record_words(shape)
    counts, per_owner = headers[:, routing.COUNTS :], headers[:, routing.TOTAL]
    if round_ == 0:
        incoming.bounds[0] = 0
        seen += counts.sum(0)
        _summarise(plan, counts.sum(0), per_owner, status)

    runs = headers[:, [routing.START, routing.RECORDS]].tolist()
    parts = [
        _words(mail, r, mail.records_at + at * size, n * size) for r, (at, n) in enumerate(runs)
    ]
    records = torch.cat(parts).view(-1, size)
    owner = torch.repeat_interleave(headers[:, routing.RECORDS])
    expert, place, weight = records[:, routing.SLOTS :].split(shape.top_k, dim=1)
    here, weight = expert >= 0, weight.view(torch.float32)
    items = slice(int(incoming.bounds[round_]), int(incoming.bounds[round_]) + len(records))
    incoming.bounds[round_ + 1] = items.stop
    incoming.owners[items] = owner
    incoming.tokens[items] = records[:, routing.TOKEN]
    incoming.origins[items] = records[:, routing.ORIGIN]
    incoming.inbox_rows[items] = records[:, routing.TOKEN] * mail.visits + records[:, routing.VISIT]

    if summary.topk_idx is not None:
        firsts = per_owner.cumsum(0) - per_owner + headers[:, routing.EARLIER]
        number = torch.arange(len(owner), device=owner.device) - torch.searchsorted(owner, owner)
        row = firsts[owner] + number
        fits = row < capacity
        incoming.depths[items] = 1
        incoming.rows[items, 0] = torch.where(fits, row, -1)
        incoming.slots[items, 0] = records[:, routing.VISIT]
        summary.topk_idx[row[fits]] = expert[fits].to(summary.topk_idx.dtype)
        if summary.topk_weights is not None:
            summary.topk_weights[row[fits]] = torch.where(here, weight, 0.0)[fits]
        return

    firsts = counts.cumsum(0) - counts
    if layout == "expert":
        padded = _padded(counts.sum(0), align)
        firsts = firsts + padded.cumsum(0) - padded
    row = firsts[owner[:, None], expert.clamp(min=0)] + place
    fits = here & (row < capacity)
    if layout == "batched":
        row = row + expert * capacity
    order = (~here).argsort(dim=1, stable=True)
    incoming.depths[items] = here.sum(1)
    incoming.rows[items] = torch.where(fits, row, -1).gather(1, order)
    incoming.slots[items] = order
    if incoming.weights is not None:
        incoming.weights[items] = weight.gather(1, order)
