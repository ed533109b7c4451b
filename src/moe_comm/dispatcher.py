"""The public face of the orchestrator."""

import itertools
from collections.abc import Generator
from types import TracebackType
from typing import Any, NamedTuple, Self, TypedDict, Unpack, get_args

import torch
import torch.distributed as dist
from torch import Tensor

import moe_comm
from moe_comm import arguments, checks, ops
from moe_comm.context import Local, kernels_for, on_device
from moe_comm.errors import MoECommError
from moe_comm.exchange.combine import pull, push
from moe_comm.exchange.dispatch import Request, deliver
from moe_comm.exchange.scheduler import Pending, Scheduler
from moe_comm.exchange.streams import Streams, capturing
from moe_comm.fp8_format import FP8Options
from moe_comm.group import Group
from moe_comm.plan import Batch, Layout, Plan
from moe_comm.shape import MAX_ROWS, Target
from moe_comm.status import Status, host_words
from moe_comm.transports.base import Transport
from moe_comm.transports.meter import Traffic
from moe_comm.transports.select import TransportName, open_transport

Tokens = Tensor | tuple[Tensor, Tensor]

_numbers = itertools.count()


class DispatchOptions(TypedDict, total=False):
    layout: Layout
    align: int
    capacity: int | None
    fp8: bool | FP8Options
    plan: Plan | None
    out: Tokens | None


class CombineOptions(TypedDict, total=False):
    fp8: bool
    zero_copy: bool
    out: Tensor | None


class Stats(NamedTuple):
    """Running totals, as int64 tensors on the dispatcher's device.

    Attributes:
        rows_per_expert: `[L]`, the rows routed to each local expert. A reused plan adds none.
        dispatch_wait_ns: `[R]`, nanoseconds that dispatches spent waiting for each rank. None on
            the collective transport, where a wait belongs to no one rank.
        combine_wait_ns: The same for combines.
    """

    rows_per_expert: Tensor
    dispatch_wait_ns: Tensor | None
    combine_wait_ns: Tensor | None


class Dispatcher:
    """Sends tokens to the ranks that hold their experts, and sums the results back.

    Every rank of the group creates it with the same sizes, and then makes the same calls in the
    same order, from one thread at a time. Token counts may differ between ranks, and may be zero.

    Args:
        group: A gloo or NCCL group. None is the default group, or this process alone when
            `torch.distributed` is not initialised.
        num_experts: Experts in all. They sit on ranks in consecutive runs; if the ranks do not
            divide them, the first `num_experts % ranks` ranks hold one more.
        hidden: Channels in a token.
        top_k: Expert ids for each token.
        max_tokens: The tokens that a rank sends in one round. It sets the size of the heap.
        dtype: bfloat16, float16 or float32.
        device: The current GPU by default, or the CPU if there is none.
        timeout: Seconds to wait for another rank.
        num_sms: The most SMs that any stage occupies. None allows the whole GPU.
        transport: `"nvshmem"`, `"collective"`, or `"auto"`, which logs its choice and the reason.
        ranks_per_node: Cuts each detected NVLink domain into nodes of this size.
        zero_copy_rows: The rows to set aside for `combine_buffer`.
        count_traffic: Whether to keep the counts of `traffic`, which slows every call.

    Attributes:
        transport: The name of the transport in use.
        device: Where all tensors must be.
        local_experts: The range of expert ids that this rank holds.
        heap_bytes: The size of this rank's symmetric heap; 0 on the collective transport.
        nodes: The ranks of each node; None on the collective transport.
    """

    def __init__(
        self,
        group: "dist.ProcessGroup | None" = None,
        *,
        num_experts: int,
        hidden: int,
        top_k: int,
        max_tokens: int,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | int | None = None,
        timeout: float = 300.0,
        num_sms: int | None = None,
        transport: TransportName = "auto",
        ranks_per_node: int | None = None,
        zero_copy_rows: int = 0,
        count_traffic: bool = False,
    ) -> None:
        ranks, self.device = Group(group), arguments.device(device)
        self._refuse_in_capture("Dispatcher()", "Create the dispatcher before the capture begins.")
        shape = arguments.shape(ranks, num_experts, hidden, top_k, max_tokens, dtype)
        timeout = arguments.timeout(timeout)
        checks.choice("transport", transport, get_args(TransportName))
        zero_copy_rows = checks.integer("zero_copy_rows", zero_copy_rows, 0, MAX_ROWS)
        checks.choice("count_traffic", count_traffic, (False, True))
        if num_sms is not None:
            num_sms = checks.integer("num_sms", num_sms, 1)
        if ranks_per_node is not None:
            ranks_per_node = checks.integer("ranks_per_node", ranks_per_node, 1)

        with on_device(self.device):
            settings = {
                "moe_comm's version": moe_comm.__version__,
                "num_experts": shape.experts,
                "hidden": shape.hidden,
                "top_k": shape.top_k,
                "max_tokens": shape.max_tokens,
                "dtype": dtype,
                "device": self.device.type,
                "transport": transport,
                "ranks_per_node": ranks_per_node,
                "zero_copy_rows": zero_copy_rows,
            }
            arguments.agree(ranks, settings)
            # State made under inference mode could not be updated outside it.
            with torch.inference_mode(False):
                local = Local(
                    f"{next(_numbers)}: {shape}",
                    shape,
                    zero_copy_rows,
                    count_traffic,
                    self.device,
                    Target.of(self.device, num_sms),
                    kernels_for(self.device),
                    Status(shape, self.device, timeout),
                    torch.zeros(shape.local_experts, dtype=torch.int64, device=self.device),
                    host_words(6, self.device).chunk(2),
                )
                opened = open_transport(transport, ranks, local, ranks_per_node)
        self._local = opened.local
        self._open: Transport | None = opened
        self._scheduler = Scheduler(Streams(self.device, self._local.target), opened)
        self._operators = ops.enrol(self)
        self._being_read: list[tuple[Pending[Tensor], range]] = []
        self.transport, self.heap_bytes, self.nodes = opened.name, opened.heap_bytes, opened.nodes
        self.local_experts = range(*map(shape.first_expert, (shape.rank, shape.rank + 1)))

    def dispatch(
        self,
        x: Tokens,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        *,
        layout: Layout = "expert",
        align: int = 1,
        capacity: int | None = None,
        fp8: bool | FP8Options = False,
        plan: Plan | None = None,
        out: Tokens | None = None,
    ) -> Batch:
        """Sends each token to its experts, and returns the rows for this rank's.

        Without `out`, it is differentiable in `x` and `topk_weights`, and can be compiled.

        Args:
            x: `[T, hidden]`, or a quantised `(data, scales)` pair, which travels as bytes.
            topk_idx: int32 or int64 `[T, top_k]`. The id -1 selects nothing.
            topk_weights: `[T, top_k]`. Without it every weight is 1.
            layout: `"expert"` has one row for each (token, slot), ordered by local expert, source
                rank, token and slot. `"batched"` has the same rows as `[L, rows, hidden]`, valid
                up to `counts`. `"rank"` has one row for each token, ordered by source rank.
            align: In the expert layout, each expert's rows start at a multiple of this, and the
                gaps are zero.
            capacity: A fixed number of rows, so that the host need not wait to learn it. In the
                batched layout it is the rows of each expert, `ranks * max_tokens` by default.
                Rows that do not fit are left out, and a later call raises `CapacityError`.
            fp8: Whether, and how, to cast to e4m3 on the way.
            plan: An earlier batch's plan, in place of the routing and the layout. The host does
                not wait.
            out: Where to put the tokens, or `(tokens, scales)`. Needs a fixed number of rows.
        """
        if out is None and ops.wanted(x, topk_weights, plan):
            options = layout, align, capacity, fp8, plan
            return self._operators.dispatch(x, topk_idx, topk_weights, *options)
        return self._dispatch_now(
            x, topk_idx, topk_weights, layout, align, capacity, fp8, plan, out
        )

    def dispatch_send(
        self,
        x: Tokens,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        **options: Unpack[DispatchOptions],
    ) -> Pending[Batch]:
        """The sending half of `dispatch`; `wait()` is the other. No SM is held in between."""
        stages, _, _ = self._dispatch(False, x, topk_idx, topk_weights, **options)
        return self._scheduler.split("dispatch", stages)

    def dispatch_async(
        self,
        x: Tokens,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        *,
        after: torch.cuda.Event | None = None,
        **options: Unpack[DispatchOptions],
    ) -> Pending[Batch]:
        """`dispatch` on the communication stream, after the event or else the current stream."""
        stages, _, inputs = self._dispatch(True, x, topk_idx, topk_weights, **options)
        return self._scheduler.overlap("dispatch", stages, after, inputs)

    def combine(
        self,
        y: Tensor,
        plan: Plan,
        *,
        fp8: bool = False,
        zero_copy: bool = False,
        out: Tensor | None = None,
    ) -> Tensor:
        """Returns `[T, hidden]`: for each of this rank's tokens, the sum of its rows of `y`.

        The sum is weighted by `topk_weights`, except in the rank layout. Without `out` and
        `zero_copy`, it is differentiable in `y` and in those weights, and can be compiled.

        Args:
            y: The experts' output, row for row with the batch's tokens.
            plan: The batch's plan.
            fp8: Whether each rank's part of a sum travels as e4m3.
            zero_copy: Whether `y` is from `combine_buffer`, for its owners to read in place.
            out: Where to put the result.
        """
        if out is None and zero_copy is False and ops.wanted(y, None, plan):
            return self._operators.combine(y, plan, fp8)
        return self._scheduler.run("combine", self._combine(y, plan, fp8, zero_copy, out)[0])

    def combine_send(
        self, y: Tensor, plan: Plan, **options: Unpack[CombineOptions]
    ) -> Pending[Tensor]:
        """The sending half of `combine`; `wait()` is the other. No SM is held in between."""
        stages, rows, _ = self._combine(y, plan, **options)
        call = self._scheduler.split("combine", stages)
        self._being_read = [*self._still_being_read(), (call, rows)] if rows else self._being_read
        return call

    def combine_async(
        self,
        y: Tensor,
        plan: Plan,
        *,
        after: torch.cuda.Event | None = None,
        **options: Unpack[CombineOptions],
    ) -> Pending[Tensor]:
        """`combine` on the communication stream, after the event or else the current stream."""
        stages, _, inputs = self._combine(y, plan, **options)
        return self._scheduler.overlap("combine", stages, after, inputs)

    def combine_buffer(self, plan: Plan, *, first_row: int = 0) -> Tensor:
        """The tensor that experts fill for `combine(..., zero_copy=True)`.

        Call it before each filling: it makes the current stream wait until other ranks have read
        the earlier contents. Micro-batches in flight together take different `first_row`s of the
        dispatcher's `zero_copy_rows`.
        """
        local, transport = self._local, self._ready()
        plan, first_row = arguments.plan(local, plan), checks.integer("first_row", first_row, 0)
        rows = arguments.zero_copy_rows(local, plan, first_row)
        for _, busy in self._still_being_read():
            if max(rows.start, busy.start) < min(rows.stop, busy.stop):
                raise MoECommError(
                    f"rows {busy.start} to {busy.stop} hold a combine that is in flight. Call its "
                    f"wait() first, or pass first_row={busy.stop}."
                )
        streams = self._scheduler.streams
        with streams.on(streams.current()):
            transport.await_readers()
        size = *plan.arrangement.batch_shape(local.shape), local.shape.hidden
        return transport.expert_rows[rows.start : rows.stop].view(size)

    def stats(self, *, reset: bool = False) -> Stats:
        """A copy of the running totals, made with no host sync. `reset` then zeroes them."""
        waited, streams = self._ready().waited_ns, self._scheduler.streams
        totals = [self._local.rows_seen, *(() if waited is None else waited)]
        with streams.on(streams.current()):
            rows, *waits = (total.clone() for total in totals)
            for total in totals if reset else ():
                total.zero_()
        return Stats(rows, *waits) if waits else Stats(rows, None, None)

    def traffic(self, *, reset: bool = False) -> Traffic:
        """Waits for the GPU, and returns what this rank has moved over each kind of link."""
        self._refuse_in_capture("traffic()", "Call it after the replay.")
        meter = self._ready().meter
        if meter is None:
            raise MoECommError(
                "this dispatcher does not count its traffic. Create it with count_traffic=True "
                "and transport='nvshmem'."
            )
        streams = self._scheduler.streams
        with streams.on(streams.current()):
            return meter.read(reset)

    def check(self) -> None:
        """Waits for the GPU, and raises any error that it has recorded."""
        self._refuse_in_capture("check()", "Call it after the replay.")
        self._synchronize()
        self._local.status.raise_any()
        self._scheduler.require_running()

    def close(self) -> None:
        """Waits for the GPU, gives up the heap, and raises any error that has not been raised.

        It involves no other rank, and may be called again.
        """
        if self._release() and not self._local.status.fatal_raised:
            self._local.status.raise_any()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        else:
            self._release()

    def _release(self) -> bool:
        if self._open is None:
            return False
        self._refuse_in_capture("close()", "Close the dispatcher after the last replay.")
        self._synchronize()
        self._scheduler.stop("is closed")
        self._open.close()
        self._open = None
        return True

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _refuse_in_capture(self, what: str, remedy: str) -> None:
        if capturing(self.device):
            raise MoECommError(f"{what} cannot be captured in a CUDA graph. {remedy}")

    def _ready(self, syncs: bool = False) -> Transport:
        if self._open is not None:
            self._local.status.raise_fatal()
        transport = self._scheduler.require_running()
        if not transport.capturable:
            self._refuse_in_capture(
                "a call over gloo", "Use an NCCL group, or transport='nvshmem'."
            )
        if syncs:
            self._refuse_in_capture(
                "a dispatch that waits for its row count", "Pass capacity, or layout='batched'."
            )
        return transport

    def _still_being_read(self) -> list[tuple[Pending[Tensor], range]]:
        return [entry for entry in self._being_read if self._scheduler.in_flight(entry[0])]

    def _dispatch_now(self, *args: Any) -> Batch:
        stages, route, _ = self._dispatch(True, *args)
        batch = self._scheduler.run("dispatch", stages)
        if isinstance(route, Request) and route.capacity is None:
            self._local.status.raise_any()
        return batch

    def _dispatch(
        self,
        whole: bool,
        x: Tokens,
        topk_idx: Tensor | None,
        topk_weights: Tensor | None,
        layout: Layout = "expert",
        align: int = 1,
        capacity: int | None = None,
        fp8: bool | FP8Options = False,
        plan: Plan | None = None,
        out: Tokens | None = None,
    ) -> tuple[Generator[None, None, Batch], Request | Plan, Any]:
        """The stages of a call, its route, and the tensors that it uses."""
        local = self._local
        transport = self._ready(syncs=plan is None and capacity is None and layout != "batched")
        # An earlier call's fault is raised here and not in `combine`, so that the ranks that did
        # not see it can finish that call's round trip.
        local.status.raise_any()
        payload, route = arguments.dispatch(
            local, x, topk_idx, topk_weights, layout, align, capacity, fp8, plan
        )
        outputs = None if out is None else arguments.dispatch_outputs(local, out, payload, route)
        stages = deliver(local, transport, payload, route, outputs, whole)
        return stages, route, (payload, route, outputs)

    def _combine(
        self,
        y: Tensor,
        plan: Plan,
        fp8: bool = False,
        zero_copy: bool = False,
        out: Tensor | None = None,
    ) -> tuple[Generator[None, None, Tensor], range, Any]:
        """The stages of a call, the zero-copy rows that it holds, and the tensors that it uses."""
        local, shape, transport = self._local, self._local.shape, self._ready()
        if isinstance(plan, Plan) and plan.packed is not None and plan.packed.weights is not None:
            checks.tensor("plan's topk_weights", plan.packed.weights, None, None, None)
        plan = arguments.plan(local, plan)
        size = *plan.arrangement.batch_shape(shape), shape.hidden
        y = checks.tensor(
            "y", arguments.autocast(shape.dtype, y), size, (shape.dtype,), local.device
        )
        checks.choice("fp8", fp8, (False, True))
        checks.choice("zero_copy", zero_copy, (False, True))
        if fp8 and zero_copy:
            raise ValueError("fp8=True casts a copy, and zero_copy=True makes none. Choose one.")
        if out is not None:
            size = plan.num_tokens, shape.hidden
            out = checks.output("out", out, size, shape.dtype, local.device)
        rows = (
            arguments.rows_within(local, y, transport.expert_rows, plan) if zero_copy else range(0)
        )
        if zero_copy and transport.peer_lines is not None:
            stages = pull(local, transport, rows.start, plan, out)
        else:
            stages = push(local, transport, y, plan, out, fp8)
        return stages, rows, (y, plan, out)
