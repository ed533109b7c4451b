"""A host's NICs and drivers, as `/sys`, `/proc` and `/dev` show them."""

import ctypes
import os
import re
import socket
from contextlib import suppress
from ipaddress import IPv6Address
from pathlib import Path
from typing import NamedTuple

VERBS, MLX5, FABRIC = "libibverbs.so.1", "libmlx5.so.1", "libfabric.so.1"
GDRAPI, UCP = "libgdrapi.so.2", "libucp.so.0"

_PEER_MEMORY = (
    "sys/module/nvidia_peermem/version",
    "sys/kernel/mm/memory_peers/nvidia-peermem/version",
    "sys/kernel/mm/memory_peers/nv_mem/version",
)


class Gid(NamedTuple):
    number: int
    address: str
    kind: str  # "RoCE v2", or "IB/RoCE v1".

    @property
    def routable(self) -> bool:
        return self.kind == "RoCE v2" and not self.address.startswith("fe80")


class Port(NamedTuple):
    device: str
    number: int
    driver: str
    state: str
    link_layer: str
    rate: str
    accessible: bool  # Whether this process can open the device.
    gids: tuple[Gid, ...]  # The entries in use, on Ethernet.
    manages_nvlink: bool = False  # Such a port of an HGX B200 or B300 reaches no other host.

    @property
    def gigabits(self) -> float:
        return float(number[0]) if (number := re.match(r"\d+(\.\d+)?", self.rate)) else 0.0

    def __str__(self) -> str:
        return f"{self.device}:{self.number}"


class Host(NamedTuple):
    ports: tuple[Port, ...]
    slingshot: bool
    driver: str | None  # NVIDIA's version.
    peer_memory: bool
    gpu_doorbells: bool
    gdrcopy: bool  # Whether this process can open its device.
    libraries: tuple[str, ...]
    variables: dict[str, str]  # Those of NVSHMEM, NCCL, gloo and EFA.


def _text(path: Path) -> str:
    """Files in sysfs may exist and still refuse to be read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _numbered(folder: Path) -> list[int]:
    try:
        return sorted(int(name) for name in os.listdir(folder) if name.isdecimal())
    except OSError:
        return []


def _gids(port: Path) -> tuple[Gid, ...]:
    gids = []
    for number in _numbered(port / "gids"):
        with suppress(ValueError):
            address = IPv6Address(_text(port / f"gids/{number}"))
            if int(address) % 2**64:
                kind = _text(port / f"gid_attrs/types/{number}")
                gids.append(Gid(number, str(address.ipv4_mapped or address), kind))
    return tuple(gids)


def _managing_nvlink(devices: list[Path]) -> set[Path]:
    """Those whose product data says so, which may need root, and their cards' other functions."""

    def card(device: Path) -> str:
        slot = re.search(r"PCI_SLOT_NAME=(\S+)\.", _text(device / "device/uevent"))
        return slot[1] if slot else device.name

    marked = {card(device) for device in devices if "SMDL=SW_MNG" in _text(device / "device/vpd")}
    return {device for device in devices if card(device) in marked}


def _opens(path: Path) -> bool:
    """A device cgroup can refuse what the file's permissions allow."""
    try:
        os.close(os.open(path, os.O_RDWR))
    except OSError:
        return False
    return True


def _ports(root: Path) -> tuple[Port, ...]:
    accessible = {
        _text(verbs / "ibdev")
        for verbs in root.glob("sys/class/infiniband_verbs/uverbs*")
        if os.access(root / "dev/infiniband" / verbs.name, os.R_OK | os.W_OK)
    }
    devices = sorted(root.glob("sys/class/infiniband/*"), key=lambda p: (len(p.name), p.name))
    ports, managing = [], _managing_nvlink(devices)
    for device in devices:
        driver = re.search(r"DRIVER=(\S+)", _text(device / "device/uevent"))
        for number in _numbered(device / "ports"):
            port = device / f"ports/{number}"
            link_layer = _text(port / "link_layer")
            ports.append(
                Port(
                    device.name,
                    number,
                    driver[1] if driver else "unknown",
                    _text(port / "state").rpartition(" ")[2] or "UNKNOWN",
                    link_layer,
                    _text(port / "rate"),
                    device.name in accessible,
                    _gids(port) if link_layer == "Ethernet" else (),
                    device in managing,
                )
            )
    return tuple(ports)


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def identity() -> str:
    """Machines may share a name, and containers on one machine share its boot id."""
    return f"{socket.gethostname()} {_text(Path('/proc/sys/kernel/random/boot_id'))}"


def numa_node(pci_address: str) -> int | None:
    text = _text(Path("/sys/bus/pci/devices", pci_address, "numa_node"))
    return int(text) if text.isdecimal() else None


def is_on(value: str) -> bool:
    """How NVSHMEM reads a switch."""
    return value[:1] not in ("", "0", "n", "N", "f", "F")


def variables() -> dict[str, str]:
    prefixes = "NVSHMEM_", "NCCL_IB_", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "FI_EFA_"
    return {name: value for name, value in os.environ.items() if name.startswith(prefixes)}


def read_host(root: Path = Path("/")) -> Host:
    driver = re.search(r" (\d+\.\d+(\.\d+)?) ", _text(root / "proc/driver/nvidia/version"))
    settings = _text(root / "proc/driver/nvidia/params")
    return Host(
        _ports(root),
        any(root.glob("sys/class/cxi/cxi*")),
        driver[1] if driver else None,
        any(os.path.exists(root / path) for path in _PEER_MEMORY),
        re.search(r"PeerMappingOverride=(0x)?0*1\b", settings) is not None,
        _opens(root / "dev/gdrdrv"),
        tuple(library for library in (VERBS, MLX5, FABRIC, GDRAPI, UCP) if _loads(library)),
        variables(),
    )
