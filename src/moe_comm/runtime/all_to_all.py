"""Sends any tensors between ranks as bytes, in dispatches on an engine's own heap."""

import math
from dataclasses import replace
from functools import cache, lru_cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_comm.formats.config import ceil_div, round_up
from moe_comm.runtime.engine import Engine
from moe_comm.utils.aside import run_aside
from moe_comm.utils.device import capturing


def _new_ids(ranks: tuple[int, ...], rows: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        to = torch.tensor(ranks, dtype=torch.int32, device="cpu")
        return to.repeat_interleave(rows)[:, None].to(device)


_eager_ids = lru_cache(4096)(_new_ids)


@cache
def _captured_ids(ranks: tuple[int, ...], rows: int, device: torch.device) -> Tensor:
    """A graph cannot hold their copy to the GPU, and reads them for as long as it lives."""
    return run_aside(device.index, partial(_new_ids, ranks, rows, device))


@torch.no_grad()
def all_to_all(
    engine: Engine, parts: Tensor, ranks: tuple[int, ...], arriving: int, most: int
) -> Tensor:
    """Sends each of `parts` to one of `ranks`, and returns those `arriving`, by source rank.

    No rank sends more than `most`. The host waits only on the collective transport, and there only
    if `most` is not a part for each rank.
    """
    config, shape = engine.config, parts.shape[1:]
    size, itemsize = math.prod(shape) * parts.itemsize, config.dtype.itemsize
    width = min(config.hidden, round_up(ceil_div(size, itemsize), 8))
    rows = ceil_div(size, width * itemsize)
    data = parts.reshape(len(ranks), size // parts.itemsize).contiguous().view(torch.uint8)
    if padding := rows * width * itemsize - size:
        data = F.pad(data, (0, padding))
    own = replace(config, experts=config.ranks, hidden=width, top_k=1, max_tokens=most * rows)
    carrier = engine.for_config(own.in_rounds_of(config.round_size, config.pipeline_depth))
    # With a capacity, the collective transport would send every rank `most` parts.
    fixed = engine.transport_name == "nvshmem" or most == config.ranks
    x = data.view(-1).view(config.dtype).view(-1, width)
    ids = (_captured_ids if capturing(engine.device) else _eager_ids)(ranks, rows, engine.device)
    args = carrier.dispatch_args(x, ids, layout="rank", capacity=arriving * rows if fixed else None)
    args.reports_faults, args.zero_fill = False, fixed and engine.context.status.masking
    arrived = carrier.dispatch(args).tokens.view(torch.uint8).view(arriving, size + padding)
    return arrived[:, :size].contiguous().view(parts.dtype).view(arriving, *shape)


def all_gather(engine: Engine, part: Tensor) -> Tensor:
    """Every rank's `part`. Those of masked ranks are zeros, at the end."""
    ranks = engine.config.ranks
    return all_to_all(engine, part.expand(ranks, *part.shape), (*range(ranks),), ranks, ranks)
