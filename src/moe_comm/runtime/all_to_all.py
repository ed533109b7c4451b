"""Sends any tensors between ranks as bytes, in dispatches on an engine's own heap."""

import math
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_comm.formats.config import ceil_div, round_up
from moe_comm.plan import Batch
from moe_comm.runtime.dispatch_args import DispatchArgs
from moe_comm.runtime.dispatch_spec import DispatchSpec
from moe_comm.runtime.engine import Engine
from moe_comm.runtime.opening import for_config
from moe_comm.utils.aside import make_lasting


@cache
def constant(values: tuple[int, ...], device: torch.device) -> Tensor:
    """int32. A graph cannot hold their copy to the GPU, and reads them for as long as it lives."""
    return make_lasting(
        device, lambda: torch.tensor(values, dtype=torch.int32, device="cpu").to(device)
    )


class Exchange(NamedTuple):
    """An all-to-all that is ready to run, as a dispatch on `carrier`."""

    carrier: Engine
    args: DispatchArgs
    like: tuple[int, tuple[int, ...], torch.dtype]  # The parts that arrive, their shape and dtype.

    def parts(self, batch: Batch) -> Tensor:
        """From that dispatch's batch, once it has arrived."""
        count, shape, dtype = self.like
        size, arrived = math.prod(shape) * dtype.itemsize, batch.tokens.view(torch.uint8)
        arrived = arrived.view(count, arrived.numel() // count if count else size)
        return arrived[:, :size].contiguous().view(-1).view(dtype).view(count, *shape)

    def run(self) -> Tensor:
        return self.parts(self.carrier.dispatch(self.args))


def exchange(
    engine: Engine, parts: Tensor, ranks: Tensor, arriving: int, most: int, exact: bool, fill: bool
) -> Exchange:
    """Sends each of `parts` to one of `ranks`, or nowhere for -1. They arrive by source rank.

    No rank has more than `most` parts. If `exact`, just so many are `arriving`, and the collective
    transport waits on the host so as to send only those. Otherwise, with `fill`, zeros follow them.
    """
    fixed = engine.transport_name == "nvshmem" or not exact
    return _exchange(engine, parts, ranks, arriving, most, fixed, fill and not exact)


def all_gather(engine: Engine, part: Tensor) -> Tensor:
    """Every rank's `part`. Those of masked ranks are zeros, at the end."""
    size = engine.config.ranks
    ranks = constant((*range(size),), engine.device)
    return _exchange(engine, part.expand(size, *part.shape), ranks, size, size, True, False).run()


@torch.no_grad()
def _exchange(
    engine: Engine, parts: Tensor, ranks: Tensor, arriving: int, most: int, fixed: bool, fill: bool
) -> Exchange:
    config, (count, *shape) = engine.config, parts.shape
    size, itemsize = math.prod(shape) * parts.itemsize, config.dtype.itemsize
    width = min(config.hidden, round_up(ceil_div(size, itemsize), 8))
    rows = ceil_div(size, width * itemsize)
    data = parts.reshape(count, size // parts.itemsize).contiguous().view(-1).view(torch.uint8)
    if padding := rows * width * itemsize - size:
        data = F.pad(data.view(count, size), (0, padding))
    own = replace(config, experts=config.ranks, hidden=width, top_k=1, max_tokens=most * rows)
    carrier = for_config(engine, own.in_rounds_of(config.round_size, config.pipeline_depth))
    x = data.view(-1).view(config.dtype).view(-1, width)
    ids = ranks[:, None].expand(count, rows).contiguous().view(-1, 1)
    zero_fill = fill or engine.context.status.masking
    spec = DispatchSpec("rank", zero_fill=zero_fill, reports_faults=False)
    args = carrier.dispatch_args(spec, x, ids, capacity=arriving * rows if fixed else None)
    return Exchange(carrier, args, (arriving, tuple(shape), parts.dtype))
