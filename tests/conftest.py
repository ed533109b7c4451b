import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from multiprocessing import forkserver
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from support import programs, remote, schedule
from support.harness import GPU, NODES, WORST_NETWORK, Pool, marked, topology
from support.job import jobs

from moe_comm.cli.launcher.mps import private_mps
from moe_comm.transports.nvshmem import build

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Each new process would compile moe_comm again.
if GPU:  # Transformers would download kernels for it.
    os.environ["USE_HUB_KERNELS"] = "0"
# The server that forks the ranks makes its imports before the interpreter is on.
os.environ.pop("TRITON_INTERPRET", None)  # A worker inherits it.
# With a GPU, most of `support.preload` would start CUDA, which a fork cannot use.
_SAFE = ["hypothesis", "torch._dynamo", "torch.distributed.tensor"]
forkserver.set_forkserver_preload(_SAFE if GPU else ["support.preload"])
if remote.EVERY_POOL and "PYTEST_XDIST_WORKER" not in os.environ:
    if not GPU or build.nvshmem_version()[:2] != remote.NVSHMEM:
        raise pytest.UsageError(f"the remote path needs a GPU and NVSHMEM {remote.NVSHMEM}")
    os.environ["LD_PRELOAD"] = remote.build((plugin_folder := tempfile.TemporaryDirectory()).name)
with mock.patch.dict(os.environ, {} if GPU else programs.environment()):  # For `sys.path`.
    forkserver.ensure_running()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported.
    os.environ["OMP_NUM_THREADS"] = "1"  # Threads would spin while other workers have the cores.
    torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate],  # Shrinking would start new ranks for each attempt.
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    """On a GPU, starts the extension's builds, and an MPS daemon for each worker's ranks."""
    if not GPU:
        return
    config.add_cleanup((stack := ExitStack()).close)
    if (is_worker := hasattr(config, "workerinput")) or not config.option.numprocesses:
        os.environ.update(stack.enter_context(private_mps()))
    if not is_worker:
        config.option.loadscopereorder = False  # `schedule` puts the longest groups first.
        builders = stack.enter_context(ThreadPoolExecutor())
        major, minor = torch.cuda.get_device_capability()
        for module in build.CORE, build.NETWORK, WORST_NETWORK:
            builders.submit(build.build, 10 * major + minor, module)


def pytest_xdist_auto_num_workers():
    return schedule.WORKERS


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    schedule.arrange(config, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    if item.get_closest_marker("gpu") and not GPU:
        pytest.skip("needs a GPU")
    with schedule.turn(item):
        return (yield)


@pytest.fixture(scope="session")
def on_ranks():
    """`on_ranks(n, function, *args)` runs a function on n ranks, which are kept between tests.

    If the first argument is a backend with nodes, it has as many ranks as those.
    """
    pools = {}

    def run(size, function, *args, limit=240):
        host_size = None
        if args and (nodes := topology(args[0])):
            size, host_size = nodes.count * nodes.size, nodes.size if remote.EVERY_POOL else None
        pool = pools.pop((size, host_size), None)
        if pool is None or pool.closed:
            while len(pools) >= schedule.POOLS:
                pools.pop(next(iter(pools))).close()
            pool = Pool(size, host_size)
        pools[size, host_size] = pool
        results = pool.run(function, *args, limit=limit)
        assert not host_size or min(pool.run(remote.bytes_put)) >= 0, "NVSHMEM left the plugin out"
        return results

    yield run
    for pool in pools.values():
        pool.close()


def backends(*names):
    """A fixture over backends, which `harness.arranged` describes."""
    return pytest.fixture(params=marked(*names))(lambda request: request.param)


# Relays with several rounds in flight, relays with one, and direct puts.
ON_NODES = "worst-3x2", "nvshmem-4x2", "worst-8x1"
gpu_backend = backends("nvshmem", *ON_NODES)
heap_backend = backends("model", "model-3x2", "nvshmem", *ON_NODES)
backend = backends("gloo", "model", "model-3x2", "nvshmem", *ON_NODES)
nodes_backend = backends(
    *(f"{n}-{nodes}" for n in ("model", "nvshmem", "worst") for nodes in NODES)
)
small_backend = backends("gloo", "model", "model-3x2", "nvshmem", "worst-3x2")
fast_backend = backends("model", "nvshmem")
one_node_backend = backends("gloo", "nvshmem")
worst_backend = backends("model-3x2", "worst-3x2")


@pytest.fixture
def device():
    """Where Triton kernels run: the GPU, or the interpreter."""
    return torch.device("cuda", 0) if GPU else torch.device("cpu")


@pytest.fixture(scope="module")
def in_a_job():
    """Like `on_ranks`, with `torchrun`'s variables, and on a GPU with NCCL as the default group."""
    with jobs() as run:
        yield run
