import torch
from torch import Tensor

from moe_comm.formats.maps import RecvMaps
from moe_comm.formats.rows import Rows, Span
from moe_comm.reference_kernels.addressing import items_of, read, write
from moe_comm.utils.device import DeviceLimits


def permute(
    src: Rows,
    dst: Rows,
    span: Span,
    fan: int,
    limits: DeviceLimits,
    skip_wait: bool = False,
    src_fan: int = 1,
) -> None:
    items = items_of(span, src.data.device)
    for source, place in (src.data, dst.data), (src.scales, dst.scales):
        if source is not None and place is not None:
            values, _ = read(source, src, items * src_fan)
            for copy in range(fan):
                write(place, dst, items * fan + copy, values)


def _entries(maps: RecvMaps, span: Span) -> tuple[Tensor, Tensor]:
    """The item and the number of each used entry."""
    items = items_of(span, maps.rows.device)
    entries = torch.arange(maps.rows.shape[1], device=items.device)
    which, entry = (entries < maps.num_valid[items, None]).nonzero(as_tuple=True)
    return items[which], entry


def scatter_by_topk(y: Tensor, dst: Rows, maps: RecvMaps, span: Span, limits: DeviceLimits) -> None:
    assert dst.row_map is not None
    (item, entry), fan = _entries(maps, span), maps.rows.shape[1]
    values, _ = read(y, Rows(y, row_map=maps.rows), item * fan + entry)
    side = dst._replace(
        row_map=dst.row_map[item] * fan + maps.slots[item, entry],
        peers=None if dst.peers is None else dst.peers[item],
    )
    write(side.data, side, torch.arange(len(item), device=y.device), values)


def zero_gaps(rows: Tensor, counts: Tensor, ends: Tensor, align: int, limits: DeviceLimits) -> None:
    start = 0
    for count, end in zip(counts.tolist(), ends.tolist(), strict=True):
        rows[start + count : end] = 0
        start = end


def send_row_indices(
    maps: RecvMaps, first_row: int, inbox: Tensor, table: Tensor, span: Span, limits: DeviceLimits
) -> None:
    item, entry = _entries(maps, span)
    cells = maps.tokens[item] * inbox.shape[1] + maps.slots[item, entry]
    row = maps.rows[item, entry]
    side = Rows(inbox.view(-1, 1), row_map=cells, table=table, peers=maps.owners[item])
    values = torch.where(row >= 0, row + first_row, -1)[:, None]
    write(side.data, side, torch.arange(len(item), device=inbox.device), values)
