"""A transport at one shape, with its calls. `Dispatcher`, the operators and `compat` drive it."""

import atexit
import itertools
import os
import sys
import weakref
from collections.abc import Generator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import moe_comm
from moe_comm import arguments, checks, packing, status
from moe_comm.context import Local, kernels_for, on_device
from moe_comm.errors import MoECommError
from moe_comm.exchange import halves
from moe_comm.exchange.backward import weigh_rows, weight_gradients
from moe_comm.exchange.combine import PLAIN, Summing, pull, push
from moe_comm.exchange.dispatch import Delivery
from moe_comm.exchange.replay import Replays, combine_call, dispatch_call, weigh_call
from moe_comm.exchange.scheduler import Kind, Pending, Scheduler
from moe_comm.exchange.streams import Streams, capturing
from moe_comm.fp8_format import FP8Options
from moe_comm.group import Group
from moe_comm.plan import Batch, Layout, Plan
from moe_comm.ranges import profiling
from moe_comm.shape import Shape, Target
from moe_comm.status import Status
from moe_comm.tally import Tally
from moe_comm.transports.base import Transport
from moe_comm.transports.select import TransportName, open_transport

Tokens = Tensor | tuple[Tensor, Tensor]

_numbers = itertools.count()
_opened: "weakref.WeakKeyDictionary[Engine, int]" = weakref.WeakKeyDictionary()


class Settings(NamedTuple):
    """Checked values. `Dispatcher` and `Local` describe them."""

    num_sms: int | None = None
    transport: TransportName = "auto"
    ranks_per_node: int | None = None
    zero_copy_rows: int = 0
    count_traffic: bool = False
    mask_silent_ranks: bool = False
    budget: int | None = None


def _own(shape: Shape, device: torch.device) -> dict[str, Any]:
    """The fields of `Local` that twins do not share."""
    with torch.inference_mode(False):
        seen = torch.zeros(shape.local_experts, dtype=torch.int64, device=device)
    return {"name": f"{next(_numbers)}: {shape}", "shape": shape, "rows_seen": seen}


class Engine:
    def __init__(self, transport: Transport, scheduler: Scheduler) -> None:
        self.local, self.scheduler = transport.local, scheduler
        self._transport: Transport | None = transport
        self._replays = Replays(transport)

    @staticmethod
    def open(group: Group, shape: Shape, device: torch.device, settings: Settings) -> "Engine":
        """Collective."""
        # State made under inference mode could not be updated outside it.
        with on_device(device), torch.inference_mode(False):
            shared = {
                "moe_comm's version": moe_comm.__version__,
                "num_experts": shape.experts,
                "hidden": shape.hidden,
                "top_k": shape.top_k,
                "max_tokens": shape.max_tokens,
                "dtype": shape.dtype,
                "device": device.type,
                **settings._replace(num_sms=None, count_traffic=False)._asdict(),
            }
            arguments.agree(group, shared)
            local = Local(
                **_own(shape, device),
                zero_copy_rows=settings.zero_copy_rows,
                count_traffic=settings.count_traffic,
                device=device,
                target=Target.of(device, settings.num_sms),
                kernels=kernels_for(device),
                status=Status(
                    group.rank, group.size, device, group.timeout, settings.mask_silent_ranks
                ),
                tallies=(Tally(device), Tally(device)),
                budget=settings.budget,
            )
            opened = open_transport(settings.transport, group, local, settings.ranks_per_node)
        engine = Engine(opened, Scheduler(Streams(device, local.target), opened))
        _opened[engine] = os.getpid()
        return engine

    def reshaped(self, shape: Shape, num_sms: int | None, zero_copy_rows: int) -> "Engine":
        """A twin on the same heap, for a shape that the transport holds. It involves no rank."""
        device = self.local.device
        target = Target.of(device, num_sms)
        local = replace(
            self.local, **_own(shape, device), target=target, zero_copy_rows=zero_copy_rows
        )
        with on_device(device), torch.inference_mode(False):
            return Engine(self.ready().reshaped(local), self.scheduler)

    def refuse_in_capture(self, what: str, remedy: str) -> None:
        arguments.refuse_in_capture(self.local.device, what, remedy)

    def ready(self) -> Transport:
        if not self.scheduler.closed:
            self._raise_fatal()
        self.scheduler.require_running()
        assert self._transport is not None
        if not self._transport.capturable and capturing(self.local.device):
            self.refuse_in_capture("a call over gloo", "Use an NCCL group, or transport='nvshmem'.")
        return self._transport

    def in_order(self) -> Any:
        """A scope for other work on the current stream, in its turn among the calls."""
        return self.scheduler.streams.on(self.scheduler.streams.current())

    def dispatch_stages(
        self,
        whole: bool,
        x: Tokens,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        layout: Layout = "expert",
        align: int = 1,
        capacity: int | None = None,
        fp8: bool | FP8Options = False,
        plan: Plan | None = None,
        out: Tokens | None = None,
    ) -> Generator[None, None, Batch]:
        """`whole` says that the receive follows at once."""
        local, transport = self.local, self.ready()
        # An earlier call's fault is raised here and not in `combine`, so that the ranks that did
        # not see it can finish that call's round trip.
        local.status.raise_passing(local.shape)
        options = layout, align, capacity, fp8
        if syncs := plan is None and capacity is None and layout != "batched":
            self.refuse_in_capture(
                "a dispatch that waits for its row count", "Pass capacity, or layout='batched'."
            )

        def checked() -> Delivery:
            payload, route = arguments.dispatch(local, x, topk_idx, topk_weights, *options, plan)
            given = None if out is None else arguments.dispatch_outputs(local, out, payload, route)
            return Delivery(local, transport, payload, route, given, whole)

        alone = whole and not self.scheduler.busy("dispatch")
        previews = alone and transport.plain_legs and not local.status.masking
        replays, call = self._replays, None
        if replays.transport is not None and (
            not syncs or (previews and local.shape.fixed_rounds == 1)
        ):
            call = dispatch_call(alone, x, topk_idx, topk_weights, options, plan, out)
            if call is not None and (known := replays.get(call[0])):
                if syncs:
                    return known.stages(replays, call[1], checked)
                return known.stages(*call[1:], plan)
        delivery = checked()
        # Autocast makes a copy, which a tape would not.
        copied = call is not None and call[1][0].dtype != delivery.payload.data.dtype
        if call is None or copied or not replays.recurs(call):
            return delivery.stages()
        if syncs:
            return halves.record(replays, call, delivery)
        return replays.record_dispatch(call, delivery)

    def _clear_stream(self, kind: Kind) -> int | None:
        """The stream on which a whole call can be replayed with nothing else to mind, if any."""
        if self._replays and not self.scheduler.busy(kind) and self.local.status.is_clear():
            return None if profiling() else self.scheduler.steady_stream()
        return None

    def dispatch(
        self,
        x: Tokens,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        layout: Layout = "expert",
        align: int = 1,
        capacity: int | None = None,
        fp8: bool | FP8Options = False,
        plan: Plan | None = None,
        out: Tokens | None = None,
    ) -> Batch:
        options = layout, align, capacity, fp8
        fixed = plan is not None or capacity is not None or layout == "batched"
        if fixed and (stream := self._clear_stream("dispatch")) is not None:
            call = dispatch_call(True, x, topk_idx, topk_weights, options, plan, out)
            if call is not None and (known := self._replays.get(call[0])):
                return known.run(call[1], call[2], plan, stream)
        stages = self.dispatch_stages(True, x, topk_idx, topk_weights, *options, plan, out)
        batch = self.scheduler.run("dispatch", stages)
        if batch.plan.counted is not None:
            self._raise_any()
        return batch

    def combine_stages(
        self,
        whole: bool,
        y: Tensor,
        plan: Plan,
        fp8: bool = False,
        zero_copy: bool = False,
        out: Tensor | None = None,
        how: Summing = PLAIN,
    ) -> Generator[None, None, Tensor]:
        local, transport = self.local, self.ready()
        call = None
        if self._replays.transport is not None:
            alone = whole and not self.scheduler.busy("combine")
            call = combine_call(alone, y, plan, fp8, zero_copy, out, how, self._replays.end)
            if call is not None and (known := self._replays.get(call[0])):
                return known.stages(*call[1:], plan)
        rows, plan, out = arguments.combine(local, y, plan, fp8, zero_copy, out)
        first = (
            arguments.rows_within(local, rows, transport.expert_rows, plan).start
            if zero_copy
            else 0
        )
        if in_place := zero_copy and transport.peer_lines is not None:
            stages = pull(local, transport, first, plan, out, how)
        else:
            stages = push(local, transport, rows, plan, out, fp8, how)
        copied = rows.dtype != y.dtype  # By autocast.
        if call is None or copied or not self._replays.recurs(call):
            return stages
        return self._replays.record_sums(call, stages, in_place)

    def combine(
        self,
        y: Tensor,
        plan: Plan,
        fp8: bool = False,
        zero_copy: bool = False,
        out: Tensor | None = None,
        how: Summing = PLAIN,
    ) -> Tensor:
        if (stream := self._clear_stream("combine")) is not None:
            call = combine_call(True, y, plan, fp8, zero_copy, out, how, self._replays.end)
            if call is not None and (known := self._replays.get(call[0])):
                return known.run(call[1], call[2], plan, stream)
        stages = self.combine_stages(True, y, plan, fp8, zero_copy, out, how)
        return self.scheduler.run("combine", stages)

    def weigh(self, grads: Tensor, y: Tensor | None, plan: Plan, scale: float) -> Tensor | None:
        """Turns the dispatched gradient of a combine into `scale` times that of `y`, in place.

        Given `y`, it returns the gradient of the weights. The plan is packed.
        """
        assert plan.packed is not None
        local, transport = self.local, self.ready()
        if y is None:
            with self.in_order():
                weigh_rows(local, grads, None, None, arguments.plan(local, plan), scale)
            return None
        y, size = y.contiguous(), (packing.room(local, plan.packed)[0], local.shape.top_k)
        dots, call = grads.new_empty(size, dtype=torch.float32), None
        if self._replays.transport is not None and not self.scheduler.busy("combine"):
            call = weigh_call(grads, y, dots, plan, scale)
            if call is not None and (known := self._replays.get(call[0])):
                return self.scheduler.run("combine", known.stages(*call[1:], plan))
        stages = weight_gradients(
            local, transport, grads, y, dots, arguments.plan(local, plan), scale
        )
        if call is not None and self._replays.recurs(call):
            stages = self._replays.record_sums(call, stages)
        return self.scheduler.run("combine", stages)

    def return_rows(self, grads: Tensor, plan: Plan, scale: float) -> Tensor:
        """For each token, `scale` times the plain sum of its rows, which may have any width."""
        local, how = self.local, Summing(weighted=False, scale=scale)
        if (grads.shape[-1], grads.dtype) == (local.shape.hidden, local.shape.dtype):
            return self.combine(grads, plan, how=how)
        stages = push(local, self.ready(), grads, arguments.plan(local, plan), how=how)
        return self.scheduler.run("combine", stages)

    def combine_send(self, y: Tensor, plan: Plan, **options: Any) -> Pending[Tensor]:
        call = self.scheduler.split("combine", self.combine_stages(False, y, plan, **options))
        if options.get("zero_copy"):
            self.scheduler.hold(call, y)
        return call

    def _still_being_read(self) -> list[range]:
        """Rows of the zero-copy region, which twins share."""
        region = self.ready().expert_rows
        return [arguments.rows_of(y, region) for y in self.scheduler.held() if y.numel()]

    def free_row(self, rows: int) -> int:
        """Where to put a zero-copy batch: after those in flight, if it fits there."""
        busy = self._still_being_read()
        if all(taken.start >= rows for taken in busy):
            return 0
        after = max(taken.stop for taken in busy)
        return after if after + rows <= self.local.zero_copy_rows else 0

    def combine_buffer(self, plan: Plan, first_row: int) -> Tensor:
        local, transport = self.local, self.ready()
        plan, first_row = arguments.plan(local, plan), checks.integer("first_row", first_row, 0)
        rows = arguments.zero_copy_rows(local, plan, first_row)
        for busy in self._still_being_read():
            if max(rows.start, busy.start) < min(rows.stop, busy.stop):
                raise MoECommError(
                    f"rows {busy.start} to {busy.stop} hold a combine that is in flight. Call its "
                    f"wait() first, or pass first_row={busy.stop}."
                )
        with self.in_order():
            transport.await_readers()
        size = *plan.arrangement.batch_shape(local.shape), local.shape.hidden
        return transport.expert_rows[rows.start : rows.stop].view(size)

    def mask(self, ranks: range, masked: bool) -> None:
        """Involves no other rank. On unmasking, this rank catches up with any that masked it."""
        transport, cause = self.ready(), status.GIVEN_UP * masked
        with self.in_order():
            transport.silent[ranks.start : ranks.stop].fill_(cause)
            for rank in ranks:
                self.local.status.record(status.SILENT + rank, cause)
            if not masked:
                transport.rejoin()

    def check(self) -> None:
        self.refuse_in_capture("check()", "Call it after the replay.")
        if not self.scheduler.closed:
            self.scheduler.streams.drain()
            self._raise_any()
        self.scheduler.require_running()

    def _raise_fatal(self) -> None:
        try:
            self.local.status.raise_fatal()
        except MoECommError as error:
            self.scheduler.leave(error)
            raise

    def _raise_any(self) -> None:
        self._raise_fatal()
        self.local.status.raise_passing(self.local.shape)

    def close(self, error: BaseException | None = None) -> None:
        """Closes its twins too. `error` is one that is on its way to the caller already."""
        if self.scheduler.closed or self._transport is None:
            return
        self.refuse_in_capture("close()", "Close the dispatcher after the last replay.")
        if error is not None:
            self.scheduler.leave(error)
        self.scheduler.streams.drain()
        self.scheduler.close()
        self._transport.close()
        self._transport = None
        self._replays.close()
        if error is None and not self.local.status.fatal_raised:
            self._raise_any()


@atexit.register
def _finish() -> None:
    """Other ranks may need the work that this one has queued. It involves none of their hosts."""
    error = getattr(sys, "last_value", None)
    for engine, pid in list(_opened.items()):
        if pid == os.getpid() and not engine.scheduler.closed:
            with suppress(RuntimeError):
                if error is not None:
                    engine.scheduler.leave(error)
                engine.scheduler.streams.drain()
