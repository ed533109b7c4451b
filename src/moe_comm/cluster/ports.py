"""Which of a host's RDMA ports carry the traffic, and what is wrong with them."""

from collections import defaultdict
from collections.abc import Iterator

from moe_comm.cluster.finding import Finding
from moe_comm.cluster.host import Host, Port

Version = tuple[int, ...]

HCA_LIST, PE_MAPPING = "NVSHMEM_HCA_LIST", "NVSHMEM_HCA_PE_MAPPING"


def _names(ports: list[Port]) -> str:
    more = f" and {len(ports) - 8} more" if len(ports) > 8 else ""
    return ", ".join(map(str, ports[:8])) + more


def _listed(host: Host) -> list[Port]:
    """The ports that `NVSHMEM_HCA_LIST`, or else `NVSHMEM_HCA_PE_MAPPING`, leaves."""
    text = host.variables.get(HCA_LIST) or host.variables.get(PE_MAPPING)
    if not text:
        return list(host.ports)
    entries = {":".join(entry.split(":")[:2]).rstrip(":") for entry in text.lstrip("^").split(",")}
    excludes = text.startswith("^")
    return [port for port in host.ports if bool({port.device, str(port)} & entries) != excludes]


def usable_ports(host: Host) -> list[Port]:
    """Those that NVSHMEM would use, as the variables are."""
    return [port for port in _listed(host) if port.state == "ACTIVE" and port.accessible]


def best_network(host: Host) -> list[Port]:
    """The usable ports of the link layer and rate that have the most bandwidth in all.

    That also leaves out the slower ports that manage NVLink, if their product data needs root.
    """
    kinds = defaultdict(list)
    for port in usable_ports(host):
        if not port.manages_nvlink:
            kinds[port.link_layer, port.gigabits].append(port)
    # On a tie, InfiniBand wins.
    return max(
        kinds.values(), key=lambda ps: (ps[0].gigabits * len(ps), ps[0].link_layer), default=[]
    )


def port_faults(host: Host, version: Version) -> Iterator[Finding]:
    listed, usable = _listed(host), usable_ports(host)
    down = [port for port in listed if port.state != "ACTIVE"]
    if all(port.manages_nvlink for port in host.ports):
        yield Finding(
            "error",
            "there is no RDMA NIC" + ", but for ports that manage NVLink" * bool(host.ports),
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
    remedy = f"Name the ports of one network: {HCA_LIST}={','.join(map(str, best_network(host)))}."
    if not best_network(host):
        remedy = "Choose ports that are cabled to the network."
    if managing := [port for port in usable if port.manages_nvlink]:
        if not all(port.manages_nvlink for port in host.ports):
            problem = f"{_names(managing)} manage NVLink and reach no other host, but are selected"
            yield Finding("error", problem, remedy)
    elif len({port.link_layer for port in usable}) > 1:
        problem = "both InfiniBand and Ethernet ports are selected, and NVSHMEM may pair the two"
        yield Finding("warning", problem, remedy)


def gid_faults(host: Host) -> Iterator[Finding]:
    ports = [port for port in usable_ports(host) if port.link_layer == "Ethernet"]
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
