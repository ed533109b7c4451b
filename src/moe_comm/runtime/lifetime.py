"""Ends the dispatchers that nobody closes: those that are dropped, and those left at exit."""

import atexit
import logging
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch

from moe_comm.cluster import gloo_threads
from moe_comm.errors import MoECommError
from moe_comm.formats import cast_faults
from moe_comm.runtime.scheduler import Scheduler
from moe_comm.runtime.streams import Streams
from moe_comm.transports.base import Transport
from moe_comm.transports.context import RankContext
from moe_comm.utils.aside import run_waiting, when_idle

_open: "weakref.WeakKeyDictionary[Scheduler, tuple[RankContext, int]]" = weakref.WeakKeyDictionary()


def _log_all(raise_one: Callable[[], None]) -> None:
    """Logs the faults that no call is left to raise."""
    while True:
        try:
            return raise_one()
        except (MoECommError, ValueError) as error:
            logging.getLogger("moe_comm").error(
                "moe_comm's last results were wrong, and no call has raised this. %s: %s",
                *(type(error).__name__, error),
            )


def _log_unseen(context: RankContext) -> None:
    _log_all(partial(context.status.raise_unseen, context.config))


def _end(transport: Transport) -> None:
    transport.close()
    _log_unseen(transport.context)


def _dropped(transport: Transport, streams: Streams, pid: int) -> None:
    when_idle(streams.device, pid, [streams.last_eager], partial(_end, transport))


def watch(scheduler: Scheduler, transport: Transport) -> Callable[[], object]:
    """Has a transport closed once its scheduler is gone. Returns a function that cancels this."""
    _open[scheduler] = transport.context, os.getpid()
    on_drop = weakref.finalize(scheduler, _dropped, transport, scheduler.streams, os.getpid())
    on_drop.atexit = False
    return on_drop.detach


@atexit.register
def _finish() -> None:
    """Waits for queued work, which other ranks may need. It involves none of their hosts."""
    error = getattr(sys, "last_value", None)
    for scheduler, (context, pid) in list(_open.items()):
        if pid == os.getpid() and not scheduler.closed:
            with suppress(RuntimeError):
                if error is not None:
                    scheduler.leave(error)
                scheduler.streams.drain()
            if not isinstance(error, KeyboardInterrupt):  # That ends the waits itself.
                _log_unseen(context)
    with suppress(RuntimeError):
        run_waiting()
        for device in cast_faults.devices():
            if device.type == "cuda":
                torch.cuda.synchronize(device)
    _log_all(cast_faults.raise_any)
    gloo_threads.wait_until_idle()
