"""`Config`, and the bytes that buffers ask for. Any amount serves; more means fewer rounds."""

from bisect import bisect_left
from collections.abc import Callable

import torch

from moe_comm.formats.config import MAX_EXPERTS, MAX_HIDDEN, MAX_RANKS, EPConfig, round_up
from moe_comm.formats.node_message import NodeMessageLayout
from moe_comm.transports.nvshmem.heap import WIDEST_ROW, HeapLayout, RelayLayout, within
from moe_comm.utils import checks

NODE = 8  # The ranks of one of DeepEP's nodes.
# A heap is divided up as DeepSeek-V3's tokens would need it: their hidden size and top-k.
BASE_SHAPE = 7168, 8
BASE_ROW_BYTES = 2 * BASE_SHAPE[0]
_MOST_HINTED_TOKENS = 4096
_HINTED_TOP_K = 12  # DeepEP's low-latency mode takes up to 11.

_LayoutOf = Callable[[EPConfig], HeapLayout | RelayLayout]


class Config:
    """`num_sms` bounds a call's SMs. The chunk sizes enter only the hints, which are DeepEP's."""

    def __init__(
        self,
        num_sms: int = 20,
        num_max_nvl_chunked_send_tokens: int = 6,
        num_max_nvl_chunked_recv_tokens: int = 256,
        num_max_rdma_chunked_send_tokens: int = 6,
        num_max_rdma_chunked_recv_tokens: int = 256,
    ) -> None:
        self.num_sms = checks.integer("num_sms", num_sms, 1)
        self._channels, self._nvl_rows = max(self.num_sms // 2, 1), num_max_nvl_chunked_recv_tokens
        chunk = num_max_rdma_chunked_send_tokens
        checks.integer("num_max_rdma_chunked_send_tokens", chunk, 1)
        self._rdma_rows = round_up(num_max_rdma_chunked_recv_tokens, chunk)

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        queue = 8 * max(num_ranks // NODE, 1) + 12 + self._nvl_rows * (hidden_bytes + 2056)
        return round_up(self._channels * min(num_ranks, NODE) * queue, 128)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        queue = 144 + 2 * self._rdma_rows * (hidden_bytes + 2072)
        return round_up(self._channels * (num_ranks // NODE) * queue, 128) * (num_ranks > NODE)


def _deep_ep_bytes(tokens: int, hidden: int, experts: int) -> int:
    """DeepEP's low-latency figure. Half of it holds two batches for the zero-copy combine."""
    sent, returned = 2 * hidden + 16, 2 * hidden + hidden // 32
    rows = max(sent, experts * returned) + experts * max(sent, returned)
    return round_up(2 * tokens * rows + 2 * round_up(4 * experts, 128) + 1, 128)


def _one_round(wanted: EPConfig) -> int:
    """The bytes of a heap in which a low-latency call is one round, on one node or on several."""

    def base(tokens: int) -> EPConfig:
        return EPConfig(0, wanted.ranks, wanted.ranks, *BASE_SHAPE, tokens, torch.bfloat16)

    def least(needed: HeapLayout | RelayLayout, layout_of: _LayoutOf) -> int:
        tried = range(1, 2**24)
        place = bisect_left(tried, True, key=lambda n: within(needed, layout_of(base(n))))
        layout = layout_of(base(place + 1))
        return layout.size - layout.zeros.end

    def on_one(config: EPConfig) -> HeapLayout:
        return HeapLayout.of(config, 0, WIDEST_ROW)

    def by_direct_puts(config: EPConfig, widest: int = WIDEST_ROW) -> RelayLayout:
        return RelayLayout.of(NodeMessageLayout(config, 1), widest)

    # On one node, half of the bytes are set aside for the zero-copy combine.
    size = 2 * least(HeapLayout.of(wanted, 0, by_slot=True), on_one)
    if wanted.ranks > NODE:
        size = max(size, least(by_direct_puts(wanted, 0), by_direct_puts))
    return round_up(size, 2**21)


def low_latency_bytes(tokens: int, hidden: int, ranks: int, experts: int) -> int:
    """Enough for a call to be one round, but no more than DeepEP asks for."""
    tokens = checks.integer("num_max_dispatch_tokens_per_rank", tokens, 0)
    hidden = checks.integer("hidden", hidden, 0, MAX_HIDDEN)
    ranks = checks.integer("num_ranks", ranks, 1, MAX_RANKS)
    experts = checks.integer("num_experts", experts, 0, MAX_EXPERTS)
    shape = max(experts, 1), max(hidden, 1), _HINTED_TOP_K, max(tokens, 1)
    ours = _one_round(EPConfig(0, ranks, *shape, torch.bfloat16))
    return min(ours, _deep_ep_bytes(tokens, hidden, experts))


def own_bytes(ranks: int, tokens: int, hidden: int) -> int:
    """For the buffers that DeepEP gives no formula for: one round on one node, up to a limit."""
    tokens = min(max(tokens, 1), _MOST_HINTED_TOKENS)
    config = EPConfig(0, ranks, ranks, max(hidden, 1), 8, tokens, torch.bfloat16)
    return round_up(HeapLayout.of(config, 0).size, 2**21)
