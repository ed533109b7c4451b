"""Picks the transport that all ranks can use, and opens it."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from types import ModuleType
from typing import Literal

import torch

from moe_comm import topology
from moe_comm.context import Local
from moe_comm.errors import MoECommError
from moe_comm.group import Group
from moe_comm.machine import host
from moe_comm.machine.gpus import read_gpu
from moe_comm.machine.network import assess
from moe_comm.parcels import Parcels
from moe_comm.topology import Nodes
from moe_comm.transports import build, costs, world
from moe_comm.transports.base import Transport
from moe_comm.transports.collective import CollectiveTransport
from moe_comm.transports.heap import HeapLayout, RelayLayout
from moe_comm.transports.nvshmem import NvshmemTransport
from moe_comm.transports.relay import RelayTransport
from moe_comm.transports.world import Heap

TransportName = Literal["auto", "nvshmem", "collective"]

_log = logging.getLogger("moe_comm")
_gpu = cache(read_gpu)


def over_nodes(
    native: ModuleType,
    network: Callable[[], ModuleType],
    open_heap: Callable[[int, tuple[int, ...]], Heap],
    nodes: Nodes,
    local: Local,
) -> tuple[Transport, str]:
    """The nvshmem transport for these nodes, with its flags cleared, and a description of it."""
    if len(nodes) == 1:
        layout = HeapLayout.of(local.shape, local.zero_copy_rows)
        heap = open_heap(layout.size, nodes[0])
        heap.memory[: layout.zeros.end].zero_()
        transport = NvshmemTransport(native, heap, layout, local)
        return transport, "every rank can address every other rank's GPU"
    module, shape, seats = network(), costs.in_waves(local.shape), len(nodes[0])
    direct = seats == 1 or costs.goes_direct(shape, seats)
    relays = tuple((rank,) for rank in range(shape.ranks)) if direct else nodes
    mates = next(node for node in relays if shape.rank in node)
    regions = RelayLayout.of(Parcels(shape, len(mates)))
    heap = open_heap(regions.size, mates)
    heap.memory[: regions.zeros.end].zero_()
    local = replace(local, shape=shape, seats=len(mates))
    way = "direct puts" if direct else "relays"
    return (
        RelayTransport(native, module, heap, nodes, relays, local),
        f"{len(nodes)} nodes of {seats} ranks, with {way} and {shape.waves} waves",
    )


def _open_nvshmem(group: Group, local: Local, ranks_per_node: int | None) -> tuple[Transport, str]:
    """Raises the same `MoECommError` on every rank if NVSHMEM cannot serve."""
    device, arch = local.device, local.target.arch
    if device.type != "cuda":
        raise MoECommError("the device is a CPU")
    gpu = _gpu(device.index)
    networks = cache(
        lambda: group.attempt(lambda: assess(host.read_host(), gpu.dmabuf, build.nvshmem_version()))
    )
    sites = group.gather(topology.Site(host.identity(), gpu))
    prospect = topology.foresee(sites, ranks_per_node, networks)

    def prepare() -> None:
        native = build.load(arch)
        # If the driver rejects the build, this fails before NVSHMEM starts.
        native.Mover(1, False, False)
        if reason := world.obstacle(native, group, device):
            raise MoECommError(reason)

    def network() -> ModuleType:
        group.attempt(lambda: bool(build.load_network(arch, build.NETWORK)))
        return build.load_network(arch, build.NETWORK)

    def open_heap(size: int, mates: tuple[int, ...]) -> Heap:
        return world.open_heap(native, group, device, size, mates, local.status)

    group.attempt(prepare)
    native, wanted = build.load(arch), networks()[group.rank].variables if prospect.network else {}
    domains = world.join(native, group, device, world.settings(prospect, wanted, host.variables()))
    nodes = topology.nodes_of(domains, ranks_per_node)
    transport, text = over_nodes(native, network, open_heap, nodes, local)
    torch.cuda.synchronize(device)
    group.gather(None)  # No rank signals before every rank has cleared its flags.
    return transport, f"{text}, over {prospect.network}" if prospect.network else text


def open_transport(
    name: TransportName, group: Group, local: Local, ranks_per_node: int | None
) -> Transport:
    if name == "collective":
        return CollectiveTransport(group, local)
    try:
        (transport, reason), level = _open_nvshmem(group, local, ranks_per_node), logging.INFO
    except MoECommError as error:
        if name == "nvshmem":
            raise MoECommError(
                f"transport='nvshmem' cannot be used: {error}. transport='collective' needs none "
                "of this."
            ) from None
        transport = CollectiveTransport(group, local)
        # On a GPU this is the slower path, so it gets one warning.
        slower = local.device.type == "cuda" and group.rank == 0
        level, reason = logging.WARNING if slower else logging.INFO, str(error)
    _log.log(level, "moe_comm uses the %s transport: %s.", transport.name, reason)
    return transport
