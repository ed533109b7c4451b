from itertools import pairwise

import torch
from torch import Tensor

from moe_comm.formats.maps import RecvMaps
from moe_comm.formats.rows import Span
from moe_comm.formats.waves import MOST_CUTS, TILE_ROWS, Cuts
from moe_comm.reference_kernels.addressing import items_of
from moe_comm.utils.device import DeviceLimits


def cut_waves(
    ends: Tensor, round_: int, wanted: Cuts, cuts: Tensor, edges: Tensor, limits: DeviceLimits
) -> None:
    (shares, pulled, pushed, at_hand, across, blocks), stops = wanted, ends[round_].tolist()
    begin, end = int(ends[round_ - 1, -1]) if round_ else 0, stops[-1]
    tiles = [
        row for span in pairwise([begin, *stops]) for row in range(span[0], span[1], TILE_ROWS)
    ]
    cuts[0], cuts[pulled + pushed + 1] = begin, end
    for numbers, sign in (range(pulled), 1), (range(pulled, pulled + pushed)[::-1], -1):
        at = 0 if sign > 0 else len(tiles)
        for number in numbers:
            near = begin + int(shares[number]) * (end - begin) // len(stops)
            edge = min((abs(stop - near), stop) for stop in stops)[1]
            edges[number] = edge = min(edge, [begin, *stops][at_hand]) if sign > 0 else edge
            most = abs(sum(row < edge for row in tiles) - at)
            at += sign * (most * across // blocks * blocks // across or most)
            cuts[1 + number] = [*tiles, end][at]


def sort_by_wave(
    maps: RecvMaps,
    span: Span,
    edges: Tensor,
    by_last: bool,
    out: RecvMaps,
    totals: Tensor,
    limits: DeviceLimits,
) -> None:
    rows = maps.rows[items := items_of(span, edges.device)]
    row = rows.amax(1) if by_last else rows.where(rows >= 0, 2**31 - 1).amin(1)
    waves = (edges <= row[:, None]).sum(1)
    out.bounds[:] = torch.cat(
        [waves.new_zeros(1), waves.bincount(minlength=MOST_CUTS + 1).cumsum(0)]
    )
    items = items[waves.argsort(stable=True)]
    for name in (
        "rows",
        "owners",
        *(("inbox_rows", "num_valid", "weights") if by_last else ["tokens"]),
    ):
        getattr(out, name)[: len(items)] = getattr(maps, name)[items]
    if not by_last:
        out.origins[: len(items)] = items
