"""Picks the transport that all ranks can use, and opens it."""

import logging
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from types import ModuleType
from typing import Any, Literal

import torch

from moe_comm.cluster import host, topology
from moe_comm.cluster.gpus import Gpu, own_sms, peers_see_puts, read_gpu
from moe_comm.cluster.group import Group
from moe_comm.cluster.launch_faults import RankInfo, launch_faults, read_process
from moe_comm.cluster.network import ENABLE_GDAKI, Network, Nvshmem, assess, has_gdrcopy
from moe_comm.cluster.topology import Nodes
from moe_comm.errors import MoECommError, RankTimeoutError
from moe_comm.formats.config import EPConfig
from moe_comm.formats.node_message import NodeMessageLayout
from moe_comm.transports.base import Transport
from moe_comm.transports.collective import CollectiveTransport
from moe_comm.transports.context import RankContext
from moe_comm.transports.nvshmem import bootstrap, build, costs, ipc
from moe_comm.transports.nvshmem.bootstrap import Heap
from moe_comm.transports.nvshmem.heap import WIDEST_ROW, HeapLayout, RelayLayout
from moe_comm.transports.nvshmem.internode import InternodeTransport
from moe_comm.transports.nvshmem.intranode import IntranodeTransport
from moe_comm.transports.nvshmem.memory import NoRoomError
from moe_comm.utils import private_api

TransportName = Literal["auto", "nvshmem", "collective"]

_log = logging.getLogger("moe_comm")
_gpu = cache(read_gpu)
_warn_once = cache(_log.warning)


def _fitted(
    context: RankContext, layout_of: Callable[[EPConfig], HeapLayout | RelayLayout]
) -> EPConfig:
    """For a shared heap, returns the config with the most tokens that fits in it."""
    if context.shared_heap is None:
        return context.config

    def size(tokens: int) -> int:
        layout = layout_of(replace(context.config, max_tokens=tokens))
        return layout.size - layout.zeros.end

    most = bisect_right(range(1, context.config.max_tokens + 1), context.shared_heap, key=size)
    return replace(context.config, max_tokens=max(most, 1))


def _budgeted(
    config: EPConfig,
    layout_of: Callable[[EPConfig], HeapLayout | RelayLayout],
    given: int | None,
    default: int | None,
    *network: Any,
) -> EPConfig:
    """Cuts a config's rounds down until its heap fits. Only a `given` budget must be kept."""
    if (budget := given or default) is None:
        return config
    config = costs.within_budget(config, lambda c: layout_of(c).size, budget, *network)
    if given and (least := layout_of(config).size) > given:
        raise ValueError(
            f"heap_budget={given} has no room for one token from each rank. Pass heap_budget="
            f"{least} or more."
        )
    return config


def over_nodes(
    native: ModuleType,
    network: Callable[[], ModuleType],
    open_heap: Callable[[int, tuple[int, ...]], Heap],
    nodes: Nodes,
    context: RankContext,
    kind: str | None = None,
) -> tuple[Transport, str]:
    """The nvshmem transport for these nodes, with its flags cleared, and a description of it.

    `kind` is that of the network, if there is one.
    """
    widest, masking = 0 if context.shared_heap is None else WIDEST_ROW, context.status.masking

    def cleared(layout: HeapLayout | RelayLayout, node_peers: tuple[int, ...]) -> Heap:
        least = layout.zeros.end + (context.shared_heap or 0)
        heap = open_heap(max(layout.size, least), node_peers)
        heap.memory[: layout.zeros.end].zero_()
        return heap

    if len(nodes) == 1:
        on_one = partial(HeapLayout.of, zero_copy_rows=context.zero_copy_rows, widest=widest)
        config = _budgeted(_fitted(context, on_one), on_one, context.heap_budget, None, 1)
        context, layout = replace(context, config=config), on_one(config)
        transport = IntranodeTransport(native, cleared(layout, nodes[0]), layout, context)
        return transport, "every rank can address every other rank's GPU"

    # With masking, no rank may be another's relay, and a call is best kept to a single round.
    pipelined = (lambda config: config) if masking else costs.pipelined
    module, node_size, put = network(), len(nodes[0]), costs.put_time(kind)
    direct = node_size == 1 or masking
    direct = direct or (not widest and costs.goes_direct(pipelined(context.config), node_size, put))
    relays = tuple((rank,) for rank in range(context.config.ranks)) if direct else nodes
    node_peers = next(node for node in relays if context.config.rank in node)

    def on_several(config: EPConfig) -> RelayLayout:
        return RelayLayout.of(NodeMessageLayout(config, len(node_peers)), widest)

    config = pipelined(_fitted(context, lambda config: on_several(pipelined(config))))
    default = None if widest or masking else costs.HEAP_BUDGET
    config = _budgeted(config, on_several, context.heap_budget, default, len(relays), put)
    context, regions = (
        replace(context, config=config, node_size=len(node_peers)),
        on_several(config),
    )
    way = "relays" if context.peers_see_puts else "relays that rewrite"
    text = (
        f"{len(nodes)} nodes of {node_size} ranks, with {'direct puts' if direct else way}, rounds "
        f"of {config.round_size} tokens and a pipeline depth of {config.pipeline_depth}"
    )
    heap = cleared(regions, node_peers)
    return InternodeTransport(native, module, heap, regions, nodes, relays, context), text


def _networks(group: Group, gpu: Gpu) -> list[Network]:
    """Collective. What each rank's host can run."""
    read = cache(host.read_host)
    gdrcopy = all(group.run_on_all(lambda: has_gdrcopy(read())))

    def own() -> Network:
        nvshmem = Nvshmem(build.nvshmem_version(), build.nvshmem_plugins())
        return assess(read(), gpu, nvshmem, gdrcopy)

    return group.run_on_all(own)


def _over(kind: str | None, by_proxy: list[bool]) -> str:
    """Names the network that NVSHMEM has started, and warns if it is not the `kind` expected."""
    ranks = [rank for rank, proxied in enumerate(by_proxy) if proxied]
    if kind == "ibgda" and ranks:
        _warn_once(
            f"IBGDA did not start on ranks {ranks}, so their puts go through IBRC and a CPU "
            "thread, which is slower. NVSHMEM_DEBUG=INFO shows why."
        )
        kind = "ibrc" if all(by_proxy) else "ibgda and ibrc"
    elif kind == "gpunetio" and ranks:
        if host.is_on(host.variables().get(ENABLE_GDAKI, "1")):
            _warn_once(
                f"GPUNetIO's puts from the GPU did not start on ranks {ranks}, so they go through "
                "a CPU thread, which is slower. NVSHMEM_DEBUG=INFO shows why."
            )
        kind = "gpunetio and a CPU thread"
    return f", over {kind}" if kind else ""


def _open_nvshmem(
    group: Group, context: RankContext, ranks_per_node: int | None
) -> tuple[Transport, str]:
    """Raises the same `MoECommError` on every rank if NVSHMEM cannot serve."""
    device, arch = context.device, context.limits.arch
    if device.type != "cuda":
        raise MoECommError("the device is a CPU")
    gpu = _gpu(device.index)
    networks = cache(partial(_networks, group, gpu))
    infos = group.gather(RankInfo(host.identity(), gpu, read_process()))
    sharing = sum(info.gpu.uuid == gpu.uuid for info in infos)
    context = replace(context, own_sms=own_sms(gpu, sharing), shares_gpu=sharing > 1)
    expected = topology.plan_topology(infos, ranks_per_node, networks)
    if group.rank == 0:
        slower = [f for network in networks() for f in network.slower] if expected.network else []
        for _, problem, remedy in *launch_faults(infos, expected.network is not None), *slower:
            _warn_once(f"{problem}. {remedy}")

    def prepare() -> None:
        # If the driver rejects the build, this fails before NVSHMEM starts.
        build.load(arch).RowCopy(1, False, False)

    def network() -> ModuleType:
        group.run_on_all(lambda: bool(build.load_network(arch, build.NETWORK)))
        return build.load_network(arch, build.NETWORK)

    group.run_on_all(prepare)
    native, kind = build.load(arch), expected.network
    in_host = host.variables().get("NVSHMEM_HEAP_KIND", "").upper() == "SYSMEM"
    on_one_node = costs.link_of(context.config, gpu, sharing, group.size, None, in_host)
    context = replace(
        context,
        peers_see_puts=peers_see_puts(gpu, kind),
        heap_in_host=in_host and group.size > 1,
        ll_bytes=costs.ll_bytes(on_one_node, sharing, in_host),
        ll_saves_trips=costs.ll_saves_trips(on_one_node),
    )

    def through_nvshmem() -> tuple[Transport, str]:
        wanted = networks()[group.rank].variables if kind else {}
        shared = private_api.symmetric_memory_backend(device) == "NVSHMEM"
        variables = bootstrap.settings(expected, wanted, host.variables(), shared)
        if isinstance(pes := bootstrap.find_pes(native, group, device), range):
            domains = bootstrap.join(native, group, device, variables, kind)
        elif pes:
            domains = bootstrap.domains_of(pes)
        else:
            raise MoECommError(bootstrap.OTHER_RANKS)
        open_heap = partial(bootstrap.open_heap, native, group, device, pes)
        nodes = topology.nodes_of(domains, ranks_per_node)
        return over_nodes(native, network, open_heap, nodes, context, kind)

    def on_one_host() -> tuple[Transport, str]:
        try:
            open_heap = partial(ipc.open_heap, native, group, device)
            return over_nodes(native, network, open_heap, expected.nodes, context)
        except ipc.NoSharingError as error:
            _warn_once(
                f"the ranks cannot share a heap by themselves: {error}. NVSHMEM allocates it "
                "instead, and does not return its memory to CUDA."
            )
        return through_nvshmem()

    # Only NVSHMEM can put a heap in host memory, if the user asks it to.
    one_host = expected.hosts == len(expected.nodes) == 1 < group.size
    one_host = one_host and not any(group.gather("NVSHMEM_HEAP_KIND" in host.variables()))
    transport, text = on_one_host() if one_host else through_nvshmem()
    nodes, node_size = transport.nodes or (), transport.context.node_size or group.size
    link = costs.link_of(context.config, gpu, sharing, node_size, kind, in_host)
    transport.link = link and link._replace(least_sms=transport.least_sms)
    torch.cuda.synchronize(device)
    by_proxy = len(nodes) > 1 and not build.load_network(arch, build.NETWORK).puts_from_gpu()
    # No rank signals before every rank has cleared its flags.
    return transport, text + _over(kind, group.gather(by_proxy))


def open_transport(
    name: TransportName, group: Group, context: RankContext, ranks_per_node: int | None
) -> Transport:
    if name == "collective":
        return CollectiveTransport(group, context)
    try:
        (transport, reason), level = _open_nvshmem(group, context, ranks_per_node), logging.INFO
    except (RankTimeoutError, NoRoomError):
        raise
    except MoECommError as error:
        if name == "nvshmem":
            raise MoECommError(
                f"transport='nvshmem' cannot be used: {error}. transport='collective' needs none "
                "of this."
            ) from None
        transport = CollectiveTransport(group, context)
        # On a GPU this is the slower path, so it gets one warning.
        slower = context.device.type == "cuda" and group.rank == 0
        level, reason = logging.WARNING if slower else logging.INFO, str(error)
    _log.log(level, "moe_comm uses the %s transport: %s.", transport.name, reason)
    return transport
