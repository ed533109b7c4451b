"""What is wrong with the way that ranks were started, as only all of them together can tell."""

import os
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from moe_comm.cluster.finding import Finding
from moe_comm.cluster.gpus import Gpu

HIDDEN_REMEDY = (
    "Let each rank see all of its host's GPUs, as with Slurm's --gpus-per-node in place of "
    "--gpus-per-task."
)


class Process(NamedTuple):
    pid: int
    tmp: tuple[int, int] | None  # The device and inode of /tmp, if it can be written.
    cpus: tuple[int, ...]  # Those that it may run on.


class RankInfo(NamedTuple):
    host: str
    gpu: Gpu
    process: Process | None = None


def read_process() -> Process:
    tmp = os.stat("/tmp") if os.access("/tmp", os.W_OK) else None
    cpus = tuple(sorted(os.sched_getaffinity(0)))
    return Process(os.getpid(), None if tmp is None else (tmp.st_dev, tmp.st_ino), cpus)


def _on_one_host(mates: list[RankInfo], has_network: bool) -> Iterator[Finding]:
    processes = [mate.process for mate in mates if mate.process is not None]
    # NVSHMEM passes its heap between a host's ranks through sockets in /tmp, named by their pids.
    tmps, pids = {process.tmp for process in processes}, {process.pid for process in processes}
    if len(processes) > 1 and (len(tmps) > 1 or None in tmps or len(pids) < len(processes)):
        yield Finding(
            "error",
            "ranks of one host do not share a writable /tmp, or have the same process id",
            "Run a host's ranks in one container, or give theirs one /tmp and one PID namespace.",
        )
    if has_network and len({cpu for p in processes for cpu in p.cpus}) < 2 * len(processes):
        yield Finding(
            "warning",
            "there are fewer than two CPUs for each rank, and NVSHMEM's proxy thread spins on one",
            "Give each rank more, as with Slurm's --cpus-per-task=4.",
        )
    gpus = [mate.gpu for mate in mates]
    if any(gpu.is_hidden(other.uuid) for gpu in gpus for other in gpus):
        problem = "a cgroup hides a host's GPUs from each other's ranks, so NVLink is not used"
        yield Finding("warning", problem, HIDDEN_REMEDY)
    if all(gpu.nvlinks == 0 for gpu in gpus) and len({gpu.numa for gpu in gpus} - {None}) > 1:
        yield Finding(
            "warning",
            "GPUs with no NVLink are on different NUMA nodes, between which PCIe peer access is "
            "often slow, and which NCCL avoids",
            "Keep a group to the GPUs of one socket, or compare with transport='collective'.",
        )


def launch_faults(infos: list[RankInfo], has_network: bool) -> list[Finding]:
    """An error is one on which NVSHMEM would end the process."""
    hosts: dict[str, list[RankInfo]] = defaultdict(list)
    for info in infos:
        hosts[info.host].append(info)
    found = [fault for mates in hosts.values() for fault in _on_one_host(mates, has_network)]
    if len({host.split()[0] for host in hosts}) < len(hosts):
        problem = "two machines have the same host name, and NVSHMEM would take them for one"
        found.append(Finding("error", problem, "Give each a name of its own."))
    return [*dict.fromkeys(found)]
