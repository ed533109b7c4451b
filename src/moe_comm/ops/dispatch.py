"""The operators `dispatch`, `dispatch_along_plan`, `batch_meta` and `dispatch_backward`.

Rows come as `x` and any `scales`. With a cast, `scales` is the global scale. `spec` is the key of a
`DispatchSpec`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moe_comm.formats import tags
from moe_comm.formats.maps import BatchLayout
from moe_comm.formats.quant import empty_quantized
from moe_comm.formats.rows import as_bytes, empty_rows
from moe_comm.fp8_format import Cast
from moe_comm.ops import order, plans, step_guard
from moe_comm.ops.define import differentiable, direct, operator
from moe_comm.ops.plans import engines
from moe_comm.ops.specs import dispatch_spec
from moe_comm.plan import Layout, PlanSpec
from moe_comm.runtime.args import Tokens
from moe_comm.runtime.combine_args import CombineMode
from moe_comm.runtime.engine import Engine

_WEIGHTS = 3  # The place of `topk_weights` among the inputs of `dispatch`.

_Rows = tuple[Tensor, Tensor, Tensor, Tensor]


def _payload(x: Tensor, scales: Tensor | None, cast: Cast | None) -> tuple[Tokens, Tensor | None]:
    """A dispatch's `x` and `global_scale`."""
    return (x, scales) if cast or scales is None else ((x, scales), None)


def _rows(x: Tensor, cast: Cast | None, tokens: Tensor, scales: Tensor | None) -> _Rows:
    """The first four results of either dispatch: link, tokens, scales and `Batch.source`."""
    source = x.new_zeros(()).expand(*tokens.shape[:-1], x.shape[1]) if cast else x.new_empty(0)
    link = plans.new_link(x, tokens.shape[:-1])
    return link, as_bytes(tokens), x.new_empty(0) if scales is None else scales, source


def fake_rows(
    x: Tensor, scales: Tensor | None, cast: Cast | None, by_column: bool, rows: Sequence[int]
) -> _Rows:
    if cast:
        return _rows(x, cast, *empty_quantized((*rows, x.shape[1]), cast, by_column, x.device))
    if scales is not None:
        scales = empty_rows((*rows, scales.shape[1]), scales.dtype, by_column, x.device)
    return _rows(x, cast, empty_rows((*rows, x.shape[1]), x.dtype, False, x.device), scales)


def or_empty(like: Tensor, *parts: Tensor | None) -> list[Tensor]:
    return [like.new_empty(0) if part is None else part for part in parts]


def _dispatch(
    x: Tensor,
    scales: Tensor | None,
    topk_idx: Tensor,
    topk_weights: Tensor | None,
    capacity: int | None,
    spec: str,
    name: str,
    scale: float,
    after: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns `_rows`, the plan's three buffers, and `BatchMeta`."""
    engine, options = engines[name], dispatch_spec(spec)
    rows, global_scale = _payload(x, scales, options.cast)
    args = engine.dispatch_args(
        options, rows, topk_idx, topk_weights, capacity, global_scale=global_scale
    )
    with order.numbered(engine, after):
        batch = engine.dispatch(args)
    counts, offsets, ids, weights = or_empty(batch.counts, *batch.plan.meta)
    plan = *plans.buffers(batch.plan, False), counts, offsets, ids, weights
    return _rows(x, options.cast, batch.tokens, batch.scales) + plan


def _fake_meta(
    engine: Engine, spec: PlanSpec, rows: int, id_dtype: torch.dtype, like: Tensor
) -> list[Tensor]:
    dtypes = torch.int32, torch.int32, id_dtype, torch.float32
    sizes = engine.context.plan_layout(spec).meta_sizes(rows)
    return [
        like.new_empty(0, dtype=torch.int32) if size is None else like.new_empty(size, dtype=dtype)
        for size, dtype in zip(sizes, dtypes, strict=True)
    ]


def _fake_dispatch(
    x: Tensor,
    scales: Tensor | None,
    topk_idx: Tensor,
    topk_weights: Tensor | None,
    capacity: int | None,
    spec: str,
    name: str,
    *_: object,
) -> tuple[Tensor, ...]:
    engine, options = engines[name], dispatch_spec(spec)
    plan = PlanSpec(options.layout, options.align, topk_weights is not None)
    rows, buffers = plans.fake_buffers(engine, plan, capacity, x)
    size = BatchLayout(options.layout, options.align, rows).shape(engine.config)
    batch = fake_rows(x, scales, options.cast, options.column_major, size)
    return *batch, *buffers, *_fake_meta(engine, plan, rows, topk_idx.dtype, x)


def _along_plan(
    x: Tensor,
    scales: Tensor | None,
    link: Tensor,
    maps: list[Tensor],
    layout: str,
    numbers: list[int],
    spec: str,
    name: str,
    scale: float,
    after: Tensor | None,
) -> _Rows:
    """Returns `_rows`."""
    engine, options = engines[name], dispatch_spec(spec)
    rows, global_scale = _payload(x, scales, options.cast)
    plan = plans.restore(name, link, maps, layout, numbers)
    args = engine.dispatch_args(options, rows, plan=plan, global_scale=global_scale)
    with order.numbered(engine, after):
        batch = engine.dispatch(args)
    return _rows(x, options.cast, batch.tokens, batch.scales)


def _fake_along_plan(x: Tensor, scales: Tensor | None, link: Tensor, *rest: Any) -> _Rows:
    *_, spec, _name, _scale, _after = rest
    options = dispatch_spec(spec)
    return fake_rows(x, scales, options.cast, options.column_major, link.shape[:-1])


def _batch_meta(
    link: Tensor,
    maps: list[Tensor],
    layout: str,
    numbers: list[int],
    id_dtype: torch.dtype,
    name: str,
) -> list[Tensor]:
    """Copies the plan's `BatchMeta`, for a batch that follows it."""
    view = engines[name].view(plans.restore(name, link, maps, layout, numbers))
    return or_empty(maps[0], *view.copy_meta(id_dtype))


def _fake_batch_meta(
    link: Tensor,
    maps: list[Tensor],
    layout: Layout,
    numbers: list[int],
    id_dtype: torch.dtype,
    name: str,
) -> list[Tensor]:
    spec = PlanSpec(layout, int(numbers[1]), bool(numbers[2]))
    return _fake_meta(engines[name], spec, link.shape[-2], id_dtype, maps[0])


def _dispatch_backward(
    grads: Tensor,
    link: Tensor,
    maps: list[Tensor],
    layout: str,
    numbers: list[int],
    name: str,
    scale: float,
    after: Tensor | None,
) -> Tensor:
    """For each token, the sum of its rows of `grads`, which may have any width."""
    engine, plan = engines[name], plans.restore(name, link, maps, layout, numbers)
    mode = CombineMode(weighted=False, scale=1 / scale, any_width=True)
    with engine.labelled(tags.label(plan.needs, True)):
        sums = engine.combine(engine.combine_args(grads, plan, mode=mode))
    step_guard.after_backward(engine, plan)
    return sums


def _fake_dispatch_backward(
    grads: Tensor, _link: Tensor, _maps: object, _layout: str, numbers: list[int], *_: object
) -> Tensor:
    return grads.new_empty(numbers[0], grads.shape[-1])


def _keep(
    ctx: Any, inputs: Any, output: Sequence[Tensor], plan: plans.Operands, ids: Tensor | None
) -> None:
    x, scales, *_, spec, name, scale, _ = inputs
    # The source stands in for tokens that were cast. Tokens that came quantised have no gradient.
    ctx.gradient_at = 3 if dispatch_spec(spec).cast else 1 if scales is None else None
    ctx.width, ctx.dtype = x.shape[1], x.dtype
    ctx.mark_non_differentiable(*(output[at] for at in (1, 2, 3) if at != ctx.gradient_at))
    ctx.set_materialize_grads(False)
    plans.save(ctx, plan, name, scale, ids)


def _keep_along_plan(ctx: Any, inputs: Any, output: _Rows) -> None:
    _, _, link, maps, layout, numbers, *_ = inputs
    _keep(ctx, inputs, output, (link, maps, layout, numbers), None)


def _keep_dispatch(ctx: Any, inputs: Any, output: Sequence[Tensor]) -> None:
    x, _, _, weights, _, spec, *_ = inputs
    link, _, _, _, *maps, _, _, recv_ids, _ = output
    options = dispatch_spec(spec)
    needs = ctx.needs_input_grad[0] + 2 * ctx.needs_input_grad[_WEIGHTS]
    numbers = [x.shape[0], options.align, int(weights is not None), needs]
    _keep(ctx, inputs, output, (link, maps, options.layout, numbers), recv_ids)


def _grads(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
    """For either dispatch. Only the rank layout's batch has weights, and so a gradient for them."""
    ctx.has_run, call = True, direct(dispatch_backward)
    ids, plan = plans.saved(ctx)
    grad_inputs: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if ids is not None and ctx.needs_input_grad[_WEIGHTS] and ctx.layout == "rank":
        slots = torch.where(ids >= 0, 0.0 if grads[-1] is None else grads[-1], 0.0).float()
        grad_inputs[_WEIGHTS] = order.in_backward(ctx, call, slots, *plan)
    if ctx.needs_input_grad[0]:
        if (rows := grads[ctx.gradient_at]) is None:
            rows = plan[0].new_zeros(*plan[0].shape[:-1], ctx.width, dtype=ctx.dtype)
        grad_inputs[0] = order.in_backward(ctx, call, rows, *plan)
    return tuple(grad_inputs)


batch_meta = operator("batch_meta", _batch_meta, _fake_batch_meta)
dispatch_backward = operator("dispatch_backward", _dispatch_backward, _fake_dispatch_backward)
dispatch = differentiable(
    "dispatch", _dispatch, _fake_dispatch, _keep_dispatch, _grads, shortcut=True
)
dispatch_along_plan = differentiable(
    "dispatch_along_plan", _along_plan, _fake_along_plan, _keep_along_plan, _grads, shortcut=True
)
