"""The dispatchers behind layers. Layers that are alike share one, and so one heap."""

from typing import Any, Self, TypedDict

import torch
import torch.distributed as dist
from torch import Tensor

from moe_comm.dispatcher import Dispatcher
from moe_comm.ops import Operators
from moe_comm.transports.select import TransportName

MAX_TOKENS = 4096

# Pools are never dropped: ranks would collect one at different times, and then disagree on whether
# a new layer has to make a dispatcher.
_by_settings: dict[tuple[Any, ...], "Pool"] = {}
_by_name: dict[str, "Pool"] = {}


class DispatcherOptions(TypedDict, total=False):
    max_tokens: int
    timeout: float
    num_sms: int | None
    transport: TransportName
    ranks_per_node: int | None
    mask_silent_ranks: bool


@torch.compiler.assume_constant_result
def _open(pool: str, hidden: int, top_k: int, dtype: torch.dtype, device: torch.device) -> str:
    """Returns the name of a pool's dispatcher. The compiler runs this while it traces."""
    return _by_name[pool].dispatcher(hidden, top_k, dtype, device)._operators.name


class Pool:
    """A dispatcher is made at first use, once autocast and `.to()` have settled its kind."""

    def __init__(self, group: "dist.ProcessGroup | None", settings: dict[str, Any]) -> None:
        self.name, self._group, self._settings = f"pool {len(_by_name)}", group, settings
        self._ranks = 1 if group is None else group.size()
        self.dispatchers: dict[tuple[Any, ...], Dispatcher] = {}

    @staticmethod
    def of(group: "dist.ProcessGroup | None", experts: int, options: DispatcherOptions) -> "Pool":
        if unknown := sorted({*options} - {*DispatcherOptions.__annotations__}):
            known = list(DispatcherOptions.__annotations__)
            raise TypeError(f"the keywords {unknown} are unknown. A dispatcher's are {known}.")
        settings = {"num_experts": experts, "max_tokens": MAX_TOKENS, **options}
        key = group, *sorted(settings.items())
        pool = _by_settings.setdefault(key, Pool(group, settings))
        return _by_name.setdefault(pool.name, pool)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle's name for the pool may be another pool's in this process."""
        vars(self).update(state, name=f"pool {len(_by_name)}")
        _by_name[self.name] = self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def dispatcher(
        self, hidden: int, top_k: int, dtype: torch.dtype, device: torch.device
    ) -> Dispatcher:
        key = hidden, top_k, dtype, device
        if key not in self.dispatchers:
            kind: Any = dict(zip(("hidden", "top_k", "dtype", "device"), key, strict=True))
            self.dispatchers[key] = Dispatcher(self._group, **self._settings | kind)
        return self.dispatchers[key]

    def calls(self, x: Tensor, hidden: int, top_k: int, allow_padding: bool = False) -> Operators:
        """Returns the calls to dispatch and combine `x` with.

        An expert's gradient is a sum over the ranks' tokens. It is divided by their number, to be
        that of the mean of their losses, as data parallelism makes every other parameter's.
        """
        name = _open(self.name, hidden, top_k, x.dtype, x.device)
        return Operators(name, x.dtype, self._ranks == 1, 1 / self._ranks, allow_padding)


def compute_dtype(x: Tensor) -> torch.dtype:
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
