"""One forward pass through a module's routed experts, for `MoELayer` and `parallelize` alike."""

from collections.abc import Callable
from functools import partial
from operator import index
from typing import NamedTuple

import torch
from torch import Tensor, nn

from moe_comm.formats.experts import Activation
from moe_comm.fp8_format import Cast
from moe_comm.nn.balance.slots import slots_of
from moe_comm.nn.pool import Pool
from moe_comm.nn.streams import Branch
from moe_comm.ops import Operators, order
from moe_comm.ops.calls import are_tensors
from moe_comm.ops.define import direct, is_seen, needs_grad
from moe_comm.ops.experts import experts, run_experts
from moe_comm.ops.plans import engines
from moe_comm.ops.specs import experts_key
from moe_comm.plan import Batch, Layout
from moe_comm.quantization import dequantize_fp8
from moe_comm.runtime.dispatch_spec import DispatchSpec
from moe_comm.runtime.experts.alone import is_alone
from moe_comm.runtime.experts.batch import most_padded_tokens
from moe_comm.runtime.experts.spec import ExpertsSpec, Weights
from moe_comm.utils import checks, private_api


@torch.compiler.assume_constant_result
def _most_padded(name: str) -> int:
    return most_padded_tokens(engines[name].config)


def _split(tensor: Tensor, parts: int) -> list[Tensor]:
    """A tensor's rows, by micro-batch."""
    half = tensor.shape[0] // 2
    return [tensor] if parts == 1 else [tensor[:half], tensor[half:]]


class RoutedOptions(NamedTuple):
    """`MoELayer` describes these. The first two are `fp8`, as in `DispatchSpec`."""

    cast: Cast | None = None
    column_major: bool = False
    capacity: int | None = None
    micro_batches: int = 1
    redispatch: bool = False
    fp8_gemms: bool = False


def _cast(options: RoutedOptions, scales: Tensor | None) -> Cast | None:
    """That of the tokens, for weights with these scales. A GEMM in FP8 takes float32 scales."""
    if scales is None:
        return "pow2" if options.fp8_gemms else options.cast
    if scales.itemsize == 1:
        return options.cast
    return "pow2" if options.cast in ("pow2", "ue8m0") else "float32"


class RoutedCall:
    """Making it counts the ids, and turns them into slots. One of its two routes then ends it.

    Args:
        module: The one that holds the experts.
        pool: The layer's dispatchers. Layers with other options may share that module.
        x: `[T, hidden]`, in the dtype to compute in.
        our_gemms: Whether moe_comm's GEMMs compute the experts.
        fused: Whether `fused` will end it, and not `with_callback`.

    Attributes:
        slot_weights: Gives the rows of a parameter for this rank's slots, replicas included.
    """

    def __init__(
        self,
        module: nn.Module,
        pool: Pool,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        top_k: int,
        options: RoutedOptions,
        *,
        our_gemms: bool,
        fused: bool,
    ) -> None:
        if not torch.compiler.is_compiling() and private_api.in_a_transform():
            checks.untransformed(x=x, topk_weights=topk_weights, **dict(module.named_parameters()))
        self._slots, self._pool, self._top_k, self._options = slots_of(module), pool, top_k, options
        self._topk_weights, self._calls = topk_weights, self._operators(x)
        self._capacity = options.capacity and options.capacity * options.micro_batches
        waits = self._capacity is None
        alone = fused and is_alone(self._slots.sharding.ranks, x.shape[0] * top_k, self._capacity)
        self._ids, self._reports_faults, self.slot_weights, self._counters = self._slots.route(
            module, self._calls.name, topk_idx, topk_weights, waits, our_gemms, alone
        )

    def _operators(self, x: Tensor) -> Operators:
        # Unlike `int`, `index` makes a size a constant under `torch.compile(dynamic=True)`.
        return self._pool.operators(x, index(x.shape[-1]), self._top_k, self._slots.divisor)

    def fused(
        self, x: Tensor, weights: Weights, activation: Activation, transposed: bool
    ) -> Tensor:
        """Dispatches, runs gated experts, and combines, in one operator on the whole batch."""
        options, ids, topk_weights = self._options, self._ids, self._topk_weights
        # FSDP2 may have cast the tokens on their way into the experts.
        calls = self._calls if x.dtype == self._calls.dtype else self._operators(x)
        if topk_weights is None:
            topk_weights = torch.ones_like(ids, dtype=torch.float32)
        if not (torch.compiler.is_compiling() or are_tensors(x, ids, topk_weights)):
            with torch.no_grad():
                engines[calls.name].dispatch_args(DispatchSpec(), x, ids, topk_weights)
        gate_up, down, *_, scales = weights
        if scales is None:
            gate_up, down = gate_up.to(x.dtype), down.to(x.dtype)
        gate_up_bias, down_bias = (
            None if bias is None else bias.to(x.dtype).contiguous()
            for bias in (weights.gate_up_bias, weights.down_bias)
        )
        choice, later = self.slot_weights.choice, self.slot_weights.later
        spec = ExpertsSpec(
            activation=activation,
            transposed=transposed and scales is None,
            cast=_cast(options, scales),
            keeps=needs_grad(x, topk_weights, gate_up, down, gate_up_bias, down_bias),
            keeps_tokens=needs_grad(gate_up) and not options.redispatch,
            reports_faults=self._reports_faults,
            experts=0 if choice is None else choice.experts,
            redundant=0 if choice is None else choice.redundant,
            fp8_gemms=options.fp8_gemms and scales is None,
        )
        words, known = (None, None) if choice is None else choice[:2]
        run = direct(experts) if spec.keeps or is_seen() else run_experts
        out = run(
            x, ids, topk_weights, gate_up, down, gate_up_bias, down_bias, *weights[4:],
            words, known, later, self._counters, self._capacity, experts_key(spec), calls.name,
            calls.scale, order.begin(x, calls.alone),
        )[0]  # fmt: skip
        order.end(out, calls.alone)
        return self.slot_weights.finish(out)

    def with_callback(
        self,
        x: Tensor,
        compute: Callable[[Tensor, Batch], Tensor],
        layout: Layout = "expert",
        dequantize: bool = True,
        pad: bool = False,
    ) -> Tensor:
        """Dispatches, calls `compute(rows, batch)` on each micro-batch, and combines.

        With `pad` a batch may have spare rows, if that saves a wait on the host.
        """
        options, calls = self._options, self._calls
        cut = partial(_split, parts=options.micro_batches)
        parts = [*zip(cut(x), cut(self._ids), cut(self._topk_weights), strict=True)]
        branches, computed, sums = [Branch(n, *part) for n, part in enumerate(parts)], [], []
        for number, (branch, part) in enumerate(zip(branches, parts, strict=True)):
            spec = DispatchSpec(
                layout,
                cast=options.cast,
                column_major=options.column_major,
                zero_fill=torch.is_grad_enabled(),
                # An error between the halves would leave the caller no call to repeat.
                reports_faults=self._reports_faults and not number,
            )
            capacity = options.capacity
            if pad and capacity is None and part[0].shape[0] <= _most_padded(calls.name):
                capacity = part[0].shape[0] * self._top_k
            with branch.scope():
                batch = calls.dispatch(spec, *part, capacity)
                rows = batch.tokens
                if dequantize and batch.scales is not None:
                    rows = dequantize_fp8(rows, batch.scales, x.dtype, source=batch.source)
                computed.append((compute(rows, batch), batch.plan))
        for branch, (y, plan) in zip(branches, computed, strict=True):
            with branch.scope():
                out = calls.combine(y, plan)
            sums.append(branch.join(out))
        return self.slot_weights.finish(sums[0] if len(sums) == 1 else torch.cat(sums))
