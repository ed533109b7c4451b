"""Applies the ids that DeepEP's low-latency combine is given to the slots of its dispatch."""

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.formats.config import EPConfig, ceil_div, power_of_two
from moe_comm.formats.maps import SendMaps
from moe_comm.triton_kernels.addressing import Plane, plane
from moe_comm.triton_kernels.ids import load_slots, record_id
from moe_comm.triton_kernels.launch import checked, launch, pdl_finish, pdl_wait
from moe_comm.utils.device import DeviceLimits

_PAIRS = 512  # Of slots, in a step.


@triton.jit(do_not_specialize=["tokens", "experts"])
def _match_slots(
    ids: Plane,
    weights: Plane,
    maps: SendMaps,
    out_ranks: tl.tensor,
    out_weights: tl.tensor,
    status: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    K: tl.constexpr,
    KP: tl.constexpr,
    B: tl.constexpr,
    SKIP_WAIT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL, SKIP_WAIT)
    # Axis 0 is the token, axis 1 a slot of the dispatch, and axis 2 a slot of the combine.
    old, new = tl.arange(0, KP)[None, :, None], tl.arange(0, KP)[None, None, :]
    for first in range(tl.program_id(0) * B, tokens, tl.num_programs(0) * B):
        token = (first + tl.arange(0, B)).to(tl.int64)[:, None, None]
        was, now = (token < tokens) & (old < K), (token < tokens) & (new < K)
        sent = tl.load(maps.slot_ids + token * K + old, was, other=experts)
        rank = tl.load(maps.slot_ranks + token * K + old, was)
        given = load_slots(ids, token, new, now)
        weight = load_slots(weights, token, new, now).to(tl.float32)
        same = (sent == given) & (sent < experts)
        order = tl.where(same, tl.where(old == new, -1, old), KP)
        best = tl.min(order, 1, keep_dims=True)
        takes = same & (order == best)
        used = tl.max(takes.to(tl.int32), 2, keep_dims=True) > 0
        tl.store(out_ranks + token * K + old, tl.where(used, rank, -1), was)
        total = tl.sum(tl.where(takes, weight, 0.0), 2, keep_dims=True)
        tl.store(out_weights + token * K + old, total, was)
        record_id(status, given, token * K + new, now & (given != -1) & (best == KP))
    pdl_finish(USE_PDL, SKIP_WAIT)


@checked
def match_slots(
    ids: Tensor,
    weights: Tensor,
    maps: SendMaps,
    out_ranks: Tensor,
    out_weights: Tensor,
    status: Tensor,
    config: EPConfig,
    limits: DeviceLimits,
    skip_wait: bool = False,
) -> None:
    """Writes `[T, K]` ranks and weights, to stand for those of the dispatch's slots.

    Each weight goes to a slot that was dispatched to its id: its own, or else the first. A slot
    that gets none has the rank -1. An id other than -1 that was not dispatched is a fault.
    """
    tokens, slots = ids.shape[0], power_of_two(config.top_k)
    step = max(_PAIRS // slots**2, 1)
    operands = plane(ids), plane(weights), maps, out_ranks, out_weights, status
    numbers, constants = (tokens, config.experts), (config.top_k, slots, step, skip_wait)
    launch(_match_slots, limits, ceil_div(tokens, step), 4, operands, numbers, constants)
