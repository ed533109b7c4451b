"""Launching kernels with little host time, and with little GPU time between them."""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from moe_comm.shape import Target
from moe_comm.tape import Launch, recording

_WARPS_PER_SM = 256  # Four times what fits, so that SMs finish at about the same time.

_SCRATCH = 2  # Parameters that Triton adds, for memory that these kernels do not use.

_compiled: dict[tuple[Any, ...], Any] = {}


@triton.jit
def take_turn(CHAINED: tl.constexpr, BESIDE: tl.constexpr = False) -> None:
    """How a kernel starts, before it touches memory; see `Target.chained`.

    With BESIDE it does not wait for the kernel before, which must be one of this package's and
    must write nothing that this one uses. That one has taken its turn, so all before it have
    ended. Such a kernel finishes with `end_turn`.
    """
    if CHAINED:
        if BESIDE:
            # Drops any copy of those kernels' memory that this SM had cached.
            tl.inline_asm_elementwise("fence.acq_rel.gpu; // $0", "=r", [], tl.int32, False, 1)
        else:
            gdc_wait()
        gdc_launch_dependents()


@triton.jit
def end_turn(CHAINED: tl.constexpr, BESIDE: tl.constexpr) -> None:
    """One program outlasts the kernel before, or the next kernel could overtake that one."""
    if CHAINED and BESIDE:
        if tl.program_id(0) == 0:
            gdc_wait()


def _describe(operands: tuple[Any, ...], traits: list[Any]) -> list[Any]:
    """Appends all that Triton specialises a kernel on."""
    for operand in operands:
        if operand is None:
            traits.append(None)
        elif type(operand) is int:
            traits.append((operand == 1, operand % 16 == 0, operand < 2**31))
        elif isinstance(operand, tuple):
            _describe(operand, traits)
        else:
            traits.append((operand.dtype, operand.data_ptr() % 16 == 0))
    return traits


def _parameters(args: tuple[Any, ...], types: Any, values: list[int], pointers: list[int]) -> None:
    """Appends the arguments that were not compiled in."""
    for arg, kind in zip(args, types, strict=True):
        if isinstance(kind, tuple):
            _parameters(arg, kind, values, pointers)
        elif kind.startswith("*"):
            pointers.append(len(values))
            values.append(arg.data_ptr())
        elif kind != "constexpr":
            values.append(arg)


def as_launch(compiled: Any, blocks: int, chained: bool, args: tuple[Any, ...]) -> Launch:
    """For `launch_loaded` (tape.h)."""
    threads, shared = 32 * compiled.metadata.num_warps, compiled.metadata.shared
    values, pointers = [compiled.function, blocks, threads, shared, chained, 0], list[int]()
    _parameters(args, compiled.src.signature.values(), values, pointers)
    values += [0] * _SCRATCH
    values[5] = len(values) - 6
    return Launch(None, values, pointers)


def launch(
    kernel: Any,
    target: Target,
    units: int,
    warps: int,
    operands: tuple[Any, ...],
    numbers: tuple[int, ...],
    constants: tuple[Any, ...],
) -> None:
    """Runs a kernel that loops over `units` of work, on as many programs as the target allows.

    The kernel takes tensors and tuples, then int32s that it is not specialised on, then its
    constexprs, and last CHAINED. After the first call, Triton's slower lookup is left out.
    """
    # The GPU spreads programs over SMs, so a bound on SMs is a bound on programs.
    most = target.sms if target.bounded else target.sms * (_WARPS_PER_SM // warps)
    grid = max(1, min(units, most)), 1, 1
    key = id(kernel), target, warps, constants, *_describe(operands, [])
    args = *operands, *map(int, numbers), *constants, target.chained
    if (compiled := _compiled.get(key)) is not None:
        compiled[grid](*args, stream=target.stream())
    else:
        compiled = _compiled[key] = kernel[grid](*args, num_warps=warps, launch_pdl=target.chained)
    if (launches := recording.get()) is not None:
        args = *operands, *numbers, *constants, target.chained  # With any `RowCount` as it came.
        launches.append(as_launch(compiled, grid[0], target.chained, args))
