"""The experts' grouped GEMMs behind one interface, and the choice of who computes them.

Rows are contiguous. `ends`, int32 `[L]`, says where each expert's rows end. Those after the last
are neither read nor written. Weights are `[L, in, out]`, with any strides. A `window`, int32 `[2]`,
has the first row to compute and the end. An operand with `sources`, int32 `[rows]`, is gathered:
its row r is stored as row `sources[r]`. That is only for where `prefers_torch` is false.
Where `hands_over` holds, `gated` and a `product` right after it may share `written`, int64 `[L]`.
The second then starts on each expert as soon as the first has finished that one.
"""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_comm.formats.config import MAX_ROWS
from moe_comm.formats.experts import FEW_ROWS, MANY_ROWS, SOME_ROWS, Activated, Activation
from moe_comm.transports.kernels import Kernels, kernels_for
from moe_comm.utils.device import DeviceLimits, capturing

# On other GPUs, and for other dtypes than bfloat16, PyTorch's is a loop that waits on the host.
_ONE_KERNEL = 90, 100, 103
_MOST_GROUPS = 1023  # That PyTorch's takes.
_ROWS_EACH = FEW_ROWS, SOME_ROWS, MANY_ROWS, MAX_ROWS


@dataclass(frozen=True, eq=False)
class ExpertGemm:
    """Uses moe_comm's kernels. Each method writes to `out`. Equal GEMMs are one object.

    Attributes:
        rows_each: A bound on an expert's mean number of rows, by which tiles are chosen.
    """

    has_launch_plans: ClassVar = True
    kernels: Kernels
    limits: DeviceLimits
    rows_each: int

    def product(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        ends: Tensor,
        out: Tensor,
        window: Tensor | None = None,
        sources: Tensor | None = None,
        written: Tensor | None = None,
    ) -> None:
        """`x` times its expert's `weight`, plus a contiguous `[L, out]`."""
        where = ends, self.rows_each, window, self.limits, sources, written
        self.kernels.grouped_gemm(x, weight, bias, out, None, *where)

    @property
    def hands_over(self) -> bool:
        return self.rows_each <= SOME_ROWS

    def fuses(self, weight: Tensor, activation: Activation) -> bool:
        """Whether `gated` applies the activation in the GEMM, and so needs no `pre_activation`."""
        # TMA cannot take one tile from two distant parts of the weights' rows.
        return weight.stride(2) != 1 or activation.interleaved or self.rows_each <= MANY_ROWS

    def gated(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        ends: Tensor,
        pre_activation: Tensor | None,
        activated: Activated,
        window: Tensor | None = None,
        sources: Tensor | None = None,
        written: Tensor | None = None,
    ) -> None:
        """Writes the activation of `product`, and the product itself if there is a place for it."""
        if pre_activation is None or self.fuses(weight, activated.activation):
            where = ends, self.rows_each, window, self.limits, sources, written
            self.kernels.grouped_gemm(x, weight, bias, pre_activation, activated, *where)
        else:
            self.product(x, weight, bias, ends, pre_activation, window, sources)
            activation, out, _ = activated
            self.kernels.activate(pre_activation, out, ends, activation, window, self.limits)

    def weight_grad(
        self,
        left: Tensor,
        right: Tensor,
        ends: Tensor,
        out: Tensor,
        first_slot: int = 0,
        most_rounds: int = 1,
        sources: tuple[Tensor | None, Tensor | None] = (None, None),
    ) -> None:
        """For each expert, its rows of `left`, transposed, times its rows of `right`.

        Here `ends` has a row for each round. `most_rounds` is a power of two that bounds those.
        `out` has the experts from `first_slot` on.
        """
        self.kernels.weight_grad(
            left, right, ends, out, first_slot, self.rows_each, most_rounds, self.limits, sources
        )


def _is_aligned(matrix: Tensor) -> bool:
    """Whether PyTorch's takes it: by rows or by columns, which start at multiples of 16 bytes."""
    *between, one, other = matrix.stride()
    steps = (step * matrix.itemsize for step in (*between, max(one, other)))
    return min(one, other) == 1 and not any(n % 16 for n in (matrix.data_ptr(), *steps))


def _grouped_mm_into(out: Tensor, left: Tensor, right: Tensor, ends: Tensor) -> None:
    """PyTorch's has no `out`. So ours gives up its memory, and takes over the result's."""
    out.data = out.new_empty(0)
    out.data = F.grouped_mm(left, right, offs=ends)


class TorchGemm(ExpertGemm):
    """Uses `torch.nn.functional.grouped_mm` where that takes the operands. It has no waves."""

    has_launch_plans: ClassVar = False

    def product(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        ends: Tensor,
        out: Tensor,
        window: Tensor | None = None,
        sources: Tensor | None = None,
        written: Tensor | None = None,
    ) -> None:
        assert sources is written is None
        if bias is None and out.dtype == x.dtype and all(map(_is_aligned, (x, weight, out))):
            _grouped_mm_into(out, x, weight, ends)
        else:
            super().product(x, weight, bias, ends, out)

    def fuses(self, weight: Tensor, activation: Activation) -> bool:
        return False

    def weight_grad(
        self,
        left: Tensor,
        right: Tensor,
        ends: Tensor,
        out: Tensor,
        first_slot: int = 0,
        most_rounds: int = 1,
        sources: tuple[Tensor | None, Tensor | None] = (None, None),
    ) -> None:
        assert sources[0] is sources[1] is None
        if left.shape[1] == 1 or not all(map(_is_aligned, (left, right))):
            return super().weight_grad(left, right, ends, out)
        _grouped_mm_into(out, left.T, right, ends := ends[0, : len(out)])
        if self.limits.arch != 90:  # Only there is it known to write zeros for an empty expert.
            out.masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], 0)


@cache
def _gemm(
    kind: type[ExpertGemm], device: torch.device, rows_each: int, reserved: int, shared: bool
) -> ExpertGemm:
    limits = DeviceLimits.of(device)._replace(reserved=reserved, shared=shared)
    return kind(kernels_for(device), limits, rows_each)


def prefers_torch(arch: int, itemsize: int) -> bool:
    """Whether PyTorch's suit large batches. For 16-bit ones on Hopper, ours are no slower."""
    return bool(arch) and not (arch == 90 and itemsize == 2)


def choose_gemm(
    dtype: torch.dtype,
    device: torch.device,
    experts: int,
    rows: int,
    shared: bool = False,
    reserved: int | None = None,
) -> ExpertGemm:
    """The GEMM for at most so many rows.

    `shared` is as in `DeviceLimits`. With waves, `reserved` is the number of SMs that it leaves
    to transfers, which PyTorch's cannot.
    """
    each = rows // max(experts, 1)
    rows_each = _ROWS_EACH[bisect_left(_ROWS_EACH, each)]
    arch, kind = DeviceLimits.of(device).arch, ExpertGemm
    large = rows_each > MANY_ROWS and experts <= _MOST_GROUPS and reserved is None
    if large and prefers_torch(arch, dtype.itemsize):
        one_kernel = dtype == torch.bfloat16 and arch in _ONE_KERNEL
        kind = TorchGemm if one_kernel or not capturing(device) else kind
    return _gemm(kind, device, rows_each, reserved or 0, shared)
