"""`moe-comm build`: compiles the extension ahead of time, with or without a GPU."""

import argparse
import os
import re
import sys
from typing import Any

import torch

from moe_comm.cluster.gpus import OLDEST_ARCH
from moe_comm.errors import MoECommError
from moe_comm.transports.nvshmem import build

# The names that TORCH_CUDA_ARCH_LIST may have in place of numbers.
_FAMILIES = {
    "volta": "7.0",
    "turing": "7.5",
    "ampere": "8.0 8.6",
    "ada": "8.9",
    "hopper": "9.0",
    "blackwell": "10.0 10.3 12.0",
}


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "build",
        help="compile the extension now, as for a container image",
        description="Compiles the extension into MOE_COMM_CACHE, by default ~/.cache/moe_comm.",
    )
    parser.add_argument(
        "--arch",
        nargs="+",
        metavar="X.Y",
        help="compute capabilities; by default TORCH_CUDA_ARCH_LIST, or else this machine's GPUs",
    )
    parser.add_argument(
        "--one-node", action="store_true", help="leave out the module for several nodes"
    )
    parser.set_defaults(run=run)


def parse(name: str, text: str) -> list[int]:
    """Takes what PyTorch takes. The suffixes change nothing here."""
    archs = set()
    for word in re.split(r"[\s;,]+", text.strip(" ;,")):
        plain = word.lower().removesuffix("+ptx")
        for number in _FAMILIES.get(plain, plain).split() or [""]:
            if not (match := re.fullmatch(r"(\d+)\.(\d)[af]?", number)):
                raise MoECommError(f"{name} has {word!r}. Give compute capabilities, such as 9.0.")
            archs.add(int(match[1] + match[2]))
    return sorted(archs)


def wanted(words: list[str] | None) -> list[int]:
    name, text = "--arch", " ".join(words or ())
    if not words:
        name, text = "TORCH_CUDA_ARCH_LIST", os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    if not words and text.strip() in ("", "native"):
        gpus = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
        if not (text := " ".join(f"{major}.{minor}" for major, minor in gpus)):
            raise MoECommError("there is no GPU to build for. Pass --arch, such as --arch 9.0.")
        name = "this machine"
    archs = parse(name, text)
    if old := [arch / 10 for arch in archs if arch < OLDEST_ARCH]:
        remark = f"{name} has {old}, and the extension needs {OLDEST_ARCH / 10} or later"
        if words or len(old) == len(archs):
            raise MoECommError(f"{remark}. Older GPUs use the collective transport.")
        print(f"moe-comm: {remark}; building the rest", file=sys.stderr)
    return [arch for arch in archs if arch >= OLDEST_ARCH]


def run(options: argparse.Namespace) -> int:
    for arch in wanted(options.arch):
        for module in (build.CORE,) if options.one_node else (build.CORE, build.NETWORK):
            print(build.build(arch, module), flush=True)
    return 0
