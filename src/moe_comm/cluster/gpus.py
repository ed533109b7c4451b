"""The GPUs that this process can see."""

import ctypes
import glob
import os
from contextlib import suppress
from typing import Any, NamedTuple

import pynvml
import torch

from moe_comm.cluster.host import is_on, numa_node

OLDEST_ARCH = 80  # That the extension supports.
_RDMA_WRITES_ORDERING, _DMA_BUF_SUPPORTED = 118, 124  # Of `CUdevice_attribute`.
ORDERINGS = {0: "no GPU", 100: "the receiving GPU", 200: "all GPUs"}  # The first one's values.


class Gpu(NamedTuple):
    name: str
    uuid: str
    arch: int  # 90 for compute capability 9.0.
    sms: int
    no_access: tuple[str, ...] = ()  # The visible GPUs that it has no peer access to.
    nvlinks: int | None = None  # Those that are up. None if the driver does not say.
    fabric: str | None = None  # Names an NVLink domain that may span hosts, if it can be used.
    dmabuf: bool = False
    # The host's GPUs that NVML shows. Unlike CUDA_VISIBLE_DEVICES, a device cgroup limits these.
    siblings: tuple[str, ...] = ()
    numa: int | None = None
    rdma_ordering: int = 0  # Which of `ORDERINGS` see a NIC's writes in order, with no flush.
    pcie: float | None = None  # GB/s each way.

    @property
    def nvlink_rate(self) -> float | None:
        """The nominal GB/s each way, if it has NVLink."""
        return self.nvlinks * (50 if self.arch >= 100 else 25) if self.nvlinks else None

    def is_hidden(self, uuid: str) -> bool:
        """Whether another GPU of this host is one that NVSHMEM cannot ask about."""
        return self.uuid in self.siblings and uuid not in self.siblings


def peers_see_puts(gpu: Gpu, network: str | None) -> bool:
    """Whether other GPUs are promised what is put to this one. With no network, a GPU writes it."""
    return network is None or gpu.rdma_ordering >= max(ORDERINGS)


def own_sms(gpu: Gpu, ranks: int) -> int:
    """The SMs for each of the ranks on a GPU. Under an MPS limit, `gpu.sms` is a part already."""
    percent = float(os.environ.get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", 100))
    return max(int(gpu.sms * min(100 / (percent * ranks), 1)), 1)


class _FabricInfo(ctypes.Structure):
    """`nvmlGpuFabricInfo_v2_t`. nvidia-ml-py 12 gives it another name, and a wrong layout."""

    _fields_ = (
        ("version", ctypes.c_uint),
        ("cluster", ctypes.c_uint8 * 16),
        ("status", ctypes.c_uint),
        ("clique", ctypes.c_uint),
        ("state", ctypes.c_uint8),
        ("health", ctypes.c_uint),
    )


def _attribute(index: int, name: int) -> int:
    """Zero if the driver does not know it."""
    value = ctypes.c_int()
    driver = ctypes.CDLL("libcuda.so.1")
    return 0 if driver.cuDeviceGetAttribute(ctypes.byref(value), name, index) else value.value


def from_nvml(gpu: Gpu) -> Gpu:
    """NVML refuses what a GPU does not have, and in some containers everything."""
    links, fabric, pcie, siblings = None, None, None, []
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            for index in range(pynvml.nvmlDeviceGetCount()):
                with suppress(pynvml.NVMLError):
                    uuid = pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index))
                    siblings.append(uuid.removeprefix("GPU-"))
            handle, links = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{gpu.uuid}"), 0
            for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
                with suppress(pynvml.NVMLError):
                    links += bool(pynvml.nvmlDeviceGetNvLinkState(handle, link))
            with suppress(pynvml.NVMLError):
                lanes = pynvml.nvmlDeviceGetMaxPcieLinkWidth(handle)
                pcie = lanes * 2.0 ** (pynvml.nvmlDeviceGetMaxPcieLinkGeneration(handle) - 3)
            info = _FabricInfo(version=2 << 24 | ctypes.sizeof(_FabricInfo))
            pynvml.nvmlDeviceGetGpuFabricInfoV(handle, ctypes.byref(info))
            if info.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED and any(info.cluster):
                fabric = f"{bytes(info.cluster).hex()}.{info.clique}"
        finally:
            pynvml.nvmlShutdown()
    imex = any(os.access(path, os.R_OK) for path in glob.glob("/dev/nvidia-caps-imex-channels/*"))
    wanted = not is_on(os.environ.get("NVSHMEM_DISABLE_MNNVL", ""))
    return gpu._replace(
        nvlinks=links, fabric=fabric if imex and wanted else None, siblings=(*siblings,), pcie=pcie
    )


def read_gpu(index: int) -> Gpu:
    gpus = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    no_access = tuple(
        str(gpu.uuid)
        for other, gpu in enumerate(gpus)
        if other != index and not torch.cuda.can_device_access_peer(index, other)
    )
    gpu: Any = gpus[index]  # PyTorch's stubs lack the PCI address.
    uuid = str(gpu.uuid)
    sizes = gpu.major * 10 + gpu.minor, gpu.multi_processor_count
    numa = numa_node(f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0")
    found = Gpu(gpu.name, uuid, *sizes, no_access, numa=numa)
    dmabuf, ordering = (_attribute(index, n) for n in (_DMA_BUF_SUPPORTED, _RDMA_WRITES_ORDERING))
    return from_nvml(found._replace(dmabuf=bool(dmabuf), rdma_ordering=ordering))
