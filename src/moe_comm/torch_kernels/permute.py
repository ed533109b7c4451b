import torch
from torch import Tensor

from moe_comm.plan import Incoming
from moe_comm.rows import Rows, Span
from moe_comm.shape import Target
from moe_comm.torch_kernels.addressing import items_of, read, write


def permute(
    src: Rows, dst: Rows, span: Span, fan: int, target: Target, beside: bool = False
) -> None:
    items = items_of(span, src.data.device)
    for source, place in (src.data, dst.data), (src.scales, dst.scales):
        if source is not None and place is not None:
            values, _ = read(source, src, items)
            for copy in range(fan):
                write(place, dst, items * fan + copy, values)


def _entries(incoming: Incoming, span: Span) -> tuple[Tensor, Tensor]:
    """The item and the number of each used entry."""
    items = items_of(span, incoming.rows.device)
    entries = torch.arange(incoming.rows.shape[1], device=items.device)
    which, entry = (entries < incoming.depths[items, None]).nonzero(as_tuple=True)
    return items[which], entry


def spread(y: Tensor, dst: Rows, incoming: Incoming, span: Span, target: Target) -> None:
    assert dst.row_map is not None
    (item, entry), fan = _entries(incoming, span), incoming.rows.shape[1]
    values, _ = read(y, Rows(y, row_map=incoming.rows), item * fan + entry)
    side = dst._replace(
        row_map=dst.row_map[item] * fan + incoming.slots[item, entry],
        peers=None if dst.peers is None else dst.peers[item],
    )
    write(side.data, side, torch.arange(len(item), device=y.device), values)


def zero_gaps(rows: Tensor, counts: Tensor, ends: Tensor, align: int, target: Target) -> None:
    start = 0
    for count, end in zip(counts.tolist(), ends.tolist(), strict=True):
        rows[start + count : end] = 0
        start = end


def announce(
    incoming: Incoming, first_row: int, inbox: Tensor, table: Tensor, span: Span, target: Target
) -> None:
    item, entry = _entries(incoming, span)
    cells = incoming.tokens[item] * inbox.shape[1] + incoming.slots[item, entry]
    row = incoming.rows[item, entry]
    side = Rows(inbox.view(-1, 1), row_map=cells, table=table, peers=incoming.owners[item])
    values = torch.where(row >= 0, row + first_row, -1)[:, None]
    write(side.data, side, torch.arange(len(item), device=inbox.device), values)
