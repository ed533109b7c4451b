"""`permute` and `reduce` as CUDA kernels, made for transfers between GPUs.

The named tuples mirror the structs of csrc/copy.h, which describes their fields.
"""

import struct
from types import ModuleType
from typing import NamedTuple

from torch import Tensor

from moe_comm.formats.config import DTYPES
from moe_comm.formats.rows import Rows, Span, Terms, grouping
from moe_comm.utils.device import DeviceLimits
from moe_comm.utils.launch import NativeKernel, as_number, issue
from moe_comm.utils.symbolic import divisor_of, same

_SHORTEST_ROW = 1024  # Bytes. Triton takes many shorter rows at a time.
_MOST_TERMS = 32


class Plane(NamedTuple):
    base: Tensor | None = None
    row_stride: int = 0
    col_stride: int = 0
    group_stride: int = 0
    group_rows: int = 0


class Side(NamedTuple):
    data: Plane
    scales: Plane
    row_map: Tensor | None
    table: Tensor | None
    peers: Tensor | None


class Copy(NamedTuple):
    src: Side
    dst: Side
    row_bytes: int
    scale_count: int
    scale_bytes: int
    fan: int
    most: int
    bounds: Tensor | None
    zeros: Tensor
    own_peer: int
    draws: Tensor


class Sum(NamedTuple):
    src: Side
    dst: Side
    map_table: Tensor | None
    bounds: Tensor | None
    num_valid: Tensor | None
    weights: Tensor | None
    ranks: Tensor | None
    silent: Tensor | None
    type: int
    row_bytes: int
    fan: int
    most: int
    scale: int  # The bits of a float32.
    own: Plane
    own_rank: int
    limit: int
    draws: Tensor | None = None


def plane(tensor: Tensor | None) -> Plane:
    if tensor is None:
        return Plane()
    group_rows, group_stride = grouping(tensor) or (0, 0)
    row, col, group = (n * tensor.itemsize for n in (*tensor.stride()[-2:], group_stride))
    return Plane(tensor, row, col, group, group_rows)


def side(rows: Rows) -> Side:
    return Side(plane(rows.data), plane(rows.scales), *rows[2:5])


def bounds_of(span: Span) -> Tensor | None:
    return None if span.bounds is None else span.bounds[span.round :]


def row_bytes(rows: Tensor) -> int:
    return rows.shape[-1] * rows.itemsize


class RowCopy:
    """Copies with TMA where it can. Each row must be contiguous."""

    def __init__(
        self,
        native: ModuleType,
        limits: DeviceLimits,
        zeros: Tensor,
        draws: Tensor,
        tma: bool = True,
    ) -> None:
        self._kernel = NativeKernel(native.RowCopy(limits.sms, limits.use_pdl, tma), limits)
        self._zeros, self._draws = zeros, draws

    def __call__(self, src: Rows, dst: Rows, span: Span, fan: int, own_peer: int = -1) -> None:
        scales = (0, 0) if src.scales is None else (src.scales.shape[-1], src.scales.itemsize)
        items = row_bytes(src.data), *scales, fan, span.most, bounds_of(span)
        issue(self._kernel, Copy(side(src), side(dst), *items, self._zeros, own_peer, self._draws))


def is_aligned(rows: Tensor) -> bool:
    """Whether the rows are known to be whole 16-byte vectors."""
    *outer, inner = rows.stride()
    steps = rows.data_ptr(), row_bytes(rows), *(step * rows.itemsize for step in outer)
    return same(inner, 1) and not any(divisor_of(n) % 16 for n in steps)


def has_whole_vectors(job: Copy) -> bool:
    """`is_aligned`, for both sides of a copy."""
    steps = [job.row_bytes]
    for base, row_stride, _, group_stride, _ in job.src.data, job.dst.data:
        steps += as_number(base), row_stride, group_stride
    return not any(divisor_of(n) % 16 for n in steps)


def sum_of(src: Rows, dst: Rows, span: Span, fan: int, terms: Terms) -> Sum:
    own = Plane(), -1, src.data.shape[0]
    if terms.own is not None:
        rank, rows = terms.own
        own = plane(rows), rank, rows.shape[0]
    maps = src.map_table, bounds_of(span), *terms[:4]
    sizes = DTYPES.index(src.data.dtype), row_bytes(src.data), fan, span.most
    (scale,) = struct.unpack("i", struct.pack("f", terms.scale))
    return Sum(side(src), side(dst), *maps, *sizes, scale, *own)


class RowReduce:
    """Sums with TMA, on SM90 and later. It keeps far more bytes in flight than registers could."""

    def __init__(self, native: ModuleType, limits: DeviceLimits, draws: Tensor) -> None:
        self._kernel = NativeKernel(native.RowReduce(limits.sms, limits.use_pdl), limits)
        # Under `num_sms` a sum is bound by its SMs, which are equal, and draws slow it by 1 to 7%.
        self._draws = None if limits.sm_limited else draws

    @staticmethod
    def takes(src: Rows, dst: Rows, fan: int, terms: Terms) -> bool:
        plain = src.data.dtype == dst.data.dtype and src.data.dtype in DTYPES and not terms.biases
        fits = fan <= _MOST_TERMS and row_bytes(src.data) >= _SHORTEST_ROW
        aligned = all(rows.scales is None and is_aligned(rows.data) for rows in (src, dst))
        return plain and fits and aligned

    def __call__(self, src: Rows, dst: Rows, span: Span, fan: int, terms: Terms) -> None:
        issue(self._kernel, sum_of(src, dst, span, fan, terms)._replace(draws=self._draws))
