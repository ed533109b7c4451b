"""NVSHMEM's equivalents of the settings that a cluster's administrators have made for NCCL."""

from moe_comm.cluster.host import Host, Port

SOURCES = {
    "NVSHMEM_HCA_LIST": "NCCL_IB_HCA",
    "NVSHMEM_IB_TRAFFIC_CLASS": "NCCL_IB_TC",
    "NVSHMEM_IB_SL": "NCCL_IB_SL",
    "NVSHMEM_IB_GID_INDEX": "NCCL_IB_GID_INDEX",
}


def _chosen(text: str, ports: tuple[Port, ...]) -> list[Port]:
    """`NCCL_IB_HCA` lists `name[:port]`. After `^` it excludes them, and unless `=` follows, a name
    matches any device that begins with it."""
    excludes, rest = text.startswith("^"), text.removeprefix("^")
    exact, entries = rest.startswith("="), rest.removeprefix("=").split(",")

    def matches(port: Port, name: str, number: str = "", *_: str) -> bool:
        named = port.device == name if exact else port.device.startswith(name)
        return bool(name) and named and number in ("", str(port.number))

    return [p for p in ports if any(matches(p, *e.split(":")) for e in entries) != excludes]


def from_nccl(host: Host) -> dict[str, str]:
    """The variables that follow from NCCL's, and that the user has not set for NVSHMEM."""
    given = {ours: host.variables.get(nccls, "") for ours, nccls in SOURCES.items()}
    ports = _chosen(given.pop("NVSHMEM_HCA_LIST"), host.ports)
    found = {name: value for name, value in given.items() if value.isdecimal()}
    if ports and "NVSHMEM_HCA_PE_MAPPING" not in host.variables:
        found["NVSHMEM_HCA_LIST"] = ",".join(map(str, ports))
    return {name: value for name, value in found.items() if name not in host.variables}
