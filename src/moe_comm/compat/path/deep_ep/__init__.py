"""moe_comm's adapter for DeepEP's API. `hasattr(deep_ep, "moe_comm")` tells it from DeepEP."""

import torch

import moe_comm
from moe_comm.compat.buffer import Buffer
from moe_comm.compat.elastic import ElasticBuffer, get_logical_domain_size, get_physical_domain_size
from moe_comm.compat.elastic_handle import EPHandle
from moe_comm.compat.events import EventHandle, EventOverlap
from moe_comm.compat.hybrid import HybridEPBuffer, HybridEpConfigInstance
from moe_comm.compat.sizes import Config

from . import buffer, buffers, hybrid_ep_buffer, utils

__version__ = f"2.1.0+moe.comm.{moe_comm.__version__}"

topk_idx_t = torch.int64

__all__ = [
    "Buffer",
    "Config",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "HybridEPBuffer",
    "HybridEpConfigInstance",
    "buffer",
    "buffers",
    "get_logical_domain_size",
    "get_physical_domain_size",
    "hybrid_ep_buffer",
    "topk_idx_t",
    "utils",
]
