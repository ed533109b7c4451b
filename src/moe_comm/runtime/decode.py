"""Decode calls: the same stages, fused into fewer launches.

A rank chooses for itself, from its own call. Its peers may run the staged kernels.
"""

from typing import ClassVar

from moe_comm.formats.node_message import DirectPuts
from moe_comm.formats.routing import SendRouting
from moe_comm.formats.rows import Rows, Terms
from moe_comm.runtime.combine import CombineStages
from moe_comm.runtime.combine_args import CombineArgs
from moe_comm.runtime.dispatch import DispatchStages
from moe_comm.runtime.dispatch_args import DispatchArgs
from moe_comm.runtime.launch_plan import Stages
from moe_comm.transports.base import Transport
from moe_comm.transports.nvshmem.decode import (
    Collect,
    DecodeKernels,
    DirectDecodeKernel,
    Placement,
    Push,
    can_add,
    can_copy,
    grid_for,
)
from moe_comm.transports.nvshmem.internode import InternodeTransport, Outbound
from moe_comm.transports.nvshmem.intranode import IntranodeTransport, Signalled
from moe_comm.transports.nvshmem.ll import LLKernels
from moe_comm.transports.nvshmem.signals import Step
from moe_comm.utils.launch import issue


def _step(transfer: object, signal: bool, wait: bool) -> Step:
    assert isinstance(transfer, Signalled)
    return transfer.step(signal, wait)


class _FusedDispatch(DispatchStages):
    RANGES: ClassVar = {
        **{"barrier": (), "route": ("route", "pack"), "send": ("send",), "zero_gaps": ()},
        **{"wait": ("wait", "place", "pull"), "send_and_wait": ("send", "wait", "place", "pull")},
    }

    def _route_and_pack(
        self, block: SendRouting, dst: Rows, puts: DirectPuts, first_row: int | None
    ) -> None:
        args, context = self.args, self.context
        given = args.ids, args.choices, args.weights
        routing = *given, block, args.send_maps(), puts, context.status.words
        rows = args.rows_given(), dst, args.wire.cast, args.global_scale, first_row
        context.kernels.route_and_pack(*routing, *rows, context.config, context.limits)

    def _placement(self, pushed: bool) -> Placement:
        args = self.args
        rows = None if pushed else (self._transfer().outbox, args.rows_received())
        written = args.recv_maps(), args.meta(), args.kept_meta()
        return Placement(*written, args.batch_layout(), rows, args.num_tokens, args.beside)


class DecodeDispatch(_FusedDispatch):
    """Two launches: one routes and packs, and one signals, waits, places and pulls."""

    def __init__(self, transport: Transport, args: DispatchArgs, kernels: DecodeKernels) -> None:
        super().__init__(transport, args)
        self._kernels = kernels

    def route(self) -> None:
        transfer = self._transfer()
        dst, first_row = transfer.outbox, None
        if self._pushes:
            dst, first_row = self._peers_batches(), self.context.config.rank * self.args.pitch
        self._route_and_pack(transfer.block, dst, DirectPuts(), first_row)

    def _receive(self, signal: bool, wait: bool) -> None:
        step, kernels = _step(self._transfer(), signal, wait), self._kernels
        issue(kernels.receive, kernels.receive_job(step, self._placement(self._pushes)))

    def send(self) -> None:
        self._receive(True, False)

    def wait(self) -> None:
        self._receive(False, True)

    def send_and_wait(self) -> None:
        self._receive(True, True)


class LLDispatch(DecodeDispatch):
    """A whole call routes into this rank's own memory, from where the second launch sends it."""

    RANGES: ClassVar = {
        "barrier": (),
        "send": ("route", "pack", "send"),
        "wait": ("wait", "place", "pull"),
        "send_and_wait": ("route", "pack", "send", "wait", "place", "pull"),
        "zero_gaps": (),
    }

    def __init__(
        self, transport: Transport, args: DispatchArgs, kernels: DecodeKernels, ll: LLKernels
    ) -> None:
        super().__init__(transport, args, kernels)
        self._ll = ll

    def send(self) -> None:
        self.route()
        super().send()

    def send_and_wait(self) -> None:
        transfer = self._transfer()
        self._route_and_pack(self._ll.block, transfer.outbox, DirectPuts(), None)
        job = self._kernels.receive_job(_step(transfer, True, True), self._placement(False))
        self._ll.dispatch(job, self.args.num_tokens, self._pushes)


class DirectDispatch(_FusedDispatch):
    """Three launches: one writes each rank's message, one puts and waits, and one unpacks."""

    def __init__(
        self, transport: Transport, args: DispatchArgs, kernel: DirectDecodeKernel
    ) -> None:
        super().__init__(transport, args)
        transfer = self._transfer()
        assert isinstance(transfer, Outbound)
        self._kernel, self._outbound = kernel, transfer

    def route(self) -> None:
        self._route_and_pack(*self._outbound.messages(), 0)

    def send(self) -> None:
        self._outbound.put(False)

    def wait(self) -> None:
        self._outbound.wait()
        self._kernel.unpack(self._placement(False), self.args.node_recv_maps())

    def send_and_wait(self) -> None:
        self._outbound.put(True)
        self._kernel.unpack(self._placement(False), self.args.node_recv_maps())


class DecodeCombine(CombineStages):
    """Two launches: one pushes, and one signals, waits and sums. Zero-copy has only the second."""

    RANGES: ClassVar = {
        **{"barrier": (), "push": ("push",), "send": ("send",)},
        **{"wait": ("wait", "sum"), "send_and_wait": ("send", "wait", "sum")},
    }

    def __init__(self, transport: Transport, args: CombineArgs, kernels: DecodeKernels) -> None:
        super().__init__(transport, args)
        self._kernels, self._transfer = kernels, transport.combine(self._message)

    def _push_job(self) -> Push:
        """For a zero-copy combine, it copies the rows that their owners would read."""
        args, inboxes = self.args, self._transfer.inboxes
        results, terms = self._results(maps := self._maps_to_push(inboxes))
        if self._in_place:
            results, terms = Rows(args.y, row_map=maps.rows), Terms(maps.num_valid)
            inboxes = inboxes._replace(row_map=maps.tokens if self._by_slot else maps.inbox_rows)
        where = inboxes, args.span(), args.plan_layout.fan
        slots = maps.slots if self._by_slot else None
        return self._kernels.push_job(results, *where, terms, slots, args.num_tokens)

    def push(self) -> None:
        if not self._in_place:
            issue(self._kernels.push, self._push_job())
        self._match(beside_push=not self._in_place)

    def _collect_job(self, signal: bool, wait: bool) -> Collect:
        args, step = self.args, _step(self._transfer, signal, wait)
        rows, terms = self._arrived(self._transfer, by_rank=True)
        sums = rows, args.out, self._fan, terms
        return self._kernels.collect_job(step, *sums, args.recv_maps(), args.first_row, args.beside)

    def _collect(self, signal: bool, wait: bool) -> None:
        issue(self._kernels.collect, self._collect_job(signal, wait))

    def send(self) -> None:
        self._collect(True, False)

    def wait(self) -> None:
        self._collect(False, True)

    def send_and_wait(self) -> None:
        self._collect(True, True)


class LLCombine(DecodeCombine):
    """A whole call is one launch, which pushes rows even if they could be read in place."""

    RANGES: ClassVar = {
        "barrier": (),
        "send": ("push", "send"),
        "wait": ("wait", "sum"),
        "send_and_wait": ("push", "send", "wait", "sum"),
    }

    def __init__(
        self, transport: Transport, args: CombineArgs, kernels: DecodeKernels, ll: LLKernels
    ) -> None:
        super().__init__(transport, args, kernels)
        self._ll = ll

    def send(self) -> None:
        self.push()
        super().send()

    def send_and_wait(self) -> None:
        self._match(beside_push=False)
        push, collect = self._push_job(), self._collect_job(True, True)
        grid = grid_for(self.context, collect.step, push.sum.most, 0, push.sum.row_bytes)
        self._ll.combine(push, collect, grid)


def fused_kernels(
    transport: Transport, args: DispatchArgs
) -> DecodeKernels | DirectDecodeKernel | None:
    """The decode kernels, if they can serve a dispatch."""
    small = args.routed and args.fixed and not args.large
    if not (small and isinstance(transport, IntranodeTransport | InternodeTransport)):
        return None
    if transport.decode is None:
        return None
    pushes = args.extent is not None and transport.peer_lines is not None
    return transport.decode if pushes or can_copy(args.rows_received()) else None


def dispatch_stages(transport: Transport, args: DispatchArgs) -> Stages:
    kernels = fused_kernels(transport, args)
    if isinstance(kernels, DirectDecodeKernel):
        return DirectDispatch(transport, args, kernels)
    if kernels is None:
        return DispatchStages(transport, args)
    assert isinstance(transport, IntranodeTransport)
    if args.tiny and transport.ll and can_copy(args.rows_received()):
        return LLDispatch(transport, args, kernels, transport.ll)
    return DecodeDispatch(transport, args, kernels)


def combine_stages(transport: Transport, args: CombineArgs) -> Stages:
    kernels = transport.decode if isinstance(transport, IntranodeTransport) else None
    plain = not (args.fp8 or args.mode.per_token) and args.bias is None
    if not (kernels and args.small and plain and can_add(args.y) and can_add(args.out)):
        return CombineStages(transport, args)
    assert isinstance(transport, IntranodeTransport)
    if args.tiny and transport.ll:
        return LLCombine(transport, args, kernels, transport.ll)
    return DecodeCombine(transport, args, kernels)
