"""Counts of what crosses each kind of link."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_comm.formats.rows import LINE, Rows, Span


class Traffic(NamedTuple):
    """What one rank has moved. Flags are not counted, nor routing that is read within a node.

    Attributes:
        nvlink_messages: Rows read from or written to another GPU of the node, and puts to one.
        nvlink_bytes: Their bytes, scales included.
        network_messages: Puts to other nodes, empty ones included.
        network_bytes: The bytes of the rows in those, each padded to a multiple of 128.
        network_routing_bytes: The bytes of routing in those.
    """

    nvlink_messages: int
    nvlink_bytes: int
    network_messages: int
    network_bytes: int
    network_routing_bytes: int


class Meter:
    """Rows are counted from the tables that their kernel was given, with no host sync."""

    def __init__(self, heap_bytes: int, device: torch.device) -> None:
        self._heap_lines = heap_bytes // LINE
        self._moved = torch.zeros(2, dtype=torch.int64, device=device)
        # The kernel that posts puts counts them itself: messages, bytes of rows and of routing,
        # for each destination. Those that are `near` are in this rank's NVLink domain.
        self.puts = self._moved.new_zeros(3, 0)
        self.near: Tensor = self._moved.new_zeros(0, dtype=torch.bool)

    def add(self, rows: Rows, span: Span) -> None:
        assert rows.peers is not None and rows.table is not None
        peers = rows.peers.flatten()
        items = torch.arange(len(peers), device=peers.device)
        begin, end = (0, span.most) if span.bounds is None else span.bounds[span.round :][:2]
        used = (items >= begin) & (items < end) & (peers >= 0)
        lines = rows.table[torch.where(used, peers, 0)]
        count = (used & ((lines < 0) | (lines >= self._heap_lines))).sum()
        size = sum(part.shape[-1] * part.itemsize for part in rows[:2] if part is not None)
        self._moved += torch.stack([count, count * size])

    def read(self, reset: bool) -> Traffic:
        near, far = (self.puts[:, which].sum(1).tolist() for which in (self.near, ~self.near))
        rows, size = self._moved.tolist()
        if reset:
            self._moved.zero_()
            self.puts.zero_()
        return Traffic(rows + near[0], size + near[1], *far)
