"""DeepEP's `EPHandle`. Its tensors are computed when they are first read."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_comm.compat.repeats import Repeats
from moe_comm.compat.route import Route
from moe_comm.formats.config import EPConfig, round_up
from moe_comm.reference_kernels.dispatch_layout import is_token_in_rank, ranks_of


class EPHandle:
    """The counts of rows are capacities unless the dispatch synced with the host."""

    # DeepEP's own bookkeeping, which has no counterpart.
    token_metadata_at_forward = channel_linked_list = None

    def __init__(
        self,
        route: Route,
        topk_idx: Tensor,
        expanded: bool,
        alignment: int,
        most: int,
        num_sms: int,
    ) -> None:
        config, plan = route.engine.config, route.plan
        self.route, self.topk_idx, self.do_expand = route, topk_idx, expanded
        self.num_experts, self.expert_alignment = config.experts, alignment
        self.num_max_tokens_per_rank, self.num_sms = most, num_sms
        self.num_recv_tokens_per_expert_list = [round_up(n, alignment) for n in plan.expert_counts]
        if route.view.fixed:
            self.num_recv_tokens = tokens = config.ranks * most
            self.num_expanded_tokens = expanded_rows(tokens, config, alignment)
        else:
            self.num_recv_tokens = route.view.room
            self.num_expanded_tokens = sum(self.num_recv_tokens_per_expert_list)

    @cached_property
    def num_unaligned_recv_tokens_per_expert(self) -> Tensor:
        self.route.wait_dispatch()
        return self.route.plan.meta.counts

    @cached_property
    def psum_num_recv_tokens_per_expert(self) -> Tensor:
        counts, alignment = self.num_unaligned_recv_tokens_per_expert, self.expert_alignment
        padding = -counts % alignment
        ends = (counts + padding).cumsum(0, dtype=torch.int32)
        return ends - padding if self.do_expand else ends

    @cached_property
    def psum_num_recv_tokens_per_scaleup_rank(self) -> Tensor:
        if not self.do_expand and (ends := self.route.plan.meta.offsets) is not None:
            self.route.wait_dispatch()
            return ends
        owners = self.route.sources()[0].long()
        counts = owners.new_zeros(self.route.engine.config.ranks + 1)
        return counts.scatter_add_(0, owners, torch.ones_like(owners))[:-1].cumsum(0).int()

    @cached_property
    def dst_buffer_slot_idx(self) -> Tensor:
        """int32 `[T, K]`: a token's place among those that this rank sends to a slot's rank.

        Only the first of a token's slots for each rank has one. The others hold -1.
        """
        self.route.wait_dispatch()
        count = self.route.engine.config.ranks
        ranks = ranks_of(self.topk_idx, count, self.num_experts)
        places = F.pad(is_token_in_rank(ranks, count).cumsum(0), (0, 1)).gather(1, ranks) - 1
        return Repeats.of(ranks).fold_ids(places).int()

    @cached_property
    def recv_src_metadata(self) -> Tensor:
        (owners, tokens), incoming = self.route.sources(), self.route.maps
        top_k = self.route.engine.config.top_k
        table = owners.new_full((len(owners), 2 + top_k + 1), -1)
        table[:, 0], table[:, 1] = owners * self.num_max_tokens_per_rank + tokens, 0
        if self.do_expand:
            columns = 2 + incoming.slots.where(self.route.entries(), top_k).long()
            table.scatter_(1, columns, incoming.rows)
        order = owners.argsort(stable=True)[: self.num_recv_tokens]
        return table[order, :-1]


def expanded_rows(tokens: int, config: EPConfig, alignment: int, distinct: bool = True) -> int:
    """The most rows that `tokens` can bring to a rank. `distinct` says that no id repeats."""
    each = min(config.top_k, config.local_experts) if distinct else config.top_k
    return round_up(tokens * each + (alignment - 1) * config.local_experts, alignment)
