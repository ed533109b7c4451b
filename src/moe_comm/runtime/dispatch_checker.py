"""Makes `DispatchArgs`, and remembers the calls that have passed their checks."""

from typing import Any

import torch
from torch import Tensor

from moe_comm.runtime.dispatch_args import DispatchArgs
from moe_comm.runtime.dispatch_spec import DispatchSpec
from moe_comm.runtime.quant_args import checked_global_scale
from moe_comm.runtime.zero_copy import require_outside
from moe_comm.transports.context import RankContext
from moe_comm.utils import checks, private_api
from moe_comm.utils.symbolic import describe

_MOST_REMEMBERED = 1024


def _signature(tensor: Tensor, tokens: int) -> tuple[object, ...]:
    """All that the checks of a dispatch look at in one of its inputs."""
    rows, width = tensor.shape
    return (
        type(tensor), tensor.device, tensor.dtype, tensor.requires_grad, tensor.is_neg(), width,
        rows == tokens, tensor.data_ptr() % 16, tensor.is_contiguous() or describe(tensor),
    )  # fmt: skip


def _detached(value: Any) -> Any:
    return value.detach() if type(value) is Tensor and value.requires_grad else value


class DispatchChecker:
    """To save host time, a call copies the arguments of an earlier one that differed only in its
    addresses and, if it is small, its number of tokens."""

    def __init__(self, context: RankContext, region: Tensor) -> None:
        self._context, self._region = context, region
        self._passed = dict[object, dict[str, object]]()
        self._small, self._tiny = context.config.most_direct_tokens, context.ll_tokens

    def check(
        self, spec: DispatchSpec, x: Any, topk_idx: Any = None, topk_weights: Any = None,
        capacity: Any = None, plan: Any = None, out: Any = None, global_scale: Any = None,
    ) -> DispatchArgs:  # fmt: skip
        key = None
        if private_api.in_a_transform():
            checks.untransformed(x=x, topk_weights=topk_weights)
        if not torch.is_grad_enabled():  # As the checks would, which a copy leaves out.
            x, topk_weights = _detached(x), _detached(topk_weights)
        try:
            if plan is out is None and (capacity is None or type(capacity) is int):
                tokens = x.shape[0]
                weights = topk_weights is None or _signature(topk_weights, tokens)
                inputs = _signature(x, tokens), _signature(topk_idx, tokens), weights
                size = tokens if tokens > self._small else -(tokens > self._tiny)
                key = spec, inputs, size, capacity, global_scale is None
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            pass  # The checks will say what is wrong.
        if passed := self._passed.get(key):
            args = object.__new__(DispatchArgs)
            args.__dict__ = passed.copy()
            args.x, args.ids, args.weights, args.num_tokens = x, topk_idx, topk_weights, tokens
            if args.syncs:
                args.new = args.send_shapes()
            if spec.first_row is not None:
                require_outside(x, self._region)
            if global_scale is not None:
                args.global_scale = checked_global_scale(global_scale, args.wire.cast, x.device)
            return args
        args = DispatchArgs(
            self._context, self._region, spec, x, topk_idx, topk_weights, capacity, plan, out,
            global_scale,
        )  # fmt: skip
        if key and args.x is x and args.ids is topk_idx and args.weights is topk_weights:
            if len(self._passed) == _MOST_REMEMBERED:
                self._passed.clear()
            self._passed[key] = vars(args) | dict.fromkeys(("x", "ids", "weights", "global_scale"))
        return args
