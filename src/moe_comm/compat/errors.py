"""Adds a note to the core's errors, which says what DeepEP's callers call the things in them."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

from moe_comm.errors import MoECommError

P = ParamSpec("P")
T = TypeVar("T")
Names = Mapping[str, str]  # Words of a message, and what they stand for in the adapter.

NO_SYNC = "Pass capacity, or layout='batched'"  # Each buffer has a remedy of its own for this.
_COMMON: Names = {
    "dispatcher": "the buffer",
    "plan": "the handle",
    "y ": "x",
    "capacity=": "num_worst_tokens",
    "timeout=": "MOE_COMM_TIMEOUT, in seconds",
    "mask_silent_ranks": "enable_shrink",
    "max_tokens or zero_copy_rows": "the buffer's size",
    "transport='nvshmem'": "to have NVSHMEM start, and `moe-comm doctor` says why it does not",
    "layout='batched'": "the low-latency layout",
    "layout='expert'": "a row for each token and expert",
    "layout='rank'": "a row for each token",
    "kind of scale": "that, or the numbers of experts, top-k or most tokens",
    "check()": "with_cpu_sync=True",
    "close()": "destroy()",
    "wait()": "the hook",
}
_LEAD = "In DeepEP's terms, "


def _annotate(error: Exception, names: Names) -> None:
    """Only the innermost buffer that an error passes through adds a note."""
    text = f" {error}"
    found = [
        f'"{ours.strip()}" is {theirs}' for ours, theirs in names.items() if f" {ours}" in text
    ]
    if found and not any(note.startswith(_LEAD) for note in getattr(error, "__notes__", ())):
        error.add_note(f"{_LEAD}{'; '.join(found)}.")


def with_note(function: Callable[P, T], names: Names | None = None) -> Callable[P, T]:
    known = {**_COMMON, **(names or {})}

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except (MoECommError, TypeError, ValueError) as error:
            _annotate(error, known)
            raise

    return call


def _wrap_methods(names: Names, buffer: Any) -> Any:
    for name, method in list(vars(buffer).items()):
        if inspect.isfunction(method) and (name == "__init__" or not name.startswith("_")):
            setattr(buffer, name, with_note(method, names))
    return buffer


def annotates_errors(names: Names) -> Callable[[T], T]:
    """Applies `with_note` to a class's constructor and public methods."""
    return partial(_wrap_methods, names)
