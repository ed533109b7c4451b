"""The backward pass: the order of its transfers and of `ExpertStages`."""

from torch import Tensor

from moe_comm.runtime.combine_args import CombineMode
from moe_comm.runtime.dispatch_spec import DispatchSpec
from moe_comm.runtime.engine import Engine
from moe_comm.runtime.experts.calls import Calls, Sums, split
from moe_comm.runtime.experts.forward import Kept, dequantize, take_tokens
from moe_comm.runtime.experts.gemm import ExpertGemm
from moe_comm.runtime.experts.spec import ExpertsSpec, Weights
from moe_comm.runtime.experts.stages import ExpertArgs

INPUTS = "x", "topk_weights", *Weights._fields  # Those that have a gradient.

_GRADIENT = DispatchSpec(reports_faults=False)


def _is_kept_once(kept: Kept) -> bool:
    return kept.tokens is not None and len(kept.tokens) != kept.plan.rows


def _stages(kept: Kept, spec: ExpertsSpec, wanted: set[str]) -> tuple[str, ...]:
    needed = {
        "grad_activation": True,
        "grad_down": "down" in wanted,
        "grad_tokens": "x" in wanted,
        "expand": "gate_up" in wanted and _is_kept_once(kept),
        "dequantize": "gate_up" in wanted and spec.cast is not None,
        "grad_gate_up": "gate_up" in wanted,
    }
    return tuple(name for name, runs in needed.items() if runs)


def _restore_tokens(args: ExpertArgs, kept: Kept) -> None:
    assert kept.tokens is not None
    if _is_kept_once(kept):
        args.kept, args.kept_scales, args.kept_rows = kept.tokens, kept.scales, len(kept.tokens)
        args.new_tensors(*("tokens",) if kept.scales is None else ("arrived", "arrived_scales"))
        args.play_rounds("expand")
    else:
        take_tokens(args, kept.tokens, kept.scales)


def _weight_grad(batches: list[ExpertArgs], name: str) -> Tensor:
    """Runs the stage of this name over all micro-batches, and returns the tensor of this name."""
    first, *others = batches
    first.new_tensors(name)
    first.others = tuple(others)
    first.play(name)
    first.others = ()
    return getattr(first, name)


def _bias_grad(
    gemm: ExpertGemm, batches: list[ExpertArgs], factors: list[Tensor], grads: list[Tensor]
) -> Tensor:
    """For each expert, the sum of its rows of `grads`, each times its factor."""
    out = grads[0].new_empty(batches[0].experts, 1, grads[0].shape[1])
    columns = [factor.to(out.dtype)[:, None] for factor in factors]
    if len(out):
        gemm.weight_grad(tuple(zip(columns, grads, [b.ends() for b in batches], strict=True)), out)
    return out.squeeze(1)


def backward(
    engine: Engine,
    grad: Tensor,
    x: Tensor | None,
    weights: Weights,
    spec: ExpertsSpec,
    kept: list[Kept],
    wanted: set[str],
    scale: float,
) -> dict[str, Tensor]:
    """Returns the `wanted` gradients of `INPUTS`. Those of the experts are multiplied by `scale`.

    `x` is given if it has to be dispatched again. With two micro-batches or a limit on SMs, all
    communication but the first dispatch runs beside GEMMs.
    """
    count, found = len(kept), {}
    calls = Calls(engine, count > 1 or engine.context.limits.sm_limited)
    early = calls.overlap and (count > 1 or x is not None)  # Else only the last GEMM has company.
    shares_gpu = early, calls.overlap
    batches = [
        ExpertArgs(engine, part.plan, weights, spec, _stages(part, spec, wanted), shares_gpu, scale)
        for part in kept
    ]
    pairs = zip(split(grad, count), batches, strict=True)
    arrivals = [calls.dispatch(_GRADIENT, part, plan=args.plan) for part, args in pairs]
    for args, part in zip(batches, kept, strict=True):
        args.grad_y, args.pre_activation = arrivals.pop(0)().tokens, part.pre_activation
        args.new_tensors(
            "row_weights", "places", "grad_weights", "activated", "grad_pre_activation"
        )
        if weights.down_bias is not None:
            args.new_tensors("bias_dots")
        args.play("grad_activation")
    if "down" in wanted:
        found["down"] = _weight_grad(batches, "grad_down")
    if "down_bias" in wanted:
        factors = [scale * args.row_weights for args in batches]
        grads = [args.grad_y for args in batches]
        found["down_bias"] = _bias_grad(batches[0].gemm, batches, factors, grads)
        del grads
    for args in batches:
        args.grad_y = args.activated = None

    if x is not None:
        again = DispatchSpec(cast=spec.cast, reports_faults=False)
        pairs = zip(split(x, count), batches, strict=True)
        arrivals = [calls.dispatch(again, part, plan=args.plan) for part, args in pairs]
    modes = {
        "topk_weights": CombineMode(any_width=True, per_token=True),
        "x": CombineMode(weighted=False, scale=1 / scale),
    }
    sums = {name: Sums(calls, len(grad), count, modes[name]) for name in modes if name in wanted}
    for args in batches:
        if "topk_weights" in sums:
            sums["topk_weights"].add(args.grad_weights, args.plan)
        if "x" in sums:
            args.new_tensors("grad_tokens")
            args.play("grad_tokens")
            sums["x"].add(args.grad_tokens, args.plan)
            args.grad_tokens = None
    if "gate_up" in wanted:
        for args, part in zip(batches, kept, strict=True):
            if x is None:
                _restore_tokens(args, part)
            else:
                batch = arrivals.pop(0)()
                take_tokens(args, batch.tokens, batch.scales)
            dequantize(args)
        found["gate_up"] = _weight_grad(batches, "grad_gate_up")
    if "gate_up_bias" in wanted:
        grads = [args.grad_pre_activation for args in batches]
        ones = [part.new_ones(len(part)) for part in grads]
        found["gate_up_bias"] = _bias_grad(batches[0].last_gemm, batches, ones, grads)
    return found | {name: total.result() for name, total in sums.items()}
