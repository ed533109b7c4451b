"""The shapes of tiles."""

from typing import NamedTuple

from moe_comm.formats.config import ceil_div, power_of_two


class Tile(NamedTuple):
    rows: int
    cols: int
    warps: int

    def units(self, items: int, width: int) -> int:
        return ceil_div(items, self.rows) * ceil_div(width, self.cols)


class Tiling(NamedTuple):
    """The size of a kernel's tiles. One program that has an SM to itself needs large ones."""

    warps: int
    bytes_per_thread: int
    widest: int  # Columns.

    def tile(self, width: int, itemsize: int, narrowest: int = 1) -> Tile:
        elements = self.warps * 32 * self.bytes_per_thread // max(itemsize, 2)
        cols = max(min(power_of_two(width), self.widest, elements), narrowest)
        return Tile(min(elements // cols, self.warps * 32), cols, self.warps)
