"""Two overrides for torchtitan, of which a run takes one.

`--override moe_comm.integrations.torchtitan.experts` replaces its SwiGLU experts with our operator.
`...torchtitan.dispatcher` replaces only the token dispatcher, and so serves any experts. Parameters
and checkpoints stay torchtitan's. Both take the dispatcher's options, as in `={"timeout": 600}`.
"""

from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import torch
import torch_remat as remat
from torch import Tensor, nn
from torchtitan.config import derive, override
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
from moe_comm.runtime.dispatch_spec import DispatchSpec
from moe_comm.runtime.experts.spec import Weights


class TokenDispatcher(BaseEPTokenDispatcher):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseEPTokenDispatcher.Config):
        options: dict[str, Any] = field(default_factory=dict)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._options: Any = config.options

    @torch.compiler.assume_constant_result
    def prepare(self, device: torch.device) -> bool:
        """At the first call, within which the mesh is known. The compiler runs it as it traces."""
        if not has_slots(self):
            attach_slots(self, self.ep_mesh, self.num_experts, device, self._options)
        return True

    def _operators(self, x: Tensor) -> Any:
        self.prepare(x.device)
        return slots_of(self).pool.operators(x, x.shape[-1], self.top_k, 1)

    def dispatch(
        self, x: Tensor, scores: Tensor, ids: Tensor, _: Tensor
    ) -> tuple[Tensor, Tensor, Plan]:
        remat.recompute_needs_tensor(x, scores, ids)
        batch = self._operators(x).dispatch(DispatchSpec(), x, ids, scores, None)
        return batch.tokens, batch.counts, batch.plan

    def combine(self, y: Tensor, plan: Plan, x: Tensor) -> Tensor:
        remat.recompute_needs_tensor(y)
        return self._operators(x).combine(y, plan)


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
        recompute = self.w13.remat_should_recompute("grouped_mm")
        run = remat.region(self._run, self.remat_region_name("moe_comm"), recompute=recompute)
        return run(x, scores, ids, local(self.w13.weight), local(self.w2.weight))

    def _run(self, x: Tensor, scores: Tensor, ids: Tensor, w13: Tensor, w2: Tensor) -> Tensor:
        sender: nn.Module = self.token_dispatcher
        self.token_dispatcher.prepare(x.device)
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
