"""The dispatcher's calls in terms of operators. The compiler traces this module.

Arguments are checked inside the operator. Only those that an operator could not take are checked
here, so that they get our error and not PyTorch's.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_comm.formats.experts import Activation
from moe_comm.formats.placement import Replicas
from moe_comm.formats.quant import data_dtype
from moe_comm.formats.rows import as_bytes
from moe_comm.fp8_format import FP8Options, QuantFormat, cast_of
from moe_comm.ops import order, plans, step_guard
from moe_comm.ops.combine import combine
from moe_comm.ops.define import direct, is_traced, needs_grad
from moe_comm.ops.dispatch import batch_meta, dispatch, padded_capacity, redispatch
from moe_comm.ops.experts import experts, run_experts
from moe_comm.ops.placement import to_slots
from moe_comm.plan import Batch, BatchMeta, Layout, Plan, PlanSpec, id_dtype_of
from moe_comm.runtime.args import autocast, own_plan
from moe_comm.runtime.engine import Engine
from moe_comm.runtime.experts.forward import Weights
from moe_comm.runtime.placement import has_replicas
from moe_comm.runtime.quant_args import require_nvfp4


def needs_op(rows: object, weights: object, plan: object) -> bool:
    """Whether a call has to go through operators."""
    return is_traced(rows, plan.link if isinstance(plan, Plan) else weights)


def _is_eager_inference() -> bool:
    return not (torch.is_grad_enabled() or torch.compiler.is_compiling())


def _are_tensors(*values: object) -> bool:
    return all(isinstance(value, Tensor) and not value.is_meta for value in values)


def _present(spec: PlanSpec, parts: Any) -> BatchMeta:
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
    # Whether a batch in the expert layout with no capacity may have spare rows, with any contents.
    allow_padding: bool = False
    reports_faults: bool = True  # Whether a dispatch raises those of earlier calls.

    def dispatch(
        self,
        x: Any,
        ids: Tensor | None,
        weights: Tensor | None,
        layout: Layout = "expert",
        align: int = 1,
        capacity: int | None = None,
        fp8: bool | QuantFormat = False,
        plan: Plan | None = None,
        global_scale: Tensor | None = None,
    ) -> Batch:
        x, pad = autocast(self.dtype, x), self.allow_padding
        if not torch.compiler.is_compiling():
            engine, routing = plans.engines[self.name], (x, ids, weights, layout, align)
            if _is_eager_inference():
                rows = padded_capacity(engine.config, x.shape[0]) if pad else capacity
                args = engine.dispatch_args(*routing, rows, fp8, plan, global_scale=global_scale)
                args.reports_faults, args.own_meta = self.reports_faults, plan is not None
                return engine.dispatch(args)
            types = type(layout), type(align), int if capacity is None else type(capacity)
            usual = types == (str, int, int) and isinstance(fp8, bool | QuantFormat)
            usual = usual and plan is None and global_scale is None
            if not (usual and _are_tensors(x, ids, x if weights is None else weights)):
                with torch.no_grad():
                    chosen = capacity, fp8, plan
                    args = engine.dispatch_args(*routing, *chosen, global_scale=global_scale)
                align, capacity = args.plan_layout.spec.align, args.rows if args.fixed else None
        data, given = (x[0].detach(), x[1].detach()) if isinstance(x, tuple | list) else (x, None)
        options = fp8 if isinstance(fp8, QuantFormat) else FP8Options()
        cast = cast_of(options) if fp8 and given is None else ""
        given_bytes = None if given is None else as_bytes(given)
        if global_scale is not None:
            require_nvfp4(cast)
            given_bytes = global_scale.detach()
        payload = as_bytes(data), given_bytes, cast, options.column_major
        clear = torch.is_grad_enabled() and not pad
        common = clear, self.name, self.scale, order.begin(data, self.alone)
        if plan is None:
            link, tokens, scales, source, sent, received, sizes, *rest = dispatch(
                *payload, ids, weights, layout, align, capacity, pad, self.reports_faults, *common
            )
            spec = PlanSpec(layout, align, weights is not None)
            meta = _present(spec, rest)
            made = data.shape[0], link.shape[-2], sent, received, sizes, meta
            # The gradient belongs to the weights as they are now, whatever the caller does to them.
            kept = None
            if weights is not None and weights.requires_grad and layout != "rank":
                kept = weights.clone()
            needs = int(needs_grad(data)) + 2 * int(needs_grad(weights))
            plan = Plan(self.name, spec, *made, (), link, kept, None, needs)
        else:
            operands = plans.operands(plan)
            link, tokens, scales, source = redispatch(*payload, *operands, *common)
            copies = batch_meta(operands[0].detach(), *operands[1:], id_dtype_of(plan), self.name)
            meta, needs = _present(plan.spec, copies), plan.needs | int(needs_grad(data))
            plan = Plan(*plan[:9], link, plan.weights, plan.extent, needs)
        order.end(link, self.alone)
        if (with_grad := plan.meta.topk_weights) is not None and needs_grad(with_grad):
            meta = BatchMeta(*meta[:3], with_grad.clone())  # The plan's stay as they are.
        if cast:
            return Batch(tokens.view(data_dtype(cast)), scales, *meta, plan, source)
        if given is None:
            return Batch(tokens, None, *meta, plan)
        return Batch(tokens.view(data.dtype), scales.view(given.dtype), *meta, plan)

    def without_faults(self) -> "Operators":
        return Operators(self.name, self.dtype, self.alone, self.scale, self.allow_padding, False)

    def on(self, other: "Operators") -> "Operators":
        """These calls on another's dispatcher."""
        return Operators(other.name, other.dtype, *self[2:])

    def dispatch_placed(
        self, replicas: Replicas, given: tuple[Any, ...], global_scale: Tensor | None
    ) -> Batch:
        """`dispatch` under a placement. It is `given` all of that one's other arguments."""
        x, ids, *rest = given
        if not torch.compiler.is_compiling():  # A bad argument is refused before anything is sent.
            with torch.no_grad():
                plans.engines[self.name].dispatch_args(*given, global_scale=global_scale)
        (_, layout, _, capacity, *_), replicated = rest, has_replicas(replicas)
        waits = capacity is None and layout != "batched"
        slots = to_slots(ids, None, replicas, [], replicated, waits, self.name)
        arguments: tuple[Any, ...] = *rest, global_scale
        return (self.without_faults() if replicated else self).dispatch(x, slots, *arguments)

    def combine(self, y: Tensor, plan: Plan, fp8: bool = False) -> Tensor:
        y = autocast(self.dtype, y)
        if not torch.compiler.is_compiling():
            engine = plans.engines[self.name]
            if _is_eager_inference():
                return engine.combine(engine.combine_args(y, plan, fp8))
            if not (own_plan(self.name, plan) and _are_tensors(y) and isinstance(fp8, bool)):
                with torch.no_grad():
                    engine.combine_args(y, plan, fp8)
        common = self.name, self.scale, order.begin(y, self.alone)
        out = combine(y, plan.weights, *plans.operands(plan), fp8, not self.allow_padding, *common)
        order.end(out, self.alone)
        return out

    def experts(
        self,
        routed: tuple[Tensor, Tensor, Tensor | None],
        weights: Weights,
        activation: Activation,
        transposed: bool = False,
        fp8: bool | FP8Options = False,
        capacity: int | None = None,
        micro_batches: int = 1,
        redispatch: bool = False,
    ) -> Tensor:
        """Dispatches `(x, topk_idx, topk_weights)`, runs gated experts, and combines.

        With `redispatch`, the backward pass dispatches `x` again, and the batch is not kept.
        """
        x, cast = routed[0], (fp8.scale if isinstance(fp8, FP8Options) else "float32" * fp8)
        tensors = [w if w is None or w.dtype == x.dtype else w.to(x.dtype) for w in weights]
        if routed[2] is None:
            routed = x, routed[1], torch.ones_like(routed[1], dtype=torch.float32)
        if not (torch.compiler.is_compiling() or _are_tensors(*routed)):
            with torch.no_grad():
                plans.engines[self.name].dispatch_args(*routed)
        keep = needs_grad(x, routed[2], *tensors)
        keep_tokens = needs_grad(tensors[0]) and not redispatch
        options = [*map(float, activation)], transposed, cast, capacity, self.allow_padding
        given: Any = *routed, *tensors, *options, micro_batches, keep, keep_tokens
        given += self.reports_faults, self.name, self.scale, order.begin(x, self.alone)
        out = (direct(experts) if keep or torch.compiler.is_compiling() else run_experts)(*given)[0]
        order.end(out, self.alone)
        return out


def register(engine: Engine) -> Operators:
    plans.engines[engine.name] = engine
    step_guard.install()
    return Operators(engine.name, engine.config.dtype, engine.config.ranks == 1)
