"""The signals by which a GEMM that is still running says which of its results are written."""

import time
from typing import NamedTuple

import torch
from torch import Tensor

from moe_comm.formats import status
from moe_comm.formats.config import ceil_div
from moe_comm.runtime.combine_args import Follows
from moe_comm.runtime.engine import Engine
from moe_comm.transports.nvshmem.copy import is_aligned
from moe_comm.utils import checks
from moe_comm.utils.device import DeviceLimits, refuse_in_capture

_COUNTERS = torch.int32, torch.uint32


def can_push_early(engine: Engine, x: object, out: object) -> bool:
    """Whether rows can leave as they are written: to the same node, and with no copy first."""
    config, transport = engine.config, engine.ready()
    if not (transport.has_launch_plans and transport.by_slot and engine.device.type == "cuda"):
        return False
    if type(x) is not Tensor or x.is_neg() or x.dtype != config.dtype or x.dim() != 3:
        return False
    apart = not (isinstance(out, Tensor) and checks.overlap(x, out))
    return apart and x.shape[2] == config.hidden and is_aligned(x)


class GemmSignals(NamedTuple):
    """`words` has a row for each expert, and a counter for each block of its rows."""

    words: Tensor
    block_rows: int
    threshold: int

    @staticmethod
    def by_block(
        engine: Engine, rows: int, signal: object, block_m: object, threshold: object
    ) -> "GemmSignals":
        experts, block = engine.config.local_experts, checks.integer("block_m", block_m, 1)
        words = checks.tensor("comp_signal", signal, (None,), _COUNTERS, engine.device)
        if len(words) < (size := experts * ceil_div(rows, block)):
            raise ValueError(f"comp_signal has {len(words)} entries. Pass {size} or more.")
        table = words[:size].view(experts, ceil_div(rows, block))
        return GemmSignals(table, block, checks.integer("threshold", threshold, 1, 2**31 - 1))

    @staticmethod
    def by_expert(engine: Engine, rows: int, signals: object, expected: object) -> "GemmSignals":
        size = (engine.config.local_experts,)
        words = checks.tensor("src_signals", signals, size, _COUNTERS, engine.device)
        threshold = checks.integer("src_signal_expect_value", expected, 1, 2**31 - 1)
        return GemmSignals(words[:, None], rows, threshold)

    def follows(self, engine: Engine, num_sms: object) -> Follows:
        sms = min(checks.integer("num_sms", num_sms, 1), DeviceLimits.of(engine.device).sms)
        return Follows(self.block_rows, self.threshold, sms)

    def wait(self, engine: Engine, counts: Tensor) -> None:
        """Holds back the engine's next call until each block that has rows is complete.

        If that takes longer than the timeout, this rank sends nothing more, and all ranks raise.
        """
        transport, record = engine.ready(), engine.context.status
        if transport.name == "nvshmem" and engine.device.type == "cuda":
            with engine.in_order():
                transport.extension.await_blocks(
                    {
                        "signals": self.words.data_ptr(),
                        "expert_stride": self.words.stride(0),
                        "block_stride": self.words.stride(1),
                        "counts": counts.data_ptr(),
                        "experts": len(counts),
                        "block_rows": self.block_rows,
                        "threshold": self.threshold,
                        "timeout_ns": int(record.timeout * 1e9),
                        "silent": transport.silent.data_ptr(),
                        "ranks": engine.config.ranks,
                        **record.reports(),
                    },
                    engine.context.limits.stream(),
                )
            return
        refuse_in_capture(engine.device, "overlap=True on the collective transport", "Turn it off.")
        starts = torch.arange(self.words.shape[1], device=counts.device) * self.block_rows
        words, deadline = self.words.view(torch.int32), time.monotonic() + record.timeout
        while ((words < self.threshold) & (starts < counts[:, None])).any():
            if time.monotonic() > deadline:
                transport.leave()
                record.record(status.TIMED_OUT, status.NO_RESULTS)
                engine.faults.require_usable()
            time.sleep(1e-4)
