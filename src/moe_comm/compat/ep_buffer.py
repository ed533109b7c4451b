"""DeepEP 2.5's `EPBuffer`: `ElasticBuffer` with deferred epilogues and redundant experts."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from moe_comm.cluster.group import TIMEOUT
from moe_comm.compat import redundant
from moe_comm.compat.elastic import ElasticBuffer
from moe_comm.compat.elastic_handle import EPHandle
from moe_comm.compat.errors import NO_SYNC, annotates_errors, with_note
from moe_comm.compat.events import EventOverlap, Previous, StreamScope
from moe_comm.compat.handles import handle_of
from moe_comm.compat.redundant import BufferAllocator
from moe_comm.runtime.args import Tokens
from moe_comm.utils import checks

Bias = Tensor | tuple[Tensor | None, ...] | None


def _require_asynchronous(defer_epilogue: bool, asynchronous: bool) -> None:
    if defer_epilogue and not asynchronous:
        raise ValueError(
            "defer_epilogue=True returns only an event. Pass async_with_compute_stream=True too."
        )


@annotates_errors({NO_SYNC: "Pass do_cpu_sync=False"})
class EPBuffer(ElasticBuffer):
    def __init__(
        self,
        group: "dist.ProcessGroup | None",
        num_bytes: int | None = None,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        lb_allocation_plan_or_num_bytes: BufferAllocator | int = 0,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int | None = None,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: float = TIMEOUT,
        num_gpu_timeout_secs: float = 100,
        explicitly_destroy: bool = False,
    ) -> None:
        plan = lb_allocation_plan_or_num_bytes
        size = plan.num_bytes if isinstance(plan, BufferAllocator) else plan
        self.num_lb_bytes = checks.integer("lb_allocation_plan_or_num_bytes", size, 0)
        super().__init__(
            group,
            num_bytes,
            num_max_tokens_per_rank=num_max_tokens_per_rank,
            hidden=hidden,
            deterministic=deterministic,
            allow_hybrid_mode=allow_hybrid_mode,
            allow_multiple_reduction=allow_multiple_reduction,
            prefer_overlap_with_compute=prefer_overlap_with_compute,
            num_allocated_qps=num_allocated_qps,
            num_cpu_timeout_secs=num_cpu_timeout_secs,
            num_gpu_timeout_secs=num_gpu_timeout_secs,
            explicitly_destroy=explicitly_destroy,
        )
        if isinstance(plan, BufferAllocator):
            plan.materialize_on(self._engines.device)

    def barrier(
        self, wait_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        super().barrier(with_cpu_sync=with_cpu_sync)

    def dispatch(  # type: ignore[override]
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
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = False,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
        defer_epilogue: bool = False,
    ) -> Any:
        """Rows are pulled into their places, so only the results wait for a deferred epilogue."""
        _require_asynchronous(defer_epilogue, async_with_compute_stream)
        *results, event = super().dispatch(
            x,
            topk_idx,
            topk_weights,
            cumulative_local_expert_recv_stats,
            num_experts,
            num_max_tokens_per_rank,
            expert_alignment,
            num_sms,
            previous_event=previous_event,
            async_with_compute_stream=async_with_compute_stream,
            handle=handle,
            do_handle_copy=do_handle_copy,
            do_cpu_sync=do_cpu_sync,
            do_expand=do_expand,
            use_tma_aligned_col_major_sf=use_tma_aligned_col_major_sf,
        )
        if not defer_epilogue:
            return *results, event
        event.register_hook_after_wait(lambda: tuple(results))
        return event

    def combine(  # type: ignore[override]
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Previous = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        defer_epilogue: bool = False,
    ) -> Any:
        """A deferred epilogue is the owner's sum, which reads `bias`."""
        _require_asynchronous(defer_epilogue, async_with_compute_stream)
        options: Any = {
            "previous_event": previous_event,
            "async_with_compute_stream": async_with_compute_stream,
        }
        if not defer_epilogue:
            return super().combine(x, handle, topk_weights, bias, **options)
        if bias is None:
            sums, weights, event = super().combine(x, handle, topk_weights, **options)
            event.register_hook_after_wait(lambda: (sums, weights))
            return event
        route, stream = handle_of(handle, EPHandle).route, self._engines.stream
        with StreamScope(stream, True, (x, topk_weights, route.plan), previous_event) as scope:
            weights = self._weights_back(route, x, topk_weights)
            finish = route.send_combine(x, bias, self._by_slot(handle.do_expand))
            event = scope.end(weights)

        def epilogue() -> tuple[Tensor, Tensor | None]:
            with StreamScope(stream, True, (x, bias)) as later:
                done = later.end(sums := finish())
            done.current_stream_wait()
            return sums, weights

        event.register_hook_after_wait(with_note(epilogue))
        return event

    def lb_get_theoretical_num_sms(self) -> int:
        return self.get_theoretical_num_sms(1, 1)

    def lb_prefetch_weights(
        self,
        redundant_expert_weights: Sequence[Tensor] | Tensor,
        expert_weights: Sequence[Tensor] | Tensor,
        redundancy_mapping: Tensor,
        num_sms: int = 0,
        previous_event: Previous = None,
    ) -> EventOverlap:
        """Copies the experts that the mapping names into this rank's redundant slots."""
        given = redundant_expert_weights, expert_weights
        with StreamScope(
            self._engines.stream, True, (*given, redundancy_mapping), previous_event
        ) as scope:
            sms = num_sms or self.lb_get_theoretical_num_sms()
            redundant.fetch(self._engines, sms, *given, redundancy_mapping)
            return scope.end(())

    def lb_reduce_grads(
        self,
        redundant_expert_grads: Tensor,
        expert_grads: Tensor,
        redundancy_mapping: Tensor,
        num_sms: int = 0,
        previous_event: Previous = None,
    ) -> EventOverlap:
        """Adds each redundant slot's gradient to its expert's, in the order of ranks and slots."""
        given = redundant_expert_grads, expert_grads, redundancy_mapping
        with StreamScope(self._engines.stream, True, given, previous_event) as scope:
            redundant.add_back(self._engines, num_sms or self.lb_get_theoretical_num_sms(), *given)
            return scope.end(())
