"""The sizes of a dispatcher, their limits, and which rank holds which expert.

The package's comments use: R ranks, E experts, L experts on this rank, T tokens on this rank,
M = max_tokens, K = top_k, H = hidden, and S = min(K, R), the most ranks that a token goes to.
Ranks form N nodes of G.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from moe_comm.utils.symbolic import minimum

MAX_RANKS = 2048
MAX_EXPERTS = 4096
MAX_TOP_K = 64
MAX_HIDDEN = 2**20
MAX_ALIGN = 2**16
MAX_ROWS = 2**30  # Row numbers are int32; byte offsets are int64.
DTYPES = (torch.bfloat16, torch.float16, torch.float32)

_DIRECT_IDS = 2048  # Up to so many, one kernel compares every id with every other.


def ceil_div(n: int, d: int) -> int:
    return (n + d - 1) // d


def round_up(n: int, multiple: int) -> int:
    return ceil_div(n, multiple) * multiple


def power_of_two(n: int) -> int:
    """The smallest power of two that is at least `n`, and at least 1."""
    return 1 << max(n - 1, 0).bit_length()


@dataclass(frozen=True)
class EPConfig:
    rank: int
    ranks: int
    experts: int
    hidden: int
    top_k: int
    max_tokens: int
    dtype: torch.dtype
    pipeline_depth: int = 1  # The rounds that are in flight together.
    round_groups: int = 1  # M tokens travel in this many groups of `pipeline_depth` rounds.
    # Two of DeepEP's conventions, for the adapter.
    shares_rows: bool = False  # A token's slots that name one expert have one row between them.
    by_last_slot: bool = False  # An owner adds ranks' sums in the order of each one's last slot.

    def first_expert(self, rank: int) -> int:
        """Experts sit in consecutive runs; the first E % R ranks hold one more than the rest."""
        return rank * (self.experts // self.ranks) + min(rank, self.experts % self.ranks)

    def first_experts(self) -> list[int]:
        """The first expert of each rank, and then E."""
        return [self.first_expert(rank) for rank in range(self.ranks + 1)]

    @cached_property
    def local_experts(self) -> int:
        return self.first_expert(self.rank + 1) - self.first_expert(self.rank)

    @cached_property
    def most_local_experts(self) -> int:
        return ceil_div(self.experts, self.ranks)

    @cached_property
    def fanout(self) -> int:
        return min(self.top_k, self.ranks)

    @cached_property
    def round_size(self) -> int:
        return ceil_div(self.max_tokens, self.fixed_rounds)

    @property
    def fixed_rounds(self) -> int:
        """The rounds of a call with no host sync."""
        return self.pipeline_depth * self.round_groups

    @cached_property
    def most_direct_tokens(self) -> int:
        """The largest batch that is routed in one launch. A larger one needs a histogram first."""
        return min(_DIRECT_IDS // power_of_two(self.top_k), self.round_size)

    def in_rounds_of(self, tokens: int, most_in_flight: int) -> "EPConfig":
        """This config, with as few rounds as keep each to so many tokens."""
        rounds = ceil_div(self.max_tokens, tokens)
        groups = ceil_div(rounds, most_in_flight)
        return replace(self, pipeline_depth=ceil_div(rounds, groups), round_groups=groups)

    def rounds(self, tokens: int) -> int:
        """The rounds for a batch. All ranks send the first group before they learn its size."""
        return max(self.pipeline_depth, ceil_div(tokens, self.round_size))

    def round_tokens(self, round_: int, tokens: int) -> slice:
        """Which of a batch's tokens travel in a round."""
        start = round_ * self.round_size
        return slice(minimum(start, tokens), minimum(start + self.round_size, tokens))
