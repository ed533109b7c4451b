"""What pre-training adds to a router: auxiliary losses, and a limit on each expert's tokens."""

from functools import cache
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.module_tracker import ModuleTracker

from moe_comm.nn.sharding import pickled_group
from moe_comm.ops import order
from moe_comm.ops.define import operator
from moe_comm.runtime import validate
from moe_comm.utils import private_api

_batches: "WeakSet[GlobalBatch]" = WeakSet()
_groups: dict[str, "dist.ProcessGroup | None"] = {}
_tracker = ModuleTracker()


def _counts(ids: Tensor, experts: int) -> Tensor:
    chosen = ids.flatten().long()
    return chosen.new_zeros(experts).index_add(0, chosen.clamp(min=0), (chosen >= 0).long())


def _loss(counts: Tensor, probabilities: Tensor, tokens: Any) -> Tensor:
    shares = (counts.double() / counts.sum().clamp(min=1)).to(probabilities.dtype)
    return probabilities.shape[1] * (shares * probabilities.sum(0)).sum() / tokens


def balance_loss(ids: Tensor, probabilities: Tensor) -> Tensor:
    """E times the sum, over experts, of their share of the ids times their mean probability.

    It is 1 when this rank's tokens are spread evenly, and 0 when it has none.
    """
    counts = _counts(ids, probabilities.shape[1])
    return _loss(counts, probabilities, torch.sym_max(ids.shape[0], 1))


def z_loss(logits: Tensor) -> Tensor:
    """The mean square of the tokens' log-sum-exp, or 0 with no tokens."""
    return logits.float().logsumexp(1).square().sum() / torch.sym_max(logits.shape[0], 1)


def within_capacity(ids: Tensor, weights: Tensor, experts: int, factor: float) -> Tensor:
    """Marks each expert's ids of most weight, up to `factor` times an even share, rounded up."""
    by_weight = weights.detach().flatten().argsort(descending=True, stable=True)
    ordered, by_expert = ids.flatten()[by_weight].sort(stable=True)
    place = torch.arange(ids.numel(), device=ids.device) - torch.searchsorted(ordered, ordered)
    fits = (place * experts).double() < ids.numel() * factor
    return torch.zeros_like(fits).scatter(0, by_weight[by_expert], fits).view(ids.shape)


def _pooled(own: Tensor, earlier: Tensor | None, group: str, after: Tensor | None) -> Tensor:
    """Sums the ranks' counts, which end in the tokens'. A recomputed pass is in `earlier` already.

    No traced code reads `earlier`, so the compiler is not told that it changes.
    """
    total = own.clone()
    if group:
        dist.all_reduce(total, group=_groups[group])
    if earlier is not None:
        total[:-1] = earlier if _tracker.is_bw else earlier.add_(total[:-1])
    return total


_pool = operator("pool_counts", _pooled, lambda own, *_: torch.empty_like(own))


@cache
def _end_batches_at_steps() -> None:
    def end(*_: Any) -> None:
        for batch in _batches:
            batch.earlier.zero_()

    register_optimizer_step_post_hook(end)


class GlobalBatch:
    """The ids of all ranks of a group, in all micro-batches since the last optimizer step."""

    def __init__(self, group: "dist.ProcessGroup | None", experts: int) -> None:
        self._ranks = 1 if group is None else group.size()
        self._name = "" if self._ranks == 1 else f"group {id(group)}"
        _groups[self._name] = group
        self._start(experts, validate.device(None))
        _batches.add(self)
        _end_batches_at_steps()

    def _start(self, experts: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.earlier = torch.zeros(experts, dtype=torch.int64, device=device)
        private_api.mark_static(self.earlier)

    def __reduce__(self) -> tuple[Any, ...]:
        return GlobalBatch, (pickled_group(_groups[self._name]), len(self.earlier))

    def __deepcopy__(self, memo: object) -> "GlobalBatch":
        return GlobalBatch(_groups[self._name], len(self.earlier))

    def balance_loss(self, ids: Tensor, probabilities: Tensor, training: bool) -> Tensor:
        """Collective. The mean of the ranks' results is `balance_loss` of all of their tokens."""
        if self.earlier.device != ids.device:
            self._start(len(self.earlier), ids.device)
        own = F.pad(_counts(ids, probabilities.shape[1]), (0, 1))
        own[-1] += ids.shape[0]
        alone, earlier = self._ranks == 1, self.earlier if training else None
        total = _pool(own, earlier, self._name, order.begin(own, alone))
        order.end(total, alone)
        return _loss(total[:-1], probabilities, total[-1].clamp(min=1) / self._ranks)
