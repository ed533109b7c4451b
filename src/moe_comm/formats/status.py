"""Faults that kernels record without stopping, and the exceptions they become."""

import ctypes
import logging
import struct

import torch

from moe_comm.errors import CapacityError, MoECommError, RankTimeoutError
from moe_comm.formats import tags
from moe_comm.formats.config import EPConfig

# The int64 words of the record. Each fault is one store, so that racing threads cannot tear it.
BAD_ID = 0  # (position in topk_idx + 1) << 32 | the id, clamped to int32
OVERFLOW = 1  # rows needed << 32 | capacity
BAD_SCALE = 2  # 1 << 32 | the bits of a global scale that is out of range
OVERRUN = 3  # Nonzero: a third send came before the first one's receive.
MISMATCH = 4  # (rank + 1) << 48 | its tag << 24 | this rank's tag
TIMED_OUT = 5  # Nonzero: a rank was lost that a call could not do without; or `NO_RESULTS`.
ABANDON = 6  # Set by the host: waits end at once.
PEER_OVERFLOW = 7  # Nonzero: a combine lacked rows that another rank had left out.
BACKWARD_OVERFLOW = 8  # Nonzero: a backward pass lacked rows. No dispatch raises this one.
SILENT = 9  # From here, one word a rank: nonzero if it is no longer waited for.
MASKED, DIFFERS = 1, 2  # The values of those words: it timed out, or made another call.
NO_RESULTS = 2  # The GEMM whose signals a combine follows did not finish.

_NO_FAULTS = bytes(8 * BACKWARD_OVERFLOW)

_log = logging.getLogger("moe_comm")


def mismatch_word(rank: int, theirs: int, mine: int) -> int:
    return ((rank + 1 << tags.BITS) + theirs << tags.BITS) + mine


def host_words(count: int, device: torch.device) -> torch.Tensor:
    """int64 zeros in host memory that the device's kernels can write."""
    return torch.zeros(count, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")


def overflow_word(tag: int, own: bool) -> int | None:
    """Where to record that a message with this tag is marked `OVERFLOWED`.

    A rank's `own` overflow is on record already.
    """
    return BACKWARD_OVERFLOW if tags.is_backward(tag) else None if own else PEER_OVERFLOW


def bad_scale_error(word: int) -> ValueError:
    (value,) = struct.unpack("f", struct.pack("I", word % 2**32))
    return ValueError(
        f"global_scale was {value:g} in a cast to or from nvfp4, which made its rows NaN. Pass a "
        "positive, finite scale, such as 448 * 6 / amax."
    )


class Status:
    """The record lives in host memory, so reading it needs no sync with the GPU.

    Attributes:
        masking: Whether calls go on without a rank that has timed out.
        drops_rows: Whether rows may be left out for want of capacity, with no error.
        unused_experts: The last ids, which a layer skips by adding this to any id from theirs on.
        routed: Where engines of several shapes share it, the shape that took ids last.
    """

    def __init__(
        self, rank: int, ranks: int, device: torch.device, timeout: float, masking: bool
    ) -> None:
        self._rank, self.timeout, self.masking = rank, timeout, masking
        self.fatal_raised = self.drops_rows = False
        self.unused_experts = 0
        self.routed: EPConfig | None = None
        self.words = host_words(SILENT + ranks, device)
        self._host = (ctypes.c_int64 * len(self.words)).from_address(self.words.data_ptr())
        self._silent = memoryview(self._host).cast("B")[8 * SILENT :]
        self._faults = memoryview(self._host).cast("B")[: len(_NO_FAULTS)]
        self._logged = bytes(self._silent)

    def reports(self) -> dict[str, int]:
        """The addresses that the extension writes to."""
        words = {
            "overrun": OVERRUN,
            "mismatch": MISMATCH,
            "timeout": TIMED_OUT,
            "silent": SILENT,
            "abandon": ABANDON,
            "overflowed": PEER_OVERFLOW,
        }
        return {f"report_{name}": self.words[word].data_ptr() for name, word in words.items()}

    def silent(self, cause: int = MASKED) -> list[int]:
        return [rank for rank, word in enumerate(self._host[SILENT:]) if word == cause]

    def is_clear(self) -> bool:
        """Whether there is nothing to raise or to log."""
        return self._faults == _NO_FAULTS and not (self.masking and self._silent != self._logged)

    def record(self, word: int, value: int) -> None:
        self._host[word] = value

    def raise_fatal(self) -> None:
        """Raises a fault after which ranks are out of step. It stays recorded."""
        host = self._host
        if host[OVERRUN] or host[MISMATCH] or host[TIMED_OUT]:
            self.fatal_raised = True
            raise self._fatal()
        if self.masking and self._logged != (now := bytes(self._silent)):
            self._logged = now
            if silent := self.silent():
                _log.warning(
                    "rank %d goes on without ranks %s and their experts", self._rank, silent
                )

    def _fatal(self) -> MoECommError:
        if word := self._host[MISMATCH]:
            (peer, theirs), mine = divmod(word >> tags.BITS, 2**tags.BITS), word % 2**tags.BITS
            return MoECommError(tags.mismatch(self._rank, mine, peer - 1, theirs))
        if differing := self.silent(DIFFERS):
            return MoECommError(
                f"rank {differing[0]} and another rank of its node made different calls, as their "
                "errors show. Every rank must make the same calls with the same options."
            )
        if not self._host[TIMED_OUT]:
            return MoECommError(
                "more than two sends were replayed without their receives. Replay the graph that "
                "holds wait() after each graph that holds a send, on a new dispatcher."
            )
        if self._host[TIMED_OUT] == NO_RESULTS:
            return MoECommError(
                f"with overlap=True, the GEMM's signals did not reach their threshold within "
                f"{self.timeout:g} s. Check block_m and the threshold, and that the GEMM runs on "
                "another stream. Then create a new dispatcher."
            )
        return RankTimeoutError(self.silent(), self.timeout)

    def raise_bad_id(self, config: EPConfig, ids: torch.Tensor | None = None) -> None:
        """Raises an id out of range, and forgets it. Given `ids`, only if they have such an id."""
        word = self._host[BAD_ID]
        if not word or (ids is not None and not ((ids < -1) | (ids >= config.experts)).any()):
            return
        self._host[BAD_ID], config = 0, self.routed or config
        token, slot = divmod((word >> 32) - 1, config.top_k)
        value = ctypes.c_int32(word).value
        beyond = " or beyond" if value in (-(2**31), 2**31 - 1) else ""
        value -= self.unused_experts if value > 0 and not beyond else 0
        state = (
            "That was an earlier call, and this one has sent nothing."
            if ids is None
            else "This dispatch was sent, so every rank must leave out its combine."
        )
        remedy = f"Use ids from 0 to {config.experts - self.unused_experts - 1}"
        if config.shares_rows:  # Its combine takes ids too.
            remedy += ", and in a combine only those that the token was dispatched to"
        raise ValueError(
            f"topk_idx[{token}, {slot}] was {value}{beyond} and selected nothing. {remedy}, or -1 "
            f"for no expert. {state}"
        )

    def _take(self, word: int) -> int:
        if value := self._host[word]:
            self._host[word] = 0
        return int(value)

    def raise_bad_scale(self) -> None:
        """Raises a global scale that is out of range, and forgets it."""
        if word := self._take(BAD_SCALE):
            raise bad_scale_error(word)

    def _raise_overflow(self, consequence: str) -> None:
        word, elsewhere = self._take(OVERFLOW), self._take(PEER_OVERFLOW)
        if word and not self.drops_rows:
            needed, capacity = divmod(word, 2**32)
            raise CapacityError(
                f"a dispatch on rank {self._rank} needed {needed} rows but had capacity="
                f"{capacity}, and left out the rest. Pass capacity={needed} or more.{consequence}"
            )
        if (elsewhere or consequence) and not self.drops_rows:
            raise CapacityError(
                "a dispatch had more rows for a rank than its capacity, and left out the rest. "
                f"Pass a larger capacity; that rank's error says how large.{consequence}"
            )

    def raise_recoverable(self, config: EPConfig) -> None:
        """Raises a fault that spoiled an earlier call, and forgets it."""
        self.raise_bad_id(config)
        self.raise_bad_scale()
        self._raise_overflow("")

    def raise_spoilt_gradients(self) -> None:
        """Raises an overflow that a backward pass has met, and forgets it. All ranks have it."""
        if self._take(BACKWARD_OVERFLOW):
            self._raise_overflow(
                " The gradients lack those rows: on every rank, call zero_grad() and repeat or "
                "skip this step."
            )

    def raise_unseen(self, config: EPConfig) -> None:
        """Raises any fault that has not been raised yet."""
        if not self.fatal_raised:
            self.raise_fatal()
            self.raise_spoilt_gradients()
            self.raise_recoverable(config)
