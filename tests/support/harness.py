"""Helpers for the functions that run on ranks."""

import os
import re
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import cycle, islice
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import heap_model, remote
from support.oracle import Oracle

import moe_comm
from moe_comm.cli.launcher.pool import RankPool
from moe_comm.runtime import opening, validate
from moe_comm.transports.nvshmem import build

GPU = torch.cuda.is_available()
_FOR_GPU_RANKS = {
    "TRITON_CACHE_MANAGER": "support.compile_once:Cache",
    "PATH": f"{Path(__file__).parent / 'mps'}{os.pathsep}{os.environ['PATH']}",
    # Otherwise the pools would race for one name in /dev/shm.
    "NVSHMEM_IGNORE_CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "1",
}
ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests/data"
LAYOUTS = "expert", "rank", "batched"
WORST_NETWORK = build.NETWORK._replace(
    name="_moe_comm_worst", headers=Path(__file__).parent / "worst_network"
)


class Pool(RankPool):
    """Ranks for tests. On the remote path, each `host_size` of them are a host."""

    def __init__(self, size, host_size=None):
        self._cleanup, variables = ExitStack(), _FOR_GPU_RANKS if GPU else {}
        if remote.EVERY_POOL:
            variables = variables | self._cleanup.enter_context(remote.host())
        super().__init__(size, variables)
        if host_size:
            self.run(remote.split_host, host_size)

    def close(self, grace=20):
        with self._cleanup:
            super().close(grace)


@cache
def nccl_group():
    # NCCL accepts ranks that share a GPU only if it takes them for different hosts.
    os.environ.update(NCCL_HOSTID=f"rank{dist.get_rank()}", NCCL_SOCKET_IFNAME="lo")
    return dist.new_group(backend="nccl")


class Topology(NamedTuple):
    count: int
    size: int
    pipeline_depth: int


# With the pipeline depth that each is given. For these shapes the cost model would choose 1.
NODES = {"2x4": 2, "4x2": 1, "8x1": 2, "3x2": 3}


def topology(backend):
    if match := isinstance(backend, str) and re.search(r"-((\d+)x(\d+))$", backend):
        return Topology(int(match[2]), int(match[3]), NODES.get(match[1], 1))
    return None


def needs_gpu(backend):
    return backend == "gloo-gpu" or not backend.startswith(("gloo", "model"))


def marked(*backends):
    """As parameters, of which those that need a GPU say so."""
    return [pytest.param(b, marks=pytest.mark.gpu) if needs_gpu(b) else b for b in backends]


@contextmanager
def arranged(backend):
    """Yields a backend's device, transport and node size, and puts its stand-ins in place.

    Backends: `gloo` and `model` (see `heap_model`) on the CPU; the others on a GPU. `worst` is
    `nvshmem` on the hostile network of `worst_network/network.cuh`. There and on `model`, relays
    rewrite what arrives. A suffix such as `-2x4` makes 2 nodes of 4 ranks, with relays. On the
    remote path (see `remote`), those are hosts, and the network is that of the sockets.
    """
    nodes = topology(backend)
    name = backend.rpartition("-")[0] if nodes else backend
    device, transport = {
        "gloo": ("cpu", "collective"),
        "model": ("cpu", "nvshmem"),
        "nvshmem": ("cuda", "nvshmem"),
        "worst": ("cuda", "nvshmem"),
        "nvshmem-from-nccl": ("cuda", "nvshmem"),
        "nccl": ("cuda", "collective"),
        "gloo-gpu": ("cuda", "collective"),
    }[name]
    with ExitStack() as stack:

        def patch(target, value):
            stack.enter_context(mock.patch(f"moe_comm.{target}", value))

        def pipelined(config):
            return replace(config, pipeline_depth=min(nodes.pipeline_depth, config.max_tokens))

        patch("transports.nvshmem.costs.ll_saves_trips", lambda _: True)  # As between GPUs.
        if name == "model":
            patch("runtime.opening.open_transport", heap_model.open_transport)
        if name == "worst" and not remote.EVERY_POOL:
            patch("transports.nvshmem.build.NETWORK", WORST_NETWORK)
        if name == "worst":
            patch("transports.select.peers_see_puts", lambda *_: False)
        if nodes:
            patch("transports.nvshmem.costs.pipelined", pipelined)
            patch("transports.nvshmem.costs.goes_direct", lambda *_: False)
        yield {"device": device, "transport": transport, "ranks_per_node": nodes and nodes.size}


def dispatcher(backend, case, **options):
    with arranged(backend) as settings:
        return moe_comm.Dispatcher(
            options.pop("group", nccl_group() if "nccl" in backend else None),
            num_experts=case.experts,
            hidden=case.hidden,
            top_k=case.top_k,
            max_tokens=case.max_tokens,
            dtype=case.dtype,
            num_sms=case.num_sms,
            **settings | {"timeout": 60} | options,
        )


@contextmanager
def as_deep_ep(backend):
    """Yields the adapter on a backend, and a function that gives a case's oracle there."""
    moe_comm.compat.install()
    with arranged(backend) as settings:
        device, nodes = validate.device(settings.pop("device")), topology(backend)
        where = SimpleNamespace(device=device, nodes=nodes and [range(nodes.size)] * nodes.count)

        def open_engine(group, config, on, given, original=opening.open_engine):
            return original(group, config, on, given._replace(**settings if on == device else {}))

        with (
            mock.patch("moe_comm.runtime.validate.device", lambda _: device),
            mock.patch.object(opening, "open_engine", open_engine),
        ):
            yield sys.modules["deep_ep"], partial(oracle_for, where)


def oracle_for(ep, case):
    """On nodes, the case's token counts repeat until every rank has one."""
    if ep.nodes and len(ep.nodes) > 1:
        tokens = tuple(islice(cycle(case.tokens), dist.get_world_size()))
        case = replace(case, tokens=tokens, roundings=2 + (len(ep.nodes[0]) > 1))
    return Oracle(case, dist.get_rank() if dist.is_initialized() else 0, ep.device)


@torch.no_grad()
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


@contextmanager
def poisoned():
    """Fills the tensors that calls allocate with NaN, or with the largest integer."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
