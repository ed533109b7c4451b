"""The dispatcher's calls in terms of operators. The compiler traces this module.

Arguments are checked inside the operator. Only those that an operator could not take are checked
here, so that they get our error and not PyTorch's.
"""

from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_comm.formats.placement import Replicas
from moe_comm.formats.quant import data_dtype
from moe_comm.formats.rows import as_bytes
from moe_comm.ops import order, plans, step_guard
from moe_comm.ops.combine import combine
from moe_comm.ops.define import direct, is_traced, needs_grad
from moe_comm.ops.dispatch import batch_meta, dispatch, dispatch_along_plan
from moe_comm.ops.placement import to_slots
from moe_comm.ops.specs import dispatch_key
from moe_comm.plan import Batch, BatchMeta, Plan, PlanSpec, id_dtype_of
from moe_comm.runtime.args import Tokens, autocast, own_plan
from moe_comm.runtime.dispatch_spec import DispatchSpec
from moe_comm.runtime.engine import Engine
from moe_comm.runtime.placement import has_replicas
from moe_comm.runtime.quant_args import require_nvfp4


def needs_op(rows: object, weights: object, plan: object) -> bool:
    """Whether a call has to go through operators."""
    return is_traced(rows, plan.link if isinstance(plan, Plan) else weights)


def are_tensors(*values: object) -> bool:
    return all(isinstance(value, Tensor) and not value.is_meta for value in values)


def _present(spec: PlanSpec, parts: list[Tensor]) -> BatchMeta:
    """From an operator's results, of which those that the layout does not have are empty."""
    by_rank = spec.layout == "rank"
    present = True, spec.layout != "batched", by_rank, by_rank and spec.weighted
    fields: Any = [part if has else None for part, has in zip(parts, present, strict=True)]
    return BatchMeta(*fields)


class Operators(NamedTuple):
    name: str
    dtype: torch.dtype
    alone: bool  # Whether the group has one rank.
    scale: float = 1.0  # Of the gradients that the experts see.

    def dispatch(
        self,
        spec: DispatchSpec,
        x: Tokens,
        ids: Any,
        weights: Tensor | None,
        capacity: int | None = None,
        plan: Plan | None = None,
        global_scale: Tensor | None = None,
        replicas: Replicas | None = None,
    ) -> Batch:
        """`replicas` has the tables of a placement to apply."""
        x = autocast(self.dtype, x)
        if not torch.compiler.is_compiling():
            engine = plans.engines[self.name]
            usual = plan is global_scale is replicas is None and type(capacity) in (int, NoneType)
            if usual and not torch.is_grad_enabled():
                return engine.dispatch(engine.dispatch_args(spec, x, ids, weights, capacity))
            if not (usual and are_tensors(x, ids, x if weights is None else weights)):
                with torch.no_grad():  # A bad argument is refused before anything is sent.
                    args = engine.dispatch_args(
                        spec, x, ids, weights, capacity, plan, None, global_scale
                    )
                capacity = args.rows if args.fixed else None
        if replicas is not None:
            waits = capacity is None and spec.layout != "batched"
            ids = to_slots(ids, None, replicas, [], has_replicas(replicas), waits, self.name)
        data, scales = (x[0].detach(), x[1].detach()) if isinstance(x, tuple | list) else (x, None)
        cast = spec.cast if scales is None else None
        extra = None if scales is None else as_bytes(scales)
        if global_scale is not None:
            require_nvfp4(cast)
            extra = global_scale.detach()
        layout, align = ("expert", 1) if plan is not None else (spec.layout, spec.align)
        key = dispatch_key(
            layout, align, cast, spec.column_major, None, spec.zero_fill, spec.reports_faults
        )
        last = key, self.name, self.scale, order.begin(data, self.alone)
        if plan is None:
            link, tokens, recv_scales, source, sent, received, sizes, *rest = direct(dispatch)(
                as_bytes(data), extra, ids, weights, capacity, *last
            )
            plan_spec = PlanSpec(spec.layout, spec.align, weights is not None)
            meta = _present(plan_spec, rest)
            # The gradient belongs to the weights as they are now, whatever the caller does to them.
            kept = None
            if weights is not None and weights.requires_grad and spec.layout != "rank":
                kept = weights.clone()
            plan = Plan(
                self.name, plan_spec, data.shape[0], link.shape[-2], sent, received, sizes, meta,
                (), link, kept, None, int(needs_grad(data)) + 2 * int(needs_grad(weights)),
            )  # fmt: skip
        else:
            operands = plans.operands(plan)
            link, tokens, recv_scales, source = direct(dispatch_along_plan)(
                as_bytes(data), extra, *operands, *last
            )
            copies = batch_meta(operands[0].detach(), *operands[1:], id_dtype_of(plan), self.name)
            meta, needs = _present(plan.spec, copies), plan.needs | int(needs_grad(data))
            plan = Plan(*plan[:9], link, plan.weights, plan.extent, needs)
        order.end(link, self.alone)
        if (with_grad := plan.meta.topk_weights) is not None and needs_grad(with_grad):
            meta = BatchMeta(*meta[:3], with_grad.clone())  # The plan's stay as they are.
        if cast:
            return Batch(tokens.view(data_dtype(cast)), recv_scales, *meta, plan, source)
        if scales is None:
            return Batch(tokens, None, *meta, plan)
        return Batch(tokens.view(data.dtype), recv_scales.view(scales.dtype), *meta, plan)

    def combine(self, y: Tensor, plan: Plan, fp8: bool = False) -> Tensor:
        y = autocast(self.dtype, y)
        if not torch.compiler.is_compiling():
            engine = plans.engines[self.name]
            if not torch.is_grad_enabled():
                return engine.combine(engine.combine_args(y, plan, fp8))
            if not (own_plan(self.name, plan) and are_tensors(y) and isinstance(fp8, bool)):
                with torch.no_grad():
                    engine.combine_args(y, plan, fp8)
        last = self.name, self.scale, order.begin(y, self.alone)
        out = direct(combine)(y, plan.weights, *plans.operands(plan), fp8, *last)
        order.end(out, self.alone)
        return out


def register(engine: Engine) -> Operators:
    plans.engines[engine.name] = engine
    step_guard.install()
    return Operators(engine.name, engine.config.dtype, engine.config.ranks == 1)
