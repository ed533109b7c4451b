"""A message's *tag* says what call it belongs to, so that ranks notice when their calls differ."""

import zlib
from functools import cache
from typing import get_args

from moe_comm.formats.config import EPConfig
from moe_comm.formats.rows import RowFormat
from moe_comm.plan import Layout

BITS = 24  # In a flag (flags.cuh). The highest is the alarm of rdma.cu.
FATAL_ON_TIMEOUT = 1 << 22  # The call cannot go on without a rank that it loses.

# The lowest two bits are the layout. Above these comes a checksum of the sizes and types.
FIXED, WEIGHTED, REUSED, QUANTISED, ZERO_COPY, BY_SLOT, COMBINE = (1 << bit for bit in range(2, 9))
CHECKSUM_STEP = 1 << 9
CHECKSUM, SERIALS = FATAL_ON_TIMEOUT - CHECKSUM_STEP, FATAL_ON_TIMEOUT // CHECKSUM_STEP

_WORDS = {
    FIXED: ("a row count learnt on the host", "a fixed row count"),
    WEIGHTED: ("no topk_weights", "topk_weights"),
    REUSED: ("no plan", "a plan"),
    QUANTISED: ("plain rows", "quantised rows"),
    ZERO_COPY: ("zero_copy=False", "zero_copy=True"),
    BY_SLOT: ("a sum from each rank", "a row for each slot"),
}


@cache
def tag(config: EPConfig, layout: Layout, form: RowFormat, details: object, traits: int) -> int:
    sizes = config.experts, config.top_k, config.round_size, config.fixed_rounds, form, details
    checksum = zlib.crc32(repr(sizes).encode()) & CHECKSUM
    quantised = QUANTISED * (form.scale_dtype is not None)
    return checksum | quantised | traits | get_args(Layout).index(layout)


def along_plan(tag: int, serial: int) -> int:
    """Adds a plan's serial number, which may be symbolic, to the checksum, modulo its size."""
    total = (tag & CHECKSUM) // CHECKSUM_STEP + serial
    return (tag & ~CHECKSUM) + (total - total // SERIALS * SERIALS) * CHECKSUM_STEP


def mismatch(rank: int, mine: int, peer: int, theirs: int) -> str:
    """The text of the error."""

    def differences(of: int) -> str:
        parts = [words[bool(of & bit)] for bit, words in _WORDS.items() if (mine ^ theirs) & bit]
        if (mine ^ theirs) & 3:
            parts.insert(0, f"layout={get_args(Layout)[of & 3]!r}")
        return " and ".join(parts)

    if (mine ^ theirs) & COMBINE:
        calls = ["dispatch", "combine"][:: 1 if mine & COMBINE else -1]
        what = f"rank {peer} called {calls[0]}, but rank {rank} called {calls[1]}"
    elif differences(mine):
        what = f"rank {peer} called with {differences(theirs)}, but rank {rank} with "
        what += differences(mine)
    else:
        what = f"rank {peer} sent rows of another width, dtype or kind of scale than rank {rank}"
        if mine & (COMBINE | REUSED):
            what += ", or used the plan of another dispatch"
        if not mine & COMBINE:
            what += ", or passed another first_row" * bool(mine & ZERO_COPY)
            what += ", or has not called wait() on the same combines"
    return f"{what}. Every rank must make the same calls with the same options."
