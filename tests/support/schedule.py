"""Which tests run on this machine, which are quick, and which worker takes each."""

import fcntl
import os
import re
import zlib
from contextlib import contextmanager

import pytest
from support import remote
from support.harness import GPU, ROOT, needs_gpu, topology

WORKERS = 8 if GPU else 3
# The pools of ranks that a worker keeps. On a GPU each rank has a CUDA context, so each size of
# large pool is left to one worker.
POOLS = 1 if GPU else 4
# These only compute. On a CPU one worker takes them, and yields to the others, whose ranks have
# deadlines. All but the first leave a GPU idle, and so are left out there.
BACKGROUND = ["test_kernels", "test_protocol", "test_compile", "test_build"]
# On a GPU these groups start first, and a worker that has finished takes the next.
_LONGEST = "eight", "six", "sizes", "programs", "no_ranks0", "no_ranks1", "layers0", "layers1"


def _backend(item):
    values = item.callspec.params.items() if hasattr(item, "callspec") else ()
    return next((value for name, value in values if name.endswith("backend")), None)


def _group(item):
    folder, has_pool = item.path.parent.name, {"on_ranks", "in_a_job"} & {*item.fixturenames}
    if not GPU:  # Two workers have ranks, so that one computes while the other waits for a timeout.
        own = "layers" if folder in ("layers", "programs") else "calls"
        return "background" if item.path.stem in BACKGROUND else own
    if item.get_closest_marker("alone"):
        return "alone"
    if folder in ("kernels", "layers", "unit") and not has_pool:
        return f"no_ranks{zlib.crc32(item.name.encode()) % 2}"
    if nodes := topology(_backend(item)):
        return {6: "six", 8: "eight"}.get(nodes.count * nodes.size, "sizes")
    if item.path.stem in ("test_round_trip", "test_lifetime"):  # These start pools of many sizes.
        return "sizes"
    if parts := {"layers": 5, "distributed": 2}.get(folder):
        return f"{folder}{zlib.crc32(item.path.stem.encode()) % parts}"
    return "programs" if folder == "programs" else "others"


def arrange(config, items):
    quick = (ROOT / "tests/quick.txt").read_text().splitlines()
    patterns = [re.compile(line) for line in quick if line and not line.startswith("#")]
    unused = [p.pattern for p in patterns if not any(p.fullmatch(i.name) for i in items)]
    if unused and config.args_source != config.ArgsSource.ARGS:
        raise pytest.UsageError(f"tests/quick.txt names tests that do not exist: {unused}")
    if GPU:
        backends = {item: _backend(item) or "nvshmem" for item in items}
        items[:] = [
            i for i in items if needs_gpu(backends[i]) and i.path.stem not in BACKGROUND[1:]
        ]
    places = {name: place for place, name in enumerate(BACKGROUND, 1)}
    items.sort(key=lambda i: (places.get(i.path.stem, 0), bool(i.get_closest_marker("alone"))))
    if GPU:
        items.sort(key=lambda i: (_group(i) not in _LONGEST, _group(i) == "alone"))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group(item)))
        # On the remote path, direct puts run whatever relays do.
        name = item.name.replace("8x1", "3x2") if remote.EVERY_POOL else item.name
        if any(pattern.fullmatch(name) for pattern in patterns):
            item.add_marker("quick")


@contextmanager
def turn(item):
    """Runs a test that is marked `alone` while no other worker runs one on the GPU."""
    if not GPU:
        os.nice(19 * (item.path.stem in BACKGROUND))
        yield
        return
    # Any two files serve as locks. Whoever waits for `running` holds up later tests at `entry`.
    with open(__file__) as running:
        with open(ROOT / "tests/quick.txt") as entry:
            fcntl.flock(entry, fcntl.LOCK_EX)
            fcntl.flock(
                running, fcntl.LOCK_EX if item.get_closest_marker("alone") else fcntl.LOCK_SH
            )
        yield
