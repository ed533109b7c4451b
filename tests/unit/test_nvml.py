"""The installed nvidia-ml-py, over a stand-in for the driver. `.ci/install` runs the oldest too."""

import struct
from unittest import mock

import pynvml

from moe_comm.cluster.gpus import Gpu, from_nvml


def test_links_fabric_and_siblings():
    def fabric_info(_, info):
        assert struct.unpack_from("I", info._obj) == (0x02000024,)  # Version 2, of 36 bytes.
        completed = pynvml.NVML_GPU_FABRIC_STATE_COMPLETED
        struct.pack_into("16sIIB", info._obj, 4, b"\0\xab", 0, 7, completed)

    def by_index(index):
        if index == 2:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return index

    driver = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 3,
        "nvmlDeviceGetHandleByIndex": by_index,
        "nvmlDeviceGetUUID": "GPU-u{}".format,
        "nvmlDeviceGetHandleByUUID": ["GPU-u0", "GPU-u1"].index,
        "nvmlDeviceGetNvLinkState": lambda _, link: link < 12,
        "nvmlDeviceGetMaxPcieLinkWidth": lambda _: 16,
        "nvmlDeviceGetMaxPcieLinkGeneration": lambda _: 5,
        "nvmlDeviceGetGpuFabricInfoV": fabric_info,
    }
    with mock.patch.multiple(pynvml, **driver), mock.patch("glob.glob", return_value=[__file__]):
        gpu = from_nvml(Gpu("H", "u1", 90, 132))
    assert (gpu.nvlinks, gpu.pcie, gpu.fabric) == (12, 64, f"00ab{'00' * 14}.7")
    assert gpu.is_hidden("u2") and not gpu.is_hidden("u0")
