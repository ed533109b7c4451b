"""The stages that cut a round into waves, and that pull and push one wave."""

import copy
from itertools import accumulate
from typing import Any, ClassVar

import torch
from torch import Tensor

from moe_comm.formats.config import ceil_div
from moe_comm.formats.maps import RecvMaps
from moe_comm.formats.plan_buffer import PlanView
from moe_comm.formats.rows import Span
from moe_comm.formats.waves import CUT_WORDS, MOST_CUTS, SORTED_TOGETHER, Cuts, RoundOrder, Waves
from moe_comm.runtime.all_to_all import constant
from moe_comm.runtime.args import CallArgs
from moe_comm.runtime.combine import CombineStages
from moe_comm.runtime.dispatch import DispatchStages
from moe_comm.runtime.dispatch_args import DispatchArgs
from moe_comm.runtime.experts.schedule import Schedule
from moe_comm.runtime.launch_plan import Stages
from moe_comm.transports.base import Transport
from moe_comm.utils.device import DeviceLimits, allocator

_WAVES = MOST_CUTS + 1
_NUMBERS = "part", "wave", "first_share", *Cuts._fields[1:]


def _most_received(view: PlanView) -> int:
    return view.plan_layout.config.ranks * view.plan_layout.config.round_size


def _map_words(view: PlanView) -> int:
    return view.plan_layout.map_words(_most_received(view), _WAVES)


def _sorted_words(view: PlanView) -> int:
    """The maps, and then the scratch memory of `sort_by_wave`."""
    return _map_words(view) + ceil_div(_most_received(view) + 1, SORTED_TOGETHER) * _WAVES


def _sorted_maps(view: PlanView, buffer: Tensor) -> RecvMaps:
    return view.plan_layout.recv_maps(buffer, 0, _most_received(view), _WAVES)


class WaveMaps:
    """The cuts of a pass, and its tokens' maps in the order of their waves.

    Their sizes are known before the batch's are. `at_hand` and `tiles_across` are as in `Cuts`.
    """

    def __init__(
        self, args: DispatchArgs, schedule: Schedule, at_hand: int | None, tiles_across: int
    ) -> None:
        config, device, parts = args.context.config, args.context.device, schedule.parts
        empty, words = allocator(device), _sorted_words(args)

        def new(size: int) -> Tensor:
            return empty((size,), (1,), torch.int32)

        self.waves = Waves(schedule.by_round, new(len(parts) * CUT_WORDS))
        shared = {
            **self.waves._asdict(),
            "shares": constant(schedule.shares or (0,), device),
            "edges": new(len(parts) * CUT_WORDS),
            "round_counts": new(2 * config.ranks * config.local_experts),
            "by_first": (
                by_first := new(words)
            ),  # Each round's pulls end before the next is sorted.
            "at_hand": config.local_experts if at_hand is None else at_hand,
            "tiles_across": tiles_across,
            "blocks": max(DeviceLimits.of(device).sms - schedule.sms, 1),
        }
        firsts = accumulate((part.waves - 1 for part in parts), initial=0)
        self._parts = [
            shared
            | {"part": number, "first_share": first, "pulled": len(pulled), "pushed": len(pushed)}
            | {"by_last": new(words) if pushed else by_first}
            for number, ((pulled, pushed), first) in enumerate(zip(parts, firsts, strict=False))
        ]

    def extend(self, args: CallArgs) -> Any:
        """The arguments of `PullStages` or `PushStages`, for a call's present round."""
        other: Any = object.__new__(type(args))
        by_round = self.waves.by_round
        other.__dict__ = vars(args) | self._parts[args.round * by_round]
        other.key, other.NUMBERS = ("waves", by_round, *args.key), args.NUMBERS + _NUMBERS
        return other


def _one_wave(args: Any, buffer: Tensor) -> Any:
    """Arguments with which a call's own stages move wave `args.wave`, in place of a whole round."""
    view, maps = copy.copy(args), _sorted_maps(args, buffer)
    view.recv_maps, view.token_rows = lambda: maps, maps.origins
    view.span = lambda: Span(args.most_received(), maps.bounds, args.wave)
    return view


class PullStages(Stages):
    """The receiving half of a dispatch's round, which is part `args.part` of the batch."""

    RANGES: ClassVar = {
        **dict.fromkeys(("place", "cut", "sort_pulls", "sort_pushes"), ("place",)),
        **dict.fromkeys(("pull", "pull_all"), ("pull",)),
    }

    def __init__(self, transport: Transport, args: Any) -> None:
        super().__init__(transport, args)
        self.names = self.names[not args.routed :]
        words = slice(args.part * CUT_WORDS, (args.part + 1) * CUT_WORDS)
        self._cuts, self._edges = args.cuts[words], args.edges[words]

    def place(self) -> None:
        args, order = self.args, None
        if args.by_round:
            ranks, experts = self.context.config.ranks, self.context.config.local_experts
            counts = args.round_counts.as_strided(
                (2, ranks, experts), (ranks * experts, experts, 1), 0
            )
            order = RoundOrder(counts, args.part_ends(True, args.part, experts))
        DispatchStages(self.transport, args).place(order)

    def cut(self) -> None:
        args, first = self.args, self.args.first_share
        shares = args.shares[first : first + args.pulled + args.pushed]
        wanted = Cuts(
            shares, args.pulled, args.pushed, args.at_hand, args.tiles_across, args.blocks
        )
        ends, written = args.group_ends(args.by_round), (self._cuts, self._edges)
        self.context.kernels.cut_waves(ends, args.part, wanted, *written, self.context.limits)

    def _sort(self, edges: Tensor, by_last: bool, buffer: Tensor) -> None:
        args, limits = self.args, self.context.limits
        written = _sorted_maps(args, buffer), buffer[_map_words(args) : _sorted_words(args)]
        self.context.kernels.sort_by_wave(
            args.recv_maps(), args.span(), edges, by_last, *written, limits
        )

    def sort_pulls(self) -> None:
        self._sort(self._edges[0 : self.args.pulled], False, self.args.by_first)

    def sort_pushes(self) -> None:
        args = self.args
        self._sort(self._edges[args.pulled : args.pulled + args.pushed], True, args.by_last)

    def pull(self) -> None:
        DispatchStages(self.transport, _one_wave(self.args, self.args.by_first)).pull()

    def pull_all(self) -> None:
        DispatchStages(self.transport, self.args).pull()


class PushStages(Stages):
    RANGES: ClassVar = {"push": ("push",)}

    def push(self) -> None:
        CombineStages(self.transport, _one_wave(self.args, self.args.by_last)).push()
