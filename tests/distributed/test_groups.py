"""The caller's process group: subclasses, a store that hangs, and NVSHMEM's one world."""

import gc
import os
import signal
import socket
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.harness import LAYOUTS, dispatcher, marked, oracle_for, round_trip
from support.oracle import Case, Oracle

from moe_comm import MoECommError, RankTimeoutError
from moe_comm.cli.launcher.pool import RankPool
from moe_comm.cluster.gpus import Gpu
from moe_comm.cluster.group import ALONE, Group
from moe_comm.cluster.topology import TopologyPlan
from moe_comm.formats.rows import LINE
from moe_comm.transports import select
from moe_comm.transports.nvshmem import bootstrap
from moe_comm.transports.nvshmem.memory import SymmetricMemory

CASE = Case((6, 20, 3))
WIDE = Case((6, 20, 3), hidden=2**14)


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
        listener = socket.create_server(("127.0.0.1", 0))  # Its own would be on every interface.
        at, options = listener.getsockname(), {"is_master": True, "wait_for_workers": False}
        store = dist.TCPStore(*at, **options, master_listen_fd=listener.detach())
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


@contextmanager
def fake_nvshmem(host_size=4):
    """Yields a function for a group's nodes and heap, the sizes allocated, and the starts."""
    world, sizes, cpu = [], {}, torch.device("cpu")

    def allocate(size):
        sizes[address := 2**30 + 2**20 * len(sizes)] = size
        return address

    def peer_address(address, pe):
        own = world[0][0]
        return address + (pe - own) * LINE if pe // host_size == own // host_size else 0

    native = SimpleNamespace(
        world=lambda: world[0] if world else None,
        unique_id=lambda: b"id",
        start=lambda _, number, size: world.append((number, size)),
        allocate=allocate,
        peer_address=peer_address,
        release=sizes.pop,
    )

    def join(handle, size=1000, timeout=60):
        given = native, (group := Group(handle, timeout)), cpu
        if (pes := bootstrap.find_pes(*given)) is None:
            return None
        nodes = (
            bootstrap.join(*given, {}, None)
            if isinstance(pes, range)
            else bootstrap.domains_of(pes)
        )
        own = next(node for node in nodes if group.rank in node)
        return nodes, bootstrap.open_heap(*given, pes, size, own)

    with (
        mock.patch.multiple(bootstrap, _state=bootstrap._State(), DeviceMemory=mock.Mock()),
        mock.patch.object(SymmetricMemory, "require_room", lambda *_: None),
        mock.patch("torch.cuda.synchronize"),
    ):
        yield join, sizes, world


def own_of(*groups):
    return dist.new_subgroups_by_enumeration(groups)[0]


def two_worlds():
    """Ranks keep their number and their group's size, but get another partner."""
    with fake_nvshmem() as (join, _, world):
        assert join(own_of([0, 2], [1, 3]))[0] == join(own_of([0, 2], [1, 3]))[0] == ((0, 1),)
        assert world == [(dist.get_rank() // 2, 2)]
        assert join(own_of([0, 3], [1, 2])) is None and join(None) is None


def test_nvshmems_world_is_not_reused_for_other_members(on_ranks):
    on_ranks(4, two_worlds)


def test_ranks_outside_the_world_are_refused_across_nodes():
    two_hosts = TopologyPlan(((0,), (1,)), 2, None, False)
    gpu = Gpu("H", "u", 90, 132)
    context = mock.Mock(device=torch.device("cuda", 0))
    with (
        mock.patch.multiple(select, _gpu=lambda _: gpu, replace=lambda old, **_: old),
        mock.patch.multiple(select, build=mock.Mock(), costs=mock.Mock(), private_api=mock.Mock()),
        mock.patch.object(select.topology, "plan_topology", return_value=two_hosts),
        mock.patch.object(bootstrap, "find_pes", return_value=None),
        pytest.raises(MoECommError, match="have used it with others"),
    ):
        select.open_transport("nvshmem", Group(ALONE), context, None)


def parts_of_the_world():
    """The hosts are ranks 0 to 2, and 3 to 5."""
    rank, whole, parts = dist.get_rank(), own_of(range(6)), ([0, 2, 3, 5], [1, 4])
    part, (members,) = own_of(*parts), (ranks for ranks in parts if rank in ranks)
    with fake_nvshmem(3) as (join, sizes, _):
        _, first = join(whole)
        nodes, heap = join(part, 1000 * len(members))
        assert nodes == (((0, 1), (2, 3)) if len(members) == 4 else ((0,), (1,)))
        assert heap.pes == members and [*sizes.values()] == [1000, 4000]
        assert heap.peer_lines == [[0, 2], [0], [-2, 0]][rank % 3]

        if len(members) == 4:
            with pytest.raises(
                MoECommError, match=r"ranks \[1, 4\] of that did not come within 1 s"
            ):
                join(part, timeout=2)
        dist.barrier()
        heap.give_up()
        assert join(part, 5000) and [*sizes.values()] == [1000, 5000]

        dist.destroy_process_group(whole)
        del whole
        gc.collect()
        with pytest.raises(MoECommError, match="process group has been destroyed"):
            join(part)
        first.give_up()


def test_groups_that_are_parts_of_the_world_take_their_heaps_together(on_ranks):
    on_ranks(6, parts_of_the_world)


def in_three_groups(backend):
    """Each rank is in the world, in a group of 2 nodes of 2, and in one of 4 nodes of 1."""
    case = Case((6, 20, 3, 11), roundings=3)
    relays, direct = own_of([0, 1, 4, 5], [2, 3, 6, 7]), own_of([0, 2, 4, 6], [1, 3, 5, 7])
    wider = replace(case, hidden=256 * (1 + dist.get_rank() % 2))  # The parts' heaps differ.
    with ExitStack() as stack:
        world = stack.enter_context(dispatcher(backend, CASE))
        parts = [
            (
                stack.enter_context(dispatcher(backend, case, group=group, ranks_per_node=size)),
                case,
                group,
            )
            for case, group, size in ((case, relays, 2), (wider, direct, 1))
        ]
        assert [len(ep.nodes) for ep, *_ in parts] == [2, 4]
        for layout in LAYOUTS:
            round_trip(world, CASE, layout)
            for ep, case, group in parts:
                oracle = Oracle(case, group.rank(), ep.device)
                oracle.check_batch(batch := ep.dispatch(*oracle.inputs(), layout=layout), layout)
                oracle.check_sum(ep.combine(oracle.experts(batch, layout), batch.plan), layout)


@pytest.mark.parametrize("backend", marked("model-4x2", "nvshmem-4x2"))
def test_groups_that_overlap_across_nodes(backend, on_ranks):
    on_ranks(8, in_three_groups, backend)


@pytest.mark.parametrize(("text", "step"), [("8M", 2**23), ("2097152", 2**21), ("", 2**29)])
def test_a_heap_needs_new_memory_unless_a_freed_one_has_room(text, step):
    memory, mib = SymmetricMemory({"NVSHMEM_CUMEM_GRANULARITY": text}), 2**20
    assert memory.growth(1) == step and memory.growth(step) == 2 * step
    for address, size in (100, 10), (110, 20), (130, 5):
        memory.take(address * mib, size * mib)
    assert memory.growth(mib) == step
    memory.release(110 * mib)
    assert memory.growth(20 * mib) == 0 and memory.growth(21 * mib) > 21 * mib
    memory.release(100 * mib)
    assert memory.growth(30 * mib) == 0 and memory.growth(31 * mib) > 31 * mib


def short_of_memory():
    """Ranks 1 and 2 share a GPU with 100 MiB free, and 50 more in PyTorch's cache."""
    rank, memory = dist.get_rank(), SymmetricMemory({"NVSHMEM_CUMEM_GRANULARITY": "8M"})
    with mock.patch("torch.cuda") as cuda:
        cuda.get_device_properties().uuid = min(rank, 1)
        cuda.mem_get_info = lambda _: ((100 + 50 * cuda.empty_cache.called) * 2**20, 2**30)
        for size, empties in (40, False), (70, True):
            memory.require_room(Group(None, 60), "gpu", size * 2**20)
            assert cuda.empty_cache.called == empties
        with pytest.raises(MoECommError, match="rank 1's GPU needs 160 MiB and has 150 MiB free"):
            memory.require_room(Group(None, 60), "gpu", 75 * 2**20)


def test_ranks_agree_on_free_memory(on_ranks):
    on_ranks(3, short_of_memory)


def too_large():
    with dispatcher("nvshmem", CASE) as ep:
        for transport in "nvshmem", "auto":
            with pytest.raises(MoECommError, match=r"no room for a heap of \d+ MiB"):
                dispatcher("nvshmem", WIDE, zero_copy_rows=2**23, transport=transport)
        round_trip(ep, CASE, "expert")


@pytest.mark.gpu
def test_a_heap_that_does_not_fit_leaves_the_others(on_ranks):
    on_ranks(3, too_large)
