"""The `permute` stage as a CUDA kernel made for transfers between GPUs (nvlink.h)."""

from types import ModuleType

from torch import Tensor

from moe_comm.rows import Rows, Span, grouping
from moe_comm.shape import Target
from moe_comm.tape import Launch, issue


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


def _side(rows: Rows) -> tuple[int, ...]:
    maps = (0 if m is None else m.data_ptr() for m in (rows.row_map, rows.table, rows.peers))
    return *_plane(rows.data), *_plane(rows.scales), *maps


# The planes and maps of each side, and the bounds.
_POINTERS = *(side + at for side in (0, 13) for at in (0, 5, 10, 11, 12)), 31


class Mover:
    """Rows must be contiguous within themselves, and spans must have bounds."""

    def __init__(
        self, native: ModuleType, target: Target, zeros: Tensor, bulk: bool = True
    ) -> None:
        self._native = native.Mover(target.sms, target.chained, bulk)
        self._target, self._zeros = target, zeros

    def __call__(self, src: Rows, dst: Rows, span: Span, fan: int) -> None:
        assert span.bounds is not None
        scales = (0, 0) if src.scales is None else (src.scales.shape[-1], src.scales.itemsize)
        sizes = src.data.shape[-1] * src.data.itemsize, *scales, fan, span.most
        ends = span.bounds.data_ptr() + 4 * span.round, self._zeros.data_ptr()
        values = *_side(src), *_side(dst), *sizes, *ends
        issue(Launch(self._native, values, _POINTERS), self._target)
