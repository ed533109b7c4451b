"""`Config`, and the bytes that buffers ask for. Any amount serves; more means fewer rounds."""

import torch

from moe_comm.formats.config import EPConfig, round_up
from moe_comm.transports.nvshmem.heap import HeapLayout
from moe_comm.utils import checks

NODE = 8  # The ranks of one of DeepEP's nodes.
_MOST_HINTED_TOKENS = 4096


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


def low_latency_bytes(tokens: int, hidden: int, experts: int) -> int:
    """DeepEP's figure. Half of it holds two batches for the zero-copy combine."""
    sent, returned = 2 * hidden + 16, 2 * hidden + hidden // 32
    rows = max(sent, experts * returned) + experts * max(sent, returned)
    return round_up(2 * tokens * rows + 2 * round_up(4 * experts, 128) + 1, 128)


def own_bytes(ranks: int, tokens: int, hidden: int) -> int:
    """For the buffers that DeepEP gives no formula for: one round on one node, up to a limit."""
    tokens = min(max(tokens, 1), _MOST_HINTED_TOKENS)
    config = EPConfig(0, ranks, ranks, max(hidden, 1), 8, tokens, torch.bfloat16)
    return round_up(HeapLayout.of(config, 0).size, 2**21)
