"""Helpers for the functions that run on ranks."""

import os
import time
from contextlib import nullcontext
from functools import cache
from unittest import mock

import heap_model
import torch
import torch.distributed as dist
from oracle import Oracle

import moe_comm

LAYOUTS = "expert", "rank", "batched"


@cache
def nccl_group():
    # NCCL accepts ranks that share a GPU only if it takes them for different hosts.
    os.environ.update(NCCL_HOSTID=f"rank{dist.get_rank()}", NCCL_SOCKET_IFNAME="lo")
    return dist.new_group(backend="nccl")


def dispatcher(backend, case, **options):
    """Backends: `gloo` and `model` (see `heap_model`) on the CPU; the others on a GPU."""
    device, transport = {
        "gloo": ("cpu", "collective"),
        "model": ("cpu", "nvshmem"),
        "nvshmem": ("cuda", "nvshmem"),
        "nvshmem-from-nccl": ("cuda", "nvshmem"),
        "nccl": ("cuda", "collective"),
        "gloo-gpu": ("cuda", "collective"),
    }[backend]
    modelled = mock.patch("moe_comm.dispatcher.open_transport", heap_model.open_transport)
    with modelled if backend == "model" else nullcontext():
        return moe_comm.Dispatcher(
            nccl_group() if "nccl" in backend else None,
            num_experts=case.experts,
            hidden=case.hidden,
            top_k=case.top_k,
            max_tokens=case.max_tokens,
            dtype=case.dtype,
            num_sms=case.num_sms,
            **{"device": device, "transport": transport, "timeout": 60, **options},
        )


def oracle_for(ep, case):
    return Oracle(case, dist.get_rank() if dist.is_initialized() else 0, ep.device)


def round_trip(ep, case, layout, align=1, capacity=None):
    """Dispatches and combines, and checks both."""
    oracle = oracle_for(ep, case)
    batch = ep.dispatch(*oracle.inputs(), layout=layout, align=align, capacity=capacity)
    out = ep.combine(oracle.experts(batch, layout, align), batch.plan)
    ep.check()
    oracle.check_batch(batch, layout, align, capacity)
    oracle.check_sum(out, layout)
    return batch, out


def stall(ep, seconds):
    """Delays this rank's work: on a GPU its stream, so that the host runs ahead."""
    if ep.device.type == "cuda":
        torch.cuda._sleep(int(seconds * 1.5e9))
    else:
        time.sleep(seconds)
