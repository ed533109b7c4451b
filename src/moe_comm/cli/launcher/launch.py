"""Runs a function on every rank, whether `torchrun` or `srun` started the ranks or not."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from moe_comm.cli.launcher.mps import private_mps
from moe_comm.cli.launcher.pool import RankPool
from moe_comm.errors import MoECommError

T = TypeVar("T")


class Launched(NamedTuple):
    rank: int
    size: int
    local_rank: int


def launched_rank() -> Launched | None:
    """This process's place among ranks that a launcher started, if one did."""
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK"
    if "RANK" not in os.environ:
        names = "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"
        if os.environ.get(names[1], "1") == "1":  # A batch script, or one task that starts ranks.
            return None
    values = [os.environ.get(name, "") for name in names]
    if not all(value.isdecimal() for value in values[:2]):
        return None
    return Launched(*(int(value) if value.isdecimal() else 0 for value in values))


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """`timeout` and a closed terminal would otherwise leave the ranks and the MPS daemon behind."""
    ours = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    if threading.current_thread() is not threading.main_thread():
        ours = []
    for number in ours:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in ours:
            signal.signal(number, signal.SIG_DFL)


def run_ranks(size: int, on_gpu: bool, function: Callable[..., T], *args: Any) -> T:
    """Returns this rank's result under a launcher; otherwise starts ranks and returns rank 0's."""
    if launched := launched_rank():
        if "MASTER_ADDR" not in os.environ:
            raise MoECommError("MASTER_ADDR is not set. Set it to the first host's name.")
        os.environ.setdefault("MASTER_PORT", "29500")
        if on_gpu:
            torch.cuda.set_device(launched.local_rank % torch.cuda.device_count())
        dist.init_process_group("gloo", rank=launched.rank, world_size=launched.size)
        try:
            return function(*args)
        finally:
            dist.destroy_process_group()
    shared = on_gpu and size > torch.cuda.device_count()
    idle = nullcontext({} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""})
    with (
        _exiting_on_signals(),
        private_mps() if shared else idle as variables,
        RankPool(size, variables) as pool,
    ):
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
