"""What the benchmarks share: starting ranks, inputs, clocks and output."""

import argparse
import json
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import moe_comm
from moe_comm.cli.launcher.launch import describe_hardware, run_ranks

Record = dict[str, Any]
Call = Callable[[], object]
Run = Callable[[argparse.Namespace], list[Record]]

# What to run after all timings. Once the profiler has been on, every launch takes more host time.
later: list[Call] = []
cleanups: list[Call] = []  # What to run after those.
profiles: dict[str, str] = {}  # From `profile_later`, by title.


def parser(description: str | None, ranks: int = 8) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    options.add_argument("--ranks", type=int, default=ranks, help="ignored under torchrun or srun")
    options.add_argument("--ranks-per-node", type=int, help="cut NVLink domains into such nodes")
    options.add_argument("--hidden", type=int, default=7168, help="channels in a token")
    options.add_argument("--json", type=Path, help="write the results here too")
    options.add_argument("--profile", action="store_true", help="show rank 0's time by kernel")
    return options


def main(run: Run, options: argparse.Namespace, *more: Run) -> None:
    """Each of `more` gets new ranks, unless a launcher has started these."""
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU, and PyTorch sees none.")
    earlier: list[Record] = []
    for each in run, *more:
        earlier = run_ranks(options.ranks, True, on_rank, each, options, earlier)


def on_rank(run: Run, options: argparse.Namespace, earlier: list[Record]) -> list[Record]:
    torch.manual_seed(dist.get_rank())
    setting = {
        "hardware": describe_hardware(torch.device("cuda", torch.cuda.current_device())),
        "ranks": dist.get_world_size(),
        "moe_comm": moe_comm.__version__,
        "torch": torch.__version__,
        "triton": version("triton"),
    }
    say(", ".join(f"{name}: {value}" for name, value in setting.items()))
    results = earlier + run(options)
    while later:
        later.pop(0)()
    if options.json and dist.get_rank() == 0:
        saved = setting | {"results": results} | ({"profiles": profiles} if profiles else {})
        options.json.write_text(json.dumps(saved, indent=1) + "\n")
    while cleanups:
        cleanups.pop()()
    return results


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def report(**fields: Any) -> Record:
    record = {
        k: round(v, 4 if v < 1 else 2) if isinstance(v, float) else v for k, v in fields.items()
    }
    say("  ".join(f"{name}={value}" for name, value in record.items()))
    return record


def everyone(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def on_my_gpu(value: Any) -> list[Any]:
    """The values of the ranks that share this rank's GPU."""
    gpu = str(torch.cuda.get_device_properties().uuid)
    return [theirs for where, theirs in everyone((gpu, value)) if where == gpu]


def uniform_routing(tokens: int, experts: int, top_k: int) -> tuple[Tensor, Tensor]:
    weights, ids = torch.rand(tokens, experts, device="cuda").topk(top_k)
    return ids, weights / weights.sum(1, keepdim=True)


class Recorded(torch.nn.Module):
    """A router that returns what it was last given."""

    def play(self, ids: Tensor) -> None:
        self.ids = ids
        self.weights = torch.full_like(ids, 1 / ids.shape[1], dtype=torch.float32)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.ids, self.weights


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Makes no float32 copy of a whole batch, since eight ranks may share one GPU's memory."""
    parts = zip(actual.chunk(16), expected.chunk(16), strict=True)
    error = torch.stack([(part.float() - wanted).norm() for part, wanted in parts]).norm()
    return float(error / torch.stack([part.float().norm() for part in expected.chunk(16)]).norm())


def require_close(actual: Tensor, expected: Tensor, limit: float) -> None:
    if not (error := relative_error(actual, expected)) < limit:
        raise RuntimeError(f"wrong result: relative error {error}, limit {limit}")


def gpu_time(call: Call, cycles: int = 8_000_000) -> float:
    """Microseconds between two events. The GPU first spins for `cycles`, while the host queues."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(cycles)
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


@cache
def _turns() -> tuple[int, int]:
    sharing = on_my_gpu(dist.get_rank())
    return sharing.index(dist.get_rank()), max(everyone(len(sharing)))


def at_once(measure: Callable[[], float]) -> float:
    dist.barrier()
    return measure()


def in_turns(measure: Callable[[], float]) -> float:
    """This rank's measurement, made while the others on its GPU are idle."""
    mine, turns = _turns()
    for turn in range(turns):
        dist.barrier()
        if turn == mine:
            result = measure()
    dist.barrier()
    return result


def copy_rate() -> float:
    """Bytes read plus written per microsecond, in a 1 GiB copy on an idle GPU."""

    def measure() -> float:
        source = torch.randint(256, (2**30,), dtype=torch.uint8, device="cuda")
        copy = torch.empty_like(source)
        return 2**31 / statistics.median(gpu_time(lambda: copy.copy_(source)) for _ in range(9))

    return statistics.median(everyone(in_turns(measure)))


def wall_times(call: Call, calls: int = 50, samples: int = 7) -> list[float]:
    """Microseconds a call, on the slowest rank, with all ranks running at once. Sorted."""
    times = []
    for _ in range(samples + 1):
        torch.cuda.synchronize()
        dist.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        times.append(max(everyone((time.perf_counter() - start) / calls * 1e6)))
    return sorted(times[1:])


def in_rotation(calls: dict[Any, Call], rounds: int = 5, repeats: int = 10) -> dict[Any, int]:
    """Each call's median `wall_times`, from rounds in which all of them run in a shuffled order.

    A GPU at its power limit takes about a second to settle on a clock, so one round is left out.
    """
    times, chance = defaultdict[Any, list[float]](list), random.Random(0)
    for _ in range(rounds + 1):
        for name in chance.sample([*calls], len(calls)):
            times[name] += wall_times(calls[name], calls=repeats, samples=1)
    return {name: round(statistics.median(times[name][1:])) for name in calls}


def kernels_of(call: Call, calls: int) -> list[Any]:
    """The profiler's events for the kernels of so many calls, in the order of their starts."""
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities, acc_events=True) as profile:
        dist.barrier()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
    events = [
        event
        for event in profile.events()
        if event.device_time and "spin" not in event.name and "moe_comm." not in event.name
    ]
    return sorted(events, key=lambda event: event.time_range.start)


def name_of(event: Any) -> str:
    name: str = event.name.replace("(anonymous namespace)::", "").split("(")[0].split("<")[0]
    return name.split("::")[-1][:40]


def show_chain(call: Call, calls: int = 3) -> str:
    """Each kernel that a call repeats, timed from the end of the one before, which it overlaps."""
    times = defaultdict(list)
    for before, event in pairwise(kernels_of(call, calls)):
        times[name_of(event)].append(event.time_range.end - before.time_range.end)
    repeated = {name: ts for name, ts in times.items() if len(ts) > 2 * calls}
    steps = ", ".join(f"{name} {statistics.median(ts):.1f}" for name, ts in repeated.items())
    say(f"    kernels, µs: {steps}")
    return steps


def own_times(kernels: Iterable[tuple[int, float, float]]) -> Iterator[float]:
    """From each kernel's stream, start and end, in the order of their starts.

    With PDL a kernel starts early, so it counts from the end of those before it.
    """
    ended = dict[int, float]()
    for stream, start, end in kernels:
        begin = max(start, ended.get(stream, start))
        ended[stream] = max(begin, end)
        yield ended[stream] - begin


def show_profile(call: Call, calls: int = 10) -> str:
    """Each kernel of a call, with the median of its `own_times`."""
    events, by_step = kernels_of(call, calls), defaultdict(list)
    spans = ((e.device_resource_id, e.time_range.start, e.time_range.end) for e in events)
    for number, (event, own) in enumerate(zip(events, own_times(spans), strict=True)):
        by_step[number % max(len(events) // calls, 1), name_of(event)].append(own)
    steps = ", ".join(f"{name} {statistics.median(ts):.1f}" for (_, name), ts in by_step.items())
    say(f"    kernels, µs: {steps}")
    return steps


def profile_later(title: str, call: Call) -> None:
    later.extend([partial(say, title), lambda: profiles.update({title: show_profile(call)})])
