"""What one rank finds on its machine, and what follows when ranks compare their findings."""

import platform
import re
import subprocess
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

import moe_comm
from moe_comm.cluster import topology
from moe_comm.cluster.finding import Finding
from moe_comm.cluster.gpus import OLDEST_ARCH, Gpu, read_gpu
from moe_comm.cluster.host import Host, identity, read_host
from moe_comm.cluster.launch_faults import Process, RankInfo
from moe_comm.cluster.network import Network, Nvshmem, assess, has_gdrcopy
from moe_comm.cluster.topology import Nodes
from moe_comm.errors import MoECommError
from moe_comm.transports.nvshmem import build

T = TypeVar("T")

_OLDEST_NVSHMEM = 3, 4, 5
_ITS_PLUGINS = "ibdevx", "ibgda", "ibrc", "libfabric", "ucx"


class Machine(NamedTuple):
    name: str
    versions: dict[str, str | None]
    compiler: str | None
    gpus: list[Gpu]
    host: Host
    unreadable: list[str]  # What could not be looked at, and why.
    process: Process | None = None  # Under a launcher, the rank's.
    plugins: tuple[str, ...] = _ITS_PLUGINS  # NVSHMEM's.
    others_have_gdrcopy: bool = True

    @property
    def network(self) -> Network:
        """With no GPU or no NVSHMEM, it is what a usual GPU and the oldest NVSHMEM would get."""
        dmabuf = bool(self.gpus) and all(gpu.dmabuf for gpu in self.gpus)
        ordering = min((gpu.rdma_ordering for gpu in self.gpus), default=100)
        gpu = Gpu("", "", OLDEST_ARCH, 1, dmabuf=dmabuf, rdma_ordering=ordering)
        nvshmem = Nvshmem(_numbers(self.versions["nvshmem"]) or _OLDEST_NVSHMEM, self.plugins)
        return assess(self.host, gpu, nvshmem, self.others_have_gdrcopy and has_gdrcopy(self.host))


def in_one_job(ranks: list[tuple[Machine, int]]) -> list[tuple[Machine, int]]:
    """Tells each rank's machine what it needs to know of the others."""
    everywhere = all(has_gdrcopy(machine.host) for machine, _ in ranks)
    return [(machine._replace(others_have_gdrcopy=everywhere), gpu) for machine, gpu in ranks]


class TransportChoice(NamedTuple):
    transport: str
    reason: str
    nodes: Nodes | None


def _numbers(version: str | None) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version or "")[:3]))


def _nvcc_version(nvcc: Path) -> str:
    output = subprocess.run([nvcc, "--version"], capture_output=True, text=True, timeout=60).stdout
    return re.findall(r"release (\d+\.\d+)", output)[0]


def examine(root: Path = Path("/")) -> Machine:
    unreadable = []

    def attempt(what: str, read: Callable[[], T]) -> T | None:
        try:
            return read()
        except (MoECommError, metadata.PackageNotFoundError):  # It is not installed.
            return None
        except Exception as error:
            unreadable.append(f"{what} ({type(error).__name__}: {str(error).strip()[:200]})")
            return None

    host, nvcc = read_host(root), attempt("nvcc", build.find_nvcc)
    versions = {
        "moe_comm": moe_comm.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": attempt("Triton", lambda: metadata.version("triton")),
        "cuda": torch.version.cuda,
        "driver": host.driver,
        "nvcc": None if nvcc is None else attempt(str(nvcc), partial(_nvcc_version, nvcc)),
        "nvshmem": attempt("NVSHMEM", lambda: ".".join(map(str, build.nvshmem_version()))),
    }
    count = attempt("the GPUs", torch.cuda.device_count) or 0
    gpus = [attempt(f"GPU {index}", partial(read_gpu, index)) for index in range(count)]
    compiler = None if nvcc is None else str(nvcc)
    plugins = attempt("NVSHMEM", build.nvshmem_plugins) or _ITS_PLUGINS
    found = [gpu for gpu in gpus if gpu]
    return Machine(identity(), versions, compiler, found, host, unreadable, plugins=plugins)


def _software_faults(machine: Machine) -> Iterator[Finding]:
    versions = machine.versions
    cuda, nvcc, nvshmem = (_numbers(versions[name]) for name in ("cuda", "nvcc", "nvshmem"))
    wheel = f"nvidia-nvshmem-cu{cuda[0] if cuda else 13}"
    if not nvshmem:
        yield Finding("error", "NVSHMEM is not installed", f"Run `pip install {wheel}`.")
    elif nvshmem < _OLDEST_NVSHMEM:
        problem = f"NVSHMEM {versions['nvshmem']} is older than any that moe_comm is tested with"
        yield Finding("warning", problem, f"Run `pip install --upgrade {wheel}`.")
    if not nvcc:
        remedy = "Install moe_comm with its cu13 extra, or set CUDA_HOME to a CUDA toolkit."
        yield Finding("error", "there is no working nvcc to build the extension", remedy)
    elif cuda and nvcc[0] != cuda[0]:
        problem = f"nvcc is version {versions['nvcc']}, and PyTorch has CUDA {versions['cuda']}"
        yield Finding("warning", problem, f"Set CUDA_HOME to a CUDA {cuda[0]} toolkit.")
    if not versions["triton"]:
        yield Finding("error", "Triton is not installed", "Run `pip install triton`.")


def _gpu_faults(machine: Machine) -> Iterator[Finding]:
    gpus = machine.gpus
    if not gpus:
        remedy = "Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        if not machine.versions["cuda"]:
            remedy = "This PyTorch is a CPU build. To use GPUs, install a CUDA build."
        yield Finding("warning", "PyTorch sees no GPU", remedy)
    if any(gpu.arch < OLDEST_ARCH for gpu in gpus):
        problem = f"a GPU has a compute capability below {OLDEST_ARCH / 10}"
        yield Finding("error", problem, "Hide it with CUDA_VISIBLE_DEVICES.")
    if cut_off := [index for index, gpu in enumerate(gpus) if gpu.no_access]:
        yield Finding(
            "warning" if machine.network.kind else "error",
            f"GPUs {cut_off} lack peer access to some others, so only a NIC can join them",
            "Turn off ACS on the PCIe switches and put the IOMMU in passthrough mode (iommu=pt), "
            "or choose GPUs that `nvidia-smi topo -p2p r` shows as OK.",
        )
    if len(gpus) > 1 and all(gpu.nvlinks == 0 for gpu in gpus):
        yield Finding(
            "warning",
            "the GPUs have no NVLink, so rows move at the speed of PCIe",
            "moe_comm needs no NVLink. Pass fp8=True to halve the bytes.",
        )


def findings(machine: Machine, needs_network: bool) -> list[Finding]:
    """A fault is an error only if it keeps these ranks from the nvshmem transport."""
    remedy = "Repair or reinstall it."
    found = [Finding("warning", f"{what} could not be read", remedy) for what in machine.unreadable]
    found += _gpu_faults(machine)
    if machine.gpus:
        found += _software_faults(machine)
    for finding in machine.network.findings:
        if needs_network or finding.severity == "warning":
            found.append(finding)
        else:
            problem = f"{finding.problem} (one node needs no network)"
            found.append(Finding("warning", problem, finding.remedy))
    return found


def differences(machines: list[Machine]) -> list[Finding]:
    """`machines` has each rank's."""
    values: dict[str, dict[object, list[int]]] = defaultdict(lambda: defaultdict(list))
    # These name one host's own devices.
    local = "NVSHMEM_HCA_LIST", "NVSHMEM_HCA_PE_MAPPING", "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME"
    names = {n for m in machines for n in m.host.variables if n.startswith("NVSHMEM_")} - {*local}
    for rank, machine in enumerate(machines):
        facts = {f"the version of {name}": version for name, version in machine.versions.items()}
        facts |= {name: machine.host.variables.get(name) for name in sorted(names)}
        facts["the GPU model"] = ", ".join(sorted({gpu.name for gpu in machine.gpus})) or None
        for name, value in facts.items():
            values[name][value].append(rank)
    return [
        Finding(
            "error" if name.endswith(("moe_comm", "nvshmem")) else "warning",
            f"{name} differs: " + "; ".join(f"{v} on ranks {r}" for v, r in ranks.items()),
            "Make it the same on every rank.",
        )
        for name, ranks in values.items()
        if len(ranks) > 1
    ]


def rank_infos(ranks: list[tuple[Machine, int]]) -> list[RankInfo]:
    """Of the ranks that have a GPU."""
    return [RankInfo(on.name, on.gpus[n % len(on.gpus)], on.process) for on, n in ranks if on.gpus]


def choose_transport(ranks: list[tuple[Machine, int]]) -> TransportChoice:
    """What `transport="auto"` would pick for ranks on these machines and GPUs."""
    for machine, _ in ranks:
        if not machine.gpus:
            return TransportChoice("collective", "the device is a CPU", None)
        for finding in _software_faults(machine):
            if finding.severity == "error":
                return TransportChoice("collective", finding.problem, None)
    infos = rank_infos(ranks)
    try:
        expected = topology.plan_topology(infos, None, lambda: [on.network for on, _ in ranks])
    except MoECommError as error:
        return TransportChoice("collective", str(error), None)
    count, size = len(expected.nodes), len(expected.nodes[0])
    reason = f"{count} nodes of {size} ranks, over {expected.network}"
    reason = reason if count > 1 else f"one node of {size}"
    return TransportChoice("nvshmem", reason, expected.nodes)
