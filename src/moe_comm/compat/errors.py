"""Restates the core's errors in the names that DeepEP's callers know."""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

from moe_comm.errors import MoECommError, RankTimeoutError

P = ParamSpec("P")
T = TypeVar("T")
Names = Mapping[str, str]  # Regular expressions and what replaces each, applied in order.

_COMMON: Names = {
    r"or transport='nvshmem'": "or have NVSHMEM start: `moe-comm doctor` says why it does not",
    r"Lower max_tokens or zero_copy_rows": "Ask for a smaller buffer",
    r"timeout=(\S+) s": r"\1 s",
    r"raise timeout": "set MOE_COMM_TIMEOUT to more seconds",
    r"dtype or kind of scale than": "dtype or kind of scale, or passed other numbers of experts, "
    "top-k or most tokens, than",
    r"layout='batched'": "the low-latency layout",
    r"layout='expert'": "a row for each token and expert",
    r"layout='rank'": "a row for each token",
    r"\bcapacity=": "num_worst_tokens=",
    r"\bmask_silent_ranks\b": "enable_shrink",
    r"\bcheck\(\)": "with_cpu_sync=True",
    r"\bclose\(\)": "destroy()",
    r"\bwait\(\)": "hook()",
    r"\bClose the\b": "Destroy the",
    r"\bdispatcher\b": "buffer",
    r"\bplan\b": "handle",
    r"\by\b": "x",
}
NO_SYNC = r"Pass capacity, or layout='batched'"  # Each buffer has a remedy of its own for this.


def _restate(text: str, names: Names) -> str:
    for pattern, replacement in (*names.items(), *_COMMON.items()):
        text = re.sub(pattern, replacement, text)
    return text


class BufferTimeoutError(RankTimeoutError):
    """A `RankTimeoutError` whose remedy is the adapter's."""

    def __str__(self) -> str:
        return _restate(super().__str__(), {})


def restating(function: Callable[P, T], names: Names | None = None) -> Callable[P, T]:
    """Wraps a function. Its errors keep their types and tracebacks."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except (MoECommError, TypeError, ValueError) as error:
            if type(error) is RankTimeoutError:
                restated = BufferTimeoutError(error.ranks, error.timeout)
                raise restated.with_traceback(error.__traceback__) from error.__cause__
            if len(error.args) == 1 and isinstance(error.args[0], str):
                error.args = (_restate(error.args[0], names or {}),)
            raise

    return call


def _restate_methods(names: Names, buffer: Any) -> Any:
    for name, method in list(vars(buffer).items()):
        if inspect.isfunction(method) and (name == "__init__" or not name.startswith("_")):
            setattr(buffer, name, restating(method, names))
    return buffer


def restates_errors(names: Names) -> Callable[[T], T]:
    """Applies `restating` to a class's constructor and public methods."""
    return partial(_restate_methods, names)
