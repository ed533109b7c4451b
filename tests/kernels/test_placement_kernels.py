"""The kernels that turn ids into slots, and how evenly they split a batch among replicas."""

from itertools import combinations

import pytest
import torch
from support.oracle import assert_same, spread

from moe_comm import reference_kernels, triton_kernels
from moe_comm.formats.config import EPConfig
from moe_comm.formats.placement import CHOICES, Replicas
from moe_comm.utils.device import DeviceLimits

RANKS, EXPERTS, SLOTS = 4, 10, 16


def config_of(rank):
    return EPConfig(rank, RANKS, SLOTS, 8, 3, 32, torch.bfloat16)


def random_table(generator):
    """Every expert once, five replicas and an empty slot."""
    spares = torch.randint(EXPERTS, (5,), generator=generator).tolist()
    return torch.tensor([*range(EXPERTS), *spares, -1])[torch.randperm(SLOTS, generator=generator)]


def split(counts, table, rank, nodes, device, kernels=triton_kernels):
    replicas = Replicas._make(t.to(device) for t in Replicas.of(table, config_of(rank), nodes))
    choices = torch.full_like(replicas.choices, -7)
    limits = DeviceLimits.of(device)
    kernels.split_batch(counts.int().to(device), replicas, choices, config_of(rank), limits)
    assert (torch.tensor(table)[choices.cpu()] == torch.arange(EXPERTS)).all()
    return choices.cpu()


def rows_by_rank(counts, choices):
    """If a rank's ids of each expert are spread evenly over the rows of `choices`."""
    shares = (counts.double() / CHOICES).expand(CHOICES, -1).flatten()
    return (choices.flatten() // (SLOTS // RANKS)).bincount(shares, RANKS)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("tokens", [0, 5, 700])
def test_to_slots(tokens, dtype, device):
    generator = torch.Generator().manual_seed(tokens)
    table = random_table(generator)
    choices = Replicas.of(table.tolist(), config_of(1), None).choices
    ids = torch.randint(-2, EXPERTS + 2, (tokens, 3), generator=generator).to(dtype)
    keep = torch.rand(tokens, 3, generator=generator) < 0.8
    known = (ids >= 0) & (ids < EXPERTS)
    for kernels, where in (triton_kernels, device), (reference_kernels, torch.device("cpu")):
        out, kept = torch.empty_like(ids, device=where), keep.to(where).byte()
        counts = [torch.ones(n, dtype=torch.int64, device=where) for n in (EXPERTS, SLOTS)]
        given = spread(ids.to(where)), kept, choices.to(where), out, *counts
        kernels.to_slots(*given, config_of(1), DeviceLimits.of(where))
        out = out.cpu()
        assert_same(table[out[known & keep]].to(dtype), ids[known & keep])
        assert (out[known & ~keep] == -1).all() and (out[ids >= EXPERTS] >= SLOTS).all()
        assert_same(out[ids < 0], ids[ids < 0])
        assert_same(counts[0].cpu() - 1, ids[known].bincount(minlength=EXPERTS))
        assert_same(counts[1].cpu() - 1, out[known & keep].bincount(minlength=SLOTS))


@pytest.mark.parametrize("seed", range(6))
def test_a_split_comes_near_the_least_possible_busiest_rank(seed, device):
    generator = torch.Generator().manual_seed(seed)
    table, nodes = random_table(generator).tolist(), [(0, 1), (2, 3)] if seed % 2 else None
    counts = (torch.rand(EXPERTS, generator=generator) ** 2 * 999).expand(RANKS, -1)
    counts = (counts * torch.rand(RANKS, EXPERTS, generator=generator)).long()
    rows = 0
    for rank in range(RANKS):
        choices = split(counts, table, rank, nodes, device)
        reference = split(counts, table, rank, nodes, torch.device("cpu"), reference_kernels)
        assert (choices != reference).sum() <= 2  # A share may round the other way.
        rows += rows_by_rank(counts[rank], choices)

    # Any set of ranks must take all rows of the experts that have no slot outside it.
    homes = [{s * RANKS // SLOTS for s in range(SLOTS) if table[s] == e} for e in range(EXPERTS)]
    least = max(
        sum(int(counts[:, e].sum()) for e in range(EXPERTS) if homes[e] <= {*ranks}) / len(ranks)
        for size in range(1, RANKS + 1)
        for ranks in combinations(range(RANKS), size)
    )
    assert least * 0.999 <= rows.max() <= least * 1.03


def test_tokens_keep_to_their_node(device):
    """Expert 0 is on both nodes, whose loads are alike."""
    table, nodes = [0, 1, 2, -1, 3, 4, -1, -1, 0, 5, 6, -1, 7, 8, 9, -1], [(0, 1), (2, 3)]
    counts = torch.tensor([50, 9, 9, 20, 20, 9, 9, 10, 10, 20]).expand(RANKS, -1)
    for rank in range(RANKS):
        for_decode = Replicas.of(table, config_of(rank), nodes).choices
        for choices in for_decode, split(counts, table, rank, nodes, device):
            assert (choices[:, 0] == rank // 2 * 8).all()
