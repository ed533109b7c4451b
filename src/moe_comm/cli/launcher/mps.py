"""A private MPS daemon, under which ranks that share a GPU run at once and do not take turns."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

_CONTROL = "nvidia-cuda-mps-control"


@contextmanager
def private_mps() -> Iterator[dict[str, str]]:
    """Yields the variables that its clients need; none if it could not be started."""
    if "CUDA_MPS_PIPE_DIRECTORY" in os.environ:  # The caller has a daemon already.
        yield {"CUDA_MPS_PIPE_DIRECTORY": os.environ["CUDA_MPS_PIPE_DIRECTORY"]}
        return
    if shutil.which(_CONTROL) is None:
        yield {}
        return
    with tempfile.TemporaryDirectory(prefix="mps", ignore_cleanup_errors=True) as folder:
        variables = {"CUDA_MPS_PIPE_DIRECTORY": folder, "CUDA_MPS_LOG_DIRECTORY": folder}

        def control(*flags: str, command: str = "") -> int:
            return subprocess.run(
                [_CONTROL, *flags],
                input=command.encode(),
                env=os.environ | variables,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=60,
            ).returncode

        try:
            yield {} if control("-d") else variables
        finally:
            control(command="quit -t 10\n")
