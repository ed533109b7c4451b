"""Compares the ranks' tags on the device, for the collective transport's calls with no sync."""

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.formats import status, tags
from moe_comm.formats.config import ceil_div
from moe_comm.triton_kernels.launch import checked, launch, pdl_wait
from moe_comm.utils.device import DeviceLimits

MISMATCH, TAG_BITS = tl.constexpr(status.MISMATCH), tl.constexpr(tags.BITS)
PEER_OVERFLOW = tl.constexpr(status.PEER_OVERFLOW)
BACKWARD_OVERFLOW = tl.constexpr(status.BACKWARD_OVERFLOW)
OVERFLOWED = tl.constexpr(tags.OVERFLOWED)
_RANKS = 128  # In a step.


@triton.jit(do_not_specialize=["ranks", "own", "backward"])
def _compare_tags(
    words: tl.tensor,
    stride: tl.tensor,
    status: tl.tensor,
    ranks: tl.tensor,
    own: tl.tensor,
    backward: tl.tensor,
    STEP: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    mine = tl.load(words + tl.cast(own, tl.int64) * stride) % OVERFLOWED
    for first in range(tl.program_id(0) * STEP, ranks, tl.num_programs(0) * STEP):
        rank = (first + tl.arange(0, STEP)).to(tl.int64)
        said = tl.load(words + rank * stride, rank < ranks, other=0)
        theirs = said % OVERFLOWED
        faults = ((rank + 1 << TAG_BITS) + theirs << TAG_BITS) + mine
        fault = tl.max(tl.where((rank < ranks) & (theirs != mine), faults, 0))
        tl.store(status + MISMATCH, fault, fault != 0)
        marked = tl.max(tl.where((rank != own) | (backward != 0), said, 0)) >= OVERFLOWED
        tl.store(status + tl.where(backward != 0, BACKWARD_OVERFLOW, PEER_OVERFLOW), 1, marked)


@checked
def compare_tags(
    words: Tensor, own: int, backward: bool, status: Tensor, limits: DeviceLimits
) -> None:
    """Records a mismatch if an entry of int32 `[R]`, which may be strided, differs from `own`'s.

    An entry may be marked `OVERFLOWED`, which is recorded as `status.overflow_word` says.
    """
    ranks, operands = words.shape[0], (words, words.stride(0), status)
    numbers = ranks, own, int(backward)
    launch(_compare_tags, limits, ceil_div(ranks, _RANKS), 1, operands, numbers, (_RANKS,))
