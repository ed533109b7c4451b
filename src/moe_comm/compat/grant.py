"""The bytes that a buffer was granted, as one heap that serves calls of any shape."""

import os
from bisect import bisect_left
from dataclasses import replace

import torch
from torch import Tensor

from moe_comm import arguments, checks
from moe_comm.engine import Engine, Settings
from moe_comm.errors import MoECommError
from moe_comm.group import TIMEOUT, Group
from moe_comm.shape import MAX_EXPERTS, MAX_HIDDEN, MAX_ROWS, MAX_TOP_K, Shape, ceil_div
from moe_comm.transports import costs

# The heap is divided up as DeepSeek-V3's tokens would need it.
_HIDDEN, _TOP_K, _TOKENS = 7168, 8, 16384
_LARGEST_ROUND = 8192  # Tokens.


def timeout(default: float = TIMEOUT) -> float:
    """Code that was written for DeepEP has no argument for it."""
    text = os.environ.get("MOE_COMM_TIMEOUT", default)
    try:
        return arguments.timeout(float(text))
    except ValueError:
        raise ValueError(f"MOE_COMM_TIMEOUT={text!r} is not understood. Set seconds.") from None


class Grant:
    """Collective. Beside a GPU, CPU tensors get a transport of their own at first use."""

    def __init__(
        self, group: Group, size: int, zero_copy_bytes: int = 0, masking: bool = False
    ) -> None:
        self.group, self.device = group, arguments.device(None)
        rows = zero_copy_bytes // (2 * _HIDDEN)
        self._settings = Settings(zero_copy_rows=rows, mask_silent_ranks=masking, budget=size)
        self._bases: dict[torch.device, Engine] | None = {}
        self._twins: dict[tuple[object, ...], Engine] = {}
        arguments.refuse_in_capture(self.device, "creating a buffer", "Create it beforehand.")
        self.stream = self.base().scheduler.streams.communication

    def base(self, device: torch.device | None = None) -> Engine:
        if self._bases is None:
            raise MoECommError("this buffer has been destroyed. Create a new one on every rank.")
        device = device if device is not None and device.type == "cpu" else self.device
        if device not in self._bases:
            group = self.group if not self._bases else Group(self.group.handle, self.group.timeout)
            shape = arguments.shape(group, group.size, _HIDDEN, _TOP_K, _TOKENS, torch.bfloat16)
            self._bases[device] = Engine.open(group, shape, device, self._settings)
        return self._bases[device]

    def bases(self) -> list[Engine]:
        return [self.base(device) for device in self._bases or [self.device]]

    def close(self) -> None:
        bases, self._bases, self._twins = self._bases or {}, None, {}
        for engine in bases.values():
            engine.close()

    def twin(self, device: torch.device, shape: Shape, num_sms: int | None) -> Engine:
        key = device, shape, num_sms
        if key not in self._twins:
            base = self.base(device)
            room = base.local.zero_copy_rows * 2 * _HIDDEN // (shape.hidden * shape.dtype.itemsize)
            self._twins[key] = base.reshaped(shape, num_sms, room)
        return self._twins[key]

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
    ) -> Engine:
        """With the largest rounds that fit. A call with no host sync has up to `bound` tokens."""
        key = device, hidden, dtype, experts, top_k, num_sms, bound, by_slot
        if key not in self._twins:
            sizes = (
                checks.integer("num_experts", experts, 1, MAX_EXPERTS),
                checks.integer("x.shape[1]", hidden, 1, MAX_HIDDEN),
                checks.integer("topk_idx.shape[1]", top_k, 1, MAX_TOP_K),
            )
            shape = Shape(self.group.rank, self.group.size, *sizes, 1, dtype)
            self._twins[key] = self.twin(
                device, self._in_rounds(device, shape, bound, by_slot), num_sms
            )
        return self._twins[key]

    def _in_rounds(
        self, device: torch.device, shape: Shape, bound: int | None, by_slot: bool
    ) -> Shape:
        base = self.base(device)
        holds, waves = base.ready().holds, base.local.shape.waves
        limit = MAX_ROWS // (shape.ranks * shape.top_k)
        sizes = range(1, min(_LARGEST_ROUND // waves, limit) + 1)
        size = bisect_left(
            sizes, True, key=lambda n: not holds(replace(shape, max_tokens=n), by_slot)
        )
        if not size:
            raise ValueError(
                f"no row of {shape.hidden} channels with top-{shape.top_k} passes through this "
                f"buffer's {self._settings.budget} bytes. Grant it more, as its size hint says."
            )
        if bound is None:
            return replace(shape, max_tokens=size * waves, waves=waves)
        shape = replace(shape, max_tokens=checks.integer("the tokens of a rank", bound, 1, limit))
        rounds = ceil_div(bound, size)
        waves = min(waves, max(rounds, costs.in_waves(shape).waves))
        return replace(shape, waves=waves, bursts=ceil_div(rounds, waves))

    def all_to_all(self, values: Tensor) -> Tensor:
        """Row r of a small `[R, n]` matrix goes to rank r. The host does not wait."""
        ranks, device = self.group.size, values.device
        engine = self.engine(device, values.shape[1], values.dtype, ranks, 1, 1, bound=ranks)
        ids = torch.arange(ranks, device=device)[:, None]
        out = torch.zeros_like(values, memory_format=torch.contiguous_format)
        return engine.dispatch(values, ids, layout="rank", capacity=ranks, out=out).tokens
