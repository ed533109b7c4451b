"""A private MPS daemon, under which ranks that share a GPU run at once and do not take turns."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import product

_CONTROL = "nvidia-cuda-mps-control"
_PIPES = "CUDA_MPS_PIPE_DIRECTORY"


def _ask(command: str, pipes: str) -> str:
    environment, nowhere = os.environ | {_PIPES: pipes}, subprocess.DEVNULL
    return subprocess.run(
        _CONTROL,
        input=command,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=nowhere,
        text=True,
        timeout=20,
    ).stdout


@contextmanager
def private_mps() -> Iterator[dict[str, str]]:
    """Yields the variables that its clients need; none if it could not be started."""
    if _PIPES in os.environ:  # The caller has a daemon already.
        yield {_PIPES: os.environ[_PIPES]}
        return
    if shutil.which(_CONTROL) is None:
        yield {}
        return
    with tempfile.TemporaryDirectory(prefix="mps", ignore_cleanup_errors=True) as folder:
        variables = {_PIPES: folder, "CUDA_MPS_LOG_DIRECTORY": folder}
        nowhere, environment = subprocess.DEVNULL, os.environ | variables
        try:
            failed = subprocess.call(
                [_CONTROL, "-d"],
                stdin=nowhere,
                stdout=nowhere,
                stderr=nowhere,
                env=environment,
                timeout=60,
            )
            yield {} if failed else variables
        finally:
            _ask("quit -t 10\n", folder)


def end_gpu_work(processes: Sequence[int], variables: Mapping[str, str]) -> None:
    """Comes before processes with those variables are killed.

    To kill an MPS client whose kernels are running can fail every other client of its server.
    """
    if not (processes and _PIPES in variables and shutil.which(_CONTROL)):
        return
    servers = list[str]()
    with suppress(subprocess.TimeoutExpired):
        servers = _ask("get_server_list\n", variables[_PIPES]).split()
    for process, server in product(processes, filter(str.isdecimal, servers)):
        with suppress(subprocess.TimeoutExpired):
            _ask(f"terminate_client {server} {process}\n", variables[_PIPES])
