"""Ranges for PyTorch's profiler while it is on, and so for Nsight under `emit_nvtx`."""

from contextlib import AbstractContextManager, nullcontext

from torch.autograd import profiler

_NONE = nullcontext()


def profiling() -> bool:
    return profiler._is_profiler_enabled


def stage(name: str) -> AbstractContextManager[object]:
    return profiler.record_function(f"moe_comm.{name}") if profiling() else _NONE
