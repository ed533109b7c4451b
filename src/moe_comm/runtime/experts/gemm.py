"""Chooses between our grouped GEMMs and PyTorch's.

Large batches go to PyTorch's, except where ours have been measured and are faster.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_comm.formats.experts import Activated, Activation
from moe_comm.transports.context import kernels_for
from moe_comm.utils.device import DeviceLimits, allocator, capturing

# Elsewhere, and for other dtypes than bfloat16, PyTorch's is a loop that waits on the host.
_ONE_KERNEL = 90, 100, 103
_MANY_ROWS = 96  # For each expert.
_MOST_GROUPS = 1023  # That PyTorch's takes.


def _new(like: Tensor, width: int, dtype: torch.dtype | None = None) -> Tensor:
    """With as many rows as `like`."""
    return allocator(like.device)((like.shape[0], width), (width, 1), dtype or like.dtype)


def _is_aligned(matrix: Tensor) -> bool:
    """Whether PyTorch's takes it: by rows or by columns, which start at multiples of 16 bytes."""
    *between, one, other = matrix.stride()
    steps = (step * matrix.itemsize for step in (*between, max(one, other)))
    return min(one, other) == 1 and not any(n % 16 for n in (matrix.data_ptr(), *steps))


class Rows(NamedTuple):
    """Where the experts' rows end in a batch. Those after the last are neither read nor written.

    Attributes:
        ends: int32 `[L]`.
        most: A bound on the rows in use, by which kernels are chosen.
        shares_gpu: Whether communication runs beside the GEMMs. PyTorch's would keep it off the
            SMs, since its blocks stay until the whole GEMM is done.
    """

    ends: Tensor
    most: int
    shares_gpu: bool = False

    @property
    def _each(self) -> int:
        return self.most // max(self.ends.shape[0], 1)

    def suits_pytorch(self, x: Tensor, other: Tensor, for_weights: bool = False) -> bool:
        """For the product of these two. `for_weights` asks about `outer`."""
        arch, experts = DeviceLimits.of(x.device).arch, self.ends.shape[0]
        if (
            not (arch and 0 < experts <= _MOST_GROUPS)
            or self._each <= _MANY_ROWS
            or self.shares_gpu
        ):
            return False
        if arch == 90 and x.itemsize == 2:
            suits = for_weights and x.dtype == torch.bfloat16
        else:
            suits = (x.dtype == torch.bfloat16 and arch in _ONE_KERNEL) or not capturing(x.device)
        return suits and _is_aligned(x) and _is_aligned(other)

    def _ours(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, *outs: Tensor | Activated | None
    ) -> None:
        if self.ends.shape[0]:
            given: Any = x, weight, bias if bias is None else bias.contiguous(), *outs, self.ends
            given += self._each, self.shares_gpu
            kernels_for(x.device).grouped_gemm(*given, DeviceLimits.of(x.device))

    def product(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Contiguous `[rows, in]` times `[L, in, out]`, plus `[L, out]`."""
        if bias is dtype is None and self.suits_pytorch(x, weight):
            return F.grouped_mm(x, weight, offs=self.ends)
        out = _new(x, weight.shape[2], dtype)
        self._ours(x, weight, bias, out, None)
        return out

    def gated_product(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, form: Activation, keep: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The activation of `product`, and with `keep` the product too."""
        out = _new(x, weight.shape[2] // 2)
        # TMA cannot take one tile from two distant parts of the weights' rows.
        apart = weight.stride(2) == 1 and not form.interleaved and self._each > _MANY_ROWS
        if self.ends.shape[0] and (apart or (bias is None and self.suits_pytorch(x, weight))):
            both = self.product(x, weight, bias)
            kernels_for(x.device).activate(both, out, self.ends, form, DeviceLimits.of(x.device))
            return out, both if keep else None
        kept = _new(x, weight.shape[2]) if keep else None
        self._ours(x, weight, bias, kept, Activated(form, out))
        return out, kept


def outer(batches: list[Rows], lefts: list[Tensor], rights: list[Tensor]) -> Tensor:
    """For each expert, its rows of `lefts`, transposed, times its rows of `rights`, summed."""
    rows, left, right, limits = batches[0], lefts[0], rights[0], DeviceLimits.of(lefts[0].device)
    size = rows.ends.shape[0], left.shape[1], right.shape[1]
    if len(batches) == 1 and size[1] > 1 and rows.suits_pytorch(left, right, True):
        out, ends = F.grouped_mm(left.T, right, offs=rows.ends), rows.ends
        if limits.arch != 90:  # Only there is it known to write zeros for an expert with no rows.
            out.masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], 0)
        return out
    parts = zip(lefts, rights, (batch.ends for batch in batches), strict=True)
    kernels_for(left.device).grouped_outer(tuple(parts), out := left.new_empty(size), limits)
    return out
