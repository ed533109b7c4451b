"""Pools of ranks that look like a `torchrun` job, for Trainer, Accelerate and FSDP2."""

import os
import tempfile
from contextlib import ExitStack, contextmanager

import torch.distributed as dist
from support.harness import GPU, Pool


def _join(store):
    rank, size = dist.get_rank(), dist.get_world_size()
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    if GPU:
        # The ranks share one GPU, which NCCL accepts of different hosts, and Accelerate so.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo")
        os.environ.update(ACCELERATE_BYPASS_DEVICE_MAP="true")
        # Accelerate's barrier names the GPU of its local rank.
        dist.barrier = lambda *a, device_ids=None, barrier=dist.barrier, **k: barrier(*a, **k)
        dist.destroy_process_group()
        dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=size)
    else:  # Otherwise it is "cpu:0", on which Transformers 5.17 cannot resume any model.
        os.environ.update(ACCELERATE_TORCH_DEVICE="cpu")


def fresh_accelerate():
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(True)
    GradientState._reset_state()


@contextmanager
def jobs():
    """Yields `run(ranks, function, *args)`. A pool is kept until a function fails on it."""
    pools = {}
    with ExitStack() as stack:

        def run(size, function, *args):
            if size not in pools or pools[size].closed:
                for other in pools if GPU else ():  # MPS takes 48 clients.
                    if 1 not in (size, other):
                        pools[other].close()
                pools[size] = stack.enter_context(Pool(size))
                folder = stack.enter_context(tempfile.TemporaryDirectory())
                pools[size].run(_join, f"{folder}/store")
            return pools[size].run(function, *args, limit=240)

        yield run
