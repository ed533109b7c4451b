"""The backward pass, which does not need the experts' output.

With g a row of the dispatched gradient, a its activation and w its router's weight, the row's part
of the loss is g · w (a D), where D is the down projection. That equals w (g Dᵀ) · a. So g Dᵀ, which
is needed anyway and is only as wide as an expert, gives the gradients of both w and a.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_comm.formats.experts import RowWeights
from moe_comm.runtime.combine_args import CombineMode
from moe_comm.runtime.engine import Engine
from moe_comm.runtime.experts.calls import Calls, Sums, split
from moe_comm.runtime.experts.forward import Kept, Options, Weights, rows_of
from moe_comm.runtime.experts.gemm import Rows, outer
from moe_comm.utils.device import DeviceLimits

INPUTS = "x", "topk_weights", *Weights._fields  # Those that have a gradient.


class _Narrow(NamedTuple):
    """One micro-batch, after the activation's backward pass. The gradients are scaled."""

    routing: RowWeights
    weighted: Tensor  # The activation times the router's weights.
    of_both: Tensor


def _narrow(
    engine: Engine,
    rows: Rows,
    grads: Tensor,
    kept: Kept,
    weights: Weights,
    options: Options,
    scale: float,
) -> _Narrow:
    routing, bias = engine.row_weights(kept.plan), weights.down_bias
    inner, of_both = (
        rows.product(grads, options.matrices(weights)[1].mT),
        torch.empty_like(kept.both),
    )
    more = None if bias is None else rows.product(grads, bias[:, :, None], dtype=torch.float32)
    if rows.ends.shape[0]:
        given = kept.both, inner, of_both, routing, more, rows.ends, scale, options.activation
        engine.context.kernels.activate_backward(*given, DeviceLimits.of(engine.device))
    return _Narrow(routing, inner, of_both)


def backward(
    engine: Engine,
    grad: Tensor,
    x: Tensor | None,
    weights: Weights,
    options: Options,
    kept: list[Kept],
    wanted: set[str],
    scale: float,
) -> dict[str, Tensor]:
    """The `wanted` gradients of `INPUTS`. Those of the experts are multiplied by `scale`.

    `x` is given if it has to be dispatched again. With two micro-batches or a limit on SMs, all
    communication but the first dispatch runs beside GEMMs.
    """
    count, plans, found = len(kept), [part.plan for part in kept], {}
    calls = Calls(engine, count > 1 or engine.context.limits.sm_limited)
    early = calls.overlap and (count > 1 or x is not None)  # Else only the last GEMM has company.
    batches = [rows_of(engine, plan, weights, early) for plan in plans]

    def of_matrix(inputs: list[Tensor], outputs: list[Tensor]) -> Tensor:
        return outer(batches, *((inputs, outputs) if options.transposed else (outputs, inputs)))

    def of_bias(factors: list[Tensor], outputs: list[Tensor]) -> Tensor:
        return outer(batches, [f.to(grad.dtype)[:, None] for f in factors], outputs).squeeze(1)

    pairs = zip(split(grad, count), plans, strict=True)
    arrivals, grads, narrows = [calls.dispatch(part, plan=plan) for part, plan in pairs], [], []
    for rows, part in zip(batches, kept, strict=True):
        grads.append(arrivals.pop(0)().tokens)
        narrows.append(_narrow(engine, rows, grads[-1], part, weights, options, scale))
    routings, weighted, of_both = map(list, zip(*narrows, strict=True))
    if "down" in wanted:
        found["down"] = of_matrix(weighted, grads)
    if "down_bias" in wanted:
        found["down_bias"] = of_bias([scale * routing.weights for routing in routings], grads)
    del grads, narrows, weighted

    if x is not None:
        pairs = zip(split(x, count), plans, strict=True)
        arrivals = [calls.dispatch(part, plan=plan, fp8=options.fp8) for part, plan in pairs]
    modes = {
        "topk_weights": CombineMode(any_width=True, per_token=True),
        "x": CombineMode(weighted=False, scale=1 / scale),
    }
    sums = {name: Sums(calls, len(grad), count, modes[name]) for name in modes if name in wanted}
    for rows, plan, routing, part in zip(batches, plans, routings, of_both, strict=True):
        if "topk_weights" in sums:
            sums["topk_weights"].add(routing.grads, plan)
        if "x" in sums:
            sums["x"].add(rows.product(part, options.matrices(weights)[0].mT), plan)
    batches = [rows._replace(shares_gpu=calls.overlap) for rows in batches]
    if "gate_up" in wanted:
        arrived = kept if x is None else [arrival() for arrival in arrivals]
        tokens = [calls.in_full_precision(part.tokens, part.scales) for part in arrived]
        found["gate_up"] = of_matrix(tokens, of_both)
    if "gate_up_bias" in wanted:
        found["gate_up_bias"] = of_bias([part.new_ones(len(part)) for part in of_both], of_both)
    return found | {name: total.result() for name, total in sums.items()}
