"""A *variant* is a kernel as Triton compiles it for one set of constants, dtypes and alignments."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import triton

from moe_comm.triton_kernels.descriptors import Descriptor, for_triton
from moe_comm.utils import private_api
from moe_comm.utils.launch import Launch, leaves, map_leaves, recorded, report_compile
from moe_comm.utils.symbolic import Arg, Scalar

# A call of one of `triton_kernels`' functions: that function, its arguments and its keywords.
Origin = tuple[Callable[..., None], tuple[Any, ...], dict[str, Any]]


def specialisation(operand: Any) -> Any:
    """All that Triton compiles a kernel for, in one operand."""
    if type(operand) is int:
        return operand == 1, operand % 16 == 0, operand < 2**31
    if type(operand) is Descriptor:  # Its block's shape follows from the constants.
        return operand.base.dtype
    if isinstance(operand, tuple):
        return tuple(map(specialisation, operand))
    return None if operand is None else (operand.dtype, operand.data_ptr() % 16 == 0)


def key_of(kernel: Any, operands: tuple[object, ...]) -> tuple[Any, ...]:
    """Tells variants apart. `kernel` is a `TritonKernel`, whose last field is not compiled in."""
    return id(kernel.function), *kernel[1:-1], *map(specialisation, operands)


def example(value: Any) -> Any:
    """A real value for which Triton compiles a kernel that suits every value of a symbol."""
    if isinstance(value, Arg):
        return torch.empty(2, dtype=value.dtype, device="cpu")[value.data_ptr().divisor % 16 > 0 :]
    return (3 if value.divisor % 16 else 16) if isinstance(value, Scalar) else value


def launches_of(origin: Origin) -> list[Launch]:
    """What a call would launch."""
    function, args, kwargs = origin
    with recorded() as launches:
        function(*args, **kwargs)
    return launches


def _suits(compiled_for: Any, operand: Any) -> bool:
    """Whether an operand has all the properties that the compiler was told of."""
    assumed, actual = specialisation(compiled_for), specialisation(operand)
    if type(compiled_for) is type(operand) is int:
        return all(has or not needs for needs, has in zip(assumed, actual, strict=True))
    if isinstance(compiled_for, torch.Tensor) and isinstance(operand, torch.Tensor):
        return assumed in (actual, (operand.dtype, False))
    return bool(assumed == actual)


def _compiled_in(operands: tuple[object, ...]) -> list[Any]:
    """A variant takes a descriptor of any shape."""
    return [*leaves(tuple(o.base if type(o) is Descriptor else o for o in operands))]


@contextmanager
def _reporting_compiles() -> Iterator[None]:
    settings, other = triton.knobs.compilation, triton.knobs.compilation.listener

    def listen(**event: Any) -> None:
        if not event["cache_hit"]:
            report_compile("its Triton kernels for this shape")
        if other is not None:
            other(**event)

    settings.listener = listen
    try:
        yield
    finally:
        settings.listener = other


class Variant(NamedTuple):
    """A launch's `TritonKernel`, with examples in place of any symbols."""

    kernel: Any
    operands: tuple[object, ...]
    numbers: tuple[int, ...]

    @staticmethod
    def all_of(origin: Origin) -> list["Variant"]:
        made = launches_of(origin)
        return [Variant(kernel, *map_leaves(example, args[1:])) for kernel, args in made]

    def compile(self, **options: Any) -> Any:
        kernel = self.kernel
        # Without fused multiply-adds, which are not every Triton's default, sums have other bits.
        options |= {"enable_fp_fusion": True, "launch_pdl": kernel.limits.use_pdl}
        options |= {"num_warps": kernel.warps, "num_stages": kernel.stages}
        options |= {"maxnreg": kernel.registers}
        args = *for_triton(self.operands), *self.numbers, *kernel.constants
        private_api.hash_callees_first(kernel.function)
        with _reporting_compiles():
            return kernel.function.warmup(*args, grid=(1,), **options)

    def serves(self, launch: Launch) -> bool:
        """Whether its binary can make that launch."""
        own, (kernel, (_, operands, _)) = self.kernel, launch
        if key_of(kernel, ()) != key_of(own, ()):
            return False
        ours, theirs = _compiled_in(self.operands), _compiled_in(operands)
        return len(ours) == len(theirs) and all(map(_suits, ours, theirs))
