"""Starting whole Python programs."""

import os
import socket
import subprocess
import sys


def environment(**variables):
    path = os.pathsep.join(sys.path)
    return os.environ | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", **variables}


def python(*args, **variables):
    command, env = [sys.executable, *map(str, args)], environment(**variables)
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=240)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def torchrun(*args, **variables):
    address = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    return python("-m", "torch.distributed.run", "--nproc-per-node=2", *address, *args, **variables)
