"""Launches Triton kernels, with programmatic dependent launch (PDL) where the GPU has it."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import wraps
from typing import Any, NamedTuple, ParamSpec

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from moe_comm.formats.config import ceil_div, power_of_two
from moe_comm.triton_kernels.descriptors import Descriptor, for_triton
from moe_comm.triton_kernels.variants import Origin, example, key_of
from moe_comm.triton_kernels.verify import build_checked
from moe_comm.utils import private_api
from moe_comm.utils.device import DeviceLimits
from moe_comm.utils.launch import as_number, issue, map_leaves
from moe_comm.utils.symbolic import minimum

_WARPS_PER_SM = 256  # Four times what fits, so that SMs finish at about the same time.

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

P = ParamSpec("P")

_compiled: dict[tuple[object, ...], Any] = {}
_origin: ContextVar[Origin] = ContextVar("origin")


@triton.jit
def pdl_wait(USE_PDL: tl.constexpr, SKIP_WAIT: tl.constexpr = False) -> None:
    """Waits for the previous kernel, and lets the next one load. Every kernel starts with it.

    SKIP_WAIT runs this kernel beside the previous one, which must be ours and must write nothing
    that this one uses. That one has waited, so all before it have ended. End with `pdl_finish`.
    """
    if USE_PDL:
        if SKIP_WAIT:
            # Drops any copy of those kernels' memory that this SM had cached.
            tl.inline_asm_elementwise("fence.acq_rel.gpu; // $0", "=r", [], tl.int32, False, 1)
        else:
            gdc_wait()
        gdc_launch_dependents()


@triton.jit
def pdl_finish(USE_PDL: tl.constexpr, SKIP_WAIT: tl.constexpr) -> None:
    """Block 0 makes the wait that was skipped, so this kernel's end implies the previous one's."""
    if USE_PDL and SKIP_WAIT:
        if tl.program_id(0) == 0:
            gdc_wait()


@triton.jit
def pdl_wait_alone(USE_PDL: tl.constexpr) -> None:
    """For a kernel that takes most of an SM's shared memory. The next one loads when it has ended.

    An SM gives that memory back to L1 only while it is empty, and copies are slow with a small L1.
    """
    if USE_PDL:
        gdc_wait()


class Tile(NamedTuple):
    rows: int
    cols: int
    warps: int

    def units(self, items: int, width: int) -> int:
        return ceil_div(items, self.rows) * ceil_div(width, self.cols)


class Tiling(NamedTuple):
    """The size of a kernel's tiles. One program that has an SM to itself needs large ones."""

    warps: int
    bytes_per_thread: int
    widest: int  # Columns.

    def tile(self, width: int, itemsize: int, narrowest: int = 1) -> Tile:
        elements = self.warps * 32 * self.bytes_per_thread // max(itemsize, 2)
        cols = max(min(power_of_two(width), self.widest, elements), narrowest)
        return Tile(min(elements // cols, self.warps * 32), cols, self.warps)


def _parameters(args: tuple[Any, ...], types: tuple[Any, ...]) -> Iterator[Any]:
    """The arguments that were not compiled in."""
    for arg, kind in zip(args, types, strict=True):
        if isinstance(kind, tuple):
            yield from _parameters(arg, kind)
        elif type(arg) is Descriptor:
            yield from (arg, *arg.shape, *arg.strides)
        elif kind != "constexpr":
            yield as_number(arg)


class TritonKernel(NamedTuple):
    function: Any
    limits: DeviceLimits
    warps: int
    constants: tuple[object, ...]
    stages: int  # Of the pipeline that feeds a loop's matrix products.
    registers: int | None  # The most for a thread.
    origin: Origin

    def _binary(self, operands: tuple[object, ...]) -> Any:
        """After the first time, Triton's slower lookup is left out."""
        if (key := key_of(self, operands)) not in _compiled:
            _compiled.update(build_checked(self.origin))
        return _compiled[key]

    def __call__(self, blocks: int, operands: tuple[object, ...], numbers: tuple[int, ...]) -> None:
        if not blocks:
            return
        grid, args = (blocks, 1, 1), (*for_triton(operands), *numbers, *self.constants)
        if INTERPRETED.value:
            return self.function[grid](*args)
        self._binary(operands)[grid](*args, stream=self.limits.stream())

    def lower(self, blocks: int, operands: tuple[object, ...], numbers: tuple[int, ...]) -> Any:
        """Compiles and loads it, and returns the values of `launch_triton` (launch_plan.h)."""
        compiled = self._binary(map_leaves(example, operands))
        compiled[1, 1, 1]  # Loads it, and launches nothing.
        handle, threads, shared, types = private_api.triton_abi(compiled)
        args = *operands, *numbers, *self.constants
        values: list[Any] = [*_parameters(args, types), *[0] * private_api.TRITON_SCRATCH]
        places = [at for at, value in enumerate(values) if type(value) is Descriptor]
        encodings = [len(places)]
        for at, (swizzle, box) in zip(places, private_api.tma_boxes(compiled), strict=True):
            encodings += at, *values[at].encoding(swizzle, box)
            values[at] = 0
        header = handle, blocks, threads, shared, self.limits.use_pdl, len(values)
        return None, [*header, *values, *encodings]


def checked(wrapper: Callable[P, None]) -> Callable[P, None]:
    """For a function that calls `launch`. Its name must be that of a reference and of a sample."""

    @wraps(wrapper)
    def call(*args: P.args, **kwargs: P.kwargs) -> None:
        token = _origin.set((call, args, kwargs))
        try:
            wrapper(*args, **kwargs)
        finally:
            _origin.reset(token)

    return call


def launch(
    function: Any,
    limits: DeviceLimits,
    units: int,
    warps: int,
    operands: tuple[object, ...],
    numbers: tuple[int, ...],
    constants: tuple[object, ...],
    stages: int = 3,
    registers: int | None = None,
) -> None:
    """Runs a kernel that loops over `units` of work, on as many programs as the limits allow.

    The kernel takes tensors and tuples, then int32s that it is not specialised on, then its
    constexprs, and last USE_PDL. With no units, nothing is launched.
    """
    # The GPU spreads programs over SMs, so a bound on SMs is a bound on programs.
    most = limits.sms if limits.sm_limited else limits.sms * (_WARPS_PER_SM // warps)
    kernel = TritonKernel(
        function, limits, warps, (*constants, limits.use_pdl), stages, registers, _origin.get()
    )
    issue(kernel, minimum(units, most), operands, numbers)
