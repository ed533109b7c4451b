"""What hosts tell each other: through the store, and at the collective transport's barrier."""

import logging
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.harness import dispatcher, oracle_for, round_trip
from support.oracle import Case

from moe_comm import MoECommError, RankTimeoutError
from moe_comm.cluster.barrier import HostBarrier
from moe_comm.cluster.group import Group
from moe_comm.cluster.store import StoreAllGather

CASE = Case((6, 20, 3))


def on_threads(ranks, action, store=None):
    store = store or dist.HashStore()
    with ThreadPoolExecutor(ranks) as threads:
        gathers = (StoreAllGather(store, rank, ranks) for rank in range(ranks))
        return [*threads.map(action, range(ranks), gathers)]


def test_a_gather_reads_each_answer_once_and_leaves_only_a_counter_for_each_rank():
    store = mock.Mock(wraps=dist.HashStore())
    results = on_threads(40, lambda rank, g: [g.call(rank % n, 60) for n in (1, 7, 40)], store)
    assert results == [[{rank: rank % n for rank in range(40)} for n in (1, 7, 40)]] * 40
    assert store.multi_get.call_count == 3 and store.num_keys() == 40
    assert {len(call.args[0]) for call in store.check.call_args_list} == {1}


def test_a_gather_names_ranks_that_are_late_or_have_left():
    def act(rank, gather):
        gather.call(None, 60)
        if rank == 2:
            gather.leave()
        answers = gather.call(rank, 60)
        if rank == 2:
            return answers
        time.sleep(4 * (rank == 3))
        return answers, gather.call(rank, 1.5)

    left = {0: 0, 1: 1, 3: 3}
    assert on_threads(4, act) == [(left, {0: 0, 1: 1})] * 2 + [None, (left, None)]


def one_fails_while_the_others_wait():
    def act():
        if dist.get_rank() == 1:
            raise OSError("no port")
        threading.Event().wait()

    with pytest.raises(MoECommError, match="on rank 1, no port"):
        Group(None, 1000).run_with_timeout(act, torch.device("cpu"))


def test_a_failed_start_on_one_rank_ends_the_others_wait(on_ranks):
    on_ranks(3, one_fails_while_the_others_wait, limit=60)


def extremes():
    barrier, rank, ranks = HostBarrier(Group(None, 60)), dist.get_rank(), dist.get_world_size()
    for seed in range(200):
        entries = [*zip(random.Random(seed).choices(range(4), k=ranks), range(ranks), strict=True)]
        time.sleep(0.002 * (seed % 23 == rank))
        assert barrier.wait(entries[rank][0], 1e9) == (min(entries), max(entries))
    # A rank that leaves fails the next barrier at once, and not the one that it has just passed.
    assert barrier.raise_alarm() is None if rank == 1 else barrier.wait(0, 600) is None


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_the_barrier_finds_the_least_and_the_greatest_value(ranks, on_ranks):
    on_ranks(ranks, extremes, limit=100)


def store_use():
    store = dist.group.WORLD.get_group_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    with dispatcher("gloo", CASE) as ep, open(store.path, "rb") as file:
        dist.barrier()
        before = file.read()
        for _ in range(5):
            round_trip(ep, CASE, "expert")
        added = file.read()
        dist.barrier()
    return len(before) > 0, added


def test_calls_write_nothing_to_the_store(on_ranks):
    assert on_ranks(3, store_use) == [(True, b"")] * 3


def just_too_late():
    with dispatcher("gloo", CASE) as warm:
        inputs = oracle_for(warm, CASE).inputs()
    with dispatcher("gloo", CASE, timeout=2) as ep:
        dist.barrier()
        time.sleep([0, 1, 3.5][dist.get_rank()])
        with pytest.raises(RankTimeoutError) as error:
            ep.dispatch(*inputs)
    dist.barrier()  # The caller's group is unharmed.
    return error.value.ranks


def test_only_the_last_rank_is_named(on_ranks):
    assert on_ranks(3, just_too_late) == [(2,)] * 3


def broken_connection():
    with dispatcher("gloo", CASE) as ep:
        if dist.get_rank() == 0:
            ep._engine.transport.peers._barrier._above[0].shutdown(socket.SHUT_RDWR)
        with pytest.raises(MoECommError, match="broke, though every rank is alive"):
            ep.dispatch(*oracle_for(ep, CASE).inputs())


def test_a_broken_connection_is_no_ranks_fault(on_ranks):
    on_ranks(2, broken_connection)


def no_connections():
    with (
        mock.patch("socket.create_connection", side_effect=ConnectionRefusedError("refused")),
        mock.patch.object(logging.getLogger("moe_comm"), "log") as log,
        dispatcher("gloo", CASE) as ep,
    ):
        round_trip(ep, CASE, "expert")
    level, text, error = log.call_args.args
    return level, "waits on the process group's store" in text, str(error)


def test_hosts_that_cannot_connect_use_the_store_and_say_so(on_ranks):
    assert on_ranks(3, no_connections)[0] == (logging.WARNING, True, "on rank 0, refused")
