"""The sizes of a dispatcher, their limits, and which rank holds which expert.

The package's comments use: R ranks, E experts, L experts on this rank, T tokens on this rank,
M = max_tokens, K = top_k, H = hidden, and S = min(K, R), the most ranks that a token visits.
Ranks form N nodes of G.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

MAX_RANKS = 2048
MAX_EXPERTS = 4096
MAX_TOP_K = 64
MAX_HIDDEN = 2**20
MAX_ALIGN = 2**16
MAX_ROWS = 2**30  # Row numbers are int32; byte offsets are int64.
DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def ceil_div(n: int, d: int) -> int:
    return (n + d - 1) // d


def round_up(n: int, multiple: int) -> int:
    return ceil_div(n, multiple) * multiple


def power_of_two(n: int) -> int:
    """The smallest power of two that is at least `n`, and at least 1."""
    return 1 << max(n - 1, 0).bit_length()


@dataclass(frozen=True)
class Shape:
    rank: int
    ranks: int
    experts: int
    hidden: int
    top_k: int
    max_tokens: int
    dtype: torch.dtype
    waves: int = 1  # The rounds that are in flight together.
    bursts: int = 1  # M tokens are cut into this many times `waves` rounds.

    def first_expert(self, rank: int) -> int:
        """Experts sit in consecutive runs; the first E % R ranks hold one more than the rest."""
        return rank * (self.experts // self.ranks) + min(rank, self.experts % self.ranks)

    def first_experts(self) -> list[int]:
        """Each rank's, and then E."""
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
        """Of a call that does not learn the other ranks' sizes."""
        return self.waves * self.bursts

    def rounds(self, tokens: int) -> int:
        """The first waves are sent before a rank knows the others' sizes, so all send them."""
        return max(self.waves, ceil_div(tokens, self.round_size))

    def burst(self, first: int, rounds: int) -> range:
        """The rounds that are sent together, from `first` on."""
        return range(first, min(first + self.waves, rounds))

    def round_tokens(self, round_: int, tokens: int) -> slice:
        """Which of a batch's tokens travel in a round."""
        start = round_ * self.round_size
        return slice(min(start, tokens), min(start + self.round_size, tokens))


class Target(NamedTuple):
    """The part of a GPU that a kernel may use."""

    sms: int
    bounded: bool  # Whether `sms` is less than the whole GPU.
    arch: int  # Compute capability: 90 for 9.0. Zero for a CPU.
    gpu: int = 0  # Its CUDA device index.

    @property
    def chained(self) -> bool:
        """Whether a kernel may be loaded while the one before still runs, and wait on the GPU.

        This is CUDA's programmatic dependent launch. It saves over a microsecond a kernel, but
        two kernels then hold SMs at once, so it is not used under a bound.
        """
        return self.arch >= 90 and not self.bounded

    def stream(self) -> int:
        """The handle of the current stream."""
        return torch._C._cuda_getCurrentRawStream(self.gpu) if self.arch else 0

    @staticmethod
    def of(device: torch.device, num_sms: int | None = None) -> "Target":
        if device.type != "cuda":
            return Target(num_sms or 1, True, 0)
        gpu = torch.cuda.get_device_properties(device)
        sms = min(num_sms or gpu.multi_processor_count, gpu.multi_processor_count)
        arch = gpu.major * 10 + gpu.minor
        return Target(sms, sms < gpu.multi_processor_count, arch, device.index)
