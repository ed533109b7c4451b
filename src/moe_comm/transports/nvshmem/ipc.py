"""Heaps for a group on one host, which CUDA's virtual memory shares through file descriptors.

NVSHMEM never returns memory to CUDA. Here the driver frees a rank's part once every rank has
unmapped it, so closing waits for nobody, and a peer's late writes still land in mapped memory.
"""

import os
import socket
import tempfile
import weakref
from contextlib import ExitStack
from functools import partial
from types import ModuleType

import torch

from moe_comm.cluster.group import Group
from moe_comm.errors import MoECommError
from moe_comm.formats.config import round_up
from moe_comm.formats.rows import LINE
from moe_comm.transports.nvshmem.bootstrap import DeviceMemory, Heap
from moe_comm.transports.nvshmem.memory import NoRoomError
from moe_comm.utils.aside import when_idle

_SWAP_SECONDS = 60.0  # For ranks that have just met to hand over a descriptor.


class NoSharingError(MoECommError):
    """Raised on every rank, if the host does not let them share memory in this way."""


class _SharedHeap(Heap):
    def __init__(self, memory: torch.Tensor, peer_lines: list[int], peers: ExitStack) -> None:
        super().__init__(memory, peer_lines)
        self._unmap_peers = weakref.finalize(self, peers.close)
        self._unmap_peers.atexit = False

    def give_up(self) -> None:
        """This rank's own part stays mapped for as long as a tensor views it."""
        self._unmap_peers()


def _swap(group: Group, own: int, files: ExitStack) -> dict[int, int]:
    """Collective. Returns the other ranks' descriptors, which `files` will close."""
    seconds, theirs = min(group.timeout / 2, _SWAP_SECONDS), dict[int, int]()
    listener = files.enter_context(socket.socket(socket.AF_UNIX))

    def listen() -> str:
        # Only this user can enter the folder. TMPDIR may be too long for a socket's name.
        folder = files.enter_context(tempfile.TemporaryDirectory(prefix="moe_comm", dir="/tmp"))
        listener.bind(path := f"{folder}/heap")
        listener.listen(group.size)
        listener.settimeout(seconds)
        return path

    def send_and_receive() -> None:
        for shift in range(1, group.size):
            with socket.socket(socket.AF_UNIX) as link:
                link.settimeout(seconds)
                link.connect(paths[(group.rank + shift) % group.size])
                socket.send_fds(link, [b"%d" % group.rank], [own])
            with listener.accept()[0] as link:
                link.settimeout(seconds)
                rank, descriptors, *_ = socket.recv_fds(link, 16, 1)
            if not descriptors:
                raise OSError("a heap's file descriptor did not arrive. Raise `ulimit -n`")
            files.callback(os.close, descriptors[0])
            theirs[int(rank)] = descriptors[0]

    paths = group.run_on_all(listen)
    group.run_on_all(send_and_receive)
    return theirs


def _share(native: ModuleType, group: Group, device: torch.device, size: int) -> Heap:
    gpu, addresses = device.index, dict[int, int]()
    if not all(pages := group.run_on_all(partial(native.ipc_page_size, gpu))):
        raise MoECommError(f"rank {pages.index(0)}'s GPU cannot export virtual memory")
    mapped = round_up(size, max(pages))
    with ExitStack() as files, ExitStack() as peers, ExitStack() as mine:

        def create() -> int:
            if (descriptor := native.ipc_create(gpu, mapped)) < 0:
                torch.cuda.empty_cache()
                descriptor = native.ipc_create(gpu, mapped)
            if descriptor >= 0:
                files.callback(os.close, descriptor)
            return int(descriptor)

        def map_all() -> None:
            for rank, descriptor in descriptors.items():
                addresses[rank] = native.ipc_map(gpu, descriptor, mapped)
                owner = mine if rank == group.rank else peers
                owner.callback(native.ipc_unmap, addresses[rank], mapped)

        made = group.run_on_all(create)
        if short := [rank for rank, descriptor in enumerate(made) if descriptor < 0]:
            raise NoRoomError(
                f"the GPUs of ranks {short} have no room for a heap of {size / 2**20:.0f} MiB. "
                "Lower max_tokens or zero_copy_rows, or create the dispatcher earlier."
            )
        descriptors = {group.rank: made[group.rank]} | _swap(group, made[group.rank], files)
        group.run_on_all(map_all)
        memory = DeviceMemory(own := addresses[group.rank], size)
        unmap = mine.pop_all().close
        weakref.finalize(memory, when_idle, device, os.getpid(), (), unmap).atexit = False
        lines = [(addresses[rank] - own) // LINE for rank in range(group.size)]
        return _SharedHeap(memory.as_tensor(device), lines, peers.pop_all())


def open_heap(
    native: ModuleType, group: Group, device: torch.device, size: int, node_peers: tuple[int, ...]
) -> Heap:
    """As `bootstrap.open_heap`. `node_peers` are all the ranks."""
    try:
        return _share(native, group, device, size)
    except MoECommError as error:
        if type(error) is not MoECommError:  # No room, or a silent rank.
            raise
        raise NoSharingError(str(error)) from None
