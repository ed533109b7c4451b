"""The operator `to_slots`, which applies a placement to ids and counts them."""

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from moe_comm.formats.placement import Replicas
from moe_comm.ops import order
from moe_comm.ops.define import operator
from moe_comm.ops.plans import engines
from moe_comm.runtime import placement

_tracker = ModuleTracker()


def counted(counters: list[Tensor]) -> placement.Counters:
    """`counters` are none, or by expert and by slot. A recomputed pass adds nothing to them.

    They are statistics that no traced code reads, so the compiler is not told that they change.
    """
    return (counters[0], counters[1]) if counters and not _tracker.is_bw else (None, None)


def _to_slots(
    ids: Tensor,
    keep: Tensor | None,
    tables: list[Tensor],
    counters: list[Tensor],
    replicated: bool,
    waits_on_host: bool,
    name: str,
    after: Tensor | None,
) -> Tensor:
    engine = engines[name]
    with order.numbered(engine, after):
        return placement.to_slots(
            engine, ids, Replicas(*tables), replicated, waits_on_host, keep, counted(counters)
        )


def _like_ids(ids: Tensor, *_: object) -> Tensor:
    return ids.new_empty(ids.shape)


_operator = operator("to_slots", _to_slots, _like_ids)


def to_slots(
    ids: Tensor,
    keep: Tensor | None,
    tables: Replicas,
    counters: list[Tensor],
    replicated: bool,
    waits_on_host: bool,
    name: str,
) -> Tensor:
    """`runtime.placement.to_slots`, in a form that can be compiled."""
    given = ids, keep, [*tables], counters, replicated, waits_on_host, name
    if not torch.compiler.is_compiling():
        return _to_slots(*given, None)
    slots = _operator(*given, order.begin(ids, not replicated))
    order.end(slots, not replicated)
    return slots
