"""NVSHMEM's world, of which a process has one, and the heaps that groups of several nodes take.

NVSHMEM's `free` and `finalize` are barriers with no timeout. So the world is never finalised, and
a closed dispatcher only marks its heap. The next constructor, where all ranks are known to be
present, frees the heaps that every rank has marked.

Allocation is collective over the world too. So groups that are parts of it take their heaps
together, as the expert-parallel groups of one model do.
"""

import os
import uuid
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from moe_comm.cluster import topology
from moe_comm.cluster.group import Group
from moe_comm.cluster.network import ENABLE_IBGDA
from moe_comm.cluster.topology import Nodes, TopologyPlan
from moe_comm.errors import MoECommError, RankTimeoutError
from moe_comm.formats.rows import LINE
from moe_comm.transports.nvshmem.memory import NoRoomError, SymmetricMemory

# moe_comm uses none of NVSHMEM's collectives, and their buffers take memory.
_UNSHARED = {"NVSHMEM_DISABLE_NCCL": "1", "NVSHMEM_DISABLE_NVLS": "1", "NVSHMEM_MAX_TEAMS": "8"}
# With no NIC to register it with, the heap need not grow in steps of 512 MiB.
_NO_NETWORK = {
    "NVSHMEM_REMOTE_TRANSPORT": "none",
    "NVSHMEM_DISABLE_LOCAL_ONLY_PROXY": "1",
    "NVSHMEM_CUMEM_GRANULARITY": str(2**23),
}
_MEETING_SECONDS = 30.0  # How long a part of the world waits for the rest.
OTHER_RANKS = (
    "NVSHMEM allows one set of ranks and one GPU in a process, and some of these ranks have used "
    "it with others. Create the dispatcher with the most ranks first"
)


@dataclass
class _State:
    device: torch.device | None = None
    domains: Nodes | None = None
    world: uuid.UUID | None = None  # Tells apart two worlds in which a rank has the same number.
    # The world's process group, until it is destroyed.
    handle: Callable[[], "torch.distributed.ProcessGroup | None"] = field(default=lambda: None)
    memory: SymmetricMemory = field(default_factory=lambda: SymmetricMemory({}))
    heaps: int = 0
    failure: str | None = None  # Of its start, which a process cannot try again.
    # The address of each heap that was closed, by its number, which is the same on all ranks.
    given_up: dict[int, int] = field(default_factory=dict)


_state = _State()


class Heap:
    def __init__(self, memory: Tensor, peer_lines: list[int], pes: Sequence[int] = ()) -> None:
        """`pes` are NVSHMEM's numbers for the ranks, for puts."""
        self.memory, self.peer_lines, self.pes = memory, peer_lines, pes

    def give_up(self) -> None:
        """Lets it be freed. No kernel of this rank may still use it."""


class _SymmetricHeap(Heap):
    """Given up or dropped, it is marked for the next constructor to free."""

    def __init__(self, memory: Tensor, peer_lines: list[int], pes: Sequence[int], at: int) -> None:
        super().__init__(memory, peer_lines, pes)
        self._mark = weakref.finalize(self, _state.given_up.__setitem__, _state.heaps, at)
        self._mark.atexit = False

    def give_up(self) -> None:
        self._mark()


class DeviceMemory:
    """Bytes on a GPU that PyTorch did not allocate. A tensor made from it keeps it alive."""

    def __init__(self, address: int, size: int) -> None:
        interface = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}
        self.__cuda_array_interface__ = interface

    def as_tensor(self, device: torch.device) -> Tensor:
        return torch.as_tensor(self, device=device)


def settings(
    expected: TopologyPlan,
    for_network: Mapping[str, str],
    environment: Mapping[str, str],
    shared: bool = False,
) -> dict[str, str]:
    """The variables for NVSHMEM's start, none of which `environment` has.

    `shared` says that PyTorch will use the same world.
    """
    wanted = dict(for_network if expected.network else _NO_NETWORK)
    if not shared:
        wanted |= _UNSHARED
    if expected.network != "ibgda":
        wanted.pop(ENABLE_IBGDA, None)
    if not expected.fabric:  # NVSHMEM would use a fabric that it has no IMEX channel for, and exit.
        wanted["NVSHMEM_DISABLE_MNNVL"] = "1"
    interface = environment.get("NCCL_SOCKET_IFNAME") or environment.get("GLOO_SOCKET_IFNAME")
    if interface := "lo" if expected.hosts == 1 else interface:
        wanted["NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME"] = interface
    return {name: value for name, value in wanted.items() if name not in environment}


@contextmanager
def _added(variables: dict[str, str]) -> Iterator[None]:
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]


def find_pes(native: ModuleType, group: Group, device: torch.device) -> Sequence[int] | None:
    """Collective. Each rank's number in the world, or None if no one world holds them all.

    It is a `range` if the group is the whole world, or can start it.
    """
    if group.size == 1:
        return range(1)
    said = group.gather((native.world(), _state.world, _state.device in (None, device)))
    places, worlds, same_device = zip(*said, strict=True)
    if len(set(worlds)) > 1 or not all(same_device):
        return None
    if not any(places) or places == tuple((rank, group.size) for rank in range(group.size)):
        return range(group.size)
    return [pe for pe, _ in places] if _state.world else None


def domains_of(pes: Sequence[int]) -> Nodes:
    """The world's domains, as the ranks of a group that is part of it."""
    domain_of = {pe: domain for domain in _state.domains or () for pe in domain}
    ranks = defaultdict(list)
    for rank, pe in enumerate(pes):
        ranks[domain_of[pe][0]].append(rank)
    return tuple(map(tuple, ranks.values()))


def _allocate(native: ModuleType, group: Group, device: torch.device, size: int) -> int:
    addresses = group.run_with_timeout(lambda: native.allocate(size), device)
    if not all(addresses):
        raise NoRoomError(
            f"NVSHMEM has no room for a heap of {size / 2**20:.0f} MiB. Lower max_tokens or "
            "zero_copy_rows, or without CUDA's virtual memory raise NVSHMEM_SYMMETRIC_SIZE."
        )
    return int(addresses[group.rank])


def _start(native: ModuleType, group: Group, device: torch.device) -> None:
    _state.memory = SymmetricMemory(os.environ)
    ids = group.run_on_all(lambda: native.unique_id() if group.rank == 0 else None)
    group.run_with_timeout(lambda: native.start(ids[0], group.rank, group.size), device)
    if not all(group.gather(native.world() is not None)):
        raise MoECommError("NVSHMEM could not set up a GPU")


def _remedies(network: str | None) -> str:
    text = ". NVSHMEM_DEBUG=INFO shows why"
    if network is not None:
        text += ". Every NIC must reach every other, which a rail-only network does not offer"
    return text + f". To start without IBGDA, set {ENABLE_IBGDA}=0" * (network == "ibgda")


def join(
    native: ModuleType,
    group: Group,
    device: torch.device,
    variables: dict[str, str],
    network: str | None,
) -> Nodes:
    """Starts NVSHMEM unless it is up, and returns the domains within which it maps memory.

    Call it only for the whole world. This and `open_heap` are collective. If they raise
    `MoECommError`, they do so on every rank.
    """
    if group.size == 1:  # The world stays free for another group.
        return ((0,),)
    if failure := next(filter(None, group.gather(_state.failure)), None):
        raise MoECommError(f"NVSHMEM starts only once in a process, and that failed: {failure}")
    if native.world() is None:
        try:
            with _added(variables):
                _start(native, group, device)
        except MoECommError as error:
            _state.failure = f"{error}{_remedies(network)}"
            if isinstance(error, RankTimeoutError):
                raise
            raise MoECommError(_state.failure) from None
    if _state.domains is None:
        probe = _allocate(native, group, device, LINE)
        reach = tuple(pe for pe in range(group.size) if native.peer_address(probe, pe))
        _state.device, _state.domains = device, topology.domains(group.gather(reach))
        _state.world = group.gather(uuid.uuid4())[0]
        group.run_with_timeout(lambda: native.release(probe), device)
    _state.handle = weakref.ref(group.inner)
    return _state.domains


def _take(native: ModuleType, world: Group, device: torch.device, size: int) -> int:
    """Frees the heaps that all have given up, and returns the address of a new one."""
    marked = set(_state.given_up)
    torch.cuda.synchronize(device)
    for number in sorted(set.intersection(*world.gather(marked))):
        address = _state.given_up.pop(number)
        world.run_with_timeout(partial(native.release, address), device)
        _state.memory.release(address)
    _state.memory.require_room(world, device, size)
    address = _allocate(native, world, device, size)
    _state.memory.take(address, size)
    _state.heaps += 1
    return address


def _take_with_the_rest(native: ModuleType, group: Group, device: torch.device, size: int) -> int:
    """`_take` for a part of the world. Every part gets the largest size that one asks for."""
    handle = _state.handle()
    if not all(group.gather(handle is not None)):
        raise MoECommError(
            "these ranks are a part of NVSHMEM's world, whose process group has been destroyed. "
            "Keep that group"
        )
    world = Group(handle, group.timeout, "moe_comm_parts")
    patience = min(group.timeout / 2, _MEETING_SECONDS)
    try:
        return _take(native, world, device, max(world.gather(size, patience)))
    except RankTimeoutError as error:
        raise MoECommError(
            f"NVSHMEM allocates on its whole world at once, and ranks {list(error.ranks)} of that "
            f"did not come within {patience:g} s. Let all of its ranks create their dispatchers "
            "that span nodes at the same time"
        ) from None


def open_heap(
    native: ModuleType,
    group: Group,
    device: torch.device,
    pes: Sequence[int],
    size: int,
    node_peers: tuple[int, ...],
) -> Heap:
    """Allocates a heap, whose `peer_lines` lead to the copies of `node_peers`.

    `pes` are from `find_pes`.
    """
    if group.size == 1:
        return Heap(torch.empty(size, dtype=torch.uint8, device=device), [0])
    take = _take if isinstance(pes, range) else _take_with_the_rest
    address = take(native, group, device, size)
    lines = [(native.peer_address(address, pes[rank]) - address) // LINE for rank in node_peers]
    return _SymmetricHeap(DeviceMemory(address, size).as_tensor(device), lines, pes, address)
