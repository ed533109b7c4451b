"""The engine runs calls on one transport. `Dispatcher`, the operators and the adapter drive it."""

import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor
from torch.cuda import Event
from torch.utils.module_tracker import ModuleTracker

import moe_comm
from moe_comm.cluster.group import Group
from moe_comm.errors import MoECommError
from moe_comm.formats import cast_faults, status
from moe_comm.formats.config import EPConfig
from moe_comm.formats.experts import RowWeights
from moe_comm.formats.plan_buffer import PlanView
from moe_comm.formats.recv_counts import HostCounts
from moe_comm.formats.status import Status
from moe_comm.plan import Batch, Plan
from moe_comm.runtime import lifetime, validate
from moe_comm.runtime.args import CallArgs
from moe_comm.runtime.backward import BackwardArgs, BackwardStages, RowWeightsArgs, RowWeightsStages
from moe_comm.runtime.combine import COMBINE, run_combine
from moe_comm.runtime.combine_args import CombineArgs, CombineMode
from moe_comm.runtime.decode import combine_stages, dispatch_stages, fused_kernels
from moe_comm.runtime.dispatch import DISPATCH, run_dispatch
from moe_comm.runtime.dispatch_args import DispatchArgs, DispatchChecker
from moe_comm.runtime.launch_plan import LaunchPlan, Player, StagesOf
from moe_comm.runtime.scheduler import Kind, Pending, Scheduler
from moe_comm.runtime.streams import Streams
from moe_comm.runtime.zero_copy import rows_of, take_rows
from moe_comm.transports.base import WINDOW, Transport
from moe_comm.transports.context import RankContext, kernels_for
from moe_comm.transports.meter import Traffic
from moe_comm.transports.select import TransportName, open_transport
from moe_comm.utils import checks, private_api
from moe_comm.utils.aside import run_waiting
from moe_comm.utils.device import DeviceLimits, allocator, on_device, refuse_in_capture

# The stages of a whole call, without its barrier and with it.
_DISPATCHES, _COMBINES = ((stages, ("barrier", *stages)) for stages in (DISPATCH, COMBINE))

_numbers = itertools.count()


class Settings(NamedTuple):
    """Checked values. `Dispatcher` and `RankContext` describe them."""

    num_sms: int | None = None
    transport: TransportName = "auto"
    ranks_per_node: int | None = None
    zero_copy_rows: int = 0
    count_traffic: bool = False
    mask_silent_ranks: bool = False
    heap_budget: int | None = None
    shared_heap: int | None = None
    placement: object = None  # Only for the ranks to agree on.


def _name(config: EPConfig) -> str:
    return f"{next(_numbers)}: {config}"


def _own(config: EPConfig, device: torch.device) -> dict[str, Any]:
    """The fields of `RankContext` that engines on one heap do not share."""
    with torch.inference_mode(False):
        seen = torch.zeros(config.local_experts, dtype=torch.int64, device=device)
    return {"name": _name(config), "config": config, "rows_seen": seen}


class Engine:
    """`dispatch_args` and `combine_args` check a call's arguments, for the methods that run it."""

    def __init__(self, transport: Transport, beside: "Engine | None" = None) -> None:
        """`beside` is an engine on the same heap."""
        context = self.context = transport.context
        self._transport = transport
        if beside is None:
            scheduler = Scheduler(Streams(context.device), transport)
            self._unwatch, self._family = (
                lifetime.watch(scheduler, transport),
                weakref.WeakSet[Engine](),
            )
        else:
            scheduler, self._unwatch, self._family = (
                beside._scheduler,
                beside._unwatch,
                beside._family,
            )
        self._scheduler: Scheduler = scheduler
        self._family.add(self)
        self._launch_plans: dict[tuple[Any, ...], Player] = {}
        self.dispatch_args: Callable[..., Any] = DispatchChecker(
            context, transport.expert_rows
        ).check
        self.combine_args: Callable[..., Any] = partial(CombineArgs, context, transport.expert_rows)
        self.name, self.config, self.device = context.name, context.config, context.device
        self.zero_copy_rows, self.plan_layout = context.zero_copy_rows, context.plan_layout
        self.transport_name, self.heap_bytes = transport.name, transport.heap_bytes
        self.nodes, self.by_slot = transport.nodes, transport.by_slot
        self.reads_in_place = transport.peer_lines is not None  # In a zero-copy combine.
        self._siblings: dict[EPConfig, Engine] = {}
        self._fuses: dict[tuple[Any, ...], bool] = {}
        self.communication_stream = scheduler.streams.communication

    @staticmethod
    def open(group: Group, config: EPConfig, device: torch.device, settings: Settings) -> "Engine":
        """Creates an engine and its heap. Collective."""
        run_waiting()  # Dropped dispatchers' heaps make room.
        # State made under inference mode could not be updated outside it.
        with on_device(device), torch.inference_mode(False):
            shared = {
                "moe_comm's version": moe_comm.__version__,
                "num_experts": config.experts,
                "hidden": config.hidden,
                "top_k": config.top_k,
                "max_tokens": config.max_tokens,
                "dtype": config.dtype,
                "device": device.type,
                **settings._replace(num_sms=None, count_traffic=False)._asdict(),
            }
            validate.agree(group, shared)
            masking = settings.mask_silent_ranks
            context = RankContext(
                **_own(config, device),
                zero_copy_rows=settings.zero_copy_rows,
                count_traffic=settings.count_traffic,
                device=device,
                limits=DeviceLimits.of(device, settings.num_sms),
                kernels=kernels_for(device),
                status=Status(group.rank, group.size, device, group.timeout, masking),
                empty=torch.empty(0, dtype=torch.int32, device=device),
                host_counts=HostCounts(device),
                heap_budget=settings.heap_budget,
                shared_heap=settings.shared_heap,
            )
            opened = open_transport(settings.transport, group, context, settings.ranks_per_node)
        return Engine(opened)

    def _sibling(self, context: RankContext) -> "Engine":
        with on_device(self.device), torch.inference_mode(False):
            return Engine(self._ready().with_config(context), self)

    def with_config(self, config: EPConfig, num_sms: int | None, zero_copy_rows: int) -> "Engine":
        """Another engine on this heap, for a config that it `holds`. No other rank takes part."""
        limits, own = DeviceLimits.of(self.device, num_sms), _own(config, self.device)
        context = replace(self.context, **own, limits=limits, zero_copy_rows=zero_copy_rows)
        return self._sibling(context)

    def for_config(self, config: EPConfig) -> "Engine":
        """`with_config` on the same SMs, made once for each config."""
        if config not in self._siblings:
            self._siblings[config] = self.with_config(config, self.context.limits.sms, 0)
        return self._siblings[config]

    def with_max_tokens(self, max_tokens: int) -> "Engine":
        """Another engine on this heap, for fewer tokens in fewer rounds, with the same totals."""
        config = replace(self.config, max_tokens=max_tokens)
        config = config.in_rounds_of(self.config.round_size, self.config.pipeline_depth)
        return self._sibling(replace(self.context, name=_name(config), config=config))

    def holds(self, config: EPConfig, by_slot: bool) -> bool:
        """Whether a round of another config fits in this engine's heap."""
        return self._ready().holds(config, by_slot)

    def require_usable(self) -> None:
        """Raises if the engine is closed, or has met a fault that put the ranks out of step."""
        if not self._scheduler.closed:
            self._raise_fatal()
        self._scheduler.require_running()

    def _raise_fatal(self) -> None:
        try:
            self.context.status.raise_fatal()
        except MoECommError as error:
            self._scheduler.leave(error)
            raise

    def _ready(self) -> Transport:
        if self._scheduler.stopped or not self.context.status.is_clear():
            self.require_usable()
        if not self._transport.capturable:
            remedy = "Use an NCCL group, or transport='nvshmem'."
            refuse_in_capture(self.device, "a call over gloo", remedy)
        return self._transport

    def in_order(self) -> Streams:
        """A scope in which work on the current stream comes after the calls made so far."""
        return self._scheduler.streams

    @contextmanager
    def labelled(self, label: int) -> Iterator[None]:
        """Calls that begin within it have this `tags.label`, and so must those of other ranks."""
        scheduler = self._scheduler
        before, scheduler.label = scheduler.label, label
        try:
            yield
        finally:
            scheduler.label = before

    def _allocate(self, args: CallArgs) -> None:
        """Comes before anything is sent, so that running out of memory leaves the engine usable."""
        args.label = self._scheduler.label
        with on_device(self.device):
            args.allocate(allocator(self.device), args.new)

    def _player(self, kind: StagesOf, args: CallArgs) -> Player:
        """Builds a call's launch plan, if its transport has them."""
        if not self._transport.has_launch_plans:
            return kind(self._transport, args).run
        with on_device(self.device):
            play = self._launch_plans[args.key] = LaunchPlan(kind, self._transport, args).play
        return play

    def _play_at_once(self, kind: Kind, args: Any) -> bool:
        """Plays a call of one round from end to end, if it has a plan and nothing to wait for."""
        scheduler, play = self._scheduler, self._launch_plans.get(args.key)
        if play is None or args.rounds != 1 or scheduler.queues[kind] or scheduler.stopped:
            return False
        if not self.context.status.is_clear() or private_api.profiler_enabled():
            return False
        if not args.routed:
            scheduler.streams.hold(args.plan)
        args.label, allocated = scheduler.label, False
        try:
            with scheduler.streams:
                args.allocate(allocator(self.device), args.new)
                allocated = True
                (barriers := scheduler.barriers).notice_graphs()
                if kind == "dispatch":
                    play(_DISPATCHES[barriers.begin_dispatch(args)], args)
                    barriers.end_dispatch(args)
                else:
                    play(_COMBINES[barriers.begin_combine(args)], args)
                    barriers.end_combine(args)
        except BaseException as error:
            if allocated:
                scheduler.broke_off(error)
            raise
        return True

    def raise_earlier_fault(self) -> None:
        """Call it only where the caller can repeat its call: before a dispatch sends anything."""
        if not self.context.status.is_clear() and not ModuleTracker().is_bw:
            self.require_usable()
            self.context.status.raise_recoverable(self.config)

    def fuses(self, args: DispatchArgs) -> bool:
        """Whether the decode kernels will run a dispatch."""
        if args.key not in self._fuses:
            self._fuses[args.key] = bool(fused_kernels(self._ready(), args.symbolic()))
        return self._fuses[args.key]

    def _dispatch(self, args: DispatchArgs, whole: bool) -> Iterator[Batch | None]:
        transport = self._ready()
        if args.reports_faults:
            self.raise_earlier_fault()
        if args.syncs:
            remedy = "Pass capacity, or layout='batched'."
            refuse_in_capture(self.device, "a dispatch that waits for its row count", remedy)
        if not args.routed:
            self._scheduler.streams.hold(args.plan)
        scheduler = self._scheduler
        if combines := scheduler.queues["combine"]:
            args.unread = int(len(combines) == WINDOW or bool(scheduler.held("combine")))
        if args.extent is not None:
            self._require_free(range(*args.extent))
        play = self._launch_plans.get(args.key) or self._player(dispatch_stages, args)
        whole = whole and not scheduler.queues["dispatch"]
        self._allocate(args)
        if args.zero_fill:
            args.clear_batch()
        return run_dispatch(transport, args, play, scheduler.barriers, whole)

    def dispatch(self, args: DispatchArgs) -> Batch:
        plain = not (args.syncs or args.zero_fill or self._scheduler.queues["combine"])
        if plain and self._play_at_once("dispatch", args):
            return args.batch()
        batch = self._scheduler.run("dispatch", self._dispatch(args, True))
        # If the host has waited, it knows this call's faults.
        if args.routed and not args.fixed and not self.context.status.is_clear():
            self.require_usable()
            self.context.status.raise_bad_id(self.config, args.ids)
        return batch

    def dispatch_send(self, args: DispatchArgs) -> Pending[Batch]:
        held = None if args.extent is None else self._ready().expert_rows[slice(*args.extent)]
        return self._scheduler.send("dispatch", self._dispatch(args, False), held)

    def dispatch_async(
        self, *given: Any, after: Event | None, check: Callable[..., DispatchArgs], **options: Any
    ) -> Pending[Batch]:
        """Takes the arguments of `check`, which does what `dispatch_args` does."""

        def make_call() -> Iterator[Batch | None]:
            return self._dispatch(check(*given, **options), True)

        return self._scheduler.overlap("dispatch", make_call, after, [given, *options.values()])

    def _combine(self, args: CombineArgs, whole: bool) -> Iterator[Tensor | None]:
        transport = self._ready()
        self._scheduler.streams.hold(args.plan)
        play = self._launch_plans.get(args.key) or self._player(combine_stages, args)
        whole = whole and not self._scheduler.queues["combine"]
        self._allocate(args)
        return run_combine(transport, args, play, self._scheduler.barriers, whole)

    def combine(self, args: CombineArgs) -> Tensor:
        if self._play_at_once("combine", args):
            return args.result()
        return self._scheduler.run("combine", self._combine(args, True))

    def combine_send(self, args: CombineArgs) -> Pending[Tensor]:
        held = args.y if args.zero_copy else None
        return self._scheduler.send("combine", self._combine(args, False), held)

    def combine_async(self, *given: Any, after: Event | None, **options: Any) -> Pending[Tensor]:
        """Takes the arguments of `combine_args`."""

        def make_call() -> Iterator[Tensor | None]:
            return self._combine(self.combine_args(*given, **options), True)

        return self._scheduler.overlap("combine", make_call, after, [given, *options.values()])

    def combine_backward(self, grads: Tensor, y: Tensor | None, plan: Plan, scale: float) -> Any:
        """Turns the dispatched gradient of a combine into `scale` times that of `y`, in place.

        Given `y`, it returns the gradient of the weights.
        """
        self._ready()
        args = BackwardArgs(self.context, grads, y, plan, scale)
        play = self._launch_plans.get(args.key) or self._player(BackwardStages, args)
        with self.in_order():
            args.allocate(allocator(self.device), args.shapes())
            play(("scale",), args)
        if y is not None:
            mode = CombineMode(any_width=True, per_token=True)
            return self.combine(self.combine_args(args.dots, plan, mode=mode))

    def row_weights(self, plan: Plan) -> RowWeights:
        """Of a weighted plan in the expert layout. It waits for no other stream."""
        self._ready()
        args = RowWeightsArgs(self.context, plan)
        play = self._launch_plans.get(args.key) or self._player(RowWeightsStages, args)
        args.allocate(allocator(self.device), args.shapes())
        play(("scatter",), args)
        return args.result()

    def view(self, plan: Plan) -> PlanView:
        """A plan's maps."""
        return CallArgs(self.context, plan)

    def _in_flight(self, kind: Kind) -> list[range]:
        region = self._ready().expert_rows
        return [rows_of(rows, region) for rows in self._scheduler.held(kind) if rows.numel()]

    def _require_free(self, rows: range) -> None:
        for kind in get_args(Kind):
            for busy in self._in_flight(kind):
                if max(rows.start, busy.start) < min(rows.stop, busy.stop):
                    raise MoECommError(
                        f"rows {busy.start} to {busy.stop} hold a {kind} that is in flight. Call "
                        f"its wait() first, or pass first_row={busy.stop}."
                    )

    def free_row(self, rows: int) -> int:
        """Where to put a zero-copy batch: after those in flight, if it fits there."""
        busy = self._in_flight("combine")
        if all(taken.start >= rows for taken in busy):
            return 0
        after = max(taken.stop for taken in busy)
        return after if after + rows <= self.zero_copy_rows else 0

    def combine_buffer(self, plan: Plan, first_row: int) -> Tensor:
        transport, size = self._ready(), self.view(plan).batch_layout().shape(self.config)
        first_row = checks.integer("first_row", first_row, 0)
        if plan.extent is not None:
            if first_row:
                raise ValueError(
                    f"first_row={first_row} was passed with the plan of a zero-copy dispatch, "
                    "whose results follow its batch. Pass first_row to that dispatch."
                )
            first_row = plan.extent[1]
        self._require_free(rows := take_rows(transport.expert_rows, first_row, math.prod(size)))
        with self.in_order():
            self._scheduler.barriers.notice_graphs()
            if not self._scheduler.barriers.all_read:
                transport.wait_for_readers()
        return transport.expert_rows[rows.start : rows.stop].view(*size, self.config.hidden)

    def spare_memory(self) -> Tensor:
        return self._ready().spare_memory()

    def totals(self) -> list[Tensor]:
        """The tensors behind `Stats`: rows, and where they are kept the two waiting times."""
        waited = self._ready().waited_ns
        return [self.context.rows_seen, *(() if waited is None else waited)]

    def traffic(self, reset: bool) -> Traffic:
        refuse_in_capture(self.device, "traffic()", "Call it after the replay.")
        if (meter := self._ready().meter) is None:
            raise MoECommError(
                "this dispatcher does not count its traffic. Create it with count_traffic=True "
                "and transport='nvshmem'."
            )
        with self.in_order():
            return meter.read(reset)

    def allow_dropped_rows(self) -> None:
        """From now on, rows beyond a capacity are left out with no `CapacityError`."""
        self.context.status.drops_rows = True

    def set_unused_experts(self, count: int) -> None:
        self.context.status.unused_experts = count

    def last_was_empty(self) -> bool:
        """Whether no rank had a token in the last dispatch that waited for its row count."""
        return self.context.host_counts.largest == 0

    def is_broken(self) -> bool:
        """Whether a call has raised an error after which no other can be made."""
        return bool(self._scheduler.stopped) or self.context.status.fatal_raised

    def masked_ranks(self) -> list[int]:
        """As far as the host has seen. `mask_on_device` is in the order of the calls."""
        return self.context.status.silent()

    def mask_on_device(self) -> Tensor:
        return self._ready().silent

    def mask(self, ranks: range, masked: bool) -> None:
        """Masks or unmasks ranks here alone. Unmasking catches up with any that masked this one."""
        transport, cause = self._ready(), status.MASKED * masked
        self._scheduler.barriers.forget()
        with self.in_order():
            transport.silent[ranks.start : ranks.stop].fill_(cause)
            for rank in ranks:
                self.context.status.record(status.SILENT + rank, cause)
            if not masked:
                transport.rejoin()

    def check(self) -> None:
        refuse_in_capture(self.device, "check()", "Call it after the replay.")
        if not self._scheduler.closed:
            self.raise_unseen_faults()
            self._raise_fatal()
        self._scheduler.require_running()

    def raise_unseen_faults(self) -> None:
        """Waits for the GPU, and raises any fault that has not been raised yet."""
        self._scheduler.streams.drain()
        if not self.context.status.fatal_raised:
            self._raise_fatal()
        self.context.status.raise_unseen(self.config)
        cast_faults.raise_any()

    def raise_spoilt_gradients(self) -> None:
        """Raises a fault of the backward passes that the GPU has finished."""
        if not (self._scheduler.closed or self.context.status.fatal_raised):
            self._raise_fatal()
            self.context.status.raise_spoilt_gradients()

    def close(self, error: BaseException | None = None) -> None:
        """Closes every engine on this heap. `error` is one that is on its way to the caller."""
        if self._scheduler.closed:
            return
        remedy = "Close the dispatcher after the last replay."
        refuse_in_capture(self.device, "close()", remedy)
        if error is not None:
            self._scheduler.leave(error)
        self._scheduler.streams.drain()
        self._scheduler.close()
        self._unwatch()
        self._transport.close()
        for engine in list(self._family):  # All of this holds views of the heap.
            engine._launch_plans.clear()
            engine._siblings.clear()
            engine.dispatch_args = engine.combine_args = self._scheduler.require_running
            del engine._transport
        run_waiting()
        if error is None:
            self.context.status.raise_unseen(self.config)
