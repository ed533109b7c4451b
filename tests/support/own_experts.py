"""Experts of a user's own. Stored pickles name these classes."""

import torch
from torch import nn


class Scaled(nn.Module):
    """Expert e multiplies by 2 e + 1, half of which is in a buffer."""

    def __init__(self, experts):
        super().__init__()
        self.weight = nn.Parameter(torch.arange(1.0, experts + 1))
        self.register_buffer("offset", torch.arange(float(experts)))

    def forward(self, tokens, counts):
        return tokens * (self.weight + self.offset).repeat_interleave(counts)[:, None]


class Counting(Scaled):
    """It also counts each expert's rows."""

    def __init__(self, experts):
        super().__init__(experts)
        self.register_buffer("seen", torch.zeros(experts))

    def forward(self, tokens, counts):
        self.seen += counts
        return super().forward(tokens, counts)
