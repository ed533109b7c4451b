"""Described hosts, read from system trees as real ones are, and the doctor's report on them."""

import json
import os

import pytest
from support.harness import DATA

from moe_comm.cli import diagnostics, doctor
from moe_comm.cluster import host
from moe_comm.cluster.gpus import Gpu

DOWN = {f"sys/class/infiniband/mlx5_{n}/ports/1/state": "1: DOWN\n" for n in range(8)}
VERSIONS = {"moe_comm": "1", "triton": "3.6.0", "cuda": "13.0", "nvcc": "13.0"}


@pytest.fixture
def machine(tmp_path_factory, monkeypatch):
    """Reads a described host. `files` changes its tree, in which None removes a file."""

    def read(description, name="a", files=None, variables=None, nics=None, gpu=None, **changes):
        path = DATA / "machines" / f"{description}.json"
        facts, root = json.loads(path.read_text()) | changes, tmp_path_factory.mktemp("root")
        tree = facts["files"]
        for nic in facts["nics"][:1]:
            nic |= nics or {}
        devices = ((nic, number) for nic in facts["nics"] for number in range(nic["count"]))
        for verbs, (nic, number) in enumerate(devices):
            device = nic["name"].format(number)
            for file, text in nic["files"].items():
                tree[f"sys/class/infiniband/{device}/{file}"] = text.format(number)
            tree[f"sys/class/infiniband_verbs/uverbs{verbs}/ibdev"] = f"{device}\n"
            tree[f"dev/infiniband/uverbs{verbs}"] = ""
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
        made = diagnostics.Machine(name, versions, "nvcc", gpus, found, [])
        return made._replace(plugins=made.plugins + ("gpunetio",) * (facts["nvshmem"] >= "3.7"))

    return read


def diagnose(*machines):
    result = doctor.report([(m, index) for m in machines for index in range(len(m.gpus))])
    result = json.loads(json.dumps(result))
    assert all(finding["remedy"].endswith(".") for finding in result["findings"])
    return result, " ".join(" ".join(doctor.lines(result)).split())


def cluster(machine, description, **changes):
    return diagnose(*(machine(description, name, **changes) for name in "ab"))


def nvshmem(**variables):
    return {"variables": {f"NVSHMEM_{name}": value for name, value in variables.items()}}
