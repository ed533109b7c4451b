"""Chooses between our grouped GEMM and PyTorch's. Neither choice waits on the host."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_comm.formats.experts import Activated, Activation
from moe_comm.transports.context import kernels_for
from moe_comm.utils.device import DeviceLimits

_ONE_KERNEL = 90, 100, 103  # Elsewhere, and for other dtypes than bfloat16, PyTorch's is a loop.
_MANY_ROWS = 96  # For each expert.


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

    def suits_pytorch(self, x: Tensor) -> bool:
        large = self._each > _MANY_ROWS and x.dtype == torch.bfloat16 and not self.shares_gpu
        return large and DeviceLimits.of(x.device).arch in _ONE_KERNEL

    def _ours(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, *outs: Tensor | Activated | None
    ) -> None:
        if self.ends.shape[0]:
            given = x, weight, bias if bias is None else bias.contiguous(), *outs, self.ends
            kernels_for(x.device).grouped_gemm(*given, self._each, DeviceLimits.of(x.device))

    def product(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Contiguous `[rows, in]` times `[L, in, out]`, plus `[L, out]`."""
        if bias is dtype is None and weight.shape[0] and self.suits_pytorch(x):
            return F.grouped_mm(x, weight, offs=self.ends)
        out = x.new_empty(x.shape[0], weight.shape[2], dtype=dtype)
        self._ours(x, weight, bias, out, None)
        return out

    def gated_product(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, form: Activation, keep: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The activation of `product`, and with `keep` the product too."""
        out = x.new_empty(x.shape[0], weight.shape[2] // 2)
        if bias is None and weight.shape[0] and self.suits_pytorch(x):
            both = F.grouped_mm(x, weight, offs=self.ends)
            kernels_for(x.device).activate(both, out, self.ends, form, DeviceLimits.of(x.device))
            return out, both if keep else None
        kept = x.new_empty(x.shape[0], weight.shape[2]) if keep else None
        self._ours(x, weight, bias, kept, Activated(form, out))
        return out, kept


def outer(batches: list[Rows], lefts: list[Tensor], rights: list[Tensor]) -> Tensor:
    """For each expert, its rows of `lefts`, transposed, times its rows of `rights`, summed."""
    rows, left, right, limits = batches[0], lefts[0], rights[0], DeviceLimits.of(lefts[0].device)
    size = rows.ends.shape[0], left.shape[1], right.shape[1]
    # Only on Hopper is PyTorch's kernel known to write zeros for an expert with no rows.
    if len(batches) == 1 and min(size) > 1 and limits.arch == 90 and rows.suits_pytorch(left):
        return F.grouped_mm(left.T, right, offs=rows.ends)
    parts = zip(lefts, rights, (batch.ends for batch in batches), strict=True)
    kernels_for(left.device).grouped_outer(tuple(parts), out := left.new_empty(size), limits)
    return out
