"""The expert-parallel part of DeepEP's `ElasticBuffer`."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moe_comm.cluster.group import TIMEOUT, Group
from moe_comm.compat import engines, layout, sizes
from moe_comm.compat.elastic_handle import EPHandle, expanded_rows
from moe_comm.compat.engines import EngineCache
from moe_comm.compat.errors import NO_SYNC, annotates_errors
from moe_comm.compat.events import EventHandle, EventOverlap, Previous, StreamScope
from moe_comm.compat.handles import handle_of
from moe_comm.compat.repeats import Repeats
from moe_comm.compat.route import Payload, Route
from moe_comm.formats.config import DTYPES, MAX_ALIGN
from moe_comm.plan import Batch, Layout, id_dtype_of
from moe_comm.runtime.args import Tokens
from moe_comm.utils import checks
from moe_comm.utils.device import DeviceLimits

_SMS_BESIDE_COMPUTE = 16  # Enough for NVLink: an SM moves about 50 GB/s.


def get_logical_domain_size(
    group: "dist.ProcessGroup | ElasticBuffer | None", allow_hybrid_mode: bool = True
) -> tuple[int, int]:
    """Reports one scale-up domain, since rows come in the order of all ranks."""
    return 1, group.num_ranks if isinstance(group, ElasticBuffer) else Group(group).size


def get_physical_domain_size(group: "dist.ProcessGroup | ElasticBuffer | None") -> tuple[int, int]:
    """Collective. The nodes, and the ranks of each."""
    if isinstance(group, ElasticBuffer):
        return group.get_physical_domain_size()
    buffer = ElasticBuffer(group, num_bytes=0)
    buffer.destroy()
    return buffer.get_physical_domain_size()


@annotates_errors({NO_SYNC: "Pass do_cpu_sync=False"})
class ElasticBuffer:
    """Results are always deterministic. The arguments about queues and links only tune."""

    def __init__(
        self,
        group: "dist.ProcessGroup | None",
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: float = TIMEOUT,
        num_gpu_timeout_secs: float = 100,
        explicitly_destroy: bool = False,
    ) -> None:
        ranks = Group(group, engines.timeout(max(num_cpu_timeout_secs, num_gpu_timeout_secs)))
        least = int(num_bytes is None)
        most = checks.integer("num_max_tokens_per_rank", num_max_tokens_per_rank or 0, least)
        if num_bytes is None:
            num_bytes = self.get_buffer_size_hint(group, most, checks.integer("hidden", hidden, 1))
        self.group, self.rank_idx, self.num_ranks = group, ranks.rank, ranks.size
        # Callers make a new buffer when these two are too small, so all ranks see the same.
        num_bytes = checks.integer("num_bytes", num_bytes, 0)
        self.num_bytes, self.num_max_tokens_per_rank = engines.largest(ranks, num_bytes, most)
        self.deterministic = deterministic
        self.allow_hybrid_mode, self.explicitly_destroy = allow_hybrid_mode, explicitly_destroy
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.num_allocated_qps = num_allocated_qps or 1
        self._engines = EngineCache(ranks, self.num_bytes, by_last_slot=True)
        self.runtime: object = self._engines
        nodes = self._engines.base().nodes or (range(ranks.size),)
        self.num_rdma_ranks, self.num_nvlink_ranks = len(nodes), len(nodes[0])
        self.num_scaleout_ranks, self.num_scaleup_ranks = 1, ranks.size
        self.scaleout_rank_idx, self.scaleup_rank_idx = 0, ranks.rank
        self._all_sms = DeviceLimits.of(self._engines.device).sms

    def destroy(self) -> None:
        self.runtime = None
        self._engines.close()

    @staticmethod
    def get_buffer_size_hint(
        group: "dist.ProcessGroup | None",
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        return sizes.own_bytes(Group(group).size, num_max_tokens_per_rank, hidden)

    def get_theoretical_num_sms(
        self,
        num_experts: int,
        num_topk: int,
        num_scaleout_topk: int = 0,
        rdma_gbs: float = 0,
        nvlink_gbs: float = 0,
        sm_read_gbs: float = 200,
        sm_write_gbs: float = 50,
    ) -> int:
        most = _SMS_BESIDE_COMPUTE if self.prefer_overlap_with_compute else self._all_sms
        return max(min(most, self._all_sms) // 2 * 2, 4)

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        return self.num_allocated_qps

    def get_physical_domain_size(self) -> tuple[int, int]:
        return self.num_rdma_ranks, self.num_nvlink_ranks

    def get_logical_domain_size(self) -> tuple[int, int]:
        return self.num_scaleout_ranks, self.num_scaleup_ranks

    def get_comm_stream(self) -> Any:
        return self._engines.stream or torch.cpu.Stream()

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        self._engines.barrier()
        if with_cpu_sync:
            self._engines.base().faults.check()

    def dispatch(
        self,
        x: Tokens,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Previous = None,
        previous_event_before_epilogue: Previous = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> tuple[Tokens, Tensor | None, Tensor | None, EPHandle, EventOverlap]:
        name, seen = "cumulative_local_expert_recv_stats", cumulative_local_expert_recv_stats
        events = previous_event, previous_event_before_epilogue
        inputs = x, topk_idx, topk_weights, seen, handle and handle_of(handle, EPHandle).route.plan
        with StreamScope(self._engines.stream, async_with_compute_stream, inputs, *events) as scope:
            payload, expand = Payload(x, use_tma_aligned_col_major_sf), bool(do_expand)
            if seen is not None:
                seen = checks.tensor(name, seen, (None,), layout.IDS, payload.device)
            if handle is None:
                ids = layout.ids_of(topk_idx, payload.tokens, payload.device)
                experts = checks.integer("num_experts", num_experts, 1)
                most = num_max_tokens_per_rank or self.num_max_tokens_per_rank
                if not (syncs := do_cpu_sync is None or do_cpu_sync):
                    most = checks.integer("num_max_tokens_per_rank", most, max(payload.tokens, 1))
                alignment = checks.integer("expert_alignment", expert_alignment or 1, 1, MAX_ALIGN)
                sms = num_sms or self.get_theoretical_num_sms(experts, ids.shape[1])
                options = experts, alignment, None if syncs else most, sms
                # There is room for a row from each token to each expert, and no more.
                folds = expand and not syncs and ids.shape[1] > experts // self.num_ranks
                repeats = Repeats.of(ids) if folds else None
                batch, route = self._send(payload, ids, topk_weights, repeats, expand, *options)
                ids = ids.clone() if do_handle_copy else ids
                handle = EPHandle(route, ids, expand, alignment, most, sms)
                results = _results(payload, batch, route, topk_weights is not None)
            elif topk_idx is not None:
                raise ValueError(
                    "topk_idx was passed with a handle, which settles it. Leave one out."
                )
            else:
                results = self._again(payload, handle, topk_weights, expand)
            if seen is not None:
                seen.add_(handle.route.plan.meta.counts)
            return *results, handle, scope.end((results, handle.topk_idx, handle.route.plan))

    def _send(
        self,
        payload: Payload,
        ids: Tensor,
        weights: Tensor | None,
        repeats: Repeats | None,
        expand: bool,
        experts: int,
        alignment: int,
        bound: int | None,
        num_sms: int,
        rows: int | None = None,
    ) -> tuple[Batch, Route]:
        """With a `bound` on a rank's tokens, the host does not wait."""
        by_slot = self._by_slot(expand)
        engine = self._engines.engine(*payload.kind, experts, ids.shape[1], num_sms, bound, by_slot)
        if bound is not None and rows is None:
            rows = self.num_ranks * bound
            rows = expanded_rows(rows, engine.config, alignment) if expand else rows
        arrangement: tuple[Layout, int] = ("expert", alignment) if expand else ("rank", 1)
        routing = payload.folded(ids, weights, repeats)
        batch = payload.dispatch(engine, *routing, *arrangement, rows)
        return batch, Route(self._engines, engine, batch.plan, num_sms, repeats)

    def _again(
        self, payload: Payload, handle: EPHandle, weights: Tensor | None, expand: bool
    ) -> tuple[Tokens, Tensor | None, Tensor | None]:
        route = handle.route
        if expand != handle.do_expand:  # The same ids give the same order.
            bound = route.view.rounds * route.engine.config.round_size
            rows = handle.num_expanded_tokens if expand else handle.num_recv_tokens
            if expand and route.view.fixed:  # The handle's counts include any repeats.
                most = handle.num_recv_tokens, route.engine.config, handle.expert_alignment
                rows = expanded_rows(*most, distinct=False)
            options = handle.num_experts, handle.expert_alignment, bound, handle.num_sms, rows
            routing = handle.topk_idx, weights, route.repeats
            batch, route = self._send(payload, *routing, expand, *options)
            return _results(payload, batch, route, weights is not None)
        if weights is not None:
            size = handle.topk_idx.shape
            weights = checks.tensor("topk_weights", weights, size, DTYPES, payload.device)
        received, ids = route.dispatch(payload), route.view.kept_meta().topk_idx
        if weights is not None:
            weights = route.weights_by_row(weights) if expand else route.forward(weights.float())
        return (
            received,
            None if ids is None else ids.to(id_dtype_of(route.plan), copy=True),
            weights,
        )

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor | None, ...] | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Previous = None,
        previous_event_before_epilogue: Previous = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        route = handle_of(handle, EPHandle).route
        events = previous_event, previous_event_before_epilogue
        inputs = x, topk_weights, bias, route.plan
        with StreamScope(self._engines.stream, async_with_compute_stream, inputs, *events) as scope:
            weights = self._weights_back(route, x, topk_weights)
            sums = route.combine(x, bias, self._by_slot(handle.do_expand))
            return sums, weights, scope.end((sums, weights))

    def _by_slot(self, expand: bool) -> bool:
        return expand and not self.allow_multiple_reduction

    @staticmethod
    def _weights_back(route: Route, x: Tensor, weights: Tensor | None) -> Tensor | None:
        """Combines the weights, if there are any. It checks `x` before it sends anything."""
        route.rows("x", x)
        if weights is None:
            return None
        if (ids := route.view.kept_meta().topk_idx) is None:
            return route.weights_by_slot("topk_weights", weights)
        route.wait_dispatch()
        weights = checks.tensor("topk_weights", weights, ids.shape, DTYPES, ids.device)
        return route.combine(weights.float().where(ids >= 0, 0))


def _results(
    payload: Payload, batch: Batch, route: Route, weighted: bool
) -> tuple[Tokens, Tensor | None, Tensor | None]:
    """Returns rows, ids and weights. The ids are a copy, since callers change them in place."""
    if batch.topk_idx is not None:
        return payload.received(batch), batch.topk_idx.clone(), batch.topk_weights
    return payload.received(batch), None, route.weights_by_row() if weighted else None
