"""GPU work that stays out of the caller's streams, and out of any graph that is being captured."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from typing import TypeVar
from weakref import WeakSet

import torch
from torch.cuda import Event, Stream

from moe_comm.utils.device import capturing, wait_for

T = TypeVar("T")

_RELAXED, _NON_BLOCKING = 2, 1  # CUDA's values for a capture mode and for a stream's flag.

# The actions of `when_idle` that have yet to run, each with its device and its process.
_waiting: dict[Callable[[], object], tuple[torch.device, int]] = {}
_waiters: "WeakSet[threading.Thread]" = WeakSet()


def _driver(name: str, *args: object) -> None:
    if status := getattr(ctypes.CDLL("libcuda.so.1"), name)(*args):
        raise RuntimeError(f"{name} failed with status {status}")


@contextmanager
def _relaxed() -> Iterator[None]:
    """Lets this thread allocate and wait while a graph is being captured, which CUDA forbids."""
    mode = ctypes.c_int(_RELAXED)
    _driver("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    try:
        yield
    finally:
        _driver("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))


@cache
def _context(gpu: int) -> ctypes.c_void_p:
    _driver("cuDevicePrimaryCtxRetain", ctypes.byref(context := ctypes.c_void_p()), gpu)
    return context


@cache
def _own_stream(gpu: int) -> Stream:
    """PyTorch hands out its streams in turn, so one of those might be the one in a capture."""
    _driver("cuStreamCreate", ctypes.byref(handle := ctypes.c_void_p()), _NON_BLOCKING)
    return torch.cuda.ExternalStream(handle.value, gpu)


@contextmanager
def _new_thread_on(gpu: int) -> Iterator[None]:
    _driver("cuCtxSetCurrent", _context(gpu))
    with _relaxed():
        yield


def run_aside(gpu: int, action: Callable[[], T]) -> T:
    """Runs `action` and its GPU work to the end, now, even while a graph is being captured.

    It gets a stream and a thread of its own, and so none of the caller's modes, such as autocast.
    """

    def run() -> T:
        with _new_thread_on(gpu):
            torch.cuda.set_stream(stream := _own_stream(gpu))
            result = action()
            wait_for(stream.record_event())
            return result

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def make_lasting(device: torch.device, make: Callable[[], T]) -> T:
    """Makes tensors for later calls: outside inference mode, and outside any graph's capture."""
    with torch.inference_mode(False):
        return run_aside(device.index, make) if device.type == "cuda" else make()


def _run_once(action: Callable[[], object]) -> None:
    if _waiting.pop(action, None):
        action()


def _run_after(events: list[Event], gpu: int, action: Callable[[], object]) -> None:
    with suppress(RuntimeError), _new_thread_on(gpu):
        for event in events:
            wait_for(event)
        _run_once(action)


def when_idle(
    device: torch.device, pid: int, streams: Iterable[Stream | None], action: Callable[[], object]
) -> None:
    """Runs `action` once these streams and the current one have done what they hold now.

    It is for finalizers, so it never blocks, and does nothing in a fork of the process `pid`.
    During a capture it leaves the action to `run_waiting`.
    """
    if pid != os.getpid():
        return
    _waiting[action] = device, pid
    if device.type != "cuda":
        return _run_once(action)
    with suppress(RuntimeError), _relaxed(), torch.cuda.device(device):  # CUDA may have failed.
        events = []
        for stream in filter(None, (torch.cuda.current_stream(), *streams)):
            with torch.cuda.stream(stream):
                if capturing(device):
                    return None
            if not stream.query():
                events.append(stream.record_event())
        if not events:
            return _run_once(action)
        waiter = threading.Thread(target=_run_after, args=(events, device.index, action))
        waiter.daemon = True
        waiter.start()
        _waiters.add(waiter)


def run_waiting() -> None:
    """Waits for the GPU, and runs what `when_idle` has not run yet."""
    for action, (device, pid) in list(_waiting.items()):
        if pid == os.getpid():
            torch.cuda.synchronize(device)
            _run_once(action)
    while _waiters:  # A thread that frees a tensor while Python exits would abort the process.
        _waiters.pop().join()
