"""The operators and their fake rules. `autograd` has their backward rules.

An operator cannot return None, so a result that a layout does not have is an empty tensor. One-byte
types travel as uint8. A plan travels as the first five fields of `Packed`. `scale` multiplies the
gradients between a combine and its dispatch, and no others. `ticket` comes from `order`.
"""

import weakref
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor
from torch.library import custom_op

from moe_comm import packing
from moe_comm.context import Local
from moe_comm.exchange import backward
from moe_comm.fp8_format import FP8Options, ScaleKind, empty_fp8, empty_scales
from moe_comm.packing import Form
from moe_comm.plan import Batch, Packed, Plan, Summary
from moe_comm.rows import as_bytes

if TYPE_CHECKING:
    from moe_comm.dispatcher import Dispatcher

dispatchers: "weakref.WeakValueDictionary[str, Dispatcher]" = weakref.WeakValueDictionary()


def _open(
    name: str, packed: tuple[Any, ...], counts: Tensor, offsets: Tensor
) -> tuple["Dispatcher", Plan]:
    ep = dispatchers[name]
    summary = Summary(counts, offsets, None, None)
    return ep, packing.unpack(ep._local, Packed._make((*packed, None)), summary)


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
    ep: "Dispatcher",
    payload: tuple[Tensor, Tensor | None, str, bool],
    route: tuple[Any, ...],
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
    return ep._dispatch_now(x if scales is None else (x, scales), *route, fp8, plan, out)


def _resend(
    ep: "Dispatcher", payload: tuple[Tensor, Tensor | None, str, bool], plan: Plan, clear: bool
) -> Batch:
    size = plan.arrangement.batch_shape(ep._local.shape)
    cleared = size if clear and plan.arrangement.fixed else None
    return _send(ep, payload, (None, None, "expert", 1, None), plan, cleared)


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


@custom_op("moe_comm::dispatch", mutates_args=())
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
    ep, how = dispatchers[name], Form.of(form)
    cleared = _batch_shape(ep._local, how, capacity) if clear and how.fixed else None
    route = topk_idx, topk_weights, how.layout, how.align, capacity
    batch = _send(ep, (x, scales, kind, by_column), route, None, cleared)
    rows, summary = _rows(x, kind, batch.tokens, batch.scales), batch.plan.summary
    return cast(Any, (*rows, *_present(batch.counts, *summary), *packing.pack(batch.plan)))


@dispatch.register_fake
def _(
    x: Tensor, scales: Tensor | None, kind: str, by_column: bool, topk_idx: Tensor, *rest: Any
) -> Any:
    _, text, capacity, name, *_ = rest
    local, form = dispatchers[name]._local, Form.of(text)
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


@custom_op("moe_comm::redispatch", mutates_args=())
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
    ep, plan = _open(name, (words, sizes, form, tokens, rows), counts, offsets)
    batch = _resend(ep, (x, scales, kind, by_column), plan, clear)
    return cast(Any, _rows(x, kind, batch.tokens, batch.scales))


@redispatch.register_fake
def _(x: Tensor, scales: Tensor | None, kind: str, by_column: bool, *plan: Any) -> Any:
    return _rows(x, kind, *_new_rows(x, scales, plan[4].shape[:-1], kind, by_column))


@custom_op("moe_comm::dispatch_backward", mutates_args=())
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
    ep, plan = _open(name, (words, sizes, form, tokens, rows), words, words)
    stages = backward.return_rows(ep._local, ep._ready(), grads, plan, 1 / scale)
    return ep._scheduler.run("combine", stages)


@dispatch_backward.register_fake
def _(grads: Tensor, *plan: Any) -> Tensor:
    return grads.new_empty(plan[3].shape[0], grads.shape[-1])


@custom_op("moe_comm::combine", mutates_args=())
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
    ep, plan = _open(name, (words, sizes, form, tokens, rows), counts, offsets)
    return ep._scheduler.run("combine", ep._combine(y, plan, fp8)[0])


@combine.register_fake
def _(y: Tensor, topk_weights: Tensor | None, *plan: Any) -> Tensor:
    return y.new_empty(plan[3].shape[0], y.shape[-1])


@custom_op("moe_comm::combine_backward", mutates_args=())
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
    ep, plan = _open(name, (words, sizes, form, tokens, rows), counts, offsets)
    local, scheduler = ep._local, ep._scheduler
    grads = _resend(ep, (grad, None, "", False), plan, True).tokens
    with scheduler.streams.on(scheduler.streams.current()):
        dots = backward.weigh(local, grads, y, plan, scale)
    if dots is None:
        return grads, rows.new_empty(0)
    return grads, scheduler.run("combine", backward.return_slots(local, ep._ready(), dots, plan))


@combine_backward.register_fake
def _(grad: Tensor, y: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    tokens, rows, name = rest[3], rest[4], rest[7]
    slots = (0,) if y is None else (tokens.shape[0], dispatchers[name]._local.shape.top_k)
    return grad.new_empty(*rows.shape[:-1], grad.shape[-1]), rows.new_empty(slots)
