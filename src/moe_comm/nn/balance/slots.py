"""The placement of one module's experts, and the counts of its load."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moe_comm.formats.config import MAX_EXPERTS, EPConfig
from moe_comm.formats.placement import Replicas
from moe_comm.nn.balance import optimizers, replicas
from moe_comm.nn.balance.losses import within_capacity
from moe_comm.nn.balance.table import Lists, Table, moves
from moe_comm.nn.pool import Pool
from moe_comm.nn.sharding import Sharding, local
from moe_comm.ops import Operators
from moe_comm.ops.define import needs_grad
from moe_comm.ops.placement import to_slots
from moe_comm.runtime import placement, validate
from moe_comm.runtime.engine import Engine
from moe_comm.utils import checks, private_api
from moe_comm.utils.device import capturing

_ATTRIBUTE = "_moe_comm_slots"


class Options(NamedTuple):
    """The keywords that `MoELayer` and `parallelize` share."""

    redundant_experts: int = 0
    capacity_factor: float | None = None
    average_gradients: bool = True

    def table(self, sharding: Sharding) -> Table:
        """Checks them all. One rank has no use for spare slots."""
        ranks, most = sharding.ranks, None
        if self.capacity_factor is not None:
            checks.positive("capacity_factor", self.capacity_factor)
        checks.choice("average_gradients", self.average_gradients, (False, True))
        if ranks > 1:
            most = min((MAX_EXPERTS - sharding.room) // ranks, sharding.experts - sharding.each)
            most = max(most, 0) * ranks
        redundant = checks.integer("redundant_experts", self.redundant_experts, 0, most)
        return Table.initial(sharding, redundant * (ranks > 1))


class Slots:
    """It belongs to the module that has the experts' parameters, as `slots_of(module)`.

    Attributes:
        asked: int64 `[E]`, this rank's ids of each expert: in evaluation, and in training.
        routed: int64, those that it sent to each slot.
        recurse: Whether the parameters of the module's children are the experts' too.
        movable: Whether `rebalance` may move the parameters' rows.
        divisor: Of the experts' gradients, which are sums over the ranks' tokens. With R they are
            those of the mean of the ranks' losses, as data parallelism makes all others.
    """

    def __init__(
        self, sharding: Sharding, pool: Pool, options: Options, device: torch.device, recurse: bool
    ) -> None:
        table, self.capacity_factor = options.table(sharding), options.capacity_factor
        self.sharding, self.pool, self.recurse, self.movable = sharding, pool, recurse, True
        self.divisor = sharding.ranks if options.average_gradients else 1
        self.rank = 0 if sharding.mesh is None else sharding.mesh.get_local_rank()
        self.spares, self.replicated = len(table.spares[self.rank]), any(table.spares)
        self.size = len(sharding.held) + self.spares
        self._stamps: dict[str, tuple[Any, ...]] = {}  # Of the parameters whose replicas are fresh.
        self._start(table, validate.device(None) if device.type == "meta" else device)

    def _start(self, table: Table, device: torch.device) -> None:
        sizes = len(slots := table.placement()), 1, 1, 1, torch.bfloat16
        made = Replicas.of(slots, EPConfig(self.rank, self.sharding.ranks, *sizes), None)
        with torch.inference_mode(False):
            self.tables = Replicas._make(part.to(device, copy=True) for part in made)
            zeros = partial(torch.zeros, dtype=torch.int64, device=device)
            self.asked = zeros(self.sharding.experts), zeros(self.sharding.experts)
            self.routed, self.local_ids = zeros(len(slots)), zeros(table.width + 1)
            self.at_reset, self.at_update = (
                zeros(self.sharding.experts),
                zeros(self.sharding.experts),
            )
            self._set(table)
        for tensor in *self.tables, *self.asked, self.routed, self.local_ids:
            private_api.mark_static(tensor)

    def _set(self, table: Table) -> None:
        self.table, self._as_tensor = table, table.as_tensor()
        self.moved = table.primaries != table.in_order()
        own = table.slots()[self.rank]
        self.local_ids[: len(own)] = self.local_ids.new_tensor(own).clamp(min=0)
        self._stamps.clear()

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts with no counts."""
        self.before_saving()
        tensors = "tables", "asked", "routed", "local_ids", "at_reset", "at_update"
        kept = {name: value for name, value in vars(self).items() if name not in tensors}
        return kept | {"_stamps": {}, "on_gpu": self.routed.is_cuda}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start(self.table, validate.device(None if vars(self).pop("on_gpu") else "cpu"))

    def before_saving(self) -> None:
        """Raises any fault that has spoilt a pass, so that its results reach no checkpoint."""
        if not (torch.compiler.is_compiling() or capturing(self.routed.device)):
            self.pool.check()

    def attach(self, module: nn.Module) -> None:
        setattr(module, _ATTRIBUTE, self)
        module.register_state_dict_post_hook(_save_in_order)
        if self.sharding.mesh is not None:
            module.register_load_state_dict_pre_hook(_load_in_place)
            module.register_load_state_dict_post_hook(_after_loading)

    def parameters(self, module: nn.Module) -> dict[str, nn.Parameter]:
        return dict(module.named_parameters(recurse=self.recurse))

    def engine(self) -> Engine:
        return self.pool.any_engine(self.routed.device)

    def route(
        self, module: nn.Module, calls: Operators, ids: Tensor, weights: Tensor, waits: bool
    ) -> tuple[Tensor, Operators]:
        """Begins a forward pass. Returns the slot of each id, and the calls to dispatch with."""
        if isinstance(ids, Tensor) and ids.device != self.routed.device and not ids.is_meta:
            self._start(self.table, ids.device)
        counters, keep = [self.asked[1 if module.training else 0], self.routed], None
        if self.capacity_factor is not None:
            keep = within_capacity(ids, weights, self.sharding.experts, self.capacity_factor)
        slots = to_slots(ids, keep, self.tables, counters, self.replicated, waits, calls.name)
        if not self.replicated:
            return slots, calls
        if not torch.compiler.is_compiling():
            self.refresh(module)
        return slots, calls.without_faults()

    def _view(self, value: Tensor) -> Tensor:
        with torch.no_grad():
            own = private_api.local_tensor(value)
            return replicas.with_room(own, self.spares, self.table.width)

    def _keeps_replicas(self, module: nn.Module, value: Tensor) -> bool:
        """FSDP2 and LoRA make a weight anew for each call, so nothing can be kept beside it."""
        return isinstance(value, nn.Parameter) and not private_api.is_fully_sharded(module)

    @torch.no_grad()
    def refresh(self, module: nn.Module) -> None:
        """Collective. Copies each parameter that has changed into its replicas."""
        for name, value in self.parameters(module).items() if self.replicated else ():
            kept = self._keeps_replicas(module, value) and "parametrizations" not in name
            if kept and self._stamps.get(name) != _stamp(value):
                replicas.fill_spares(self.engine(), self.table, self._view(value))
                self._stamps[name] = _stamp(value)

    def renew(self, module: nn.Module) -> None:
        """`refresh`, after a change that may have left no mark, if any slot has a replica."""
        self._stamps.clear()
        if any(expert >= 0 for spares in self.table.spares for expert in spares):
            self.refresh(module)

    def weight(self, module: nn.Module, value: Tensor) -> Tensor:
        """A parameter's rows for this rank's slots. It may communicate, in both passes."""
        if not self.replicated:
            return local(value)
        if torch.compiler.is_compiling() or not self._keeps_replicas(module, value):
            name = self.pool.any_name(self.routed.device)
            return replicas.copy_with_replicas(local(value), self._as_tensor, self.spares, name)
        if not needs_grad(value):
            return self._view(value)
        # Once there are gradients, the weights may be changed through `.data`.
        given = partial(self._view, value), self.engine(), self.table, self._stamps.clear
        return replicas.InPlace.apply(local(value), *given)

    def rows(self, whole: Tensor) -> Tensor:
        """This rank's slots' rows of a tensor that has all experts in order."""
        if self.replicated or self.moved:
            return whole[self.local_ids[: self.size]]
        if whole.is_cuda and not torch.compiler.is_compiling():
            # A graph would go on reading this view.
            self.movable &= not torch.cuda.is_current_stream_capturing()
        return self.sharding.part(whole)

    def store_rows(self, whole: Tensor, rows: Tensor) -> None:
        """Writes the primaries' part of a result of `rows` back."""
        held = len(self.sharding.held)
        whole.detach()[self.local_ids[:held]] = rows[:held].detach().to(whole.dtype)

    @torch.no_grad()
    def reorder(self, value: Tensor, held: Lists, wanted: Lists) -> Tensor:
        """Collective. Moves a sharded tensor's experts in place, and returns it."""
        rows = local(value)
        for row, part in moves(held, wanted, self.rank).run(self.engine(), rows):
            rows[row] = part
        return value

    @torch.no_grad()
    def place(self, module: nn.Module, table: Table, whole: Iterable[Tensor]) -> None:
        """Collective. `whole` are the tensors that every rank has for all experts."""
        old, engine = self.table.primaries, self.engine()
        for tensor in whole:  # Only the rank that holds an expert has kept its row up to date.
            rows = tensor[[*old[self.rank]]]
            for row, part in moves(old, table.slots(), self.rank).run(engine, rows):
                tensor[table.slots()[self.rank][row]] = part
        for value in self.parameters(module).values():
            for sharded in value, value.grad:
                if sharded is not None and old != table.primaries:
                    self.reorder(sharded, old, table.primaries)
                    torch.autograd.graph.increment_version(sharded)
        placement.tables(engine, table.placement(), self.tables)
        self._set(table)
        optimizers.follow(module, self)
        self.refresh(module)


def _stamp(value: Tensor) -> tuple[Any, ...]:
    """Changes whenever a parameter's values or its memory do."""
    own = private_api.local_tensor(value)
    return *map(private_api.version_of, (value, own)), own.untyped_storage().data_ptr()


def require_saving_hook(module: nn.Module) -> None:
    """A layer of one rank was pickled without it in format 2."""
    if not private_api.has_state_dict_hook(module, _save_in_order):
        module.register_state_dict_post_hook(_save_in_order)


def has_slots(module: nn.Module) -> bool:
    return _ATTRIBUTE in vars(module)


def slots_of(module: nn.Module) -> Slots:
    return getattr(module, _ATTRIBUTE)


def _convert(module: nn.Module, state: dict[str, Any], prefix: str, saving: bool) -> None:
    """A state dict has the experts in order. Once some have moved, it therefore holds copies."""
    slots = slots_of(module)
    orders = slots.table.primaries, slots.table.in_order()
    for name, value in slots.parameters(module).items() if slots.moved else ():
        given = state.get(prefix + name)
        if isinstance(given, DTensor) and given.shape == value.shape and given is not value:
            copy = given.detach().to(local(value).device, copy=True)
            state[prefix + name] = slots.reorder(copy, *orders[:: 1 if saving else -1])


def _save_in_order(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    slots_of(module).before_saving()
    _convert(module, state, prefix, True)


def _load_in_place(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    _convert(module, state, prefix, False)


def _after_loading(module: nn.Module, _: Any) -> None:
    slots_of(module).renew(module)
