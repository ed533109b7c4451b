"""Keeps gloo's threads from aborting a process as it exits.

Such a thread frees a collective's tensors after it has woken the caller, and needs the GIL for
that. If Python is finalising by then, it ends the thread within a C++ destructor.
"""

import time
from pathlib import Path

_MOST_SECONDS = 2.0


def _any_runs() -> bool:
    """One that waits for the GIL counts too, since reading a file gives that up."""
    for stat in Path("/proc/self/task").glob("*/stat"):
        try:
            if b"(pt_gloo_runloop) R" in stat.read_bytes():
                return True
        except OSError:  # That thread has ended.
            continue
    return False


def wait_until_idle() -> None:
    deadline = time.monotonic() + _MOST_SECONDS
    while _any_runs() and time.monotonic() < deadline:
        time.sleep(0.01)
