"""The low-latency mode of DeepEP's `Buffer`: the batched layout, with weights that come late."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moe_comm.compat import layout, sizes
from moe_comm.compat.engines import EngineCache
from moe_comm.compat.events import EventOverlap, StreamScope
from moe_comm.compat.handles import Fields, Route, matrix, route_of
from moe_comm.errors import MoECommError
from moe_comm.formats.config import DTYPES
from moe_comm.fp8_format import FP8Options
from moe_comm.plan import Batch
from moe_comm.runtime.args import Tokens
from moe_comm.runtime.combine_args import CombineMode
from moe_comm.runtime.engine import Engine
from moe_comm.utils import checks

Hook = Callable[[], None]

_BY_SLOT = CombineMode(by_slot=True)
_CASTS = {
    (False, False): FP8Options(column_major=True),
    (True, False): FP8Options(scale="pow2", column_major=True),
    (True, True): FP8Options(scale="ue8m0", column_major=True),
}


def _source_tokens(route: Callable[[], Route]) -> Tensor:
    return route().per_row(route().sources()[1], 0)


def _source_runs(route: Callable[[], Route], ranks: int) -> Tensor:
    owners = route().per_row(route().sources()[0], ranks)
    every = torch.arange(ranks + 1, dtype=owners.dtype, device=owners.device)
    starts = torch.searchsorted(owners, every.repeat(len(owners), 1))
    return starts[:, :-1] << 32 | starts.diff()


class LowLatencyHandle(Fields):
    """Its first two fields, like the batch, are valid once the dispatch's hook has run."""

    def __init__(self, route: Callable[[], Route], ranks: int, *sizes: int) -> None:
        sources = partial(_source_tokens, route), partial(_source_runs, route, ranks)
        super().__init__(*sources, *sizes)
        self._route = route

    @property
    def route(self) -> Route:
        return self._route()


def _refuse(**options: object) -> None:
    for name, value in options.items():
        if value is not None and value is not False:
            raise NotImplementedError(
                f"{name} is not built in moe_comm's adapter, and ignoring it would change the "
                "result. Turn it off in the caller's settings."
            )


class _Waits:
    """Adds the nanoseconds that one call waits for each rank to the caller's totals."""

    def __init__(self, engine: Engine, call: str, totals: Tensor | None) -> None:
        self._parts: tuple[Tensor, Tensor, Tensor] | None = None
        if totals is not None:
            name, size = f"{call}_wait_recv_cost_stats", (engine.config.ranks,)
            totals = checks.tensor(name, totals, size, (torch.int64,), engine.device)
            if both := engine.totals()[1:]:
                with engine.in_order():
                    self._parts = totals, (waited := both[call == "combine"]), waited.clone()

    def end(self) -> None:
        parts, self._parts = self._parts, None
        if parts is not None:
            parts[0].add_(parts[1] - parts[2])


class LowLatency:
    enable_shrink: bool

    def __init__(self, engines: EngineCache) -> None:
        self._engines = engines
        self._filled: Tensor | None = None  # The latest zero-copy buffer.

    def _release(self) -> None:
        self._filled = None
        self._engines.close()

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        return sizes.low_latency_bytes(num_max_dispatch_tokens_per_rank, hidden, num_experts)

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Only raises recorded faults. The two modes share flags that need no reset."""
        self._engines.base().require_usable()

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        *,
        topk_weights: Tensor | None = None,
        x_global_scale: Tensor | None = None,
        use_nvfp4: bool = False,
        use_ue8m0_for_sf: bool = False,
    ) -> tuple[Tokens, Tensor, LowLatencyHandle, EventOverlap, Hook | None]:
        _refuse(use_nvfp4=bool(use_nvfp4), x_global_scale=x_global_scale)
        if use_fp8 and use_ue8m0 and not round_scale:
            raise ValueError("use_ue8m0=True stores only powers of two. Pass round_scale=True too.")
        cast = use_fp8 and _CASTS[bool(round_scale), bool(use_ue8m0)]
        seen, most = cumulative_local_expert_recv_stats, num_max_dispatch_tokens_per_rank
        inputs = x, topk_idx, seen, dispatch_wait_recv_cost_stats
        overlaps = async_finish and not return_recv_hook
        with StreamScope(self._engines.stream, overlaps, inputs) as scope:
            x = checks.tensor("x", x, (None, None), DTYPES)
            most = checks.integer("num_max_dispatch_tokens_per_rank", most, max(len(x), 1))
            shape = x.shape[1], x.dtype, num_experts, matrix("topk_idx", topk_idx).shape[1]
            engine = self._engines.engine(x.device, *shape, None, most, by_slot=True)
            held, ranks = engine.config.local_experts, self._engines.group.size
            if seen is not None:
                name = "cumulative_local_expert_recv_stats"
                seen = checks.tensor(name, seen, (held,), layout.IDS, x.device)
            waits = _Waits(engine, "dispatch", dispatch_wait_recv_cost_stats)
            routes: list[Route] = []

            def received(batch: Batch) -> None:
                routes.append(Route(self._engines, engine, batch.plan, None))
                waits.end()
                if seen is not None:
                    seen.add_(batch.counts)

            def route() -> Route:
                if not routes:
                    received(call.wait())
                return routes[0]

            args = engine.dispatch_args(x, topk_idx, layout="batched", fp8=cast or False)
            if return_recv_hook:
                call = engine.dispatch_send(args)
            else:
                received(engine.dispatch(args))
            rows, counts = (args.out, args.out_scales) if cast else args.out, args.counts
            handle = LowLatencyHandle(route, ranks, most, x.shape[1], num_experts)
            event = scope.end((rows, counts, [made.plan for made in routes]))
        return rows, counts, handle, event, partial(_run, route) if return_recv_hook else None

    def get_next_low_latency_combine_buffer(self, handle: LowLatencyHandle) -> Tensor:
        route = route_of(handle, LowLatencyHandle)
        engine, config = route.engine, route.engine.config
        size = config.local_experts, config.ranks * config.max_tokens, config.hidden
        if not engine.reads_in_place:  # Nothing is read in place, so any memory serves.
            self._filled = torch.empty(size, dtype=config.dtype, device=engine.device)
            return self._filled
        rows, room = size[0] * size[1], engine.zero_copy_rows
        if rows > room:
            raise ValueError(
                f"the zero-copy buffer takes {rows} rows, and half of num_rdma_bytes holds {room}. "
                "Pass low_latency_mode=True, and the bytes of get_low_latency_rdma_size_hint."
            )
        self._filled = engine.combine_buffer(route.plan, engine.free_row(rows))
        return self._filled

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: LowLatencyHandle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
        *,
        overlap: bool = False,
        src_signals: Tensor | None = None,
        src_signal_expect_value: int = 0,
        packed_recv_count: Tensor | None = None,
        comp_signal: Tensor | None = None,
        block_m: int = 64,
        threshold: int = 0,
        num_sms: int = 3,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        """`topk_idx` is not read: the handle has it. The keywords after `overlap` are unused."""
        _refuse(overlap=bool(overlap))
        route = route_of(handle, LowLatencyHandle)
        engine, config = route.engine, route.engine.config
        inputs = x, topk_weights, out, route.plan, combine_wait_recv_cost_stats
        if zero_copy and self._filled is None:
            raise ValueError(
                "zero_copy=True has nothing to send. Fill get_next_low_latency_combine_buffer."
            )
        y: Any = self._filled if zero_copy else x
        overlaps = async_finish and not return_recv_hook
        with StreamScope(self._engines.stream, overlaps, inputs) as scope:
            size, device = (route.tokens, config.top_k), engine.device
            weights = checks.tensor("topk_weights", topk_weights, size, DTYPES, device).float()
            waits = _Waits(engine, "combine", combine_wait_recv_cost_stats)
            how: dict[str, Any] = {"mode": _BY_SLOT, "slot_weights": weights.contiguous()}
            if not engine.by_slot:
                how = {"row_weights": _at_experts(route, weights)}
            in_place = bool(zero_copy) and engine.reads_in_place
            args = engine.combine_args(y, route.plan, False, in_place, out, **how)
            if not return_recv_hook:
                result = engine.combine(args)
                waits.end()
                return result, scope.end(result), None
            call = engine.combine_send(args)
            return args.out, scope.end(args.out), partial(_run, call.wait, waits.end)

    def _masking(self) -> list[Engine]:
        if not self.enable_shrink:
            raise MoECommError("this buffer has no masks. Create it with enable_shrink=True.")
        return self._engines.bases()

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        rank = checks.integer("rank_to_mask", rank_to_mask, 0, self._engines.group.size - 1)
        for engine in self._masking():
            engine.mask(range(rank, rank + 1), bool(mask))

    def low_latency_clean_mask_buffer(self) -> None:
        for engine in self._masking():
            engine.mask(range(self._engines.group.size), False)

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        engines, size = self._masking(), (self._engines.group.size,)
        checks.tensor("mask_status", mask_status, size, layout.IDS).zero_()
        for engine in engines:
            with engine.in_order():
                mask_status.logical_or_(engine.mask_on_device().to(mask_status.device))


def _run(*steps: Callable[[], object]) -> None:
    for step in steps:
        step()


def _at_experts(route: Route, weights: Tensor) -> Tensor | None:
    """Sends the weights to the experts' ranks. Between nodes the sums are made there."""
    by_row = route.weights_by_row(weights).flatten()
    return by_row[route.maps.rows.clamp(0, len(by_row) - 1)] if len(by_row) else None
