"""A rank is killed in the middle of its calls, many times, and a new process takes its place."""

import multiprocessing
import os
import random
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from support import dense_layer, replicated
from support.harness import GPU, dispatcher

import moe_comm

KILLS, TIMEOUT = (10, 1.5) if GPU else (2, 4)
HEAP = 2**30 if GPU else 2**20  # At least, for each rank. One that leaked would show.


def victim(life):
    return (life + 1) % 3


def kill_within(seconds, life):
    delay = random.Random(life).uniform(0, seconds)
    threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()


def timed(step):
    dist.barrier()
    start = time.monotonic()
    step()
    return time.monotonic() - start


class Decoding:
    """The survivors go on with their replicas, on a GPU in the graph that they have."""

    def open(self, folder, life):
        backend, case = "nvshmem" if GPU else "gloo", replicated.CASE
        options = {"mask_silent_ranks": True, "placement": replicated.TABLE}
        with dispatcher(backend, case, **options) as warm:
            replicated.check(warm, life)
        dist.barrier()
        rows = HEAP // (4 * case.hidden)
        self.ep = dispatcher(backend, case, timeout=TIMEOUT, zero_copy_rows=rows, **options)
        self.given, self.graph = replicated.inputs(self.ep, life), None
        self.step()
        if GPU:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                self.out = replicated.round_trip(self.ep, self.given)
            self.graph = graph
        self.check()

    def step(self):
        if self.graph:
            self.graph.replay()
        else:
            self.out = replicated.round_trip(self.ep, self.given)
        self.ep.check()

    def check(self):
        self.step()
        torch.testing.assert_close(self.out, replicated.expected(*self.given))

    def survive(self, life):
        for _ in range(30):
            self.step()
        assert self.ep.masked_ranks() == (victim(life),)
        self.check()
        self.ep.close()
        del self.ep, self.graph


class Training:
    """The survivors get an error, and all go on from the last checkpoint."""

    layer = None

    def open(self, folder, life):
        xs, saved = dense_layer.inputs((9, 40, 3), life), folder / f"saved{life}"
        sizes = {"max_tokens": HEAP // (40 * dense_layer.HIDDEN)}
        warm = dense_layer.make_layer(**sizes)
        dense_layer.check(warm, warm, xs)
        del warm
        if self.layer is None:
            self.layer = dense_layer.make_layer(timeout=TIMEOUT, **sizes)
            if life:
                self.layer.load_state_dict(torch.load(saved))
        else:
            moe_comm.regroup(self.layer, torch.load(saved))
        state = {key: dense_layer.whole(value) for key, value in self.layer.state_dict().items()}
        if life:
            torch.testing.assert_close(state, torch.load(saved), rtol=0, atol=0)
        self.x = xs[dist.get_rank()]
        self.optimizer = torch.optim.SGD(self.layer.experts.parameters(), 0.01)
        dist.barrier()
        self.step()
        dense_layer.check(self.layer, self.layer, xs)
        state = {key: dense_layer.whole(value) for key, value in self.layer.state_dict().items()}
        if dist.get_rank() == 0:
            torch.save(state, folder / f"saved{life + 1}")

    def step(self):
        self.layer.zero_grad()
        dense_layer.loss(self.layer(self.x)).backward()
        self.optimizer.step()
        self.layer.check()

    def survive(self, life):
        with pytest.raises(moe_comm.RankTimeoutError) as error:
            for _ in range(30):
                self.step()
        assert victim(life) in error.value.ranks


def lives(kind, folder, rank, first, free):
    # Under MPS, a client that is killed can take the others with it.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_MPS_PIPE_DIRECTORY=str(folder))
    torch.set_num_threads(1)
    torch.zeros(1, device=dense_layer.device())
    job = kind()
    for life in range(first, KILLS + 1):
        dist.init_process_group("gloo", f"file://{folder}/store{life}", rank=rank, world_size=3)
        with torch.set_grad_enabled(kind is Training):
            job.open(folder, life)
            seconds = timed(job.step)
            if rank == 0:
                torch.cuda.empty_cache()
                free.put(torch.cuda.mem_get_info()[0] if GPU else 0)
            dist.barrier()
            if life < KILLS and rank != victim(life):
                job.survive(life)
            elif life < KILLS:
                kill_within(3 * seconds, life)
                for _ in range(10):
                    job.step()
                time.sleep(60)
        dist.destroy_process_group()


@pytest.mark.alone
@pytest.mark.parametrize("kind", [Decoding, Training])
def test_values_are_right_and_memory_is_back_after_each_kill(kind, tmp_path):
    context = multiprocessing.get_context("forkserver")
    free, ranks, readings = context.Queue(), [], []

    def start(rank, first):
        arguments = kind, tmp_path, rank, first, free
        ranks.append(context.Process(target=lives, args=arguments, daemon=True))
        ranks[-1].start()

    try:
        for rank in range(3):
            start(rank, 0)
        for life in range(KILLS + 1):
            if life < KILLS:
                start(victim(life), life + 1)
            readings.append(free.get(timeout=30 if life else 180))
        for process in ranks:
            process.join(30)
        assert sorted(p.exitcode for p in ranks) == [-signal.SIGKILL] * KILLS + [0] * 3
    finally:
        for process in ranks:
            process.kill()
    print("free MiB:", [reading >> 20 for reading in readings])
    # The process that waits for its turn may or may not have its CUDA context yet.
    assert not GPU or min(readings[1:]) > readings[0] - HEAP
