"""A device's limits, and its state on the current thread."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import NamedTuple

import torch

from moe_comm.errors import MoECommError
from moe_comm.utils import private_api
from moe_comm.utils.symbolic import minimum

SPIN_SECONDS = 0.25  # How long a wait on the host polls before it starts to sleep.
MANY_SMS = 64  # A GPU with fewer, such as a share under MPS or MIG, is bound by its SMs.

Allocator = Callable[..., torch.Tensor]  # Takes a size, strides and a dtype.


class DeviceLimits(NamedTuple):
    """The part of a GPU that a kernel may use."""

    sms: int
    sm_limited: bool  # Whether `sms` is less than the whole GPU.
    arch: int  # Compute capability: 90 for 9.0. Zero for a CPU.
    gpu: int = 0  # Its CUDA device index.
    reserved: int = 0  # Of the SMs, those that persistent kernels leave to another stream.
    shared: bool = False  # Whether other ranks' kernels run on the same SMs.

    @property
    def use_pdl(self) -> bool:
        """Whether to use programmatic dependent launch (PDL).

        A kernel is then loaded while the one before still runs, which saves over a microsecond.
        Two kernels hold SMs at once, so it is not used if any are left to other work.
        """
        return self.arch >= 90 and not (self.sm_limited or self.reserved)

    def persistent(self, units: int) -> int:
        """The blocks of a kernel that takes an SM for each, and loops over so many units.

        On a shared GPU some blocks would wait for all of another rank's, so each takes a few units.
        """
        return minimum(units, self.sms - self.reserved + units // 4 * self.shared)

    @property
    def stream(self) -> Callable[[], int]:
        """A function that returns the handle of the current stream. Keep it, to save host time."""
        return partial(private_api.raw_stream, self.gpu) if self.arch else int

    @staticmethod
    @cache
    def of(device: torch.device, num_sms: int | None = None) -> "DeviceLimits":
        if device.type != "cuda":
            return DeviceLimits(num_sms or 1, True, 0)
        gpu = torch.cuda.get_device_properties(device)
        sms = min(num_sms or gpu.multi_processor_count, gpu.multi_processor_count)
        arch = gpu.major * 10 + gpu.minor
        return DeviceLimits(sms, sms < gpu.multi_processor_count, arch, device.index)


def _refuse_make_fx() -> None:
    """Outside an operator it would see a call's allocations, and none of its launches."""
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    if proxies and proxies.get_proxy_mode() is not None and not torch.compiler.is_compiling():
        raise MoECommError("make_fx cannot record this call's kernels. Use torch.compile.")


def allocator(device: torch.device, fills: bool = True) -> Allocator:
    """For the current device. In deterministic mode it `fills` new memory, like `torch.empty`."""
    if private_api.in_a_mode():
        _refuse_make_fx()
    if device.index is None or (fills and torch.are_deterministic_algorithms_enabled()):
        return partial(private_api.public_empty, device=device)
    return private_api.empty_cuda


def on_device(device: torch.device) -> AbstractContextManager[object]:
    if private_api.in_a_mode():
        _refuse_make_fx()
    other = device.type == "cuda" and device.index != torch.accelerator.current_device_index()
    return torch.cuda.device(device) if other else nullcontext()


def inference_mode_of(enabled: bool) -> AbstractContextManager[object]:
    """For the second half of a call, which writes tensors that the first made in this mode."""
    same = enabled == torch.is_inference_mode_enabled()
    return nullcontext() if same else torch.inference_mode(enabled)


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def refuse_in_capture(device: torch.device, what: str, remedy: str) -> None:
    if capturing(device):
        raise MoECommError(f"{what} cannot be captured in a CUDA graph. {remedy}")


def wait_for(event: torch.cuda.Event) -> None:
    """Waits for an event. Unlike `synchronize`, it can be ended by Ctrl-C."""
    start = time.monotonic()
    while not event.query():
        if time.monotonic() - start > SPIN_SECONDS:
            time.sleep(1e-3)


@contextmanager
def profiler_ranges(*names: str) -> Iterator[None]:
    """Nested ranges for PyTorch's profiler while it is on, and so for Nsight under `emit_nvtx`."""
    with ExitStack() as stack:
        for name in names if private_api.profiler_enabled() else ():
            stack.enter_context(torch.profiler.record_function(f"moe_comm.{name}"))
        yield


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor or a copy, which is contiguous and starts at a multiple of 16 bytes."""
    usable = tensor.is_contiguous() and not tensor.data_ptr() % 16
    return tensor if usable else tensor.clone(memory_format=torch.contiguous_format)
