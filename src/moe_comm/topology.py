"""Where the ranks are, and whether they can all address each other's memory."""

import socket
from pathlib import Path
from typing import NamedTuple

import torch


class Site(NamedTuple):
    host: str
    gpu: str  # Its UUID.
    arch: int
    unreachable: frozenset[str]  # The GPUs that this rank can see and has no peer access to.

    @staticmethod
    def here(device: torch.device) -> "Site":
        # Containers on one machine share its boot id, and machines may share a name.
        boot = Path("/proc/sys/kernel/random/boot_id")
        host = f"{socket.gethostname()} {boot.read_text().strip() if boot.exists() else ''}"
        gpus = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
        unreachable = frozenset(
            str(gpu.uuid)
            for index, gpu in enumerate(gpus)
            if index != device.index and not torch.cuda.can_device_access_peer(device, index)
        )
        gpu = gpus[device.index]
        return Site(host, str(gpu.uuid), gpu.major * 10 + gpu.minor, unreachable)


def obstacle(sites: list[Site], ranks_per_node: int | None) -> str | None:
    """Why the ranks do not form one domain of GPUs that map each other, if they do not."""
    hosts = len({site.host for site in sites})
    if hosts > 1:
        return f"the ranks are on {hosts} hosts, and the nvshmem transport serves one"
    if ranks_per_node is not None and ranks_per_node < len(sites):
        return (
            f"ranks_per_node={ranks_per_node} puts {len(sites)} ranks on several nodes, and the "
            "nvshmem transport serves one"
        )
    for rank, site in enumerate(sites):
        if site.arch < 80:
            return f"rank {rank}'s GPU has compute capability {site.arch / 10}, below 8.0"
        for peer, other in enumerate(sites):
            if other.gpu in site.unreachable:
                return f"rank {rank}'s GPU has no peer access to rank {peer}'s"
    return None
