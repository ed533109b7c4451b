"""The `permute` and `reduce` stages as CUDA kernels, made for transfers between GPUs (nvlink.h)."""

import struct
from types import ModuleType

from torch import Tensor

from moe_comm.rows import Rows, Span, Terms, grouping
from moe_comm.shape import DTYPES, Target
from moe_comm.tape import Launch, RowCount, issue


def _plane(tensor: Tensor | None) -> tuple[int, ...]:
    if tensor is None:
        return 0, 0, 0, 0, 0
    size, strides = tensor.itemsize, tensor.stride()
    group_rows, group_stride = grouping(tensor) or (0, 0)
    return (
        tensor.data_ptr(),
        strides[-2] * size,
        strides[-1] * size,
        group_stride * size,
        group_rows,
    )


def _addresses(*maps: Tensor | None) -> list[int]:
    return [0 if m is None else m.data_ptr() for m in maps]


def _side(rows: Rows) -> tuple[int, ...]:
    return *_plane(rows.data), *_plane(rows.scales), *_addresses(*rows[2:5])


def _bounds(span: Span) -> int:
    return 0 if span.bounds is None else span.bounds.data_ptr() + 4 * span.round


_SIDES = [side + at for side in (0, 13) for at in (0, 5, 10, 11, 12)]  # Their planes and maps.
_MOVE_POINTERS, _SUM_POINTERS = (*_SIDES, 31), (*_SIDES, *range(26, 32), 37)

_SHORTEST_ROW = 1024  # Bytes. Triton takes many shorter rows at a time.
_MOST_TERMS = 32


class Mover:
    """Rows must be contiguous within themselves, and spans must have bounds."""

    def __init__(
        self, native: ModuleType, target: Target, zeros: Tensor, bulk: bool = True
    ) -> None:
        self._native = native.Mover(target.sms, target.chained, bulk)
        self._target, self._zeros = target, zeros

    def __call__(self, src: Rows, dst: Rows, span: Span, fan: int, own_peer: int = -1) -> None:
        assert span.bounds is not None
        scales = (0, 0) if src.scales is None else (src.scales.shape[-1], src.scales.itemsize)
        sizes = src.data.shape[-1] * src.data.itemsize, *scales, fan, span.most
        values = *_side(src), *_side(dst), *sizes, _bounds(span), self._zeros.data_ptr(), own_peer
        issue(Launch(self._native, values, _MOVE_POINTERS), self._target)


def _in_vectors(rows: Rows) -> bool:
    data, size = rows.data, rows.data.itemsize
    steps = data.data_ptr(), data.shape[-1] * size, *(step * size for step in data.stride()[:-1])
    return rows.scales is None and data.stride(-1) == 1 and not any(step % 16 for step in steps)


class Adder:
    """For SM90 and later. On few SMs it keeps far more bytes in flight than registers could."""

    def __init__(self, native: ModuleType, target: Target) -> None:
        self._native, self._target = native.Adder(target.sms, target.chained), target

    @staticmethod
    def takes(src: Rows, dst: Rows, fan: int, terms: Terms) -> bool:
        data = src.data
        plain = data.dtype == dst.data.dtype and data.dtype in DTYPES and not terms.biases
        fits = fan <= _MOST_TERMS and data.shape[-1] * data.itemsize >= _SHORTEST_ROW
        return plain and fits and _in_vectors(src) and _in_vectors(dst)

    def __call__(self, src: Rows, dst: Rows, span: Span, fan: int, terms: Terms) -> None:
        own: tuple[int, ...] = 0, 0, -1, src.data.shape[0]
        if terms.own is not None:
            rank, rows = terms.own
            own = *_plane(rows)[:2], rank, RowCount(rows.shape[0])
        maps = *_addresses(src.map_table), _bounds(span), *_addresses(*terms[:4])
        sizes = DTYPES.index(src.data.dtype), src.data.shape[-1] * src.data.itemsize, fan, span.most
        scale = struct.unpack("i", struct.pack("f", terms.scale))
        if span.most:
            values = *_side(src), *_side(dst), *maps, *sizes, *scale, *own
            issue(Launch(self._native, values, _SUM_POINTERS), self._target)
