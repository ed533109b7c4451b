"""Runs a kernel and its reference on copies of the same arguments, and compares their memory.

That includes the margins around each tensor, so a stray write shows.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_comm.kernel_samples.draw import memory_of
from moe_comm.utils.launch import leaves, map_leaves

# Of a rounded result, by its bytes: the relative error, and the absolute one.
_TOLERANCES = {2: (2**-6, 2**-10), 4: (2**-11, 2**-14)}


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _over(memories: dict[int, Tensor], args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The same arguments, as views of other memory."""

    def view(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        memory = memories[_address(value)].view(value.dtype)
        return memory.as_strided(value.shape, value.stride(), value.storage_offset())

    return tuple(map_leaves(view, args))


def _differing(actual: Tensor, expected: Tensor, rounds: bool) -> Tensor:
    if not actual.is_floating_point():
        return actual != expected
    relative, absolute = _TOLERANCES[actual.itemsize] if rounds else (0, 0)
    return ~actual.float().isclose(expected.float(), relative, absolute, equal_nan=True)


class Sample(NamedTuple):
    """A kernel's arguments, on the CPU.

    Attributes:
        rounds: Whether floating-point results may differ by rounding.
        forget: Given the arguments after a run, evens out what the kernel leaves undefined.
    """

    args: tuple[Any, ...]
    rounds: bool = False
    forget: Callable[..., object] | None = None
    reference: Any = None

    def fault(
        self, run: Callable[..., None], device: torch.device, finish: Callable[[], None]
    ) -> str | None:
        """Says how `run` differs from the reference. `finish` waits for the device.

        The reference's results stay in `args`.
        """
        places = [(at, t) for at, arg in enumerate(self.args) for t in leaves(arg)]
        tensors = {_address(t): (at, t) for at, t in reversed(places) if isinstance(t, Tensor)}
        expected = {key: memory_of(tensor) for key, (_, tensor) in tensors.items()}
        there = {k: m.to(device, copy=True, non_blocking=True) for k, m in expected.items()}
        finish()
        run(*_over(there, self.args))
        actual = {k: torch.empty_like(expected[k]).copy_(m, True) for k, m in there.items()}
        finish()
        self.reference(*self.args)
        if self.forget is not None:
            self.forget(*self.args)
            self.forget(*_over(actual, self.args))
        for key, (at, _) in tensors.items():
            got, wanted = actual[key], expected[key]
            if not torch.equal(got, wanted) and (bad := _differing(got, wanted, self.rounds)).any():
                first = int(bad.nonzero()[0])
                return (
                    f"{int(bad.sum())} values of argument {at} differ from the reference's, such "
                    f"as {got[first].item()} in place of {wanted[first].item()}"
                )
        return None
