"""The weights of a rank's slots in one forward pass: its own experts, and then any replicas.

The gradient of a replica is sent to its primary and added there, so an optimizer sees each expert
once, and nothing has to notice a change of the weights.
"""

from typing import Any
from weakref import ref

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_comm.errors import MoECommError
from moe_comm.formats.placement import Replicas
from moe_comm.formats.spares import Fetch, fetch_words
from moe_comm.nn.balance.table import Table
from moe_comm.nn.sharding import Sharding, local
from moe_comm.ops import replicas as operators
from moe_comm.ops.define import needs_grad
from moe_comm.ops.plans import engines
from moe_comm.runtime import placement, replicas, spare_rows
from moe_comm.runtime.engine import Engine
from moe_comm.runtime.spare_rows import Room
from moe_comm.utils import private_api
from moe_comm.utils.device import capturing


class SlotWeights:
    """Those of a pass with no replicas. The subclasses have spare slots in use.

    Attributes:
        size: The slots that may get tokens.
        choice: The replicas that this batch has chosen, if any.
        later: Its `known`, if only the backward pass may read that.
    """

    choice: operators.Choice | None = None
    later: Tensor | None = None

    def __init__(self, sharding: Sharding, spares: int = 0) -> None:
        self.sharding, self.size = sharding, len(sharding.held) + spares

    def weight(self, module: nn.Module, name: str, value: Tensor) -> Tensor:
        """A parameter's rows. It may communicate, in both passes."""
        return local(value)

    def matrix(self, module: nn.Module, name: str, value: Tensor) -> Tensor:
        """`weight` for a matrix of the experts' operator, which fetches `choice` by itself."""
        return self.weight(module, name, value)

    def rows(self, whole: Tensor) -> Tensor:
        """The rows of a buffer that has all experts. It may communicate."""
        return self.sharding.part(whole)

    def experts(self, device: torch.device) -> Tensor:
        """The expert of each slot, or 0."""
        held = self.sharding.held
        return torch.arange(held.start, max(held.start, held.stop), device=device)

    def finish(self, out: Tensor) -> Tensor:
        """Returns the pass's output."""
        return out


def _room(module: nn.Module, value: Tensor, rows: int) -> Room | None:
    """FSDP2 and LoRA make a weight anew for each call, so nothing can be put beside it."""
    if not isinstance(value, nn.Parameter) or private_api.is_fully_sharded(module):
        return None
    return spare_rows.make(private_api.local_tensor(value), rows)


def _write(room: Room, rows: Tensor, arrived: Tensor) -> None:
    """Fills the spare slots, unless they hold these replicas. A replay can change them unseen."""
    if room.captured or room.written is None or room.written() is not rows:
        for kept in room.keepers:
            kept.release()
        rows[: len(arrived)], room.written = arrived, ref(rows)


class _InPlace(torch.autograd.Function):
    """Stands for `own` by a view that goes on into its spare slots."""

    @staticmethod
    def forward(
        ctx: Any, own: Tensor, choice: operators.Choice, later: Tensor | None, size: int, ours: bool
    ) -> Tensor:
        ctx.choice, ctx.later, ctx.ours, ctx.engine = choice, later, ours, engines[choice.name]
        return spare_rows.view(own, size)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), choice = grads, ctx.choice
        known = choice.known if ctx.later is None else ctx.later
        given = choice.words, known, operators.spares_of(*choice[2:])
        in_place = ctx.ours and grad.is_contiguous()
        return replicas.sum_gradients(ctx.engine, grad, *given, in_place), None, None, None, None


class _WithScratch(torch.autograd.Function):
    """The same view, for an operator that adds the spare slots' gradients itself."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, size: int) -> Tensor:
        ctx.held = len(own)
        return spare_rows.view(own, size)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return grads[0][: ctx.held], None


class _WriteAgain(torch.autograd.Function):
    """Begins the backward pass, by which time another forward pass may have taken the slots."""

    @staticmethod
    def forward(
        ctx: Any, out: Tensor, engine: Engine, places: list[tuple[Room, Tensor]], *tensors: Tensor
    ) -> Tensor:
        ctx.engine, ctx.places = engine, places
        ctx.save_for_backward(*tensors)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        with ctx.engine.in_order():
            for (room, rows), arrived in zip(ctx.places, saved, strict=False):
                _write(room, rows, arrived)
        return grads[0], None, None, *[None] * len(saved)


class Fetched(SlotWeights):
    """Replicas that a batch has chosen, copied from the weights as they are now.

    With `ours`, our GEMMs make the weights' gradients, so nothing else reads their memory.
    """

    choice: operators.Choice

    def __init__(
        self, sharding: Sharding, table: Table, rank: int, choice: operators.Choice, ours: bool
    ) -> None:
        super().__init__(sharding, len(table.spares[rank]))
        self.choice, self._ours = choice, ours
        self._width, self._most = table.width, len(table.spares[0])
        self._places: list[tuple[Room, Tensor]] = []
        self._arrived: list[Tensor] = []  # The replicas for each place.
        # Weights read through views, whose changes autograd must see.
        self._watched: list[Tensor] = []

    def learn_later(self) -> None:
        """Has the backward pass send only the gradients that exist. Call it before a host wait."""
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            self.later = replicas.learn_later(self.choice.words)

    def weight(self, module: nn.Module, name: str, value: Tensor) -> Tensor:
        choice = self.choice
        if torch.compiler.is_compiling() or (room := _room(module, value, self._width)) is None:
            return operators.with_replicas(local(value), choice)
        own, engine, spares = local(value), engines[choice.name], operators.spares_of(*choice[2:])
        arrived = replicas.fetch(engine, own, choice.words, choice.known, spares)
        self._places.append(place := (room, spare_rows.view(own, self.size)[len(own) :]))
        self._arrived.append(arrived)
        self._watched.append(own.detach())
        _write(*place, arrived)
        if needs_grad(own):
            return _InPlace.apply(own, choice, self.later, self.size, self._ours)
        return spare_rows.view(own, self.size)

    def matrix(self, module: nn.Module, name: str, value: Tensor) -> Tensor:
        room = None if torch.compiler.is_compiling() else _room(module, value, self._width)
        own = local(value)
        if room is None:
            return torch.cat([own, own.new_zeros(self.size - own.shape[0], *own.shape[1:])])
        self._watched.append(own.detach())
        return (_WithScratch.apply if needs_grad(own) else spare_rows.view)(own, self.size)

    def rows(self, whole: Tensor) -> Tensor:
        """Only the rank that holds an expert is sure to have loaded its row."""
        own = self.sharding.part(whole).to(self.choice.words.device)
        return operators.with_replicas(own, self.choice).to(whole.device)

    def experts(self, device: torch.device) -> Tensor:
        spares = Fetch.of(self.choice.words, self._most).experts.clamp(min=0)
        return torch.cat([super().experts(device), spares])[: self.size]

    def finish(self, out: Tensor) -> Tensor:
        if not (self._watched and needs_grad(out)):
            return out
        saved = *self._arrived, *self._watched
        return _WriteAgain.apply(out, engines[self.choice.name], self._places, *saved)


class Kept(SlotWeights):
    """The replicas that `rebalance` chose, which stay in their slots while the weights are frozen.

    Attributes:
        tables: They name replicas only while those are there. A graph reads them at each replay.
        filled: Whether they are there.
    """

    def __init__(self, sharding: Sharding, table: Table, rank: int, in_order: Replicas) -> None:
        super().__init__(sharding, len(table.spares[rank]))
        self._in_order, self.filled = in_order, False
        self.tables = Replicas._make(part.clone() for part in in_order)
        own = super().experts(in_order.choices.device)
        self._experts = F.pad(own, (0, self.size - len(own)))
        self._weights: dict[str, tuple[Tensor, Tensor]] = {}  # Each parameter, and its slots.
        for tensor in *self.tables, self._experts:
            private_api.mark_static(tensor)

    def weight(self, module: nn.Module, name: str, value: Tensor) -> Tensor:
        if self._weights[name][0] is not value:
            raise MoECommError(
                f"the experts' {name} was replaced within frozen_weights or generate. Replace it "
                "before or after those."
            )
        return self._weights[name][1]

    def rows(self, whole: Tensor) -> Tensor:
        return whole[self._experts.to(whole.device)]

    def experts(self, device: torch.device) -> Tensor:
        return self._experts

    def release(self) -> None:
        """Routes to the primaries alone. In a capture, each replay does so."""
        replayed = capturing(self._experts.device)
        if self.filled or replayed:
            for part, plain in zip(self.tables, self._in_order, strict=True):
                part.copy_(plain)
        if not replayed:
            self.filled, self._weights = False, {}

    def make_room(self, module: nn.Module, parameters: dict[str, Any], width: int) -> bool:
        """Returns whether it may keep replicas beside all of them. Every rank agrees on that."""
        rooms = [_room(module, value, width) for value in parameters.values()]
        for room in filter(None, rooms):
            room.keepers.add(self)
        others = (kept for room in filter(None, rooms) for kept in room.keepers if kept is not self)
        return all(rooms) and not any(kept.filled for kept in others)

    def take(self, parameters: dict[str, Any]) -> None:
        """Begins to serve these parameters, with no replicas yet."""
        with torch.inference_mode(False):
            for name, value in parameters.items():
                spare_rows.forget_written(own := private_api.local_tensor(value).detach())
                rows = spare_rows.view(own, self.size)
                private_api.mark_static(rows)
                self._weights[name] = value, rows
        self.filled = True

    @torch.no_grad()
    def fill(self, engine: Engine, table: Table, buffers: list[Tensor]) -> None:
        """Collective. Copies the table's replicas, and routes to them."""
        rank, held, spares = engine.config.rank, len(self.sharding.held), table.layout
        taken = [[expert for expert in slots if expert >= 0] for slots in table.spares]
        known = fetch_words(taken, spares, rank, spares.total)
        fetch = known.to(engine.device), known, spares
        for _, rows in self._weights.values():
            rows[held:][: len(taken[rank])] = replicas.fetch(engine, rows[:held], *fetch)
        for whole in buffers:
            own = self.sharding.part(whole).to(engine.device)
            whole[taken[rank]] = replicas.fetch(engine, own, *fetch).to(whole.device)
        if engine.context.status.masking:
            engine.in_order().drain()
        # Masked ranks' copies are missing, so the others are out of place.
        if engine.context.status.silent():
            for _, rows in self._weights.values():
                rows[held:] = 0
        else:
            placement.tables(engine, table.placement(), self.tables)
        self._experts[held:][: len(taken[rank])] = self._experts.new_tensor(taken[rank])
