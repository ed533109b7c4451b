"""The operators `choose_slots`, `with_replicas` and `sum_replicas` (see `runtime.replicas`).

Each takes the number of experts and of spare slots, in place of `Spares`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_comm.formats.spares import Spares
from moe_comm.ops import order
from moe_comm.ops.define import differentiable, direct, operator
from moe_comm.ops.placement import counted
from moe_comm.ops.plans import engines
from moe_comm.runtime import replicas, spare_rows


class Choice(NamedTuple):
    """A batch's replicas, as the operators take them."""

    words: Tensor
    known: Tensor
    experts: int
    redundant: int
    name: str  # Of the engine.


def spares_of(experts: int, redundant: int, name: str) -> Spares:
    return Spares(experts, engines[name].config.ranks, redundant)


def _choose_slots(
    ids: Tensor,
    keep: Tensor | None,
    in_order: Tensor,
    counters: list[Tensor],
    waits_on_host: bool,
    experts: int,
    redundant: int,
    name: str,
    after: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    engine, spares = engines[name], spares_of(experts, redundant, name)
    engine.faults.raise_earlier()
    with order.numbered(engine, after):
        return replicas.choose(
            engine, ids, keep, in_order, counted(counters), spares, waits_on_host
        )


def _fake_choose_slots(ids: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    _, in_order, _, waits_on_host, experts, redundant, name, _ = rest
    words = in_order.new_empty(
        replicas.fetch_size(spares_of(experts, redundant, name), waits_on_host)
    )
    known = torch.empty_like(words, device="cpu") if waits_on_host else words.new_empty(0)
    return ids.new_empty(ids.shape), words, known


def _with_replicas(
    own: Tensor,
    words: Tensor,
    known: Tensor,
    experts: int,
    redundant: int,
    name: str,
    after: Tensor | None,
) -> Tensor:
    engine, spares = engines[name], spares_of(experts, redundant, name)
    spare_rows.notice_capture(own)
    with order.numbered(engine, after):
        arrived = replicas.fetch(engine, own, words, known, spares)
    unused = own.new_zeros(spares.on(engine.config.rank) - len(arrived), *own.shape[1:])
    return torch.cat([own, arrived, unused]).contiguous()


def _like_slots(
    own: Tensor, _words: object, _known: object, experts: int, redundant: int, name: str, *_: object
) -> Tensor:
    rows = spares_of(experts, redundant, name).on(engines[name].config.rank)
    return own.new_empty(own.shape[0] + rows, *own.shape[1:])


def _sum_replicas(
    grad: Tensor,
    words: Tensor,
    known: Tensor,
    experts: int,
    redundant: int,
    name: str,
    scale: float,
    after: Tensor | None,
) -> Tensor:
    spares = spares_of(experts, redundant, name)
    return replicas.sum_gradients(engines[name], grad, words, known, spares, False)


def _like_own(
    grad: Tensor,
    _words: object,
    _known: object,
    experts: int,
    redundant: int,
    name: str,
    *_: object,
) -> Tensor:
    held = spares_of(experts, redundant, name).held(engines[name].config.rank)
    return grad.new_empty(len(held), *grad.shape[1:])


def _keep(ctx: Any, inputs: Any, output: Tensor) -> None:
    _, words, known, experts, redundant, name, _ = inputs
    ctx.engine, ctx.scale, ctx.sizes = engines[name], 1.0, (experts, redundant)
    ctx.save_for_backward(words, known)


def _grads(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    total = order.in_backward(ctx, direct(_sum), grad, *ctx.saved_tensors, *ctx.sizes)
    return total, *[None] * 6


_choose = operator("choose_slots", _choose_slots, _fake_choose_slots)
_sum = operator("sum_replicas", _sum_replicas, _like_own)
_copy = differentiable("with_replicas", _with_replicas, _like_slots, _keep, _grads)


def choose_slots(
    ids: Tensor,
    keep: Tensor | None,
    in_order: Tensor,
    counters: list[Tensor],
    waits_on_host: bool,
    experts: int,
    redundant: int,
    name: str,
) -> tuple[Tensor, Choice]:
    """Collective. It raises the faults of earlier calls, and the dispatch that follows must not."""
    given = ids, keep, in_order, counters, waits_on_host, experts, redundant, name
    if not torch.compiler.is_compiling():
        slots, words, known = _choose_slots(*given, None)
    else:
        slots, words, known = _choose(*given, order.begin(ids, False))
        order.end(slots, False)
    return slots, Choice(words, known, experts, redundant, name)


def with_replicas(own: Tensor, choice: Choice) -> Tensor:
    """Collective. A new tensor with the rows of all of this rank's slots. It can be compiled."""
    slots = _copy(own, *choice, order.begin(own, False))
    order.end(slots, False)
    return slots
