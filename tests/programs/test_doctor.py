"""`moe-comm doctor`, on system trees and on this machine."""

import json
import os
import subprocess
import sys

import pytest
import torch
from support.harness import DATA
from support.programs import environment, free_port, python, torchrun

from moe_comm.cli import diagnostics, doctor, main
from moe_comm.cluster import host
from moe_comm.cluster.gpus import Gpu

GPU = torch.cuda.is_available()
RELAXED = "NVSHMEM_IB_ENABLE_RELAXED_ORDERING"
VERSIONS = {"moe_comm": "1", "triton": "3.6.0", "cuda": "13.0", "nvcc": "13.0"}


@pytest.fixture
def machine(tmp_path_factory, monkeypatch):
    """Reads a described host. `files` changes its tree, in which None removes a file."""

    def read(description, name="a", files=None, variables=None, nics=None, gpu=None, **changes):
        path = DATA / "machines" / f"{description}.json"
        facts, root = json.loads(path.read_text()) | changes, tmp_path_factory.mktemp("root")
        tree = facts["files"]
        for nic in facts["nics"]:
            nic |= nics or {}
            for number in range(nic["count"]):
                device = nic["name"].format(number)
                tree |= {f"sys/class/infiniband/{device}/{k}": v for k, v in nic["files"].items()}
                tree[f"sys/class/infiniband_verbs/uverbs{number}/ibdev"] = f"{device}\n"
                tree[f"dev/infiniband/uverbs{number}"] = ""
        for file, text in (tree | (files or {})).items():
            if text is not None:
                (root / file).parent.mkdir(parents=True, exist_ok=True)
                (root / file).write_text(text)
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", facts["variables"] | (variables or {}))
            patch.setattr(host, "_loads", facts["libraries"].__contains__)
            found = host.read_host(root)
        count, fields = facts["gpus"].pop("count"), facts["gpus"] | (gpu or {})
        uuids = [f"{name}{index}" for index in range(count)]
        gpus = [Gpu(uuid=uuid, **fields) for uuid in uuids]
        if changes.get("no_peer_access"):
            gpus = [gpu._replace(no_access=tuple({*uuids} - {gpu.uuid})) for gpu in gpus]
        versions = VERSIONS | {"nvshmem": facts["nvshmem"], "driver": found.driver}
        return diagnostics.Machine(name, versions, "nvcc", gpus, found, [])

    return read


def diagnose(*machines):
    result = doctor.report([(m, index) for m in machines for index in range(len(m.gpus))])
    result = json.loads(json.dumps(result))
    assert all(finding["remedy"].endswith(".") for finding in result["findings"])
    return result, " ".join(" ".join(doctor.lines(result)).split())


def cluster(machine, description, **changes):
    return diagnose(*(machine(description, name, **changes) for name in "ab"))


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


DOWN = {f"sys/class/infiniband/mlx5_{n}/ports/1/state": "1: DOWN\n" for n in range(8)}
CLOSED = {f"dev/infiniband/uverbs{n}": None for n in range(64)}
NO_PEERMEM = {"sys/module/nvidia_peermem/version": None}
ETHERNET = {"sys/class/infiniband/mlx5_0/ports/1/link_layer": "Ethernet\n"}


def nvshmem(**variables):
    return {"variables": {f"NVSHMEM_{name}": value for name, value in variables.items()}}


@pytest.mark.parametrize(
    ("description", "changes", "network", "says"),
    [
        ("many-devices", {}, None, "20 RDMA devices, and NVSHMEM 3.2.5 crashes with more than 16"),
        ("many-devices", {"nvshmem": "3.4.5"}, "ibgda", "No problems"),
        ("infiniband", {"nics": {"count": 49}}, None, "at most 48 of /dev/infiniband/uverbs*"),
        (
            "roce-wrong-gid",
            {},
            None,
            'ah". remedy Unset it, so that NVSHMEM chooses, or set it to 3',
        ),
        ("roce-wrong-gid", nvshmem(IB_GID_INDEX="2"), "ibgda", "RoCE v1 or link-local"),
        ("roce-wrong-gid", nvshmem(IB_GID_INDEX="3"), "ibgda", "No problems"),
        ("roce-wrong-gid", nvshmem(IB_GID_INDEX="-1"), "ibgda", "No problems"),
        ("ibgda-without-driver-settings", {}, "ibgda", "=1 asks for, lacks the driver setting"),
        ("ibgda-without-driver-settings", {}, "ibgda", "ibgda, with CPU doorbells"),
        ("ibgda-without-driver-settings", {"nvshmem": "3.3.9"}, "ibrc", "NVreg_RegistryDwords"),
        ("infiniband", nvshmem(IB_ENABLE_IBGDA="0"), "ibrc", "No problems"),
        ("infiniband", nvshmem(IBGDA_NIC_HANDLER="cpu"), None, "needs GDRCopy"),
        ("infiniband", nvshmem(HCA_LIST="mlx5_9:1"), None, "selects no port"),
        ("infiniband", {"libraries": [host.VERBS]}, "ibrc", "IBGDA needs libmlx5.so.1"),
        ("infiniband", {"libraries": []}, None, "libibverbs.so.1 cannot be loaded"),
        ("infiniband", {"files": DOWN}, None, "not active: mlx5_0:1"),
        ("infiniband", {"files": CLOSED}, None, "cannot open any active NIC"),
        ("infiniband", {"files": NO_PEERMEM}, "ibgda", "No problems"),
        ("infiniband", {"files": NO_PEERMEM, "gpu": {"dmabuf": False}}, None, "modprobe"),
        ("infiniband", {"files": ETHERNET}, "ibgda", "NVSHMEM_HCA_LIST=mlx5_1,"),
        ("infiniband", {"files": ETHERNET} | nvshmem(HCA_LIST="^mlx5_0"), "ibgda", "No problems"),
        ("efa", {}, "libfabric", "No problems"),
        ("efa", {"files": {"dev/gdrdrv": None}}, None, "EFA needs GDRCopy"),
    ],
)
def test_networks(description, changes, network, says, machine):
    result, text = cluster(machine, description, **changes)
    assert result["machines"][0]["network"]["kind"] == network and says in text, text
    assert result["transport"] == ("nvshmem" if network else "collective")
    assert any(f["severity"] == "error" for f in result["findings"]) == (network is None)


def test_variables_for_a_network(machine):
    assert machine("efa").network.variables == {
        "NVSHMEM_REMOTE_TRANSPORT": "libfabric",
        "NVSHMEM_LIBFABRIC_PROVIDER": "efa",
        "FI_EFA_ENABLE_SHM_TRANSFER": "0",
    }
    slingshot = machine("efa", nics={"count": 0}, files={"sys/class/cxi/cxi0/dev": ""}).network
    assert slingshot.variables["NVSHMEM_DISABLE_CUDA_VMM"] == "1"
    assert machine("infiniband", nics={"name": "ibp{}s0"}).network.variables == {
        RELAXED: "0",
        "NVSHMEM_IB_ENABLE_IBGDA": "1",
        "NVSHMEM_HCA_PREFIX": "ibp",
    }
    assert machine("ibgda-without-driver-settings").network.variables == {RELAXED: "0"}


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


GDRCOPY = {
    "files": {"dev/gdrdrv": ""},
    "libraries": ["libibverbs.so.1", "libmlx5.so.1", "libgdrapi.so.2"],
}


@pytest.mark.parametrize(
    ("changes", "value"),
    [
        ({}, "0"),
        (nvshmem(IB_ENABLE_IBGDA="0"), "0"),
        ({"files": GDRCOPY["files"]}, "0"),
        (GDRCOPY | nvshmem(DISABLE_GDRCOPY="1"), "0"),
        (GDRCOPY, None),
    ],
)
def test_relaxed_ordering_is_off_unless_gdrcopy_carries_the_flags(changes, value, machine):
    assert machine("infiniband", **changes).network.variables.get(RELAXED) == value


def test_relaxed_ordering_that_the_user_asks_for(machine):
    for ibgda, transport, severity in ("1", "nvshmem", "warning"), ("0", "collective", "error"):
        changes = nvshmem(IB_ENABLE_RELAXED_ORDERING="1", IB_ENABLE_IBGDA=ibgda)
        result, text = cluster(machine, "infiniband", **changes)
        assert result["transport"] == transport and f"{severity} {RELAXED}=1 without" in text


@pytest.mark.parametrize(
    ("nccl", "ports"),
    [
        ("mlx5_1", [1, 10, 11]),
        ("=mlx5_1,mlx5_3:1,mlx5_4:2", [1, 3]),
        ("^mlx5_1,mlx5_0", [*range(2, 10)]),
        ("^=mlx5_1", [0, *range(2, 12)]),
        ("irdma", None),
    ],
)
def test_nccls_choice_of_nics_is_followed(nccl, ports, machine):
    network = machine("infiniband", nics={"count": 12}, variables={"NCCL_IB_HCA": nccl}).network
    expected = ports and ",".join(f"mlx5_{number}:1" for number in ports)
    assert network.kind == "ibgda" and network.variables.get("NVSHMEM_HCA_LIST") == expected


def test_nccls_other_settings_yield_to_nvshmems(machine):
    given = {"NCCL_IB_TC": "106", "NCCL_IB_SL": "3", "NCCL_IB_GID_INDEX": "-1"}
    given |= {"NVSHMEM_IB_SL": "1", "NCCL_IB_HCA": "mlx5_0", "NVSHMEM_HCA_PE_MAPPING": "mlx5_1:1:8"}
    found = machine("infiniband", variables=given).network.variables
    assert {*found} == {"NVSHMEM_IB_TRAFFIC_CLASS", "NVSHMEM_IB_ENABLE_IBGDA", RELAXED}
    assert found["NVSHMEM_IB_TRAFFIC_CLASS"] == "106"

    roce = machine("roce-wrong-gid")
    wrong = {"NCCL_IB_GID_INDEX": roce.host.variables["NVSHMEM_IB_GID_INDEX"]}
    network = roce._replace(host=roce.host._replace(variables=wrong)).network
    assert network.kind is None and network.findings[0].problem.startswith("NCCL_IB_GID_INDEX=")
