"""The life of a dispatcher, and of its process."""

import gc
import json
import logging
import os
import subprocess
import sys
import time
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import remote
from support.harness import dispatcher, marked, oracle_for, round_trip
from support.oracle import Case, Oracle

from moe_comm import Dispatcher, MoECommError
from moe_comm.transports.nvshmem import build

CASE = Case((6, 20, 3))


def lifetime(backend):
    with dispatcher(backend, CASE) as other:
        for _ in range(3):
            with dispatcher(backend, CASE) as ep:
                oracle = oracle_for(ep, CASE)
                batch, out = round_trip(ep, CASE, "expert")
                round_trip(other, CASE, "rank")
                call = ep.dispatch_send(*oracle.inputs())
            ep.close()
            for attempt in call.wait, ep.check, ep.stats:
                with pytest.raises(MoECommError, match="is closed"):
                    attempt()
            oracle.check_batch(batch, "expert")
            oracle.check_sum(out, "expert")


def test_results_outlive_the_dispatcher(backend, on_ranks):
    on_ranks(3, lifetime, backend)


def dropped_heaps_are_reused():
    addresses, case = set(), replace(CASE, max_tokens=2**15)
    for _ in range(4):
        ep = dispatcher("nvshmem", case, ranks_per_node=1)
        round_trip(ep, CASE, "rank")
        addresses.add(ep._engine.transport._heap.memory.data_ptr())
        torch.cuda.synchronize()
        del ep
    assert len(addresses) == 1


@pytest.mark.gpu
def test_dispatchers_across_nodes_leave_their_heaps_to_the_next(on_ranks):
    on_ranks(3, dropped_heaps_are_reused)


def choose(device, subgroup=False, **options):
    """The transport that `auto` picks, and what it logs."""
    group = dist.new_group([0, 1]) if subgroup else None
    if subgroup and dist.get_rank() == 2:
        return None
    sizes = {"num_experts": 16, "hidden": 64, "top_k": 4, "max_tokens": 32}
    with mock.patch.object(logging.getLogger("moe_comm"), "log") as log:
        ep = Dispatcher(group, device=device, **sizes, **options)
    with ep:
        round_trip(ep, replace(CASE, tokens=CASE.tokens[: 3 - subgroup]), "expert")
    level, text, *values = log.call_args.args
    return ep.transport, level, text % tuple(values)


def test_auto_on_a_cpu_subgroup(on_ranks):
    message = "moe_comm uses the collective transport: the device is a CPU."
    assert on_ranks(3, choose, "cpu", True)[:2] == [("collective", logging.INFO, message)] * 2


def choose_on_a_gpu():
    choose("cuda", ranks_per_node=1)  # It makes all three ranks NVSHMEM's world.
    whole = choose("cuda"), choose("cuda", ranks_per_node=2)
    return *whole, choose("cuda", True), choose("cuda", True, ranks_per_node=1, timeout=20)


@pytest.mark.gpu
def test_auto_on_a_gpu_warns_once_when_it_falls_back(on_ranks):
    (fast, nodes, subgroup, apart), (_, other_rank, *_), _ = on_ranks(3, choose_on_a_gpu)
    assert fast[:2] == subgroup[:2] == ("nvshmem", logging.INFO)
    assert nodes[:2] == apart[:2] == ("collective", logging.WARNING)
    assert (
        "ranks_per_node=2 does not divide" in nodes[2] and "ranks [2] of that did not" in apart[2]
    )
    assert other_rank[:2] == ("collective", logging.INFO)


def side_by_side(backend):
    pairs = [dist.new_group(ranks) for ranks in ([0, 1], [1, 2])]
    cases = [(None, CASE), (None, replace(CASE, hidden=40, experts=5))]
    cases += [
        (group, replace(CASE, tokens=(7, 2)))
        for group in pairs
        if isinstance(group, dist.ProcessGroup)
    ]
    dispatchers = [dispatcher(backend, case, group=group) for group, case in cases]
    oracles = [Oracle(case, dist.get_rank(group), dispatchers[0].device) for group, case in cases]
    for _ in range(3):
        sent = [
            ep.dispatch_send(*oracle.inputs())
            for ep, oracle in zip(dispatchers, oracles, strict=True)
        ]
        for ep, oracle, call in zip(dispatchers, oracles, sent, strict=True):
            oracle.check_batch(batch := call.wait(), "expert")
            oracle.check_sum(ep.combine(oracle.experts(batch, "expert"), batch.plan), "expert")


def test_several_dispatchers_on_groups_that_overlap(one_node_backend, on_ranks):
    on_ranks(3, side_by_side, one_node_backend)


def cycles(backend):
    def used():
        gc.collect()
        tensors = sum(type(thing) is torch.Tensor for thing in gc.get_objects())
        if backend != "nvshmem":
            return tensors, 0
        torch.cuda.empty_cache()
        return tensors, torch.cuda.memory_allocated()

    for cycle in range(52):
        with dispatcher(
            backend,
            replace(CASE, max_tokens=2**15 if backend == "nvshmem" else 32),
            zero_copy_rows=99,
        ) as ep:
            ep.combine_buffer(round_trip(ep, CASE, "rank", capacity=99)[0].plan)
        if cycle == 1:
            before = used()
    # gloo's threads let go of an exchange's tensors some time after its `wait()` has returned.
    deadline = time.monotonic() + 20
    while (after := used())[0] > before[0] and time.monotonic() < deadline:
        time.sleep(0.1)
    assert after[0] <= before[0] and after[1] == before[1], f"{before} became {after}"


@pytest.mark.parametrize("backend", marked("gloo", "nvshmem"))
@pytest.mark.alone
def test_fifty_cycles_return_their_memory(backend, on_ranks):
    on_ranks(3, cycles, backend)


def collected_in_a_capture():
    with dispatcher("nvshmem", CASE) as ep:
        oracle, dropped = oracle_for(ep, CASE), dispatcher("nvshmem", CASE)
        inputs, graph = oracle.inputs(), torch.cuda.CUDAGraph()
        garbage = [
            dropped,
            dropped.dispatch_async(*inputs, capacity=99),
            dropped.dispatch_send(*inputs),
        ]
        garbage.append(garbage)
        with torch.cuda.graph(graph):
            del dropped, garbage
            assert gc.collect()
            batch = ep.dispatch(*inputs, capacity=99)
        graph.replay()
        oracle.check_batch(batch, "expert", capacity=99)


@pytest.mark.gpu
def test_garbage_collection_during_a_capture(on_ranks):
    on_ranks(3, collected_in_a_capture)


def run_endings(ending, backend, folder, variables):
    """The exit code and the last words of each of three whole processes."""
    command = [sys.executable, "-m", "support.endings", ending, backend, folder]
    variables = (
        os.environ
        | variables
        | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([*command, str(rank)], env=variables, **pipes) for rank in range(3)]
    try:
        outputs = [rank.communicate(timeout=120) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    print(*(errors for _, errors in outputs), sep="\n")
    said = [json.loads((words.splitlines() or ["null"])[-1]) for words, _ in outputs]
    return [(rank.returncode, words) for rank, words in zip(ranks, said, strict=True)]


ENDINGS = {
    "at_different_times": [(0, "right")] * 3,
    "killed": [
        (0, [[1], "in time", "masked", [1]]),
        (-9, None),
        (0, [[1], "in time", "masked", [1]]),
    ],
    "interrupted": [(-2, "closed"), (0, "told"), (1, "closed")],
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("backend", marked("gloo", "nvshmem"))
def test_how_processes_end(ending, backend, tmp_path):
    """Without MPS, under which a client that is killed can take the others with it."""
    assert (
        run_endings(ending, backend, tmp_path, {"CUDA_MPS_PIPE_DIRECTORY": str(tmp_path)})
        == ENDINGS[ending]
    )


def test_no_process_aborts_at_exit_on_a_busy_host(tmp_path):
    assert run_endings("on_a_busy_host", "gloo", tmp_path, {}) == [(0, "right")] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("ending", ["at_different_times", "after_a_long_run"])
def test_how_processes_end_beside_nvshmems_proxy_thread(ending, tmp_path):
    if build.nvshmem_version()[:2] != remote.NVSHMEM:
        pytest.skip(f"the socket plugin is for NVSHMEM {remote.NVSHMEM}")
    with remote.host() as variables:
        variables["LD_PRELOAD"] = remote.build(tmp_path)
        assert run_endings(ending, "nvshmem-3x1", tmp_path, variables) == [(0, "right")] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("ending", ["after_pytorchs_nvshmem", "before_pytorchs_nvshmem"])
def test_beside_pytorchs_nvshmem(ending, tmp_path):
    """On one host only ranks that act as several nodes use NVSHMEM's heap."""
    assert run_endings(ending, "nvshmem", tmp_path, {}) == [(0, "right")] * 3


@pytest.mark.gpu
def test_a_start_on_which_nvshmem_would_exit_is_an_error(tmp_path):
    assert run_endings("after_nvshmem_gave_up", "nvshmem", tmp_path, {}) == [(0, "right")] * 3
