"""What pre-training adds to a router: auxiliary losses, and a limit on each expert's tokens."""

from functools import cache, partial
from typing import NamedTuple
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.module_tracker import ModuleTracker

from moe_comm import stored
from moe_comm.errors import MoECommError
from moe_comm.nn.sharding import pickled_group
from moe_comm.ops import order
from moe_comm.ops.define import operator
from moe_comm.runtime import validate
from moe_comm.utils import private_api

_PASSES = 256  # Forward passes that may be waiting to be recomputed.

_batches: "WeakSet[GlobalBatch]" = WeakSet()
_groups: dict[str, "dist.ProcessGroup | None"] = {}
_recomputed: dict[int, int] = {}  # Since the last forward pass, by the address of a `_State`.
_tracker = ModuleTracker()


def _counts(ids: Tensor, experts: int) -> Tensor:
    chosen = ids.flatten().long()
    return chosen.new_zeros(experts).index_add(0, chosen.clamp(min=0), (chosen >= 0).long())


def _is_real(ids: Tensor) -> Tensor:
    """bool `[T, 1]`: the tokens that go to some expert."""
    return (ids >= 0).any(1, keepdim=True)


def _sums(ids: Tensor, probabilities: Tensor) -> Tensor:
    return probabilities.where(_is_real(ids), 0).sum(0)


def _loss(counts: Tensor, sums: Tensor, tokens: Tensor) -> Tensor:
    shares = (counts.double() / counts.sum().clamp(min=1)).to(sums.dtype)
    return sums.shape[0] * (shares * sums).sum() / tokens


def balance_loss(ids: Tensor, probabilities: Tensor) -> Tensor:
    """E times the sum, over experts, of their share of the ids times their mean probability.

    It is 1 when this rank's tokens are spread evenly, and 0 when it has none.
    """
    counts, tokens = _counts(ids, probabilities.shape[1]), _is_real(ids).sum().clamp(min=1)
    return _loss(counts, _sums(ids, probabilities), tokens)


def z_loss(ids: Tensor, logits: Tensor) -> Tensor:
    """The mean square of the tokens' log-sum-exp, or 0 with no tokens."""
    real = _is_real(ids)
    squares = logits.float().logsumexp(1, keepdim=True).square()
    return squares.where(real, 0).sum() / real.sum().clamp(min=1)


def within_capacity(ids: Tensor, weights: Tensor, experts: int, factor: float) -> Tensor:
    """Marks each expert's ids of most weight, up to `factor` times an even share, rounded up."""
    by_weight = weights.detach().flatten().argsort(descending=True, stable=True)
    ordered, by_expert = ids.flatten()[by_weight].sort(stable=True)
    place = torch.arange(ids.numel(), device=ids.device) - torch.searchsorted(ordered, ordered)
    fits = (place * experts).double() < (ids >= 0).sum().double() * factor
    return torch.zeros_like(fits).scatter(0, by_weight[by_expert], fits).view(ids.shape)


def _count_recomputed(earlier: Tensor) -> None:
    """Raises once more passes have been recomputed in a row than a `_State` has rows for."""
    key = earlier.data_ptr()
    _recomputed[key] = count = _recomputed.get(key, 0) + 1 if _tracker.is_bw else 0
    if count > _PASSES:
        raise MoECommError(
            f"global_balance remembers {_PASSES} checkpointed forward passes, and more were "
            "waiting. Discard these gradients, and call backward() more often."
        )


def _pooled(
    own: Tensor, sums: Tensor, state: list[Tensor], group: str, after: Tensor | None
) -> Tensor:
    """Sums the ranks' counts, which end in the tokens'. In training, `state` is a `_State`.

    A pass that checkpointing recomputes must get what it got at first, though other passes have
    added their counts since. It is known by its own counts and `sums` of probabilities. Of equal
    passes, the latest that has not been recomputed is taken. No traced code reads `state`, so the
    compiler is not told that it changes.
    """
    mark = torch.cat([own.float(), sums.float()]).nan_to_num()
    if state:
        _count_recomputed(state[0])
    if state and _tracker.is_bw:
        _, marks, totals, stamps = state
        distance = (marks - mark).abs().sum(1)
        row = stamps.where(distance == distance.min(), -1).argmax()[None]
        stamps.index_fill_(0, row, 0)
        return totals.index_select(0, row)[0].clone()
    total = own.clone()
    if group:
        dist.all_reduce(total, group=_groups[group])
    if state:
        earlier, marks, totals, stamps = state
        total[:-1] = earlier[:-1].add_(total[:-1])
        passes = earlier[-1:].add_(1)
        for table, value in (marks, mark), (totals, total), (stamps, passes[0]):
            table.index_copy_(0, passes % _PASSES, value[None])
    return total


_pool = operator("pool_counts", _pooled, lambda own, *_: torch.empty_like(own))


class _State(NamedTuple):
    earlier: Tensor  # [E + 1]: the counts since the last step, and then the number of all passes
    # These have a row for each of the last passes.
    marks: Tensor
    totals: Tensor
    stamps: Tensor  # The pass's number, or 0 once it has been recomputed.


@cache
def _end_batches_at_steps() -> None:
    def end(*_: object) -> None:
        for batch in _batches:
            batch.state.earlier[:-1].zero_()

    register_optimizer_step_post_hook(end)


@stored.private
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
            zeros = partial(torch.zeros, dtype=torch.int64, device=device)
            marks = zeros(_PASSES, 2 * experts + 1, dtype=torch.float32)
            state = _State(zeros(experts + 1), marks, zeros(_PASSES, experts + 1), zeros(_PASSES))
        self.state, self._experts = state, experts
        for tensor in state:
            private_api.mark_static(tensor)

    def __reduce__(self) -> tuple[object, ...]:
        return GlobalBatch, (pickled_group(_groups[self._name]), self._experts)

    def __deepcopy__(self, memo: object) -> "GlobalBatch":
        return GlobalBatch(_groups[self._name], self._experts)

    def balance_loss(self, ids: Tensor, probabilities: Tensor, training: bool) -> Tensor:
        """Collective. The mean of the ranks' results is `balance_loss` of all of their tokens."""
        if self.state.earlier.device != ids.device:
            self._start(self._experts, ids.device)
        own = torch.cat([_counts(ids, probabilities.shape[1]), _is_real(ids).sum()[None]])
        sums, state = _sums(ids, probabilities), [*self.state] if training else []
        alone = self._ranks == 1
        total = _pool(own, sums.detach(), state, self._name, order.begin(own, alone))
        order.end(total, alone)
        return _loss(total[:-1], sums, total[-1].clamp(min=1) / self._ranks)
