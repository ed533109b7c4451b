"""Decode calls: the same stages, fused into fewer launches.

A rank chooses for itself, from its own call. Its peers may run the staged kernels.
"""

from typing import ClassVar

from moe_comm.formats.node_message import DirectPuts
from moe_comm.formats.routing import SendRouting
from moe_comm.formats.rows import Rows
from moe_comm.runtime.combine import CombineStages
from moe_comm.runtime.combine_args import CombineArgs
from moe_comm.runtime.dispatch import DispatchStages
from moe_comm.runtime.dispatch_args import DispatchArgs
from moe_comm.transports.base import Transport
from moe_comm.transports.nvshmem.decode import (
    DecodeKernels,
    DirectDecodeKernel,
    Placement,
    can_add,
    can_copy,
)
from moe_comm.transports.nvshmem.internode import InternodeTransport, Outbound
from moe_comm.transports.nvshmem.intranode import IntranodeTransport, Signalled
from moe_comm.transports.nvshmem.signals import Step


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

    def _placement(self) -> Placement:
        args = self.args
        rows = None if self._pushes else (self._transfer().outbox, args.rows_received())
        written = args.recv_maps(), args.meta(), args.kept_meta()
        return Placement(*written, args.batch_layout(), rows, args.num_tokens)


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
        self._kernels.receive(_step(self._transfer(), signal, wait), self._placement())

    def send(self) -> None:
        self._receive(True, False)

    def wait(self) -> None:
        self._receive(False, True)

    def send_and_wait(self) -> None:
        self._receive(True, True)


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
        self._kernel.unpack(self._placement(), self.args.node_recv_maps())

    def send_and_wait(self) -> None:
        self._outbound.put(True)
        self._kernel.unpack(self._placement(), self.args.node_recv_maps())


class DecodeCombine(CombineStages):
    """Two launches: one pushes, and one signals, waits and sums. Zero-copy has only the second."""

    RANGES: ClassVar = {
        **{"barrier": (), "push": ("push",), "send": ("send",)},
        **{"wait": ("wait", "sum"), "send_and_wait": ("send", "wait", "sum")},
    }

    def __init__(self, transport: Transport, args: CombineArgs, kernels: DecodeKernels) -> None:
        super().__init__(transport, args)
        self._kernels, self._transfer = kernels, transport.combine(self._message)

    def push(self) -> None:
        args, slots = self.args, self.args.recv_maps().slots if self._by_slot else None
        if not self._in_place:
            results, terms = self._results()
            where = self._transfer.inboxes, args.span(), args.plan_layout.fan
            self._kernels.push(results, *where, terms, slots, args.num_tokens)
        self._match(beside_push=not self._in_place)

    def _collect(self, signal: bool, wait: bool) -> None:
        args, step = self.args, _step(self._transfer, signal, wait)
        rows, terms = self._arrived(self._transfer, by_rank=True)
        sums = rows, args.out, self._fan, terms
        self._kernels.collect(step, *sums, args.recv_maps(), args.first_row)

    def send(self) -> None:
        self._collect(True, False)

    def wait(self) -> None:
        self._collect(False, True)

    def send_and_wait(self) -> None:
        self._collect(True, True)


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


def dispatch_stages(transport: Transport, args: DispatchArgs) -> DispatchStages:
    kernels = fused_kernels(transport, args)
    if isinstance(kernels, DirectDecodeKernel):
        return DirectDispatch(transport, args, kernels)
    return DecodeDispatch(transport, args, kernels) if kernels else DispatchStages(transport, args)


def combine_stages(transport: Transport, args: CombineArgs) -> CombineStages:
    kernels = transport.decode if isinstance(transport, IntranodeTransport) else None
    plain = not (args.fp8 or args.mode.per_token) and args.bias is None
    if kernels and args.small and plain and can_add(args.y) and can_add(args.out):
        return DecodeCombine(transport, args, kernels)
    return CombineStages(transport, args)
