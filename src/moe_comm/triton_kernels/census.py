"""The counts of DeepEP's `get_dispatch_layout`. Integer sums do not depend on their order."""

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.shape import Target, ceil_div, power_of_two
from moe_comm.triton_kernels.addressing import Plane, plane
from moe_comm.triton_kernels.ids import targets
from moe_comm.triton_kernels.launch import launch, take_turn

_WARPS = 16
_CELLS = 4096  # In a step: tokens times ranks.


@triton.jit(do_not_specialize=["tokens"])
def _census(
    ids: Plane,
    in_rank: tl.tensor,
    per_rank: tl.tensor,
    per_expert: tl.tensor,
    tokens: tl.tensor,
    E: tl.constexpr,
    R: tl.constexpr,
    RP: tl.constexpr,
    K: tl.constexpr,
    B: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    take_turn(CHAINED)
    every = tl.arange(0, RP)
    for first in range(tl.program_id(0) * B, tokens, tl.num_programs(0) * B):
        token = first + tl.arange(0, B)
        visits = tl.zeros((B, RP), tl.int32)
        for slot in tl.range(K, loop_unroll_factor=8):
            expert, rank = targets(ids, token, token * 0 + slot, token < tokens, E, R)
            tl.atomic_add(per_expert + expert, 1, expert < E, sem="relaxed")
            visits |= (rank[:, None] == every[None, :]).to(tl.int32)
        cells = in_rank + token.to(tl.int64)[:, None] * R + every[None, :]
        tl.store(cells, visits, (token < tokens)[:, None] & (every < R)[None, :])
        tl.atomic_add(per_rank + every, tl.sum(visits, 0), every < R, sem="relaxed")


def census(
    ids: Tensor, in_rank: Tensor, per_rank: Tensor, per_expert: Tensor, target: Target
) -> None:
    """Marks the ranks that each token visits in uint8 `[T, R]`, and adds to the two counts."""
    (tokens, top_k), ranks = ids.shape, per_rank.shape[0]
    step = min(_CELLS // power_of_two(ranks), 32 * _WARPS)
    constants = per_expert.shape[0], ranks, power_of_two(ranks), top_k, step
    operands = plane(ids), in_rank, per_rank, per_expert
    launch(_census, target, ceil_div(tokens, step), _WARPS, operands, (tokens,), constants)
