"""DeepEP's `Buffer`: its construction and its normal mode. `low_latency` has the other."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from moe_comm.cluster.group import Group
from moe_comm.compat import engines, layout
from moe_comm.compat.engines import EngineCache
from moe_comm.compat.errors import NO_SYNC, annotates_errors
from moe_comm.compat.events import EventHandle, EventOverlap, Previous, StreamScope
from moe_comm.compat.handles import Handle, handle_of
from moe_comm.compat.low_latency import LowLatency
from moe_comm.compat.route import Payload, Route
from moe_comm.compat.sizes import NODE, Config
from moe_comm.formats.config import MAX_ROWS, MAX_TOP_K, ceil_div, power_of_two, round_up
from moe_comm.runtime.args import Tokens
from moe_comm.utils import checks

Received = tuple[
    Tokens, Tensor | None, Tensor | None, list[int] | None, Handle | None, EventOverlap
]


class _Mpi(Group):
    """An mpi4py communicator. It can start NVSHMEM, and its waits have no deadline."""

    def __init__(self, comm: Any, timeout: float) -> None:
        self.handle, self.timeout, self._comm = None, timeout, comm
        self.rank, self.size = comm.Get_rank(), comm.Get_size()

    def all_gather_partial(
        self, value: Any, timeout: float | None = None, masked: Any = None
    ) -> dict[int, Any]:
        return dict(enumerate(self._comm.allgather(value)))


def _handle(route: Route, in_rank: Tensor) -> Handle:
    """Returns DeepEP's handle tuple. Its fields about channels are None."""
    ends, config = route.plan.meta.offsets, route.engine.config

    def sources() -> Tensor:
        return route.per_row(route.sources()[1], -1)

    def prefixes() -> Tensor:
        assert ends is not None
        route.wait_dispatch()
        return torch.nn.functional.pad(ends[:, None], (config.rank, config.ranks - config.rank - 1))

    if config.ranks <= NODE:
        return Handle(route, prefixes, None, None, sources, in_rank, None)
    return Handle(route, in_rank, *[None] * 5, ends, sources, None, None)


@annotates_errors({NO_SYNC: "Pass num_worst_tokens"})
class Buffer(LowLatency):
    """The two sizes together are one heap. The arguments about links and queues only tune."""

    num_sms: ClassVar[int] = 20

    def __init__(
        self,
        group: "dist.ProcessGroup | None",
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        allow_nvlink_for_normal_mode: bool = True,
        use_fabric: bool = False,
    ) -> None:
        by_mpi = group is None and comm is not None
        ranks = _Mpi(comm, engines.timeout()) if by_mpi else Group(group, engines.timeout())
        self.group, self.rank, self.group_size = comm if by_mpi else group, ranks.rank, ranks.size
        self.num_nvl_bytes = checks.integer("num_nvl_bytes", num_nvl_bytes, 0)
        self.num_rdma_bytes = checks.integer("num_rdma_bytes", num_rdma_bytes, 0)
        self.low_latency_mode, self.enable_shrink = low_latency_mode, enable_shrink
        self.explicitly_destroy = explicitly_destroy
        size = round_up(self.num_nvl_bytes, 128) + self.num_rdma_bytes
        in_place = self.num_rdma_bytes // 2 if low_latency_mode else 0
        super().__init__(EngineCache(ranks, size, in_place, bool(enable_shrink)))
        self.runtime: object = self._engines

    def destroy(self) -> None:
        self.runtime = None
        self._release()

    @staticmethod
    def is_sm90_compiled() -> bool:
        return torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0)

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        Buffer.num_sms = checks.integer("new_num_sms", new_num_sms, 1)

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    get_combine_config = get_dispatch_config

    def get_comm_stream(self) -> Any:
        return self._engines.stream or torch.cpu.Stream()

    def get_local_buffer_tensor(
        self,
        dtype: torch.dtype,
        size: torch.Size | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> Tensor:
        """Returns part of the heap, which may be overwritten while no rank has a call in flight."""
        start = round_up(self.num_nvl_bytes, 128) if use_rdma_buffer else 0
        room = self.num_rdma_bytes if use_rdma_buffer else self.num_nvl_bytes
        offset = checks.integer("offset", offset, 0, room)
        most = (room - offset) // dtype.itemsize
        count = most if size is None else torch.Size(size).numel()
        if count > most:
            raise ValueError(
                f"size={size} is above the {most} elements from offset={offset}. Ask for less."
            )
        memory = self._engines.base().ready().spare_memory()[start + offset :]
        return memory[: count * dtype.itemsize].view(dtype).view(size or (count,))

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: Previous = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        ranks, nodes = self.group_size, self._engines.base().nodes
        if nodes is None or len(nodes) == 1:
            nodes = tuple(tuple(range(ranks)[at : at + NODE]) for at in range(0, ranks, NODE))
        with StreamScope(self._engines.stream, async_finish, topk_idx, previous_event) as scope:
            ids = layout.ids_of(topk_idx)
            experts = checks.integer("num_experts", num_experts, 1)
            counts = layout.layout(ids, ranks, experts, nodes, Buffer.num_sms)
            return *counts, scope.end(counts)

    def dispatch(
        self,
        x: Tokens,
        handle: Handle | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: Previous = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> Received:
        route = None if handle is None else handle_of(handle, Handle).route
        routing = is_token_in_rank, num_tokens_per_expert, topk_idx, topk_weights
        inputs = x, routing, route and route.plan
        with StreamScope(self._engines.stream, async_finish, inputs, previous_event) as scope:
            payload = Payload(x)
            if route is None:
                sms = (config or Buffer).num_sms
                results = self._dispatch(payload, *routing, expert_alignment, num_worst_tokens, sms)
                return *results, scope.end((results[:3], results[4].route.plan))
            if topk_idx is not None or topk_weights is not None:
                raise ValueError(
                    "topk_idx or topk_weights was passed with a handle. Leave one out."
                )
            rows = route.dispatch(payload)
            return rows, None, None, None, None, scope.end(rows)

    def _dispatch(
        self,
        payload: Payload,
        in_rank: Tensor | None,
        per_expert: Tensor | None,
        ids: Tensor | None,
        weights: Tensor | None,
        alignment: int,
        worst: int,
        num_sms: int,
    ) -> tuple[Tokens, Tensor | None, Tensor | None, list[int], Handle]:
        ranks, device, by_expert = self.group_size, payload.device, ids is not None
        in_rank = payload.per_token("is_token_in_rank", in_rank, ranks, (torch.bool,))
        per_expert = checks.tensor("num_tokens_per_expert", per_expert, (None,), layout.IDS, device)
        alignment = checks.integer("expert_alignment", alignment, 1)
        worst = checks.integer("num_worst_tokens", worst, 0, MAX_ROWS)
        if by_expert:
            ids = layout.ids_of(ids, payload.tokens, device)
            experts = len(per_expert)
            ids = layout.kept_ids(ids, in_rank, experts, not worst)
        elif weights is not None:
            raise ValueError("topk_weights was passed without topk_idx. Pass both or neither.")
        else:  # Each rank stands for one expert.
            if ranks > MAX_TOP_K and payload.tokens:
                checks.integer("the ranks of a token", int(in_rank.sum(1).max()), 0, MAX_TOP_K)
            experts, ids = ranks, layout.as_ids("is_token_in_rank", in_rank, min(ranks, MAX_TOP_K))

        sizes = *payload.kind, experts, ids.shape[1], num_sms
        engine = self._engines.engine(*sizes)
        if worst and power_of_two(ceil_div(worst, ranks)) > engine.config.max_tokens:
            engine = self._engines.engine(*sizes, power_of_two(ceil_div(worst, ranks)))
        if worst and payload.tokens > engine.config.max_tokens:
            raise ValueError(
                f"x has {payload.tokens} tokens, too many for num_worst_tokens={worst}. Pass the "
                "number of ranks times the most tokens that any of them has."
            )
        batch = payload.dispatch(engine, ids, weights, "rank", capacity=worst or None)
        counts: Sequence[int] = batch.plan.expert_counts
        if not (by_expert or worst):
            counts = self._counts(per_expert)
        handle = _handle(Route(self._engines, engine, batch.plan, num_sms), in_rank)
        aligned = [round_up(count, alignment) for count in counts]
        local_ids = batch.topk_idx if by_expert else None
        return payload.received(batch), local_ids, batch.topk_weights, aligned, handle

    def _counts(self, per_expert: Tensor) -> list[int]:
        """Adds up what every rank says that it has for this one's experts."""
        firsts = per_expert.new_tensor(layout.first_experts(self.group_size, len(per_expert)))
        most, held = firsts.diff()[[0, self.rank]].tolist()
        columns = firsts[:-1, None] + torch.arange(most, device=firsts.device)
        rows = per_expert[columns.clamp(max=len(per_expert) - 1)]
        return self._engines.all_to_all(rows).sum(0)[:held].tolist()

    def combine(
        self,
        x: Tensor,
        handle: Handle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor | None, ...] | None = None,
        config: Config | None = None,
        previous_event: Previous = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        route = handle_of(handle, Handle).route
        inputs = x, topk_weights, bias, route.plan
        with StreamScope(self._engines.stream, async_finish, inputs, previous_event) as scope:
            weights = None if topk_weights is None else route.rows("topk_weights", topk_weights)
            sums = route.combine(x, bias), None if weights is None else route.combine(weights)
            return *sums, scope.end(sums)

    def internode_dispatch(
        self,
        x: Tokens,
        handle: Handle | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        *rest: Any,
        **named: Any,
    ) -> Received:
        """`dispatch`, with no place for `num_worst_tokens`."""
        counts = num_tokens_per_rank, num_tokens_per_rdma_rank
        routing = is_token_in_rank, num_tokens_per_expert, topk_idx, topk_weights
        return self.dispatch(x, handle, *counts, *routing, expert_alignment, 0, *rest, **named)

    internode_combine = combine
