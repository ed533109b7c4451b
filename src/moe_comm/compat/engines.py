"""The engines of one DeepEP buffer. They share a heap of its size, one for each shape of call."""

import os
from bisect import bisect_left
from dataclasses import replace

import torch
from torch import Tensor

from moe_comm.cluster.group import TIMEOUT, Group
from moe_comm.compat import sizes
from moe_comm.errors import MoECommError
from moe_comm.formats.config import MAX_EXPERTS, MAX_HIDDEN, MAX_ROWS, MAX_TOP_K, EPConfig, ceil_div
from moe_comm.runtime import opening, validate
from moe_comm.runtime.dispatch_spec import DispatchSpec
from moe_comm.runtime.engine import Engine
from moe_comm.transports.nvshmem import costs
from moe_comm.utils import checks
from moe_comm.utils.device import refuse_in_capture

_TOKENS = 16384  # The most for which a heap is divided up.
_LARGEST_ROUND = 8192  # Tokens.


def timeout(default: float = TIMEOUT) -> float:
    """Reads the timeout from the environment, since code for DeepEP has no argument for it."""
    text = os.environ.get("MOE_COMM_TIMEOUT", default)
    try:
        return validate.timeout(float(text))
    except ValueError:
        raise ValueError(f"MOE_COMM_TIMEOUT={text!r} is not understood. Set seconds.") from None


def largest(group: Group, *values: int) -> list[int]:
    """Collective. The largest of each value over all ranks."""
    return [max(column) for column in zip(*group.gather(values), strict=True)]


class EngineCache:
    """Creating it is collective, and takes the largest sizes that any rank gives.

    Beside a GPU, CPU tensors get their own transport at first use. `by_last_slot` is that of
    `EPConfig`, and holds on one node.
    """

    def __init__(
        self,
        group: Group,
        size: int,
        zero_copy_bytes: int = 0,
        masking: bool = False,
        by_last_slot: bool = False,
    ) -> None:
        self.group, self.device, self._by_last_slot = group, validate.device(None), by_last_slot
        refuse_in_capture(self.device, "creating a buffer", "Create it beforehand.")
        size, zero_copy_bytes = largest(group, size, zero_copy_bytes)
        rows = zero_copy_bytes // sizes.BASE_ROW_BYTES
        self._settings = opening.Settings(
            zero_copy_rows=rows, mask_silent_ranks=masking, shared_heap=size
        )
        self._bases: dict[torch.device, Engine] | None = {}
        self._by_config: dict[tuple[object, ...], Engine] = {}
        self.stream = self.base().in_order().communication

    def base(self, device: torch.device | None = None) -> Engine:
        if self._bases is None:
            raise MoECommError("this buffer has been destroyed. Create a new one on every rank.")
        device = device if device is not None and device.type == "cpu" else self.device
        if device not in self._bases:
            group = self.group if not self._bases else Group(self.group.handle, self.group.timeout)
            config = validate.config(group, group.size, *sizes.BASE_SHAPE, _TOKENS, torch.bfloat16)
            self._bases[device] = opening.open_engine(group, config, device, self._settings)
        return self._bases[device]

    def bases(self) -> list[Engine]:
        return [self.base(device) for device in self._bases or [self.device]]

    def close(self) -> None:
        bases, self._bases, self._by_config = self._bases or {}, None, {}
        for engine in bases.values():
            opening.close(engine)

    def with_config(self, device: torch.device, config: EPConfig, num_sms: int | None) -> Engine:
        key = device, config, num_sms
        if key not in self._by_config:
            base = self.base(device)
            room = (
                base.context.zero_copy_rows
                * sizes.BASE_ROW_BYTES
                // (config.hidden * config.dtype.itemsize)
            )
            self._by_config[key] = opening.with_config(base, config, num_sms, room)
        return self._by_config[key]

    def engine(
        self,
        device: torch.device,
        hidden: int,
        dtype: torch.dtype,
        experts: int,
        top_k: int,
        num_sms: int | None,
        bound: int | None = None,
        by_slot: bool = False,
        shares_rows: bool = False,
    ) -> Engine:
        """Returns the engine with the largest rounds that fit.

        A call with no host sync has up to `bound` tokens.
        """
        key = device, hidden, dtype, experts, top_k, num_sms, bound, by_slot, shares_rows
        if key not in self._by_config:
            shape = (
                checks.integer("num_experts", experts, 1, MAX_EXPERTS),
                checks.integer("x.shape[1]", hidden, 1, MAX_HIDDEN),
                checks.integer("topk_idx.shape[1]", top_k, 1, MAX_TOP_K),
            )
            # Node messages need a token's ranks in ascending order.
            by_last_slot = self._by_last_slot and len(self.base(device).nodes or ()) <= 1
            given = self.group.rank, self.group.size, *shape, 1, dtype
            config = EPConfig(*given, shares_rows=shares_rows, by_last_slot=by_last_slot)
            config = self._in_rounds(device, config, bound, by_slot)
            self._by_config[key] = self.with_config(device, config, num_sms)
        engine = self._by_config[key]
        engine.context.status.routed = engine.config
        return engine

    def _in_rounds(
        self, device: torch.device, config: EPConfig, bound: int | None, by_slot: bool
    ) -> EPConfig:
        base = self.base(device)
        fits, depth = base.ready().holds, base.config.pipeline_depth
        limit = MAX_ROWS // (config.ranks * config.top_k)
        tried = range(1, min(_LARGEST_ROUND // depth, limit) + 1)
        size = bisect_left(tried, 1, key=lambda n: not fits(replace(config, max_tokens=n), by_slot))
        if not size:
            raise ValueError(
                f"no row of {config.hidden} channels with top-{config.top_k} passes through this "
                f"buffer's {self._settings.shared_heap} bytes. Follow its size hint."
            )
        if bound is None:
            return replace(config, max_tokens=size * depth, pipeline_depth=depth)
        config = replace(config, max_tokens=checks.integer("the tokens of a rank", bound, 1, limit))
        rounds = ceil_div(bound, size)
        depth = min(depth, max(rounds, costs.pipelined(config).pipeline_depth))
        return replace(config, pipeline_depth=depth, round_groups=ceil_div(rounds, depth))

    def all_to_all(self, values: Tensor) -> Tensor:
        """Row r of a small `[R, n]` matrix goes to rank r. The host does not wait."""
        ranks, device = self.group.size, values.device
        engine = self.engine(device, values.shape[1], values.dtype, ranks, 1, 1, bound=ranks)
        ids = torch.arange(ranks, device=device)[:, None]
        out = torch.zeros_like(values, memory_format=torch.contiguous_format)
        args = engine.dispatch_args(DispatchSpec("rank"), values, ids, capacity=ranks, out=out)
        return engine.dispatch(args).tokens

    def barrier(self) -> None:
        """Later work on this stream waits for every rank that is not masked."""
        self.all_to_all(torch.zeros(self.group.size, 1, dtype=torch.int32, device=self.device))
