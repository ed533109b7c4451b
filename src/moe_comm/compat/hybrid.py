"""`HybridEPBuffer`, from DeepEP's `hybrid-ep` branch: the expert layout, from a map of experts."""

from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import Tensor

from moe_comm.cluster.group import Group
from moe_comm.compat import engines, layout, sizes
from moe_comm.compat.engines import EngineCache
from moe_comm.compat.errors import NO_SYNC, annotates_errors
from moe_comm.compat.handles import Handle, handle_of
from moe_comm.compat.repeats import Repeats
from moe_comm.compat.route import Payload, Route
from moe_comm.formats.config import DTYPES, MAX_ALIGN, MAX_ROWS, power_of_two
from moe_comm.utils import checks
from moe_comm.utils.device import refuse_in_capture

_UNSEEN_TOP_K = 32  # The experts that a token may have when the host cannot look at the map.
_LEAST_TOKENS = 512  # Room is made for so many on each rank, whatever the constructor is told.
_NO_SYNC = "Pass non_blocking=True and num_permuted_tokens"
_NAMES = {
    NO_SYNC: _NO_SYNC,
    "x ": "hidden",
    "x[0]": "hidden",
    "x[1]": "scaling_factor",
    "num_experts": "num_of_experts",
    "capacity=": "num_permuted_tokens",
    "kind of scale": "that, or the numbers of experts or top-k, or more tokens than "
    "max_num_of_tokens_per_rank in a non-blocking call",
}


class HybridEpConfigInstance(SimpleNamespace):
    """Holds the settings of DeepEP's kernels, none of which applies."""

    topk = 0  # Callers look for it, to learn that `topk_idx` may stand for a routing map.


class _Handle(Handle):
    """The last of its 11 fields says whether rows were left out. The others are None."""

    def __init__(self, route: Route, ids: Tensor, counts: Tensor, dropped: Tensor) -> None:
        super().__init__(route, *[None] * 10, dropped)
        self.ids, self.counts = ids, counts


def _spread_out(ids: Tensor, values: Tensor, experts: int) -> Tensor:
    """From `[T, K]` to `[T, E]`."""
    columns = ids.where(ids >= 0, experts).long()
    return values.new_zeros(len(ids), experts + 1).scatter(1, columns, values)[:, :-1].contiguous()


def indices_to_map(
    topk_idx: Tensor, topk_weights: Tensor | None, num_of_tokens: int, num_of_experts: int
) -> tuple[Tensor, Tensor | None]:
    """The boolean map of each token's experts, and in the same places their weights' sums."""
    ids = layout.ids_of(topk_idx, num_of_tokens)
    routing_map = _spread_out(ids, torch.ones_like(ids, dtype=torch.bool), num_of_experts)
    if topk_weights is None:
        return routing_map, None
    repeats = Repeats.of(ids)
    folded = repeats.fold_ids(ids), repeats.fold_weights(topk_weights)
    return routing_map, _spread_out(*folded, num_of_experts)


def _chosen(probs: Tensor | None, ids: Tensor, experts: int) -> Tensor | None:
    if probs is None:
        return None
    probs = checks.tensor("probs", probs, (len(ids), experts), DTYPES, ids.device)
    return probs.gather(1, ids.clamp(0, experts - 1).long()).where(ids >= 0, 0)


@annotates_errors(_NAMES)
class HybridEPBuffer:
    """The first three sizes only choose the heap's. Calls of any other size pass through it.

    The arguments about kernels and NVLink domains are accepted, and change nothing.
    """

    def __init__(
        self,
        group: "dist.ProcessGroup | None",
        hidden_dim: int,
        max_num_of_tokens_per_rank: int,
        num_local_experts: int,
        use_fp8: bool = False,
        num_sms_dispatch_api: int | None = None,
        num_sms_combine_api: int | None = None,
        num_sms_preprocessing_api: int | None = None,
        num_blocks_permute: int | None = None,
        num_blocks_unpermute: int | None = None,
        load_cached_kernels: bool = False,
        use_shared_buffer: bool = True,
        enable_custom_allgather: bool = False,
        num_of_hybrid_ep_ranks_per_nvlink_domain: int | None = None,
        use_mnnvl: bool | None = None,
    ) -> None:
        ranks = Group(group, engines.timeout())
        self.group, self.rank, self.group_size = group, ranks.rank, ranks.size
        self.use_fp8 = use_fp8
        most = checks.integer("max_num_of_tokens_per_rank", max_num_of_tokens_per_rank, 1)
        most, hidden_dim = engines.largest(ranks, most, checks.integer("hidden_dim", hidden_dim, 1))
        self._bound = max(most, _LEAST_TOKENS)  # On a rank's tokens, in calls with fixed rows.
        self._config = SimpleNamespace(
            hidden_dim=hidden_dim,
            max_num_of_tokens_per_rank=most,
            num_of_experts_per_rank=checks.integer("num_local_experts", num_local_experts, 1),
        )
        self.configurer = SimpleNamespace(buffer_config=self._config)
        self._sms = max(filter(None, (num_sms_dispatch_api, num_sms_combine_api)), default=None)
        self._engines = EngineCache(ranks, sizes.own_bytes(ranks.size, self._bound, hidden_dim))

    def _largest(self, value: Tensor) -> int:
        """The largest of a scalar over all ranks. The host waits for it."""
        refuse_in_capture(value.device, "a blocking dispatch", f"{_NO_SYNC}.")
        return int(self._engines.all_to_all(value.int().repeat(self.group_size, 1)).max())

    def _ids(self, routing_map: Tensor, may_sync: bool) -> tuple[Tensor, Tensor | None]:
        """Converts a routing map to top-k ids.

        Returns them, and a flag for a token that had too many. The flag is None if the host synced.
        """
        per_token = routing_map.sum(1, dtype=torch.int32)
        if not may_sync:
            ids = layout.as_ids("routing_map", routing_map, _UNSEEN_TOP_K)
            return ids, (per_token > _UNSEEN_TOP_K).any()
        most = self._largest(torch.nn.functional.pad(per_token, (0, 1), value=1).max())
        return layout.as_ids("routing_map", routing_map, power_of_two(most)), None

    def _make_room(self, payload: Payload, may_sync: bool) -> int:
        """Raises the bound on a rank's tokens. Without a sync, all ranks must need the same."""
        tokens = payload.tokens
        if may_sync:
            tokens = self._largest(torch.full((), tokens, device=payload.device))
        if tokens > self._bound:
            self._bound = self._config.max_num_of_tokens_per_rank = power_of_two(tokens)
        return self._bound

    @torch.no_grad()
    def dispatch_with_permute(
        self,
        *,
        hidden: Tensor,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        num_of_experts_per_rank: int | None = None,
        num_of_experts: int | None = None,
        use_fp8: bool | None = None,
        routing_map: Tensor | None = None,
        probs: Tensor | None = None,
        scaling_factor: Tensor | None = None,
        num_permuted_tokens: int | None = None,
        pad_multiple: int | None = None,
        handle: _Handle | None = None,
        non_blocking: bool = False,
        fuse_permute_dispatch: bool = False,
        num_dispatched_tokens: int | None = None,
        use_host_meta: bool | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor, _Handle]:
        """`use_host_meta` is the opposite of `non_blocking`. `num_dispatched_tokens` is unused."""
        payload = Payload(hidden if scaling_factor is None else (hidden, scaling_factor))
        if handle is not None:  # The host does not wait: the counts are where they were left.
            handle = handle_of(handle, _Handle)
            if topk_weights is None:
                topk_weights = _chosen(probs, handle.ids, handle.route.engine.config.experts)
            else:
                width = handle.ids.shape[1]
                topk_weights = payload.per_token("topk_weights", topk_weights, width, DTYPES)
            rows = handle.route.dispatch(payload)
            weights = None if topk_weights is None else handle.route.weights_by_row(topk_weights)
        else:
            blocks = not non_blocking if use_host_meta is None else bool(use_host_meta)
            alignment = checks.integer("pad_multiple", pad_multiple or 1, 1, MAX_ALIGN)
            if (room := num_permuted_tokens) is not None:
                room = checks.integer("num_permuted_tokens", room, 0, MAX_ROWS)
            elif not blocks:
                raise ValueError(
                    "non_blocking=True needs the number of rows. Pass num_permuted_tokens."
                )
            held = num_of_experts_per_rank or self._config.num_of_experts_per_rank
            cut = repeats = None
            if routing_map is not None:
                routing_map = payload.per_token("routing_map", routing_map, None, (torch.bool,))
                experts, (ids, cut) = routing_map.shape[1], self._ids(routing_map, blocks)
                topk_weights = None
            else:  # Repeats are folded, since the caller counts rows as a routing map would.
                ids = layout.ids_of(topk_idx, payload.tokens, payload.device)
                experts, repeats = num_of_experts or held * self.group_size, Repeats.of(ids)
                ids, topk_weights = payload.folded(ids, topk_weights, repeats)
            if topk_weights is None:
                topk_weights = _chosen(probs, ids, experts)
            bound = None if room is None else self._make_room(payload, blocks)
            options = experts, alignment, room, bound
            rows, handle = self._send(payload, ids, topk_weights, repeats, *options, cut)
            weights = None if topk_weights is None else handle.route.weights_by_row()
            if blocks and handle.counts.is_cuda:
                handle.counts = handle.counts.cpu().pin_memory()
        tokens, scales = rows if isinstance(rows, tuple) else (rows, None)
        return tokens, weights, scales, handle.counts, handle

    def _send(
        self,
        payload: Payload,
        ids: Tensor,
        weights: Tensor | None,
        repeats: Repeats | None,
        experts: int,
        alignment: int,
        rows: int | None,
        bound: int | None,
        cut: Tensor | None,
    ) -> tuple[Tensor | tuple[Tensor, Tensor], _Handle]:
        engine = self._engines.engine(*payload.kind, experts, ids.shape[1], self._sms, bound)
        engine.context.status.drops_rows = True
        batch = payload.dispatch(engine, ids, weights, "expert", alignment, rows)
        route, ends = Route(self._engines, engine, batch.plan, self._sms, repeats), batch.offsets
        assert ends is not None
        dropped = ends.new_zeros(1)
        if rows is not None:
            dropped += (route.entries() & (route.maps.rows < 0)).any()
        if cut is not None:
            dropped |= cut
        counts = ends.diff(prepend=ends.new_zeros(1)).long()
        return payload.received(batch), _Handle(route, ids, counts, dropped)

    @torch.no_grad()
    def combine_with_unpermute(
        self,
        *,
        hidden: Tensor,
        probs: Tensor | None = None,
        handle: _Handle | None = None,
        pad_multiple: int | None = None,
        fuse_unpermute_combine: bool = False,
        num_dispatched_tokens: int | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        route = (handle := handle_of(handle, _Handle)).route
        route.rows("hidden", hidden)
        if probs is not None:
            by_slot = route.weights_by_slot("probs", probs)
            probs = _spread_out(handle.ids, by_slot, route.engine.config.experts)
        return route.combine(hidden), probs
