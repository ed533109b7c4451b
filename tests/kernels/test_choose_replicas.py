"""The choice of a batch's replicas: against its reference, and by what it must achieve."""

import statistics
from itertools import combinations

import pytest
import torch
from support.harness import ROOT
from support.kernels import compare

from moe_comm import reference_kernels
from moe_comm.formats.config import EPConfig
from moe_comm.formats.placement import CHOICES
from moe_comm.formats.spares import Costs, Fetch, Spares
from moe_comm.runtime.replicas import COSTS, fetch_size
from moe_comm.utils.device import DeviceLimits


def choose(counts, spares, rank, costs, waits=True, nodes=None, device=None):
    """Returns the choices and the `Fetch`. With a `device`, Triton's must equal the reference's."""
    slots = spares.ranks * (spares.each + spares.most)
    config = EPConfig(rank, spares.ranks, slots, 8, 3, 32, torch.bfloat16)
    choices = torch.full((CHOICES, spares.experts), -7, dtype=torch.int32)
    words = torch.full((fetch_size(spares, waits),), -7, dtype=torch.int32)
    given = counts.int(), nodes, choices, words, spares, costs, config
    if device is None:
        reference_kernels.choose_replicas(*given, None)
    else:
        compare(device, "choose_replicas", *given, DeviceLimits.of(device))
    return choices, Fetch.of(words, spares.most)


def rows_by_rank(counts, spares, every_choices):
    shares = (counts.double() / CHOICES)[:, None].expand(-1, CHOICES, -1)
    ranks = torch.stack(every_choices) // (spares.each + spares.most)
    return ranks.flatten().bincount(shares.flatten(), spares.ranks)


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize(
    "sizes", [(32, 8, 8), (11, 3, 5), (4, 3, 2), (70, 5, 20)], ids=lambda s: s[0]
)
def test_the_choice_of_replicas(sizes, waits, device):
    spares, generator = Spares(*sizes), torch.Generator().manual_seed(sizes[0] + waits)
    ranks, width = range(spares.ranks), spares.each + spares.most
    skew = torch.rand(spares.experts, generator=generator) ** 4
    counts = (torch.rand(spares.ranks, spares.experts, generator=generator) * skew * 9999).int()
    nodes = torch.arange(spares.ranks, dtype=torch.int32) % 2 if waits else None
    made = [choose(counts, spares, rank, Costs(16, 64), waits, nodes, device) for rank in ranks]

    # Plays the fetch, with each expert's number for its weights.
    slots = torch.full((spares.ranks, width), -1)
    for rank, (_, fetch) in enumerate(made):
        arrived = [
            (source, spares.held(source)[row])
            for source, (_, theirs) in enumerate(made)
            for row, taker in zip(theirs.rows, theirs.takers, strict=True)
            if taker == rank
        ]
        pairs = zip(fetch.owners.tolist(), fetch.experts.tolist(), strict=True)
        assert [*pairs] == arrived + [(-1, -1)] * (spares.most - len(arrived))
        assert len(arrived) <= spares.on(rank)
        assert fetch.most_sent == max((theirs.takers >= 0).sum() for _, theirs in made) > 0
        experts = [*spares.held(rank), *(expert for _, expert in arrived)]
        slots[rank, : len(experts)] = torch.tensor(experts, dtype=torch.int64)
    for choices, _ in made:
        assert (slots.flatten()[choices] == torch.arange(spares.experts)).all()
    before = max(counts[:, spares.held(rank)].sum() for rank in ranks if spares.held(rank))
    assert rows_by_rank(counts, spares, [choices for choices, _ in made]).max() < before


def test_an_even_or_empty_batch_gets_no_replica(device):
    for counts in torch.zeros(4, 8), torch.full((4, 8), 2**27), torch.arange(32).view(4, 8):
        _, fetch = choose(counts, Spares(8, 4, 4), 1, COSTS["cuda"], device=device)
        assert fetch.most_sent == 0 and fetch.experts == -1 and (fetch.takers == -1).all()


def test_the_choice_ends_when_the_busiest_rank_has_only_replicas(device):
    """Rank 3 holds no expert. It takes replicas until it is the busiest, and has none to give."""
    counts, spares = torch.tensor([[200, 100, 30, 800, 500], *[[0] * 5] * 3]), Spares(5, 4, 8)
    given = Costs(16, 64), True, torch.tensor([0, 1, 0, 1], dtype=torch.int32), device
    choices = [choose(counts, spares, rank, *given)[0] for rank in range(4)]
    assert rows_by_rank(counts, spares, choices).max() < 1.3 * counts.sum() / 4


def test_a_replica_stays_in_its_node_if_it_can():
    counts = torch.tensor([[9000, 1000, 3000, 1100]])
    for nodes, taker in ([0, 0, 1, 1], 1), ([0, 1, 1, 0], 3):
        made = choose(counts, Spares(4, 4, 4), 0, COSTS["cuda"], nodes=torch.tensor(nodes))
        assert made[1].takers.tolist() == [taker, -1, -1, -1]


@pytest.mark.parametrize("waits", [False, True])
def test_one_spare_slot_a_rank_evens_out_granites_routing(waits):
    spares, ratios = Spares(32, 8, 8), []
    for layer in torch.load(ROOT / "benchmarks/data/granite-layers.pt")["topk_idx"]:
        for texts in [*combinations(range(8), 4)][::3]:
            counts = layer[[*texts]].flatten().bincount(minlength=32).expand(8, -1)
            choices = [choose(counts, spares, rank, COSTS["cuda"], waits)[0] for rank in range(8)]
            rows = rows_by_rank(counts, spares, choices)
            ratios.append(float(rows.max() / rows.mean()))
    assert statistics.median(ratios) <= 1.01 and max(ratios) <= 1.10


@pytest.mark.parametrize(
    ("tokens", "expected"), [(4096, [1.40, 1.40, 1.40]), (32768, [1.39, 1.31, 1.00])]
)
def test_a_broad_skew_needs_many_slots_and_a_large_batch(tokens, expected):
    """Rank 0 of 2 has 1.4 times the mean, spread evenly over its 256 experts."""
    counts = (torch.tensor([1.4, 0.6]) * tokens * 8 / 512).repeat_interleave(256).round()
    counts, ratios = counts.expand(2, -1), []
    for slots in 1, 16, 80:
        spares = Spares(512, 2, 2 * slots)
        choices = [choose(counts, spares, rank, COSTS["cuda"])[0] for rank in range(2)]
        rows = rows_by_rank(counts, spares, choices)
        ratios.append(float(rows.max() / rows.mean()))
    assert ratios == pytest.approx(expected, abs=0.01)
