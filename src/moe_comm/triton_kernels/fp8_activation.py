"""The activation's backward pass together with the casts of its results, for FP8 training."""

import triton
import triton.language as tl
from torch import Tensor

from moe_comm.formats.config import ceil_div, power_of_two
from moe_comm.formats.experts import Activation, GradientCasts, RowWeights
from moe_comm.formats.quant import GROUP
from moe_comm.triton_kernels.activation import my_rows, store_dots
from moe_comm.triton_kernels.launch import checked, launch, pdl_wait
from moe_comm.utils.device import DeviceLimits

_ROWS = 128  # Of a unit of `_sum_dots`.


@triton.jit(do_not_specialize=["tokens"])
def _sum_dots(
    dots: tl.tensor,
    routing: RowWeights,
    more: tl.tensor,
    ends: tl.tensor,
    window: tl.tensor,
    tokens: tl.tensor,
    K: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    TERMS: tl.constexpr,
    TERMS_POW2: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    begin, end = my_rows(ends, window, EXPERTS, ROWS)
    cols = tl.arange(0, TERMS_POW2)[None, :]
    for start in range(begin, end, tl.num_programs(0) * ROWS):
        rows = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        terms = tl.load(dots + rows * TERMS + cols, (rows < end) & (cols < TERMS), other=0)
        store_dots(terms, routing, more, rows, rows < end, tokens.to(tl.int64) * K)


@checked
def activate_backward_fp8(
    pre_activation: Tensor,
    grads: Tensor,
    out: GradientCasts,
    routing: RowWeights,
    more: Tensor | None,
    ends: Tensor,
    most_rounds: int,
    scale: float,
    form: Activation,
    window: Tensor | None,
    limits: DeviceLimits,
) -> None:
    """`activate_backward`, and then `quantize` and `quantize_columns`. It leaves `grads` as it is.

    It needs Hopper, 16-bit rows, a multiple of 128 as the width, and a gate that is not
    interleaved. Several rounds need a `window`. That must begin and end with blocks of `Columns`.
    """
    from moe_comm.triton_kernels.hopper_activation import REGISTERS, cast_gradients
    from moe_comm.triton_kernels.hopper_casts import BATCH_WARPS

    (rows, width), (rounds, slots) = grads.shape, ends.shape
    given = pre_activation, grads, out, routing.weights, ends, window
    constants = width, slots, most_rounds, power_of_two(slots) * most_rounds, scale, *form[:3]
    units = out.activated.data.shape[0] * (terms := width // GROUP)
    launch(cast_gradients, limits, units, BATCH_WARPS, given, (rounds,), constants, 1, REGISTERS)
    tokens, top_k = routing.grads.shape
    sums, sizes = (out.dots, routing, more, ends, window), (_ROWS, terms, power_of_two(terms))
    launch(_sum_dots, limits, ceil_div(rows, _ROWS), 4, sums, (tokens,), (top_k, slots, *sizes))
