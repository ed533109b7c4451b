"""What the operators do, and their fake rules. `autograd` defines them, with their backward rules.

An operator cannot return None, so a result that a layout does not have is an empty tensor. One-byte
types travel as uint8. A plan travels as the first five fields of `Packed`. `scale` multiplies the
gradients between a combine and its dispatch, and no others. `ticket` comes from `order`.
"""

import weakref
from typing import Any, cast

import torch
from torch import Tensor

from moe_comm import packing
from moe_comm.context import Local
from moe_comm.engine import Engine
from moe_comm.fp8_format import FP8Options, ScaleKind, empty_fp8, empty_scales
from moe_comm.packing import Form
from moe_comm.plan import Batch, Packed, Plan, Summary
from moe_comm.rows import as_bytes

engines: "weakref.WeakValueDictionary[str, Engine]" = weakref.WeakValueDictionary()


def _open(
    name: str, packed: tuple[Any, ...], counts: Tensor, offsets: Tensor
) -> tuple[Engine, Plan]:
    return engines[name], packing.folded(
        name, Packed._make((*packed, None)), Summary(counts, offsets)
    )


def roomy_capacity(local: Local, tokens: int) -> int | None:
    """A lone rank knows in advance how many rows it can have."""
    shape = local.shape
    return tokens * shape.top_k if shape.ranks == 1 and tokens <= shape.max_tokens else None


def _new_rows(
    x: Tensor, scales: Tensor | None, size: tuple[int, ...], kind: str, by_column: bool
) -> tuple[Tensor, Tensor | None]:
    if kind:
        return empty_fp8((*size, x.shape[1]), cast(ScaleKind, kind), by_column, x.device)
    tokens = x.new_empty(*size, x.shape[1])
    if scales is None:
        return tokens, None
    return tokens, empty_scales((*size, scales.shape[1]), scales.dtype, by_column, x.device)


def _send(
    engine: Engine,
    payload: tuple[Tensor, Tensor | None, str, bool],
    route: tuple[Any, Any, Any, int, int | None],
    plan: Plan | None,
    cleared: tuple[int, ...] | None,
) -> Batch:
    """In training, spare rows are `cleared`, or NaN could reach the experts' gradients."""
    x, scales, kind, by_column = payload
    fp8: bool | FP8Options = False
    if kind or by_column:
        fp8 = FP8Options(scale=cast(ScaleKind, kind or "float32"), column_major=by_column)
    out: Any = None
    if cleared is not None:
        tokens, more = _new_rows(x, scales, cleared, kind, by_column)
        tokens = tokens.zero_().view(torch.float8_e4m3fn) if kind else tokens.zero_()
        out = tokens if more is None else (tokens, more.zero_())
    rows = x if scales is None else (x, scales)
    return engine.dispatch(rows, *route, fp8=fp8, plan=plan, out=out)


def _resend(
    engine: Engine, payload: tuple[Tensor, Tensor | None, str, bool], plan: Plan, clear: bool
) -> Batch:
    assert plan.packed is not None
    cleared = plan.packed.rows.shape[:-1] if clear and Form.of(plan.packed.form).fixed else None
    return _send(engine, payload, (None, None, "expert", 1, None), plan, cleared)


def _rows(x: Tensor, kind: str, tokens: Tensor, scales: Tensor | None) -> tuple[Tensor, ...]:
    """The plan's rows, tokens, scales and `Batch.source`."""
    source = x.new_zeros(()).expand(tokens.shape) if kind else x.new_empty(0)
    marks = x.new_empty(*tokens.shape[:-1], 0, dtype=torch.float32)
    return marks, as_bytes(tokens), x.new_empty(0) if scales is None else scales, source


def _present(like: Tensor, *parts: Tensor | None) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(0) if part is None else part for part in parts)


def _batch_shape(local: Local, form: Form, capacity: int | None) -> tuple[Any, ...]:
    shape = local.shape
    if form.layout == "batched":
        return shape.local_experts, shape.ranks * shape.max_tokens if capacity is None else capacity
    return (torch.library.get_ctx().new_dynamic_size() if capacity is None else capacity,)


def dispatch(
    x: Tensor,
    scales: Tensor | None,
    kind: str,
    by_column: bool,
    topk_idx: Tensor,
    topk_weights: Tensor | None,
    form: str,
    capacity: int | None,
    name: str,
    clear: bool,
    scale: float,
    ticket: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns the four of `_rows`, the four of `Summary`, and the plan's words and sizes."""
    engine, how = engines[name], Form.of(form)
    cleared = _batch_shape(engine.local, how, capacity) if clear and how.fixed else None
    if how.roomy:
        capacity = roomy_capacity(engine.local, x.shape[0])
    route = topk_idx, topk_weights, how.layout, how.align, capacity
    batch = _send(engine, (x, scales, kind, by_column), route, None, cleared)
    rows, summary = _rows(x, kind, batch.tokens, batch.scales), batch.plan.summary
    if (packed := batch.plan.packed) is None:
        words, sizes = packing.pack(batch.plan)
    else:
        words, where = packed.words, x.device if how.fixed else "cpu"
        sizes = (
            packed.sizes.clone()
            if len(packed.sizes)
            else torch.empty(0, dtype=torch.int64, device=where)
        )
    return cast(Any, (*rows, *_present(batch.counts, *summary), words, sizes))


def fake_dispatch(
    x: Tensor, scales: Tensor | None, kind: str, by_column: bool, topk_idx: Tensor, *rest: Any
) -> Any:
    _, text, capacity, name, *_ = rest
    local, form = engines[name].local, Form.of(text)
    shape, size = local.shape, _batch_shape(local, form, capacity)

    def new(*size: Any, dtype: torch.dtype = torch.int32) -> Tensor:
        return x.new_empty(size, dtype=dtype)

    counts, offsets, ids, weights = new(shape.local_experts), None, None, None
    if form.layout == "expert":
        offsets = new(shape.local_experts)
    elif form.layout == "rank":
        offsets, ids = new(shape.ranks), new(*size, shape.top_k, dtype=topk_idx.dtype)
        weights = new(*size, shape.top_k, dtype=torch.float32) if form.weighted else None
    if form.fixed:
        words, sizes = new(packing.fixed_words(local, form, x.shape[0])), new(0, dtype=torch.int64)
    else:
        unknown = torch.library.get_ctx().new_dynamic_size
        words, sizes = new(unknown()), torch.empty(unknown(), dtype=torch.int64, device="cpu")
    rows = _rows(x, kind, *_new_rows(x, scales, size, kind, by_column))
    return *rows, *_present(counts, counts, offsets, ids, weights), words, sizes


def redispatch(
    x: Tensor,
    scales: Tensor | None,
    kind: str,
    by_column: bool,
    words: Tensor,
    sizes: Tensor,
    form: str,
    tokens: Tensor,
    rows: Tensor,
    counts: Tensor,
    offsets: Tensor,
    name: str,
    clear: bool,
    scale: float,
    ticket: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A dispatch along an earlier plan. Returns the four of `_rows`."""
    engine, plan = _open(name, (words, sizes, form, tokens, rows), counts, offsets)
    batch = _resend(engine, (x, scales, kind, by_column), plan, clear)
    return cast(Any, _rows(x, kind, batch.tokens, batch.scales))


def fake_redispatch(
    x: Tensor, scales: Tensor | None, kind: str, by_column: bool, *plan: Any
) -> Any:
    return _rows(x, kind, *_new_rows(x, scales, plan[4].shape[:-1], kind, by_column))


def dispatch_backward(
    grads: Tensor,
    words: Tensor,
    sizes: Tensor,
    form: str,
    tokens: Tensor,
    rows: Tensor,
    name: str,
    scale: float,
    ticket: Tensor | None,
) -> Tensor:
    """For each token, the sum of its rows of `grads`, which may have any width."""
    engine, plan = _open(name, (words, sizes, form, tokens, rows), words, words)
    return engine.return_rows(grads, plan, 1 / scale)


def fake_dispatch_backward(grads: Tensor, *plan: Any) -> Tensor:
    return grads.new_empty(plan[3].shape[0], grads.shape[-1])


def combine(
    y: Tensor,
    topk_weights: Tensor | None,
    words: Tensor,
    sizes: Tensor,
    form: str,
    tokens: Tensor,
    rows: Tensor,
    counts: Tensor,
    offsets: Tensor,
    name: str,
    fp8: bool,
    scale: float,
    ticket: Tensor | None,
) -> Tensor:
    """The plan has its own copy of `topk_weights`, which is here for its gradient."""
    engine, plan = _open(name, (words, sizes, form, tokens, rows), counts, offsets)
    return engine.combine(y, plan, fp8)


def fake_combine(y: Tensor, topk_weights: Tensor | None, *plan: Any) -> Tensor:
    return y.new_empty(plan[3].shape[0], y.shape[-1])


def combine_backward(
    grad: Tensor,
    y: Tensor | None,
    words: Tensor,
    sizes: Tensor,
    form: str,
    tokens: Tensor,
    rows: Tensor,
    counts: Tensor,
    offsets: Tensor,
    name: str,
    scale: float,
    ticket: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The gradients of `y` and, given `y`, of `topk_weights`."""
    engine, plan = _open(name, (words, sizes, form, tokens, rows), counts, offsets)
    grads = _resend(engine, (grad, None, "", False), plan, True).tokens
    of_weights = engine.weigh(grads, y, plan, scale)
    return grads, rows.new_empty(0) if of_weights is None else of_weights


def fake_combine_backward(grad: Tensor, y: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    tokens, rows, name = rest[3], rest[4], rest[7]
    slots = (0,) if y is None else (tokens.shape[0], engines[name].local.shape.top_k)
    return grad.new_empty(*rows.shape[:-1], grad.shape[-1]), rows.new_empty(slots)
