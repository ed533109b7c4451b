"""Raises the faults that an engine's calls have recorded, and masks ranks."""

from torch.utils.module_tracker import ModuleTracker

from moe_comm.errors import MoECommError
from moe_comm.formats import cast_faults, status
from moe_comm.runtime.scheduler import Scheduler
from moe_comm.transports.context import RankContext
from moe_comm.utils.device import refuse_in_capture


class Faults:
    def __init__(self, context: RankContext, scheduler: Scheduler) -> None:
        self._context, self._status, self._scheduler = context, context.status, scheduler

    def require_usable(self) -> None:
        """Raises if the engine is closed, or has met a fault that put the ranks out of step."""
        if not self._scheduler.closed:
            self._raise_fatal()
        self._scheduler.require_running()

    def _raise_fatal(self) -> None:
        try:
            self._status.raise_fatal()
        except MoECommError as error:
            self._scheduler.leave(error)
            raise

    def raise_earlier(self) -> None:
        """Raises a fault of an earlier call. Use it only before a dispatch has sent anything."""
        if not self._status.is_clear() and not ModuleTracker().is_bw:
            self.require_usable()
            self._status.raise_recoverable(self._context.config)

    def check(self) -> None:
        refuse_in_capture(self._context.device, "check()", "Call it after the replay.")
        if not self._scheduler.closed:
            self.raise_unseen()
            self._raise_fatal()
        self._scheduler.require_running()

    def raise_unseen(self) -> None:
        """Waits for the GPU, and raises any fault that has not been raised yet."""
        self._scheduler.streams.drain()
        if not self._status.fatal_raised:
            self._raise_fatal()
        self._status.raise_unseen(self._context.config)
        cast_faults.raise_any()

    def raise_spoilt_gradients(self) -> None:
        """Raises a fault of the backward passes that the GPU has finished."""
        if not (self._scheduler.closed or self._status.fatal_raised):
            self._raise_fatal()
            self._status.raise_spoilt_gradients()

    def is_broken(self) -> bool:
        """Whether a call has raised an error after which no other can be made."""
        return bool(self._scheduler.stopped) or self._status.fatal_raised

    def mask(self, ranks: range, masked: bool) -> None:
        """Masks or unmasks ranks here alone. Unmasking catches up with any that masked this one."""
        self.require_usable()
        transport, cause = self._scheduler.transport, status.MASKED * masked
        assert transport is not None
        self._scheduler.barriers.forget()
        with self._scheduler.streams:
            transport.silent[ranks.start : ranks.stop].fill_(cause)
            for rank in ranks:
                self._status.record(status.SILENT + rank, cause)
            if not masked:
                transport.rejoin()
