"""Picks the transport that all ranks can use, and opens it."""

import logging
from typing import Literal

import torch

from moe_comm import topology
from moe_comm.context import Local
from moe_comm.errors import MoECommError
from moe_comm.group import Group
from moe_comm.transports import build, world
from moe_comm.transports.base import Transport
from moe_comm.transports.collective import CollectiveTransport
from moe_comm.transports.heap import HeapLayout
from moe_comm.transports.nvshmem import NvshmemTransport

TransportName = Literal["auto", "nvshmem", "collective"]

_log = logging.getLogger("moe_comm")


def _open_nvshmem(group: Group, local: Local, ranks_per_node: int | None) -> Transport:
    """Raises the same `MoECommError` on every rank if NVSHMEM cannot serve."""
    device = local.device
    if device.type != "cuda":
        raise MoECommError("the device is a CPU")
    if reason := topology.obstacle(group.gather(topology.Site.here(device)), ranks_per_node):
        raise MoECommError(reason)

    def prepare() -> None:
        native = build.load(local.target.arch)
        # If the driver rejects the build, this fails before NVSHMEM starts.
        native.Mover(1, False, False)
        if reason := world.obstacle(native, group, device):
            raise MoECommError(reason)

    group.attempt(prepare)
    native, layout = build.load(local.target.arch), HeapLayout.of(local.shape, local.zero_copy_rows)
    heap = world.open_heap(native, group, device, layout.size, local.status)
    heap.memory[: layout.zeros.end].zero_()
    transport = NvshmemTransport(native, heap, layout, local)
    torch.cuda.synchronize(device)
    group.gather(None)  # No rank signals before every rank has cleared its flags.
    return transport


def open_transport(
    name: TransportName, group: Group, local: Local, ranks_per_node: int | None
) -> Transport:
    if name == "collective":
        return CollectiveTransport(group, local)
    transport: Transport
    try:
        transport = _open_nvshmem(group, local, ranks_per_node)
        level, reason = logging.INFO, "every rank can address every other rank's GPU"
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
