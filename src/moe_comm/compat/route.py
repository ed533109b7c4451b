"""What a handle keeps of a dispatch, and the calls and maps that follow from it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor

from moe_comm import arguments, checks
from moe_comm.compat.grant import Grant
from moe_comm.engine import Engine, Tokens
from moe_comm.exchange.combine import Summing
from moe_comm.fp8_format import FP8Options, empty_scales
from moe_comm.plan import Batch, Plan
from moe_comm.rows import RowFormat, as_bytes
from moe_comm.shape import DTYPES, round_up

_BY_COLUMN = FP8Options(column_major=True)


def matrix(name: str, value: object, rows: int | None = None) -> Tensor:
    return checks.tensor(name, value, (rows, None), None, None)


class Load:
    """A tensor of any dtype, or a quantised pair, as an engine takes it."""

    def __init__(self, x: object, by_column: bool = False) -> None:
        self.by_column = by_column
        if isinstance(x, tuple | list) and len(x) == 2:
            data, scales = matrix("x[0]", x[0]), matrix("x[1]", x[1])
            form = RowFormat(data.dtype, data.shape[1], scales.dtype, scales.shape[1])
            self.hidden, self.dtype = max(form.width, form.stride // 2), torch.bfloat16
            self.rows: Tokens = data, scales
        else:
            data = matrix("x", x)
            self.rows = as_bytes(data)
            self.hidden, self.dtype = data.shape[1], self.rows.dtype
        self.tokens, self.device, self._given = len(data), data.device, data.dtype
        self.fp8 = _BY_COLUMN if by_column and isinstance(self.rows, tuple) else False

    def received(self, batch: Batch) -> Tokens:
        if batch.scales is not None:
            return batch.tokens, batch.scales
        return batch.tokens if self.dtype == self._given else batch.tokens.view(self._given)


class Route:
    def __init__(self, grant: Grant, engine: Engine, plan: Plan, num_sms: int | None) -> None:
        self.grant, self.engine, self.plan, self._num_sms = grant, engine, plan, num_sms
        self._device = engine.local.device

    @cached_property
    def maps(self) -> Plan:
        return arguments.plan(self.engine.local, self.plan)

    @property
    def tokens(self) -> int:
        """Those that this rank sent."""
        return len(self.plan.packed.tokens) if self.plan.packed else self.plan.num_tokens

    def settle(self) -> None:
        """Orders the current stream after the dispatch, which may have run on another."""
        with self.engine.in_order():
            pass

    def rows(self, name: str, value: object) -> Tensor:
        """Checks what is to be combined."""
        rows = self.plan.packed.rows.shape[0] if self.plan.packed else self.plan.arrangement.rows
        return checks.tensor(name, value, (rows, None), DTYPES, self._device)

    def _at(self, hidden: int, dtype: torch.dtype, by_slot: bool = False) -> Engine | None:
        """The engine that takes other rows along this route, if they fit in its rounds."""
        shape = self.engine.local.shape
        same = (hidden, dtype) == (shape.hidden, shape.dtype)
        shape = shape if same else replace(shape, hidden=hidden, dtype=dtype)
        if (by_slot or not same) and not self.engine.ready().holds(shape, by_slot):
            return None
        return self.engine if same else self.grant.twin(self._device, shape, self._num_sms)

    def _plan_for(self, engine: Engine) -> Plan:
        return (
            self.plan if engine is self.engine else self.plan._replace(dispatcher=engine.local.name)
        )

    def _strips(self, rows: Tensor, by_slot: bool = False) -> Iterator[tuple[Engine, slice]]:
        """Rows that are wider than those of the first dispatch may have to go in parts."""
        width = step = checks.integer("x.shape[-1]", rows.shape[-1], 1)
        while self._at(step, rows.dtype, by_slot) is None and step > 1:
            step = round_up(step, 16) // 2 if step > 8 else step // 2
        for start in range(0, width, step):
            engine = self._at(min(step, width - start), rows.dtype, by_slot)
            assert engine is not None, "the first dispatch's rounds leave a line for each row"
            yield engine, slice(start, start + step)

    def _new_rows(self, like: Tensor, by_column: bool = False) -> Tensor:
        size = *self.maps.arrangement.batch_shape(self.engine.local.shape), like.shape[1]
        return empty_scales(size, like.dtype, by_column, like.device)

    def dispatch(self, load: Load) -> Tokens:
        if (engine := self._at(load.hidden, load.dtype)) is not None:
            batch = engine.dispatch(load.rows, fp8=load.fp8, plan=self._plan_for(engine))
            return load.received(batch)
        if isinstance(load.rows, tuple):
            data, scales = (self.forward(part) for part in load.rows)
            return data, self._new_rows(scales, True).copy_(scales) if load.by_column else scales
        out = self._new_rows(load.rows)
        for engine, cols in self._strips(load.rows):
            batch = engine.dispatch(
                load.rows[:, cols], plan=self._plan_for(engine), out=out[..., cols]
            )
        return load.received(replace(batch, tokens=out))

    def forward(self, rows: Tensor) -> Tensor:
        received = self.dispatch(Load(rows))
        assert isinstance(received, Tensor)
        return received

    def combine(self, x: object, bias: object = None, by_slot: bool = False) -> Tensor:
        """The unweighted sums."""
        rows = self.rows("x", x)
        given = bias if isinstance(bias, tuple | list) else (bias,)
        if len(given) > 2:
            raise ValueError(f"bias has {len(given)} parts. Pass one tensor or two.")
        biases = tuple(
            checks.tensor("bias", part, (self.tokens, rows.shape[1]), DTYPES, self._device)
            for part in given
            if part is not None
        )
        how = Summing(False, by_slot and self.engine.ready().by_slot, None, biases)
        strips = list(self._strips(rows, how.by_slot))
        if len(strips) == 1:
            return strips[0][0].combine(rows, self._plan_for(strips[0][0]), how=how)
        out = rows.new_empty(self.tokens, rows.shape[1])
        for engine, cols in strips:
            part = how._replace(biases=tuple(whole[:, cols] for whole in biases))
            engine.combine(rows[:, cols], self._plan_for(engine), out=out[:, cols], how=part)
        return out

    def sources(self) -> tuple[Tensor, Tensor]:
        """For each incoming token: its owner, or R if there is none, and its number there."""
        self.settle()
        incoming, shape = self.maps.incoming, self.engine.local.shape
        items = torch.arange(len(incoming.owners), dtype=torch.int32, device=self._device)
        rounds = torch.bucketize(items, incoming.bounds[1:], right=True, out_int32=True)
        owners = torch.where(rounds < self.maps.rounds, incoming.owners, shape.ranks)
        return owners, incoming.origins + rounds * shape.round_size

    def entries(self) -> Tensor:
        """bool `[N, F]`: which of the incoming tokens' entries are used."""
        incoming = self.maps.incoming
        items, entry = (torch.arange(n, device=self._device) for n in incoming.rows.shape)
        return (entry < incoming.depths[:, None]) & (items < incoming.bounds[-1])[:, None]

    def per_row(self, values: Tensor, fill: float) -> Tensor:
        """Moves a value of each incoming token, or of each entry, to its rows of the batch."""
        rows, size = (
            self.maps.incoming.rows,
            self.maps.arrangement.batch_shape(self.engine.local.shape),
        )
        out = values.new_full((torch.Size(size).numel() + 1,), fill)
        places = torch.where(self.entries() & (rows >= 0), rows, len(out) - 1).long()
        values = values[:, None] if values.dim() == 1 else values
        return out.scatter_(0, places.flatten(), values.expand_as(rows).flatten())[:-1].view(size)

    def weights_by_row(self, weights: Tensor | None = None) -> Tensor:
        """Each row's weight: from the owners' `[T, K]`, or else that of the first dispatch."""
        incoming = self.maps.incoming
        if weights is None:
            assert incoming.weights is not None
            return self.per_row(incoming.weights, 0)
        slots = self.per_row(incoming.slots, -1).long()
        picked = self.forward(weights.float()).gather(-1, slots.clamp(min=0)[..., None])
        return torch.where(slots >= 0, picked.squeeze(-1), 0)

    def weights_by_slot(self, name: str, weights: object) -> Tensor:
        """The inverse: from a float32 for each row to the owners' `[T, K]`."""
        slots = self.per_row(self.maps.incoming.slots, -1)
        values = checks.tensor(name, weights, slots.shape, DTYPES, self._device).float()
        every = torch.arange(self.engine.local.shape.top_k, device=self._device)
        return self.combine(torch.where(slots[:, None] == every, values[:, None], 0))


class Fields(Sequence[Any]):
    """Stands for one of DeepEP's tuples. A field that is a function is computed when first read."""

    def __init__(self, *fields: Any) -> None:
        self._fields = list(fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(self[at] for at in range(len(self))[index])
        if callable(field := self._fields[index]):
            self._fields[index] = field()
        return self._fields[index]


class Handle(Fields):
    def __init__(self, route: Route, *fields: Callable[[], Any] | Any) -> None:
        super().__init__(*fields)
        self.route = route


def route_of(handle: Any, kind: type = Handle) -> Route:
    if not isinstance(handle, kind):
        raise TypeError(
            f"handle is a {type(handle).__name__}. Pass one from this kind of dispatch."
        )
    return cast(Any, handle).route
