"""Runs a pass's transfers on the communication stream, beside its GEMMs on the caller's.

The engine still runs the dispatch and the combine, and a pipeline stands in for their `Player`.
Their messages are those of a pass without waves, so each rank has a schedule of its own.

PyTorch's allocator knows only the caller's stream. So nothing may be freed between the first pull
and the start of the last call, and what that stream uses must be held until `join`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from moe_comm.formats.config import ceil_div
from moe_comm.formats.plan_buffer import PlanView
from moe_comm.formats.waves import CUT_WORDS
from moe_comm.plan import Batch
from moe_comm.runtime.args import CallArgs
from moe_comm.runtime.combine import CombineStages
from moe_comm.runtime.combine_args import CombineArgs
from moe_comm.runtime.dispatch import DispatchStages
from moe_comm.runtime.dispatch_args import DispatchArgs
from moe_comm.runtime.engine import Engine
from moe_comm.runtime.experts.schedule import Schedule
from moe_comm.runtime.experts.stages import ExpertArgs
from moe_comm.runtime.experts.waves import PullStages, PushStages, pull_args, push_args, select_part
from moe_comm.runtime.launch_plan import Player, StagesOf
from moe_comm.runtime.opening import on_sms
from moe_comm.runtime.side_stream import SideStream
from moe_comm.utils.device import DeviceLimits

_TILE_COLUMNS = 256


class Pipeline:
    """A context manager, which joins the two streams at its end.

    Args:
        choose: Gives the schedule, once the batch's size is known. With None there are no waves.
        prepare: Makes the experts' arguments for a batch that has yet to arrive.
        stages: Those of `ExpertStages` that make a wave.
        widest: The columns of the largest of their GEMMs.

    Attributes:
        experts: From `prepare`, if there are waves.
    """

    def __init__(
        self,
        engine: Engine,
        choose: Callable[[PlanView], Schedule | None],
        prepare: Callable[[Batch, Schedule], ExpertArgs],
        stages: tuple[str, ...],
        widest: int,
    ) -> None:
        self._engine, self._choose, self._prepare = engine, choose, prepare
        self._stages, self._tiles_across = stages, ceil_div(widest, _TILE_COLUMNS)
        self._side = SideStream(engine.in_order())
        self.experts: ExpertArgs | None = None
        self._no_memory: torch.OutOfMemoryError | None = None
        self._waiting: list[
            tuple[int, int, Any]
        ] = []  # A wave's part and number, and its rows' event.
        self._done: list[Any] = []  # An event for each wave that has been launched.
        self._held: list[CallArgs] = []
        self._gemms_after = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._engine.in_order():  # A later call on another stream must follow both.
            self._side.join()

    def dispatch(self, args: DispatchArgs) -> Batch:
        """Runs the pass's first dispatch. If there are waves, it launches all of them."""
        batch = self._engine.dispatch(args, self._receive)
        if self._no_memory is not None:  # Raised only now, so that the ranks stay in step.
            raise self._no_memory
        return batch

    def dispatch_again(self, args: DispatchArgs) -> Callable[[], Batch]:
        """Runs another dispatch beside the GEMMs. The function that it returns waits for that."""
        self._held.append(args)
        self._follow(0)
        batch = self._engine.dispatch(args, partial(self._transfer, DispatchStages))
        arrived = self._side.mark(True)

        def wait() -> Batch:
            self._side.wait(arrived, False)
            return batch

        return wait

    def combine(self, args: CombineArgs) -> Tensor:
        """Combines the waves' results. The sums are ready once the streams are joined."""
        self._held.append(args)
        return self._engine.combine(args, self._send)

    def combine_whole(self, args: CombineArgs) -> Tensor:
        """The same for results that wait for the last wave."""
        self._held.append(args)
        self._follow(len(self._done) - 1)
        return self._engine.combine(args, partial(self._transfer, CombineStages))

    def release_batch(self) -> None:
        """Call it after the last call, so that the first dispatch's rows can be freed."""
        self._pulls.out = None

    def before_gemm(self) -> None:
        """Call it for each GEMM after the last wave. One that has the whole GPU first joins."""
        assert self.experts is not None
        self._gemms_after += 1
        if self._gemms_after > self._schedule.beside:
            self._side.join()
        self.experts.reserve(self._schedule.sms * self._side.forked)

    def _begin(self, args: DispatchArgs) -> None:
        """Allocates all that the waves need."""
        if (schedule := self._choose(args)) is None:
            return
        blocks = max(DeviceLimits.of(self._engine.device).sms - schedule.sms, 1)
        try:
            experts = self._prepare(args.batch(), schedule)
            self._pulls = pull_args(args, schedule, experts.cuts, self._tiles_across, blocks)
            self._limited = on_sms(self._engine, schedule.sms)
        except torch.OutOfMemoryError as error:
            self._no_memory = error
        else:
            self.experts, self._schedule = experts, schedule

    def _transfer(self, kind: StagesOf, _: object, stages: tuple[str, ...], args: Any) -> None:
        """Plays stages beside the GEMMs, or on the whole GPU while the streams are joined."""
        if not self._side.forked:
            return self._engine.player(kind, args)(stages, args)
        play = self._limited.player(kind, args)
        with self._side:
            play(stages, args)

    def _receive(self, play: Player, stages: tuple[str, ...], args: DispatchArgs) -> None:
        if "pull" in stages and not args.round:
            self._begin(args)
        if self.experts is None:
            return play(stages, args)
        transfer, by_round = partial(self._transfer, DispatchStages, play), self._schedule.by_round
        last = args.round == args.rounds - 1
        if "pull" not in stages or not (by_round or last):
            return transfer(stages, args)
        transfer(stages[: stages.index("place")], args)
        pulls, receive = self._pulls, partial(self._transfer, PullStages, play)
        part = select_part(pulls, self._schedule, args.round)
        sorts = ("sort_pulls",) * bool(part.pulled) + ("sort_pushes",) * bool(part.pushed)
        receive(("place", "cut", *sorts), pulls)
        for pulls.wave in range(len(part.pulled)):
            receive(("pull",), pulls)
            self._arrived(pulls.part, range(pulls.wave, pulls.wave + 1), False)
        pulls.wave = len(part.pulled)
        if part.pulled:
            receive(("pull",), pulls)
        else:
            transfer(("pull",), args)
        self._arrived(pulls.part, range(len(part.pulled), part.waves), last)

    def _arrived(self, part: int, waves: range, last: bool) -> None:
        """Launches the waves that the latest pull has completed.

        One that has the whole GPU would leave a transfer no SMs, and so waits for the `last` pull.
        """
        side, schedule, experts = self._side, self._schedule, self.experts
        assert experts is not None
        latest = side.mark(True) if side.forked else None
        if not side.forked:  # The first pull had the whole GPU.
            side.fork()
        self._waiting += ((part, wave, latest) for wave in waves)
        while self._waiting and (last or len(self._done) not in schedule.alone):
            (part, wave, arrived), alone = self._waiting.pop(0), len(self._done) in schedule.alone
            side.wait(latest if alone else arrived, False)
            experts.reserve(0 if alone else schedule.sms)
            experts.part, experts.first_cut = part, part * CUT_WORDS + wave
            experts.play(*self._stages)
            self._done.append(side.mark(False))

    def _follow(self, wave: int) -> None:
        """Has the transfers wait for a wave, and for those that have the whole GPU."""
        if self._side.forked:
            self._side.wait(self._done[max(wave, *self._schedule.alone[-1:], 0)], True)

    def _send(self, play: Player, stages: tuple[str, ...], args: CombineArgs) -> None:
        transfer, schedule = partial(self._transfer, CombineStages, play), self._schedule
        if "push" not in stages:
            return transfer(stages, args)
        number, at = args.round * schedule.by_round, stages.index("push")
        part, pushes = schedule.parts[number], push_args(args, self._pulls, number)
        first = sum(earlier.waves for earlier in schedule.parts[:number]) + len(part.pulled)
        for wave in range(len(part.pushed) + 1):
            if first + wave == len(self._done) - 1 and not schedule.beside:
                self._side.join()  # No GEMM is left, so the rest may have the whole GPU.
            self._follow(first + wave)
            if at and not wave:
                transfer(stages[:at], args)
            if part.pushed:
                pushes.wave = wave
                self._transfer(PushStages, play, ("push",), pushes)
        transfer(stages[at + bool(part.pushed) :], args)
