"""What ranks' hosts cost each other: a gather at start-up, and the collective transport's barrier.

The gathers are between threads, each with its own connection to a TCP store on loopback. The
exchanges are between processes, over gloo, or with `--nccl` between GPUs.
"""

import argparse
import json
import os
import resource
import socket
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import moe_comm
from moe_comm.cli.launcher.launch import run_ranks
from moe_comm.cluster.store import StoreAllGather
from moe_comm.transports.collective import CollectiveTransport

GATHERS = 5


class Counted:
    """A store that counts its requests."""

    def __init__(self, port: int) -> None:
        self.store, self.requests = dist.TCPStore("127.0.0.1", port), 0

    def __getattr__(self, name: str) -> Any:
        self.requests += 1
        return getattr(self.store, name)


def gather_cost(ranks: int) -> dict[str, Any]:
    """Milliseconds for one gather, and the requests that a rank makes in it."""
    with socket.create_server(("127.0.0.1", 0), backlog=ranks) as listener:
        port, handle = listener.getsockname()[1], listener.dup().detach()
    server = dist.TCPStore("127.0.0.1", port, None, True, master_listen_fd=handle)
    with ThreadPoolExecutor(64) as threads:
        stores: list[Any] = [*threads.map(Counted, [server.port] * ranks)]

    def act(rank: int) -> float:
        gather, value = StoreAllGather(stores[rank], rank, ranks), f"host {rank // 8}"
        for step in range(GATHERS + 1):
            if step == 1:  # The first waits for the threads to start.
                start = time.perf_counter()
            answers = gather.call(value, 3600)
            assert answers is not None and len(answers) == ranks and answers[rank] == value
        return (time.perf_counter() - start) / GATHERS * 1e3

    with ThreadPoolExecutor(ranks) as threads:
        ms = statistics.median(threads.map(act, range(ranks)))
    requests = statistics.mean(store.requests for store in stores) / (GATHERS + 1)
    return {"clients": ranks, "gather_ms": round(ms), "requests_a_client": round(requests, 1)}


def nccl_group() -> Any:
    if dist.get_world_size() > torch.cuda.device_count():
        # NCCL accepts ranks that share a GPU only if it takes them for different hosts.
        os.environ.update(NCCL_HOSTID=f"rank{dist.get_rank()}", NCCL_SOCKET_IFNAME="lo")
    return dist.new_group(backend="nccl")


def exchange_times(sizes: list[int], nccl: bool) -> list[dict[str, Any]]:
    """Median microseconds, on rank 0, with the forms taking turns."""
    ranks, records = dist.get_world_size(), []
    group, device = (nccl_group(), "cuda") if nccl else (None, "cpu")
    with moe_comm.Dispatcher(
        group,
        num_experts=ranks,
        hidden=8,
        top_k=1,
        max_tokens=1,
        device=device,
        transport="collective",
    ) as ep:
        transport = ep._engine.transport
        assert isinstance(transport, CollectiveTransport)

        def ours(rows: torch.Tensor) -> torch.Tensor:
            transport.peers.host_barrier(0, overflowed=False)
            return transport.exchange(rows, [1] * ranks, [1] * ranks).wait()

        def bare(rows: torch.Tensor) -> torch.Tensor:
            out = torch.empty_like(rows)
            dist.all_to_all_single(out, rows, [1] * ranks, [1] * ranks, group)
            return out.view(-1)

        def barrier(_: torch.Tensor) -> None:
            transport.peers.host_barrier(0, overflowed=False)

        for size in sizes:
            rows = torch.randint(256, (ranks, size // ranks), dtype=torch.uint8, device=device)
            assert torch.equal(ours(rows), bare(rows))
            times: dict[Callable[..., Any], list[float]] = {ours: [], bare: [], barrier: []}
            for form in [*times] * 15:
                dist.barrier()
                start = time.perf_counter()
                for _ in range(10):
                    form(rows)
                torch.get_device_module(device).synchronize()
                times[form].append((time.perf_counter() - start) / 10 * 1e6)
            us = {f"{form.__name__}_us": round(statistics.median(t)) for form, t in times.items()}
            records.append({"ranks": ranks, "bytes": size, **us})
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, nargs="*", default=[256, 2048])
    parser.add_argument("--ranks", type=int, default=2, help="processes, for the exchanges")
    parser.add_argument("--bytes", type=int, nargs="*", default=[2**14, 2**20, 2**22, 2**26])
    parser.add_argument("--nccl", action="store_true", help="exchange on GPUs")
    parser.add_argument("--json", type=Path, help="write the results here too")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    records = run_ranks(options.ranks, options.nccl, exchange_times, options.bytes, options.nccl)
    print(*records, sep="\n", flush=True)
    sys.setswitchinterval(10)  # Or thousands of threads spend their time asking for the GIL.
    for clients in options.clients:
        records.append(gather_cost(clients))
        print(records[-1], flush=True)
    if options.json:
        hardware = torch.cuda.get_device_name() if options.nccl else "the CPU"
        setting = {"hardware": hardware, "torch": torch.__version__, "results": records}
        options.json.write_text(json.dumps(setting, indent=1) + "\n")


if __name__ == "__main__":
    main()
