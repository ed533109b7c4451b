"""Every launch goes through `issue`, which runs it, or adds it to a launch plan being built."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

from moe_comm.utils.device import DeviceLimits


class Launch(NamedTuple):
    """`kernel(*args)` launches it. For the extension, `kernel.lower(*args)` gives its values."""

    kernel: Any
    args: tuple[Any, ...]


_recording: ContextVar[list[Launch] | None] = ContextVar("recording", default=None)


def issue(kernel: Any, *args: Any) -> None:
    if (launches := _recording.get()) is None:
        kernel(*args)
    else:
        launches.append(Launch(kernel, args))


@contextmanager
def recorded() -> Iterator[list[Launch]]:
    """The launches within it are listed, and not made."""
    token = _recording.set(launches := list[Launch]())
    try:
        yield launches
    finally:
        _recording.reset(token)


def leaves(value: Any) -> Iterator[Any]:
    """The members of nested tuples, in order."""
    if isinstance(value, tuple):
        for part in value:
            yield from leaves(part)
    else:
        yield value


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if not isinstance(value, tuple):
        return function(value)
    return getattr(value, "_make", tuple)(map_leaves(function, part) for part in value)


def as_number(value: Any) -> Any:
    """A tensor's address, 0 for None, or the number itself."""
    return 0 if value is None else value.data_ptr() if hasattr(value, "data_ptr") else value


class NativeKernel(NamedTuple):
    """A kernel of the extension. Its argument is a named tuple that mirrors its C++ struct."""

    launcher: Any
    limits: DeviceLimits

    def __call__(self, job: tuple[Any, ...]) -> None:
        self.launcher.launch([*map(as_number, leaves(job))], self.limits.stream())

    def lower(self, job: tuple[Any, ...]) -> tuple[Any, list[Any]]:
        return self.launcher.entry, [*map(as_number, leaves(job))]


@cache
def report_compile(what: str) -> None:
    """Warns once in a process, so that a slow first call is not taken for a hang."""
    logging.getLogger("moe_comm").warning(
        "moe_comm is compiling %s. That can take a minute, and is cached for later runs.", what
    )
