import os
from contextlib import nullcontext
from multiprocessing import forkserver

import pytest
import torch
from harness import NODES, marked, topology
from hypothesis import HealthCheck, Phase, settings

from moe_comm.local.mps import private_mps
from moe_comm.local.pool import RankPool

GPU = torch.cuda.is_available()
if not GPU:
    # The server that forks the ranks imports these for all of them, before the interpreter is on.
    os.environ.pop("TRITON_INTERPRET", None)  # A worker inherits it.
    forkserver.set_forkserver_preload(["hypothesis", "torch._dynamo", "torch.distributed.tensor"])
    forkserver.ensure_running()
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported.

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
    config.addinivalue_line("markers", "gpu: needs a GPU")


# Without a GPU, a second worker takes the modules that only compute, in this order. It yields to
# the first, whose ranks have deadlines.
BACKGROUND = ["test_kernels", "test_protocol", "test_compile", "test_build"]


def pytest_xdist_auto_num_workers():
    return 0 if GPU else 2


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(BACKGROUND, 1)}
    items.sort(key=lambda item: places.get(item.path.stem, 0))
    for item in items:
        item.add_marker(
            pytest.mark.xdist_group("background" if item.path.stem in places else "ranks")
        )


def pytest_runtest_setup(item):
    if item.path.stem in BACKGROUND and not GPU:
        os.nice(19)
    if item.get_closest_marker("gpu") and not GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def sharing():
    """The variables that let ranks share a GPU."""
    with private_mps() if GPU else nullcontext({}) as variables:
        yield variables


@pytest.fixture(scope="session")
def on_ranks(sharing):
    """`on_ranks(n, function, *args)` runs a function on n ranks, which are kept between tests.

    If the first argument is a backend with nodes, it has as many ranks as those.
    """
    pools = {}

    def run(size, function, *args, limit=240):
        if args and (nodes := topology(args[0])):
            size = nodes.count * nodes.size
        if size not in pools or pools[size].closed:
            for idle in set(pools) - {2, 3, 6, 8}:  # Those are common, and MPS limits its clients.
                pools.pop(idle).close()
            pools[size] = RankPool(size, sharing)
        return pools[size].run(function, *args, limit=limit)

    yield run
    for pool in pools.values():
        pool.close()


def backends(*names):
    """A fixture over backends, which `harness.dispatcher` describes."""
    return pytest.fixture(params=marked(*names))(lambda request: request.param)


ON_NODES = [f"{network}-{nodes}" for network in ("nvshmem", "worst") for nodes in NODES]
gpu_backend = backends("nvshmem", *ON_NODES)
heap_backend = backends("model", "model-3x2", "nvshmem", *ON_NODES)
backend = backends("gloo", "model", "model-3x2", "nvshmem", *ON_NODES)
nodes_backend = backends(*(f"model-{nodes}" for nodes in NODES), *ON_NODES)
small_backend = backends("gloo", "model", "model-3x2", "nvshmem", "worst-3x2")
one_node_backend = backends("gloo", "nvshmem")
worst_backend = backends("model-3x2", "worst-3x2")


@pytest.fixture
def device():
    """Where Triton kernels run: the GPU, or the interpreter."""
    return torch.device("cuda", 0) if GPU else torch.device("cpu")
