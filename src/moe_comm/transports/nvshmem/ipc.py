"""Heaps for a group on one host, when NVSHMEM's one world belongs to another. They use CUDA IPC.

A heap must outlive its peers' kernels. So closing only marks it, as in `bootstrap`, and a later
constructor frees it, if all of its ranks are there and have marked it.
"""

import atexit
import os
import uuid
from collections import Counter
from contextlib import suppress
from types import ModuleType
from typing import NamedTuple

import torch

from moe_comm.cluster.group import Group
from moe_comm.errors import MoECommError, RankTimeoutError
from moe_comm.formats.config import round_up
from moe_comm.formats.rows import LINE
from moe_comm.transports.nvshmem.bootstrap import Heap, MarkedHeap, as_tensor
from moe_comm.transports.nvshmem.memory import NoRoomError

_PAGE = 2**21  # CUDA shares whole pages, so a heap has none in common with other memory.


class _Mapped(NamedTuple):
    own: int
    others: list[int]
    device: torch.device
    pid: int


# By a heap's name and its number of ranks: its addresses, and what its kernels may still be using.
_given_up: dict[tuple[uuid.UUID, int], tuple[_Mapped, object]] = {}


@atexit.register
def _outlast_kernels() -> None:
    for mapped, _ in _given_up.values():
        if mapped.pid == os.getpid():
            with suppress(RuntimeError):
                torch.cuda.synchronize(mapped.device)


def _free(native: ModuleType, group: Group, heaps: list[_Mapped]) -> None:
    """Collective. No rank frees its part while another has it open."""
    for mapped in heaps:
        for address in mapped.others:
            native.ipc_close(address)
    group.gather(None)
    for mapped in heaps:
        native.ipc_release(mapped.own)


def open_heap(
    native: ModuleType, group: Group, device: torch.device, size: int, node_peers: tuple[int, ...]
) -> Heap:
    """As `bootstrap.open_heap`. `node_peers` are all the ranks."""
    marked = [key for key, (mapped, _) in list(_given_up.items()) if mapped.device == device]
    torch.cuda.synchronize(device)
    marks = Counter(key for keys in group.gather(marked) for key in keys)
    _free(native, group, [_given_up.pop(key)[0] for key in marked if marks[key] == key[1]])

    if not (own := native.ipc_allocate(round_up(size, _PAGE))):
        torch.cuda.empty_cache()
        own = native.ipc_allocate(round_up(size, _PAGE))
    mapped = _Mapped(own, [], device, os.getpid())
    try:
        said = group.run_on_all(lambda: (own and native.ipc_handle(own), uuid.uuid4()))
        if short := [rank for rank, (handle, _) in enumerate(said) if not handle]:
            raise NoRoomError(
                f"the GPUs of ranks {short} have no room for a heap of {size / 2**20:.0f} MiB. "
                "Lower max_tokens or zero_copy_rows, or create the dispatcher earlier."
            )
        handles = (said[rank][0] for rank in node_peers if rank != group.rank)
        group.run_on_all(lambda: mapped.others.extend(map(native.ipc_open, handles)))
    except RankTimeoutError:
        raise
    except MoECommError:
        _free(native, group, [mapped])
        raise
    addresses = [*mapped.others[: group.rank], own, *mapped.others[group.rank :]]
    lines = [(address - own) // LINE for address in addresses]
    return MarkedHeap(
        as_tensor(own, size, device), lines, _given_up, (said[0][1], group.size), mapped
    )
