"""The counts of DeepEP's `get_dispatch_layout`. Integer sums do not depend on their order."""

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.formats.config import ceil_div, power_of_two
from moe_comm.triton_kernels.addressing import Plane, plane
from moe_comm.triton_kernels.ids import targets
from moe_comm.triton_kernels.launch import checked, launch, pdl_wait
from moe_comm.utils.device import DeviceLimits

_WARPS = 16
_SLOTS, _MOST_TOKENS = 2048, 256  # In a step.


@triton.jit(do_not_specialize=["tokens"])
def _dispatch_layout(
    ids: Plane,
    in_rank: tl.tensor,
    per_rank: tl.tensor,
    per_expert: tl.tensor,
    tokens: tl.tensor,
    E: tl.constexpr,
    R: tl.constexpr,
    RANKS: tl.constexpr,
    K: tl.constexpr,
    KP: tl.constexpr,
    B: tl.constexpr,
    BINS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """RANKS of a token's ranks, up to 32, are gathered as the bits of one word."""
    pdl_wait(USE_PDL)
    slot, bit = tl.arange(0, KP)[None, :], tl.arange(0, RANKS)
    counts = tl.zeros((BINS,), tl.int32)
    for first in range(tl.program_id(0) * B, tokens, tl.num_programs(0) * B):
        token = (first + tl.arange(0, B))[:, None]
        expert, rank = targets(ids, token, slot, (token < tokens) & (slot < K), E, R)
        counts += tl.histogram(tl.ravel(expert), BINS, tl.ravel(expert < E))
        for low in range(0, R, RANKS):
            bits = tl.where((rank >= low) & (rank < low + RANKS), 1 << rank % RANKS, 0)
            goes = tl.reduce_or(bits, 1)[:, None] >> bit[None, :] & 1
            cells = in_rank + token.to(tl.int64) * R + low + bit[None, :]
            tl.store(cells, goes, (token < tokens) & (low + bit < R)[None, :])
            tl.atomic_add(per_rank + low + bit, tl.sum(goes, 0), low + bit < R, sem="relaxed")
    tl.atomic_add(per_expert + tl.arange(0, BINS), counts, counts > 0, sem="relaxed")


@checked
def dispatch_layout(
    ids: Tensor, in_rank: Tensor, per_rank: Tensor, per_expert: Tensor, limits: DeviceLimits
) -> None:
    """Marks the ranks that each token goes to, in uint8 `[T, R]`, and adds to the two counts."""
    (tokens, top_k), ranks = ids.shape, per_rank.shape[0]
    slots = power_of_two(top_k)
    step = min(_SLOTS // slots, _MOST_TOKENS)
    experts = per_expert.shape[0]
    sizes = experts, ranks, min(power_of_two(ranks), 32), top_k, slots, step
    constants = *sizes, max(power_of_two(experts), 32)
    operands = plane(ids), in_rank, per_rank, per_expert
    launch(_dispatch_layout, limits, ceil_div(tokens, step), _WARPS, operands, (tokens,), constants)
