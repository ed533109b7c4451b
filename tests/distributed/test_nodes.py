"""What is particular to several nodes. The other modules run on nodes too, through `backend`."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import heap_model
from support.harness import LAYOUTS, dispatcher, marked, oracle_for, round_trip, stall
from support.oracle import Case

from moe_comm import MoECommError, RankTimeoutError, Traffic
from moe_comm.cluster.gpus import Gpu, peers_see_puts
from moe_comm.formats.config import EPConfig
from moe_comm.transports import select
from moe_comm.transports.base import WINDOW
from moe_comm.transports.nvshmem import costs
from moe_comm.transports.nvshmem.rdma import RdmaChannels

CASE = Case((6, 20, 3))
ROW = 2 * CASE.hidden


def least_traffic(ep, oracle, relays):
    """The rows that a dispatch and a combine must move here: `[over NVLink, to other nodes]`."""
    me, tokens = dist.get_rank(), torch.tensor(oracle.case.tokens)
    visited = torch.stack([torch.isin(oracle.ids, held).any(1) for held in oracle.held], 1).cpu()
    owners = torch.repeat_interleave(tokens).tolist()
    node_of = {rank: node for node in relays for rank in node}
    local_rank = {rank: node.index(rank) for rank, node in node_of.items()}
    near = next(node for node in ep.nodes if me in node)
    out, back = [0, 0], [0, 0]
    for owner, ranks in zip(owners, visited, strict=True):
        for node in relays:
            if ranks[list(node)].any() and owner not in node:
                out[node[0] not in near] += owner == me
                back[owner not in near] += node[local_rank[owner]] == me
        if ranks[me] and local_rank[owner] != local_rank[me]:
            out[0], back[0] = out[0] + 1, back[0] + 1
    return out, back


def counts(backend, direct=False, **options):
    with dispatcher(backend, CASE, count_traffic=True, **options) as ep:
        ranks, config = dist.get_world_size(), ep._engine.config
        relays = [(rank,) for rank in range(ranks)] if direct else ep.nodes
        far = (ranks - len(ep.nodes[0])) // len(relays[0])
        for case, layout in (CASE, "batched"), (replace(CASE, tokens=(70, 0, 9)), "rank"):
            oracle = oracle_for(ep, case)
            batch = ep.dispatch(*oracle.inputs(), layout=layout)
            first = ep.traffic(reset=True)
            ep.dispatch(oracle.inputs()[0], plan=batch.plan)
            again = ep.traffic(reset=True)
            out = ep.combine(oracle.experts(batch, layout), batch.plan)
            oracle.check_sum(out, layout)
            rounds = max(config.pipeline_depth, -(-max(case.tokens) // config.round_size))
            measured = again, ep.traffic(reset=True)
            for traffic, (near, away) in zip(
                measured, least_traffic(ep, oracle, relays), strict=True
            ):
                messages = rounds * (len(ep.nodes[0]) - 1) if direct else near
                assert traffic == Traffic(messages, near * ROW, rounds * far, away * ROW, 0)
            assert first[:4] == again[:4]
            # For each row, its depth and a record for each rank that it visits; and a head.
            per_row = 4 + min(CASE.top_k, len(relays[0])) * (8 + 12 * CASE.top_k)
            most = first.network_bytes // ROW * per_row + 384 * first.network_messages
            assert 128 * first.network_messages <= first.network_routing_bytes <= most


def test_traffic_is_the_least_that_the_routing_allows(nodes_backend, on_ranks):
    on_ranks(0, counts, nodes_backend)


@pytest.mark.parametrize("backend", marked("model", "nvshmem"))
def test_traffic_on_one_node(backend, on_ranks):
    on_ranks(3, counts, backend)


@pytest.mark.parametrize("backend", marked("model", "nvshmem", "worst"))
def test_tiny_batches_are_put_straight_to_their_ranks(backend, on_ranks):
    on_ranks(6, partial(counts, ranks_per_node=2), backend, True)


def uncounted():
    with dispatcher("gloo", CASE, count_traffic=True) as ep:
        assert ep.nodes is None
        with pytest.raises(MoECommError, match="count_traffic=True and transport='nvshmem'"):
            ep.traffic()


def test_the_collective_transport_counts_no_traffic(on_ranks):
    on_ranks(3, uncounted)


@pytest.mark.parametrize(
    ("ranks", "node_size", "tokens", "direct", "pipeline_depth"),
    [
        (16, 8, 1, True, 1),
        (16, 8, 128, False, 1),
        (64, 8, 128, False, 1),
        (2048, 8, 1, False, 1),
        (32, 8, 4096, False, 4),
        (144, 72, 2**17, False, 8),
    ],
)
def test_cost_model(ranks, node_size, tokens, direct, pipeline_depth):
    config = costs.pipelined(EPConfig(0, ranks, 256, 7168, 8, tokens, torch.bfloat16))
    assert (costs.goes_direct(config, node_size), config.pipeline_depth) == (direct, pipeline_depth)


def test_libfabrics_slow_puts_favour_relays():
    config = EPConfig(0, 16, 256, 7168, 8, 1, torch.bfloat16)
    kinds = None, "ibgda", "ibrc", "libfabric"
    assert [costs.goes_direct(config, 8, costs.put_time(k)) for k in kinds] == [1, 1, 1, 0]


def test_a_network_that_did_not_start_is_named(caplog):
    assert select._over("ibgda", [False] * 3) == ", over ibgda" and not caplog.text
    assert select._over("ibrc", [True] * 3) == ", over ibrc" and not caplog.text
    assert select._over("ibgda", [True] * 3) == ", over ibrc"
    assert select._over("ibgda", [False, True]) == ", over ibgda and ibrc"
    assert "IBGDA did not start on ranks [1]" in caplog.text
    assert select._over("gpunetio", [False] * 2) == ", over gpunetio" and "NetIO" not in caplog.text
    assert select._over("gpunetio", [True, False]) == ", over gpunetio and a CPU thread"
    assert "from the GPU did not start on ranks [0]" in caplog.text


def test_only_a_gpu_that_orders_rdma_for_all_others_is_trusted():
    gpus = [Gpu("H100", "", 90, 132, rdma_ordering=ordering) for ordering in (0, 100, 200)]
    assert [peers_see_puts(gpu, "ibgda") for gpu in gpus] == [False, False, True]
    assert peers_see_puts(gpus[0], None)


def rewritten(backend):
    case = replace(CASE, tokens=(70, 0, 9), hidden=4096)
    with dispatcher(backend, case, count_traffic=True) as ep:
        oracle, channels = oracle_for(ep, case), ep._engine.transport.channels
        batch = ep.dispatch(*oracle.inputs())
        ep.dispatch(oracle.inputs()[0], plan=batch.plan, fp8=True)
        oracle.check_batch(batch, "expert")
        traffic = ep.traffic()
        return traffic.network_bytes + traffic.network_routing_bytes, int(channels.rewritten)


def test_relays_rewrite_every_byte_that_arrives(worst_backend, on_ranks):
    sent, again = map(sum, zip(*on_ranks(0, rewritten, worst_backend), strict=True))
    assert sent == again > 0


def interleaved(backend):
    """Slurm's cyclic distribution numbers ranks this way."""
    domains = (0, 3), (1, 4), (2, 5)
    with (
        mock.patch(
            "support.heap_model.open_transport", partial(heap_model.open_transport, domains=domains)
        ),
        mock.patch("moe_comm.cluster.topology.nodes_of", lambda *_: domains),
    ):
        counts(backend)
        with dispatcher(backend, CASE) as ep:
            assert ep.nodes == domains
            for layout in LAYOUTS:
                round_trip(ep, CASE, layout)


def test_a_nodes_ranks_need_not_be_neighbours(worst_backend, on_ranks):
    on_ranks(0, interleaved, worst_backend)


def sabotaged(backend, fault):
    """Whether this rank's results stay right. No routing travels, so no kernel is misdirected."""
    banks = mock.patch(
        "moe_comm.transports.nvshmem.heap.OUTBOX_BANKS", WINDOW * (1 + (fault != "banks"))
    )
    with banks, dispatcher(backend, CASE, timeout=20) as ep:
        oracle, channels = oracle_for(ep, CASE), ep._engine.transport.channels
        batch, _ = round_trip(ep, CASE, "expert")
        x, y, plan = oracle.inputs()[0], oracle.experts(batch, "expert"), batch.plan
        dist.barrier()
        # A flag that is set in advance is a wait taken out.
        flags = {"arrival": channels.arrived.view(-1, 16)[:, 0], "passing": channels.passed[0]}
        flags |= {"barrier": channels.passed[1]}
        flags.get(fault, torch.zeros(1)).fill_(2**62)
        ep.check()
        dist.barrier()

        def run(send):
            calls = []
            for step in range(6):
                stall(ep, 0.05 * (dist.get_rank() == step))
                calls.append(send(2 ** (step + 1)))
                if step:
                    stall(ep, 0.05 * (dist.get_rank() == 5 - step))
                    calls[-2].wait()
            return [call.wait() for call in calls]

        batches = run(lambda scale: ep.dispatch_send(x * scale, plan=plan))
        sums = run(lambda scale: ep.combine_send(y * scale, plan))
    try:
        for step, (batch, out) in enumerate(zip(batches, sums, strict=True)):
            oracle.check_rows(batch.tokens / 2 ** (step + 1), oracle.x, "expert")
            oracle.check_sum(out / 2 ** (step + 1), "expert")
    except AssertionError:
        return False
    return True


def goes_unnoticed(backend, fault):
    try:
        return sabotaged(backend, fault)
    except RankTimeoutError:
        if fault != "banks":
            raise
        return False  # Puts in flight then share a flag, and one of them can be lost.


@pytest.mark.parametrize("fault", [None, "arrival", "passing", "barrier", "banks"])
def test_the_worst_network_finds_a_missing_wait(fault, worst_backend, on_ranks):
    assert all(on_ranks(0, goes_unnoticed, worst_backend, fault)) == (fault is None)


def from_outside_the_heap(backend):
    def misled(network, *args):
        def make(common, *channels):
            return network.Network(common | {"heap": common["heap"] + 2**45}, *channels)

        return RdmaChannels(SimpleNamespace(Network=make), *args)

    with mock.patch("moe_comm.transports.nvshmem.internode.RdmaChannels", misled):
        ep = dispatcher(backend, CASE, timeout=1)
    with ep, pytest.raises(RankTimeoutError):
        round_trip(ep, CASE, "batched")
    dist.barrier()


def test_the_worst_network_rejects_a_source_outside_the_heap(worst_backend, on_ranks):
    on_ranks(0, from_outside_the_heap, worst_backend)
