"""`EPBuffer`'s redundant experts. Their weights and gradients travel as rows of a dispatch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moe_comm.compat import layout, sizes
from moe_comm.compat.engines import EngineCache
from moe_comm.compat.route import Payload
from moe_comm.formats.config import round_up
from moe_comm.utils import checks
from moe_comm.utils.device import refuse_in_capture

# DeepEP's, for callers that round their sizes. Nothing here needs them.
ALLOCATION_ALIGNMENT, RDMA_ALIGNMENT, TMA_ALIGNMENT = 2**21, 64, 32


class BufferAllocator:
    """Its tensors get their memory when an `EPBuffer` is given it. They are ordinary tensors."""

    def __init__(self) -> None:
        self._waiting: list[Tensor] = []
        self.num_bytes, self.materialized = 0, False

    def allocate(self, shape: Sequence[int] | int, dtype: torch.dtype) -> Tensor:
        if self.materialized:
            raise ValueError("this allocator has been given to a buffer. Make a new one.")
        self._waiting.append(tensor := torch.empty(shape, dtype=dtype, device="meta"))
        self.num_bytes += round_up(tensor.nbytes, RDMA_ALIGNMENT)
        return tensor

    def materialize_on(self, device: torch.device) -> None:
        while self._waiting:
            tensor = self._waiting.pop()
            torch.utils.swap_tensors(tensor, torch.zeros_like(tensor, device=device))
        self.materialized = True


class _Copies(NamedTuple):
    """Each is ordered as its rows arrive: by the other rank, and then by slot."""

    lent: list[tuple[int, int]]  # The rank that holds a copy, and this rank's expert.
    held: list[tuple[int, int]]  # The expert's rank, and this rank's slot.

    @staticmethod
    def of(engines: EngineCache, mapping: object, slots: int, experts: int) -> "_Copies":
        me = engines.group.rank
        node = next(n for n in engines.base().nodes or [range(engines.group.size)] if me in n)
        table = checks.tensor("redundancy_mapping", mapping, (len(node), slots), layout.IDS)
        refuse_in_capture(table.device, "a call for redundant experts", "Make it between replays.")
        rows, place, most = table.tolist(), node.index(me), len(node) * experts
        if bad := [expert for row in rows for expert in row if not -1 <= expert < most]:
            raise ValueError(
                f"redundancy_mapping has the expert {bad[0]}. Use ids from 0 to {most - 1}, or -1 "
                "for an empty slot."
            )
        lent = [
            (r, e % experts)
            for r, row in zip(node, rows, strict=True)
            for e in row
            if e // experts == place
        ]
        held = sorted((node[e // experts], slot) for slot, e in enumerate(rows[place]) if e >= 0)
        return _Copies(lent, held)


def _as_bytes(names: tuple[str, str], slots: object, experts: object) -> tuple[Tensor, Tensor]:
    """Both as uint8 `[n, bytes]`, which must be as many."""
    views = []
    for name, value in zip(names, (slots, experts), strict=True):
        tensor = checks.tensor(name, value).detach()
        if not (tensor.dim() and tensor.is_contiguous()) or tensor.is_meta:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)} and strides {tensor.stride()} on "
                f"{tensor.device}. Pass a contiguous tensor with a row for each expert."
            )
        views.append(tensor.view(len(tensor), math.prod(tensor.shape[1:])).view(torch.uint8))
    if views[0].shape[1] != views[1].shape[1] or not len(views[1]):
        raise ValueError(
            f"{names[0]} has {views[0].shape[1]} bytes a slot, and {names[1]} has {len(views[1])} "
            f"experts of {views[1].shape[1]}. Pass at least one expert, of a slot's size."
        )
    return views[0], views[1]


def _send(engines: EngineCache, sms: int, source: Tensor, sent: list[tuple[int, int]]) -> Tensor:
    """Sends rows of bytes, each named by its rank and its number. Returns those that arrive."""
    size = source.shape[1]
    step = math.gcd(size, 16)
    width = next(n for n in range(sizes.BASE_SHAPE[0], 0, -step) if not size % n)
    ranks, rows = torch.tensor(sent, dtype=torch.int64, device=source.device).view(-1, 2).unbind(1)
    payload = Payload(source[rows].view(-1, width))
    engine = engines.engine(*payload.kind, engines.group.size, 1, sms)
    ids = ranks.repeat_interleave(size // width)[:, None]
    return payload.dispatch(engine, ids, layout="rank").tokens.view(-1, size)


def fetch(engines: EngineCache, sms: int, slots: object, experts: object, mapping: object) -> None:
    names = "redundant_expert_weights", "expert_weights"
    lists = [given if isinstance(given, list | tuple) else [given] for given in (slots, experts)]
    if not len(lists[0]) == len(lists[1]) > 0:
        raise ValueError(
            f"{names[0]} has {len(lists[0])} tensors, and {names[1]} has {len(lists[1])}. Pass as "
            "many of each, and at least one."
        )
    pairs = [_as_bytes(names, *pair) for pair in zip(*lists, strict=True)]
    # Reading the mapping waits for the GPU, so tensors of the same lengths share one reading.
    lengths = dict.fromkeys((len(to), len(source)) for to, source in pairs)
    copies = {both: _Copies.of(engines, mapping, *both) for both in lengths}
    for to, source in pairs:
        lent, held = copies[len(to), len(source)]
        to[[slot for _, slot in held]] = _send(engines, sms, source, lent)


def add_back(
    engines: EngineCache, sms: int, slots: Tensor, experts: Tensor, mapping: object
) -> None:
    names = "redundant_expert_grads", "expert_grads"
    for name, value in zip(names, (slots, experts), strict=True):
        checks.tensor(name, value, None, (torch.float32,))
    source, to = _as_bytes(names, slots, experts)
    lent, held = _Copies.of(engines, mapping, len(source), len(to))
    arrived, totals = (t.view(torch.float32) for t in (_send(engines, sms, source, held), to))
    for (_, expert), gradient in zip(lent, arrived, strict=True):
        totals[expert] += gradient
