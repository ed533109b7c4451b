"""How kernels are told where rows are, whether in a tensor or in a peer's heap."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_comm.formats.config import EPConfig, round_up
from moe_comm.utils.symbolic import maximum, same

LINE = 128  # Bytes. Offsets between heaps and between banks are counted in lines.


class Rows(NamedTuple):
    """The rows that a kernel reads or writes.

    A kernel works on items, each of which has `fan` rows on one side and one row on the other.
    Row `j` of item `i` has position `p = i * fan + j` and is found at

        data[row_map[p]], moved by table[peers[p]] lines.

    Without `row_map` the row number is `p`; without `peers` the table's first entry serves. A
    negative row or peer means that there is no row: it reads as zeros and is not written.
    The tables are in device memory, so one captured graph can follow the heap's changing banks.
    """

    data: Tensor  # [rows, width], or [groups, rows, width] with rows numbered across groups
    scales: Tensor | None = None  # A second plane, found in the same way.
    row_map: Tensor | None = None  # int32
    table: Tensor | None = None  # int64
    peers: Tensor | None = None  # int32
    # int64: its first entry moves `row_map` itself. Other ranks wrote such a map, and after a
    # fault it may hold anything, so a row beyond `data` counts as missing.
    map_table: Tensor | None = None


class Span(NamedTuple):
    """Items `bounds[round]` to `bounds[round + 1]`, at most `most`; or items 0 to `most`."""

    most: int
    bounds: Tensor | None = None
    round: int = 0


class Terms(NamedTuple):
    """Which of an item's `fan` rows enter its sum, and how."""

    num_valid: Tensor | None = None  # int32: only so many, from the first.
    weights: Tensor | None = None  # float32 [items, fan]
    ranks: Tensor | None = None  # int32 [items, fan]: where each row is from; -1 leaves it out,
    silent: Tensor | None = None  # as does a rank whose entry in this int64 [R] is not zero.
    biases: tuple[Tensor, ...] = ()  # Up to two of [items, width], which come first.
    scale: float = 1.0  # The weight of every row, if there are no `weights`.
    own: tuple[int, Tensor] | None = None  # The rank and the rows of `Transport.push_others`.


class RowFormat(NamedTuple):
    """A row on the wire: its data, then its scales at the next multiple of 16 bytes."""

    dtype: torch.dtype
    width: int
    scale_dtype: torch.dtype | None = None
    scale_width: int = 0

    @property
    def scale_start(self) -> int:
        return round_up(self.width * self.dtype.itemsize, 16)

    @property
    def stride(self) -> int:
        scale_bytes = self.scale_width * self.scale_dtype.itemsize if self.scale_dtype else 0
        return round_up(self.scale_start + scale_bytes, LINE)

    def view(self, memory: Tensor, rows: int | None = None) -> Rows:
        """Sees uint8 memory, flat or `[groups, bytes]`, as rows of this format."""
        count = memory.shape[-1] // self.stride if rows is None else rows

        def plane(dtype: torch.dtype, start: int, width: int) -> Tensor:
            typed = memory[..., : count * self.stride].view(dtype)
            first, size = start // dtype.itemsize, (count, self.stride // dtype.itemsize)
            return typed.unflatten(-1, size)[..., first : first + width]

        data = plane(self.dtype, 0, self.width)
        if self.scale_dtype is None:
            return Rows(data)
        return Rows(data, plane(self.scale_dtype, self.scale_start, self.scale_width))


def as_bytes(tensor: Tensor) -> Tensor:
    """Views one-byte types as uint8, since Triton and indexing do not know them all."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def grouping(tensor: Tensor) -> tuple[int, int] | None:
    """The rows in a group and the stride between groups, unless all rows are evenly spaced."""
    if tensor.dim() == 2 or same(tensor.stride(0), tensor.shape[1] * tensor.stride(1)):
        return None
    return maximum(tensor.shape[1], 1), tensor.stride(0)


def row_room(config: EPConfig) -> int:
    """The bytes that a row may take: plain, quantised with scales, or a float32 for each slot."""
    plain, quantised = config.hidden * config.dtype.itemsize, 2 * round_up(config.hidden, 16)
    return round_up(max(plain, quantised, 4 * config.top_k), LINE)


def row_strides(rows: int, width: int, dtype: torch.dtype, column_major: bool) -> tuple[int, ...]:
    """The strides of `[groups, rows, width]`. Columns are padded to a multiple of 16 bytes."""
    if not column_major:
        return rows * width, width, 1
    padded = round_up(rows, max(1, 16 // dtype.itemsize))
    return width * padded, 1, padded


def empty_rows(
    size: tuple[int, ...], dtype: torch.dtype, column_major: bool, device: torch.device
) -> Tensor:
    strides = row_strides(size[-2], size[-1], dtype, column_major)[-len(size) :]
    return torch.empty_strided(size, strides, dtype=dtype, device=device)
