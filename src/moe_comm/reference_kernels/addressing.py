"""Reading and writing `Rows`."""

from collections.abc import Iterator

import torch
from torch import Tensor

from moe_comm.formats.rows import LINE, Rows, Span


def moved(tensor: Tensor, lines: Tensor | int) -> Tensor:
    offset = int(tensor.storage_offset()) + int(lines) * LINE // tensor.itemsize
    return tensor.as_strided(tensor.shape, tensor.stride(), offset)


def words_at(words: Tensor, lines: Tensor | int, start: int, count: int) -> Tensor:
    """`count` words from `start`, which may be negative, after a move by `lines`."""
    origin = moved(words[:0], lines)
    return origin.as_strided((count,), (1,), int(origin.storage_offset()) + start)


def items_of(span: Span, device: torch.device) -> Tensor:
    if span.bounds is None:
        return torch.arange(span.most, device=device)
    begin, end = span.bounds[span.round : span.round + 2].tolist()
    return torch.arange(begin, end, device=device)


def locate(
    plane: Tensor, side: Rows, positions: Tensor
) -> Iterator[tuple[Tensor, tuple[Tensor, ...], Tensor]]:
    """For each peer: its copy of `plane`, an index into that, and which positions these are."""
    rows = positions
    if side.row_map is not None:
        row_map = side.row_map if side.map_table is None else moved(side.row_map, side.map_table[0])
        rows = row_map.flatten()[positions].long()
        if side.map_table is not None:
            rows = rows.where(rows < len(plane), -1)
    by_peer = {0: rows >= 0}
    if side.peers is not None:
        peers = side.peers.flatten()[positions].where(rows >= 0, -1)
        by_peer = {peer: peers == peer for peer in sorted({*peers.tolist()}) if peer >= 0}
    for peer, wanted in by_peer.items():
        (which,) = wanted.nonzero(as_tuple=True)
        if not len(which):
            continue
        row = rows[which]
        index = (row,) if plane.dim() == 2 else (row // plane.shape[1], row % plane.shape[1])
        yield plane if side.table is None else moved(plane, side.table[peer]), index, which


def read(plane: Tensor, side: Rows, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The rows at `positions`, and whether each one exists."""
    values = plane.new_zeros(len(positions), plane.shape[-1])
    found = torch.zeros_like(positions, dtype=torch.bool)
    for memory, index, which in locate(plane, side, positions):
        values[which], found[which] = memory[index], True
    return values, found


def write(plane: Tensor, side: Rows, positions: Tensor, values: Tensor) -> None:
    for memory, index, which in locate(plane, side, positions):
        memory[index] = values[which]
