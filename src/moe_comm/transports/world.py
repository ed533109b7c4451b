"""NVSHMEM's world, of which a process has one, and the heaps that are taken from it.

NVSHMEM's `free` and `finalize` are barriers with no timeout. So the world is never finalised, and
a closed dispatcher only marks its heap. The next constructor, where all ranks are known to be
present, frees the heaps that every rank has marked.
"""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import ModuleType, SimpleNamespace

import torch
from torch import Tensor

from moe_comm.errors import MoECommError
from moe_comm.group import Group
from moe_comm.rows import LINE

# Used for start-up where the user has not set them. A world on one host needs no network and no
# proxy thread, moe_comm uses none of NVSHMEM's collectives, and the defaults reserve 512 MiB.
_SETTINGS = {
    "NVSHMEM_REMOTE_TRANSPORT": "none",
    "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "lo",
    "NVSHMEM_DISABLE_LOCAL_ONLY_PROXY": "1",
    "NVSHMEM_DISABLE_NCCL": "1",
    "NVSHMEM_DISABLE_NVLS": "1",
    "NVSHMEM_MAX_TEAMS": "8",
    "NVSHMEM_CUMEM_GRANULARITY": str(2**23),
}


@dataclass
class _State:
    device: torch.device | None = None
    heaps: int = 0
    # By the heap's number, which is the same on all ranks: its address, and what its kernels
    # may still be using if the dispatcher was dropped while they were queued.
    given_up: dict[int, tuple[int, object]] = field(default_factory=dict)


_state = _State()


class Heap:
    def __init__(self, memory: Tensor, peer_lines: list[int]) -> None:
        self.memory, self.peer_lines = memory, peer_lines

    def give_up(self) -> None:
        """Plain memory goes with its last reference."""


class _SymmetricHeap(Heap):
    def __init__(self, memory: Tensor, peer_lines: list[int], in_use: object) -> None:
        super().__init__(memory, peer_lines)
        entry = _state.heaps, (memory.data_ptr(), in_use)
        self._mark = weakref.finalize(self, _state.given_up.__setitem__, *entry)

    def give_up(self) -> None:
        self._mark()


@contextmanager
def _settings() -> Iterator[None]:
    ours = [name for name in _SETTINGS if name not in os.environ]
    os.environ.update({name: _SETTINGS[name] for name in ours})
    try:
        yield
    finally:
        for name in ours:
            del os.environ[name]


def obstacle(native: ModuleType, group: Group, device: torch.device) -> str | None:
    """Why a world that is already up cannot serve this group, if it cannot."""
    world = native.world()
    if world is None or group.size == 1:
        return None
    if world != (group.rank, group.size) or _state.device not in (None, device):
        return (
            f"NVSHMEM allows one set of ranks and one GPU in a process, and this process is "
            f"already number {world[0]} of {world[1]} in another"
        )
    return None


def _start(native: ModuleType, group: Group, device: torch.device) -> None:
    with _settings():
        ids = group.attempt(lambda: native.unique_id() if group.rank == 0 else None)
        group.attempt(lambda: native.start(ids[0], group.rank, group.size))
    if not all(group.gather(native.world() is not None)):
        raise MoECommError("NVSHMEM could not set up a GPU; NVSHMEM_DEBUG=INFO shows why")
    _state.device = device


def open_heap(
    native: ModuleType, group: Group, device: torch.device, size: int, in_use: object
) -> Heap:
    """Collective. If it raises `MoECommError`, it does so on every rank."""
    if group.size == 1:
        # With no peer to map it, plain memory serves, and the world stays free for another group.
        return Heap(torch.empty(size, dtype=torch.uint8, device=device), [0])
    marked = set(_state.given_up)
    torch.cuda.synchronize(device)
    ranks = group.gather((native.world() is not None, marked))
    if len({started for started, _ in ranks}) > 1:
        raise MoECommError("NVSHMEM is already running with another group on some of these ranks")
    if native.world() is None:
        _start(native, group, device)
    for number in sorted(set.intersection(*(marks for _, marks in ranks))):
        native.release(_state.given_up.pop(number)[0])

    address = native.allocate(size)
    _state.heaps += 1
    peers = [address and native.peer_address(address, pe) for pe in range(group.size)]
    outcomes = group.gather((bool(address), all(peers)))
    if not all(allocated for allocated, _ in outcomes):
        raise MoECommError(f"NVSHMEM has no room for {size / 2**20:.0f} MiB; lower max_tokens")
    if not all(mapped for _, mapped in outcomes):
        native.release(address)
        raise MoECommError("NVSHMEM cannot map every GPU's memory into every other rank")
    interface = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}
    memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)
    return _SymmetricHeap(memory, [(peer - address) // LINE for peer in peers], in_use)
