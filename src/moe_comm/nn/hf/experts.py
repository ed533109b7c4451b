"""The forward pass of a Transformers experts module that holds only this rank's experts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import index
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from moe_comm import stored
from moe_comm.nn import pickling
from moe_comm.nn.balance.replicas import SlotWeights
from moe_comm.nn.balance.slots import Slots
from moe_comm.nn.hf import private_api
from moe_comm.nn.hf.padding import Padding
from moe_comm.nn.pool import compute_dtype
from moe_comm.nn.quantised import MATRICES, has_adapters, operator_weights, project, weight_of
from moe_comm.nn.routed import RoutedCall, RoutedOptions
from moe_comm.nn.sharding import scale_gradient, with_all_gradients
from moe_comm.plan import Batch, Layout
from moe_comm.runtime.dispatch_spec import cast_options

_INSTALLED = "_moe_comm_installed"


def projections(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


@stored.private
@dataclass(eq=False)
class ParallelForward:
    """Takes the place of `module.forward`.

    Attributes:
        own: Whether the module's own implementation does the arithmetic, in place of our GEMM.
        config: What that implementation sees as the module's config, if not the model's.
        turn: Set during `generate`. It takes the tokens and ids, and says whether to go on.
        redispatch, fp8_gemms: As for `MoELayer`.
        padding: That of the model around the module.
    """

    module: Any
    slots: Slots
    fp8: bool
    own: bool
    config: Any = None
    turn: Callable[[Tensor, Tensor], bool] | None = None
    redispatch: bool = False
    padding: Padding | None = None
    fp8_gemms: bool = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The process that loads a pickle may never call `parallelize`."""
        from moe_comm.nn.hf import libraries  # Which imports this module.

        vars(self).update(state)
        pickling.allow(self.module)
        libraries.install()

    def install(self) -> None:
        """The compiler knows a method by its function, so like blocks then share one graph."""
        vars(self.module).update({_INSTALLED: self, "forward": self.__call__})

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x = hidden_states.to(compute_dtype(hidden_states))
        if self.turn is not None and not self.turn(x, top_k_index):
            return hidden_states
        if self.padding is not None:
            top_k_index = self.padding.leave_out(top_k_index)
        options = RoutedOptions(
            *cast_options(self.fp8), redispatch=self.redispatch, fp8_gemms=self.fp8_gemms
        )
        module, top_k = self.module, index(top_k_index.shape[-1])
        activation = None if self.own else private_api.known_activation(module)
        fused = activation is not None and not has_adapters(module)
        given = self.slots.pool, x, top_k_index, top_k_weights, top_k, options
        call = RoutedCall(module, *given, our_gemms=not self.own, fused=fused)
        held = call.slot_weights
        if fused:
            assert activation is not None
            biases = [self._weight(held, f"{name}_bias") for name in MATRICES if module.has_bias]
            weights = operator_weights(module, held, *biases)
            out = call.fused(x, weights, activation, self.module.is_transposed)
            return out.to(hidden_states.dtype)

        def compute(rows: Tensor, batch: Batch) -> Tensor:
            if self.own:
                return self._own(rows, batch, held, top_k_weights.dtype).to(x.dtype)
            return self._grouped(rows, batch, held).to(x.dtype)

        layout: Layout = "rank" if self.own and self._skips_unknown_ids() else "expert"
        return call.with_callback(x, compute, layout).to(hidden_states.dtype)

    def _skips_unknown_ids(self) -> bool:
        """The eager implementation is each architecture's own, and not all of those do."""
        config = self.config or getattr(self.module, "config", None)
        return config is None or private_api.implementation_of(config) not in (None, "eager")

    def _weight(self, held: SlotWeights, name: str) -> Tensor:
        return held.weight(self.module, name, weight_of(self.module, name))

    def _grouped(self, rows: Tensor, batch: Batch, held: SlotWeights) -> Tensor:
        assert batch.offsets is not None
        module, dtype, ends = self.module, rows.dtype, batch.offsets[: held.size]
        has_norm = getattr(module, "has_post_expert_norm", False)
        ids: Any = _ids_of_rows(batch) if module.has_bias or has_norm else None

        def linear(name: str, x: Tensor) -> Tensor:
            out = project(module, held, name, x.to(dtype), ends, module.is_transposed)
            if not module.has_bias:
                return out
            biases = self._weight(held, f"{name}_bias").to(dtype)
            return out + nn.functional.embedding(ids, biases)

        first, second = projections(module)
        activation = private_api.gate_of(module) if module.has_gate else module.act_fn
        y = linear(second, activation(linear(first, rows)))
        return self._norm(held, y, ids) if has_norm else y

    def _norm(self, held: SlotWeights, y: Tensor, local_ids: Tensor) -> Tensor:
        """Every rank has this norm whole, so data parallelism will average its gradient."""
        # Rows of other ranks' experts have the id past the last.
        ranks, ids = (
            self.slots.divisor,
            nn.functional.pad(held.experts(y.device), (0, 1))[local_ids],
        )
        normed = private_api.post_norm_of(self.module)(scale_gradient(y, 1 / ranks), ids)
        return scale_gradient(normed, ranks)

    def _own(
        self, rows: Tensor, batch: Batch, held: SlotWeights, weights_dtype: torch.dtype
    ) -> Tensor:
        """Runs the module's own `forward` on a copy that has this rank's experts as plain tensors.

        In the rank layout, another rank's expert is the id past the last, as in Transformers' own
        expert parallelism. In the expert layout, each row is a token with one expert.
        """
        module, size = self.module, held.size
        tensors = {name: self._weight(held, name) for name in _parameter_names(module)}
        for name, value in module.named_buffers(recurse=False):
            if value.shape[:1] == (self.slots.sharding.experts,):
                tensors[name] = held.rows(value)
        # Kernels may not take an empty batch. One that may be empty gets a row for no expert.
        pad = size > 0 and batch.topk_idx is not None and _depends_on_data(rows.shape[0])
        if not (pad or (size and rows.shape[0])):  # The gradients must be there all the same.
            for name, child in module.named_children():
                tensors.update(child.named_parameters(name))
            return with_all_gradients(lambda _: rows, tensors)
        kind: Any = type_before_parametrizations(module)
        part: Any = object.__new__(kind)
        vars(part).update({**vars(module), **tensors, "num_experts": size})
        if self.config is not None:
            part.config = self.config
        private_api.set_expert_parallel(part, partial(self._norm, held))
        if batch.topk_idx is None or batch.topk_weights is None:
            ids, weights = _ids_of_rows(batch)[:, None], rows.new_ones(rows.shape[0], 1)
        else:
            ids, weights = torch.where(batch.topk_idx < 0, size, batch.topk_idx), batch.topk_weights
        if pad:
            fills = (rows, 0), (ids, size), (weights, 0)
            rows, ids, weights = (nn.functional.pad(t, (0, 0, 0, 1), value=v) for t, v in fills)
        y = kind.forward(part, rows, ids, weights.to(weights_dtype))
        return y[:-1] if pad else y


def _depends_on_data(size: int) -> bool:
    """Whether the compiler is tracing, and cannot tell whether this size is zero."""
    if not torch.compiler.is_compiling():
        return False
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # Its import takes a second.

    return not (guard_or_false(size == 0) or guard_or_false(size != 0))


def forward_of(module: nn.Module) -> ParallelForward | None:
    """The one that is installed in a module. In formats 1 and 2 it is the module's `forward`."""
    forward = vars(module).get(_INSTALLED) or vars(module).get("forward")
    return forward if isinstance(forward, ParallelForward) else None


def _ids_of_rows(batch: Batch) -> Tensor:
    """The local expert of each row in the expert layout."""
    assert batch.offsets is not None
    numbers = torch.arange(batch.tokens.shape[0], dtype=torch.int32, device=batch.tokens.device)
    return torch.bucketize(numbers, batch.offsets, right=True)


def _parameter_names(module: Any) -> list[str]:
    """On one rank, PEFT applies LoRA as a parametrization."""
    names = [name for name, _ in module.named_parameters(recurse=False)]
    return [*names, *getattr(module, "parametrizations", ())]


@stored.private
def _routed_mxfp4(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """The `forward` of GPT-OSS's block in pickles whose experts run on Transformers' kernel."""
    tokens = hidden_states.reshape(-1, hidden_states.shape[-1])
    logits, weights, ids = block.router(tokens)
    return block.experts(tokens, ids, weights).view_as(hidden_states), logits
