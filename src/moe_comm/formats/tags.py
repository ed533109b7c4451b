"""A message's *tag* says what call it belongs to, so that ranks notice when their calls differ."""

import zlib
from functools import cache
from typing import get_args

from moe_comm.formats.config import EPConfig
from moe_comm.formats.rows import RowFormat
from moe_comm.plan import Layout

BITS = 24  # In a flag (flags.cuh). The highest is the alarm of rdma.cu.
FATAL_ON_TIMEOUT = 1 << 22  # The call cannot go on without a rank that it loses.
# Beside the tag, and not compared: the plan that the message follows has left out rows.
OVERFLOWED = 1 << BITS
COUNT_SHIFT = BITS + 1  # Where a flag's count of messages begins.

# The lowest two bits are the layout. Above these comes a checksum of the sizes and types.
FIXED, WEIGHTED, REUSED, QUANTISED, ZERO_COPY, BY_SLOT, COMBINE = (1 << bit for bit in range(2, 9))
BACKWARD = WEIGHTED  # In a message that follows a plan, which never has weights.
CHECKSUM_STEP = 1 << 9
_LABEL_STEP = 2531  # Keeps a difference in labels from cancelling a small one in serial numbers.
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


def along_plan(tag: int, serial: int, label: int = 0) -> int:
    """Adds a plan's serial number and a call's `label` to the checksum, modulo its size.

    Both may be symbolic.
    """
    number = label // 2
    total = (tag & CHECKSUM) // CHECKSUM_STEP + serial + number * _LABEL_STEP
    backward = (label - 2 * number) * BACKWARD if tag & (REUSED | COMBINE) else 0
    return (tag & ~CHECKSUM) + backward + (total - total // SERIALS * SERIALS) * CHECKSUM_STEP


def label(number: int, backward: bool) -> int:
    """A label tells apart calls that have the same options, but different places in a program."""
    return 2 * number + backward


def is_backward(tag: int) -> bool:
    return bool(tag & (REUSED | COMBINE) and tag & BACKWARD)


def mismatch(rank: int, mine: int, peer: int, theirs: int) -> str:
    """The text of the error."""
    if is_backward(mine) or is_backward(theirs):
        if is_backward(mine) and is_backward(theirs):
            what = f"ranks {peer} and {rank} are in different backward passes"
        else:
            one, other = (rank, peer) if is_backward(mine) else (peer, rank)
            what = f"rank {one} is in a backward pass, but rank {other} is not"
        return (
            f"{what}. Every rank must make the same calls, and the same inputs must require a "
            "gradient on all of them. On a rank with no tokens too, call requires_grad_()."
        )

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
            what += ", or passed another global_scale" * bool(mine & QUANTISED)
            what += ", or passed another first_row" * bool(mine & ZERO_COPY)
            what += ", or has not called wait() on the same combines"
        what += ", or compiled a checkpointed function differently"
    return f"{what}. Every rank must make the same calls with the same options."
