"""Two overrides for torchtitan, of which a run takes one.

`--override moe_comm.integrations.torchtitan.experts` replaces its SwiGLU experts with our operator.
`...torchtitan.dispatcher` replaces only the token dispatcher, and so serves any experts. Parameters
and checkpoints stay torchtitan's. Both take the dispatcher's options, as in `={"timeout": 600}`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import torch
import torch_remat as remat
from torch import Tensor, nn
from torchtitan.config import derive, override
from torchtitan.distributed.spmd_types import spmd_sparse_mesh
from torchtitan.models.common.activation import SwiGLU
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe.moe import RoutedExperts
from torchtitan.models.common.moe.token_dispatcher import (
    BaseEPTokenDispatcher,
    LocalTokenDispatcher,
)

from moe_comm.formats.experts import Activation
from moe_comm.nn.balance.slots import attach_slots, has_slots, slots_of
from moe_comm.nn.routed import RoutedCall, RoutedOptions
from moe_comm.nn.sharding import local
from moe_comm.plan import Plan
from moe_comm.runtime.dispatch_spec import checked_spec
from moe_comm.runtime.experts.spec import Weights
from moe_comm.utils.device import refuse_in_capture


def _refuse_graphs(x: Tensor) -> None:
    if not torch.compiler.is_compiling():
        what = "this override, which waits for its row counts,"
        refuse_in_capture(x.device, what, "Set training.disable_accelerator_graphs.")


class TokenDispatcher(BaseEPTokenDispatcher):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseEPTokenDispatcher.Config):
        options: dict[str, Any] = field(default_factory=dict)
        pad_multiple: int | None = None  # From the dispatcher that quantised experts were given.

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._options: Any = config.options
        self._spec = checked_spec(align=config.pad_multiple or 1)

    @torch.compiler.assume_constant_result
    def prepare(self, device: torch.device) -> bool:
        """At the first call, within which the mesh is known. The compiler runs it as it traces."""
        if not has_slots(self):
            mesh = None if (sparse := spmd_sparse_mesh()) is None else sparse["ep"]
            attach_slots(self, mesh, self.num_experts, device, self._options)
        return True

    def recomputes(self) -> bool:
        """Whether the remat policy repeats the transfers. A combine needs its dispatch's plan."""
        return self.remat_should_recompute("dispatch") or self.remat_should_recompute("combine")

    def _operators(self, x: Tensor) -> Any:
        self.prepare(x.device)
        return slots_of(self).pool.operators(x, x.shape[-1], self.top_k, 1)

    def dispatch(
        self, x: Tensor, scores: Tensor, ids: Tensor, _: Tensor
    ) -> tuple[Tensor, Tensor, list[Plan]]:
        _refuse_graphs(x)
        plans: list[Plan] = []  # A region returns only tensors.
        name = self.remat_region_name("dispatch")
        run = remat.region(self._dispatch, name, recompute=self.recomputes())
        tokens, counts = run(x, scores, ids, plans.append)
        remat.recompute_needs_tensor(counts)
        return tokens, counts, plans

    def _dispatch(
        self, x: Tensor, scores: Tensor, ids: Tensor, keep: Callable[[Plan], None]
    ) -> tuple[Tensor, Tensor]:
        batch = self._operators(x).dispatch(self._spec, x, ids, scores, None)
        keep(batch.plan)
        counts, align = batch.counts, self._spec.align
        return batch.tokens, counts + -counts % align if align > 1 else counts

    def combine(self, y: Tensor, plans: list[Plan], x: Tensor) -> Tensor:
        def send(y: Tensor) -> Tensor:
            return self._operators(x).combine(y, plans[0])

        return remat.region(send, self.remat_region_name("combine"), recompute=self.recomputes())(y)


class FusedExperts(RoutedExperts):
    """Like torchtitan's own, it computes in bfloat16."""

    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):
        fp8_gemms: bool = False

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._options = RoutedOptions(fp8_gemms=config.fp8_gemms)

    @wraps(RoutedExperts.forward)  # Its shardings are given by the names of these arguments.
    def forward(self, x: Tensor, scores: Tensor, ids: Tensor, *_: Tensor, **__: object) -> Tensor:
        # It keeps no rows of the hidden size for each expert, so it follows the transfers' policy.
        recompute = self.token_dispatcher.recomputes()
        run = remat.region(self._run, self.remat_region_name("moe_comm"), recompute=recompute)
        return run(x, scores, ids, local(self.w13.weight), local(self.w2.weight))

    def _run(self, x: Tensor, scores: Tensor, ids: Tensor, w13: Tensor, w2: Tensor) -> Tensor:
        sender: nn.Module = self.token_dispatcher
        self.token_dispatcher.prepare(x.device)
        if slots_of(sender).sharding.ranks > 1:
            _refuse_graphs(x)
        tokens, pool, top_k = x.bfloat16(), slots_of(sender).pool, self.token_dispatcher.top_k
        given = pool, tokens, ids, scores, top_k, self._options
        call = RoutedCall(sender, *given, our_gemms=True, fused=True)
        return call.fused(tokens, Weights(w13.flatten(1, 2), w2), Activation(), False).type_as(x)


@override(target=LocalTokenDispatcher.Config, description="moe_comm's dispatch and combine")
def dispatcher(config: LocalTokenDispatcher.Config, **options: Any) -> TokenDispatcher.Config:
    return derive(config, TokenDispatcher.Config, options=options)


@override(target=RoutedExperts.Config, description="moe_comm's routed experts", exact=True)
def experts(
    config: RoutedExperts.Config, fp8_gemms: bool = False, **options: Any
) -> FusedExperts.Config:
    parts = config.w13, config.w2, config.activation_fn, config.output_postprocess
    expected = GroupedLinear.Config, GroupedLinear.Config, SwiGLU.Config, type(None)
    for part, kind in zip(parts, expected, strict=True):
        if type(part) is not kind:
            raise ValueError(
                f"these routed experts have a {type(part).__qualname__}, and moe_comm's operator "
                f"runs plain SwiGLU experts. Use --override {__name__}.dispatcher."
            )
    sender = derive(config.token_dispatcher, TokenDispatcher.Config, options=options)
    return derive(config, FusedExperts.Config, token_dispatcher=sender, fp8_gemms=fp8_gemms)
