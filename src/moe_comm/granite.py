"""Real routing for the demo and the benchmarks; `data/README.md` says where it is from."""

from importlib.resources import files

import torch
from torch import Tensor

EXPERTS, TOP_K, HIDDEN = 32, 8, 1024


def routing(rank: int, tokens: int) -> tuple[Tensor, Tensor]:
    """Ids and weights `[tokens, 8]`. Each rank replays its own text, again and again if need be."""
    with (files("moe_comm") / "data" / "granite-routing.pt").open("rb") as file:
        recorded = torch.load(file, weights_only=True)
    texts, length, _ = recorded["topk_idx"].shape
    where = rank % texts, torch.arange(tokens) % length
    return recorded["topk_idx"][where].long(), recorded["topk_weights"][where].float()
