"""moe_comm's adapter for DeepEP's API. `hasattr(deep_ep, "moe_comm")` tells it from DeepEP."""

import sys

import torch

import moe_comm
from moe_comm.compat import redundant
from moe_comm.compat.buffer import Buffer
from moe_comm.compat.elastic import ElasticBuffer, get_logical_domain_size, get_physical_domain_size
from moe_comm.compat.elastic_handle import EPHandle
from moe_comm.compat.ep_buffer import EPBuffer
from moe_comm.compat.events import EventHandle, EventOverlap
from moe_comm.compat.hybrid import HybridEPBuffer, HybridEpConfigInstance
from moe_comm.compat.redundant import BufferAllocator
from moe_comm.compat.sizes import Config

from . import buffer, buffers, hybrid_ep_buffer, utils

__version__ = f"2.5.0+moe.comm.{moe_comm.__version__}"

topk_idx_t = torch.int64

# vLLM imports deep_ep, then demands the NCCL that DeepEP's ElasticBuffer needs. Ours needs none.
if (_vllm := sys.modules.get("vllm.utils.import_utils")) is not None:
    vars(_vllm)["DEEPEP_V2_MIN_NCCL_VERSION_RAW"] = 0


def get_num_allocation_alignment() -> int:
    return redundant.ALLOCATION_ALIGNMENT


def get_num_rdma_alignment() -> int:
    return redundant.RDMA_ALIGNMENT


def get_num_tma_alignment() -> int:
    return redundant.TMA_ALIGNMENT


def destroy_all_managed_nccl_comm() -> None:
    """The adapter makes no NCCL communicators."""


__all__ = [
    "Buffer",
    "BufferAllocator",
    "Config",
    "EPBuffer",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "HybridEPBuffer",
    "HybridEpConfigInstance",
    "buffer",
    "buffers",
    "destroy_all_managed_nccl_comm",
    "get_logical_domain_size",
    "get_num_allocation_alignment",
    "get_num_rdma_alignment",
    "get_num_tma_alignment",
    "get_physical_domain_size",
    "hybrid_ep_buffer",
    "topk_idx_t",
    "utils",
]
