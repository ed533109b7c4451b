"""An operator takes a spec by its key, which is a string that spells the spec out."""

from collections.abc import Callable
from typing import Any

import torch

from moe_comm.formats.experts import Activation
from moe_comm.runtime.dispatch_spec import DispatchSpec
from moe_comm.runtime.experts.spec import ExpertsSpec
from moe_comm.utils import private_api

_keys: dict[DispatchSpec | ExpertsSpec, str] = {}
_specs: dict[str, Any] = {}
dispatch_spec: Callable[[str], DispatchSpec] = _specs.__getitem__
experts_spec: Callable[[str], ExpertsSpec] = _specs.__getitem__


def _key(spec: DispatchSpec | ExpertsSpec) -> str:
    if spec not in _keys:
        _keys[spec], _specs[repr(spec)] = repr(spec), spec
    return _keys[spec]


# The compiler runs these two while it traces. It can pass them no named tuple.


@private_api.assume_constant_result
def dispatch_key(*fields: Any) -> str:
    return _key(DispatchSpec(*fields))


@private_api.assume_constant_result
def _experts_key(activation: tuple[Any, ...], *fields: Any) -> str:
    return _key(ExpertsSpec(Activation(*activation), *fields))


def experts_key(spec: ExpertsSpec) -> str:
    if not torch.compiler.is_compiling():
        return _key(spec)
    # With `dynamic=True`, a float is symbolic until it is guarded. The import takes a second.
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    activation, *fields = spec
    return _experts_key(tuple(map(guard_scalar, activation)), *fields)
