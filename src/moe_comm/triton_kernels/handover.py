"""Lets a small batch's second GEMM start on an expert while the first still works on others.

Both are bound by reading the weights, so the first one's last blocks would leave the memory idle.
They share `written`, int64 `[L]`, in which the first counts the cells of each expert's activation.
Under PDL the second is launched once all of the first's blocks run, so it waits only for those.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from moe_comm.triton_kernels.gemm_parts import expert_rows
from moe_comm.triton_kernels.launch import pdl_finish, pdl_wait, pdl_wait_alone

_POLLS = tl.constexpr(64)  # After so many, a block waits for the whole of the first GEMM.


@triton.jit
def begin(
    written: tl.tensor,
    ends: tl.tensor,
    window: tl.tensor,
    numbers: tl.tensor,
    EXPERTS: tl.constexpr,
    FIRST: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> tl.tuple:
    """Takes the place of `pdl_wait`, and returns `expert_rows`.

    A count that comes before the zeros is lost. That only makes the second GEMM wait for longer.
    """
    if written is None:
        pdl_wait(USE_PDL)
    else:
        if FIRST:
            pdl_wait_alone(USE_PDL)
        if FIRST and tl.program_id(0) == 0:
            tl.store(written + numbers, 0, numbers < EXPERTS)
            tl.debug_barrier()
            pdl_wait(USE_PDL, True)  # Its fence publishes the zeros before the second GEMM loads.
        elif USE_PDL:
            gdc_launch_dependents()
    # With no wait, L1 may have an old copy.
    return expert_rows(ends, window, numbers, EXPERTS, "" if written is None or FIRST else ".cg")


@triton.jit
def before_tile(
    written: tl.tensor,
    rows: tl.tuple,
    expert: tl.tensor,
    DEPTH: tl.constexpr,
    FIRST: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The second GEMM waits for an expert's activation. `rows` is as for `find_tile`."""
    if written is not None and USE_PDL and not FIRST:
        numbers, starts, stops = rows
        cells = tl.sum(tl.where(numbers == expert, stops - starts, 0)).to(tl.int64) * DEPTH
        seen, polls = tl.atomic_add(written + expert, 0, sem="acquire"), 1
        while seen != cells and polls < _POLLS:
            seen, polls = tl.atomic_add(written + expert, 0, sem="acquire"), polls + 1
        if seen != cells:
            gdc_wait()


@triton.jit
def after_tile(
    written: tl.tensor,
    at: tl.tuple,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
) -> None:
    """The first GEMM counts a tile, of which the activation is half as wide."""
    if written is not None and FIRST:
        expert, first, stop, across = at
        cells = tl.minimum(stop - first, ROWS) * tl.minimum(WIDTH - across * COLS, COLS) // 2
        tl.debug_barrier()
        tl.atomic_add(written + expert, cells, sem="release")


@triton.jit
def end(written: tl.tensor, FIRST: tl.constexpr, USE_PDL: tl.constexpr) -> None:
    pdl_finish(USE_PDL, written is not None and not FIRST)
