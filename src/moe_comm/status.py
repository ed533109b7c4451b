"""Faults that kernels record without stopping, and the exceptions they become."""

import ctypes

import torch

from moe_comm.errors import CapacityError, MoECommError, RankTimeoutError
from moe_comm.shape import Shape

# The int64 words of the record. Each fault is one store, so that racing threads cannot tear it.
BAD_ID = 0  # (position in topk_idx + 1) << 32 | the id, clamped to int32
OVERFLOW = 1  # rows needed << 32 | capacity
OVERRUN = 2  # Nonzero: a third send came before the first one's receive.
TIMED_OUT = 3  # Nonzero: a wait gave up.
SILENT = 4  # From here, one word a rank: nonzero if it did not answer.


def host_words(count: int, device: torch.device) -> torch.Tensor:
    """int64 zeros in host memory that the device's kernels can write."""
    return torch.zeros(count, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")


class Status:
    """The record lives in host memory, so reading it needs no sync with the GPU."""

    def __init__(self, shape: Shape, device: torch.device, timeout: float) -> None:
        self._shape, self.timeout = shape, timeout
        self.fatal_raised = False
        size = SILENT + shape.ranks
        self.words = host_words(size, device)
        self._host = (ctypes.c_int64 * size).from_address(self.words.data_ptr())

    def reports(self) -> dict[str, int]:
        """The addresses that the extension writes to."""
        words = {"report_overrun": OVERRUN, "report_timeout": TIMED_OUT, "report_silent": SILENT}
        return {name: self.words[word].data_ptr() for name, word in words.items()}

    def raise_fatal(self) -> None:
        """Raises a fault after which ranks are out of step. It stays recorded."""
        if self._host[OVERRUN]:
            self.fatal_raised = True
            raise MoECommError(
                "more than two sends were replayed without their receives. Replay the graph that "
                "holds wait() after each graph that holds a send, on a new dispatcher."
            )
        if self._host[TIMED_OUT]:
            self.fatal_raised = True
            silent = [rank for rank in range(self._shape.ranks) if self._host[SILENT + rank]]
            raise RankTimeoutError(silent, self.timeout)

    def raise_any(self) -> None:
        """Raises a fatal fault, or else one that spoiled a single call, which it then forgets."""
        self.raise_fatal()
        if word := self._host[BAD_ID]:
            self._host[BAD_ID] = 0
            token, slot = divmod((word >> 32) - 1, self._shape.top_k)
            value = ctypes.c_int32(word).value
            beyond = " or beyond" if value in (-(2**31), 2**31 - 1) else ""
            raise ValueError(
                f"topk_idx[{token}, {slot}] was {value}{beyond} and selected nothing. Use ids "
                f"from 0 to {self._shape.experts - 1}, or -1 for no expert."
            )
        if word := self._host[OVERFLOW]:
            self._host[OVERFLOW] = 0
            needed, capacity = divmod(word, 2**32)
            raise CapacityError(
                f"a dispatch on rank {self._shape.rank} needed {needed} rows but had "
                f"capacity={capacity}, and left out the rest. Pass capacity={needed} or more."
            )
