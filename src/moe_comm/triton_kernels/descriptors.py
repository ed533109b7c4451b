"""TMA descriptors as kernels' operands. Unlike Triton's, these may hold symbolic values."""

from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from moe_comm.utils.symbolic import divisor_of

_KINDS = torch.float16, torch.bfloat16, torch.float8_e4m3fn  # As in launch_plan.cpp.


class Descriptor(NamedTuple):
    """It must be an operand of its own, and not within a tuple. Strides are in elements."""

    base: Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]
    for_gluon: bool = False  # Whose blocks' rows have 32, 64 or a multiple of 128 bytes.

    @staticmethod
    def ragged(rows: Tensor, block: tuple[int, int]) -> "Descriptor":
        """For Gluon and `to_ragged_indices`. Past an expert's rows it reads 0 and skips writes."""
        shape, strides, box = _ragged(rows.shape[-1], block)
        return Descriptor(rows, shape, strides, box, True)

    @staticmethod
    def of_e4m3(code: Tensor, rows: int, width: int) -> "Descriptor":
        """Contiguous bytes as a matrix, in blocks of 128 by 128, for a Gluon kernel."""
        return Descriptor(
            code.view(torch.float8_e4m3fn), (rows, width), (width, 1), (128, 128), True
        )

    @staticmethod
    def of_results(out: Tensor | None) -> "Descriptor | None":
        """For `hopper_fp8` to write contiguous rows with. Bytes are e4m3."""
        if out is not None and out.itemsize == 1:
            out = out.view(torch.float8_e4m3fn)
        return None if out is None else Descriptor.ragged(out, (64, 128))

    def encoding(self, swizzle: int, box: list[int]) -> list[int]:
        """Its values for `launch_triton` (launch_plan.h). The compiler chose the arguments."""
        sizes = *self.shape[::-1], *(n * self.base.itemsize for n in self.strides[-2::-1])
        kind = _KINDS.index(self.base.dtype)
        return [len(self.shape), kind, swizzle, self.base.data_ptr(), *sizes, *box[::-1]]


@cache
def _ragged(width: int, block: tuple[int, int]) -> tuple[tuple[int, ...], ...]:
    # A launch plan that is being built allows no new tensor.
    like = SimpleNamespace(shape=(1, width), stride=(width, 1).__getitem__, data_ptr=int)
    like.dtype = torch.float16
    made = create_ragged_descriptor(like, [*block])
    return tuple(made.shape), tuple(made.strides), tuple(made.block_shape)


def is_aligned(tensor: Tensor, *strides: int) -> bool:
    """Whether its address and these strides are multiples of 16 bytes."""
    steps = divisor_of(tensor.data_ptr()), *(n * tensor.itemsize for n in strides)
    return not any(n % 16 for n in steps)


def can_describe(tensor: Tensor, *strides: int) -> bool:
    return tensor.dtype in _KINDS and is_aligned(tensor, *strides)


def _theirs(ours: Descriptor) -> Any:
    fields = ours.base, *map(list, (ours.shape, ours.strides, ours.block))
    if not ours.for_gluon:
        return TensorDescriptor(*fields)
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia import hopper

    swizzle = min(ours.block[-1] * ours.base.itemsize, 128)
    layout = NVMMASharedLayout(swizzle, 8 * ours.base.itemsize, len(ours.block))
    return hopper.TensorDescriptor(*fields, layout)


def for_triton(operands: tuple[object, ...]) -> tuple[Any, ...]:
    """Real operands, with Triton's descriptors in place of ours."""
    return tuple(_theirs(o) if type(o) is Descriptor else o for o in operands)
