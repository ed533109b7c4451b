"""Checks each variant against its reference when it is first compiled, since compilers have bugs.

The very binary that a call will launch runs on the kernel's samples. The verdict goes into Triton's
cache, so a warm start only reads it.
"""

import hashlib
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import triton
from triton.runtime.cache import get_cache_manager

from moe_comm.errors import MoECommError
from moe_comm.triton_kernels.descriptors import for_triton
from moe_comm.triton_kernels.variants import Origin, Variant, key_of, launches_of
from moe_comm.utils.aside import run_aside
from moe_comm.utils.device import wait_for

SWITCH = "MOE_COMM_CHECK_KERNELS"
_REVISION = 2  # Of the samples. Raise it to have every cached binary checked again.
_BUILDS: tuple[dict[str, str], ...] = ({}, {"ptx_options": "--opt-level=0"})
_MOST_BLOCKS = 5  # So that each program of a small sample still goes round its loop.
_RIGHT = "right"


def _launch(variants: list[Variant], binaries: list[Any], origin: Origin) -> None:
    for variant, binary, launch in zip(variants, binaries, launches_of(origin), strict=True):
        kernel, (blocks, operands, numbers) = launch
        if not (blocks and variant.serves(launch)):
            raise MoECommError(
                f"moe_comm has no sample for this variant of {kernel.function.__name__}, which is "
                f"a bug. {SWITCH}=0 runs it unchecked. Its constants are {kernel.constants}."
            )
        grid = min(blocks, _MOST_BLOCKS), 1, 1
        stream = torch.cuda.current_stream().cuda_stream
        binary[grid](*for_triton(operands), *numbers, *kernel.constants, stream=stream)


def _faults(origin: Origin, binaries: list[Any], seed: int) -> Iterator[str]:
    function, args, kwargs = origin
    variants = Variant.all_of(origin)
    device = torch.device("cuda", variants[0].kernel.limits.gpu)

    def run(*sample: Any) -> None:
        _launch(variants, binaries, (function, sample, {}))

    def finish() -> None:
        wait_for(torch.cuda.current_stream().record_event())

    samples = import_module("moe_comm.kernel_samples")  # A warm start does without them.
    for sample in samples.for_call(function.__name__, args, kwargs, seed):
        if fault := sample.fault(run, device, finish):
            yield fault


def find_fault(origin: Origin, binaries: list[Any], seed: int = 0) -> str | None:
    """Runs a call's binaries on its samples, and says how they differ from the reference."""
    gpu = launches_of(origin)[0].kernel.limits.gpu
    return run_aside(gpu, partial(next, _faults(origin, binaries, seed), None))


def _verdict(origin: Origin, binaries: list[Any], gpu: int) -> str:
    digest = hashlib.sha256(f"{_REVISION} {torch.cuda.get_device_name(gpu)}".encode())
    for binary in binaries:
        digest.update(binary.asm["cubin"])
    # This is the folder of the first binary's own files.
    cache, name = get_cache_manager(binaries[0].hash), f"moe_comm-{digest.hexdigest()[:32]}.verdict"
    if path := cache.get_file(name):
        return Path(path).read_text()
    try:
        verdict = find_fault(origin, binaries) or _RIGHT
    except torch.AcceleratorError as error:
        error.add_note(
            f"moe_comm was checking its kernel {origin[0].__name__}. If this happens again, the "
            "compiler has made it wrongly: try another Triton, or DISABLE_PTXAS_OPT=1."
        )
        raise
    with suppress(OSError):  # With a read-only cache, each process checks again.
        cache.put(verdict, name, binary=False)
    return verdict


def build_checked(origin: Origin) -> dict[tuple[object, ...], Any]:
    """Compiles all that a call launches. Returns the binaries by `key_of`.

    Binaries that give wrong values are built again without ptxas's optimisations.
    """
    variants, faults = Variant.all_of(origin), list[str]()
    name, first = origin[0].__name__, variants[0].kernel
    what = f"Triton {triton.__version__} made a wrong {name} kernel for {first.constants}"
    for options in _BUILDS:
        binaries = [variant.compile(**options) for variant in variants]
        unchecked = os.environ.get(SWITCH) == "0"
        if unchecked or (verdict := _verdict(origin, binaries, first.limits.gpu)) == _RIGHT:
            if faults:
                logging.getLogger("moe_comm").warning(
                    "%s: %s. moe_comm uses a build without optimisations, which is right but "
                    "slower. Another Triton may not need it.",
                    *(what, faults[0]),
                )
            return {key_of(*v[:2]): binary for v, binary in zip(variants, binaries, strict=True)}
        faults.append(verdict)
    raise MoECommError(
        f"{what}, with and without optimisations: {faults[0]}. This call has not run it. Use "
        "another Triton, or another id dtype or num_sms, which compile differently."
    )
