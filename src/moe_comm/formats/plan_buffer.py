"""Where a plan's maps lie in its int32 buffers.

The send buffer has a serial number, `KeptMeta.overflowed` and the maps that an owner writes. The
receive buffer has the rest, and a dispatch that syncs with the host allocates it once it knows its
size. `Plan.sizes`, on the CPU, then has the tokens received, the rounds, the host's own serial
number, and the collective transport's splits.

A *fixed* plan comes from a call with no host sync. It has room for M tokens from every rank, all of
its maps are in the send buffer, and the other two tensors are empty.
"""

import math
from typing import Any

import torch
from torch import Tensor

from moe_comm.formats.config import EPConfig, ceil_div, round_up
from moe_comm.formats.maps import (
    BatchLayout,
    KeptMeta,
    NodeRecvMaps,
    NodeSendMaps,
    RecvMaps,
    SendMaps,
)
from moe_comm.formats.node_message import NodeMessageLayout
from moe_comm.formats.rows import Span
from moe_comm.plan import BatchMeta, Plan, PlanSpec
from moe_comm.utils.symbolic import minimum

_ALIGN = 4  # Words. Kernels are compiled again for a map that is not aligned to 16 bytes.

Sizes = list[tuple[int, ...] | None]  # None is a map that the plan does not have.


def _words(sizes: Sizes, times: int = 1) -> int:
    return sum(round_up(times * math.prod(size), _ALIGN) for size in sizes if size is not None)


def _views(buffer: Tensor, at: int, sizes: Sizes, rows: tuple[int, ...] = (), room: int = 1) -> Any:
    """Consecutive maps of shape `[*rows, *size]` from word `at`, each with `room` rows."""
    views: list[Tensor | None] = []
    for size in sizes:
        shape = *rows, *(size or ())
        start = at + buffer.storage_offset()
        views.append(None if size is None else buffer.as_strided(shape, (*shape[1:], 1), start))
        at += _words([size], room)
    return views


def _floats(words: Tensor | None) -> Tensor | None:
    return None if words is None else words.view(torch.float32)


class PlanLayout:
    """The sizes of the maps for one set of options. `node_size` is None on one node."""

    def __init__(self, config: EPConfig, spec: PlanSpec, node_size: int | None) -> None:
        self.config, self.spec, by_rank = config, spec, spec.layout == "rank"
        self.fan, ranks, slots = 1 if by_rank else config.top_k, (config.fanout,), (config.top_k,)
        weights = slots if spec.weighted else None
        self.per_sent_token: Sizes = [ranks, (), slots, weights]
        self.per_sent_token.append(slots if config.shares_rows else None)
        entries = [(self.fan,), (self.fan,), None if by_rank else weights]
        self.per_received_token: Sizes = [(), (), (), (), (), *entries]
        self.per_sent_round: Sizes = []
        self.per_received_round: Sizes = []
        if node_size is not None:
            messages = NodeMessageLayout(config, node_size)
            nodes, most = messages.nodes, messages.nodes * config.round_size
            sums: Sizes = [(most,), (most, messages.fanout), (most,)]
            self.per_sent_token += [ranks, ranks]
            self.per_sent_round = [(1 + nodes,), (nodes,)]
            self.per_received_round = [(2 + nodes,), *(sums if node_size > 1 else [None] * 3)]
        self._sent = _words(self.per_sent_token, _ALIGN), _words(self.per_sent_round)
        self._received = _words(self.per_received_token, _ALIGN), _words(self.per_received_round)
        self.fixed_sizes = config.ranks * config.max_tokens, config.fixed_rounds
        self._ends = config.local_experts * (spec.layout == "expert")  # For each round.
        self._fixed_maps = self.send_words(config.max_tokens) + self.recv_words(*self.fixed_sizes)
        self._meta_without_rows = _words(self.meta_sizes(0))
        self._meta_per_row = config.top_k * (1 + spec.weighted) * by_rank

    def meta_sizes(self, rows: int) -> Sizes:
        """The shapes of the fields of `BatchMeta`."""
        config, (layout, _, weighted) = self.config, self.spec
        experts, slots = (config.local_experts,), (rows, config.top_k)
        if layout == "rank":
            return [experts, (config.ranks,), slots, slots if weighted else None]
        return [experts, experts if layout == "expert" else None, None, None]

    def meta_words(self, rows: int) -> int:
        """The room for `KeptMeta`, which follows the maps of received tokens."""
        return self._meta_without_rows + round_up(rows, _ALIGN) * self._meta_per_row

    def fixed_words(self, rows: int) -> int:
        return self._fixed_maps + self.meta_words(rows)

    def send_words(self, tokens: int, rounds: int | None = None) -> int:
        """The words for so many tokens and rounds. The rounds after the last token share a part."""
        rounds = ceil_div(tokens, self.config.round_size) + 1 if rounds is None else rounds
        return _ALIGN + ceil_div(tokens, _ALIGN) * self._sent[0] + rounds * self._sent[1]

    def map_words(self, tokens: int, rounds: int) -> int:
        """The room for `RecvMaps`."""
        return round_up(rounds + 1, _ALIGN) + ceil_div(tokens, _ALIGN) * self._received[0]

    def recv_words(self, tokens: int, rounds: int) -> int:
        per_round = round_up(rounds * self._ends, _ALIGN) + rounds * self._received[1]
        return self.map_words(tokens, rounds) + per_round

    def recv_maps(self, buffer: Tensor, at: int, tokens: int, rounds: int) -> RecvMaps:
        """Views a buffer, from word `at`, as the maps of so many tokens and rounds."""
        bounds, room = _views(buffer, at, [(rounds + 1,)]), round_up(tokens, _ALIGN)
        at += round_up(rounds + 1, _ALIGN)
        *maps, weights = _views(buffer, at, self.per_received_token, (tokens,), room)
        return RecvMaps._make((*bounds, *maps, _floats(weights)))


class PlanView:
    """A plan's buffers, seen as maps. Its values are symbolic while a launch plan is built."""

    plan_layout: PlanLayout
    fixed: bool
    num_tokens: int
    rows: int
    room: int  # For received tokens.
    rounds: int
    serial = 0  # Counts the dispatches that sync with the host. Others have only `serial_words`.
    pitch = 0  # As in `BatchLayout`, for a dispatch that makes a plan.
    global_scale: Tensor | None = None  # float32 [1], for a dispatch that casts to NVFP4.
    round = 0  # The one that the maps of a single round are for.
    send_buffer: Tensor
    recv_buffer: Tensor
    sizes: Tensor

    def __init__(self, layout: PlanLayout, plan: Plan) -> None:
        _, _, self.num_tokens, self.rows, self.send_buffer, self.recv_buffer, sizes = plan[:7]
        self.plan_layout, self.sizes, self.fixed = layout, sizes, not sizes.numel()
        if self.fixed:
            self.room, self.rounds = layout.fixed_sizes
        else:
            self.room, self.rounds, self.serial = sizes.tolist()[:3]

    def batch_layout(self) -> BatchLayout:
        return BatchLayout(*self.plan_layout.spec[:2], self.rows, self.pitch)

    def serial_words(self) -> Tensor:
        """Where the transport keeps the number of the plan's dispatch, and then `overflowed`."""
        return self.send_buffer[0:2]

    def round_tokens(self) -> int:
        """How many of this rank's tokens travel in this round."""
        part = self.plan_layout.config.round_tokens(self.round, self.num_tokens)
        return part.stop - part.start

    def of_round(self, per_token: Any) -> Any:
        """This round's rows of a tensor that has one for each of this rank's tokens, or None."""
        start = self.round * self.plan_layout.config.round_size
        return None if per_token is None else per_token[start : start + self.round_tokens()]

    def most_received(self) -> int:
        """A bound on the tokens that this rank receives in a round."""
        config = self.plan_layout.config
        return minimum(self.room, config.ranks * config.round_size)

    def span(self) -> Span:
        """The tokens that this rank receives in this round."""
        return Span(self.most_received(), self.recv_maps().bounds, self.round)

    def splits(self) -> Tensor | None:
        """`[2, R]`: the tokens sent to and received from each rank in this round, unless fixed."""
        ranks = self.plan_layout.config.ranks
        return None if self.fixed else self.sizes[3:].view(-1, 2, ranks)[self.round]

    def _token_room(self) -> int:
        return self.plan_layout.config.max_tokens if self.fixed else self.num_tokens

    def _per_sent_token(self) -> Any:
        sizes, room = self.plan_layout.per_sent_token, round_up(self._token_room(), _ALIGN)
        return _views(self.send_buffer, _ALIGN, sizes, (self.num_tokens,), room)

    def _received(self) -> tuple[Tensor, int]:
        """The buffer with the maps of received tokens, and the word at which they start."""
        if self.fixed:
            return self.send_buffer, self.plan_layout.send_words(self._token_room())
        return self.recv_buffer, 0

    def send_maps(self) -> SendMaps:
        ranks, counts, slot_ranks, weights, ids, *_ = self._per_sent_token()
        return SendMaps(ranks, counts, slot_ranks, _floats(weights), ids)

    def recv_maps(self) -> RecvMaps:
        return self.plan_layout.recv_maps(*self._received(), self.room, self.rounds)

    def group_ends(self, by_round: bool) -> Tensor:
        """int32 `[1, L]`: where each expert's rows end. `[rounds, L]` with a `RoundOrder`."""
        layout, (buffer, at) = self.plan_layout, self._received()
        size = (layout.config.local_experts,)
        if by_round:
            at += layout.map_words(self.room, self.rounds)
            return _views(buffer, at, [size], (self.rounds,))[0]
        at += layout.recv_words(self.room, self.rounds)
        return _views(buffer, at, [size, size], (1,))[1]  # `KeptMeta.offsets`

    def part_ends(self, by_round: bool, part: int, experts: int) -> Tensor:
        """The first entries of a row of `group_ends`."""
        ends = self.group_ends(by_round)
        return ends.as_strided((experts,), (1,), ends.storage_offset() + part * ends.shape[1])

    def kept_meta(self) -> KeptMeta:
        layout, (buffer, at) = self.plan_layout, self._received()
        at += layout.recv_words(self.room, self.rounds)
        counts, offsets, ids, weights = _views(buffer, at, layout.meta_sizes(self.rows))
        return KeptMeta(counts, offsets, ids, _floats(weights), self.send_buffer[1:2])

    def copy_meta(self, id_dtype: torch.dtype) -> BatchMeta:
        """New tensors with what the plan's dispatch gave its batch."""
        counts, offsets, ids, weights, _ = self.kept_meta()
        return BatchMeta(
            counts.clone(),
            None if offsets is None else offsets.clone(),
            None if ids is None else ids.to(id_dtype, copy=True),
            None if weights is None else weights.clone(),
        )

    def node_send_maps(self) -> NodeSendMaps:
        layout, room = self.plan_layout, self._token_room()
        at = layout.send_words(room, minimum(self.round, ceil_div(room, layout.config.round_size)))
        rows = map(self.of_round, self._per_sent_token()[5:])
        return NodeSendMaps._make((*_views(self.send_buffer, at, layout.per_sent_round), *rows))

    def node_recv_maps(self) -> NodeRecvMaps:
        layout, (buffer, at) = self.plan_layout, self._received()
        each = _words(layout.per_received_round)
        at += layout.recv_words(self.room, self.rounds) - (self.rounds - self.round) * each
        return NodeRecvMaps._make(_views(buffer, at, layout.per_received_round))
