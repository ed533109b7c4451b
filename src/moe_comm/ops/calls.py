"""The dispatcher's calls in terms of operators. The compiler traces this module."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_comm import arguments, checks, packing
from moe_comm.engine import Engine
from moe_comm.fp8_format import FP8Options
from moe_comm.ops import autograd, library, order
from moe_comm.packing import Form
from moe_comm.plan import Batch, Layout, Packed, Plan, Summary
from moe_comm.registry import is_traced
from moe_comm.rows import as_bytes


def wanted(rows: object, weights: object, plan: object) -> bool:
    """Whether a call has to go through operators."""
    if isinstance(plan, Plan) and plan.packed is not None:
        return is_traced(rows, plan.packed.rows)
    return is_traced(rows, weights)


def _packed(plan: Plan) -> Packed:
    if plan.packed is not None:
        return plan.packed
    words, sizes = packing.pack(plan)
    layout, align, rows, _ = plan.arrangement
    form = Form(layout, align, False, plan.outgoing.slot_weights is not None)
    return Packed(words, sizes, form.text(), *packing.marks(words, plan.num_tokens, (rows,)), None)


def _operands(plan: Plan, packed: Packed) -> tuple[Any, ...]:
    counts, offsets = plan.summary.counts, plan.summary.offsets
    return *packed[:5], counts, counts if offsets is None else offsets


class Operators(NamedTuple):
    name: str
    dtype: torch.dtype
    alone: bool  # Whether the group has one rank.
    scale: float = 1.0  # Of the gradients that the experts see.
    roomy: bool = False  # As in `Form`, for the expert layout with no capacity.

    def dispatch(
        self,
        x: Any,
        topk_idx: Tensor | None,
        topk_weights: Tensor | None,
        layout: Layout = "expert",
        align: int = 1,
        capacity: int | None = None,
        fp8: bool | FP8Options = False,
        plan: Plan | None = None,
    ) -> Batch:
        x = arguments.autocast(self.dtype, x)
        if not torch.compiler.is_compiling():
            with torch.no_grad():
                local = library.engines[self.name].local
                arguments.dispatch(
                    local, x, topk_idx, topk_weights, layout, align, capacity, fp8, plan
                )
        data, given = (x[0].detach(), x[1].detach()) if isinstance(x, tuple | list) else (x, None)
        cast = fp8 if isinstance(fp8, FP8Options) else FP8Options()
        kind = cast.scale if fp8 and given is None else ""
        payload = (
            as_bytes(data),
            None if given is None else as_bytes(given),
            kind,
            cast.column_major,
        )
        common = self.name, torch.is_grad_enabled(), self.scale, order.ticket(data, self.alone)
        if plan is None:
            by_rank, weighted = layout == "rank", topk_weights is not None
            fixed = layout == "batched" or capacity is not None
            form = Form(layout, align, fixed, weighted, self.roomy and not fixed).text()
            results = autograd.dispatch(*payload, topk_idx, topk_weights, form, capacity, *common)
            counts, offsets, ids, weights, words, sizes = results[4:]
            summary = Summary(
                counts,
                None if layout == "batched" else offsets,
                ids if by_rank else None,
                weights if by_rank and weighted else None,
            )
            marks = words.new_empty(data.shape[0], 0), results[0]
            packed = Packed(words, sizes, form, *marks, None if by_rank else topk_weights)
        else:
            packed, summary = _packed(plan), plan.summary
            results = autograd.redispatch(*payload, *_operands(plan, packed), *common)
            packed = Packed(
                packed.words, packed.sizes, packed.form, packed.tokens, results[0], packed.weights
            )
        rows, tokens, scales, source = results[:4]
        order.done(rows, self.alone)
        plan = packing.folded(self.name, packed, summary)
        if kind:
            return Batch(tokens.view(torch.float8_e4m3fn), scales, *summary, plan, source)
        if given is None:
            return Batch(tokens, None, *summary, plan)
        return Batch(tokens.view(data.dtype), scales.view(given.dtype), *summary, plan)

    def combine(self, y: Tensor, plan: Plan, fp8: bool = False) -> Tensor:
        y = arguments.autocast(self.dtype, y)
        if not torch.compiler.is_compiling():
            arguments.ours(self.name, plan)
            checks.choice("fp8", fp8, (False, True))
            if not isinstance(y, Tensor):
                raise TypeError(f"y is a {type(y).__name__}. Pass a tensor.")
        packed = _packed(plan)
        common = self.name, fp8, self.scale, order.ticket(packed.words, self.alone)
        out = autograd.combine(y, packed.weights, *_operands(plan, packed), *common)
        order.done(out, self.alone)
        return out


def enrol(engine: Engine) -> Operators:
    local = engine.local
    library.engines[local.name] = engine
    return Operators(local.name, local.shape.dtype, local.shape.ranks == 1)
