"""The engine runs calls on one transport. `Dispatcher`, the operators and the adapter drive it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakSet

from torch import Tensor
from torch.cuda import Event

from moe_comm.formats.config import EPConfig
from moe_comm.formats.plan_buffer import PlanView
from moe_comm.plan import Batch, Plan
from moe_comm.runtime.args import CallArgs
from moe_comm.runtime.backward import BackwardArgs, BackwardStages
from moe_comm.runtime.combine import CHAINED_COMBINES, COMBINE, run_combine
from moe_comm.runtime.combine_args import CombineArgs, CombineMode
from moe_comm.runtime.decode import combine_stages, dispatch_stages, fused_kernels
from moe_comm.runtime.dispatch import CHAINED_DISPATCH, DISPATCH, run_dispatch
from moe_comm.runtime.dispatch_args import DispatchArgs
from moe_comm.runtime.dispatch_checker import DispatchChecker
from moe_comm.runtime.faults import Faults
from moe_comm.runtime.launch_plan import LaunchPlan, Player, StagesOf
from moe_comm.runtime.scheduler import Kind, Pending, Scheduler
from moe_comm.runtime.streams import Streams
from moe_comm.runtime.zero_copy_buffers import require_free
from moe_comm.transports.base import WINDOW, Transport
from moe_comm.utils import private_api
from moe_comm.utils.device import allocator, on_device, refuse_in_capture

# The stages of a whole call, without its barrier and with it.
_DISPATCHES, _COMBINES = ((stages, ("barrier", *stages)) for stages in (DISPATCH, COMBINE))

# Stands in for a call's `Player`, which is its first argument.
Through = Callable[[Player, tuple[str, ...], Any], None]


@dataclass
class Family:
    """The engines on one heap, whose calls have one order."""

    scheduler: Scheduler
    unwatch: Callable[[], object]  # From `lifetime.watch`.
    engines: "WeakSet[Engine]" = field(default_factory=WeakSet)


class Engine:
    """`dispatch_args` and `combine_args` check a call's arguments, for the methods that run it.

    `runtime.opening` makes and closes engines. `stream` is that of its `LaunchPlan`s.
    """

    def __init__(self, transport: Transport, family: Family, stream: int | None = None) -> None:
        context = self.context = transport.context
        self._stream = stream
        self.transport, self.family, self._scheduler = transport, family, family.scheduler
        self.name, self.config, self.device = context.name, context.config, context.device
        self.transport_name, self.nodes = transport.name, transport.nodes
        self.faults = Faults(context, family.scheduler)
        self.siblings: dict[EPConfig | int, Engine] = {}  # By config, or by SMs.
        self._launch_plans: dict[tuple[object, ...], Player] = {}
        self._fuses: dict[tuple[object, ...], bool] = {}
        region = transport.expert_rows
        self.dispatch_args = DispatchChecker(context, region).check
        self.combine_args: Callable[..., CombineArgs] = partial(CombineArgs, context, region)
        family.engines.add(self)

    def drop_heap(self) -> None:
        """Lets go of all that holds views of the heap, once it is closed."""
        self._launch_plans.clear()
        self.siblings.clear()
        refuse: Any = self._scheduler.require_running
        self.dispatch_args = self.combine_args = refuse
        del self.transport

    def ready(self) -> Transport:
        """The transport, if a call can be made now."""
        if self._scheduler.stopped or not self.context.status.is_clear():
            self.faults.require_usable()
        if not self.transport.capturable:
            remedy = "Use an NCCL group, or transport='nvshmem'."
            refuse_in_capture(self.device, "a call over gloo", remedy)
        return self.transport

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

    def _take_stream(self, args: CallArgs, may_chain: bool) -> None:
        args.label, args.beside = self._scheduler.label, self._scheduler.streams.beside()
        if args.beside:
            args.chained = may_chain and self.transport.chains and args.can_chain()

    def _allocate(self, args: CallArgs, through: Through | None) -> None:
        """Comes before anything is sent, so that running out of memory leaves the engine usable."""
        self._take_stream(args, through is None)
        with on_device(self.device):
            # A call `through` another stream may write its results before this one could fill them.
            args.allocate(allocator(self.device, fills=through is None), args.new)
        if not args.routed:  # After `allocator`, which refuses a tracer that this would crash.
            self._scheduler.streams.hold(args.plan)

    def player(self, kind: StagesOf, args: CallArgs) -> Player:
        """A call's launch plan, which is built at first use, if its transport has them."""
        if (play := self._launch_plans.get(args.key)) is not None:
            return play
        if not self.transport.has_launch_plans:
            return kind(self.transport, args).run
        with on_device(self.device):
            play = LaunchPlan.of(kind, self.transport, args, self._stream).play
        return self._launch_plans.setdefault(args.key, play)

    def _play_at_once(self, kind: Kind, args: Any) -> bool:
        """Plays a call of one round from end to end, if it has a plan and nothing to wait for."""
        scheduler, play = self._scheduler, self._launch_plans.get(args.key)
        if play is None or args.rounds != 1 or scheduler.queues[kind] or scheduler.stopped:
            return False
        if not self.context.status.is_clear() or private_api.profiler_enabled():
            return False
        self._take_stream(args, True)
        allocated = False
        try:
            with scheduler.streams:
                args.allocate(allocator(self.device), args.new)
                if not args.routed:
                    scheduler.streams.hold(args.plan)
                allocated = True
                (barriers := scheduler.barriers).notice_graphs()
                if kind == "dispatch":
                    stages = _DISPATCHES[barriers.begin_dispatch(args)]
                    play(CHAINED_DISPATCH if args.chained else stages, args)
                    barriers.end_dispatch(args)
                else:
                    waits = barriers.begin_combine(args)
                    play((CHAINED_COMBINES if args.chained else _COMBINES)[waits], args)
                    barriers.end_combine(args)
        except BaseException as error:
            if allocated:
                scheduler.broke_off(error)
            raise
        return True

    def fuses(self, args: DispatchArgs) -> bool:
        """Whether the decode kernels will run a dispatch."""
        if args.key not in self._fuses:
            self._fuses[args.key] = bool(fused_kernels(self.ready(), args.symbolic()))
        return self._fuses[args.key]

    def _dispatch(
        self, args: DispatchArgs, whole: bool, through: Through | None = None
    ) -> Iterator[Batch | None]:
        transport = self.ready()
        if args.spec.reports_faults:
            self.faults.raise_earlier()
        if args.syncs:
            remedy = "Pass capacity, or layout='batched'."
            refuse_in_capture(self.device, "a dispatch that waits for its row count", remedy)
        scheduler = self._scheduler
        if combines := scheduler.queues["combine"]:
            args.unread = int(len(combines) == WINDOW or bool(scheduler.held("combine")))
        if args.extent is not None:
            require_free(scheduler, transport.expert_rows, range(*args.extent))
        play = self.player(dispatch_stages, args)
        play = play if through is None else partial(through, play)
        whole = whole and not scheduler.queues["dispatch"]
        self._allocate(args, through)
        if args.zero_fill:
            args.clear_batch()
        return run_dispatch(transport, args, play, scheduler.barriers, whole)

    def dispatch(self, args: DispatchArgs, through: Through | None = None) -> Batch:
        plain = not (through or args.syncs or args.zero_fill or self._scheduler.queues["combine"])
        if plain and self._play_at_once("dispatch", args):
            return args.batch()
        batch = self._scheduler.run("dispatch", self._dispatch(args, True, through))
        # If the host has waited, it knows this call's faults.
        if args.routed and not args.fixed and not self.context.status.is_clear():
            self.faults.require_usable()
            self.context.status.raise_bad_id(self.config, args.ids)
        return batch

    def dispatch_send(self, args: DispatchArgs) -> Pending[Batch]:
        held = None if args.extent is None else self.ready().expert_rows[slice(*args.extent)]
        return self._scheduler.send("dispatch", self._dispatch(args, False), held)

    def dispatch_async(
        self, check: Callable[[], DispatchArgs], inputs: object, after: Event | None
    ) -> Pending[Batch]:
        """`check` is called on the communication stream, and uses the tensors in `inputs`."""
        return self._scheduler.overlap(
            "dispatch", lambda: self._dispatch(check(), True), after, inputs
        )

    def _combine(
        self, args: CombineArgs, whole: bool, through: Through | None = None
    ) -> Iterator[Tensor | None]:
        transport = self.ready()
        play = self.player(combine_stages, args)
        play = play if through is None else partial(through, play)
        whole = whole and not self._scheduler.queues["combine"]
        self._allocate(args, through)
        return run_combine(transport, args, play, self._scheduler.barriers, whole)

    def combine(self, args: CombineArgs, through: Through | None = None) -> Tensor:
        if through is None and self._play_at_once("combine", args):
            return args.result()
        return self._scheduler.run("combine", self._combine(args, True, through))

    def combine_send(self, args: CombineArgs) -> Pending[Tensor]:
        held = args.y if args.zero_copy else None
        return self._scheduler.send("combine", self._combine(args, False), held)

    def combine_async(
        self, check: Callable[[], CombineArgs], inputs: object, after: Event | None
    ) -> Pending[Tensor]:
        """As `dispatch_async`."""
        return self._scheduler.overlap(
            "combine", lambda: self._combine(check(), True), after, inputs
        )

    def combine_backward(
        self, grads: Tensor, y: Tensor | None, plan: Plan, scale: float
    ) -> Tensor | None:
        """Turns the dispatched gradient of a combine into `scale` times that of `y`, in place.

        Given `y`, it returns the gradient of the weights.
        """
        self.ready()
        args = BackwardArgs(self.context, grads, y, plan, scale)
        play = self.player(BackwardStages, args)
        with self.in_order():
            args.allocate(allocator(self.device), args.shapes())
            play(("scale",), args)
        if y is None:
            return None
        mode = CombineMode(any_width=True, per_token=True)
        return self.combine(self.combine_args(args.dots, plan, mode=mode))

    def view(self, plan: Plan) -> PlanView:
        """A plan's maps."""
        return CallArgs(self.context, plan)
