"""The commands' stopwatch."""

import statistics
import time
from collections.abc import Callable

import torch.distributed as dist

from moe_comm import Dispatcher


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
