"""The low-latency mode of DeepEP's `Buffer`: the batched layout, with weights that come late."""

import logging
import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from moe_comm.compat import layout, sizes
from moe_comm.compat.engines import EngineCache
from moe_comm.compat.errors import annotates_errors, with_note
from moe_comm.compat.events import EventOverlap, StreamScope
from moe_comm.compat.gemm_signals import GemmSignals, can_push_early
from moe_comm.compat.handles import Fields, handle_of
from moe_comm.compat.route import Route
from moe_comm.errors import MoECommError
from moe_comm.formats.config import DTYPES, MAX_HIDDEN, ceil_div
from moe_comm.formats.quant import empty_tiles
from moe_comm.fp8_format import FP8Options, QuantFormat
from moe_comm.plan import Batch
from moe_comm.quantization import tile_into
from moe_comm.runtime.args import Tokens, autocast
from moe_comm.runtime.combine_args import CombineMode
from moe_comm.runtime.dispatch_args import DispatchArgs
from moe_comm.runtime.dispatch_spec import DispatchSpec, cached_spec
from moe_comm.runtime.engine import Engine
from moe_comm.runtime.scheduler import Pending
from moe_comm.runtime.zero_copy_buffers import combine_buffer, free_row
from moe_comm.utils import checks
from moe_comm.utils.device import inference_mode_of

Hook = Callable[[], None]

_BY_SLOT = CombineMode(by_slot=True)
_CASTS = {
    (False, False): FP8Options(column_major=True),
    (True, False): FP8Options(scale="pow2", column_major=True),
    (True, True): FP8Options(scale="ue8m0", column_major=True),
}
_NVFP4 = QuantFormat("nvfp4")
_E4M3 = torch.uint8, torch.float8_e4m3fn
_warn_once = cache(logging.getLogger("moe_comm").warning)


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


@cache
def _clock_khz(device: torch.device) -> int:
    """The SMs' peak clock. A CPU counts nanoseconds."""
    return torch.cuda.get_device_properties(device).clock_rate if device.type == "cuda" else 10**6


class _Waits:
    """Adds the time that one call waits for each rank to the caller's totals, in SM cycles."""

    def __init__(self, engine: Engine, call: str, totals: Tensor | None) -> None:
        self._parts: tuple[Tensor, Tensor, Tensor] | None = None
        self._inference = totals is not None and totals.is_inference()
        if totals is not None:
            name, size = f"{call}_wait_recv_cost_stats", (engine.config.ranks,)
            totals = checks.tensor(name, totals, size, (torch.int64,), engine.device)
            if (by_call := engine.ready().waited_ns) is not None:
                with engine.in_order():
                    self._parts = (
                        totals,
                        (waited := by_call[int(call == "combine")]),
                        waited.clone(),
                    )

    def end(self) -> None:
        parts, self._parts = self._parts, None
        if parts is not None:
            totals, now, before = parts
            with torch.inference_mode(self._inference):
                totals.add_((now - before) * _clock_khz(totals.device) // 10**6)


def _cast(
    fp8: bool, round_scale: bool, ue8m0: bool, nvfp4: bool, ue8m0_for_nvfp4: bool
) -> QuantFormat | None:
    if nvfp4:
        _refuse(use_ue8m0_for_sf=bool(ue8m0_for_nvfp4))
        if fp8:
            raise ValueError("use_nvfp4=True and use_fp8=True are two casts. Pass use_fp8=False.")
        return _NVFP4
    if fp8 and ue8m0 and not round_scale:
        raise ValueError("use_ue8m0=True stores only powers of two. Pass round_scale=True too.")
    return _CASTS[bool(round_scale), bool(ue8m0)] if fp8 else None


def _experts_last(data: Tensor, tiles: Tensor) -> tuple[Tensor, Tensor]:
    """Views NVFP4 rows and their tiles of scales as FlashInfer's masked GEMM takes them."""
    scales = tiles.view(torch.float8_e4m3fn).unflatten(-1, (4, 4))
    form = "expert tile word row quarter byte -> row quarter tile byte word expert"
    return data.permute(1, 2, 0), rearrange(scales, form)


@annotates_errors({"global_scale": "x_global_scale"})
class LowLatency:
    enable_shrink: bool

    def __init__(self, engines: EngineCache) -> None:
        self._engines = engines
        self._filled: Tensor | None = None  # The latest zero-copy buffer,
        self._in_place = False  # and whether other ranks can read it where it is.

    def _release(self) -> None:
        self._filled = None
        self._engines.close()

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        most = num_max_dispatch_tokens_per_rank
        return sizes.low_latency_bytes(most, hidden, num_ranks, num_experts)

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """The two modes share flags that need no reset, so this only raises recorded faults.

        With `enable_shrink` it is also a barrier, which masks any rank that stays silent.
        """
        self._engines.base().faults.require_usable()
        if self.enable_shrink:
            self._engines.barrier()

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
        """With `use_nvfp4`, the first element of `x_global_scale` serves all tokens."""
        cast = _cast(use_fp8, round_scale, use_ue8m0, use_nvfp4, use_ue8m0_for_sf)
        seen, most = cumulative_local_expert_recv_stats, num_max_dispatch_tokens_per_rank
        inputs = x, topk_idx, seen, x_global_scale, dispatch_wait_recv_cost_stats
        overlaps = async_finish and not return_recv_hook
        with StreamScope(self._engines.stream, overlaps, inputs) as scope:
            x = checks.tensor("x", x, (None, None), DTYPES)
            engine, ids = self._engine_for(x, x.shape[1], x.dtype, topk_idx, most, num_experts)
            if seen is not None:
                name, held = "cumulative_local_expert_recv_stats", engine.config.local_experts
                seen = checks.tensor(name, seen, (held,), layout.IDS, x.device)
            waits, scale = _Waits(engine, "dispatch", dispatch_wait_recv_cost_stats), None
            if use_nvfp4 and x_global_scale is not None:
                scale = checks.tensor("x_global_scale", x_global_scale).flatten()[:1]
            spec = cached_spec("batched", 1, False, cast)
            args = engine.dispatch_args(spec, x, ids, global_scale=scale)
            pending = self._begin(engine, args, return_recv_hook)
            tiles = empty_tiles(args.out_scales) if use_nvfp4 else None

            def received() -> None:
                waits.end()
                if tiles is not None:
                    tile_into(args.out_scales, args.counts, tiles)
                if seen is not None:
                    seen.add_(args.counts)

            rows = (args.out, args.out_scales) if cast else args.out
            if tiles is not None:
                rows = _experts_last(args.out, tiles)
            return self._end(scope, engine, args, pending, received, rows)

    def low_latency_dispatch_fp4(
        self,
        x: Tensor,
        x_scales: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        *,
        per_token_scale: Tensor,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        swizzle_scales: bool = False,
    ) -> tuple[tuple[Tensor, ...], Tensor, LowLatencyHandle, EventOverlap, Hook | None]:
        """Sends rows that are NVFP4 already, with their block scales and a scale for each token."""
        inputs, most = (x, x_scales, topk_idx, per_token_scale), num_max_dispatch_tokens_per_rank
        with StreamScope(
            self._engines.stream, async_finish and not return_recv_hook, inputs
        ) as scope:
            x = checks.tensor("x", x, (None, None), (torch.uint8,))
            (tokens, width), blocks = x.shape, ceil_div(x.shape[1], 8)
            given = checks.tensor("x_scales", x_scales, (tokens, blocks), _E4M3, x.device)
            own = checks.tensor(
                "per_token_scale", per_token_scale, (tokens,), (torch.float32,), x.device
            )
            padded = F.pad(given.view(torch.uint8), (0, -blocks % 4 + 4))
            words = padded.view(-1).view(torch.int32).view(tokens, padded.shape[1] // 4)
            words[:, -1] = own.view(torch.int32)
            engine, ids = self._engine_for(
                x, 2 * width, torch.bfloat16, topk_idx, most, num_experts
            )
            args = engine.dispatch_args(DispatchSpec("batched"), (x, words), ids)
            pending = self._begin(engine, args, return_recv_hook)
            arrived, by_token = (
                args.out_scales[..., :-1],
                x.new_empty(args.out.shape[:2], dtype=torch.float32),
            )
            tiles = empty_tiles(arrived) if swizzle_scales else None

            def received() -> None:
                by_token.view(torch.int32).copy_(args.out_scales[..., -1])
                if tiles is not None:
                    tile_into(arrived, args.counts, tiles)

            scales = args.out_scales.view(torch.float8_e4m3fn)[..., :blocks]
            rows = (
                args.out,
                scales if tiles is None else _experts_last(args.out, tiles)[1],
                by_token,
            )
            return self._end(scope, engine, args, pending, received, rows)

    def _engine_for(
        self, x: Tensor, hidden: int, dtype: torch.dtype, topk_idx: Tensor, most: int, experts: int
    ) -> tuple[Engine, Tensor]:
        """The engine of a dispatch, and its checked ids."""
        most = checks.integer("num_max_dispatch_tokens_per_rank", most, max(len(x), 1))
        ids = layout.ids_of(topk_idx, len(x), x.device)
        shape = hidden, dtype, experts, ids.shape[1]
        return self._engines.engine(
            x.device, *shape, None, most, by_slot=True, shares_rows=True
        ), ids

    @staticmethod
    def _begin(engine: Engine, args: DispatchArgs, split: bool) -> Pending[Batch] | Batch:
        return engine.dispatch_send(args) if split else engine.dispatch(args)

    def _end(
        self,
        scope: StreamScope,
        engine: Engine,
        args: DispatchArgs,
        call: Pending[Batch] | Batch,
        received: Hook,
        rows: Any,
    ) -> tuple[Any, Tensor, LowLatencyHandle, EventOverlap, Hook | None]:
        """What a dispatch returns. `received` runs once the batch is there: now, or in the hook."""
        routes, inference, config = list[Route](), torch.is_inference_mode_enabled(), engine.config

        def route() -> Route:
            if not routes:
                with inference_mode_of(inference):
                    batch = call if isinstance(call, Batch) else call.wait()
                    routes.append(Route(self._engines, engine, batch.plan, None))
                    received()
            return routes[0]

        plans = [route().plan] if isinstance(call, Batch) else []
        handle = LowLatencyHandle(
            route, config.ranks, config.max_tokens, config.hidden, config.experts
        )
        hook = None if plans else partial(_run, route)
        return rows, args.counts, handle, scope.end((rows, args.counts, plans)), hook

    def get_next_low_latency_combine_buffer(self, handle: LowLatencyHandle) -> Tensor:
        """Its rows are as wide as the handle's fourth field says."""
        route = handle_of(handle, LowLatencyHandle).route
        config, width = route.engine.config, checks.integer("handle[3]", handle[3], 1, MAX_HIDDEN)
        size = config.local_experts, route.plan.rows, width
        # Every rank must come to the same answer, whatever its number of experts.
        engine, rows = route.at(width, config.dtype), config.most_local_experts * size[1]
        in_place = route.engine.ready().peer_lines is not None
        if in_place and engine is not None and rows <= engine.context.zero_copy_rows:
            scheduler, transport = engine.family.scheduler, engine.ready()
            first_row = free_row(scheduler, transport, math.prod(size[:2]))
            filled = combine_buffer(scheduler, transport, route.plan_for(engine), first_row)
        else:
            if in_place:
                needed = 2 * (rows * width * config.dtype.itemsize + sizes.BASE_ROW_BYTES)
                _warn_once(
                    "the zero-copy buffer does not fit in half of num_rdma_bytes, so its rows are "
                    f"copied. Pass low_latency_mode=True and num_rdma_bytes={needed}, or twice "
                    "that for two combines in flight."
                )
            filled = torch.empty(size, dtype=config.dtype, device=route.engine.device)
            in_place = False
        self._filled, self._in_place = filled, in_place
        return filled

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
        """`topk_idx` may drop or reorder the dispatch's.

        With `overlap`, `num_sms` SMs send each block of rows once the GEMM has signalled it.
        """
        route = handle_of(handle, LowLatencyHandle).route
        config, device, by_slot = (
            route.engine.config,
            route.engine.device,
            route.engine.ready().by_slot,
        )
        counters = combine_wait_recv_cost_stats, comp_signal, src_signals
        inputs = x, topk_idx, topk_weights, out, route.plan, *counters
        if zero_copy and self._filled is None:
            raise ValueError(
                "zero_copy=True has nothing to send. Fill get_next_low_latency_combine_buffer."
            )
        overlaps = async_finish and not return_recv_hook
        with StreamScope(self._engines.stream, overlaps, inputs) as scope:
            follows: dict[str, Any] = {}
            if overlap:
                batch = route.engine, route.plan.rows
                if src_signals is None:
                    signals = GemmSignals.by_block(*batch, comp_signal, block_m, threshold)
                else:
                    signals = GemmSignals.by_expert(*batch, src_signals, src_signal_expect_value)
                if not zero_copy and can_push_early(route.engine, x, out):
                    mode = _BY_SLOT._replace(follows=signals.follows(route.engine, num_sms))
                    follows = {"mode": mode, "signals": signals.words}
                else:
                    signals.wait(route.engine, route.view.kept_meta().counts)
            y = autocast(config.dtype, self._filled if zero_copy else x)
            y = checks.tensor("x", y, (config.local_experts, route.plan.rows, None), DTYPES, device)
            size = route.tokens, config.top_k
            weights = checks.tensor("topk_weights", topk_weights, size, DTYPES, device)
            ids = checks.tensor("topk_idx", layout.ids_of(topk_idx, route.tokens, device), size)
            in_place = bool(zero_copy) and self._in_place
            size, strips = (route.tokens, y.shape[2]), [(route.engine, slice(0, config.hidden))]
            if (size[1], y.dtype) != (config.hidden, config.dtype):
                strips = list(route.strips(y, by_slot and not in_place))
            if out is not None:
                out = checks.output("out", out, size, y.dtype, device)
                y = y.clone() if len(strips) > 1 and checks.overlap(y, out) else y
            elif len(strips) > 1:
                out = y.new_empty(size)
            waits = _Waits(route.engine, "combine", combine_wait_recv_cost_stats)
            how: dict[str, Any] = {"mode": _BY_SLOT, "slots": (ids, weights)} | follows
            if not by_slot:  # Between nodes the sums are made on the experts' ranks.
                how = {"entries": route.entries_for(ids, weights)}
            hook = None
            for engine, cols in strips:
                part, into = y, out
                if out is not None and len(strips) > 1:
                    part, into = y[..., cols], out[:, cols]
                plan = route.plan_for(engine)
                args = engine.combine_args(part, plan, False, in_place, into, **how)
                if return_recv_hook and cols.stop >= size[1]:  # Only the last part is left open.
                    hook = partial(_run, engine.combine_send(args).wait, waits.end)
                else:
                    engine.combine(args)
            if hook is None:
                waits.end()
            result = args.out if out is None else out
            return result, scope.end(result), hook

    def _masking(self) -> list[Engine]:
        if not self.enable_shrink:
            raise MoECommError("this buffer has no masks. Create it with enable_shrink=True.")
        return self._engines.bases()

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        rank = checks.integer("rank_to_mask", rank_to_mask, 0, self._engines.group.size - 1)
        for engine in self._masking():
            engine.faults.mask(range(rank, rank + 1), bool(mask))

    def low_latency_clean_mask_buffer(self) -> None:
        for engine in self._masking():
            engine.faults.mask(range(self._engines.group.size), False)

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        engines, size = self._masking(), (self._engines.group.size,)
        checks.tensor("mask_status", mask_status, size, layout.IDS).zero_()
        for engine in engines:
            with engine.in_order():
                mask_status.logical_or_(engine.ready().silent.to(mask_status.device))


@with_note
def _run(*steps: Callable[[], object]) -> None:
    for step in steps:
        step()
