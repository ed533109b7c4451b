"""A rank's experts' weights, followed by those of the replicas in its spare slots.

The gradient of a replica is sent to its primary and added there, so an optimizer sees each expert
once, and the copies cannot drift apart.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moe_comm.nn.balance.table import Table, moves
from moe_comm.ops import order
from moe_comm.ops.define import differentiable, operator
from moe_comm.ops.plans import engines
from moe_comm.runtime.engine import Engine
from moe_comm.utils.device import refuse_in_capture

_IN_A_GRAPH = (
    "With redundant_experts, capture only inference, of an eager layer that has been called since "
    "its weights last changed."
)


def fill_spares(engine: Engine, table: Table, slots: Tensor) -> None:
    """Collective. Copies replicas into the rows that follow this rank's primaries."""
    refuse_in_capture(engine.device, "copying experts to spare slots", _IN_A_GRAPH)
    for row, part in moves(table.primaries, table.slots(), engine.config.rank).run(engine, slots):
        slots[row] = part


def sum_replicas(engine: Engine, table: Table, grad: Tensor) -> Tensor:
    """Collective. From the gradient of this rank's slots, returns that of its primaries."""
    refuse_in_capture(engine.device, "summing the replicas' gradients", _IN_A_GRAPH)
    rank = engine.config.rank
    total = grad[: len(table.primaries[rank])].clone(memory_format=torch.contiguous_format)
    for row, part in moves(table.primaries, table.slots(), rank, True).run(engine, grad):
        total[row] += part
    return total


def _with_replicas(
    own: Tensor, table: Tensor, spares: int, name: str, after: Tensor | None
) -> Tensor:
    engine, slots = engines[name], torch.cat([own, own.new_zeros(spares, *own.shape[1:])])
    with order.numbered(engine, after):
        fill_spares(engine, Table.from_tensor(table, engine.config.ranks), slots)
    return slots.contiguous()


def _like_slots(own: Tensor, table: Tensor, spares: int, *_: Any) -> Tensor:
    return own.new_empty(own.shape[0] + spares, *own.shape[1:])


def _summed(
    grad: Tensor, table: Tensor, spares: int, name: str, scale: float, after: Tensor | None
) -> Tensor:
    return sum_replicas(engines[name], Table.from_tensor(table, engines[name].config.ranks), grad)


def _like_primaries(grad: Tensor, table: Tensor, spares: int, *_: Any) -> Tensor:
    return _like_slots(grad, table, -spares)


def _keep(ctx: Any, inputs: Any, output: Tensor) -> None:
    _, table, ctx.spares, name, _ = inputs
    ctx.engine, ctx.scale = engines[name], 1.0
    ctx.save_for_backward(table)


def _grads(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return order.in_backward(ctx, _sum, grad, *ctx.saved_tensors, ctx.spares), *[None] * 4


_sum = operator("sum_replicas", _summed, _like_primaries)
_copy = differentiable("with_replicas", _with_replicas, _like_slots, _keep, _grads)


def copy_with_replicas(own: Tensor, table: Tensor, spares: int, name: str) -> Tensor:
    """Collective. A new tensor, for weights that have no room after them. It can be compiled."""
    slots = _copy(own, table, spares, name, order.begin(own, False))
    order.end(slots, False)
    return slots


def with_room(own: Tensor, spares: int, width: int) -> Tensor:
    """Moves a parameter's memory, once, to where `width` experts fit. Returns it with spares."""
    size = (width, *own.shape[1:])
    if own.storage_offset() or own.untyped_storage().nbytes() != math.prod(size) * own.itemsize:
        refuse_in_capture(own.device, "making room for spare slots", _IN_A_GRAPH)
        with torch.inference_mode(False):
            memory = own.new_zeros(size)
            own.data = memory[: len(own)].copy_(own.detach())
    strides = [math.prod(size[axis + 1 :]) for axis in range(len(size))]
    return own.new_empty(0).set_(own.untyped_storage(), 0, (len(own) + spares, *size[1:]), strides)


class InPlace(torch.autograd.Function):
    """Stands for `own` by its view `with_room`, whose spare slots have been filled."""

    @staticmethod
    def forward(
        ctx: Any,
        own: Tensor,
        slots: Callable[[], Tensor],
        engine: Engine,
        table: Table,
        done: Callable[[], None],
    ) -> Tensor:
        ctx.given = engine, table, done
        ctx.save_for_backward(own)  # So that autograd notices a change in place.
        return slots()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        (engine, table, done), _ = ctx.given, ctx.saved_tensors
        done()
        return sum_replicas(engine, table, grads[0]), None, None, None, None
