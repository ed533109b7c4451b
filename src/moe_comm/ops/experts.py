"""The operators `experts` and `experts_backward`: dispatch, gated experts and combine in one.

Both take the fields of `Weights`, and the key of an `ExpertsSpec`. `experts` returns its output,
and then the fields of a `_Saved` if a backward pass may follow. `words` and `known` are those of
the batch's replicas, if it has any, and `later` is the backward pass's `known` if that is another.
`counters` are as for `to_slots`, whose job a pass without messages takes over.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_comm.formats import tags
from moe_comm.formats.rows import as_bytes
from moe_comm.ops import order, plans, step_guard
from moe_comm.ops.define import differentiable, direct, operator
from moe_comm.ops.dispatch import fake_rows, or_empty
from moe_comm.ops.placement import counted
from moe_comm.ops.plans import engines
from moe_comm.ops.replicas import spares_of
from moe_comm.ops.specs import experts_spec
from moe_comm.plan import BatchMeta, Plan, PlanSpec
from moe_comm.runtime.engine import Engine
from moe_comm.runtime.experts.alone import is_alone
from moe_comm.runtime.experts.backward import INPUTS, Backward, LoneBackward
from moe_comm.runtime.experts.batch import rows_to_keep
from moe_comm.runtime.experts.forward import Kept, forward
from moe_comm.runtime.experts.replicas import SpareSlots
from moe_comm.runtime.experts.spec import ExpertsSpec, Weights
from moe_comm.runtime.replicas import is_empty
from moe_comm.utils.device import aligned, on_device

_PLAN = PlanSpec("expert", 1, True)


class _Saved(NamedTuple):
    """A `Kept`, as an operator's results."""

    send_buffer: Tensor
    recv_buffer: Tensor
    sizes: Tensor
    pre_activation: Tensor
    tokens: Tensor
    scales: Tensor
    gate_up_replicas: Tensor
    down_replicas: Tensor

    def restore(self, name: str, tokens: int, spec: ExpertsSpec) -> Kept:
        """`tokens` is the number that this rank sent. Hooks may have moved the tensors."""
        rows, meta = self.pre_activation.shape[0], BatchMeta(self.send_buffer, None)
        plan = Plan(name, _PLAN, tokens, rows, self.send_buffer, self.recv_buffer, self.sizes, meta)
        return Kept(
            plan,
            aligned(self.pre_activation),
            aligned(self.tokens) if spec.keeps_tokens else None,
            aligned(self.scales) if spec.keeps_tokens and spec.cast else None,
            (self.gate_up_replicas, self.down_replicas),
        )


def _weights(gate_up: Tensor, down: Tensor, *rest: Any) -> Weights:
    if rest[-1] is None:
        return Weights(gate_up, down, *rest)
    matrices = (aligned(as_bytes(matrix)) for matrix in (gate_up, down))
    return Weights(*matrices, *rest[:2], *(scales.contiguous() for scales in rest[2:]))


def _spare_slots(
    engine: Engine, spec: ExpertsSpec, words: Tensor | None, known: Tensor | None
) -> SpareSlots | None:
    if words is None or known is None or is_empty(known):
        return None
    return SpareSlots(engine, spares_of(spec.experts, spec.redundant, engine.name), words, known)


def run_experts(
    x: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gate_up_scales: Tensor | None,
    down_scales: Tensor | None,
    words: Tensor | None,
    known: Tensor | None,
    later: Tensor | None,
    counters: list[Tensor],
    capacity: int | None,
    spec: str,
    name: str,
    scale: float,
    after: Tensor | None,
) -> list[Tensor]:
    engine, weights = (
        engines[name],
        _weights(gate_up, down, gate_up_bias, down_bias, gate_up_scales, down_scales),
    )
    with on_device(engine.device), torch.no_grad(), order.numbered(engine, after):
        slots = _spare_slots(engine, options := experts_spec(spec), words, known)
        given = x, topk_idx, topk_weights, weights, slots, capacity, options, counted(counters)
        out, kept = forward(engine, *given)
    if not options.keeps:
        return [out]
    buffers = plans.buffers(kept.plan, capacity is None)
    replicas = kept.replicas or [w.new_empty(0, *w.shape[1:]) for w in weights[:2]]
    return [out, *buffers, kept.pre_activation, *or_empty(x, kept.tokens, kept.scales), *replicas]


def _fake_experts(
    x: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gate_up_scales: Tensor | None,
    down_scales: Tensor | None,
    words: Tensor | None,
    known: Tensor | None,
    later: Tensor | None,
    counters: list[Tensor],
    capacity: int | None,
    spec: str,
    name: str,
    *_: object,
) -> list[Tensor]:
    engine, options, results = engines[name], experts_spec(spec), [x.new_empty(x.shape)]
    if not options.keeps:
        return results
    rows, buffers = plans.fake_buffers(engine, _PLAN, capacity, x)
    results += *buffers, x.new_empty(rows, gate_up.shape[2 if options.transposed else 1])
    arriving: Any = 0
    if known is not None and known.shape[0]:
        arriving = torch.library.get_ctx().new_dynamic_size()
    elif known is not None:
        arriving = spares_of(options.experts, options.redundant, name).on(engine.config.rank)
    replicas = [as_bytes(w).new_empty(arriving, *w.shape[1:]) for w in (gate_up, down)]
    if not options.keeps_tokens:
        return [*results, *or_empty(x, None, None), *replicas]
    kept: Any
    if capacity is None:
        kept = torch.library.get_ctx().new_dynamic_size()
    else:
        kept = rows_to_keep(engine.context.plan_layout(_PLAN).fixed_sizes[0], capacity)
    return [*results, *fake_rows(x, None, options.cast, False, (kept,))[1:3], *replicas]


def _experts_backward(
    grad: Tensor,
    x: Tensor | None,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gate_up_scales: Tensor | None,
    down_scales: Tensor | None,
    words: Tensor | None,
    known: Tensor | None,
    saved: list[Tensor],
    wanted: list[bool],
    spec: str,
    name: str,
    scale: float,
    after: Tensor | None,
) -> list[Tensor]:
    """Returns the gradients of those of `INPUTS` that are `wanted`."""
    engine, options = engines[name], experts_spec(spec)
    kept = _Saved._make(saved).restore(name, grad.shape[0], options)
    names = [name for name, asked in zip(INPUTS, wanted, strict=True) if asked]
    sent = ("x" in names) + 2 * ("topk_weights" in names) + 4 * (x is not None)
    weights = _weights(gate_up, down, gate_up_bias, down_bias, gate_up_scales, down_scales)
    with on_device(engine.device), torch.no_grad(), engine.labelled(tags.label(sent, True)):
        slots = _spare_slots(engine, options, words, known)
        alone = is_alone(engine.config.ranks, grad.shape[0] * engine.config.top_k, kept.plan.rows)
        kind = LoneBackward if alone else Backward
        found = kind(engine, x, weights, slots, options, kept, {*names}, scale).run(grad)
    step_guard.after_backward(engine, kept.plan)
    return [found[name] for name in names]


def _fake_experts_backward(
    grad: Tensor,
    x: Tensor | None,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gate_up_scales: Tensor | None,
    down_scales: Tensor | None,
    words: Tensor | None,
    known: Tensor | None,
    saved: list[Tensor],
    wanted: list[bool],
    spec: str,
    name: str,
    *_: object,
) -> list[Tensor]:
    grad_weights = grad.new_empty(grad.shape[0], engines[name].config.top_k, dtype=torch.float32)
    likes = zip((grad, grad_weights, gate_up, down, gate_up_bias, down_bias), wanted, strict=True)
    return [like.new_empty(like.shape) for like, asked in likes if asked and like is not None]


def _keep(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    x, _, _, *weights, words, known, later, _, _, ctx.spec, name, ctx.scale, _ = inputs
    needs_x, _, needs_weights, needs_gate_up, *others = ctx.needs_input_grad
    ctx.wanted = [needs_x, needs_weights, needs_gate_up, *others[:3]]
    ctx.engine, ctx.shape = engines[name], x.shape  # The graph keeps the engine alive.
    _, *saved = output
    ctx.mark_non_differentiable(*saved)
    ctx.set_materialize_grads(False)
    again = needs_gate_up and not experts_spec(ctx.spec).keeps_tokens
    ctx.save_for_backward(
        x if again else None, *weights, words, known if later is None else later, *saved
    )


def _grads(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    x, *tensors = ctx.saved_tensors
    given, saved = tensors[: -len(_Saved._fields)], tensors[-len(_Saved._fields) :]
    if grad is None:
        grad = given[0].new_zeros(ctx.shape, dtype=ctx.engine.config.dtype)
    found = iter(
        order.in_backward(
            ctx, direct(experts_backward), grad, x, *given, saved, ctx.wanted, ctx.spec
        )
    )
    return tuple(next(found) if asked else None for asked in ctx.needs_input_grad)


experts_backward = operator("experts_backward", _experts_backward, _fake_experts_backward)
experts = differentiable("experts", run_experts, _fake_experts, _keep, _grads, shortcut=True)
