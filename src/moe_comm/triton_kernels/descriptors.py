"""TMA descriptors as kernels' operands. Unlike Triton's, these may hold symbolic values."""

from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from moe_comm.utils.symbolic import divisor_of


class Descriptor(NamedTuple):
    """It must be an operand of its own, and not within a tuple. Strides are in elements."""

    base: Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]

    @staticmethod
    def ragged(rows: Tensor, block: tuple[int, int]) -> "Descriptor":
        """For Triton's `load_ragged`, which reads zeros beyond one expert's contiguous rows."""
        return Descriptor(rows, *_ragged(rows.shape[1], block))

    def encoding(self, swizzle: int, box: list[int]) -> list[int]:
        """Its values for `launch_triton` (launch_plan.h). The compiler chose the arguments."""
        sizes = *self.shape[::-1], *(n * self.base.itemsize for n in self.strides[-2::-1])
        kind = self.base.dtype == torch.bfloat16
        return [len(self.shape), kind, swizzle, self.base.data_ptr(), *sizes, *box[::-1]]


@cache
def _ragged(width: int, block: tuple[int, int]) -> tuple[tuple[int, ...], ...]:
    # A launch plan that is being built allows no new tensor.
    like = SimpleNamespace(shape=(1, width), stride=(width, 1).__getitem__, data_ptr=int)
    like.dtype = torch.float16
    made = create_ragged_descriptor(like, [*block])
    return tuple(made.shape), tuple(made.strides), tuple(made.block_shape)


def can_describe(tensor: Tensor, *strides: int) -> bool:
    """Whether it has 16-bit elements, and its address and these strides are aligned for TMA."""
    aligned = not divisor_of(tensor.data_ptr()) % 16 and not any(n % 8 for n in strides)
    return aligned and tensor.itemsize == 2


def for_triton(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """Real operands, with Triton's descriptors in place of ours."""
    return tuple(
        TensorDescriptor(o.base, *map(list, o[1:])) if type(o) is Descriptor else o
        for o in operands
    )
