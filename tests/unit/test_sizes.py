"""Heap sizes."""

import torch

from moe_comm.formats.config import EPConfig
from moe_comm.formats.node_message import NodeMessageLayout
from moe_comm.transports.nvshmem.heap import HeapLayout, RelayLayout


def heap(tokens, experts=256):
    return HeapLayout.of(EPConfig(0, 8, experts, 7168, 8, tokens, torch.bfloat16), 0).size


def test_heap_follows_max_tokens_and_not_experts():
    assert heap(4096) <= 1.2 * 2**30
    assert heap(128) <= 64 * 2**20
    assert heap(4096) == heap(4096, 1024) == heap(4096, 4093)


def test_relaying_adds_room_for_each_node_and_none_for_experts():
    def relayed(nodes, experts=256):
        config = EPConfig(0, 8 * nodes, experts, 7168, 8, 4096, torch.bfloat16, pipeline_depth=4)
        return RelayLayout.of(NodeMessageLayout(config, 8)).size

    assert relayed(4) == relayed(4, 4096)
    assert relayed(8) / 8 < 21 * 4096 * 7168 * 2
