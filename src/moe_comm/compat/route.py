"""What a handle keeps of a dispatch, and the calls and maps that follow from it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from moe_comm.compat.engines import EngineCache
from moe_comm.compat.repeats import Repeats
from moe_comm.formats.config import DTYPES, round_up
from moe_comm.formats.maps import RecvMaps
from moe_comm.formats.plan_buffer import PlanView
from moe_comm.formats.rows import RowFormat, as_bytes, empty_rows
from moe_comm.fp8_format import FP8Options
from moe_comm.plan import Batch, Layout, Plan
from moe_comm.runtime.args import Tokens
from moe_comm.runtime.combine_args import CombineMode
from moe_comm.runtime.dispatch_spec import DispatchSpec, cached_spec
from moe_comm.runtime.engine import Engine
from moe_comm.utils import checks

_BY_COLUMN = FP8Options(column_major=True)


def _matrix(name: str, value: object) -> Tensor:
    return checks.tensor(name, value, (None, None))


class Payload:
    """A tensor of any dtype, or a quantised pair, as an engine takes it."""

    def __init__(self, x: object, by_column: bool = False, reports_faults: bool = True) -> None:
        self.by_column, self.reports_faults = by_column, reports_faults
        if isinstance(x, tuple | list) and len(x) == 2:
            data, scales = _matrix("x[0]", x[0]), _matrix("x[1]", x[1])
            form = RowFormat(data.dtype, data.shape[1], scales.dtype, scales.shape[1])
            self.hidden, self.dtype = max(form.width, form.stride // 2), torch.bfloat16
            self.rows: Tokens = data, scales
        else:
            data = _matrix("x", x)
            self.rows = as_bytes(data)
            self.hidden, self.dtype = data.shape[1], self.rows.dtype
        self.tokens, self.device, self._given = len(data), data.device, data.dtype
        self.kind = self.device, self.hidden, self.dtype
        self.fp8 = _BY_COLUMN if by_column and isinstance(self.rows, tuple) else False

    def per_token(self, name: str, value: object, width: int | None, dtypes: Any) -> Tensor:
        """Checks a matrix that has a row for each token."""
        return checks.tensor(name, value, (self.tokens, width), dtypes, self.device)

    def folded(
        self, ids: Tensor, weights: Tensor | None, repeats: Repeats | None
    ) -> tuple[Tensor, Tensor | None]:
        """Folds any repeats in the tokens' ids and weights."""
        if repeats is None:
            return ids, weights
        if weights is not None:
            weights = self.per_token("topk_weights", weights, ids.shape[1], DTYPES)
            weights = repeats.fold_weights(weights)
        return repeats.fold_ids(ids), weights

    def dispatch(
        self,
        engine: Engine,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        layout: Layout = "expert",
        align: int = 1,
        capacity: int | None = None,
        plan: Plan | None = None,
    ) -> Batch:
        spec = cached_spec(layout, align, self.fp8, None, False, 0, False, self.reports_faults)
        args = engine.dispatch_args(spec, self.rows, topk_idx, topk_weights, capacity, plan)
        return engine.dispatch(args)

    def received(self, batch: Batch) -> Tokens:
        if batch.scales is not None:
            return batch.tokens, batch.scales
        return batch.tokens if self.dtype == self._given else batch.tokens.view(self._given)


class Route:
    """One dispatch's plan, along which rows of any width and dtype can be sent and summed.

    `repeats` are those that were folded before the dispatch.
    """

    def __init__(
        self,
        engines: EngineCache,
        engine: Engine,
        plan: Plan,
        sms: int | None,
        repeats: Repeats | None = None,
    ) -> None:
        self.engines, self.engine, self.plan, self._sms = engines, engine, plan, sms
        self._device, self.tokens, self.repeats = engine.device, plan.num_tokens, repeats

    @cached_property
    def maps(self) -> RecvMaps:
        return self.view.recv_maps()

    @cached_property
    def view(self) -> PlanView:
        return self.engine.view(self.plan)

    def wait_dispatch(self) -> None:
        """Orders the current stream after the dispatch, which may have run on another."""
        with self.engine.in_order():
            pass

    def rows(self, name: str, value: object) -> Tensor:
        """Checks what is to be combined."""
        return checks.tensor(name, value, (self.plan.rows, None), DTYPES, self._device)

    def at(self, hidden: int, dtype: torch.dtype, by_slot: bool = False) -> Engine | None:
        """The engine that takes other rows along this route, if they fit in its rounds."""
        config = self.engine.config
        same = (hidden, dtype) == (config.hidden, config.dtype)
        config = config if same else replace(config, hidden=hidden, dtype=dtype)
        if (by_slot or not same) and not self.engine.ready().holds(config, by_slot):
            return None
        return self.engine if same else self.engines.with_config(self._device, config, self._sms)

    def plan_for(self, engine: Engine) -> Plan:
        return self.plan if engine is self.engine else self.plan._replace(dispatcher=engine.name)

    def strips(self, rows: Tensor, by_slot: bool = False) -> Iterator[tuple[Engine, slice]]:
        """Yields engines and the columns for each. Rows too wide for a round go in parts."""
        width = step = checks.integer("x.shape[-1]", rows.shape[-1], 1)
        while self.at(step, rows.dtype, by_slot) is None and step > 1:
            step = round_up(step, 16) // 2 if step > 8 else step // 2
        for start in range(0, width, step):
            engine = self.at(min(step, width - start), rows.dtype, by_slot)
            assert engine is not None, "the first dispatch's rounds leave a line for each row"
            yield engine, slice(start, start + step)

    def _new_rows(self, like: Tensor, by_column: bool = False) -> Tensor:
        size = *self.view.batch_layout().shape(self.engine.config), like.shape[1]
        return empty_rows(size, like.dtype, by_column, like.device)

    def dispatch(self, payload: Payload) -> Tokens:
        if (engine := self.at(payload.hidden, payload.dtype)) is not None:
            return payload.received(payload.dispatch(engine, plan=self.plan_for(engine)))
        if isinstance(payload.rows, tuple):
            data, scales = (self.forward(part) for part in payload.rows)
            return data, self._new_rows(scales, True).copy_(scales) if payload.by_column else scales
        out = self._new_rows(payload.rows)
        for engine, cols in self.strips(payload.rows):
            part, plan = payload.rows[:, cols], self.plan_for(engine)
            spec = DispatchSpec(reports_faults=payload.reports_faults and not cols.start)
            batch = engine.dispatch(engine.dispatch_args(spec, part, plan=plan, out=out[..., cols]))
        return payload.received(replace(batch, tokens=out))

    def forward(self, rows: Tensor) -> Tensor:
        """For a part of a larger call, which could not be repeated after an earlier one's fault."""
        received = self.dispatch(Payload(rows, reports_faults=False))
        assert isinstance(received, Tensor)
        return received

    def _to_combine(
        self, x: object, bias: object, by_slot: bool
    ) -> tuple[Tensor, tuple[Tensor, ...], CombineMode]:
        rows = self.rows("x", x)
        given = bias if isinstance(bias, tuple | list) else (bias,)
        if len(given) > 2:
            raise ValueError(f"bias has {len(given)} parts. Pass one tensor or two.")
        biases = tuple(
            checks.tensor("bias", part, (self.tokens, rows.shape[1]), DTYPES, self._device)
            for part in given
            if part is not None
        )
        return rows, biases, CombineMode(False, by_slot and self.engine.ready().by_slot)

    def send_combine(self, x: object, bias: object, by_slot: bool) -> Callable[[], Tensor]:
        """Returns the rest of a `combine`, which is the first to read `bias`."""
        rows, biases, mode = self._to_combine(x, bias, by_slot)
        engine, whole = (
            self.at(rows.shape[1], rows.dtype, mode.by_slot),
            partial(self.combine, x, bias, by_slot),
        )
        in_flight = self.engine.family.scheduler.queues["combine"]
        if engine is None or in_flight or self.view.rounds > engine.config.pipeline_depth:
            return whole
        args = engine.combine_args(rows, self.plan_for(engine), mode=mode, biases=biases)
        pending = engine.combine_send(args)
        # Combines end in order, so one that was made meanwhile has had this one read `bias` early.
        return lambda: pending.wait() if pending in in_flight else whole()

    def combine(self, x: object, bias: object = None, by_slot: bool = False) -> Tensor:
        """Returns the unweighted sums."""
        rows, biases, mode = self._to_combine(x, bias, by_slot)
        strips = list(self.strips(rows, mode.by_slot))
        if len(strips) == 1:
            return self._combine(strips[0][0], rows, mode=mode, biases=biases)
        out = rows.new_empty(self.tokens, rows.shape[1])
        for engine, cols in strips:
            parts = tuple(whole[:, cols] for whole in biases)
            self._combine(engine, rows[:, cols], out=out[:, cols], mode=mode, biases=parts)
        return out

    def _combine(self, engine: Engine, rows: Tensor, **options: Any) -> Tensor:
        return engine.combine(engine.combine_args(rows, self.plan_for(engine), **options))

    def sources(self) -> tuple[Tensor, Tensor]:
        """For each incoming token: its owner, or R if there is none, and its number there."""
        self.wait_dispatch()
        incoming, config = self.maps, self.engine.config
        items = torch.arange(len(incoming.owners), dtype=torch.int32, device=self._device)
        rounds = torch.bucketize(items, incoming.bounds[1:], right=True, out_int32=True)
        owners = torch.where(rounds < self.view.rounds, incoming.owners, config.ranks)
        return owners, incoming.origins + rounds * config.round_size

    def entries(self) -> Tensor:
        """bool `[I, F]`: which of the incoming tokens' entries are used."""
        incoming = self.maps
        items, entry = (torch.arange(n, device=self._device) for n in incoming.rows.shape)
        return (entry < incoming.num_valid[:, None]) & (items < incoming.bounds[-1])[:, None]

    def per_row(self, values: Tensor, fill: float) -> Tensor:
        """Moves a value of each incoming token, or of each entry, to its rows of the batch."""
        rows, size = self.maps.rows, self.view.batch_layout().shape(self.engine.config)
        out = values.new_full((torch.Size(size).numel() + 1,), fill)
        places = torch.where(self.entries() & (rows >= 0), rows, len(out) - 1).long()
        values = values[:, None] if values.dim() == 1 else values
        return out.scatter_(0, places.flatten(), values.expand_as(rows).flatten())[:-1].view(size)

    def weights_by_row(self, weights: Tensor | None = None) -> Tensor:
        """Each row's weight: from the owners' `[T, K]`, or else that of the first dispatch."""
        incoming = self.maps
        if weights is None:
            assert incoming.weights is not None
            return self.per_row(incoming.weights, 0)
        weights = weights if self.repeats is None else self.repeats.fold_weights(weights)
        slots = self.per_row(incoming.slots, -1).long()
        picked = self.forward(weights.float()).gather(-1, slots.clamp(min=0)[..., None])
        return torch.where(slots >= 0, picked.squeeze(-1), 0)

    def entries_for(self, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor] | None:
        """Sends the owners' `[T, K]` to the experts' ranks, to stand for their rows and weights."""
        context, top_k = self.engine.context, ids.shape[1]
        ranks, matched = ids.new_empty(2, *ids.shape, dtype=torch.int32)
        written = ranks, matched.view(torch.float32), context.status.words
        with self.engine.in_order():
            given = ids, weights, self.view.send_maps()
            context.kernels.match_slots(*given, *written, context.config, context.limits)
        by_row, incoming = self.forward(torch.cat([ranks, matched], 1)).flatten(0, -2), self.maps
        if not len(by_row):
            return None
        rows, slots = incoming.rows.clamp(0, len(by_row) - 1), incoming.slots.clamp(0, top_k - 1)
        kept = incoming.rows.where(by_row[rows, slots] >= 0, -1)
        return kept, by_row[rows, slots + top_k].view(torch.float32)

    def weights_by_slot(self, name: str, weights: object) -> Tensor:
        """Sends a float32 for each row back to its owner, which gets `[T, K]`."""
        slots = self.per_row(self.maps.slots, -1)
        values = checks.tensor(name, weights, slots.shape, DTYPES, self._device).float()
        every = torch.arange(self.engine.config.top_k, device=self._device)
        by_slot = self.combine(torch.where(slots[:, None] == every, values[:, None], 0))
        return by_slot if self.repeats is None else self.repeats.unfold(by_slot)
