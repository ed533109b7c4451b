"""The names that pickles use, so that the code behind them can move.

A new pickle names a layer or a router as `moe_comm.Name`, and a private class or function as an
attribute of this module. Never drop such a name: if the state behind it changes, migrate it in
`__setstate__`. Pickles of the first two releases use the paths in `_MODULES` and those of the
public classes, so whatever moves must stay importable from there.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar

from moe_comm import plan

T = TypeVar("T")

_MODULES = {
    "GlobalBatch": "nn.balance.losses",
    "Moved": "nn.balance.moved",
    "Slots": "nn.balance.slots",
    "_after_loading": "nn.balance.slots",
    "_load_in_place": "nn.balance.slots",
    "_save_in_order": "nn.balance.slots",
    "Table": "nn.balance.table",
    "OwnExperts": "nn.experts",
    "SharedExperts": "nn.experts",
    "SwiGLUExperts": "nn.experts",
    "ParallelForward": "nn.hf.experts",
    "_routed_mxfp4": "nn.hf.experts",
    "generate": "nn.hf.generation",
    "generate_batch": "nn.hf.generation",
    "init_continuous_batching": "nn.hf.generation",
    "Padding": "nn.hf.padding",
    "save_pretrained": "nn.hf.saving",
    "_require_same_format": "nn.quantize_experts",
    "_shared": "nn.pool",
    "_default_group": "nn.sharding",
    "_sharding": "nn.sharding",
    "_take_own_experts": "nn.sharding",
    "_Registry": "utils.private_api",
}


def private(value: T) -> T:
    """Has pickles name a class or function, which `_MODULES` must list, by this module."""
    value.__module__ = __name__
    return value


def public(value: T) -> T:
    """Has pickles name a class by the package, which exports it."""
    value.__module__ = "moe_comm"
    return value


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"moe_comm.{_MODULES[name]}"), name)


class _Part(tuple[object, ...]):
    """A part of a first-release `Plan`, which loads as a plain tuple. No dispatcher accepts it."""

    def __new__(cls, *fields: object) -> "_Part":
        return tuple(fields)  # type: ignore[return-value]


_PARTS = "Arrangement Counted Incoming Outgoing Packed Summary Unwrapped Wrapped"
vars(plan).update(dict.fromkeys(_PARTS.split(), _Part))
vars(sys.modules.setdefault("moe_comm.tape", ModuleType("moe_comm.tape"))).update(RowCount=int)
