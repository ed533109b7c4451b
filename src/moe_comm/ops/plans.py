"""A plan as four arguments of an operator, which can take neither a `Plan` nor an `Engine`.

They are `link`, an empty tensor `[*rows, 0]` that has the batch's shape; `maps`, the plan's three
buffers; `layout`; and `numbers`: tokens sent, align, weighted and `Plan.needs`.
"""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from moe_comm.plan import BatchMeta, Plan, PlanSpec
from moe_comm.runtime.engine import Engine

Operands = tuple[Tensor, list[Tensor], str, list[int]]
Buffers = tuple[Tensor, Tensor, Tensor]

engines: "weakref.WeakValueDictionary[str, Engine]" = weakref.WeakValueDictionary()


def new_link(like: Tensor, rows: Sequence[int]) -> Tensor:
    return like.new_empty(*rows, 0, dtype=torch.float32)


def buffers(plan: Plan, padded: bool) -> Buffers:
    """A plan's three, as an operator's results. To the compiler a `padded` one has synced."""
    sent, received, sizes = plan[4:7]
    if not sizes.numel():  # A fixed plan's empty tensors are shared. Results must be new.
        received, sizes = sent.new_empty(0), sent.new_empty(0, device="cpu" if padded else None)
    return sent, received, sizes


def fake_buffers(
    engine: Engine, spec: PlanSpec, capacity: int | None, like: Tensor
) -> tuple[int, Buffers]:
    """For the compiler, the rows of a new plan's batch, and its `buffers`."""
    maps, new = engine.context.plan_layout(spec), partial(like.new_empty, dtype=torch.int32)
    if spec.layout == "batched" or capacity is not None:
        fixed = maps.fixed_sizes[0] if capacity is None else capacity
        return fixed, (new(maps.fixed_words(fixed)), new(0), new(0))
    rows, sent, received, sizes = (torch.library.get_ctx().new_dynamic_size() for _ in range(4))
    return cast(int, rows), (new(sent), new(received), new(sizes, device="cpu"))


def _is_spent(link: Tensor) -> bool:
    """Whether a backward pass has freed the graph of the dispatch that made `link`."""
    if torch.compiler.is_compiling() or not getattr(node := link.grad_fn, "has_run", False):
        return False
    try:
        return not node.saved_tensors  # type: ignore[union-attr]
    except RuntimeError:
        return True


def operands(plan: Plan) -> Operands:
    (layout, align, weighted), link = plan.spec, plan.link
    counts = plan.meta.counts
    if link is None or _is_spent(link):
        rows = [counts.shape[0], plan.rows] if layout == "batched" else [plan.rows]
        link = new_link(counts, rows)
    maps = [plan.send_buffer, plan.recv_buffer, plan.sizes]
    return link, maps, layout, [plan.num_tokens, align, int(weighted), plan.needs]


def restore(name: str, link: Tensor, maps: list[Tensor], layout: Any, numbers: list[int]) -> Plan:
    """Its `meta` is empty."""
    (tokens, align, weighted, needs), (sent, received, sizes) = numbers, maps
    spec, meta = PlanSpec(layout, align, bool(weighted)), BatchMeta(link, None)
    return Plan(name, spec, tokens, link.shape[-2], sent, received, sizes, meta, needs=needs)


def save(ctx: Any, plan: Operands, name: str, scale: float, extra: Tensor | None = None) -> None:
    """Keeps a plan's operands, and one more tensor, for the backward pass."""
    link, maps, ctx.layout, ctx.numbers = plan
    ctx.engine, ctx.scale = engines[name], scale  # The graph keeps the engine alive.
    ctx.save_for_backward(extra, link, *maps)


def saved(ctx: Any) -> tuple[Tensor | None, Operands]:
    """Returns the extra tensor and the plan's operands."""
    extra, link, *maps = ctx.saved_tensors
    return extra, (link, maps, ctx.layout, ctx.numbers)
