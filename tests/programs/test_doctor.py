"""`moe-comm doctor`, on system trees and on this machine."""

import json
import subprocess
import sys

import pytest
import torch
from support import machines
from support.machines import DOWN, cluster, diagnose, nvshmem
from support.programs import environment, free_port, python, torchrun

from moe_comm.cli import main

GPU = torch.cuda.is_available()
machine = machines.machine


def test_a_healthy_cluster(machine):
    result, text = cluster(machine, "infiniband")
    assert result["nodes"] == [[*range(8)], [*range(8, 16)]] and not result["findings"]
    for fact in (
        "hosts a b ",
        "nvshmem 3.4.5, driver 580.95.05",
        "8 x NVIDIA H100 80GB HBM3, sm_90, 132 SMs, 18 NVLinks",
        "56 of 56 pairs",
        "mlx5_7:1 (InfiniBand, 400 Gb/sec (4X NDR), ACTIVE)",
        "nvidia_peermem yes, PeerMappingOverride yes, GDRCopy no",
        "ibgda, with GPU doorbells",
        "nvshmem: 2 nodes of 8 ranks, over ibgda",
    ):
        assert fact in text


def test_pcie_only_l20s(machine):
    result, text = diagnose(machine("pcie-l20"))
    assert result["transport"] == "nvshmem" and "speed of PCIe" in text and "error" not in text
    result, text = diagnose(machine("pcie-l20", no_peer_access=True))
    assert result["transport"] == "collective" and "0 of 56 pairs" in text
    assert "error GPUs [0, 1, 2, 3, 4, 5, 6, 7] lack peer access" in text and "ACS" in text
    assert "error there is no RDMA NIC" in cluster(machine, "pcie-l20")[1]


def test_one_node_needs_no_network(machine):
    result, text = diagnose(machine("roce-wrong-gid"))
    assert result["transport"] == "nvshmem" and "warning NVSHMEM_IB_GID_INDEX=5" in text


def test_ranks_are_compared(machine):
    other = machine("infiniband", "b", nvshmem="3.5.19", files=DOWN, **nvshmem(QP_DEPTH="512"))
    _, text = diagnose(machine("infiniband"), other)
    assert "error the version of nvshmem differs: 3.4.5 on ranks [0, 1," in text
    assert "warning NVSHMEM_QP_DEPTH differs" in text and "mlx5_7:1. On b." in text
    short = machine("infiniband", "b")
    _, text = diagnose(machine("infiniband"), short._replace(gpus=short.gpus[:4]))
    assert "error the hosts are unequal, with [4, 8] ranks. remedy Start as many" in text


@pytest.mark.parametrize(
    ("versions", "says"),
    [({"nvcc": None}, "CUDA_HOME"), ({"nvshmem": None}, "pip install nvidia-nvshmem-cu13")],
)
def test_missing_software(versions, says, machine):
    found = machine("infiniband")
    result, text = diagnose(found._replace(versions=found.versions | versions))
    assert result["transport"] == "collective" and says in text


def test_a_broken_driver_and_compiler_give_no_traceback(monkeypatch, tmp_path, capsys):
    def broken(index):
        raise RuntimeError("CUDA driver initialization failed")

    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "nvcc").touch(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", broken)
    assert main(["doctor"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "driver initialization failed" in text and "nvcc (OSError" in text


def test_on_this_machine():
    done = python("-m", "moe_comm", "doctor", "--json")
    result = json.loads(done.stdout)
    assert done.returncode == 0 and "Traceback" not in done.stderr
    assert result["transport"] == ("nvshmem" if GPU else "collective")
    assert len(result["machines"][0]["gpus"]) == torch.cuda.device_count()
    assert result["machines"][0]["versions"]["torch"] == torch.__version__


def test_under_torchrun():
    done = torchrun("-m", "moe_comm", "doctor", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    exchange = json.loads(done.stdout)["exchange"]
    assert exchange["ranks"] == 2 and not exchange["wrong_ranks"] and exchange["combine_us"] > 0
    assert exchange["transport"] == ("nvshmem" if GPU else "collective")


def test_under_slurm():
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    step = {"SLURM_STEP_NUM_TASKS": "2"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "moe_comm", "doctor"],
            env=environment(SLURM_PROCID=rank, SLURM_LOCALID=rank, **step, **address),
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    first, second = (rank.communicate(timeout=240)[0] for rank in ranks)
    assert "(2 ranks over" in first and not second
    done = python("-m", "moe_comm", "doctor", SLURM_PROCID="0", **step)
    assert done.returncode == 1 and "MASTER_ADDR is not set" in done.stdout
