"""Decode calls on one node: the same stages, fused into fewer launches.

A rank chooses for itself, from its own call. Its peers may run the staged kernels.
"""

from typing import ClassVar

from moe_comm.runtime.combine import CombineStages
from moe_comm.runtime.combine_args import CombineArgs
from moe_comm.runtime.dispatch import DispatchStages
from moe_comm.runtime.dispatch_args import DispatchArgs
from moe_comm.transports.base import Transport
from moe_comm.transports.nvshmem.decode import DecodeKernels, can_add, can_copy
from moe_comm.transports.nvshmem.intranode import IntranodeTransport, Signalled
from moe_comm.transports.nvshmem.signals import Step


def _kernels(transport: Transport) -> DecodeKernels | None:
    return transport.decode if isinstance(transport, IntranodeTransport) else None


def _step(transfer: object, signal: bool) -> Step:
    assert isinstance(transfer, Signalled)
    return transfer.step(signal, True)


class DecodeDispatch(DispatchStages):
    """Two launches: one routes and packs, and one signals, waits, places and pulls."""

    RANGES: ClassVar = {
        **{"barrier": (), "route": ("route", "pack"), "send": ("send",), "zero_gaps": ()},
        **{"wait": ("wait", "place", "pull"), "send_and_wait": ("send", "wait", "place", "pull")},
    }

    def __init__(self, transport: Transport, args: DispatchArgs, kernels: DecodeKernels) -> None:
        super().__init__(transport, args)
        self._kernels = kernels

    def route(self) -> None:
        args, context, transfer = self.args, self.context, self._transfer()
        routing = args.ids, args.weights, transfer.block, args.send_maps(), context.status.words
        dst, first_row = transfer.outbox, None
        if self._pushes:
            dst, first_row = self._peers_batches(), context.config.rank * args.pitch
        rows = args.rows_given(), dst, args.wire.cast, first_row
        context.kernels.route_and_pack(*routing, *rows, context.config, context.limits)

    def _receive(self, signal: bool) -> None:
        args, transfer = self.args, self._transfer()
        rows = None if self._pushes else (transfer.outbox, args.rows_received())
        plan = args.recv_maps(), args.meta(), args.batch_layout()
        self._kernels.receive(_step(transfer, signal), *plan, rows, args.num_tokens)

    def wait(self) -> None:
        self._receive(False)

    def send_and_wait(self) -> None:
        self._receive(True)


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

    def _collect(self, signal: bool, wait: bool) -> None:
        args, transfer = self.args, self._transfer
        assert isinstance(transfer, Signalled)
        if not (wait or self._in_place):
            return self._transfer.send()
        rows, terms = self._arrived(self._transfer, by_rank=True)
        sums = rows, args.out, self._fan, terms
        self._kernels.collect(transfer.step(signal, wait), *sums, args.recv_maps(), args.first_row)

    def send(self) -> None:
        self._collect(True, False)

    def wait(self) -> None:
        self._collect(False, True)

    def send_and_wait(self) -> None:
        self._collect(True, True)


def dispatch_stages(transport: Transport, args: DispatchArgs) -> DispatchStages:
    kernels = _kernels(transport)
    small = args.routed and args.fixed and not args.large
    if kernels and small and (args.extent is not None or can_copy(args.rows_received())):
        return DecodeDispatch(transport, args, kernels)
    return DispatchStages(transport, args)


def combine_stages(transport: Transport, args: CombineArgs) -> CombineStages:
    kernels, plain = (
        _kernels(transport),
        not (args.fp8 or args.mode.per_token) and args.bias is None,
    )
    if kernels and args.small and plain and can_add(args.y) and can_add(args.out):
        return DecodeCombine(transport, args, kernels)
    return CombineStages(transport, args)
