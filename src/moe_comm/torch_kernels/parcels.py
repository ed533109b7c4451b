import torch
from torch import Tensor

from moe_comm import routing
from moe_comm.parcels import HEADERS, RECORDS, ROWS, Parcels, Seating, Slots
from moe_comm.plan import Unwrapped, Wrapped
from moe_comm.routing import Mail
from moe_comm.rows import LINE
from moe_comm.shape import Target, round_up
from moe_comm.torch_kernels.addressing import words_at


def wrap(
    visited: Tensor,
    block: Tensor,
    slots: Slots,
    wrapped: Wrapped,
    seating: Seating,
    parcels: Parcels,
    target: Target,
) -> None:
    shape, size = parcels.shape, routing.record_words(parcels.shape)
    headers = block[: shape.ranks * routing.header_words(shape)].view(shape.ranks, -1)
    distances = torch.where(visited < 0, -1, seating.positions[visited] // parcels.seats)
    wrapped.counts[0], wrapped.sent[:], wrapped.returned[:] = 0, -1, -1
    for distance, node in enumerate(seating.ranks.view(-1, parcels.seats)):
        hits = distances == distance
        carried = hits.any(1) | (distance == 0)
        rows, within = carried.cumsum(0) - 1, hits.cumsum(1) - 1
        token, visit = (hits & (within == 0)).nonzero(as_tuple=True)
        first = parcels.arrival_slot(distance) * shape.round_size
        wrapped.returned[token, visit] = (first + rows[token]).int()
        if distance:
            wrapped.sent[token, visit] = (distance * shape.round_size + rows[token]).int()

        own_headers, all_records = headers[node], block[routing.records_start(shape) :]
        runs = own_headers[:, [routing.START, routing.RECORDS]]
        records = torch.cat([all_records[at * size :][: n * size] for at, n in runs.tolist()])
        records = records.view(-1, size)
        token, visit = records[:, routing.TOKEN].long(), records[:, routing.VISIT].long()
        records[:, routing.TOKEN], records[:, routing.VISIT] = rows[token], within[token, visit]
        own_headers[:, routing.START] = runs[:, 1].cumsum(0) - runs[:, 1] - len(records)
        head = torch.cat([block.new_zeros(HEADERS), own_headers.flatten()])
        head[ROWS], head[RECORDS] = carried.sum(), len(records)
        front = torch.cat([hits.sum(1)[carried].flip(0), records.flatten(), head])
        origin = slots.table[0] + distance * slots.lines
        words_at(slots.words, origin, -len(front), len(front))[:] = front
        wrapped.counts[1 + distance] = head[ROWS]
        wrapped.leads[distance] = round_up(4 * len(front), LINE)


def unwrap(
    mail: Mail, owners: Tensor, unwrapped: Unwrapped, parcels: Parcels, target: Target
) -> None:
    counts, depths, terms, sums = unwrapped
    done, size = 0, routing.record_words(parcels.shape)
    for distance, origin in enumerate(mail.table[owners]):
        head = words_at(mail.words, origin, mail.records_at, HEADERS)
        count, records = int(head[ROWS]), int(head[RECORDS])
        counts[2 + distance], items = count, slice(done, done + count)
        if depths is not None and terms is not None and sums is not None:
            start = mail.records_at - records * size - count
            depths[items] = words_at(mail.words, origin, start, count).flip(0)
            sums[items] = torch.arange(count) + distance * parcels.shape.round_size
            terms[items] = sums[items, None] * parcels.visits + torch.arange(parcels.visits)
        done += count
    counts[0], counts[1] = 0, done
