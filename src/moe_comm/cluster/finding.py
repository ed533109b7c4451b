"""What the checks of a host or a launch report."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    severity: Literal["error", "warning"]
    problem: str
    remedy: str
