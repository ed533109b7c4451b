"""Which of NVSHMEM's network transports a host can run, and what stands in the way of a better one.

NVSHMEM ends the process on many of these faults, so they are looked for before it starts.
"""

import os.path
from collections.abc import Iterator
from typing import Literal, NamedTuple

from moe_comm.cluster.host import FABRIC, GDRAPI, MLX5, VERBS, Host, Port, is_on
from moe_comm.cluster.nccl_settings import SOURCES, from_nccl

Version = tuple[int, ...]

ENABLE_IBGDA = "NVSHMEM_IB_ENABLE_IBGDA"
_RELAXED = "NVSHMEM_IB_ENABLE_RELAXED_ORDERING"
_DOORBELLS = (
    'Put `options nvidia NVreg_RegistryDwords="PeerMappingOverride=1;"` in a file in '
    "/etc/modprobe.d, update the initramfs and reboot."
)


class Finding(NamedTuple):
    severity: Literal["error", "warning"]
    problem: str
    remedy: str


class Network(NamedTuple):
    kind: str | None  # "ibgda", "libfabric", or a verbs transport. None if a finding is an error.
    doorbells: Literal["gpu", "cpu"] | None  # Who rings IBGDA's.
    variables: dict[str, str]  # To be set for it. The user has set none of them.
    findings: list[Finding]


def _names(ports: list[Port]) -> str:
    more = f" and {len(ports) - 8} more" if len(ports) > 8 else ""
    return ", ".join(map(str, ports[:8])) + more


def _listed(host: Host) -> list[Port]:
    """The ports that `NVSHMEM_HCA_LIST`, or else `NVSHMEM_HCA_PE_MAPPING`, leaves."""
    text = host.variables.get("NVSHMEM_HCA_LIST") or host.variables.get("NVSHMEM_HCA_PE_MAPPING")
    if not text:
        return list(host.ports)
    entries = {":".join(entry.split(":")[:2]).rstrip(":") for entry in text.lstrip("^").split(",")}
    excludes = text.startswith("^")
    return [port for port in host.ports if bool({port.device, str(port)} & entries) != excludes]


def _usable(host: Host) -> list[Port]:
    return [port for port in _listed(host) if port.state == "ACTIVE" and port.accessible]


def _port_faults(host: Host, version: Version) -> Iterator[Finding]:
    listed, usable = _listed(host), _usable(host)
    down = [port for port in listed if port.state != "ACTIVE"]
    if not host.ports:
        yield Finding(
            "error",
            "there is no RDMA NIC",
            "Load the NIC's driver, or give the container its devices and /sys/class/infiniband.",
        )
    elif not listed:
        yield Finding(
            "error",
            "NVSHMEM_HCA_LIST or NVSHMEM_HCA_PE_MAPPING selects no port",
            f"Unset it, or choose from {_names(list(host.ports))}.",
        )
    elif down:
        yield Finding(
            "warning" if len(down) < len(listed) else "error",
            f"these ports are not active: {_names(down)}",
            "If they are meant to be, check their cables, the switch and the subnet manager.",
        )
    if not usable and len(down) < len(listed):
        yield Finding(
            "error",
            "this process cannot open any active NIC",
            "Give it read and write access to /dev/infiniband, and load ib_uverbs.",
        )
    devices = len({port.device for port in host.ports if port.accessible})
    if devices > (most := 48 if version >= (3, 3, 9) else 16):
        upgrade = "Install NVSHMEM 3.4.5 or later" if devices <= 48 else "Remove virtual functions"
        yield Finding(
            "error",
            f"there are {devices} RDMA devices, and NVSHMEM {'.'.join(map(str, version))} crashes "
            f"with more than {most}",
            f"{upgrade}, or give the container at most {most} of /dev/infiniband/uverbs*. "
            "NVSHMEM_HCA_LIST does not help.",
        )
    if len({port.link_layer for port in usable}) > 1:
        names = ",".join(port.device for port in usable if port.link_layer == "InfiniBand")
        yield Finding(
            "warning",
            "both InfiniBand and Ethernet ports are active, and NVSHMEM may pair the two",
            f"Name the ports of one network, such as NVSHMEM_HCA_LIST={names}.",
        )


def _gid_faults(host: Host) -> Iterator[Finding]:
    ports = [port for port in _usable(host) if port.link_layer == "Ethernet"]
    text = host.variables.get("NVSHMEM_IB_GID_INDEX", "-1")
    if not text.isdecimal():
        if bare := [port for port in ports if not any(gid.routable for gid in port.gids)]:
            yield Finding(
                "warning",
                f"these RoCE ports have no routable address: {_names(bare)}",
                "Give their interfaces IP addresses, or leave them out of NVSHMEM_HCA_LIST.",
            )
        return
    good = [{gid.number for gid in port.gids if gid.routable} for port in ports]
    common = sorted(set.intersection(*good)) if good else []
    remedy = f"Unset it, so that NVSHMEM chooses{f', or set it to {common[-1]}' if common else ''}."
    if empty := [port for port in ports if all(gid.number != int(text) for gid in port.gids)]:
        yield Finding(
            "error",
            f"NVSHMEM_IB_GID_INDEX={text} names an empty entry on {_names(empty)}, and NVSHMEM "
            'would stop with "Unable to create ah"',
            remedy,
        )
    elif any(int(text) not in numbers for numbers in good):
        yield Finding(
            "warning",
            f"NVSHMEM_IB_GID_INDEX={text} is a RoCE v1 or link-local address, which is not routed",
            remedy,
        )


def _ibgda(host: Host, version: Version) -> tuple[Literal["gpu", "cpu"] | None, list[Finding]]:
    """Who would ring the doorbells, if IBGDA can run."""
    setting, handler = (host.variables.get(n) for n in (ENABLE_IBGDA, "NVSHMEM_IBGDA_NIC_HANDLER"))
    if setting is not None and not is_on(setting):
        return None, []
    asked = "IBGDA" if setting is None else f"IBGDA, which {ENABLE_IBGDA}={setting} asks for,"
    if not any(port.driver == "mlx5_core" for port in _usable(host)):
        lack = Finding("warning", f"{asked} needs a ConnectX NIC", f"Unset {ENABLE_IBGDA}.")
        return None, [] if setting is None else [lack]
    if MLX5 not in host.libraries:
        return None, [Finding("warning", f"{asked} needs {MLX5}", "Install ibverbs-providers.")]
    if handler == "cpu" and not host.gdrcopy:
        problem = "NVSHMEM_IBGDA_NIC_HANDLER=cpu needs GDRCopy"
        return None, [Finding("error", problem, "Unset it, or load gdrdrv.")]
    if handler in ("cpu", "cpu_host_memory"):
        return "cpu", []
    if host.gpu_doorbells:
        return "gpu", []
    problem = f"{asked} lacks the driver setting PeerMappingOverride=1"
    if version < (3, 4, 5) and not host.gdrcopy:
        return None, [Finding("warning", f"{problem}, and cannot run", _DOORBELLS)]
    problem += ", so a CPU thread rings the NIC's doorbells, which adds latency"
    return "cpu", [Finding("warning", problem, _DOORBELLS)]


def _library_fault(host: Host, library: str, package: str) -> Iterator[Finding]:
    if library not in host.libraries:
        yield Finding("error", f"{library} cannot be loaded", f"Install {package}.")


def _ordering(host: Host, ibgda: bool) -> tuple[dict[str, str], list[Finding]]:
    """Without GDRCopy, IBRC's signal is a second RDMA write, which relaxed ordering lets pass the
    first. NVSHMEM turns to IBRC without a word if IBGDA fails to start."""
    disabled = is_on(host.variables.get("NVSHMEM_DISABLE_GDRCOPY", ""))
    if host.gdrcopy and GDRAPI in host.libraries and not disabled:
        return {}, []
    if not is_on(setting := host.variables.get(_RELAXED, "")):
        return {_RELAXED: "0"}, []
    problem = f"{_RELAXED}={setting} without GDRCopy lets a flag arrive before its data over IBRC"
    if ibgda:
        problem += ", which NVSHMEM uses if IBGDA fails to start"
    return {}, [Finding("warning" if ibgda else "error", problem, "Unset it, or install GDRCopy.")]


def _with_source(finding: Finding, inherited: dict[str, str]) -> Finding:
    """The remedy for a variable that the user did not set is in the one that it came from."""
    for name in inherited:
        if name in finding.problem:
            return finding._replace(problem=finding.problem.replace(name, SOURCES[name]))
    return finding


def assess(host: Host, dmabuf: bool, version: Version) -> Network:
    """`dmabuf` is the GPU's, and `version` NVSHMEM's."""
    inherited = from_nccl(host)
    found = _assess(host._replace(variables=host.variables | inherited), dmabuf, version)
    variables = found.variables | (inherited if found.kind not in (None, "libfabric") else {})
    findings = [_with_source(finding, inherited) for finding in found.findings]
    return found._replace(variables=variables, findings=findings)


def _assess(host: Host, dmabuf: bool, version: Version) -> Network:
    usable, chosen = _usable(host), host.variables.get("NVSHMEM_REMOTE_TRANSPORT", "").lower()
    mlx5 = [port.device for port in usable if port.driver == "mlx5_core"]
    efa = any(port.driver == "efa" for port in usable)
    kind = chosen or ("libfabric" if (efa or host.slingshot) and not mlx5 else "ibrc")
    doorbells, wanted = None, {}
    findings = [] if kind == "libfabric" and host.slingshot else list(_port_faults(host, version))
    if kind == "libfabric":
        provider = "cxi" if host.slingshot else "efa" if efa else "verbs"
        wanted = {"NVSHMEM_REMOTE_TRANSPORT": kind, "NVSHMEM_LIBFABRIC_PROVIDER": provider}
        if provider == "cxi":
            wanted["NVSHMEM_DISABLE_CUDA_VMM"] = "1"
        if provider == "efa":
            wanted["FI_EFA_ENABLE_SHM_TRANSFER"] = "0"
        findings += _library_fault(host, FABRIC, "libfabric")
        if provider == "efa" and not host.gdrcopy:
            findings.append(Finding("error", "EFA needs GDRCopy", "Install it, and load gdrdrv."))
    elif usable:
        doorbells, faults = _ibgda(host, version)
        findings += [*_library_fault(host, VERBS, "libibverbs1"), *_gid_faults(host), *faults]
        if not (dmabuf or host.peer_memory):
            remedy = "Run `modprobe nvidia_peermem`, or use NVIDIA's open kernel modules."
            findings.append(Finding("error", "GPUDirect RDMA is not set up", remedy))
        if doorbells is not None:
            kind, wanted = "ibgda", {ENABLE_IBGDA: "1"}
            if not any("mlx5" in name for name in mlx5):  # IBGDA knows devices by their names.
                wanted["NVSHMEM_HCA_PREFIX"] = os.path.commonprefix(mlx5)  # noqa: RUF071
        if kind in ("ibgda", "ibrc"):
            ordering, faults = _ordering(host, kind == "ibgda")
            wanted, findings = wanted | ordering, findings + faults
    if kind == "none":
        problem = "NVSHMEM_REMOTE_TRANSPORT=none turns the network off"
        findings.append(Finding("error", problem, "Unset it."))
    if any(finding.severity == "error" for finding in findings):
        return Network(None, None, {}, findings)
    ours = {name: value for name, value in wanted.items() if name not in host.variables}
    return Network(kind, doorbells, ours, findings)
