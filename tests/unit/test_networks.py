"""The choice of a network and of NVSHMEM's variables, on described hosts, and a failed start."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import machines
from support.machines import DOWN, cluster, diagnose, nvshmem

from moe_comm import MoECommError
from moe_comm.cluster import host
from moe_comm.cluster.group import Group
from moe_comm.transports import select
from moe_comm.transports.nvshmem import bootstrap, build

machine = machines.machine
RELAXED = "NVSHMEM_IB_ENABLE_RELAXED_ORDERING"
CLOSED = {f"dev/infiniband/uverbs{n}": None for n in range(64)}
NO_PEERMEM = {"sys/module/nvidia_peermem/version": None}
ETHERNET = {"sys/class/infiniband/mlx5_0/ports/1/link_layer": "Ethernet\n"}


NEW, DOCA = {"nvshmem": "3.7.2"}, nvshmem(REMOTE_TRANSPORT="gpunetio")
UCX = nvshmem(REMOTE_TRANSPORT="ucx") | {"libraries": [host.VERBS, host.UCP, host.GDRAPI]}
R610 = {"proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX Open Kernel Module 610.10 Release"}
NOT_ROOT = {"sys/class/infiniband/ibp115s0f0/device/vpd": None}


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
        ("roce-wrong-gid", NEW | nvshmem(IB_GID_INDEX="2"), "ibgda", "RoCE v1 or link-local"),
        ("roce-wrong-gid", NEW | nvshmem(IB_GID_INDEX="3"), "ibgda", "No problems"),
        ("roce-wrong-gid", NEW | nvshmem(IB_GID_INDEX="-1"), "ibgda", "No problems"),
        ("b200-roce", {"nvshmem": "3.4.5"}, "ibrc", 'ah", so puts go through IBRC'),
        ("b200-roce", {"nvshmem": "3.4.5"} | nvshmem(IB_ENABLE_IBGDA="1"), "ibgda", "create ah"),
        (
            "b200-roce",
            {"nics": {"count": 0}},
            None,
            "no RDMA NIC, but for ports that manage NVLink",
        ),
        ("b200-roce", nvshmem(HCA_LIST="^mlx5_7"), None, "NVSHMEM_HCA_LIST=mlx5_0:1,"),
        ("b200-efa", {}, "libfabric", "No problems"),
        ("b200-efa", {"files": NOT_ROOT}, "libfabric", "No problems"),
        ("infiniband", {"gpu": {"rdma_ordering": 0}}, "ibrc", "Install NVSHMEM 3.7.2"),
        ("infiniband", {"gpu": {"rdma_ordering": 0}} | NEW, "ibgda", "No problems"),
        ("infiniband", {"gpu": {"rdma_ordering": 0}} | nvshmem(IB_ENABLE_IBGDA="1"), None, "flush"),
        ("infiniband", nvshmem(DISABLE_DATA_DIRECT="0"), "ibgda", "read too early"),
        ("infiniband", nvshmem(REMOTE_TRANSPORT="ibdevx"), "ibdevx", "No problems"),
        ("infiniband", nvshmem(REMOTE_TRANSPORT="IBRC"), "ibgda", "No problems"),
        ("infiniband", nvshmem(REMOTE_TRANSPORT="ibgda"), None, "names no remote transport"),
        ("infiniband", nvshmem(REMOTE_TRANSPORT="verbs"), None, "has no transport 'verbs'"),
        ("infiniband", DOCA, None, "or install NVSHMEM 3.7 or later"),
        ("infiniband", DOCA | NEW, "gpunetio", "8 ranks, over gpunetio"),
        ("infiniband", DOCA | NEW | {"libraries": [host.VERBS]}, None, "libmlx5.so.1 cannot"),
        ("infiniband", NEW | nvshmem(GPUNETIO_ENABLE_GDAKI="1"), None, "needs NVSHMEM_REMOTE"),
        (
            "infiniband",
            NEW | nvshmem(REMOTE_TRANSPORT="gpunetio", IB_ENABLE_IBGDA="1"),
            "ibgda",
            "not through gpunetio",
        ),
        ("infiniband", UCX, None, "UCX needs GDRCopy"),
        ("infiniband", UCX | {"files": {"dev/gdrdrv": ""}}, "ucx", "No problems"),
        ("infiniband", UCX | {"nvshmem": "3.9.1", "files": R610}, "ucx", "No problems"),
        ("infiniband", nvshmem(REMOTE_TRANSPORT="ucx"), None, "libucp.so.0 cannot be loaded"),
        ("efa", {"libraries": [host.FABRIC]}, None, "EFA needs GDRCopy"),
        (
            "efa",
            {"files": {"dev/gdrdrv": None, "dev/gdrdrv/no-device": ""}},
            None,
            "EFA needs GDRCopy",
        ),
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
        ("infiniband", {"files": ETHERNET}, "ibgda", "No problems"),
        (
            "infiniband",
            {"files": ETHERNET} | NEW | nvshmem(HCA_LIST="^mlx5_1"),
            "ibgda",
            "LIST=mlx5_2:1,",
        ),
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
        "NVSHMEM_DISABLE_DATA_DIRECT": "1",
        "NVSHMEM_HCA_PREFIX": "ibp",
    }
    assert machine("ibgda-without-driver-settings", **NEW).network.variables == {RELAXED: "0"}
    doca = machine("infiniband", **DOCA | NEW | GDRCOPY).network.variables
    assert doca == {"NVSHMEM_GPUNETIO_ENABLE_GDAKI": "1", RELAXED: "0"}


@pytest.mark.parametrize("description", ["b200-roce", "b200-infiniband"])
@pytest.mark.parametrize(
    "changes", [{}, {"files": NOT_ROOT}, {"variables": {"NCCL_IB_HCA": "^none"}}]
)
def test_ports_that_manage_nvlink_are_left_out(description, changes, machine):
    network = machine(description, **changes).network
    assert network.kind == "ibgda" and not network.findings
    assert network.variables["NVSHMEM_HCA_LIST"] == ",".join(f"mlx5_{n}:1" for n in range(8))
    assert "NVSHMEM_HCA_PREFIX" not in network.variables


def test_a_slower_network_is_not_taken_silently(machine):
    (slower,) = machine("b200-roce", nvshmem="3.4.5").network.slower
    assert "Install NVSHMEM 3.5" in slower.remedy and not machine("b200-roce").network.slower


def test_gdrcopy_is_used_on_all_hosts_or_on_none(machine):
    result, text = diagnose(machine("infiniband", "a", **GDRCOPY), machine("infiniband", "b"))
    first, second = (each["network"]["variables"] for each in result["machines"])
    assert first == second | {"NVSHMEM_DISABLE_GDRCOPY": "1"} and first[RELAXED] == "0"
    assert result["transport"] == "nvshmem" and "some hosts lack GDRCopy" in text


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
    on_infiniband = machine("infiniband", variables=given, **NEW).network.variables
    assert {*on_infiniband} == {"NVSHMEM_IB_ENABLE_IBGDA", RELAXED}
    found = machine("b200-roce", variables=given).network.variables
    assert {*found} == {"NVSHMEM_IB_TRAFFIC_CLASS", "NVSHMEM_IB_ENABLE_IBGDA", RELAXED}
    assert found["NVSHMEM_IB_TRAFFIC_CLASS"] == "106"

    roce = machine("roce-wrong-gid")
    wrong = {"NCCL_IB_GID_INDEX": roce.host.variables["NVSHMEM_IB_GID_INDEX"]}
    network = roce._replace(host=roce.host._replace(variables=wrong)).network
    assert network.kind is None and network.findings[0].problem.startswith("NCCL_IB_GID_INDEX=")


def failed_start():
    native = mock.Mock(**{"world.return_value": None, "unique_id.return_value": b""})
    native.start.return_value = None
    native.start.side_effect = RuntimeError("status 7") if dist.get_rank() else None
    with mock.patch.object(bootstrap, "_state", bootstrap._State()):
        for says in "^on rank 1, status 7", "starts only once.* status 7":
            with pytest.raises(MoECommError, match=f"{says}.*rail-only.*ENABLE_IBGDA=0"):
                bootstrap.join(native, Group(None), torch.device("cpu"), {}, "ibgda")
    return native.start.call_count


def test_a_failed_start_names_its_remedies_and_is_not_repeated(on_ranks):
    assert on_ranks(2, failed_start) == [1, 1]


def on_two_hosts(hosts, gpu):
    """A constructor, as far as its first use of the GPU."""
    rank, logged = dist.get_rank(), []
    context = mock.Mock(**{"device": torch.device("cuda", 0), "limits.arch": 90})
    with (
        mock.patch.object(select, "_gpu", lambda _: gpu._replace(uuid=str(rank))),
        mock.patch.multiple(
            host, read_host=lambda: hosts[rank], identity=lambda: f"host{rank} {rank}"
        ),
        mock.patch.multiple(select, replace=lambda c, **_: c, _warn_once=logged.append),
        mock.patch.multiple(
            build, nvshmem_version=lambda: (3, 4, 5), nvshmem_plugins=lambda: ("ibrc",)
        ),
        mock.patch.object(build, "load", side_effect=RuntimeError("far enough")),
        pytest.raises(MoECommError, match="far enough"),
    ):
        select._open_nvshmem(Group(None), context, None)
    return " ".join(logged)


def test_a_constructor_warns_of_a_slower_network_on_any_host(machine, on_ranks):
    first, second = machine("b200-roce"), machine("b200-roce", **GDRCOPY)
    said, silent = on_ranks(2, on_two_hosts, (first.host, second.host), first.gpus[0])
    assert "so puts go through IBRC" in said and "some hosts lack GDRCopy" in said and not silent
