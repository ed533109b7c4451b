"""Symbolic integers and tensors, which stand for a call's values while a launch plan is built.

They are passed where `int` and `Tensor` are annotated, and have only the methods that stages need.
Each one names an attribute of the call's arguments, which is read when the plan is played.
"""

import math
import operator
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

# A term is an int, `(operation, left, right)`, or `(read, attribute, dimension)`.
Term = int | tuple[Any, ...]
READS = "value", "data_ptr", "stride"  # Both tuples are in the order of csrc/launch_plan.h.
OPERATIONS = operator.add, operator.sub, operator.mul, operator.floordiv, min, max


@dataclass(frozen=True, eq=False)
class Scalar:
    """An integer that is known only at run time. It is a multiple of `divisor`."""

    term: Term
    divisor: int = 1

    def __add__(self, other: Any) -> Any:
        return self if same(other, 0) else _apply(operator.add, self, other)

    def __sub__(self, other: Any) -> Any:
        return self if same(other, 0) else _apply(operator.sub, self, other)

    def __rsub__(self, other: int) -> Any:
        return _apply(operator.sub, other, self)

    def __mul__(self, other: Any) -> Any:
        if same(other, 0) or same(other, 1):
            return self if other else 0
        return Scalar((operator.mul, self.term, term_of(other)), self.divisor * divisor_of(other))

    def __floordiv__(self, other: int) -> "Scalar":
        """For a value that is not negative, since C++ rounds those the other way."""
        return Scalar((operator.floordiv, self.term, operator.index(other)))

    def _undecided(self, *_: object) -> NoReturn:
        raise TypeError(
            f"a stage branched on {self.term}, which is known only at run time. Use `minimum` or "
            "`maximum`, or make the choice a part of the launch plan's key."
        )

    __radd__, __rmul__, __hash__ = __add__, __mul__, object.__hash__
    __bool__ = __index__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _undecided


def term_of(value: Any) -> Term:
    return value.term if isinstance(value, Scalar) else int(value)


def divisor_of(value: Any) -> int:
    """The largest number that is known to divide `value`."""
    return value.divisor if isinstance(value, Scalar) else value


def same(left: Any, right: Any) -> bool:
    """Whether two values are known to be equal."""
    return term_of(left) == term_of(right)


def _apply(operation: Any, left: Any, right: Any) -> Any:
    if not (isinstance(left, Scalar) or isinstance(right, Scalar)):
        return operation(left, right)
    divisor = math.gcd(divisor_of(left), divisor_of(right))
    return Scalar((operation, term_of(left), term_of(right)), divisor)


def minimum(left: int, right: int) -> int:
    return _apply(min, left, right)


def maximum(left: int, right: int) -> int:
    return _apply(max, left, right)


def evaluate(term: Term, args: object) -> int:
    if isinstance(term, int):
        return term
    kind, left, right = term
    if kind not in READS:
        return kind(evaluate(left, args), evaluate(right, args))
    value = getattr(args, left)
    return value if kind == "value" else value.stride(right) if right else value.data_ptr()


@dataclass(frozen=True, eq=False)
class Arg:
    """A view of the tensor `name`, whose address is a multiple of `alignment` bytes."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype
    name: str = ""
    alignment: int = 16
    offset: Any = 0  # In elements.

    @staticmethod
    def like(tensor: Tensor, name: str, rows: Any) -> "Arg":
        """Stands for every tensor with this one's `describe` and sizes, but for its rows."""
        shape, (_, aligned, *kinds) = (*tensor.shape[:-2], rows, tensor.shape[-1]), describe(tensor)
        strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        for dim, kind in enumerate(kinds, -len(kinds)):
            strides[dim] = kind if kind > 0 else Scalar(("stride", name, dim), -kind)
        return Arg(shape, tuple(strides), tensor.dtype, name, 16 if aligned else tensor.itemsize)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def mT(self) -> "Arg":
        shape, strides = ((*n[:-2], n[-1], n[-2]) for n in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def dim(self) -> int:
        return len(self.shape)

    def stride(self, dim: int | None = None) -> Any:
        return self.strides if dim is None else self.strides[dim]

    def storage_offset(self) -> Any:
        return self.offset

    def data_ptr(self) -> Scalar:
        return Scalar(("data_ptr", self.name, 0), self.alignment) + self.offset * self.itemsize

    def view(self, dtype: torch.dtype) -> "Arg":
        assert dtype.itemsize == self.itemsize
        return replace(self, dtype=dtype)

    def as_strided(self, shape: tuple[Any, ...], strides: tuple[Any, ...], offset: Any) -> "Arg":
        return replace(self, shape=shape, strides=strides, offset=offset)

    def __getitem__(self, rows: slice) -> "Arg":
        """The slice has a start, and is not clamped to the tensor."""
        shape = (self.shape[0] if rows.stop is None else rows.stop) - rows.start, *self.shape[1:]
        return replace(self, shape=shape, offset=self.offset + rows.start * self.strides[0])

    def resolve(self, args: object) -> Tensor:
        whole = getattr(args, self.name)
        shape, strides, (offset,) = (
            [evaluate(term_of(n), args) for n in part]
            for part in (self.shape, self.strides, [self.offset])
        )
        return whole.view(self.dtype).as_strided(shape, strides, whole.storage_offset() + offset)


def describe(tensor: Tensor) -> tuple[Any, ...]:
    """Returns what a kernel is specialised on, which does not include the number of rows.

    That is the dtype, whether the address is aligned to 16 bytes, and, unless the tensor is
    contiguous, each stride: itself if it is 1 or needs 64 bits, else minus its gcd with 16.
    """
    if tensor.is_contiguous():
        return tensor.dtype, not tensor.data_ptr() % 16
    kinds = [n if n == 1 or n >= 2**31 else -math.gcd(n, 16) for n in tensor.stride()]
    return tensor.dtype, not tensor.data_ptr() % 16, *kinds
