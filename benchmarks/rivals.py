"""DeepEP's API as a benchmark drives it: DeepEP itself where it is installed, and the adapter."""

import statistics
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import harness
import torch.distributed as dist
from torch import Tensor

from moe_comm.compat.buffer import Buffer
from moe_comm.compat.sizes import Config

ADAPTER = SimpleNamespace(Buffer=Buffer, Config=Config)

_BYTES = 2 * 10**9  # What DeepEP's own tests ask for.
_CHUNKS = 4, 6, 8, 12, 16, 24, 32  # Tokens that DeepEP sends at a time.


def real_deep_ep() -> Any:
    module = find_spec("deep_ep") and import_module("deep_ep")
    return None if hasattr(module, "moe_comm") else module


class NormalMode:
    """Whole calls: a dispatch includes its layout."""

    def __init__(self, api: Any) -> None:
        self._api = api
        across = _BYTES // 2 * (dist.get_world_size() > 8)
        self.buffer = api.Buffer(dist.group.WORLD, _BYTES, across, explicitly_destroy=True)

    def dispatch(self, x: Any, ids: Tensor, weights: Tensor, experts: int, config: Any) -> Any:
        *counts, per_expert, in_rank, _ = self.buffer.get_dispatch_layout(ids, experts)
        return self.buffer.dispatch(
            x, None, *counts, in_rank, per_expert, ids, weights, config=config
        )

    def combine(self, y: Tensor, handle: Any, config: Any) -> Tensor:
        return self.buffer.combine(y, handle, config=config)[0]

    def config(self, sms: int, chunk: int = 8) -> Any:
        return self._api.Config(sms, chunk, 256, 16, 128)

    def at_its_best(self, call: Callable[..., Any], sms: int) -> partial[Any]:
        """`call` with the fastest chunk size. The adapter has none."""
        calls = [partial(call, config=self.config(sms, chunk)) for chunk in _CHUNKS]
        if self._api is ADAPTER:
            return calls[0]
        return min(calls, key=lambda each: statistics.median(harness.wall_times(each, 8, 2)))
