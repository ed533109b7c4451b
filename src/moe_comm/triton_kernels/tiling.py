"""Launch shapes. Every kernel loops over its work, so any grid gives the same result."""

from typing import NamedTuple

from moe_comm.shape import Target, ceil_div, power_of_two

_WARPS_PER_SM = 64


def grid(units: int, warps: int, target: Target) -> tuple[int]:
    """The GPU spreads programs over SMs, so a bound on SMs is a bound on programs."""
    most = target.sms if target.bounded else target.sms * (_WARPS_PER_SM // warps)
    return (max(1, min(units, most)),)


class Tile(NamedTuple):
    rows: int
    cols: int
    warps: int

    def grid(self, items: int, width: int, target: Target) -> tuple[int]:
        return grid(ceil_div(items, self.rows) * ceil_div(width, self.cols), self.warps, target)


class Tiling(NamedTuple):
    """The size of a kernel's tiles. One program that has an SM to itself needs large ones."""

    warps: int
    bytes_per_thread: int
    widest: int  # Columns.

    def tile(self, width: int, itemsize: int, narrowest: int = 1) -> Tile:
        elements = self.warps * 32 * self.bytes_per_thread // max(itemsize, 2)
        cols = max(min(power_of_two(width), self.widest, elements), narrowest)
        return Tile(min(elements // cols, self.warps * 32), cols, self.warps)
