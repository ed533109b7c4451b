"""The benchmarks run, pass their own checks, and report the fields of their stored results.

They run on CPUs at small sizes, with stand-ins for the GPU's clocks and graphs, so no time is real.
"""

import json
import sys
from contextlib import ExitStack, nullcontext
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support.harness import ROOT
from support.programs import python
from torch.overrides import TorchFunctionMode

from moe_comm import reference_kernels

FOLDER = ROOT / "benchmarks"
# By stored result: the ranks, the script and its arguments.
SMALL = {
    "throughput": (2, "throughput --tokens 16 --experts 8 --sms 2"),
    "sweep": (2, "sweep --tokens 1 9 --max-tokens 8"),
    "latency": (2, "latency --tokens 2 --experts 8"),
    "decode": (2, "decode --tokens 2 --max-tokens 2 --experts 8"),
    "late": (2, "late --tokens 2 --late 0 20"),
    "beside": (2, "beside --tokens 8 --sms 2"),
    "stages": (1, "stages --tokens 8"),
    "balance": (2, "balance --width 8 --batches 1 --turns 1"),
    "balance-broad": (2, "balance --broad 16 --width 8 --tokens 32 --turns 1"),
    "layer-8-ranks": (2, "layer --tokens 8 --experts 8 --width 16 --layers moe_comm"),
    "overlap-gpu-heap": (2, "overlap --shapes wide --tokens 16 --max-tokens 16"),
    "models": (1, "models --tokens 8 --models qwen3_moe"),
}
_MODEL = {"hidden_size": 32, "head_dim": 8, "moe_intermediate_size": 16, "num_experts": 8}


def _once(call, *_, **__):
    call()
    return 1.0


def _host_times(**calls):
    return {f"{name}_host_us": _once(call) for name, call in calls.items()}


# What a script's arguments cannot fit to a CPU.
REPLACED = {
    "latency": {"host_times": _host_times, "private_functions": dict},
    "stages": {"triton_kernels": reference_kernels},
    "beside": {"GEMMS": {"long": (16, 1), "short": (8, 2)}},
    "overlap": {"SHAPES": {"wide": (32, 16, 8, 2)}},
    "models": {"MODELS": {"qwen3_moe": _MODEL}, "LENGTH": 8, "NEW_TOKENS": 2},
}


class OnTheCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.cuda:
            return args[0]
        kwargs = {
            k: "cpu" if (k, str(v)) == ("device", "cuda") else v for k, v in (kwargs or {}).items()
        }
        return function(*args, **kwargs)


def _stand_ins(harness):
    yield OnTheCpu()
    yield mock.patch.multiple(
        harness,
        copy_rate=lambda: 1.0,
        gpu_time=_once,
        wall_times=lambda *given, **_: [_once(*given)],
        in_turns=harness.at_once,
    )
    idle = "synchronize", "_sleep", "reset_peak_memory_stats", "Stream", "CUDAGraph"
    yield mock.patch.multiple(
        torch.cuda,
        **dict.fromkeys(idle, mock.DEFAULT),
        Event=lambda **_: mock.Mock(elapsed_time=lambda _: 1.0),
        graph=nullcontext,
        get_device_properties=lambda: SimpleNamespace(uuid=""),
        mem_get_info=lambda: (0, 0),
        memory_allocated=int,
        max_memory_allocated=int,
    )


def records_of(script, *words):
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(sys, "path", [str(FOLDER), *sys.path]))
        module = import_module(script)
        for stand_in in _stand_ins(module.harness):
            stack.enter_context(stand_in)
        for name, value in REPLACED.get(script, {}).items():
            stack.enter_context(mock.patch.object(module, name, value))
        return module.run(module.arguments().parse_args(["--hidden=128", *words]))


def check_fields(records, name):
    """The stored results may have more, from a peer or a profile."""
    stored = json.loads((FOLDER / f"results/{name}.json").read_text())["results"]
    assert records and [r for r in records if not any({*r} <= {*s} for s in stored)] == []


@pytest.mark.parametrize("backend", ["gloo"])
@pytest.mark.parametrize("name", SMALL)
def test_those_for_a_gpu(backend, name, on_ranks):
    ranks, command = SMALL[name]
    check_fields(on_ranks(ranks, records_of, *command.split())[0], name)


def test_hosts(tmp_path):
    saved = tmp_path / "hosts.json"
    done = python(FOLDER / "hosts.py", "--clients=4", "--bytes=64", f"--json={saved}")
    assert done.returncode == 0, done.stderr
    exchange, gather = json.loads(saved.read_text())["results"]
    check_fields([exchange], "hosts-gloo")
    check_fields([gather], "hosts")


def test_the_manual_has_what_the_projection_prints():
    done = python(FOLDER / "projection.py", "--ranks=16")
    assert done.returncode == 0, done.stderr
    rows = [line for line in done.stdout.splitlines() if line.startswith("| 16 |")]
    manual = (ROOT / "docs/performance.md").read_text().splitlines()
    assert len(rows) == 3 and [row for row in rows if row not in manual] == []
