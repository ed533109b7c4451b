"""Picks the transport that all ranks can use, and opens it."""

import logging
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from types import ModuleType
from typing import Literal

import torch

from moe_comm import topology
from moe_comm.context import Local
from moe_comm.errors import MoECommError, RankTimeoutError
from moe_comm.group import Group
from moe_comm.machine import host
from moe_comm.machine.gpus import read_gpu
from moe_comm.machine.network import assess
from moe_comm.parcels import Parcels
from moe_comm.shape import Shape
from moe_comm.topology import Nodes
from moe_comm.transports import build, costs, world
from moe_comm.transports.base import Transport
from moe_comm.transports.collective import CollectiveTransport
from moe_comm.transports.heap import HeapLayout, RelayLayout
from moe_comm.transports.nvshmem import NvshmemTransport
from moe_comm.transports.relay import RelayTransport
from moe_comm.transports.world import Heap

TransportName = Literal["auto", "nvshmem", "collective"]

_WIDEST_ROW = 2**18  # Bytes, for the shapes that share a heap with a budget.

_log = logging.getLogger("moe_comm")
_gpu = cache(read_gpu)


def _fitted(local: Local, layout_of: Callable[[Shape], HeapLayout | RelayLayout]) -> Shape:
    """With a budget, the shape with the most tokens that keeps within it."""
    if local.budget is None:
        return local.shape

    def size(tokens: int) -> int:
        layout = layout_of(replace(local.shape, max_tokens=tokens))
        return layout.size - layout.zeros.end

    most = bisect_right(range(1, local.shape.max_tokens + 1), local.budget, key=size)
    return replace(local.shape, max_tokens=max(most, 1))


def over_nodes(
    native: ModuleType,
    network: Callable[[], ModuleType],
    open_heap: Callable[[int, tuple[int, ...]], Heap],
    nodes: Nodes,
    local: Local,
) -> tuple[Transport, str]:
    """The nvshmem transport for these nodes, with its flags cleared, and a description of it."""
    widest, masking = 0 if local.budget is None else _WIDEST_ROW, local.status.masking

    def cleared(layout: HeapLayout | RelayLayout, mates: tuple[int, ...]) -> Heap:
        heap = open_heap(max(layout.size, layout.zeros.end + (local.budget or 0)), mates)
        heap.memory[: layout.zeros.end].zero_()
        heap.keep(local.status)
        return heap

    if len(nodes) == 1:
        on_one = partial(HeapLayout.of, zero_copy_rows=local.zero_copy_rows, widest=widest)
        local = replace(local, shape=_fitted(local, on_one))
        layout = on_one(local.shape)
        transport = NvshmemTransport(native, cleared(layout, nodes[0]), layout, local)
        return transport, "every rank can address every other rank's GPU"

    # A rank that is masked must be no other's relay, and is best lost between calls.
    in_waves = (lambda shape: shape) if masking else costs.in_waves
    module, seats = network(), len(nodes[0])
    direct = (
        seats == 1 or masking or (not widest and costs.goes_direct(in_waves(local.shape), seats))
    )
    relays = tuple((rank,) for rank in range(local.shape.ranks)) if direct else nodes
    mates = next(node for node in relays if local.shape.rank in node)

    def on_several(shape: Shape) -> RelayLayout:
        return RelayLayout.of(Parcels(in_waves(shape), len(mates)), widest)

    shape = _fitted(local, on_several)
    regions, local = on_several(shape), replace(local, shape=in_waves(shape), seats=len(mates))
    way = "direct puts" if direct else "relays"
    return (
        RelayTransport(native, module, cleared(regions, mates), regions, nodes, relays, local),
        f"{len(nodes)} nodes of {seats} ranks, with {way} and {local.shape.waves} waves",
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
        return world.open_heap(native, group, device, size, mates)

    group.attempt(prepare)
    native, wanted = build.load(arch), networks()[group.rank].variables if prospect.network else {}
    variables = world.settings(prospect, wanted, host.variables(), world.pytorch_shares(device))
    domains = world.join(native, group, device, variables)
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
    except RankTimeoutError:
        raise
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
