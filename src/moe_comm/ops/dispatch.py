"""The operators `dispatch`, `redispatch`, `batch_meta` and `dispatch_backward`, with their rules.

Rows come as `x`, any `scales`, the `cast` or "", and `by_column`. With a cast, `scales` is the
global scale. `clear` zeroes a fixed batch's spare rows: NaN in them could otherwise reach the
experts' gradients.
"""

from typing import Any

import torch
from torch import Tensor

from moe_comm.formats import tags
from moe_comm.formats.config import EPConfig
from moe_comm.formats.maps import BatchLayout
from moe_comm.formats.quant import BLOCKS, empty_quantized
from moe_comm.formats.rows import as_bytes, empty_rows
from moe_comm.fp8_format import FP8Options, QuantFormat
from moe_comm.ops import order, plans, step_guard
from moe_comm.ops.define import differentiable, operator
from moe_comm.ops.plans import engines
from moe_comm.plan import Batch, PlanSpec
from moe_comm.runtime.combine_args import CombineMode
from moe_comm.runtime.engine import Engine


def padded_capacity(config: EPConfig, tokens: int) -> int | None:
    """A capacity that spares a host sync. Only a lone rank knows one in advance."""
    return tokens * config.top_k if config.ranks == 1 and tokens <= config.max_tokens else None


def _run(
    name: str,
    after: Tensor | None,
    rows: tuple[Any, ...],
    clear: bool,
    report: bool = True,
    **route: Any,
) -> Batch:
    engine, (x, scales, cast, by_column) = engines[name], rows
    if cast in BLOCKS:
        route |= {"quant": QuantFormat(cast, column_major=by_column), "global_scale": scales}
    elif cast or by_column:
        route["fp8"] = FP8Options(scale=cast or "float32", column_major=by_column)
    args = engine.dispatch_args(x if cast or scales is None else (x, scales), **route)
    args.zero_fill, args.reports_faults = clear and args.fixed, report
    with order.numbered(engine, after):
        return engine.dispatch(args)


def _rows(x: Tensor, cast: str, tokens: Tensor, scales: Tensor | None) -> Any:
    """The first four results of either dispatch: link, tokens, scales and `Batch.source`."""
    source = x.new_zeros(()).expand(*tokens.shape[:-1], x.shape[1]) if cast else x.new_empty(0)
    link = plans.new_link(x, tokens.shape[:-1])
    return link, as_bytes(tokens), x.new_empty(0) if scales is None else scales, source


def fake_rows(x: Tensor, scales: Tensor | None, cast: Any, by_column: bool, rows: Any) -> Any:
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
    cast: str,
    by_column: bool,
    topk_idx: Tensor,
    topk_weights: Tensor | None,
    layout: str,
    align: int,
    capacity: int | None,
    pad: bool,
    report: bool,
    clear: bool,
    name: str,
    scale: float,
    after: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns `_rows`, the plan's three buffers, and `BatchMeta`.

    `pad` and `report` are `Operators.allow_padding` and `Operators.reports_faults`.
    """
    rows = padded_capacity(engines[name].config, x.shape[0]) if pad else capacity
    route = {"topk_idx": topk_idx, "topk_weights": topk_weights, "layout": layout, "align": align}
    batch = _run(name, after, (x, scales, cast, by_column), clear, report, **route, capacity=rows)
    plan = *plans.buffers(batch.plan, pad), *or_empty(batch.counts, *batch.plan.meta)
    return _rows(x, cast, batch.tokens, batch.scales) + plan


def _fake_meta(
    engine: Engine, spec: PlanSpec, rows: int, id_dtype: torch.dtype, like: Tensor
) -> list[Tensor]:
    dtypes = torch.int32, torch.int32, id_dtype, torch.float32
    return [
        like.new_empty(0, dtype=torch.int32) if size is None else like.new_empty(size, dtype=dtype)
        for size, dtype in zip(engine.plan_layout(spec).meta_sizes(rows), dtypes, strict=True)
    ]


def _fake_dispatch(x: Tensor, scales: Tensor | None, cast: str, by_column: bool, *rest: Any) -> Any:
    topk_idx, topk_weights, layout, align, capacity, _, _, _, name, *_ = rest
    engine, spec = engines[name], PlanSpec(layout, int(align), topk_weights is not None)
    rows, buffers = plans.fake_buffers(engine, spec, capacity, x)
    size = BatchLayout(layout, align, rows).shape(engine.config)
    batch = fake_rows(x, scales, cast, by_column, size)
    return *batch, *buffers, *_fake_meta(engine, spec, rows, topk_idx.dtype, x)


def _redispatch(
    x: Tensor,
    scales: Tensor | None,
    cast: str,
    by_column: bool,
    link: Tensor,
    maps: list[Tensor],
    layout: str,
    numbers: list[int],
    clear: bool,
    name: str,
    scale: float,
    after: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A dispatch along an earlier plan. Returns `_rows`."""
    plan = plans.restore(name, link, maps, layout, numbers)
    batch = _run(name, after, (x, scales, cast, by_column), clear, plan=plan)
    return _rows(x, cast, batch.tokens, batch.scales)


def _fake_redispatch(x: Tensor, scales: Any, cast: str, by_column: bool, *plan: Any) -> Any:
    return fake_rows(x, scales, cast, by_column, plan[0].shape[:-1])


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


def _fake_batch_meta(link: Tensor, maps: Any, layout: Any, numbers: Any, *rest: Any) -> Any:
    (id_dtype, name), spec = rest, PlanSpec(layout, int(numbers[1]), bool(numbers[2]))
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


def _fake_dispatch_backward(grads: Tensor, *plan: Any) -> Tensor:
    return grads.new_empty(plan[3][0], grads.shape[-1])


def _keep(ctx: Any, inputs: Any, output: Any, plan: Any = None, ids: Tensor | None = None) -> None:
    x, scales, cast, *_, name, scale, _ = inputs
    # The source stands in for tokens that were cast. Tokens that came quantised have no gradient.
    ctx.gradient_at = 3 if cast else 1 if scales is None else None
    ctx.width, ctx.dtype = x.shape[1], x.dtype
    ctx.mark_non_differentiable(*(output[at] for at in (1, 2, 3) if at != ctx.gradient_at))
    ctx.set_materialize_grads(False)
    plans.save(ctx, plan or inputs[4:8], name, scale, ids)


def _keep_dispatch(ctx: Any, inputs: Any, output: Any) -> None:
    x, (weights, layout, align) = inputs[0], inputs[5:8]
    needs = ctx.needs_input_grad[0] + 2 * ctx.needs_input_grad[5]
    plan = output[0], output[4:7], layout, [x.shape[0], align, int(weights is not None), needs]
    _keep(ctx, inputs, output, plan, output[9])


def _grads(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
    """For either dispatch. Only the rank layout's batch has weights, and so a gradient for them."""
    ctx.has_run = True
    (ids, plan), of_inputs = plans.saved(ctx), [None] * len(ctx.needs_input_grad)
    if ids is not None and ctx.needs_input_grad[5] and ctx.layout == "rank":
        slots = torch.where(ids >= 0, 0.0 if grads[10] is None else grads[10], 0.0).float()
        of_inputs[5] = order.in_backward(ctx, dispatch_backward, slots, *plan)
    if ctx.needs_input_grad[0]:
        if (rows := grads[ctx.gradient_at]) is None:
            rows = plan[0].new_zeros(*plan[0].shape[:-1], ctx.width, dtype=ctx.dtype)
        of_inputs[0] = order.in_backward(ctx, dispatch_backward, rows, *plan)
    return tuple(of_inputs)


batch_meta = operator("batch_meta", _batch_meta, _fake_batch_meta)
dispatch_backward = operator("dispatch_backward", _dispatch_backward, _fake_dispatch_backward)
dispatch = differentiable("dispatch", _dispatch, _fake_dispatch, _keep_dispatch, _grads)
redispatch = differentiable("redispatch", _redispatch, _fake_redispatch, _keep, _grads)
