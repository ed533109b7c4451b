"""NVSHMEM's remote path on one GPU: pretended hosts, heaps in host memory, and puts over TCP.

`socket_network/` builds into one library, which a rank must have preloaded. NVSHMEM takes it for
its UCX transport. With `MOE_COMM_TEST_REMOTE=1`, every pool of ranks runs on it.
"""

import ctypes
import os
import subprocess
import uuid
from contextlib import contextmanager
from pathlib import Path

import torch.distributed as dist

from moe_comm.cluster.network import Network
from moe_comm.transports import select

EVERY_POOL = bool(os.environ.get("MOE_COMM_TEST_REMOTE"))
NVSHMEM = (3, 4)  # The release whose plugin interface `plugin.h` describes.
_HOST = "MOE_COMM_TEST_HOST"


def build(folder):
    library = Path(folder, "nvshmem_transport_ucx.so.3")
    sources = (Path(__file__).parent / "socket_network").glob("*.cpp")
    flags = "-std=c++17", "-O2", "-Wall", "-shared", "-fPIC", "-pthread"
    output = f"-Wl,-soname,{library.name}", "-o", library
    subprocess.run(["g++", *flags, *sources, "-ldl", *output], check=True, timeout=120)
    return str(library)


@contextmanager
def host():
    """Yields the variables for ranks on a new host, and then removes its shared memory."""
    name = uuid.uuid4().hex[:12]
    heap = {"NVSHMEM_HEAP_KIND": "SYSMEM", "NVSHMEM_SYMMETRIC_SIZE": "512M"}
    try:
        yield {_HOST: name, "NVSHMEM_CUMEM_GRANULARITY": "8M", **heap}
    finally:
        for path in Path("/dev/shm").glob(f"*.{name}*"):
            path.unlink(missing_ok=True)


def split_host(size):
    """On a rank, before its first dispatcher: from now on each `size` ranks are a host."""
    os.environ[_HOST] += f"-{dist.get_rank() // size}"
    select.assess = lambda *_: Network("ucx", None, {"NVSHMEM_REMOTE_TRANSPORT": "ucx"}, [])


def bytes_put():
    """By this rank so far, or -1 if NVSHMEM does not use the plugin."""
    count = ctypes.CDLL(None).socket_network_bytes
    count.restype = ctypes.c_int64
    return count()
