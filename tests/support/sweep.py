"""Compares Triton's binaries with the reference kernels, for many shapes, on a GPU and all cores.

It is `make test-shapes`. It uses no verdict of an earlier check, and no build but the usual one.
"""

import argparse
import multiprocessing
import os
import re
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import torch
from support.shapes import Shape, calls_for

from moe_comm.triton_kernels.variants import Variant
from moe_comm.triton_kernels.verify import find_fault
from moe_comm.utils.device import DeviceLimits

SHAPES = 100
# ptxas 12.8 to 13.0 can lose the constant of such an instruction, so no kernel may have one.
PACKED_INTEGERS = re.compile(r"\b\w+\.[su]16x2\b")


def check_shape(seed):
    """Returns the kernel of each binary, by its hash, and what was wrong."""
    kernels, faults = {}, []
    for origin in calls_for(seed, DeviceLimits.of(torch.device("cuda", 0))):
        variants, fault = Variant.all_of(origin), None
        try:
            binaries = [variant.compile() for variant in variants]
            if not {binary.hash for binary in binaries} <= {*kernels}:
                kernels |= {binary.hash: binary.name for binary in binaries}
                fault = find_fault(origin, binaries, seed)
                if packed := PACKED_INTEGERS.search("".join(b.asm["ptx"] for b in binaries)):
                    fault = f"{fault or 'its values are right'}, and its PTX has {packed[0]}"
        except Exception:
            fault = traceback.format_exc()
        if fault:
            faults.append(f"{origin[0].__name__}{variants[0].kernel.constants}: {fault}")
    return kernels, faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first shape's seed")
    parser.add_argument("--shapes", type=int, default=SHAPES)
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    if not torch.cuda.device_count():
        sys.exit("the sweep needs a GPU")
    seeds, start = range(options.first, options.first + options.shapes), time.monotonic()
    kernels, wrong = {}, 0
    # Without MPS, an illegal access ends only its own worker's context.
    os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as workers:
        for seed, (checked, faults) in zip(seeds, workers.map(check_shape, seeds), strict=True):
            kernels |= checked
            wrong += len(faults)
            print(f"{seed:4} {time.monotonic() - start:4.0f} s {len(kernels):5} variants", end=" ")
            print(*Shape.of(seed), *(f"\n  WRONG {fault}" for fault in faults), flush=True)
    print(*(f"{n:5} {name}" for name, n in sorted(Counter(kernels.values()).items())), sep="\n")
    print(f"{len(kernels)} variants in {time.monotonic() - start:.0f} s: {wrong} wrong")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
