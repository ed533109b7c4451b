"""Routers. Each maps `[..., hidden]` to `(topk_idx, topk_weights, probabilities)`, in float32.

With `return_logits=True`, the logits come fourth. Of experts with equal scores, the first wins.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from moe_comm import stored
from moe_comm.formats.config import MAX_EXPERTS
from moe_comm.formats.experts import Scoring
from moe_comm.ops.top_k import route
from moe_comm.utils import checks


class _Router(nn.Module):
    def __init__(self, hidden: int, num_experts: int, top_k: int, normalize: bool) -> None:
        super().__init__()
        experts = checks.integer("num_experts", num_experts, 1, MAX_EXPERTS)
        checks.choice("normalize", normalize, (False, True))
        self.top_k, self.normalize = checks.integer("top_k", top_k, 1, experts), normalize
        self.weight = nn.Parameter(torch.empty(experts, checks.integer("hidden", hidden, 1)))
        _Router.reset_parameters(self)

    def reset_parameters(self) -> None:
        bound = self.weight.shape[1] ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)

    def _route(
        self, x: Tensor, bias: Tensor | None, form: Scoring, return_logits: bool
    ) -> tuple[Tensor, ...]:
        weight, count = self.weight, 4 if return_logits else 3
        checks.tokens("x", x, hidden := weight.shape[1])
        if x.dim() == 2:
            return route(x, weight, bias, form)[:count]
        results = route(x.reshape(-1, hidden), weight, bias, form)[:count]
        return tuple(result.view(*x.shape[:-1], result.shape[1]) for result in results)


@stored.public
class SoftmaxRouter(_Router):
    """The `top_k` most probable experts. With `normalize`, their weights add up to 1."""

    def __init__(
        self, hidden: int, num_experts: int, top_k: int, *, normalize: bool = True
    ) -> None:
        super().__init__(hidden, num_experts, top_k, normalize)

    def forward(self, x: Tensor, *, return_logits: bool = False) -> tuple[Tensor, ...]:
        return self._route(x, None, Scoring(False, self.top_k, self.normalize), return_logits)


@stored.public
class SigmoidRouter(_Router):
    """DeepSeek-V3's router.

    Args:
        groups: Experts form this many consecutive groups.
        top_groups: A token keeps to this many, ranked by the sum of their two best scores.
        normalize: Whether a token's weights add up to 1, before `scale`.
        scale: Multiplies the weights.

    Attributes:
        bias: A buffer, `[num_experts]`. It is added to the scores for choosing experts, and not for
            their weights. `update_router_bias` adjusts it. It stays float32 when the
            module is cast to 16 bits.
    """

    bias: Tensor

    def __init__(
        self,
        hidden: int,
        num_experts: int,
        top_k: int,
        *,
        groups: int = 1,
        top_groups: int = 1,
        normalize: bool = True,
        scale: float = 1.0,
    ) -> None:
        super().__init__(hidden, num_experts, top_k, normalize)
        self.groups, self.scale = checks.integer("groups", groups, 1), float(scale)
        self.top_groups = checks.integer("top_groups", top_groups, 1, self.groups)
        if num_experts % groups or top_groups * (num_experts // groups) < top_k:
            raise ValueError(
                f"groups={groups} must divide num_experts={num_experts}, and top_groups="
                f"{top_groups} of them must hold top_k={top_k} experts. Change one."
            )
        self.register_buffer("bias", torch.zeros(num_experts, dtype=torch.float32))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moves `bias` with the module, but does not round it: its updates are small."""
        bias = self.bias
        super()._apply(fn, recurse)
        if self.bias.itemsize < 4:
            self.bias = bias.to(self.bias.device, torch.float32)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        if self.bias.itemsize < 4:  # With assign=True.
            self.bias = self.bias.float()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.bias.zero_()

    def forward(self, x: Tensor, *, return_logits: bool = False) -> tuple[Tensor, ...]:
        form = Scoring(True, self.top_k, self.normalize, self.scale, self.groups, self.top_groups)
        return self._route(x, self.bias, form, return_logits)
