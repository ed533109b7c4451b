"""Runs a pass's transfers on the communication stream, beside its GEMMs on the caller's.

The engine still runs each dispatch and combine, and a pipeline stands in for their `Player`.
Their messages are those of a pass without waves, so each rank has a schedule of its own.

PyTorch's allocator knows only the caller's stream. So a call's new tensors must not take memory
that was freed after the first pull, and what a transfer uses must be held until the streams join.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Event, Tensor

from moe_comm.formats.config import ceil_div
from moe_comm.formats.waves import CUT_WORDS, TILE_COLUMNS, Waves
from moe_comm.plan import Batch
from moe_comm.runtime.args import CallArgs
from moe_comm.runtime.combine import CombineStages
from moe_comm.runtime.combine_args import CombineArgs
from moe_comm.runtime.decode import dispatch_stages
from moe_comm.runtime.dispatch_args import DispatchArgs
from moe_comm.runtime.engine import Engine
from moe_comm.runtime.experts.schedule import Schedule
from moe_comm.runtime.experts.stages import ExpertArgs
from moe_comm.runtime.experts.waves import PullStages, PushStages, WaveMaps
from moe_comm.runtime.experts.workload import is_as_expected
from moe_comm.runtime.launch_plan import Player, StagesOf
from moe_comm.runtime.opening import on_side_stream
from moe_comm.runtime.side_stream import SideStream


class Pass(NamedTuple):
    """What a pipeline needs to know of the experts.

    Attributes:
        choose: Gives the schedule for a known or expected size. With None there are no waves.
        prepare: Makes the experts' arguments for a batch that has yet to arrive.
        stages: Those of `ExpertStages` that make a wave.
        narrowest: The fewest columns of any of their GEMMs. That one's tiles take the longest.
        at_hand: If replicas arrive after the batch, the number of experts that come before them.
    """

    choose: Callable[[DispatchArgs], Schedule | None]
    prepare: Callable[[DispatchArgs, Waves], ExpertArgs]
    stages: tuple[str, ...]
    narrowest: int
    at_hand: int | None = None


class _Wave(NamedTuple):
    pulls: Any  # The arguments of `PullStages` for its part.
    number: int  # Within that.
    arrived: Event | None


class Pipeline:
    """A context manager, which joins the two streams at its end.

    Its calls come in this order: `dispatch`; any `beside`; `finish_waves`; then all others.
    """

    def __init__(self, engine: Engine, experts: Pass) -> None:
        self._engine, self._pass, self._side = engine, experts, SideStream(engine.in_order())
        self._schedule: Schedule | None = None
        self._experts: ExpertArgs | None = None
        self._no_memory: torch.OutOfMemoryError | None = None
        self._waiting = deque[_Wave]()
        self._done: list[Event | None] = []  # For each wave that has been launched.
        self._awaited: Event | None = None  # By the last of those.
        self._held: list[CallArgs] = []
        self._gemms_after, self._foreseen = 0, False

    @property
    def has_waves(self) -> bool:
        """Known after `dispatch`. Without any, the caller goes on without the pipeline."""
        return self._schedule is not None

    @property
    def schedule(self) -> Schedule:
        assert self._schedule is not None
        return self._schedule

    @property
    def experts(self) -> ExpertArgs:
        """From `Pass.prepare`."""
        assert self._experts is not None
        return self._experts

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.has_waves:
            with self._engine.in_order():  # A later call on another stream must follow both.
                self._side.join()

    def dispatch(self, args: DispatchArgs) -> Batch:
        """Runs the pass's first dispatch, and launches the waves that run beside it."""
        batch = self._engine.dispatch(args, self._receive)
        if self._no_memory is not None:  # Raised only now, so that the ranks stay in step.
            raise self._no_memory
        return batch

    def beside(self, engine: Engine, args: DispatchArgs, follows: bool = False) -> Batch:
        """Runs another dispatch beside the GEMMs. One that `follows` waits for those launched."""

        def play(_: Player, stages: tuple[str, ...], args: DispatchArgs) -> None:
            if follows and self._side.forked and not args.round:
                self._side.wait(self._side.mark(False), True)
            self._transfer(dispatch_stages, stages, args, engine)

        self._held.append(args)
        self._follow(-1)
        return engine.dispatch(args, play)

    def mark(self) -> Callable[[], None]:
        """Returns a function that has the caller's stream wait for the transfers made so far."""
        return partial(self._side.wait, self._side.mark(True), False)

    def finish_waves(self) -> None:
        """Launches the rest. The caller's stream must wait for any replicas first."""
        self._launch(len(self._waiting), self._side.mark(True))

    def combine(self, args: CombineArgs) -> Tensor:
        """Combines the waves' results. The sums are ready once the streams are joined."""
        self._held.append(args)
        return self._engine.combine(args, self._send)

    def combine_whole(self, args: CombineArgs) -> Tensor:
        """The same for results that wait for the last wave."""
        self._held.append(args)
        self._follow(len(self._done) - 1)
        return self._engine.combine(args, lambda _, *call: self._transfer(CombineStages, *call))

    def before_gemm(self) -> None:
        """Call it for each GEMM after the last wave. One that has the whole GPU first joins."""
        self._gemms_after += 1
        if self._gemms_after > self.schedule.beside:
            self._side.join()
        self.experts.reserve(self.schedule.sms * self._side.forked)

    def _transfer(
        self, kind: StagesOf, stages: tuple[str, ...], args: Any, engine: Engine | None = None
    ) -> None:
        """Plays stages beside the GEMMs, or on the whole GPU while the streams are joined."""
        engine = engine or self._engine
        if self._side.forked:
            engine = on_side_stream(engine, self.schedule.sms)
        engine.player(kind, args)(stages, args)

    def _choose(self, args: DispatchArgs) -> None:
        schedule, at_hand = self._pass.choose(args), self._pass.at_hand
        self._schedule, tiles = None, ceil_div(self._pass.narrowest, TILE_COLUMNS)
        try:
            if schedule is not None:
                self._maps, self._schedule = WaveMaps(args, schedule, at_hand, tiles), schedule
        except torch.OutOfMemoryError as error:
            self._no_memory = error

    def _receive(self, play: Player, stages: tuple[str, ...], args: DispatchArgs) -> None:
        if args.syncs:
            play(stages, args)
            if "count" in stages or "notify" in stages:
                # The GPU is idle after the host's wait for the counts, so this goes before it.
                self._choose(args)
                self._foreseen = True
            return
        if "pull" in stages and not args.round and not (self._foreseen and is_as_expected(args)):
            self._choose(args)
        if not self.has_waves:
            return play(stages, args)
        last = args.round == args.rounds - 1
        if "pull" not in stages or not (self.schedule.by_round or last):
            return self._transfer(dispatch_stages, stages, args)
        if sending := stages[: stages.index("place")]:
            self._transfer(dispatch_stages, sending, args)
        pulls = self._maps.extend(args)
        if not pulls.pulled:
            self._transfer(PullStages, ("place", "cut", "pull_all"), pulls)
        for wave in range(pulls.pulled + 1):
            pulls.wave = wave
            if pulls.pulled:
                first = () if wave else ("place", "cut", "sort_pulls")
                self._transfer(PullStages, (*first, "pull"), pulls)
            arrived = self._side.mark(True) if self._side.forked else None
            if not self._side.forked:  # The first pull has the whole GPU.
                self._side.fork()
            self._launch_early(args)  # Each wave is queued after the pull that runs beside it.
            stop = wave + 1 + pulls.pushed * (wave == pulls.pulled)
            self._waiting += (_Wave(pulls, number, arrived) for number in range(wave, stop))
        self._launch_early(args)

    def _launch_early(self, args: DispatchArgs) -> None:
        """Launches the waves that need not wait for the end of the dispatch."""
        if self._waiting and self._experts is None and self._no_memory is None:
            try:
                self._experts = self._pass.prepare(args, self._maps.waves)
            except torch.OutOfMemoryError as error:
                self._no_memory = error
        while self._waiting and self._no_memory is None:
            pulls, number, _ = self._waiting[0]
            has_replicas = self._pass.at_hand is not None and number >= pulls.pulled
            if has_replicas or len(self._done) in self.schedule.alone:
                return
            self._launch(1, None)

    def _launch(self, count: int, all_arrived: Event | None) -> None:
        """A wave that has the whole GPU would leave a transfer no SMs, and so waits for all."""
        side, experts, schedule = self._side, self.experts, self.schedule
        for _ in range(count):
            pulls, number, arrived = self._waiting.popleft()
            alone = len(self._done) in schedule.alone
            if (needed := all_arrived if alone else arrived) is not self._awaited:
                side.wait(needed, False)
                self._awaited = needed
            if pulls.pushed and number == pulls.pulled:
                self._engine.player(PullStages, pulls)(("sort_pushes",), pulls)
            experts.reserve(0 if alone else schedule.sms)
            experts.part, experts.first_cut = pulls.part, pulls.part * CUT_WORDS + number
            experts.play(*self._pass.stages)
            self._done.append(side.mark(False) if number >= pulls.pulled or alone else None)

    def _follow(self, wave: int) -> None:
        """Has the transfers wait for a wave, and for those launched that have the whole GPU."""
        alone = self.schedule.alone
        if (end := min(alone.stop, len(self._done))) > alone.start:
            wave = max(wave, end - 1)
        if self._side.forked and wave >= 0:
            self._side.wait(self._done[wave], True)

    def _send(self, _: Player, stages: tuple[str, ...], args: CombineArgs) -> None:
        if "push" not in stages:
            return self._transfer(CombineStages, stages, args)
        schedule, at = self.schedule, stages.index("push")
        number = args.round * schedule.by_round
        part, pushes = schedule.parts[number], self._maps.extend(args)
        first = sum(earlier.waves for earlier in schedule.parts[:number]) + len(part.pulled)
        for pushes.wave in range(len(part.pushed) + 1):
            if first + pushes.wave == len(self._done) - 1 and not schedule.beside:
                self._side.join()  # No GEMM is left, so the rest may have the whole GPU.
            self._follow(first + pushes.wave)
            if at and not pushes.wave:
                self._transfer(CombineStages, stages[:at], args)
            if part.pushed:
                self._transfer(PushStages, ("push",), pushes)
        self._transfer(CombineStages, stages[at + bool(part.pushed) :], args)
