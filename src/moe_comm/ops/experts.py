"""The operators `experts` and `experts_backward`: dispatch, gated experts and combine in one.

They take the fields of `Weights`, and `Options` as `activation`, `transposed` and the kind of scale
to `cast` to. `experts` returns its output, and then `_KEPT` tensors for each micro-batch.
"""

from typing import Any

import torch
from torch import Tensor

from moe_comm.formats import tags
from moe_comm.formats.experts import Activation
from moe_comm.formats.rows import as_bytes
from moe_comm.fp8_format import FP8Options
from moe_comm.ops import order, plans, step_guard
from moe_comm.ops.define import differentiable, direct, operator
from moe_comm.ops.dispatch import fake_rows, or_empty, padded_capacity
from moe_comm.ops.plans import engines
from moe_comm.plan import BatchMeta, Plan, PlanSpec
from moe_comm.runtime.experts.backward import INPUTS, backward
from moe_comm.runtime.experts.forward import Kept, Options, Weights, forward
from moe_comm.utils.device import on_device

_SPEC = PlanSpec("expert", 1, True)
_KEPT = 7  # The plan's three buffers and its offsets, and the other fields of `Kept`.


def _options(activation: list[float], transposed: bool, cast: Any) -> Options:
    alpha, shift, limit, interleaved = activation
    fp8 = bool(cast) and FP8Options(scale=cast)
    return Options(Activation(alpha, shift, limit, bool(interleaved)), transposed, fp8)


def _sizes(tokens: int, parts: int) -> list[int]:
    return [tokens] if parts == 1 else [tokens // 2, tokens - tokens // 2]


def run_experts(
    x: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: list[float],
    transposed: bool,
    cast: str,
    capacity: int | None,
    pad: bool,
    parts: int,
    keep: bool,
    keep_tokens: bool,
    report: bool,
    name: str,
    scale: float,
    after: Tensor | None,
) -> list[Tensor]:
    """`pad` and `report` are `Operators.allow_padding` and `Operators.reports_faults`."""
    engine, sizes = engines[name], _sizes(x.shape[0], parts)
    capacities = [padded_capacity(engine.config, size) if pad else capacity for size in sizes]
    given = (x, topk_idx, topk_weights), Weights(gate_up, down, gate_up_bias, down_bias)
    with on_device(engine.device), torch.no_grad(), order.numbered(engine, after):
        options = _options(activation, transposed, cast)
        out, kept = forward(engine, *given, options, capacities, keep, keep_tokens, report)
    results = [out]
    for plan, both, tokens, scales in kept:
        rest = plan.meta.offsets, both, tokens if tokens is None else as_bytes(tokens), scales
        results += *plans.buffers(plan, pad), *or_empty(x, *rest)
    return results


def _fake_experts(x: Tensor, topk_idx: Tensor, topk_weights: Tensor, *rest: Any) -> list[Tensor]:
    gate_up, _, _, _, _, transposed, cast, capacity, _, parts, keep, keep_tokens, _, name, *_ = rest
    engine, results = engines[name], [x.new_empty(x.shape)]
    for _ in range(parts * keep):
        rows, buffers = plans.fake_buffers(engine, _SPEC, capacity, x)
        ends = x.new_empty(engine.config.local_experts, dtype=torch.int32)
        both = x.new_empty(rows, gate_up.shape[2 if transposed else 1])
        batch = fake_rows(x, None, cast, False, (rows,))[1:3] if keep_tokens else (None, None)
        results += *buffers, ends, both, *or_empty(x, *batch)
    return results


def _experts_backward(
    grad: Tensor,
    x: Tensor | None,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    kept: list[Tensor],
    activation: list[float],
    transposed: bool,
    cast: str,
    wanted: list[bool],
    name: str,
    scale: float,
    after: Tensor | None,
) -> list[Tensor]:
    """Returns the gradients of those of `INPUTS` that are `wanted`."""
    engine, parts = engines[name], []
    for number, size in enumerate(_sizes(grad.shape[0], len(kept) // _KEPT)):
        sent, received, sizes, ends, both, tokens, scales = kept[number * _KEPT :][:_KEPT]
        plan = Plan(name, _SPEC, size, len(both), sent, received, sizes, BatchMeta(ends, ends))
        parts.append(Kept(plan, both, tokens, scales if cast else None))
    names = [name for name, asked in zip(INPUTS, wanted, strict=True) if asked]
    given = Weights(gate_up, down, gate_up_bias, down_bias), _options(activation, transposed, cast)
    label = tags.label(wanted[0] + 2 * wanted[1] + 4 * (x is not None), True)  # What is sent.
    with on_device(engine.device), torch.no_grad(), engine.labelled(label):
        found = backward(engine, grad, x, *given, parts, {*names}, scale)
    for part in parts:
        step_guard.after_backward(engine, part.plan)
    return [found[name] for name in names]


def _fake_experts_backward(grad: Tensor, x: Tensor | None, *rest: Any) -> list[Tensor]:
    weights, (wanted, name) = rest[:4], rest[8:10]
    of_weights = grad.new_empty(grad.shape[0], engines[name].config.top_k, dtype=torch.float32)
    likes = zip((grad, of_weights, *weights), wanted, strict=True)
    return [like.new_empty(like.shape) for like, asked in likes if asked]


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    (x, _, _, *weights), ctx.options = inputs[:7], inputs[7:10]
    keep_tokens, _, name, ctx.scale, _ = inputs[-5:]
    ctx.engine = engines[name]  # The graph keeps the engine alive.
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    again = ctx.needs_input_grad[3] and not keep_tokens
    ctx.save_for_backward(x if again else None, *weights, *output[1:])
    ctx.shape = x.shape


def _grads(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    needs, saved = ctx.needs_input_grad, ctx.saved_tensors
    grad = saved[1].new_zeros(ctx.shape) if grad is None else grad
    given = *saved[:5], [*saved[5:]], *ctx.options, [needs[0], *needs[2:7]]
    found = iter(order.in_backward(ctx, direct(experts_backward), grad, *given))
    return tuple(next(found) if asked else None for asked in needs)


experts_backward = operator("experts_backward", _experts_backward, _fake_experts_backward)
experts = differentiable("experts", run_experts, _fake_experts, _keep, _grads, shortcut=True)
