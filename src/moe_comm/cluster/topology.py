"""Which ranks form nodes, and whether NVSHMEM can join them.

A *domain* is a set of ranks that can all address each other's GPUs. It is a node, unless
`ranks_per_node` cuts it up. Everything here works on what all ranks have told each other, so all
come to the same answer, or raise the same `MoECommError`.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from moe_comm.cluster.gpus import OLDEST_ARCH
from moe_comm.cluster.launch_faults import HIDDEN_REMEDY, RankInfo, launch_faults
from moe_comm.cluster.network import ENABLE_IBGDA, Network
from moe_comm.errors import MoECommError

Nodes = tuple[tuple[int, ...], ...]  # The ranks of each node, ascending.


class TopologyPlan(NamedTuple):
    """What is expected before NVSHMEM starts."""

    nodes: Nodes
    hosts: int
    network: str | None  # The kind that all ranks will use, if they need one.
    fabric: bool  # Whether NVLink may span hosts.


def domains(reach: Sequence[tuple[int, ...]]) -> Nodes:
    """From the ranks that each rank can address. Where those overlap, each stands alone."""
    groups = Counter(reach)
    closed = all(len(group) == count for group, count in groups.items())
    if closed and all(rank in group for rank, group in enumerate(reach)):
        return tuple(sorted(groups))
    return tuple((rank,) for rank in range(len(reach)))


def nodes_of(found: Nodes, ranks_per_node: int | None) -> Nodes:
    sizes = sorted({len(domain) for domain in found})
    if len(sizes) > 1 and ranks_per_node is None:
        raise MoECommError(f"the nodes are unequal, with {sizes} ranks. Start as many on each")
    if ranks_per_node is None or (len(found) == 1 and ranks_per_node >= sizes[0]):
        return found
    if any(size % ranks_per_node for size in sizes):
        raise MoECommError(
            f"ranks_per_node={ranks_per_node} does not divide the NVLink domains, which have "
            f"{sizes} ranks. Leave it out"
        )
    starts = ((domain, at) for domain in found for at in range(0, len(domain), ranks_per_node))
    return tuple(domain[at : at + ranks_per_node] for domain, at in starts)


def _expected_reach(infos: list[RankInfo], fabric: bool) -> list[tuple[int, ...]]:
    def reaches(own: RankInfo, other: RankInfo) -> bool:
        hidden = own.host == other.host and own.gpu.is_hidden(other.gpu.uuid)
        return not hidden and other.gpu.uuid not in own.gpu.no_access

    places, together = [i.gpu.fabric if fabric else i.host for i in infos], defaultdict(list)
    for rank, place in enumerate(places):
        together[place].append(rank)
    return [
        tuple(rank for rank in together[place] if reaches(own, infos[rank]))
        for place, own in zip(places, infos, strict=True)
    ]


def _common_network(networks: list[Network], need: str) -> str:
    for rank, network in enumerate(networks):
        for severity, problem, remedy in network.findings:
            if severity == "error":
                raise MoECommError(f"{need}, and on rank {rank} {problem}. {remedy.rstrip('.')}")
    if len(layers := {network.link_layer or "" for network in networks} - {""}) > 1:
        raise MoECommError(
            f"the hosts' fastest ports are on different networks, {sorted(layers)}. Name those of "
            "one in NVSHMEM_HCA_LIST"
        )
    kinds = {str(network.kind) for network in networks}
    # IBGDA is left off where only some hosts have it, unless the user has turned it on.
    ours = all(ENABLE_IBGDA in n.variables for n in networks if n.kind == "ibgda")
    if ours and kinds == {"ibgda", "ibrc"}:
        kinds.remove("ibgda")
    if len(kinds) > 1:
        raise MoECommError(
            f"the ranks would use different networks, {sorted(kinds)}. Give every host the same "
            "drivers and NVSHMEM_ variables"
        )
    return kinds.pop()


def plan_topology(
    infos: list[RankInfo], ranks_per_node: int | None, networks: Callable[[], list[Network]]
) -> TopologyPlan:
    """`networks` gives every rank's, and is called only if the ranks need one."""
    for rank, (_, gpu, _) in enumerate(infos):
        if gpu.arch < OLDEST_ARCH:
            raise MoECommError(
                f"rank {rank}'s GPU has compute capability {gpu.arch / 10}, "
                f"below {OLDEST_ARCH / 10}"
            )
    hosts = Counter(info.host for info in infos)
    if len(counts := sorted(set(hosts.values()))) > 1:
        raise MoECommError(f"the hosts are unequal, with {counts} ranks. Start as many on each")
    faults = launch_faults(infos, False)
    for severity, problem, remedy in faults:
        if severity == "error":
            raise MoECommError(f"{problem}. {remedy.rstrip('.')}")
    fabric = all(info.gpu.fabric for info in infos)
    found, network = domains(_expected_reach(infos, fabric)), None
    if len(found) > 1:
        need = f"the ranks are in {len(found)} NVLink domains"
        if len(found) > len(hosts):
            need = "some GPUs of a host have no peer access to each other"
        try:
            network = _common_network(networks(), need)
        except MoECommError:
            for _, problem, remedy in faults:
                if remedy == HIDDEN_REMEDY:
                    raise MoECommError(f"{problem}. {remedy.rstrip('.')}") from None
            raise
    return TopologyPlan(nodes_of(found, ranks_per_node), len(hosts), network, fabric)
