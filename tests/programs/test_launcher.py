"""The pool of local ranks."""

import os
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
