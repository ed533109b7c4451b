"""The pool of local ranks."""

import os
import signal
import time

import pytest
from support import programs

from moe_comm import MoECommError
from moe_comm.cli.launcher.pool import RankPool

# Stands in for MPS, and notes for each client that it is told to end how many ranks are alive.
CONTROL = """#!/bin/sh
cd "$CUDA_MPS_PIPE_DIRECTORY"
read command server client
[ "$command" = get_server_list ] && echo 77 && exit
alive=$(for rank in $(cat ranks); do kill -0 $rank && echo $rank; done | wc -l)
echo $command $server $client $alive >> log
"""

PROGRAM = """
import os
from moe_comm.cli.launcher.pool import RankPool

ON_IMPORT = os.environ.get("FOR_THE_DRIVER")

def seen():
    return ON_IMPORT

if __name__ == "__main__":
    for value in "first", "second":
        with RankPool(1, {"FOR_THE_DRIVER": value}) as pool:
            print(*pool.run(seen))
"""

# Its ranks share a GPU that does not exist. They tell their parent to end, and stay busy.
ENDED = """
import os, pathlib, sys, time, torch
from moe_comm.cli.launcher.launch import run_ranks

def stay(parent):
    pathlib.Path(sys.argv[1], f"rank{os.getpid()}").touch()
    torch.distributed.barrier()
    if torch.distributed.get_rank() == 0:
        os.kill(parent, int(sys.argv[2]))
    time.sleep(100)

if __name__ == "__main__":
    run_ranks(2, True, stay, os.getpid())
"""


def test_ranks_have_their_variables_before_they_import_the_program(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    done = programs.python(tmp_path / "program.py")
    assert done.stdout.split() == ["first", "second"], done.stderr


def test_stuck_ranks_have_their_gpu_work_ended_before_any_is_killed(tmp_path, monkeypatch):
    (tmp_path / "nvidia-cuda-mps-control").write_text(CONTROL)
    (tmp_path / "nvidia-cuda-mps-control").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    variables = {"CUDA_MPS_PIPE_DIRECTORY": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    with RankPool(2, variables) as pool:
        ranks = pool.run(os.getpid)
        (tmp_path / "ranks").write_text(" ".join(map(str, ranks)))
        with pytest.raises(MoECommError, match="did not finish"):
            pool.run(time.sleep, 60, limit=0.1)
    told = (tmp_path / "log").read_text().splitlines()
    assert told == [f"terminate_client 77 {rank} 2" for rank in ranks]
    assert not any(os.path.exists(f"/proc/{rank}") for rank in ranks)


def test_a_terminated_program_ends_its_ranks_and_its_mps_daemon(tmp_path, monkeypatch):
    (tmp_path / "program.py").write_text(ENDED)
    control = tmp_path / "nvidia-cuda-mps-control"
    control.write_text(f"#!/bin/sh\necho $1 $(cat) >> {tmp_path}/log")
    control.chmod(0o755)
    monkeypatch.delenv("CUDA_MPS_PIPE_DIRECTORY", raising=False)
    variables = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}
    done = programs.python(tmp_path / "program.py", tmp_path, signal.SIGTERM.value, **variables)
    assert done.returncode == 128 + signal.SIGTERM, done.stderr
    told = (tmp_path / "log").read_text().splitlines()
    assert (told[0], told[-1]) == ("-d", "quit -t 10")
    ranks = [path.name.removeprefix("rank") for path in tmp_path.glob("rank*")]
    assert len(ranks) == 2 and not any(os.path.exists(f"/proc/{rank}") for rank in ranks)
