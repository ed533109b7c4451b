"""The handles that stand for DeepEP's tuples."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from moe_comm.compat.route import Route

T = TypeVar("T")

# For each tensor that was read from a handle: that handle, without its fields.
_origins = WeakTensorKeyDictionary()


class Fields(Sequence[Any]):
    """Stands for one of DeepEP's tuples. A field that is a function is computed when first read."""

    def __init__(self, *fields: Any) -> None:
        self._fields = list(fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(self[at] for at in range(len(self))[index])
        if callable(field := self._fields[index]):
            field = field()
        if isinstance(field, Tensor) and field not in _origins:
            field = field.detach()  # An alias, so that the handle's copy does not keep its key.
            _origins[field] = bare = copy.copy(self)
            Fields.__init__(bare)
        self._fields[index] = field
        return field


class Handle(Fields):
    def __init__(self, route: Route, *fields: Callable[[], Any] | Any) -> None:
        super().__init__(*fields)
        self.route = route


def handle_of(handle: object, kind: type[T]) -> T:
    """Checks a handle. A tuple or list of a handle's fields stands for that handle."""
    found = handle
    if isinstance(handle, tuple | list):
        tensors = (field for field in handle if isinstance(field, Tensor))
        found = next((_origins[field] for field in tensors if field in _origins), None)
    if not isinstance(found, kind):
        raise TypeError(
            f"handle is a {type(handle).__name__} that is not from this kind of dispatch. Pass the "
            "one that it returned, or a tuple with the same tensors."
        )
    return found
