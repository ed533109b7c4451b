"""A heap that is kept within a budget, by sending `max_tokens` in more rounds."""

import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
from support.harness import LAYOUTS, dispatcher, marked, oracle_for, round_trip
from support.oracle import Case

from moe_comm.formats.config import EPConfig
from moe_comm.formats.node_message import NodeMessageLayout
from moe_comm.transports.nvshmem import costs
from moe_comm.transports.nvshmem.heap import RelayLayout

CASE = Case((32, 0, 19), hidden=1024, max_tokens=32)
BACKENDS = marked("model", "model-3x2", "nvshmem", "worst-3x2")


@pytest.mark.parametrize("tokens", [1, 128, 4096, 2**17])
@pytest.mark.parametrize("ranks", [16, 64, 512, 2048])
def test_the_default_holds_on_any_number_of_nodes(ranks, tokens):
    def size(config):
        return RelayLayout.of(NodeMessageLayout(config, 8)).size

    asked = costs.pipelined(EPConfig(0, ranks, 2048, 7168, 8, tokens, torch.bfloat16))
    config = costs.within_budget(asked, size, 2**31, ranks // 8)
    assert size(config) <= 2**31 and config.round_size * config.fixed_rounds >= tokens
    assert config == asked if size(asked) <= 2**31 else size(config) > 2**30


@torch.no_grad()
def in_more_rounds(backend):
    with dispatcher(backend, CASE, zero_copy_rows=0) as ep:
        budget = ep.heap_bytes // 3
    with dispatcher(backend, CASE, heap_budget=budget) as ep:
        assert ep.heap_bytes <= budget and ep._engine.config.round_groups > 1
        for layout in LAYOUTS:
            round_trip(ep, CASE, layout)
        round_trip(ep, CASE, "expert", 4, 900)
        round_trip(ep, replace(CASE, tokens=(1, 70, 3)), "expert")
        for most in 2, 19:
            round_trip(
                ep.with_max_tokens(most),
                replace(CASE, tokens=(most, 0, 1), max_tokens=most),
                "batched",
            )
        oracle = oracle_for(ep, CASE)
        calls = [ep.dispatch_send(*oracle.inputs(), layout="batched") for _ in range(2)]
        batches = [call.wait() for call in calls]
        sums = [ep.combine_send(oracle.experts(b, "batched"), b.plan) for b in batches]
        for call in sums:
            oracle.check_sum(call.wait(), "batched")
        if len(ep.nodes) == 1:
            with pytest.raises(ValueError, match=r"sends one round.*with_max_tokens\(\d+\)"):
                ep.dispatch(*oracle.inputs(), layout="rank", zero_copy=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_call_fits_in_a_third_of_the_heap(backend, on_ranks):
    on_ranks(3, in_more_rounds, backend)


def too_small(backend):
    case = replace(CASE, tokens=(3, 0, 2), max_tokens=3)
    with pytest.raises(ValueError, match="heap_budget=1 has no room") as error:
        dispatcher(backend, case, heap_budget=1)
    least = int(re.findall(r"\d+", str(error.value))[-1])
    with dispatcher(backend, case, heap_budget=least) as ep:
        assert ep.heap_bytes == least
        round_trip(ep, case, "batched")
    with mock.patch.object(costs, "HEAP_BUDGET", 1), dispatcher(backend, case) as ep:
        assert (ep.heap_bytes == least) == (len(ep.nodes) > 1)  # The default is no error.


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_budget_that_is_too_small_names_the_least(backend, on_ranks):
    on_ranks(3, too_small, backend)
