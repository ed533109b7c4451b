"""`Dispatcher`, the public interface to dispatch and combine."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from types import TracebackType
from typing import NamedTuple, Self, TypedDict, Unpack, get_args
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from moe_comm import ops
from moe_comm.cluster.group import TIMEOUT, Group
from moe_comm.errors import MoECommError
from moe_comm.formats.config import MAX_ROWS
from moe_comm.fp8_format import FP8Options, QuantFormat
from moe_comm.plan import Batch, Layout, Plan
from moe_comm.runtime import masks, opening, validate, zero_copy_buffers
from moe_comm.runtime import placement as placements
from moe_comm.runtime.args import Tokens
from moe_comm.runtime.dispatch_args import DispatchArgs
from moe_comm.runtime.dispatch_spec import cached_spec, checked_spec
from moe_comm.runtime.scheduler import Pending
from moe_comm.transports.meter import Traffic
from moe_comm.transports.select import TransportName
from moe_comm.utils import checks
from moe_comm.utils.device import refuse_in_capture


class DispatchOptions(TypedDict, total=False):
    layout: Layout
    align: int
    capacity: int | None
    fp8: bool | FP8Options
    plan: Plan | None
    out: Tokens | None
    zero_copy: bool
    first_row: int
    quant: QuantFormat | None
    global_scale: Tensor | None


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


@cache
def _report_zeroing() -> None:
    logging.getLogger("moe_comm").warning(
        "gradients are on, so dispatch zeroes a batch's spare rows, which takes time. For "
        "inference, call it under torch.no_grad()."
    )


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
        zero_copy_rows: The rows to set aside for zero-copy dispatches and `combine_buffer`.
        heap_budget: The most bytes for the heap, within which `max_tokens` may take more rounds.
            None is 2 GiB between nodes, and no limit on one node or with `mask_silent_ranks`.
        count_traffic: Whether to keep the counts of `traffic`, which slows every call.
        mask_silent_ranks: Whether calls go on without a rank that has timed out, and without its
            experts. `masked_ranks` tells which those are.
        placement: For each slot, the expert that it holds, or -1. Slots then sit on ranks as
            experts otherwise do, and a batch has rows for each local slot. An expert in several
            slots has its tokens split among them.

    Attributes:
        transport: The name of the transport in use.
        device: Where all tensors must be.
        local_experts: The range of expert ids that this rank holds; with a placement, of slots.
        placement: The table in use, as a tuple, or None.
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
        timeout: float = TIMEOUT,
        num_sms: int | None = None,
        transport: TransportName = "auto",
        ranks_per_node: int | None = None,
        zero_copy_rows: int = 0,
        heap_budget: int | None = None,
        count_traffic: bool = False,
        mask_silent_ranks: bool = False,
        placement: Sequence[int] | Tensor | None = None,
    ) -> None:
        ranks, self.device = Group(group, validate.timeout(timeout)), validate.device(device)
        remedy = "Create the dispatcher before the capture begins."
        refuse_in_capture(self.device, "Dispatcher()", remedy)
        config = validate.config(ranks, num_experts, hidden, top_k, max_tokens, dtype)
        self._group, self._experts = ranks, config.experts
        self._placed: placements.Placed | None = None
        self._all_placed = WeakSet[placements.Placed]()  # Those of `with_placement` too.
        self._replicated = False  # Whether experts may have several slots.
        table = None if placement is None else placements.checked(placement, num_experts)
        config = replace(config, experts=len(table or ()) or config.experts)
        checks.choice("transport", transport, get_args(TransportName))
        checks.choice("count_traffic", count_traffic, (False, True))
        checks.choice("mask_silent_ranks", mask_silent_ranks, (False, True))
        settings = opening.Settings(
            None if num_sms is None else checks.integer("num_sms", num_sms, 1),
            transport,
            None if ranks_per_node is None else checks.integer("ranks_per_node", ranks_per_node, 1),
            checks.integer("zero_copy_rows", zero_copy_rows, 0, MAX_ROWS),
            count_traffic,
            mask_silent_ranks,
            None if heap_budget is None else checks.integer("heap_budget", heap_budget, 1),
            placement=table,
        )
        engine = self._engine = self._owner = opening.open_engine(
            ranks, config, self.device, settings
        )
        self._operators, self.transport = ops.register(engine), engine.transport_name
        self.heap_bytes, self.nodes = engine.transport.heap_bytes, engine.nodes
        self.local_experts = range(*map(config.first_expert, (config.rank, config.rank + 1)))

        if table is not None:
            engine.context.status.unused_experts = config.experts - self._experts
            self._placed = placements.Placed(engine, table)
            self._all_placed.add(self._placed)
            self._replicated = placements.has_replicas(self._placed.replicas)

    @property
    def placement(self) -> tuple[int, ...] | None:
        return None if self._placed is None else self._placed.table

    def set_placement(self, placement: Sequence[int] | Tensor) -> None:
        """Replaces the placement with one of as many slots, in captured graphs too.

        Every rank calls it, between steps. Moving the experts' weights is up to the caller.
        """
        placed, table = self._agreed(placement)
        placed.write(self._engine, table)

    def with_placement(self, placement: Sequence[int] | Tensor) -> "Dispatcher":
        """This dispatcher with a placement of its own, as for another layer. Every rank calls it.

        The two share all else, as after `with_max_tokens`.
        """
        other, (_, table) = copy.copy(self), self._agreed(placement)
        other._placed = placements.Placed(self._engine, table)
        self._all_placed.add(other._placed)
        return other

    def _agreed(
        self, placement: Sequence[int] | Tensor
    ) -> tuple[placements.Placed, tuple[int, ...]]:
        """Returns the present placement, and the table of a new one that all ranks have given."""
        if self._placed is None:
            raise MoECommError("this dispatcher has no slots. Create it with a placement.")
        refuse_in_capture(self.device, "a change of placement", "Make it between replays.")
        table = placements.checked(placement, self._experts, len(self._placed.table))
        if not self.masked_ranks():  # Those would not answer.
            validate.agree(self._group, {"placement": table})
        return self._placed, table

    def _dispatch_args(
        self, x: Tokens, topk_idx: Tensor | None, topk_weights: Tensor | None,
        layout: Layout = "expert", align: int = 1, capacity: int | None = None,
        fp8: bool | FP8Options = False, plan: Plan | None = None, out: Tokens | None = None,
        zero_copy: bool = False, first_row: int = 0, quant: QuantFormat | None = None,
        global_scale: Tensor | None = None,
    ) -> DispatchArgs:  # fmt: skip
        """Checks a dispatch that needs no operator, and applies any placement."""
        zero_fill, reports_faults = (
            torch.is_grad_enabled(),
            not self._replicated or plan is not None,
        )
        spec = cached_spec(
            layout, align, fp8, quant, zero_copy, first_row, zero_fill, reports_faults, True
        )
        engine, check = self._engine, self._engine.dispatch_args
        if self._placed is None or plan is not None:
            args = check(spec, x, topk_idx, topk_weights, capacity, plan, out, global_scale)
        else:
            self._placed.follow_masks(engine)
            args = placements.placed(
                engine,
                self._placed.replicas,
                lambda ids: check(spec, x, ids, topk_weights, capacity, None, out, global_scale),
                topk_idx,
            )
        if args.zero_fill:
            _report_zeroing()
        return args

    def with_max_tokens(self, max_tokens: int) -> "Dispatcher":
        """This dispatcher, for calls in which no rank has more than `max_tokens` tokens.

        One that is sized for prefill then decodes as if it were sized for that. The two share
        their heap, placement, order of calls, errors and statistics, and closing either closes
        both. A plan goes back to the one that made it. No other rank takes part.
        """
        max_tokens = checks.integer("max_tokens", max_tokens, 1, self._engine.config.max_tokens)
        other = copy.copy(self)
        other._engine = opening.with_max_tokens(self._engine, max_tokens)
        other._operators = ops.register(other._engine)
        return other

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
        zero_copy: bool = False,
        first_row: int = 0,
        quant: QuantFormat | None = None,
        global_scale: Tensor | None = None,
    ) -> Batch:
        """Sends each token to its experts, and returns the rows for this rank's.

        Without `out` and `zero_copy`, it is differentiable in `x` and `topk_weights`, and can be
        compiled.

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
            zero_copy: In the rank layout, whether owners write their rows straight into this
                rank's `zero_copy_rows`, of which `tokens` is then a view. Source rank r's rows
                start at `r * max_tokens`. The view is valid until this rank calls `combine` with
                its plan, or dispatches into those rows again.
            first_row: Where in `zero_copy_rows` that batch begins, the same on every rank.
            quant: The format to cast to on the way, in place of `fp8`.
            global_scale: For NVFP4, one float32 on the device, by which tokens are multiplied
                first. It must be the same on every rank. Without it, it is 1.
        """
        plain = out is None and zero_copy is False and first_row == 0
        if plain and ops.needs_op(x, topk_weights, plan):
            replicas = self._placed.replicas if self._placed is not None and plan is None else None
            if self._placed is not None and not torch.compiler.is_compiling():
                self._placed.follow_masks(self._engine)
            spec = checked_spec(
                layout,
                align,
                fp8,
                quant,
                zero_fill=torch.is_grad_enabled(),
                reports_faults=replicas is None or not self._replicated,
            )
            return self._operators.dispatch(
                spec, x, topk_idx, topk_weights, capacity, plan, global_scale, replicas
            )
        args = self._dispatch_args(
            x, topk_idx, topk_weights, layout, align, capacity, fp8, plan, out, zero_copy,
            first_row, quant, global_scale,
        )  # fmt: skip
        return self._engine.dispatch(args)

    def dispatch_send(
        self,
        x: Tokens,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        **options: Unpack[DispatchOptions],
    ) -> Pending[Batch]:
        """The sending half of `dispatch`; `wait()` is the other. No SM is held in between."""
        return self._engine.dispatch_send(self._dispatch_args(x, topk_idx, topk_weights, **options))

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
        check = partial(self._dispatch_args, x, topk_idx, topk_weights, **options)
        inputs = [x, topk_idx, topk_weights, *options.values()]
        return self._engine.dispatch_async(check, inputs, after)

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
        if out is None and zero_copy is False and ops.needs_op(y, None, plan):
            return self._operators.combine(y, plan, fp8)
        return self._engine.combine(self._engine.combine_args(y, plan, fp8, zero_copy, out))

    def combine_send(
        self, y: Tensor, plan: Plan, **options: Unpack[CombineOptions]
    ) -> Pending[Tensor]:
        """The sending half of `combine`; `wait()` is the other. No SM is held in between."""
        return self._engine.combine_send(self._engine.combine_args(y, plan, **options))

    def combine_async(
        self,
        y: Tensor,
        plan: Plan,
        *,
        after: torch.cuda.Event | None = None,
        **options: Unpack[CombineOptions],
    ) -> Pending[Tensor]:
        """`combine` on the communication stream, after the event or else the current stream."""
        return self._engine.combine_async(
            partial(self._engine.combine_args, y, plan, **options),
            [y, plan, *options.values()],
            after,
        )

    def combine_buffer(self, plan: Plan, *, first_row: int = 0) -> Tensor:
        """The tensor that experts fill for `combine(..., zero_copy=True)`.

        Call it before each filling: it makes the current stream wait until other ranks have read
        the earlier contents. Micro-batches in flight together take different `first_row`s of the
        dispatcher's `zero_copy_rows`. After a zero-copy dispatch it follows the batch there.
        """
        engine = self._engine
        return zero_copy_buffers.combine_buffer(
            engine.family.scheduler, engine.ready(), plan, first_row
        )

    def stats(self, *, reset: bool = False) -> Stats:
        """A copy of the running totals, made with no host sync. `reset` then zeroes them."""
        waited = self._engine.ready().waited_ns
        totals = self._engine.context.rows_seen, *(() if waited is None else waited)
        with self._engine.in_order():
            rows, *waits = (total.clone() for total in totals)
            for total in totals if reset else ():
                total.zero_()
        return Stats(rows, *waits) if waits else Stats(rows, None, None)

    def traffic(self, *, reset: bool = False) -> Traffic:
        """Waits for the GPU, and returns what this rank has moved over each kind of link."""
        refuse_in_capture(self.device, "traffic()", "Call it after the replay.")
        if (meter := self._engine.ready().meter) is None:
            raise MoECommError(
                "this dispatcher does not count its traffic. Create it with count_traffic=True "
                "and transport='nvshmem'."
            )
        with self._engine.in_order():
            return meter.read(reset)

    def masked_ranks(self) -> tuple[int, ...]:
        """The ranks that calls go on without. It does not wait for the GPU; `check` does."""
        self._follow_masks()
        return tuple(self._engine.context.status.silent())

    def _follow_masks(self) -> None:
        for placed in self._all_placed:
            placed.follow_masks(self._engine)

    def mask(self, *ranks: int) -> None:
        """Goes on without these ranks from the next call, and spares it their timeout.

        It needs `mask_silent_ranks`, and acts on this rank alone, so call it on all that go on.
        """
        masks.mask(self._engine, ranks)
        self._follow_masks()

    def unmask(self) -> tuple[int, ...]:
        """Takes back ranks that had only stalled, and returns those that stay masked.

        Every rank that lives calls it, between steps. Any that does not within `timeout` is masked.
        """
        masks.unmask(self._engine, self._group)
        return self.masked_ranks()

    def check(self) -> None:
        """Waits for the GPU, and raises any error that it has recorded."""
        self._engine.faults.check()
        self._follow_masks()

    def close(self) -> None:
        """Waits for the GPU, gives up the heap, and raises any error that has not been raised.

        It involves no other rank, and may be called again. On one host, the heap's memory goes back
        to CUDA once every rank has closed, and has dropped its zero-copy views.
        """
        opening.close(self._owner)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        opening.close(self._owner, error)
