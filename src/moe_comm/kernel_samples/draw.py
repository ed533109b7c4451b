"""Seeded tensors on the CPU, laid out like those of a real call.

Triton compiles for whether a stride or a size is 1 or a multiple of 16, and for whether an address
is aligned. A sample keeps those properties, and changes all else to stay small.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moe_comm.formats.config import ceil_div, round_up
from moe_comm.formats.rows import LINE, Rows, grouping
from moe_comm.formats.status import SILENT
from moe_comm.utils.symbolic import divisor_of, maximum, same

UNWRITTEN = 77
PEERS = 3  # That a table leads to.
_MARGIN = 256  # Bytes on either side of a tensor.
_CELLS = 2**16  # In a sample's rows.


def number_like(number: int, least: int) -> int:
    """1 if `number` is. Otherwise at least `least`, and a multiple of 16 only if `number` is."""
    if same(number, 1):
        return 1
    if divisor_of(number) % 16 == 0:
        return round_up(max(least, 1), 16)
    return max(least, 2) + (max(least, 2) % 16 == 0)


def rows_for(width: int) -> int:
    """Enough rows for several tiles, of which the last is not full."""
    return min(max(_CELLS // width, 12 if width <= _CELLS else 6), 1100) | 1


def blank(dtype: torch.dtype, *size: int) -> Tensor:
    strides = [math.prod(size[dim + 1 :]) for dim in range(len(size))]
    return strided(dtype, size, strides)


def blank_like(tensor: Tensor | None, *size: int) -> Any:
    """Contiguous, with that tensor's dtype; None for None."""
    return None if tensor is None else blank(tensor.dtype, *size)


def strided(
    dtype: torch.dtype, size: Sequence[int], strides: Sequence[int], skip: int = 0, after: int = 0
) -> Tensor:
    """It begins `skip` elements past an aligned address, and has `after` more bytes behind it."""
    reach = sum(max(n - 1, 0) * step for n, step in zip(size, strides, strict=True)) + 1
    first = _MARGIN // dtype.itemsize + skip
    count = round_up(first + reach + (_MARGIN + after) // dtype.itemsize, 16)
    return torch.full((count,), UNWRITTEN, dtype=dtype).as_strided(size, strides, first)


def memory_of(tensor: Tensor) -> Tensor:
    """All that lies under a tensor."""
    return tensor.new_empty(0).set_(tensor.untyped_storage())


def misalignment(tensor: Tensor) -> int:
    return int(divisor_of(tensor.data_ptr()) % 16 != 0)


def _strides_like(tensor: Tensor, size: tuple[int, ...]) -> tuple[list[int], int]:
    """Returns the strides, and a bound on the elements that they span."""
    given = tensor.stride()[-len(size) :]
    strides, reach = [1] * len(size), 1
    for dim in sorted((-1, -2), key=lambda dim: not same(given[dim], 1)):
        strides[dim] = number_like(given[dim], reach)
        reach += (max(size[dim], 1) - 1) * strides[dim]
    if len(size) == 3:
        strides[0] = even = size[1] * strides[1]
        if grouping(tensor) is not None:
            strides[0] = number_like(given[0], max(reach, even + 1))
        reach += (size[0] - 1) * strides[0]
    return strides, reach


def laid_like(tensor: Tensor, size: tuple[int, ...], after: int = 0) -> Tensor:
    """A matrix, or groups of them, with that tensor's dtype, alignment and kinds of stride."""
    strides, _ = _strides_like(tensor, size)
    return strided(tensor.dtype, size, strides, misalignment(tensor), after)


def like(tensor: Tensor | None, values: Tensor) -> Any:
    """`laid_like`, with these values; None for None."""
    return None if tensor is None else laid_like(tensor, tuple(values.shape)).copy_(values)


def shape_like(tensor: Tensor, rows: int) -> tuple[int, ...]:
    """The leading sizes of at least so many rows, in groups if that tensor has them."""
    if tensor.dim() == 2:
        return (rows,)
    groups = 1 if same(tensor.stride(0), 1) else 3
    each = number_like(maximum(tensor.shape[1], 1), ceil_div(rows, groups))
    return ceil_div(rows, each), each


def status() -> Tensor:
    return blank(torch.int64, SILENT).zero_()


def filled(values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous copy with margins."""
    return blank(dtype or values.dtype, *values.shape).copy_(values)


class Draw:
    def __init__(self, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def ints(self, low: int, high: int, *size: int) -> Tensor:
        """int32, from `low` to below `high`."""
        return torch.randint(low, high, size, generator=self._generator, dtype=torch.int32)

    def normal(self, *size: int) -> Tensor:
        return torch.randn(size, generator=self._generator, dtype=torch.float32)

    def order(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator, dtype=torch.int32)

    def quarters(self, *size: int) -> Tensor:
        """Weights whose products with small integers are exact, in any dtype."""
        return self.ints(1, 9, *size).float() / 4

    def some_missing(self, values: Tensor) -> Tensor:
        return values.masked_fill(self.ints(0, 8, *values.shape) == 0, -1)

    def ids(self, tokens: int, top_k: int, experts: int) -> Tensor:
        """Every expert about as often in each slot, with some repeats and some -1."""
        order = [self.order(max(tokens, experts))[:tokens] % experts for _ in range(top_k)]
        ids = torch.stack(order, 1)
        ids[1::7, -1] = ids[1::7, 0]
        return self.some_missing(ids)

    def table(self, count: int, lines: int) -> Tensor:
        """Leads to `count` places, `lines` apart, of which the first is not the nearest."""
        return filled(torch.arange(count).roll(1) * lines)

    def rows_like(self, given: Rows, count: int, peers: int = PEERS) -> Rows:
        """Unwritten rows for `count` positions, which are found by the same maps as `given`."""
        rows = count if given.map_table is None else number_like(given.data.shape[0], count)
        leading = shape_like(given.data, rows)
        planes = [(t, (*leading, t.shape[-1])) for t in given[:2] if t is not None]
        spans = (_strides_like(t, size)[1] * t.itemsize for t, size in planes)
        lines = 0 if given.table is None else ceil_div(max(spans), LINE) + 1
        data, *scales = (laid_like(t, size, (peers - 1) * lines * LINE) for t, size in planes)
        made = Rows(data, *scales)
        if given.table is not None:
            made = made._replace(table=self.table(peers, lines))
        if given.peers is not None:
            made = made._replace(peers=filled(self.some_missing(self.ints(0, peers, count))))
        if given.row_map is None:
            return made
        row_map = self.some_missing(self.order(max(rows, count))[:count])
        if given.map_table is None:
            return made._replace(row_map=filled(row_map))
        row_map[2::9] = 2**30
        shifted = filled(torch.cat([row_map.new_zeros(LINE // 4), row_map]))
        return made._replace(row_map=shifted[:count], map_table=filled(torch.tensor([1])))

    def fill(self, tensor: Tensor, low: int, high: int, step: float = 1) -> Tensor:
        """Fills all the memory under a tensor with `step` times integers, and returns it."""
        memory = memory_of(tensor)
        values = self.ints(low, high, min(len(memory), 1_000_003))  # A prime, for large weights.
        values = (values if step == 1 else values.float() * step).to(tensor.dtype)
        for part in memory.split(len(values)):
            part.copy_(values[: len(part)])
        return tensor

    def fill_bytes(self, tensor: Tensor, low: int, high: int) -> None:
        self.fill(memory_of(tensor).view(torch.uint8), low, high)
