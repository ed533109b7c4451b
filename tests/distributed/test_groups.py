"""The caller's process group: subclasses, a store that hangs, and NVSHMEM's one world."""

import os
import signal
import time
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.harness import dispatcher, oracle_for, round_trip
from support.oracle import Case

from moe_comm import MoECommError, RankTimeoutError
from moe_comm.cli.launcher.pool import RankPool
from moe_comm.cluster.group import Group
from moe_comm.transports.nvshmem import bootstrap

CASE = Case((6, 20, 3))


class Forwarding(dist.ProcessGroup):
    def __init__(self, group):
        super().__init__(group.rank(), group.size())
        self.group = group

    def alltoall_base(self, *args, **kwargs):
        return self.group.alltoall_base(*args, **kwargs)

    def all_to_all_single(self, *args, **kwargs):
        return self.group.all_to_all_single(*args, **kwargs)


def forwarded(backend):
    with dispatcher(backend, CASE, group=Forwarding(dist.group.WORLD)) as ep:
        round_trip(ep, CASE, "expert")
    with pytest.raises(TypeError, match="group is a ProcessGroup with no store"):
        dispatcher(backend, CASE, group=dist.ProcessGroup(dist.get_rank(), 3))


def test_a_group_that_forwards_to_another(one_node_backend, on_ranks):
    on_ranks(3, forwarded, one_node_backend)


def stopped_server(mask):
    """Rank 0 serves the store, and is stopped while the others dispatch."""
    rank, said = dist.get_rank(), [None]
    if rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        said = [(store.port, os.getpid())]
    dist.broadcast_object_list(said)
    port, server = said[0]
    if rank:
        store = dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=100))
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=store, rank=rank, world_size=3)
    ep = dispatcher("gloo", CASE, timeout=2, mask_silent_ranks=mask)
    round_trip(ep, CASE, "expert")
    others = dist.new_group([1, 2])
    dist.barrier()
    if rank == 0:
        return os.kill(server, signal.SIGSTOP)
    time.sleep(0.5)
    start = time.monotonic()
    try:
        with pytest.raises(RankTimeoutError) as error:
            ep.dispatch(*oracle_for(ep, CASE).inputs())
        return error.value.ranks, time.monotonic() - start < 2 + 5
    finally:
        dist.barrier(others)
        os.kill(server, signal.SIGCONT)


@pytest.mark.parametrize("mask", [False, True])
def test_a_store_whose_server_is_stopped(mask):
    with RankPool(3) as pool:
        assert pool.run(stopped_server, mask, limit=60) == [None, ((0,), True), ((0,), True)]


def two_worlds():
    """Ranks keep their number and their group's size, but get another partner."""
    rank, world = dist.get_rank(), []
    native = SimpleNamespace(
        world=lambda: world[0] if world else None,
        unique_id=lambda: b"id",
        start=lambda _, number, size: world.append((number, size)),
        allocate=lambda size: 4096,
        peer_address=lambda address, peer: address,
        release=lambda address: None,
    )

    def join(*pairs):
        group, _ = dist.new_subgroups_by_enumeration(pairs)
        return bootstrap.join(native, Group(group, 60), torch.device("cpu"), {})

    with mock.patch.object(bootstrap, "_state", bootstrap._State()):
        assert join([0, 2], [1, 3]) == join([0, 2], [1, 3]) == ((0, 1),)
        assert world == [(rank // 2, 2)]
        with pytest.raises(MoECommError, match="already running with another group"):
            join([0, 3], [1, 2])


def test_nvshmems_world_is_not_reused_for_other_members(on_ranks):
    on_ranks(4, two_worlds)
