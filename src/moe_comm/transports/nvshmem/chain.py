"""Merges the launches around an exchange of flags into one, which keeps its SMs (csrc/chain.h)."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from moe_comm.transports.context import RankContext
from moe_comm.transports.nvshmem.copy import Copy, Plane, Side, Sum, has_whole_vectors
from moe_comm.transports.nvshmem.signals import Signals, Step
from moe_comm.utils.device import DeviceLimits
from moe_comm.utils.launch import Launch, NativeKernel, issue, recorded

_NO_MOVE, _COPY, _SUM = range(3)
_ZEROS: list[Any] = [0] * 11
_NO_SIDE = Side(Plane(), Plane(), None, None, None)


class Half(NamedTuple):
    step: Step
    move: int = _NO_MOVE
    copy: Copy = Copy(_NO_SIDE, _NO_SIDE, *_ZEROS[:9])
    sum: Sum = Sum._make((_NO_SIDE, _NO_SIDE, *_ZEROS, Plane(), 0, 0, None))


class Chain(NamedTuple):
    counters: Tensor
    first: Half
    second: Half


def has_room_for_chains(context: RankContext) -> bool:
    """A chain holds its SMs while it waits, so it must leave enough for what it waits for."""
    limits, waiting = context.limits, context.config.ranks if context.shares_gpu else 1
    if limits.arch < 90 or not limits.sm_limited:
        return False
    return 2 * waiting * limits.sms <= DeviceLimits.of(context.device).sms


def _half(step: Step, job: object) -> Half:
    """It has no move unless the job is one for TMA."""
    if isinstance(job, Copy) and has_whole_vectors(job):
        return Half(step, _COPY, copy=job)
    return Half(step, _SUM, sum=job) if isinstance(job, Sum) else Half(step)


class ChainKernel:
    def __init__(self, native: ModuleType, signals: Signals, limits: DeviceLimits) -> None:
        self._kernel = NativeKernel(native.Chain(signals.native, limits.sms), limits)
        self._counters = signals.chain_counters

    @contextmanager
    def merging(self) -> Iterator[None]:
        """The last exchange within it takes in the launches on both sides, if it can."""
        with recorded() as launches:
            yield
        jobs = [None, None, *(launch.args[0] for launch in launches), None]
        at, flags = [(n, job) for n, job in enumerate(jobs) if isinstance(job, Step)][-1]
        barrier = jobs[at - 2]
        first, second = _half(Step(), jobs[at - 1]), _half(flags, jobs[at + 1])
        start, stop = at - bool(first.move), at + 1 + bool(second.move)
        if first.move and isinstance(barrier, Step):
            first, start = first._replace(step=barrier), start - 1
        if first.move or second.move:
            chain = Launch(self._kernel, (Chain(self._counters, first, second),))
            launches[start - 2 : stop - 2] = [chain]
        for kernel, args in launches:
            issue(kernel, *args)
