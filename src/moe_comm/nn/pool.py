"""The dispatchers behind layers. Layers that are alike share one, and so one heap."""

import itertools
from contextlib import ExitStack
from typing import Any, Self, TypedDict
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from moe_comm import stored
from moe_comm.cluster.group import ALONE, TIMEOUT, Group
from moe_comm.dispatcher import Dispatcher
from moe_comm.nn.sharding import Sharding, pickled_group
from moe_comm.ops import Operators, flops, step_guard
from moe_comm.runtime import validate
from moe_comm.runtime.engine import Engine
from moe_comm.transports.select import TransportName
from moe_comm.utils.device import refuse_in_capture

MAX_TOKENS = 4096
_Kind = tuple[int, int, torch.dtype, torch.device]  # The arguments of `Pool.dispatcher`.

# Only layers hold pools, and only pools hold dispatchers, so a heap goes with its last layer.
_by_name: "WeakValueDictionary[str, Pool]" = WeakValueDictionary()
_unused_pools: "WeakValueDictionary[object, Pool]" = WeakValueDictionary()  # By settings.
_latest: "WeakValueDictionary[tuple[object, ...], Dispatcher]" = WeakValueDictionary()
_numbers = itertools.count()


class DispatcherOptions(TypedDict, total=False):
    max_tokens: int
    timeout: float
    num_sms: int | None
    transport: TransportName
    ranks_per_node: int | None
    heap_budget: int | None
    mask_silent_ranks: bool


@torch.compiler.assume_constant_result
def _open(pool: str, hidden: int, top_k: int, dtype: torch.dtype, device: torch.device) -> str:
    """Returns the name of a pool's dispatcher. The compiler runs this while it traces."""
    return _by_name[pool].dispatcher(hidden, top_k, dtype, device)._operators.name


@torch.compiler.assume_constant_result
def _open_any(pool: str, device: torch.device) -> str:
    return _by_name[pool].any_engine(device).name


class Pool:
    """The dispatchers of layers that are alike, and were made before any of them was called.

    A dispatcher is found at first use, once autocast and `.to()` have settled its kind. Ranks
    collect deleted layers at different times, so a pool shares an earlier pool's dispatcher only
    if all ranks say that they still have it.
    """

    _unused = 0  # How many more slots there are than experts.

    def __init__(self, group: ProcessGroup | None, settings: dict[str, Any], unused: int) -> None:
        self._group, self._settings, self._unused = group, settings, unused
        self._ranks = 1 if group is None else group.size()
        self.dispatchers: dict[_Kind, Dispatcher] = {}
        self._rename()

    def _rename(self) -> None:
        """Compiled code is guarded by the name, so it then looks for its dispatcher again."""
        self.name = f"pool {next(_numbers)}"
        _by_name[self.name] = self
        step_guard.install()
        flops.register()

    @staticmethod
    def of(sharding: Sharding, width: int, options: DispatcherOptions) -> "Pool":
        """Its dispatchers have `width` slots on each rank."""
        if unknown := sorted({*options} - {*DispatcherOptions.__annotations__}):
            known = list(DispatcherOptions.__annotations__)
            raise TypeError(f"the keywords {unknown} are unknown. A dispatcher's are {known}.")
        slots = width * sharding.ranks
        settings = {"num_experts": slots, "max_tokens": MAX_TOKENS, **options}
        return _shared(sharding.group, settings, slots - sharding.experts)

    def on(self, sharding: Sharding, width: int) -> "Pool":
        """The pool with these options for other ranks."""
        return Pool.of(sharding, width, self.options())

    def options(self) -> DispatcherOptions:
        options: Any = {k: v for k, v in self._settings.items() if k != "num_experts"}
        return options

    def __reduce__(self) -> tuple[object, ...]:
        return _shared, (pickled_group(self._group), self._settings, self._unused)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Loads a pickle of the first release."""
        vars(self).update(state)
        self._rename()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def close(self) -> None:
        """Closes its dispatchers. An error that one of them holds is raised at the end."""
        with ExitStack() as closing:
            for key in list(self.dispatchers):
                closing.callback(self.dispatchers.pop(key).close)
                self._rename()

    def check(self) -> None:
        """Waits for the GPU, and raises any fault that its dispatchers have not raised yet."""
        for dispatcher in self.dispatchers.values():
            refuse_in_capture(dispatcher.device, "a check for faults", "Make it after the replay.")
            dispatcher._engine.faults.raise_unseen()

    def dispatcher(
        self, hidden: int, top_k: int, dtype: torch.dtype, device: torch.device
    ) -> Dispatcher:
        key = hidden, top_k, dtype, device
        if key not in self.dispatchers:
            self.dispatchers[key] = self._share_or_make(key)
        return self.dispatchers[key]

    def _share_or_make(self, key: _Kind) -> Dispatcher:
        """Collective. A new layer gets no dispatcher that has failed."""
        own = _key(self._group, self._settings, self._unused)
        if _unused_pools.get(own) is self:
            del _unused_pools[own]
        group, found = ALONE if self._group is None else self._group, _latest.get((own, key))
        found = None if found is None or found._engine.faults.is_broken() else found
        if found is not None and found.masked_ranks():  # Those could not answer.
            return found
        timeout = validate.timeout(self._settings.get("timeout", TIMEOUT))
        if all(Group(group, timeout).gather(found is not None)) and found is not None:
            return found
        kind: Any = dict(zip(("hidden", "top_k", "dtype", "device"), key, strict=True))
        made = _latest[own, key] = Dispatcher(group, **self._settings | kind)
        made._engine.context.status.unused_experts = self._unused
        return made

    def last_was_empty(self, *kind: *_Kind) -> bool:
        """Whether no rank had a token in the last call. It takes `dispatcher`'s arguments."""
        return self.dispatcher(*kind)._engine.context.host_counts.largest == 0

    def any_engine(self, device: torch.device) -> Engine:
        """One to send weights with. Before a layer's first call, it has to be made for that."""
        kinds = (kind for kind in self.dispatchers if kind[-1] == device)
        return self.dispatcher(*next(kinds, (4096, 1, torch.bfloat16, device)))._engine

    def any_name(self, device: torch.device) -> str:
        return _open_any(self.name, device)

    def operators(self, x: Tensor, hidden: int, top_k: int, divisor: int) -> Operators:
        """The calls to dispatch and combine `x` with. They divide the experts' gradients."""
        name = _open(self.name, hidden, top_k, x.dtype, x.device)
        return Operators(name, x.dtype, self._ranks == 1, 1 / divisor)


def _key(group: ProcessGroup | None, settings: dict[str, Any], unused: int) -> tuple[object, ...]:
    return group, unused, *sorted(settings.items())


@stored.private
def _shared(group: ProcessGroup | None, settings: dict[str, Any], unused: int) -> Pool:
    """The pool for a new layer with these settings."""
    key = _key(group, settings, unused)
    return _unused_pools.get(key) or _unused_pools.setdefault(key, Pool(group, settings, unused))


def _pools() -> list[Pool]:
    return [*dict.fromkeys(_by_name.values())]


def check_layers() -> None:
    """Waits for the GPU, and raises any fault of an `MoELayer` or a parallelized model.

    It raises only those that no call has raised yet, and involves no other rank.
    """
    for pool in _pools():
        pool.check()


def close_layers() -> None:
    """Closes the dispatchers of every `MoELayer` and parallelized model in this process.

    That frees their heaps, and is the way to recover from a `RankTimeoutError`. Call it on every
    rank, between steps. The layers stay usable, and make new dispatchers at their next call.
    """
    with ExitStack() as closing:
        for pool in _pools():
            closing.callback(pool.close)


def compute_dtype(x: Tensor) -> torch.dtype:
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
