"""Records a call's launches, so that later calls of the same sizes can leave Python out.

A call works on a list of tensors, its *slots*. An address within one of those is recorded as an
offset. Any other must belong to the dispatcher, and the call must put nothing else on the GPU.
One number may differ between the calls of a tape: the rows of the batch.
"""

from collections.abc import Callable, Container, Generator, Iterable, Sequence
from contextvars import ContextVar
from itertools import pairwise
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo import guards

from moe_comm.shape import Target

T = TypeVar("T")
Slots = list[Tensor | None]


class RowCount(int):
    """Marks the rows of the batch among a launch's values."""


class Launch(NamedTuple):
    maker: Any  # An object of the extension; None for a Triton kernel.
    values: Sequence[int]
    pointers: Sequence[int]  # Which of the values are addresses.


recording: ContextVar[list[Launch] | None] = ContextVar("recording", default=None)


def issue(launch: Launch, target: Target) -> None:
    """Launches one of the extension's kernels."""
    launch.maker.launch(launch.values, target.stream())
    if (launches := recording.get()) is not None:
        launches.append(launch)


def traits(tensors: Iterable[Any]) -> tuple[Any, ...]:
    """All that checks and launches can see of arguments, but for their addresses."""
    return tuple(
        [
            t
            if t is None
            else (
                type(t),
                t.dtype,
                t.device,
                t.requires_grad,
                t.shape,
                t.stride(),
                t.data_ptr() % 16,
            )
            for t in tensors
        ]
    )


def _extent(tensor: Tensor | None) -> range:
    if tensor is None or not tensor.numel():
        return range(0)
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize)


class Tape:
    """`result` makes a result from the slots and the plan.

    The slots in `new` are made anew. Those that are in `per_row` too get the call's rows.
    """

    def __init__(
        self,
        target: Target,
        stretches: list[Any],
        slots: Slots,
        new: Iterable[int],
        result: Callable[[Slots, Any], Any],
        per_row: Container[int] = (),
    ) -> None:
        self._target, self._stretches, self._result = target, stretches, result
        # Inductor's allocators, for the current device, take half the time of `torch.empty`.
        self._new = getattr(guards, f"_empty_strided_{'cuda' if target.arch else 'cpu'}")
        self._blanks = [
            (at, tuple(t.shape), t.stride(), t.dtype, at in per_row)
            for at in new
            if (t := slots[at]) is not None
        ]

    def _filled(self, size: Any, strides: Any, dtype: torch.dtype) -> Tensor:
        device = "cuda" if self._target.arch else "cpu"
        return torch.empty_strided(size, strides, dtype=dtype, device=device)

    def _fill(self, slots: Slots, rows: int) -> list[int]:
        # In deterministic mode `torch.empty` fills its memory, and that is kept.
        new = self._filled if torch._C._get_deterministic_algorithms() else self._new
        for at, size, strides, dtype, per_row in self._blanks:
            slots[at] = new((rows, *size[1:]) if per_row else size, strides, dtype)
        bases = [0 if tensor is None else tensor.data_ptr() for tensor in slots]
        bases.append(rows)
        return bases

    def run(self, slots: Slots, rows: int, plan: object, stream: int) -> Any:
        """A call that has no pause."""
        self._stretches[0].play(self._fill(slots, rows), stream)
        return self._result(slots, plan)

    def stages(self, slots: Slots, rows: int, plan: object) -> Generator[None, None, Any]:
        bases = self._fill(slots, rows)
        for number, stretch in enumerate(self._stretches):
            if number:
                yield
            stretch.play(bases, self._target.stream())
        return self._result(slots, plan)


def record(
    stages: Generator[None, None, T], at_pause: Callable[[], None] | None, into: list[list[Launch]]
) -> Generator[None, None, T]:
    """Runs the stages, and lists the launches between pauses. With no `at_pause`, in one list."""
    while True:
        if at_pause is not None or not into:
            into.append([])
        token = recording.set(into[-1])
        try:
            next(stages)
            if at_pause is not None:
                at_pause()
        except StopIteration as end:
            return end.value
        finally:
            recording.reset(token)
        yield


def cut(native: ModuleType, lists: list[list[Launch]], slots: Slots) -> list[Any] | None:
    """The extension's tapes. None if slots share memory: an address could belong to either."""
    extents = sorted(
        ((extent, at) for at, tensor in enumerate(slots) if (extent := _extent(tensor))),
        key=lambda entry: entry[0].start,
    )
    if any(a.stop > b.start for (a, _), (b, _) in pairwise(extents)):
        return None
    stretches = [native.Tape() for _ in lists]
    for stretch, launches in zip(stretches, lists, strict=True):
        for maker, fixed, pointers in launches:
            patches = [(at, len(slots)) for at, n in enumerate(fixed) if type(n) is RowCount]
            values = [0 if type(n) is RowCount else n for n in fixed]
            for index in pointers:
                for extent, at in extents:
                    if fixed[index] in extent:
                        values[index] -= extent.start
                        patches.append((index, at))
            stretch.add(native.kernel_entry if maker is None else maker.entry, values, patches)
    return stretches
