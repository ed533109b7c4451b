"""The smallest whole calls go by the LL protocol if all ranks offer it, and else as usual."""

import random
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from support import remote
from support.harness import GPU, LAYOUTS, dispatcher, marked, oracle_for, poisoned, stall
from support.oracle import Case, assert_same

from moe_comm import MoECommError, RankTimeoutError
from moe_comm.formats import tags
from moe_comm.formats.config import EPConfig
from moe_comm.formats.ll import MOST_BANK_BYTES, LLLayout

CASE = Case((1, 8, 0), experts=24, hidden=7168 if GPU else 264, top_k=8, max_tokens=40)
BACKENDS = marked("model", "nvshmem")


def offers_were_taken(ep):
    """For the last dispatch and the last combine: whether this rank's offer still stands."""
    signals, rank = ep._engine.transport.signals, dist.get_rank()
    counts = signals.counters[[0, 2]].tolist()
    flags = (int(signals.flags[channel, n % 4, rank]) for channel, n in enumerate(counts))
    return [flag >> tags.COUNT_SHIFT == n - 1 for flag, n in zip(flags, counts, strict=True)]


def trip(ep, case, layout, zero_copy=(False, False), split=(False, False)):
    oracle = oracle_for(ep, case)
    size = {"zero_copy": True} if zero_copy[0] else {"capacity": 999}
    call = (ep.dispatch_send if split[0] else ep.dispatch)(*oracle.inputs(), layout=layout, **size)
    batch = call.wait() if split[0] else call
    if zero_copy[0]:
        y = (batch.tokens * batch.topk_weights.sum(1, keepdim=True)).to(case.dtype)
    else:
        oracle.check_batch(batch, layout, capacity=999)
        y = oracle.experts(batch, layout)
    y = ep.combine_buffer(batch.plan).copy_(y) if zero_copy[1] else y
    call = (ep.combine_send if split[1] else ep.combine)(y, batch.plan, zero_copy=zero_copy[1])
    out = call.wait() if split[1] else call
    if zero_copy[0]:
        x, ids, weights = oracle.inputs()
        total = (weights * (ids >= 0)).sum(1, keepdim=True)
        torch.testing.assert_close(out.float(), x.float() * total, rtol=0.03, atol=0.03)
    else:
        oracle.check_sum(out, layout)
    ep.check()
    return out


@torch.no_grad()
def any_mix(backend, top_k):
    chance, rank, base = random.Random(0), dist.get_rank(), replace(CASE, top_k=top_k)
    with dispatcher(backend, base, zero_copy_rows=8000) as ep, poisoned():
        for turn in range(120 if GPU else 24):
            sizes = (0, 1, 3, 8) + (18, 40) * (turn % 4 == 3)
            case = replace(base, tokens=tuple(chance.choices(sizes, k=3)), seed=turn)
            layout, splits = chance.choice(LAYOUTS), chance.choices(range(12), k=2)
            zero_copy = layout == "rank" and chance.random() < 0.5, chance.random() < 0.5
            stall(ep, 2e-3 * (chance.randrange(9) == rank))
            out = trip(ep, case, layout, zero_copy, [who == rank for who in splits])
            if GPU and max(case.tokens) <= 8 and not remote.EVERY_POOL:  # There it has no LL.
                by_slot = zero_copy[1] and layout != "rank" and top_k > 3
                assert offers_were_taken(ep) == [splits[0] >= 3, splits[1] >= 3 and not by_slot]
            assert_same(out, trip(ep, case, layout, zero_copy, (True, True)))


@pytest.mark.parametrize("top_k", [3, 8])
@pytest.mark.parametrize("backend", BACKENDS)
def test_any_mix_of_ranks_gives_the_bits_of_split_calls(backend, top_k, on_ranks):
    on_ranks(3, any_mix, backend, top_k)


@torch.no_grad()
def into_its_input(backend):
    case = replace(CASE, tokens=(8, 8, 8))
    with dispatcher(backend, case) as ep:
        oracle = oracle_for(ep, case)
        batch = ep.dispatch(*oracle.inputs(), capacity=999)
        y = oracle.experts(batch, "expert")
        oracle.check_sum(ep.combine(y, batch.plan, out=y[:8]), "expert")
        assert not offers_were_taken(ep)[1]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_combine_into_its_own_input_reads_that_first(backend, on_ranks):
    on_ranks(3, into_its_input, backend)


@torch.no_grad()
def flags_come_round():
    with dispatcher("nvshmem", CASE) as ep:
        transport = ep._engine.transport
        cells = transport._heap.memory[slice(*(r.start for r in transport._layout[1:4:2]))]
        for first in 0, 2**31 - 2, 2**32:
            dist.barrier()
            transport.signals.skip_to(torch.full((2,), first, device=ep.device))
            taken = []
            for turn in range(3):
                trip(ep, replace(CASE, tokens=(8 >> bool(first),) * 3, seed=first + turn), "expert")
                taken.append(offers_were_taken(ep) == [True, True])
            assert taken == [first != 2**32, first != 2**31 - 2, True]
            flags = set((cells.view(torch.int32)[1::2].unique() & (2**31 - 1)).tolist())
            assert flags <= {0, *((first + n) % 2**31 for n in (1, 2, 3))}


@pytest.mark.gpu
def test_old_cells_are_cleared_before_their_flags_come_round(on_ranks):
    on_ranks(3, flags_come_round)


@torch.no_grad()
def faults():
    with dispatcher("nvshmem", CASE) as ep:
        trip(ep, CASE, "expert"), trip(ep, CASE, "rank")
    rank, inputs = dist.get_rank(), oracle_for(ep, CASE).inputs()
    for options in {"capacity": 999, "layout": "rank"}, {}:  # Another offer, and a wait for counts.
        with pytest.raises(MoECommError, match="called with"), dispatcher("nvshmem", CASE) as ep:
            ep.dispatch(*inputs, **options if rank == 1 else {"capacity": 999})
            ep.check()
    with dispatcher("nvshmem", CASE, timeout=2) as ep:
        dist.barrier()
        if rank != 1:
            with pytest.raises(RankTimeoutError) as error:
                ep.dispatch(*inputs, capacity=999)
                ep.check()
            assert error.value.ranks == (1,)
        dist.barrier()


@pytest.mark.gpu
def test_another_call_and_a_silent_rank_are_named(on_ranks):
    on_ranks(3, faults)


@pytest.mark.parametrize("ranks", [1, 3, 8, 72, 256])
@pytest.mark.parametrize(("hidden", "top_k"), [(1, 1), (2880, 4), (7168, 8), (65536, 32)])
def test_the_cells_take_bounded_memory_for_any_number_of_experts(ranks, hidden, top_k):
    few, many = (
        LLLayout.of(EPConfig(0, ranks, experts, hidden, top_k, 4096, torch.bfloat16))
        for experts in (32, 4096)
    )
    assert few == many and all(map(int.__le__, few.bank_bytes, MOST_BANK_BYTES))
    assert few.tokens >= 8 or ranks > 8 or hidden > 7168
