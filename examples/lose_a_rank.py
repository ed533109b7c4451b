"""Decodes on three ranks, kills one, and goes on: first on its replicas, then on a new group.

Run it with `python examples/lose_a_rank.py`. It starts its own ranks, since torchrun would end
them all when one dies. They share one GPU if there is any.
"""

import os
import signal
import tempfile
import time
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import moe_comm

SIZES: dict[str, Any] = {
    "num_experts": 6,
    "hidden": 256,
    "top_k": 2,
    "max_tokens": 8,
    "dtype": torch.float32,
}
TABLE = [0, 1, 2, 3, 2, 3, 4, 5, 4, 5, 0, 1]  # Each expert is on two of the three ranks.


def step(ep: moe_comm.Dispatcher) -> bool:
    """A round trip, in which expert e multiplies by e + 1. Returns whether its result is whole."""
    x = torch.randn(8, 256, device=ep.device)
    weights, ids = torch.rand(8, 6, device=ep.device).topk(2)
    held = [slot if ep.placement is None else ep.placement[slot] for slot in ep.local_experts]
    batch = ep.dispatch(x, ids, weights, layout="batched")
    out = ep.combine(batch.tokens * (x.new_tensor(held)[:, None, None] + 1), batch.plan)
    ep.check()
    return torch.allclose(out, x * (weights * (ids + 1)).sum(1, keepdim=True), atol=1e-4)


@torch.no_grad()
def run(rank: int, folder: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=3)
    say = print if rank == 0 else lambda _: None
    options: dict[str, Any] = {"placement": TABLE, "mask_silent_ranks": True}
    with moe_comm.Dispatcher(**SIZES, **options) as warm:  # A compile would outlast the timeout.
        step(warm)
    dist.barrier()
    with moe_comm.Dispatcher(**SIZES, **options, timeout=3) as ep:
        assert all(step(ep) for _ in range(10))
        dist.barrier()
        if rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        step(ep)  # This one waits out the timeout, and lacks the rows that were sent to rank 2.
        assert all(step(ep) for _ in range(10))
        say(f"Ranks {ep.masked_ranks()} are masked, and their replicas give the whole result.")

    start = time.monotonic()
    survivors = dist.new_group([0, 1], use_local_synchronization=True)
    with moe_comm.Dispatcher(survivors, **SIZES) as ep:
        seconds = time.monotonic() - start
        assert all(step(ep) for _ in range(10))
        say(f"The survivors opened the {ep.transport} transport in {seconds:.2f} s, and go on.")
    dist.barrier(survivors)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as shared:
        ranks = [mp.get_context("spawn").Process(target=run, args=(n, shared)) for n in range(3)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    raise SystemExit([process.exitcode for process in ranks] != [0, 0, -signal.SIGKILL])
