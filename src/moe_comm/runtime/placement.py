"""Experts that may sit in any slot, and in several. Callers' ids are turned into slots here."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from moe_comm.formats.config import MAX_EXPERTS, EPConfig
from moe_comm.formats.placement import Replicas
from moe_comm.runtime.all_to_all import all_gather
from moe_comm.runtime.args import CallArgs, Shapes
from moe_comm.runtime.dispatch_args import DispatchArgs
from moe_comm.runtime.engine import Engine
from moe_comm.runtime.launch_plan import Stages
from moe_comm.utils import checks
from moe_comm.utils.device import allocator, capturing, on_device

IDS = torch.int64, torch.int32
# Of ids by expert, and of kept ids by slot.
Counters = tuple[Tensor, Tensor] | tuple[None, None]


def checked(table: Any, experts: int, slots: int | None = None) -> tuple[int, ...]:
    """A caller's placement, which must have `slots` entries if that is given."""
    if isinstance(table, str) or not (isinstance(table, Sequence) or hasattr(table, "tolist")):
        raise TypeError(f"placement={table!r} is not a table. Pass a list or a tensor of ids.")
    values = table.tolist() if hasattr(table, "tolist") else table
    values = values if isinstance(values, Sequence) else [values]
    entries = [
        checks.integer(f"placement[{at}]", e, -1, experts - 1) for at, e in enumerate(values)
    ]
    if len(entries) != (slots or min(len(entries), MAX_EXPERTS)):
        wanted = f"the dispatcher's {slots}" if slots else f"at most {MAX_EXPERTS}"
        raise ValueError(f"placement has {len(entries)} slots. Pass {wanted}.")
    if missing := sorted({*range(experts)} - {*entries}):
        raise ValueError(f"placement has no slot for the experts {missing[:8]}. Give each one.")
    return tuple(entries)


def tables(engine: Engine, table: Sequence[int], old: Replicas | None = None) -> Replicas:
    """A placement's tables on the engine's device: `old`, overwritten, or else new ones."""
    with torch.inference_mode(False):
        made = Replicas.of(table, engine.config, engine.nodes)
        if old is None:
            return Replicas._make(part.to(engine.device) for part in made)
        with engine.in_order():
            return Replicas._make(part.copy_(new) for part, new in zip(old, made, strict=True))


def without_ranks(table: Sequence[int], config: EPConfig, masked: Sequence[int]) -> list[int]:
    """Empties those ranks' slots, but for experts that have no other."""
    lost = {slot for rank in masked for slot in range(*map(config.first_expert, (rank, rank + 1)))}
    elsewhere = {expert for slot, expert in enumerate(table) if slot not in lost}
    return [-1 if slot in lost and e in elsewhere else e for slot, e in enumerate(table)]


class Placed:
    """A dispatcher's placement, with tables that route around the ranks that are masked."""

    def __init__(self, engine: Engine, table: tuple[int, ...]) -> None:
        self.table, self.replicas, self._masked = table, tables(engine, table), list[int]()
        self.follow_masks(engine)

    def write(self, engine: Engine, table: tuple[int, ...]) -> None:
        """Overwrites the tables, so captured graphs follow."""
        masked = engine.context.status.silent()
        tables(engine, without_ranks(table, engine.config, masked), self.replicas)
        self.table, self._masked = table, masked

    def follow_masks(self, engine: Engine) -> None:
        status = engine.context.status
        if not status.masking or status.silent() == self._masked or capturing(engine.device):
            return
        if not (engine.family.scheduler.closed or engine.faults.is_broken()):
            self.write(engine, self.table)


def counts_first(engine: Engine, waits_on_host: bool) -> bool:
    """Whether a dispatch splits by its batch's counts. Every rank comes to the same answer."""
    config = engine.config
    return config.ranks > 1 and (waits_on_host or config.max_tokens > config.most_direct_tokens)


def node_of_ranks(engine: Engine) -> tuple[int, ...]:
    node_of = {rank: number for number, node in enumerate(engine.nodes or ()) for rank in node}
    return tuple(node_of.get(rank, 0) for rank in range(engine.config.ranks))


def checked_ids(engine: Engine, ids: Tensor) -> Tensor:
    """`all_counts` and `apply` take its result."""
    return checks.tensor("topk_idx", ids, (None, engine.config.top_k), IDS, engine.device)


def all_counts(engine: Engine, ids: Tensor, keep: Tensor | None, choices: Tensor) -> Tensor:
    """Collective. int32 `[R, E]`: how many of each rank's kept ids name each expert."""
    context, counts = engine.context, choices.new_zeros(choices.shape[1])
    routed = ids if keep is None else ids.where(keep, -1)
    with on_device(engine.device):
        given = routed, None, choices, None, counts, None
        context.kernels.to_slots(*given, context.config, context.limits)
        return all_gather(engine, counts)


class _SlotStages(Stages):
    RANGES: ClassVar = {"to_slots": ("route",)}
    args: "_SlotArgs"

    def to_slots(self) -> None:
        args, context = self.args, self.context
        given = args.ids, args.keep, args.choices, args.slots, args.per_expert, args.per_slot
        context.kernels.to_slots(*given, context.config, context.limits)


class _SlotArgs(CallArgs):
    """Every layer makes this call, so it has a launch plan."""

    INPUTS: ClassVar = dict.fromkeys(("ids", "keep"), "num_tokens")
    fixed, rounds = True, 1

    def __init__(
        self, ids: Tensor, keep: Tensor | None, choices: Tensor, counters: Counters
    ) -> None:
        self.ids, self.keep = ids, None if keep is None else keep.view(torch.uint8)
        self.num_tokens, self.choices = ids.shape[0], choices
        self.per_expert, self.per_slot = counters[0], counters[1]
        self.slots = allocator(ids.device)(*self.shapes()["slots"])
        self.key = "to_slots", choices.shape, counters[0] is None, *self.describe_inputs()

    def shapes(self) -> Shapes:
        top_k, (rows, experts) = self.ids.shape[1], self.choices.shape
        return {
            "slots": ((self.num_tokens, top_k), (top_k, 1), self.ids.dtype),
            "choices": ((rows, experts), (experts, 1), self.choices.dtype),
        }


def apply(
    engine: Engine, ids: Tensor, keep: Tensor | None, choices: Tensor, counters: Counters
) -> Tensor:
    """The slot of each id, or -1 where `keep` is false."""
    engine.ready()
    with on_device(engine.device):
        args = _SlotArgs(ids, keep, choices, counters)
        engine.player(_SlotStages, args)(("to_slots",), args)
    return args.slots


def to_slots(
    engine: Engine,
    ids: Tensor,
    replicas: Replicas,
    replicated: bool,
    waits_on_host: bool,
    keep: Tensor | None = None,
    counters: Counters = (None, None),
) -> Tensor:
    """Applies a placement to ids, for `Dispatcher` and for layers.

    With `replicated`, experts may have several slots, and a large batch is split among them by its
    counts, which is collective. So it raises earlier faults, and the dispatch after it must not.
    """
    context, choices, ids = engine.context, replicas.choices, checked_ids(engine, ids)
    if replicated:
        engine.faults.raise_earlier()
    if replicated and counts_first(engine, waits_on_host):
        everyones, choices = all_counts(engine, ids, keep, choices), torch.empty_like(choices)
        with on_device(engine.device):
            context.kernels.split_batch(
                everyones, replicas, choices, context.config, context.limits
            )
    return apply(engine, ids, keep, choices, counters)


def placed(
    engine: Engine, replicas: Replicas, check: Callable[[Any], DispatchArgs], topk_idx: Any
) -> DispatchArgs:
    """The arguments of a dispatch under a placement. `check` makes them from ids or slots.

    The decode kernels look slots up as they route, which saves a launch.
    """
    args, replicated = check(topk_idx), has_replicas(replicas)
    if (replicated and counts_first(engine, args.syncs)) or not engine.fuses(args):
        return check(to_slots(engine, args.ids, replicas, replicated, args.syncs))
    if replicated:
        engine.faults.raise_earlier()
    return args.with_choices(replicas.choices)


def has_replicas(replicas: Replicas) -> bool:
    """Whether there are more slots than experts, whatever they hold now."""
    return replicas.table.shape[1] > replicas.choices.shape[1]
