"""Heap sizes, and where NVSHMEM can serve."""

import pytest
import torch

from moe_comm.shape import Shape
from moe_comm.topology import Site, obstacle
from moe_comm.transports.heap import HeapLayout


def heap(tokens, experts=256):
    return HeapLayout.of(Shape(0, 8, experts, 7168, 8, tokens, torch.bfloat16), 0).size


def test_heap_follows_max_tokens_and_not_experts():
    assert heap(4096) <= 1.2 * 2**30
    assert heap(128) <= 64 * 2**20
    assert heap(4096) == heap(4096, 1024) == heap(4096, 4093)


A, B = Site("one", "a", 90, frozenset()), Site("one", "b", 90, frozenset({"elsewhere"}))


@pytest.mark.parametrize(
    ("sites", "ranks_per_node", "reason"),
    [
        ([A, B._replace(host="two")], None, "2 hosts"),
        ([A, B], 1, "ranks_per_node=1"),
        ([A, B._replace(arch=75)], None, "rank 1's GPU has compute capability 7.5"),
        ([A, B._replace(unreachable={"a"})], None, "rank 1's GPU has no peer access to rank 0's"),
    ],
)
def test_obstacles(sites, ranks_per_node, reason):
    assert obstacle([A, A, B], 8) is None
    assert reason in obstacle(sites, ranks_per_node)
