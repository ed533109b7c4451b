"""What the pipeline needs of a round's cuts and of its sorted maps."""

import random

import pytest
import torch

from moe_comm import reference_kernels, triton_kernels
from moe_comm.formats.maps import RecvMaps
from moe_comm.formats.rows import Span
from moe_comm.formats.waves import MOST_CUTS, TILE_ROWS, Cuts
from moe_comm.utils.device import DeviceLimits


@pytest.fixture(params=["triton", "reference"])
def kernels(request, device):
    where = device if request.param == "triton" else torch.device("cpu")
    module = triton_kernels if request.param == "triton" else reference_kernels
    return module, where, DeviceLimits.of(where)


def test_a_wave_has_arrived_before_it_is_computed_and_is_computed_before_it_leaves(kernels):
    (module, where, limits), chance = kernels, random.Random(0)
    for _ in range(40):
        counts = [chance.choice([0, 0, 1, 128, 700, 5000]) for _ in range(12)]
        ends = torch.tensor(counts, device=where).cumsum(0).int().view(2, 6)
        round_, pulled, pushed, at_hand = (chance.randint(0, n) for n in (1, 3, 3, 6))
        shares = ends.new_tensor(sorted(chance.choices(range(7), k=6)))
        cuts, edges = ends.new_zeros(8), ends.new_zeros(6)
        module.cut_waves(
            ends, round_, Cuts(shares, pulled, pushed, at_hand, 3, 14), cuts, edges, limits
        )
        cuts, edges = cuts[: pulled + pushed + 2].tolist(), edges[: pulled + pushed].tolist()
        bounds = [sum(counts[:n]) for n in range(6 * round_, 6 * round_ + 7)]
        assert cuts == sorted(cuts) and (cuts[0], cuts[-1]) == (bounds[0], bounds[-1])
        assert edges == sorted(edges) and {*edges} <= {*bounds}
        for number, (cut, edge) in enumerate(zip(cuts[1:], edges, strict=False)):
            assert cut <= edge <= bounds[at_hand] if number < pulled else cut >= edge
            assert (cut - max(b for b in bounds if b <= cut)) % TILE_ROWS == 0


def test_a_wave_takes_whole_turns_of_the_gemms_blocks(kernels):
    """Each expert has 32 tiles of rows, and 114 blocks take 19 of those at a time."""
    module, where, limits = kernels
    ends = (torch.arange(1, 17, device=where) * 32 * TILE_ROWS).int()[None]
    cuts, edges, wanted = ends.new_zeros(5), ends.new_zeros(3), ends.new_tensor([1, 3, 14])
    module.cut_waves(ends, 0, Cuts(wanted, 2, 1, 16, 6, 114), cuts, edges, limits)
    assert (edges // TILE_ROWS).tolist() == [32, 96, 448]
    assert (cuts // TILE_ROWS).tolist() == [0, 19, 95, 512 - 57, 512]


@pytest.mark.parametrize("by_last", [False, True])
@pytest.mark.parametrize("tokens", [0, 700])
def test_tokens_are_sorted_by_wave(kernels, tokens, by_last):
    module, where, limits = kernels
    torch.manual_seed(0)
    rows = torch.randint(-600, 1000, (tokens + 5, 3)).clamp(min=-1)
    names = torch.arange(len(rows))
    parts = torch.tensor([0, 5, len(rows)]), *[names] * 5, rows, rows
    maps = RecvMaps(*(part.to(where, torch.int32) for part in parts), rows.float().to(where))
    out = RecvMaps(maps.bounds.new_zeros(MOST_CUTS + 2), *map(torch.zeros_like, maps[1:]))
    edges, span = [200, 200, 650], Span(tokens, maps.bounds, 1)
    scratch = maps.bounds.new_zeros(3 * (MOST_CUTS + 1))
    module.sort_by_wave(maps, span, maps.bounds.new_tensor(edges), by_last, out, scratch, limits)

    def wave(token):
        real = [row for row in rows[token].tolist() if row >= 0]
        row = max(real, default=-1) if by_last else min(real, default=1000)
        return sum(edge <= row for edge in edges)

    order = sorted(range(5, len(rows)), key=wave)
    assert out.bounds.tolist() == [sum(wave(t) < n for t in order) for n in range(MOST_CUTS + 2)]
    pushed = "inbox_rows", "num_valid", "weights"
    for name in "owners", "rows", *(pushed if by_last else ["tokens"]):
        assert torch.equal(getattr(out, name)[:tokens], getattr(maps, name)[order])
    assert by_last or out.origins[:tokens].tolist() == order
