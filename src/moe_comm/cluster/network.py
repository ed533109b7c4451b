"""Which of NVSHMEM's network transports a host can run, and what stands in the way of a better one.

NVSHMEM ends the process on many of these faults, and can start only once in a process. So they are
looked for before it starts.
"""

import os.path
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from moe_comm.cluster.finding import Finding
from moe_comm.cluster.gpus import Gpu
from moe_comm.cluster.host import FABRIC, GDRAPI, MLX5, UCP, VERBS, Host, is_on
from moe_comm.cluster.nccl_settings import SOURCES, from_nccl
from moe_comm.cluster.ports import (
    HCA_LIST,
    PE_MAPPING,
    Version,
    best_network,
    gid_faults,
    port_faults,
    usable_ports,
)

Doorbells = Literal["gpu", "cpu"] | None

ENABLE_IBGDA, ENABLE_GDAKI = "NVSHMEM_IB_ENABLE_IBGDA", "NVSHMEM_GPUNETIO_ENABLE_GDAKI"
_TRANSPORT, _RELAXED = "NVSHMEM_REMOTE_TRANSPORT", "NVSHMEM_IB_ENABLE_RELAXED_ORDERING"
_NO_GDRCOPY, _NO_DATA_DIRECT = "NVSHMEM_DISABLE_GDRCOPY", "NVSHMEM_DISABLE_DATA_DIRECT"
_DOORBELLS = (
    'Put `options nvidia NVreg_RegistryDwords="PeerMappingOverride=1;"` in a file in '
    "/etc/modprobe.d, update the initramfs and reboot."
)
# From these releases on, IBGDA clears an address before the driver reads it; a test of a signal
# makes IBGDA's flush; and UCX can signal through DMA-BUF, with a driver from R610 on.
_SUITS_ROCE, _FLUSHES, _UCX_DMABUF = (3, 5), (3, 7, 2), (3, 9, 1)


class Nvshmem(NamedTuple):
    version: Version
    plugins: tuple[str, ...]  # The transports that its wheel has.


class Network(NamedTuple):
    kind: str | None  # "ibgda", or one of NVSHMEM's remote transports. None if there is an error.
    doorbells: Doorbells  # Who rings IBGDA's.
    variables: dict[str, str]  # To be set for it. The user has set none of them.
    findings: list[Finding]
    link_layer: str | None = None  # Of a verbs network's ports, if they have one.
    slower: tuple[Finding, ...] = ()  # Those findings that say why a faster way is not taken.


def has_gdrcopy(host: Host) -> bool:
    wanted = not is_on(host.variables.get(_NO_GDRCOPY, ""))
    return wanted and host.gdrcopy and GDRAPI in host.libraries


@dataclass
class _Assessment:
    """Its methods add to `wanted` and to the findings."""

    host: Host
    gpu: Gpu
    nvshmem: Nvshmem
    gdrcopy: bool  # Whether every host has it.
    wanted: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    slower: list[Finding] = field(default_factory=list)

    def error(self, problem: str, remedy: str) -> None:
        self.findings.append(Finding("error", problem, remedy))

    def warn(self, problem: str, remedy: str, slows: bool = False) -> None:
        self.findings.append(finding := Finding("warning", problem, remedy))
        self.slower += [finding] * slows

    def need(self, library: str, package: str) -> None:
        if library not in self.host.libraries:
            self.error(f"{library} cannot be loaded", f"Install {package}.")

    def is_on(self, name: str) -> bool:
        return is_on(self.host.variables.get(name, ""))

    def connectx(self) -> list[str]:
        return [port.device for port in usable_ports(self.host) if port.driver == "mlx5_core"]

    def libfabric(self) -> None:
        efa = any(port.driver == "efa" for port in usable_ports(self.host))
        default = "cxi" if self.host.slingshot else "efa" if efa else "verbs"
        provider = self.host.variables.get(name := "NVSHMEM_LIBFABRIC_PROVIDER", default)
        self.wanted |= {_TRANSPORT: "libfabric", name: provider}
        self.need(FABRIC, "libfabric")
        if provider == "cxi":
            self.wanted["NVSHMEM_DISABLE_CUDA_VMM"] = "1"
            return
        if provider == "efa":
            self.wanted["FI_EFA_ENABLE_SHM_TRANSFER"] = "0"
            if not has_gdrcopy(self.host):
                self.error(
                    "EFA needs GDRCopy", f"Install {GDRAPI}, and give access to /dev/gdrdrv."
                )
        own = [port for port in self.host.ports if port.driver == "efa" or provider != "efa"]
        self.findings += port_faults(self.host._replace(ports=(*own,)), self.nvshmem.version)

    def _suits_this_release(self, asked: bool) -> bool:
        """Whether IBGDA starts on these ports, and makes its puts visible to this GPU."""
        version, release = self.nvshmem.version, ".".join(map(str, self.nvshmem.version))
        if version < _FLUSHES and not self.gpu.rdma_ordering:
            problem = f"this GPU needs a flush after a put, which IBGDA in NVSHMEM {release} lacks"
            remedy = "Install NVSHMEM 3.7.2 or later"
            if asked:
                self.error(problem, f"{remedy}, or unset {ENABLE_IBGDA}.")
            else:
                self.warn(f"{problem}, so puts go through IBRC", f"{remedy}.", True)
            return False
        if version < _SUITS_ROCE and any(
            p.link_layer == "Ethernet" for p in usable_ports(self.host)
        ):
            problem = f'on RoCE, IBGDA in NVSHMEM {release} can stop with "Unable to create ah"'
            remedy = (
                f"Install NVSHMEM 3.5 or later, or {'unset' if asked else 'try'} {ENABLE_IBGDA}"
            )
            self.warn(
                problem + ", so puts go through IBRC" * (not asked),
                f"{remedy}{'=1' * (not asked)}.",
                not asked,
            )
            return asked
        return True

    def ibgda(self) -> Doorbells:
        """Who would ring the doorbells, if IBGDA can run."""
        host, setting = self.host, self.host.variables.get(ENABLE_IBGDA)
        what = "IBGDA" if setting is None else f"IBGDA, which {ENABLE_IBGDA}={setting} asks for,"
        if not self.connectx():
            if setting is not None:
                self.warn(f"{what} needs a ConnectX NIC", f"Unset {ENABLE_IBGDA}.", True)
            return None
        if MLX5 not in host.libraries:
            self.warn(f"{what} needs {MLX5}", "Install ibverbs-providers.", True)
            return None
        if not self._suits_this_release(setting is not None):
            return None
        handler = host.variables.get("NVSHMEM_IBGDA_NIC_HANDLER")
        if handler == "cpu" and not self.gdrcopy:
            self.error("NVSHMEM_IBGDA_NIC_HANDLER=cpu needs GDRCopy", "Unset it, or load gdrdrv.")
        if handler in ("cpu", "cpu_host_memory"):
            return "cpu"
        if host.gpu_doorbells:
            return "gpu"
        problem = f"{what} lacks the driver setting PeerMappingOverride=1"
        if self.nvshmem.version < (3, 4, 5) and not self.gdrcopy:
            self.warn(f"{problem}, and cannot run", _DOORBELLS, True)
            return None
        problem += ", so a CPU thread rings the NIC's doorbells, which adds latency"
        self.warn(problem, _DOORBELLS, True)
        return "cpu"

    def without_data_direct(self) -> None:
        """A data-direct NIC needs the flush that IBGDA leaves out."""
        self.wanted[_NO_DATA_DIRECT] = "1"
        if not is_on(setting := self.host.variables.get(_NO_DATA_DIRECT, "1")):
            problem = f"{_NO_DATA_DIRECT}={setting} lets a data-direct NIC's rows be read too early"
            self.warn(problem, "Unset it, or install NVSHMEM 3.7.2 or later.")

    def ordering(self, kind: str) -> None:
        """Keeps a flag from arriving before its data.

        Without GDRCopy, IBRC's signal is a second RDMA write, which relaxed ordering lets pass the
        first. NVSHMEM turns to IBRC without a word if IBGDA fails to start. How GPUNetIO's CPU path
        signals is not known.
        """
        if has_gdrcopy(self.host) and not self.gdrcopy:  # A sender assumes that its peer has it.
            self.wanted[_NO_GDRCOPY], problem = "1", "some hosts lack GDRCopy"
            remedy = "Install it on all, with access to /dev/gdrdrv"
            if _NO_GDRCOPY in self.host.variables:
                self.error(problem, f"{remedy}, or unset {_NO_GDRCOPY}.")
            else:
                self.warn(f"{problem}, so all go without relaxed ordering", f"{remedy}.", True)
        if self.gdrcopy and kind != "gpunetio":
            return
        self.wanted[_RELAXED] = "0"
        if not is_on(setting := self.host.variables.get(_RELAXED, "")):
            return
        problem = (
            f"{_RELAXED}={setting} without GDRCopy lets a flag arrive before its data over IBRC"
        )
        remedy = "Unset it, or install GDRCopy."
        if kind == "ibrc":
            self.error(problem, remedy)
        elif kind == "ibgda":
            self.warn(f"{problem}, which NVSHMEM uses if IBGDA fails to start", remedy)
        else:
            self.warn(f"{_RELAXED}={setting} may let a flag arrive before its data", "Unset it.")

    def gpunetio(self) -> None:
        self.wanted[ENABLE_GDAKI] = "1"
        self.need(MLX5, "ibverbs-providers")
        if not self.connectx():
            self.error(f"{_TRANSPORT}=gpunetio needs a ConnectX NIC", "Unset it.")

    def ucx(self) -> None:
        self.need(UCP, "UCX, built with CUDA")
        driver = int((self.host.driver or "0").partition(".")[0])
        by_dmabuf = self.nvshmem.version >= _UCX_DMABUF and driver >= 610 and self.gpu.dmabuf
        if not (self.gdrcopy or by_dmabuf):
            remedy = "Install it on every host, or NVSHMEM 3.9.1 and a driver from R610 on."
            self.error("UCX needs GDRCopy for its signals", remedy)

    def verbs(self, kind: str) -> tuple[str, Doorbells]:
        """Returns what would carry the puts. IBGDA takes them from any transport beside it."""
        host, doorbells = self.host, None
        self.need(VERBS, "libibverbs1")
        self.findings += gid_faults(host)
        if not (self.gpu.dmabuf or host.peer_memory):
            remedy = "Run `modprobe nvidia_peermem`, or use NVIDIA's open kernel modules."
            self.error("GPUDirect RDMA is not set up", remedy)
        if self.is_on(ENABLE_IBGDA) or (kind == "ibrc" and ENABLE_IBGDA not in host.variables):
            doorbells = self.ibgda()
        if doorbells is not None:
            if kind != "ibrc":
                problem = f"with {ENABLE_IBGDA} set, puts go through IBGDA and not through {kind}"
                self.warn(problem, "Unset one of the two.")
            kind, self.wanted[ENABLE_IBGDA] = "ibgda", "1"
            if self.nvshmem.version < _FLUSHES:
                self.without_data_direct()
        if kind in ("gpunetio", "ucx"):
            (self.ucx if kind == "ucx" else self.gpunetio)()
        names = self.connectx() if kind in ("ibgda", "gpunetio") else []
        if names and not any("mlx5" in name for name in names):  # They know devices by their names.
            self.wanted["NVSHMEM_HCA_PREFIX"] = os.path.commonprefix(names)  # noqa: RUF071
        if kind != "ucx":
            self.ordering(kind)
        return kind, doorbells

    def run(self, kind: str) -> tuple[str, Doorbells]:
        if kind == "none":
            self.error(f"{_TRANSPORT}=none turns the network off", "Unset it.")
        elif kind not in (plugins := self.nvshmem.plugins):
            remedy = f"Set {_TRANSPORT} to one of {sorted({*plugins} - {'ibgda'})}"
            more = ", or install NVSHMEM 3.7 or later" * (kind == "gpunetio")
            self.error(f"this NVSHMEM has no transport {kind!r}", f"{remedy}{more}.")
        elif kind == "ibgda":
            self.error(
                f"{_TRANSPORT}=ibgda names no remote transport", "Unset it. IBGDA is the default."
            )
        elif self.is_on(ENABLE_GDAKI) and (kind != "gpunetio" or self.is_on(ENABLE_IBGDA)):
            problem = f"{ENABLE_GDAKI} needs {_TRANSPORT}=gpunetio, and excludes {ENABLE_IBGDA}"
            self.error(problem, f"Set {_TRANSPORT}=gpunetio, and unset the other two.")
        elif kind == "libfabric":
            self.libfabric()
        else:
            self.findings += port_faults(self.host, self.nvshmem.version)
            if any(not port.manages_nvlink for port in usable_ports(self.host)):
                return self.verbs(kind)
        return kind, None


def _remote_transport(host: Host) -> str:
    """A host with EFA or Slingshot may have ConnectX ports too, which lead elsewhere."""
    fabric = host.slingshot or any(port.driver == "efa" for port in usable_ports(host))
    default = "libfabric" if fabric and not is_on(host.variables.get(ENABLE_IBGDA, "")) else "ibrc"
    return host.variables.get(_TRANSPORT, "").lower() or default


def _for_verbs(host: Host) -> dict[str, str]:
    """The variables that follow from NCCL's, and that keep NVSHMEM to one network."""
    found = from_nccl(host)
    inheriting = host._replace(variables=host.variables | found)
    ports, best = usable_ports(inheriting), best_network(inheriting)
    if best and best != ports and not any(map(host.variables.get, (HCA_LIST, PE_MAPPING))):
        found[HCA_LIST], ports = ",".join(map(str, best)), best
    if any(port.link_layer != "Ethernet" for port in ports):
        found.pop("NVSHMEM_IB_TRAFFIC_CLASS", None)  # InfiniBand's firmware can refuse one.
    return found


def _with_source(finding: Finding, inherited: dict[str, str]) -> Finding:
    """The remedy for a variable that the user did not set is in the one that it came from."""
    for name in inherited:
        if name in finding.problem:
            return finding._replace(problem=finding.problem.replace(name, SOURCES[name]))
    return finding


def assess(host: Host, gpu: Gpu, nvshmem: Nvshmem, gdrcopy: bool) -> Network:
    """`gdrcopy` is whether `has_gdrcopy` holds on every host."""
    remote = _remote_transport(host)
    inherited = {} if remote == "libfabric" else _for_verbs(host)
    found = _Assessment(host._replace(variables=host.variables | inherited), gpu, nvshmem, gdrcopy)
    kind, doorbells = found.run(remote)
    findings = [_with_source(finding, inherited) for finding in found.findings]
    if any(finding.severity == "error" for finding in findings):
        return Network(None, None, {}, findings)
    ours = {k: v for k, v in (found.wanted | inherited).items() if k not in host.variables}
    layers = {port.link_layer for port in usable_ports(found.host)}
    layer = layers.pop() if len(layers) == 1 and kind != "libfabric" else None
    return Network(kind, doorbells, ours, findings, layer, (*found.slower,))
