"""Real routing, a timer and an argument type, for the commands and the benchmarks."""

import argparse
import statistics
import time
from collections.abc import Callable
from importlib.resources import files

import torch
import torch.distributed as dist
from torch import Tensor

from moe_comm import Dispatcher

EXPERTS, TOP_K, HIDDEN = 32, 8, 1024  # Of Granite; `data/README.md` says where its routing is from.


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def routing(rank: int, tokens: int) -> tuple[Tensor, Tensor]:
    """Ids and weights `[tokens, 8]`. Each rank has its own text, which is repeated if need be."""
    with (files("moe_comm") / "data" / "granite-routing.pt").open("rb") as file:
        recorded = torch.load(file, weights_only=True)
    texts, length, _ = recorded["topk_idx"].shape
    where = rank % texts, torch.arange(tokens) % length
    return recorded["topk_idx"][where].long(), recorded["topk_weights"][where].float()


def seconds(ep: Dispatcher, call: Callable[[], object]) -> float:
    """Collective. The median time of a call that all ranks start together, to its end."""
    samples = []
    for _ in range(20 if ep.device.type == "cuda" else 3):
        dist.barrier()
        start = time.perf_counter()
        call()
        ep.check()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)
