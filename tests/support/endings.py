"""One rank of a program that `test_lifetime` runs as whole processes, to see how they end."""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import remote
from support.harness import dispatcher, oracle_for, round_trip, topology
from support.oracle import Case

from moe_comm import MoECommError, RankTimeoutError

CASE = Case((6, 20, 3))


def say(value):
    print(json.dumps(value), flush=True)


def at_different_times(backend, rank):
    """Nothing is closed but one dispatcher, twice, and after its group has gone."""
    global ep
    closed, ep = dispatcher(backend, CASE), dispatcher(backend, CASE)
    round_trip(closed, CASE, "expert", capacity=99)
    oracle = oracle_for(ep, CASE)
    time.sleep(rank)  # On a GPU the first rank exits while its calls still wait for the others.
    batch = ep.dispatch(*oracle.inputs(), capacity=99)
    out = ep.combine(oracle.gained(batch, "expert"), batch.plan)
    if rank:
        oracle.check_sum(out, "expert")
        ep.check()
        dist.destroy_process_group()
        closed.close()
        closed.close()
    say("right")


def on_a_busy_host(backend, rank):
    """Gloo's threads run only while the main one sleeps."""
    cores = sorted(os.sched_getaffinity(0))
    for task in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(task.name), {cores[rank % len(cores)]})
        if "gloo_runloop" in (task / "comm").read_text():
            os.sched_setscheduler(int(task.name), os.SCHED_IDLE, os.sched_param(0))
    at_different_times(backend, rank)


def after_a_long_run(backend, rank):
    """Over sockets, for long enough that the 4 MiB queue to NVSHMEM's proxy thread wraps around."""
    ep = dispatcher(backend, CASE, ranks_per_node=None)
    assert ep.nodes == ((0,), (1,), (2,)), "NVSHMEM has no pointer to a peer"
    round_trip(ep, CASE, "expert")
    x, ids, _ = oracle_for(ep, CASE).inputs()

    def there_and_back(rows):
        batch = ep.dispatch(rows, ids, layout="rank", capacity=99)
        return ep.combine(batch.tokens, batch.plan)

    expected, wrong, graph = there_and_back(x), x.new_zeros((), dtype=int), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for scale in 1, 2, 4:  # There are four banks, so what is left in one would show.
            wrong += (there_and_back(x * scale) != expected * scale).sum()
    before = remote.bytes_put()
    for _ in range(6000):
        graph.replay()
    ep.check()
    assert remote.bytes_put() - before > 18000 * x[0].nbytes
    say("wrong" if wrong else "right")


def killed(backend, rank):
    round_trip(dispatcher(backend, CASE), CASE, "expert")
    ep, masking = (dispatcher(backend, CASE, timeout=4, mask_silent_ranks=m) for m in (False, True))
    oracle = oracle_for(ep, CASE)
    inputs = oracle.inputs()
    round_trip(ep, CASE, "expert")
    dist.barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    start = time.monotonic()
    try:
        ep.dispatch(*inputs)
    except RankTimeoutError as error:
        said = [error.ranks, "in time" if time.monotonic() - start < 4 + 5 else "late"]
    oracle.without(1)
    batch = masking.dispatch(*inputs)
    oracle.check_batch(batch, "expert")
    oracle.check_sum(masking.combine(oracle.experts(batch, "expert"), batch.plan), "expert")
    say([*said, "masked", masking.masked_ranks()])


def interrupted(backend, rank):
    """Rank 0 gets Ctrl-C while it waits, and rank 2 has a bug. No timeout comes to the rescue."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    ep = dispatcher(backend, CASE, timeout=1000)
    inputs = oracle_for(ep, CASE).inputs()
    round_trip(ep, CASE, "expert")
    dist.barrier()
    if rank == 0:
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    time.sleep((0, 3, 2)[rank])
    try:
        with ep:
            if rank == 2:
                raise ZeroDivisionError
            ep.dispatch(*inputs)
    except RankTimeoutError:
        return say("told")
    finally:
        if rank != 1:
            with pytest.raises(MoECommError, match="is closed"):
                ep.check()
            say("closed")


def after_nvshmem_gave_up(backend, rank):
    """On rank 0, NVSHMEM's query of MPS fails, and it calls `exit`."""
    os.environ["PATH"] = f"{Path(__file__).parent / 'mps'}{os.pathsep}{os.environ['PATH']}"
    os.environ["MOE_COMM_TEST_MPS_FAILS"] = "yes" * (rank == 0)
    for _ in range(2):
        with pytest.raises(MoECommError, match=r"on rank 0, NVSHMEM .* would have ended"):
            dispatcher(backend, CASE, ranks_per_node=1)
    for options in {"transport": "auto", "ranks_per_node": 1}, {}:
        with dispatcher(backend, CASE, **options) as ep:
            round_trip(ep, CASE, "expert")
            assert ep.transport == ("collective" if options else "nvshmem")
    say("right")


def with_pytorchs_nvshmem(backend, first):
    from torch.distributed import _symmetric_memory as symmetric

    symmetric.set_backend("NVSHMEM")
    ep = dispatcher(backend, CASE, ranks_per_node=1) if first else None
    theirs = symmetric.empty(2**20, device="cuda").fill_(7)
    for _ in range(2):
        with ep or dispatcher(backend, CASE, ranks_per_node=1) as ep:
            round_trip(ep, CASE, "expert")
        ep = None
    say("right" if (theirs == 7).all() else "wrong")


def after_pytorchs_nvshmem(backend, rank):
    with_pytorchs_nvshmem(backend, False)


def before_pytorchs_nvshmem(backend, rank):
    with_pytorchs_nvshmem(backend, True)


if __name__ == "__main__":
    ending, backend, folder, rank = sys.argv[1:]
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=int(rank), world_size=3)
    if nodes := topology(backend):
        remote.split_host(nodes.size)
    globals()[ending](backend, int(rank))
