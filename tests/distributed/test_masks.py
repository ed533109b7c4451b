"""Ranks that are left out and taken back, and replicas that stand in for their experts."""

import pytest
import torch
import torch.distributed as dist
from support.harness import dispatcher, marked
from support.replicated import CASE, TABLE, check, expected, inputs, round_trip

from moe_comm import MoECommError

BACKENDS = marked("gloo", "model", "nvshmem")


def opened(backend, **options):
    """A compile could outlast a short timeout, so another dispatcher has made them all."""
    options = {"mask_silent_ranks": True, "placement": TABLE} | options
    with dispatcher(backend, CASE, **options) as warm:
        check(warm, 0)
    dist.barrier()
    return dispatcher(backend, CASE, **{"timeout": 2} | options)


@torch.no_grad()
def stalls(backend, calls_on_waking):
    with opened(backend) as ep:
        other = ep.with_placement(TABLE[::-1])
        for turn, stalled in enumerate((1, 2)):
            check(ep, turn)
            if dist.get_rank() != stalled:
                if turn:
                    ep.mask(stalled)
                else:
                    round_trip(ep, inputs(ep, 0))
                    ep.check()
                assert ep.masked_ranks() == (stalled,)
                check(ep, 3)
                check(other, 4)
            dist.barrier()
            for _ in range(calls_on_waking * (dist.get_rank() == stalled)):
                round_trip(ep, inputs(ep, 5))
                ep.check()
            dist.barrier()
            assert ep.unmask() == ()
            ep.stats(reset=True)
            check(ep, 6)
            assert ep.stats().rows_per_expert.sum() > 0
            check(other, 7)
            dist.barrier()


@pytest.mark.parametrize("calls_on_waking", [0, 1, 9])
@pytest.mark.parametrize("backend", BACKENDS)
def test_replicas_stand_in_for_a_stalled_rank_until_it_is_back(backend, calls_on_waking, on_ranks):
    on_ranks(3, stalls, backend, calls_on_waking)


@torch.no_grad()
def stays_away(backend):
    with opened(backend, placement=[0, 1, 2, 2, 3, 4, 4, 5, 0]) as ep:
        check(ep, 0)
        if dist.get_rank() != 1:
            assert ep.unmask() == (1,)
            check(ep, 1, lost=[3])
            ep.set_placement([0, 1, 2, 2, 3, 4, 4, 5, 3])
            check(ep, 2)
        dist.barrier()


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_expert_with_no_other_replica_drops_out_until_it_gets_one(backend, on_ranks):
    on_ranks(3, stays_away, backend)


@torch.no_grad()
def in_a_graph(backend):
    with opened(backend) as ep:
        check(ep, 0)
        given, graph = inputs(ep, 1), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = round_trip(ep, given)
        dist.barrier()
        if dist.get_rank() != 1:
            graph.replay()
            ep.check()
            graph.replay()
            torch.testing.assert_close(out, expected(*given))
        dist.barrier()
        assert ep.unmask() == ()
        graph.replay()
        torch.testing.assert_close(out, expected(*given))
        dist.barrier()


@pytest.mark.gpu
def test_a_graph_follows_the_masks(on_ranks):
    on_ranks(3, in_a_graph, "nvshmem")


def misuse():
    with (
        dispatcher("model", CASE) as ep,
        pytest.raises(MoECommError, match="mask_silent_ranks=True"),
    ):
        ep.mask(1)
    with opened("model", timeout=60) as ep:
        with pytest.raises(ValueError, match="ranks=3"):
            ep.mask(3)
        with pytest.raises(ValueError, match="has this rank"):
            ep.mask(0, 1, 2)
        pending = ep.dispatch_send(*inputs(ep, 0), layout="batched")
        with pytest.raises(MoECommError, match="in flight"):
            ep.unmask()
        pending.wait()
        assert ep.masked_ranks() == ()
    with opened("model-3x1") as ep, pytest.raises(MoECommError, match="between nodes"):
        ep.unmask()


def test_misuse_is_refused(on_ranks):
    on_ranks(3, misuse)
