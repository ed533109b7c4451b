"""Compiles the extension's two modules on first use, caches them, and loads them."""

import ctypes
import hashlib
import importlib.util
import os
import re
import shutil
import socket
import subprocess
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import pybind11
import torch
from filelock import FileLock, Timeout

from moe_comm.errors import MoECommError
from moe_comm.utils.launch import report_compile

_SOURCES = Path(__file__).parents[2] / "csrc"
_HOST_LIBRARY = "libnvshmem_host.so.3"
_BOOTSTRAP_PLUGIN = "nvshmem_bootstrap_uid.so.3"
_FLAGS = ["-std=c++17", "-O2", "-lineinfo", "-Xcompiler=-fPIC,-fvisibility=hidden"]
_SECONDS = 600

# What a failed compile prints, and what to do about it.
_REMEDIES = {
    "Unsupported gpu architecture": "Set CUDA_HOME to a CUDA toolkit that knows this GPU",
    "Python.h": "Install Python's headers, such as the package python3-dev",
    "unsupported (GNU|clang) version": "Set NVCC_CCBIN to a g++ that this nvcc supports",
    "(gcc|g\\+\\+|cc1plus).*(No such file|not found|cannot execute)|host compiler": "Install g++",
    "No space left": "Free some space, or set MOE_COMM_CACHE and TMPDIR to other folders",
    "nvlink|newer than toolkit": "Use the nvcc and the NVSHMEM wheel of PyTorch's CUDA version",
    "Killed|signal": "The compiler was stopped. Give it more memory, and run this again",
}


class Module(NamedTuple):
    name: str
    sources: tuple[str, ...]
    flags: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    headers: Path = _SOURCES  # Where `#include <...>` looks first.


CORE = Module(
    "_moe_comm_core",
    (
        "bindings.cpp",
        "launch_plan.cpp",
        "ipc.cpp",
        "exits.cpp",
        "runtime.cu",
        "copy.cu",
        "reduce.cu",
        "signals.cu",
        "chain.cu",
        "gemm_signals.cu",
        "decode_dispatch.cu",
        "decode_combine.cu",
        "ll_dispatch.cu",
        "ll_combine.cu",
    ),
    (),
    ("-ldl",),
)
# Only ranks on several nodes build this. PyTorch may hold another copy of the device library, so
# this one's symbols are kept private.
NETWORK = Module(
    "_moe_comm_network",
    ("rdma_bindings.cpp", "rdma.cu"),
    ("-rdc=true",),
    ("-lnvshmem_device", "-Xlinker=--exclude-libs,ALL"),
)


def _wheel_folders() -> list[Path]:
    spec = importlib.util.find_spec("nvidia")
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or []]


def find_nvshmem() -> Path:
    for folder in _wheel_folders():
        if (folder / "nvshmem" / "lib" / _HOST_LIBRARY).exists():
            return folder / "nvshmem"
    raise MoECommError(
        "NVSHMEM is not installed. Install nvidia-nvshmem-cu12 or nvidia-nvshmem-cu13, whichever "
        "matches PyTorch's CUDA"
    )


def nvshmem_version() -> tuple[int, ...]:
    """The wheel's, read without loading it."""
    text = "".join(path.read_text() for path in _version_headers(find_nvshmem()))
    parts = (re.search(rf"VENDOR_{n}_VERSION\s+(\d+)", text) for n in ("MAJOR", "MINOR", "PATCH"))
    return tuple(int(part[1]) if part else 0 for part in parts)


def nvshmem_plugins() -> tuple[str, ...]:
    """The transports that the wheel has."""
    files = find_nvshmem().glob("lib/nvshmem_transport_*.so*")
    return tuple(sorted({file.name.partition(".")[0].rpartition("_")[2] for file in files}))


def _version_headers(nvshmem: Path) -> list[Path]:
    return sorted(nvshmem.glob("include/**/*version*.h"))


def _wheels_nvcc() -> list[str]:
    """NVIDIA's compiler wheels, if all that it needs are there. Only CUDA 13 has them."""
    if str(torch.version.cuda).startswith("12"):
        return []
    parts = "nvvm/bin/cicc", "include/crt", "include/nv/target", "lib/libcudart_static.a"
    homes = (folder / "cu13" for folder in _wheel_folders())
    return [str(home / "bin/nvcc") for home in homes if all((home / p).exists() for p in parts)]


def find_nvcc() -> Path:
    home = os.environ.get("CUDA_HOME")
    system = shutil.which("nvcc"), "/usr/local/cuda/bin/nvcc"
    for candidate in home and f"{home}/bin/nvcc", *_wheels_nvcc(), *system:
        if candidate and os.access(candidate, os.X_OK):
            return Path(candidate)
    raise MoECommError(
        "nvcc was not found. Install moe_comm with its cu13 extra, or set CUDA_HOME to a toolkit"
    )


def _cache_folder() -> Path:
    if folder := os.environ.get("MOE_COMM_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moe_comm"


def _name(module: Module, arch: int, nvshmem: Path) -> str:
    """The library's file name, with a hash of all that decides whether a build can be loaded."""
    digest = hashlib.sha256(" ".join([*_FLAGS, *module.flags, *module.libraries]).encode())
    sources = sorted(_SOURCES.iterdir()) + sorted(module.headers.iterdir())
    for path in sources + _version_headers(nvshmem):
        digest.update(path.read_bytes())
    # The wheels for CUDA 12 and 13 have the same headers.
    digest.update(str((nvshmem / "lib" / _HOST_LIBRARY).stat().st_size).encode())
    suffix = sysconfig.get_config_var("EXT_SUFFIX")
    return f"{module.name}-sm{arch}-{digest.hexdigest()[:16]}{suffix}"


def _run(command: list[str], log: Path) -> None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        raise MoECommError(f"nvcc did not finish within {_SECONDS} s") from None
    if done.returncode:
        output = done.stdout + done.stderr
        log.write_text(f"{' '.join(command)}\n{output}")
        cause = re.search(r".*(error|fatal).*", output)
        known = (remedy for sign, remedy in _REMEDIES.items() if re.search(sign, output))
        raise MoECommError(
            f"the extension did not compile: {cause[0][-200:] if cause else 'nvcc failed'}. "
            f"{next(known, 'Run `moe-comm doctor` to check the toolkit')}. "
            f"The whole output is in {log}"
        )


def _compile(module: Module, arch: int, nvshmem: Path, library: Path) -> None:
    compiler = find_nvcc()
    nvcc = [str(compiler), f"-gencode=arch=compute_{arch},code=sm_{arch}"]
    nvcc += [*_FLAGS, *module.flags, f"-DMOE_COMM_MODULE={module.name}"]
    nvcc.append(f"-DMOE_COMM_ARCH={arch}")
    python = pybind11.get_include(), sysconfig.get_path("include")
    includes = module.headers, _SOURCES, nvshmem / "include", *python
    log = library.with_suffix(".log")
    # On NFS and Lustre the lock may hold within one host only, so others' folders may be in use.
    prefix = f"{library.stem}.part-{socket.gethostname()}."
    for stale in library.parent.glob(f"{prefix}*"):  # From a build that was killed.
        shutil.rmtree(stale, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=library.parent) as scratch:
        sources = [_SOURCES / name for name in module.sources]
        objects = [f"{scratch}/{path.stem}.o" for path in sources]
        commands = [
            [*nvcc, *(f"-I{path}" for path in includes), "-c", str(source), "-o", output]
            for source, output in zip(sources, objects, strict=True)
        ]
        with ThreadPoolExecutor(len(commands)) as pool:
            list(pool.map(_run, commands, [log] * len(commands)))
        linked = f"{scratch}/library.so"
        folders = nvshmem / "lib", compiler.parents[1] / "lib"  # The wheels' nvcc looks in lib64.
        libraries = *(f"-L{path}" for path in folders), *module.libraries, f"-l:{_HOST_LIBRARY}"
        _run([*nvcc, "-shared", *objects, *libraries, "-o", linked], log)
        os.replace(linked, library)  # An interrupted build never leaves half a library.


def build(arch: int, module: Module = CORE) -> Path:
    """The library for a compute capability (90 for 9.0). Needs no GPU.

    Of processes that ask at once, one compiles and the others wait for it.
    """
    nvshmem = find_nvshmem()
    library = _cache_folder() / _name(module, arch, nvshmem)
    if os.path.exists(library):
        return library
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock"), timeout=2 * _SECONDS):
            if not library.exists():
                report_compile(f"its extension for sm_{arch} into {library.parent}")
                _compile(module, arch, nvshmem, library)
    except Timeout as error:
        raise MoECommError(f"another process's build holds {error.lock_file}; end it") from None
    except OSError as error:
        raise MoECommError(
            f"the extension cannot be built in {library.parent} ({error.strerror}). Set "
            "MOE_COMM_CACHE to a folder that can be written, or fill this one in advance with "
            f"`moe-comm build --arch {arch / 10}`"
        ) from error
    return library


def _import(arch: int, module: Module) -> ModuleType:
    library = build(arch, module)
    # The first is loaded by its path, so that the extension finds it under any library search
    # path. The second must be loaded before NVSHMEM starts, for csrc/exits.h.
    for name in _HOST_LIBRARY, _BOOTSTRAP_PLUGIN:
        ctypes.CDLL(str(find_nvshmem() / "lib" / name))
    spec = importlib.util.spec_from_file_location(module.name, library)
    assert spec is not None and spec.loader is not None
    try:
        native = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(native)
    except ImportError as error:
        raise MoECommError(f"the extension cannot be loaded ({error}). Delete that file") from None
    if native.arch != arch:
        raise MoECommError(
            f"{library} was built for sm_{native.arch}, and this GPU is sm_{arch}. Delete that file"
        )
    return native


@cache
def load_network(arch: int, module: Module) -> ModuleType:
    """NVSHMEM must be up."""
    network = _import(arch, module)
    network.attach()
    return network


loaded: dict[int, ModuleType] = {}  # By architecture, what `load` has returned.


def load(arch: int) -> ModuleType:
    if arch in loaded:
        return loaded[arch]
    native = _import(arch, CORE)
    versions = native.built_version(), native.loaded_version()
    built, found = (".".join(map(str, version)) for version in versions)
    if built != found:
        raise MoECommError(
            f"the NVSHMEM wheel is version {built}, but this process had already loaded {found}. "
            "Take the other NVSHMEM off LD_LIBRARY_PATH"
        )
    return loaded.setdefault(arch, native)
