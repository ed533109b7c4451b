"""Lets a `Batch` or a `Plan` that the first release pickled be loaded.

Such a plan names classes that no longer exist, and its parts load as plain tuples. No dispatcher
accepts it, since a plan serves only the one that made it.
"""

import sys
from types import ModuleType

from moe_comm import plan


class _Part(tuple[object, ...]):
    def __new__(cls, *fields: object) -> "_Part":
        return tuple(fields)  # type: ignore[return-value]


_PARTS = "Arrangement Counted Incoming Outgoing Packed Summary Unwrapped Wrapped"
vars(plan).update(dict.fromkeys(_PARTS.split(), _Part))
vars(sys.modules.setdefault("moe_comm.tape", ModuleType("moe_comm.tape"))).update(RowCount=int)
