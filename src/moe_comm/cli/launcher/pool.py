"""Ranks in child processes that stay up and run one function after another."""

import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from multiprocessing import spawn
from multiprocessing.connection import Connection, wait
from types import ModuleType
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist

from moe_comm.cli.launcher.mps import end_gpu_work
from moe_comm.errors import MoECommError

T = TypeVar("T")


@contextmanager
def _without_main() -> Iterator[dict[str, Any]]:
    """Processes that start here do not import the main module. It yields how to, for `prepare`.

    An import may start the CUDA driver, which reads its variables once. A rank that did so before
    it had them would not be a client of MPS.
    """
    main, data = sys.modules["__main__"], spawn.get_preparation_data("rank")
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield {name: value for name, value in data.items() if name.startswith("init_main")}
    finally:
        sys.modules["__main__"] = main


def _serve(
    rank: int,
    size: int,
    store: str,
    variables: dict[str, str],
    main: dict[str, Any],
    pipe: Connection,
) -> None:
    os.environ.clear()
    os.environ.update(variables, GLOO_SOCKET_IFNAME="lo")
    spawn.prepare(main)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends its ranks.
    torch.set_num_threads(1)
    if torch.cuda.is_available():
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    try:
        while True:
            function, args, kwargs = pipe.recv()
            try:
                pipe.send((True, function(*args, **kwargs)))
            except BaseException:
                pipe.send((False, traceback.format_exc()))
    except (EOFError, OSError):  # The parent has hung up.
        dist.destroy_process_group()


class RankPool:
    """The ranks form the default gloo group, on loopback, and share the GPUs round robin."""

    def __init__(self, size: int, variables: Mapping[str, str] | None = None) -> None:
        # PyTorch is imported once, by a server that never touches CUDA and forks the ranks.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch"])
        self._folder = tempfile.TemporaryDirectory(prefix="moe_comm")
        self._pipes: list[Connection] = []
        self._processes = []
        self._environment = environment = {**os.environ, **(variables or {})}
        for rank in range(size):
            ours, theirs = context.Pipe()
            with _without_main() as main:
                args = rank, size, f"{self._folder.name}/store", environment, main, theirs
                process = context.Process(target=_serve, args=args, daemon=True)
                process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    @property
    def closed(self) -> bool:
        return not self._pipes

    def run(
        self, function: Callable[..., T], *args: Any, limit: float = 600, **kwargs: Any
    ) -> list[T]:
        """Each rank's result. A failure on any rank, or `limit` seconds, closes the pool."""
        if self.closed:
            raise MoECommError("these ranks have ended. Start a new pool.")
        results: dict[Connection, T] = {}
        deadline = time.monotonic() + limit
        try:
            for pipe in self._pipes:
                pipe.send((function, args, kwargs))
            while waiting := [pipe for pipe in self._pipes if pipe not in results]:
                ready = wait(waiting, max(deadline - time.monotonic(), 0))
                if not ready:
                    ranks = [self._pipes.index(pipe) for pipe in waiting]
                    raise MoECommError(f"ranks {ranks} did not finish within {limit:g} s")
                for pipe in waiting:
                    if pipe in ready:
                        results[pipe] = self._receive(pipe)
        except BaseException:
            self.close(grace=0.5)
            raise
        return [results[pipe] for pipe in self._pipes]

    def _receive(self, pipe: Connection) -> Any:
        rank = self._pipes.index(pipe)
        try:
            succeeded, value = pipe.recv()
        except (EOFError, OSError):
            self._processes[rank].join(5)
            codes = [process.exitcode for process in self._processes]
            raise MoECommError(f"rank {rank} exited. All ranks' exit codes: {codes}") from None
        if not succeeded:
            raise MoECommError(f"rank {rank} failed:\n{value}")
        return value

    def close(self, grace: float = 20) -> None:
        for pipe in self._pipes:
            pipe.close()
        deadline = time.monotonic() + grace
        for process in self._processes:
            process.join(max(deadline - time.monotonic(), 0))
        # Their kernels may be waiting for each other, so none is killed before all have stopped.
        stuck = [process for process in self._processes if process.is_alive()]
        end_gpu_work([process.pid or 0 for process in stuck], self._environment)
        for process in stuck:
            process.kill()
            process.join()
        self._pipes, self._processes = [], []
        self._folder.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
