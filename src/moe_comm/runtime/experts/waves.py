"""The stages that cut a round into waves, and that pull and push one wave."""

import copy
from typing import Any, ClassVar

import torch
from torch import Tensor

from moe_comm.formats.config import ceil_div
from moe_comm.formats.maps import RecvMaps
from moe_comm.formats.plan_buffer import PlanView
from moe_comm.formats.rows import Span
from moe_comm.formats.waves import CUT_WORDS, MOST_CUTS, SORTED_TOGETHER, Cuts, RoundOrder
from moe_comm.runtime.all_to_all import constant
from moe_comm.runtime.args import CallArgs
from moe_comm.runtime.combine import CombineStages
from moe_comm.runtime.combine_args import CombineArgs
from moe_comm.runtime.dispatch import DispatchStages
from moe_comm.runtime.dispatch_args import DispatchArgs
from moe_comm.runtime.experts.schedule import Schedule
from moe_comm.runtime.launch_plan import Stages
from moe_comm.transports.base import Transport
from moe_comm.utils.device import allocator

_WAVES = MOST_CUTS + 1


def _in_waves(args: CallArgs, by_round: bool, tensors: dict[str, Any], **numbers: int) -> Any:
    """A copy of a call's arguments that has these too."""
    other = object.__new__(type(args))
    own = {"by_round": by_round, "NUMBERS": (*args.NUMBERS, *numbers)}
    other.__dict__ = vars(args) | tensors | numbers | own | {"key": ("waves", by_round, *args.key)}
    return other


def pull_args(
    args: DispatchArgs, schedule: Schedule, at_hand: int | None, tiles_across: int, blocks: int
) -> Any:
    """The arguments of `PullStages`, for a dispatch whose sizes are known. See `Cuts`."""
    config, device = args.context.config, args.context.device
    empty, words, cuts = allocator(device), _sorted_words(args), len(schedule.parts) * CUT_WORDS

    def new(size: int) -> Tensor:
        return empty((size,), (1,), torch.int32)

    tensors = {
        "shares": constant(schedule.shares or (0,), device),
        "cuts": new(cuts),
        "edges": new(cuts),
        "round_counts": new(2 * config.ranks * config.local_experts),
        # The maps in the order of their waves. Those for pushes stay until the combine.
        "by_first": (by_first := new(words)),
        "by_last": by_first,
        "each_by_last": [new(words) if part.pushed else by_first for part in schedule.parts],
    }
    numbers = dict.fromkeys(("part", "wave", "first_share", "pulled", "pushed"), 0)
    numbers["at_hand"] = config.local_experts if at_hand is None else at_hand
    numbers |= {"tiles_across": tiles_across, "blocks": blocks}
    return _in_waves(args, schedule.by_round, tensors, **numbers)


def for_round(pulls: Any, schedule: Schedule, round_: int) -> Any:
    """A copy of the arguments of `PullStages`, for one round."""
    other, number = object.__new__(type(pulls)), round_ * schedule.by_round
    other.__dict__ = vars(pulls) | {"round": round_, "part": number}
    other.by_last, (other.pulled, other.pushed) = (
        pulls.each_by_last[number],
        map(len, schedule.parts[number]),
    )
    other.first_share = sum(earlier.waves - 1 for earlier in schedule.parts[:number])
    return other


def push_args(args: CombineArgs, pulls: Any, part: int) -> Any:
    """The arguments of `PushStages`."""
    return _in_waves(args, False, {"by_last": pulls.each_by_last[part]}, wave=0)


def _map_words(view: PlanView) -> int:
    return view.plan_layout.map_words(view.most_received(), _WAVES)


def _sorted_words(view: PlanView) -> int:
    """The maps, and then the scratch memory of `sort_by_wave`."""
    return _map_words(view) + ceil_div(view.most_received() + 1, SORTED_TOGETHER) * _WAVES


def _sorted_maps(view: PlanView, buffer: Tensor) -> RecvMaps:
    return view.plan_layout.recv_maps(buffer, 0, view.most_received(), _WAVES)


def _one_wave(args: Any, buffer: Tensor) -> Any:
    """Arguments with which a call's own stages move wave `args.wave`, in place of a whole round."""
    view, maps = copy.copy(args), _sorted_maps(args, buffer)
    view.recv_maps = lambda: maps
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
