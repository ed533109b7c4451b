"""Tells PyTorch's `FlopCounterMode` of the matrix products within moe_comm's operators.

A rank's experts count T K rows, as many as it sends. Over all ranks that is what they compute, and
it needs no wait on the host.
"""

from collections.abc import Callable
from functools import cache
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from moe_comm.ops import experts, grouped_mm, quantised_mm, top_k  # noqa: F401
from moe_comm.ops.plans import engines
from moe_comm.ops.specs import experts_spec
from moe_comm.runtime.experts.backward import INPUTS
from moe_comm.runtime.experts.spec import Weights

# The products that each gradient takes, in units of that with an expert's `down`.
_FOR_GRADIENT = {"x": 2, "gate_up": 2, "down": 1}


def _down(tokens: Tensor, gate_up: Tensor, down: Tensor, spec: str, name: str) -> int:
    width = experts_spec(spec).width(Weights(gate_up, down))
    return 2 * tokens.numel() * engines[name].config.top_k * width


def _experts(*inputs: Any, out_val: object) -> int:
    given = signature(experts.run_experts).bind(*inputs).arguments
    return 3 * _down(*(given[name] for name in ("x", "gate_up", "down", "spec", "name")))


def _experts_backward(*inputs: Any, out_val: object) -> int:
    """Every gradient starts from the output's, times `down`."""
    (grad, _, gate_up, down), (wanted, spec, name, _, _) = inputs[:4], inputs[-5:]
    more = (_FOR_GRADIENT.get(of, 0) for of, asked in zip(INPUTS, wanted, strict=True) if asked)
    return (1 + sum(more)) * _down(grad, gate_up, down, spec, name)


def _product(x: Tensor, *_: object, out_val: Tensor) -> int:
    return 2 * x.numel() * out_val.shape[-1]


def _router(x: Tensor, weight: Tensor | None, *_: object, out_val: object) -> int:
    return 0 if weight is None else 2 * x.numel() * weight.shape[0]


_FORMULAS: dict[str, Callable[..., int]] = {
    "experts_forward": _experts,
    "experts_backward": _experts_backward,
    "top_k_forward": _router,
    **dict.fromkeys(("grouped_mm_forward", "grouped_weight_grad"), _product),
    "quantised_mm_forward": _product,
}


@cache
def register() -> None:
    """A mode knows the formulas from before it was made. The import would slow moe_comm's own."""
    from torch.utils.flop_counter import register_flop_formula

    for name, formula in _FORMULAS.items():
        register_flop_formula(getattr(torch.ops.moe_comm, name), get_raw=True)(formula)
