"""The slots of one module's experts, the counts of its load, and its state-dict hooks."""

import logging
from functools import cache, partial
from operator import index
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.utils.parametrize import is_parametrized

from moe_comm import stored
from moe_comm.formats.config import MAX_EXPERTS, EPConfig
from moe_comm.formats.placement import Replicas
from moe_comm.formats.spares import Spares
from moe_comm.nn import buffers
from moe_comm.nn.balance.losses import within_capacity
from moe_comm.nn.balance.moved import Moved
from moe_comm.nn.balance.replicas import Fetched, Kept, SlotWeights
from moe_comm.nn.balance.table import Table
from moe_comm.nn.pool import DispatcherOptions, Pool
from moe_comm.nn.sharding import Sharding
from moe_comm.ops.placement import to_slots
from moe_comm.ops.plans import engines
from moe_comm.ops.replicas import choose_slots, spares_of
from moe_comm.runtime import placement, replicas, validate
from moe_comm.runtime.engine import Engine
from moe_comm.utils import checks, private_api
from moe_comm.utils.device import capturing

_ATTRIBUTE = "_moe_comm_slots"
_warn_once = cache(logging.getLogger("moe_comm").warning)


class BalanceOptions(NamedTuple):
    """The keywords that `MoELayer` and `parallelize` share."""

    redundant_experts: int = 0
    capacity_factor: float | None = None
    average_gradients: bool = True

    @staticmethod
    def most_redundant(sharding: Sharding) -> int:
        ranks = sharding.ranks
        each = min((MAX_EXPERTS - sharding.room) // ranks, sharding.experts - sharding.each)
        return max(each, 0) * ranks

    def table(self, sharding: Sharding) -> Table:
        """Checks them all. One rank has no use for spare slots."""
        ranks = sharding.ranks
        if self.capacity_factor is not None:
            checks.positive("capacity_factor", self.capacity_factor)
        checks.choice("average_gradients", self.average_gradients, (False, True))
        most = self.most_redundant(sharding) if ranks > 1 else None
        redundant = checks.integer("redundant_experts", self.redundant_experts, 0, most)
        return Table.initial(sharding, redundant * (ranks > 1))


class Adapter(NamedTuple):
    """LoRA's factors for this rank's experts."""

    first: Tensor  # [L, rank, in]
    second: Tensor  # [L, out, rank], with the adapter's scaling


class Adapted(NamedTuple):
    """A matrix while LoRA is applied to it."""

    weight: Tensor  # With the adapters' product added, unless it is quantised.
    adapters: list[Adapter]  # If it is, these multiply the rows.


class Routed(NamedTuple):
    slots: Tensor  # Of each id.
    reports_faults: bool  # Whether the dispatch is to raise earlier ones.
    weights: SlotWeights
    counters: list[Tensor]  # If the ids have yet to be counted.


@torch.compiler.assume_constant_result
def _is_large(name: str, waits_on_host: bool) -> bool:
    """Whether the ranks exchange their counts before a dispatch."""
    return placement.counts_first(engines[name], waits_on_host)


@torch.compiler.assume_constant_result
def _masks_ranks(name: str) -> bool:
    """Ranks that mask each other may see different counts, and so could choose differently."""
    return engines[name].context.status.masking


@torch.compiler.assume_constant_result
def _is_quicker_unknown(experts: int, redundant: int, name: str) -> bool:
    return replicas.is_quicker_unknown(engines[name], spares_of(experts, redundant, name))


def _report_unused_replicas() -> None:
    _warn_once(
        "the replicas that rebalance chose are not in use, since the weights may have changed. "
        "Decode within moe_comm.frozen_weights(model), without gradients."
    )


@torch.compiler.assume_constant_result
def _report_no_choice(cause: str) -> bool:
    _warn_once(f"a large batch gets no replicas, and so is not balanced, since {cause}")
    return True


@stored.private
class Slots:
    """It belongs to the module that has the experts' parameters, as `slots_of(module)`.

    Attributes:
        table: Its spares are the replicas to keep while the weights are frozen.
        tables: Of the placement with no replicas.
        asked: int64 `[E]`, this rank's ids of each expert: in evaluation, and in training.
        routed: int64, those that it sent to each slot.
        recurse: Whether the parameters of the module's children are the experts' too.
        divisor: Of the experts' gradients, which are sums over the ranks' tokens. With R they are
            those of the mean of the ranks' losses, as data parallelism makes all others.
        averages: Whether that is R, on any number of ranks.
        frozen: How many scopes of `frozen_weights` it is in.
        adapted: By a parameter's name, what stands for it in this call.
    """

    _STORED = "sharding", "pool", "recurse", "table", "capacity_factor", "divisor", "moved"

    def __init__(
        self,
        sharding: Sharding,
        pool: Pool,
        options: BalanceOptions,
        device: torch.device,
        recurse: bool,
    ) -> None:
        self.table, self.capacity_factor = options.table(sharding), options.capacity_factor
        self.sharding, self.pool, self.recurse = sharding, pool, recurse
        self.divisor = sharding.ranks if options.average_gradients else 1
        self.averages = options.average_gradients
        self.moved: Moved | None = None
        self.frozen = 0
        self.adapted: dict[str, Adapted] = {}
        self._start(validate.device(None) if device.type == "meta" else device)

    def _start(self, device: torch.device) -> None:
        sharding, self.redundant = self.sharding, self.table.layout.total
        self.rank = 0 if sharding.mesh is None else sharding.mesh.get_local_rank()
        self.own, slots = SlotWeights(sharding), Table.initial(sharding, self.redundant).placement()
        config = EPConfig(self.rank, sharding.ranks, len(slots), 1, 1, 1, torch.bfloat16)
        made = Replicas.of(slots, config, None)
        with torch.inference_mode(False):
            self.tables = Replicas._make(part.to(device, copy=True) for part in made)
            self.kept = (
                Kept(sharding, self.table, self.rank, self.tables) if self.redundant else None
            )
            zeros = partial(torch.zeros, dtype=torch.int64, device=device)
            self.asked, self.routed = (
                (zeros(sharding.experts), zeros(sharding.experts)),
                zeros(len(slots)),
            )
            self.at_reset, self.at_update = zeros(sharding.experts), zeros(sharding.experts)
        self.has_replicas = any(expert >= 0 for spares in self.table.spares for expert in spares)
        for tensor in *self.tables, *self.asked, self.routed:
            private_api.mark_static(tensor)

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts with no counts."""
        self.before_saving()
        more = {"on_gpu": self.routed.is_cuda, "averages": self.averages}
        return {name: vars(self)[name] for name in self._STORED} | more

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in self._STORED}, frozen=0, adapted={})
        self.averages = state.get("averages", self.divisor == self.sharding.ranks)
        saved, initial = self.table, Table.initial(self.sharding, self.table.layout.total)
        self.moved, self.table = state["moved"] or None, saved.with_spares(saved.spares)
        if saved.primaries != initial.primaries:
            self.moved, self.table = Moved(saved.primaries), initial
        self._start(validate.device(None if state["on_gpu"] else "cpu"))

    def before_saving(self) -> None:
        """Raises any fault that has spoilt a pass, so that its results reach no checkpoint."""
        if not (torch.compiler.is_compiling() or capturing(self.routed.device)):
            self.pool.check()

    def attach(self, module: nn.Module, has_hooks: bool = False) -> None:
        """`has_hooks` says that the module has its hooks for loading: ours, or its library's."""
        setattr(module, _ATTRIBUTE, self)
        require_saving_hook(module)
        if self.sharding.mesh is not None and not has_hooks:
            module.register_load_state_dict_pre_hook(_load_in_place)
            module.register_load_state_dict_post_hook(_after_loading)

    def parameters(self, module: nn.Module) -> dict[str, nn.Parameter]:
        return dict(module.named_parameters(recurse=self.recurse))

    def buffers(self, module: nn.Module) -> dict[str, Tensor]:
        return buffers.by_expert(module, self.sharding, self.recurse)

    def engine(self) -> Engine:
        return self.pool.any_engine(self.routed.device)

    def put_in_order(self, module: nn.Module) -> None:
        """Collective, at the first use of a pickle in which experts had moved."""
        if self.moved is not None:
            private_api.run_while_tracing(_put_back, module)

    def route(
        self,
        module: nn.Module,
        name: str,
        ids: Tensor,
        weights: Tensor,
        waits: bool,
        ours: bool,
        alone: bool,
    ) -> Routed:
        """Begins a forward pass on the engine of that `name`.

        `waits` says that the host waits for the dispatch, `ours` that our GEMMs run, and `alone`
        that the experts' operator runs without messages. That can count ids, which are slots then.
        """
        if isinstance(ids, Tensor) and ids.device != self.routed.device and not ids.is_meta:
            self._start(ids.device)
        self.put_in_order(module)
        counters, keep = [self.asked[1 if module.training else 0], self.routed], None
        if self.capacity_factor is not None and module.training and not self.frozen:
            keep = within_capacity(ids, weights, self.sharding.experts, self.capacity_factor)
        elif alone:
            return Routed(ids, True, self.own, counters)
        # The compiler cannot tell whether experts change their buffers, which replicas must not.
        unwatched = torch.compiler.is_compiling() and not ours
        if self.kept is not None and unwatched and self.buffers(module):
            _report_no_choice("its compiled experts have per-expert buffers. Call them eagerly.")
        elif self.kept is not None:
            large = _is_large(name, waits)
            chooses = large and not _masks_ranks(name)
            if (self.has_replicas or not chooses) and self._uses_kept(module):
                slots = to_slots(ids, keep, self.kept.tables, counters, True, waits, name)
                return Routed(slots, False, self.kept, [])
            if not torch.compiler.is_compiling():
                self.kept.make_room(module, self.parameters(module), self.table.width)
                if self.has_replicas and not chooses:
                    _report_unused_replicas()
            if large and not chooses:
                _report_no_choice("mask_silent_ranks is set. Leave that out for training.")
            if chooses:
                slots, held = self._choose(module, name, (ids, keep), counters, waits, ours)
                return Routed(slots, False, held, [])
        slots = to_slots(ids, keep, self.tables, counters, False, waits, name)
        return Routed(slots, True, self.own, [])

    def _choose(
        self,
        module: nn.Module,
        name: str,
        ids: tuple[Tensor, Tensor | None],
        counters: list[Tensor],
        waits: bool,
        ours: bool,
    ) -> tuple[Tensor, SlotWeights]:
        """Outside training a batch is often too small for replicas, and is spared their copies."""
        sizes = index(self.sharding.experts), index(self.redundant), name
        ahead = waits and module.training and not self.frozen and _is_quicker_unknown(*sizes)
        given = *ids, self.tables.choices, counters, waits and not ahead
        slots, choice = choose_slots(*given, *sizes)
        if not torch.compiler.is_compiling() and replicas.is_empty(choice.known):
            return slots, self.own
        fetched = Fetched(self.sharding, self.table, self.rank, choice, ours)
        if ahead:
            fetched.learn_later()
        return slots, fetched

    def _uses_kept(self, module: nn.Module) -> bool:
        if self.kept is None or not self.frozen or torch.is_grad_enabled():
            return False
        if self.adapted or is_parametrized(module):
            return False
        if not (self.kept.filled or torch.compiler.is_compiling() or capturing(self.routed.device)):
            self.keep_replicas(module)
        return self.kept.filled

    def keep_replicas(self, module: nn.Module) -> None:
        """Collective. While the weights are frozen, fills the spare slots as the table says."""
        self.put_in_order(module)
        if self.kept is None:
            return
        self.kept.release()
        parameters = self.parameters(module)
        if self.frozen and self.kept.make_room(module, parameters, self.table.width):
            self.kept.take(parameters)
            if self.has_replicas:
                self.kept.fill(self.engine(), self.table, [*self.buffers(module).values()])

    def place(self, module: nn.Module, table: Table) -> None:
        """Collective."""
        self.table, self.has_replicas = table, True
        self.keep_replicas(module)


def _put_back(module: nn.Module) -> None:
    """One trace may call it again, since the compiler keeps the `moved` that it first read."""
    if (slots := slots_of(module)).moved is not None:
        slots.moved.put_back(slots.engine(), slots.parameters(module), slots.buffers(module))
        slots.moved = None


def require_saving_hook(module: nn.Module) -> None:
    """A layer of one rank was pickled without it in format 2."""
    if not private_api.has_state_dict_hook(module, _save_in_order):
        module.register_state_dict_post_hook(_save_in_order)


def attach_slots(
    module: nn.Module,
    mesh: DeviceMesh | None,
    experts: int,
    device: torch.device,
    options: DispatcherOptions | None = None,
) -> Slots:
    """For experts that another library has sharded, and whose gradients it scales by itself."""
    group, ranks = (None, 1) if mesh is None else (mesh.get_group(), mesh.size())
    split = Spares(experts, ranks, 0)
    held = split.held(0 if group is None else group.rank())
    sharding = Sharding(group, mesh if ranks > 1 else None, experts, split.each, held)
    pool = Pool.of(sharding, split.each, options or {})
    slots = Slots(sharding, pool, BalanceOptions(average_gradients=False), device, False)
    slots.attach(module, has_hooks=True)
    return slots


def has_slots(module: nn.Module) -> bool:
    return _ATTRIBUTE in vars(module)


def shows_slots(module: nn.Module) -> bool:
    """Whether it has slots, or is a wrapper that passes on its module's attributes."""
    return hasattr(module, _ATTRIBUTE)


def experts_in(model: object) -> dict[str, Any]:
    """By name, the modules of a caller's `model` that have slots. It raises if there are none."""
    parts = checks.module("model", model).named_modules()
    if not (found := {name: part for name, part in parts if has_slots(part)}):
        raise ValueError(
            f"model is a {type(model).__name__} with no experts of moe_comm's. Pass one that has "
            "an MoELayer, or call parallelize first."
        )
    return found


def slots_of(module: nn.Module) -> Slots:
    return getattr(module, _ATTRIBUTE)


@stored.private
def _save_in_order(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    slots = slots_of(module)
    slots.before_saving()
    slots.put_in_order(module)
    buffers.shard_in(state, prefix, slots.buffers(module), slots.sharding)


@stored.private
def _load_in_place(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    slots = slots_of(module)
    slots.put_in_order(module)
    buffers.unshard_in(state, prefix, slots.buffers(module), slots.sharding, rest[-1])


@stored.private
def _after_loading(module: nn.Module, _: object) -> None:
    slots_of(module).keep_replicas(module)
