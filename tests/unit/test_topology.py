"""Which ranks form nodes, what stops NVSHMEM, and the variables that it is started with."""

import pytest

from moe_comm import MoECommError
from moe_comm.cluster.finding import Finding
from moe_comm.cluster.gpus import Gpu
from moe_comm.cluster.launch_faults import Process, RankInfo, launch_faults, read_process
from moe_comm.cluster.network import ENABLE_IBGDA, Network
from moe_comm.cluster.topology import TopologyPlan, domains, nodes_of, plan_topology
from moe_comm.transports.nvshmem.bootstrap import settings

IBGDA = Network("ibgda", "gpu", {ENABLE_IBGDA: "1"}, [])
IBRC = Network("ibrc", None, {}, [])
NO_NIC = Network(None, None, {}, [Finding("error", "there is no RDMA NIC", "Get one.")])


def infos(hosts, **gpu):
    return [
        RankInfo(host, Gpu("H", f"gpu{r}", 90, 132)._replace(**gpu)) for r, host in enumerate(hosts)
    ]


def runs(size, count):
    return tuple(tuple(range(size * n, size * (n + 1))) for n in range(count))


def never():
    raise AssertionError("one domain needs no network")


@pytest.mark.parametrize("size", [1, 2, 4, 8])
def test_a_node_is_a_host_of_any_size(size):
    ranks = infos([host for host in "abc" for _ in range(size)])
    assert plan_topology(ranks, None, lambda: [IBGDA] * 3) == TopologyPlan(
        runs(size, 3), 3, "ibgda", False
    )


def test_nvlink_may_span_hosts():
    racks = [infos([f"{rack}{n // 4}" for n in range(72)], fabric=rack) for rack in "ab"]
    assert plan_topology(racks[0], None, never) == TopologyPlan(runs(72, 1), 18, None, True)
    assert plan_topology(racks[0] + racks[1], None, lambda: [IBRC]).nodes == runs(72, 2)


def test_ranks_may_be_dealt_to_hosts_in_turn():
    assert plan_topology(infos("abab"), None, lambda: [IBRC]).nodes == ((0, 2), (1, 3))


def test_what_nvshmem_maps_decides():
    assert domains([(0, 1), (0, 1), (2, 3), (2, 3)]) == runs(2, 2)
    assert domains([(0, 1), (0, 1, 2), (1, 2)]) == runs(1, 3)
    assert domains([(0, 1), (1,)]) == runs(1, 2)


def test_ranks_per_node_only_cuts_domains_up():
    assert nodes_of(runs(8, 2), 4) == runs(4, 4)
    assert nodes_of(((0, 2, 4, 6), (1, 3, 5, 7)), 2) == ((0, 2), (4, 6), (1, 3), (5, 7))
    assert nodes_of(runs(4, 1), 8) == runs(4, 1)
    assert plan_topology(infos("aaaa"), 2, never).network is None
    with pytest.raises(MoECommError, match=r"ranks_per_node=8 does not divide.*\[4\]"):
        nodes_of(runs(4, 2), 8)


@pytest.mark.parametrize(
    ("ranks", "networks", "reason"),
    [
        (infos("aab"), [IBRC], r"hosts are unequal, with \[1, 2\] ranks"),
        (infos("ab", fabric="x") + infos("c", fabric="y"), [IBRC], "nodes are unequal"),
        (infos("aa", arch=75), [], "rank 0's GPU has compute capability 7.5"),
        (infos("ab"), [IBRC, NO_NIC], "2 NVLink domains, and on rank 1 there is no RDMA NIC. Get"),
        (infos("aa", no_access=("gpu0",)), [NO_NIC], "no peer access.*no RDMA NIC"),
        (infos("ab"), [IBRC, IBGDA._replace(variables={})], "different networks"),
        (infos("ab"), [IBGDA, IBRC._replace(kind="libfabric")], "different networks"),
        (infos("ab"), [IBGDA, IBRC._replace(kind="gpunetio")], "different networks"),
        (
            infos("ab"),
            [IBRC._replace(link_layer=n) for n in ("Ethernet", "InfiniBand")],
            "HCA_LIST",
        ),
    ],
)
def test_obstacles(ranks, networks, reason):
    with pytest.raises(MoECommError, match=reason):
        plan_topology(ranks, None, lambda: networks)


def test_ibgda_is_on_only_if_every_host_has_it():
    for others, on in (IBGDA, True), (IBRC, False):
        expected = plan_topology(infos("ab"), None, lambda others=others: [IBGDA, others])
        variables = settings(expected, IBGDA.variables, {"NCCL_SOCKET_IFNAME": "eth1"})
        assert (ENABLE_IBGDA in variables) == on
        assert variables["NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME"] == "eth1"
        assert "NVSHMEM_REMOTE_TRANSPORT" not in variables


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_the_users_variables_are_left_alone(hosts):
    expected = plan_topology(infos(hosts), None, lambda: [IBGDA])
    ours = settings(expected, IBGDA.variables, {})
    assert ours and settings(expected, IBGDA.variables, dict.fromkeys(ours, "theirs")) == {}


def started(hosts, *processes):
    pairs = zip(infos(hosts), processes, strict=True)
    return [info._replace(process=Process(*process)) for info, process in pairs]


TMP, CPUS = (1, 2), (0, 1, 2, 3)
HIDDEN = [info._replace(gpu=info.gpu._replace(siblings=(info.gpu.uuid,))) for info in infos("aabb")]


@pytest.mark.parametrize(
    ("ranks", "reason"),
    [
        (started("aa", (7, TMP, CPUS), (8, (1, 3), CPUS)), "do not share a writable /tmp"),
        (started("aa", (7, None, CPUS), (8, None, CPUS)), "do not share a writable /tmp"),
        (started("aa", (7, TMP, CPUS), (7, TMP, CPUS)), "same process id. Run a host's ranks in"),
        (infos(["node boot1", "node boot2"]), "two machines have the same host name"),
        (HIDDEN[:2], "a cgroup hides .* --gpus-per-node"),
    ],
)
def test_launches_that_nvshmem_would_not_survive(ranks, reason):
    with pytest.raises(MoECommError, match=reason):
        plan_topology(ranks, None, lambda: [NO_NIC])


def test_launches_that_only_cost_speed():
    def problems(ranks, has_network=True):
        found = launch_faults(ranks, has_network)
        assert all(finding.severity == "warning" for finding in found)
        return "; ".join(finding.problem for finding in found)

    assert plan_topology(HIDDEN, None, lambda: [IBRC]).nodes == runs(1, 4)
    assert problems(HIDDEN).count("NVLink is not used") == 1
    assert not problems(infos("aa", siblings=("a MIG instance's parent",)))

    pinned = started("aabb", (7, TMP, (0,)), (8, TMP, (1,)), (7, None, CPUS), (9, None, CPUS))[:2]
    assert "proxy thread" in problems(pinned) and not problems(pinned, False)
    assert not problems(started("aab", (7, TMP, CPUS), (8, TMP, CPUS), (7, None, CPUS)))

    for nvlinks, warns in (0, True), (18, False):
        apart = [
            info._replace(gpu=info.gpu._replace(numa=numa))
            for numa, info in enumerate(infos("aa", nvlinks=nvlinks))
        ]
        assert ("NUMA" in problems(apart)) == warns


def test_local_ranks_pass_those_checks(on_ranks):
    assert not launch_faults(started("aaa", *on_ranks(3, read_process)), False)
