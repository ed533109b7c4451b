"""`moe-comm selftest` passes sound ranks, and names wrong and slow ones."""

import json
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch.distributed as dist
from support.harness import arranged, marked, stall
from support.programs import torchrun

from moe_comm import Dispatcher
from moe_comm.cli import links, main, selftest
from moe_comm.cluster.gpus import Gpu
from moe_comm.cluster.host import Port
from moe_comm.runtime.engine import Engine


def test_under_torchrun(tmp_path):
    done = torchrun("-m", "moe_comm", "selftest", "--seconds", 1, "--json", tmp_path / "report")
    assert done.returncode == 0 and done.stdout.count("OK: every value") == 1, done.stderr
    report = json.loads((tmp_path / "report").read_text())
    assert report["passed"] and report["ranks"] == 2 and report["doctor"]["machines"]
    assert {case["layout"] for case in report["cases"]} == {
        "expert",
        "rank",
        "batched",
        "zero-copy",
    }
    (link,) = report["links"]
    assert link["gb_s"] > 0 and link["latency_us"] > 0


def run(backend, fault, **more):
    def opened(**options):
        ep = Dispatcher(**options)
        if fault == "barrier":  # A flag that is set in advance is a wait taken out.
            dist.barrier()
            ep._engine.transport.channels.passed[1].fill_(2**62)
            ep.check()
            dist.barrier()
        return ep

    def late(engine, args, dispatch=Engine.dispatch):
        stall(engine, 0.02 * (dist.get_rank() == 1))
        return dispatch(engine, args)

    def late_push(engine, args, combine=Engine.combine):
        """Otherwise a relay that does not wait might still find every row there."""
        stall(engine, 0.02 * (dist.get_rank() % 2))
        return combine(engine, args)

    sizes = {"cuda": (256, 4, 96), "cpu": (16, 2, 12)}
    with (
        arranged(backend) as settings,
        mock.patch.multiple(selftest, Dispatcher=opened, _SIZES=sizes),
        mock.patch.multiple(selftest.checked_traffic, _BURST=1),
        mock.patch.multiple(links, _CALLS=2),
        mock.patch.object(Engine, "dispatch", late if fault == "late" else Engine.dispatch),
        mock.patch.object(Engine, "combine", late_push if fault == "barrier" else Engine.combine),
    ):
        return selftest.run(0.1, settings | more)


def wrong_if_all_are_tiny(backend):
    def combine(ep, y, plan, combine=Dispatcher.combine, **options):
        out, sizes = combine(ep, y, plan, **options), [None] * dist.get_world_size()
        dist.all_gather_object(sizes, len(out))
        return out + (max(sizes) == 1)

    with mock.patch.object(Dispatcher, "combine", combine):
        return run(backend, None)


@pytest.mark.parametrize("backend", marked("gloo", "nvshmem"))
def test_a_fault_of_the_smallest_calls_is_noticed(backend, on_ranks):
    cases = on_ranks(8, wrong_if_all_are_tiny, backend)[0]["cases"]
    wrong = [case["form"] for case in cases if case["wrong_sums"]]
    assert wrong.count("whole") >= 2 and wrong.count("graph") == 4 * (backend == "nvshmem")


@pytest.mark.parametrize("backend", marked("model-3x2", "worst-3x2"))
@pytest.mark.parametrize("fault", [None, "barrier"])
def test_a_wait_that_is_taken_out_is_noticed(fault, backend, on_ranks):
    report = on_ranks(0, run, backend, fault)[0]
    assert report["error"] is None and report["passed"] == (fault is None)
    assert len(report["links"]) == 2 and not any(case["wrong_rows"] for case in report["cases"])
    if fault:
        assert f"ranks {report['wrong_ranks']} got wrong" in [*selftest.lines(report)][-1]


@pytest.mark.parametrize("backend", marked("model", "nvshmem"))
def test_a_slow_rank_is_named(backend, on_ranks):
    report = on_ranks(3, run, backend, "late")[0]
    assert report["passed"] and [slow["rank"] for slow in report["slow_ranks"]] == [1]


@pytest.mark.parametrize("backend", marked("model", "nvshmem"))
def test_with_num_sms_it_makes_asynchronous_calls(backend, on_ranks):
    report = on_ranks(3, partial(run, num_sms=2), backend, None)[0]
    assert report["passed"] and sum(case["form"] == "async" for case in report["cases"]) == 7


def test_ranks_that_all_wait_alike_are_not_slow():
    assert links.slow_ranks([[0, 5, 6], [6, 0, 5], [5, 6, 0]], 10) == {}
    assert links.slow_ranks([[0, 0.2, 0], [0, 0, 0], [0, 0.2, 0]], 10) == {}


def test_nominal_rates():
    port = Port._make([None] * len(Port._fields))._replace(
        state="ACTIVE", rate="400 Gb/sec (4X NDR)"
    )
    gpus = [Gpu("H100", f"{n}", 90, 132, nvlinks=18 * (n < 2), pcie=64.0) for n in range(5)]
    host = SimpleNamespace(ports=[port])
    first, second = (SimpleNamespace(name=name, gpus=gpus, host=host) for name in "ab")
    ranks = [*((first, n) for n in range(4)), (second, 4)]
    found = [links._between(ranks, own, peer, peer == 4) for own, peer in ((0, 1), (2, 3), (0, 4))]
    assert found == [("NVLink", 1, 450), ("PCIe", 3, 64), ("network", 4, 50)]


@pytest.mark.parametrize(
    ("shape", "error"),
    [
        ("--experts 7 --top-k 5 --hidden 34 --id-dtype int32 --dtype float16", None),
        ("--experts 3 --top-k 5", "--top-k=5 is out of range"),
    ],
)
def test_the_users_own_shape(shape, error, tmp_path):
    flags = f"--ranks 2 --seconds 1 --max-tokens 20 --json {tmp_path / 'report'} {shape}"
    assert main(["selftest", *flags.split()]) == bool(error)
    report = json.loads((tmp_path / "report").read_text())
    if error:
        assert error in report["error"]
    else:
        assert [*report["shape"].values()] == [7, 5, 34, "torch.float16", "torch.int32"]
        assert max(case["max_tokens"] for case in report["cases"]) == 20
