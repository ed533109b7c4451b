"""Runs a function on every rank, whether `torchrun` started the ranks or not."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from moe_comm.local.mps import private_mps
from moe_comm.local.pool import RankPool

T = TypeVar("T")


def under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def run_ranks(size: int, on_gpu: bool, function: Callable[..., T], *args: Any) -> T:
    """Returns this rank's result under `torchrun`; otherwise starts ranks and returns rank 0's."""
    if under_torchrun():
        if on_gpu:
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        dist.init_process_group("gloo")
        try:
            return function(*args)
        finally:
            dist.destroy_process_group()
    shared = on_gpu and size > torch.cuda.device_count()
    idle = nullcontext({} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""})
    with private_mps() if shared else idle as variables, RankPool(size, variables) as pool:
        return pool.run(function, *args, limit=3600)[0]


def describe_hardware(device: torch.device) -> str:
    """Collective. Says what the ranks run on, and whether they share it."""
    if device.type != "cuda":
        return "the CPU"
    gpu, ranks = torch.cuda.get_device_properties(device), dist.get_world_size()
    gpus: list[Any] = [None] * ranks
    dist.all_gather_object(gpus, str(gpu.uuid))
    text = f"{len(set(gpus))} x {gpu.name}"
    if len(set(gpus)) == ranks:
        return text
    at_once = "CUDA_MPS_PIPE_DIRECTORY" in os.environ
    return f"{text}, shared {'under MPS' if at_once else 'in turns (no MPS)'}"
