"""Launch plans: the launches of a call's stages, worked out once for each set of options.

A plan is built by running the stages on symbolic arguments. Playing it reads the addresses and
sizes of a real call, and makes the launches from C++. On a CPU, Python plays it.
"""

import random
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from moe_comm.runtime.args import CallArgs
from moe_comm.transports.base import Transport
from moe_comm.utils import private_api
from moe_comm.utils.device import DeviceLimits, profiler_ranges
from moe_comm.utils.launch import Launch, leaves, map_leaves, recorded
from moe_comm.utils.symbolic import OPERATIONS, READS, Arg, Scalar, Term, evaluate, term_of

# Runs the named stages of a call, in order. Stages that the call does not have are left out.
Player = Callable[[tuple[str, ...], Any], None]


class Stages:
    """The stages of one kind of call, as methods. `names` lists those that this call has."""

    RANGES: ClassVar[dict[str, tuple[str, ...]]] = {}  # Each stage's ranges in a profile.

    def __init__(self, transport: Transport, args: Any) -> None:
        self.transport, self.context, self.args = transport, transport.context, args
        self.names = list(self.RANGES)

    def run(self, stages: tuple[str, ...], _: object) -> None:
        """A `Player` that needs no launch plan, for stages that use PyTorch operators."""
        for stage in stages:
            if stage in self.names:
                with profiler_ranges(*self.RANGES[stage]):
                    getattr(self, stage)()


StagesOf = Callable[[Transport, Any], Stages]


class _OnlyViews(TorchFunctionMode):
    """Refuses the PyTorch functions that do work, since a plan would leave that work out."""

    _ALLOWED = (
        "__get__ __getitem__ __len__ as_strided data_ptr dim storage_offset stride unflatten view"
    )

    def __torch_function__(
        self, function: Any, _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function.__name__ not in self._ALLOWED.split():
            raise TypeError(
                f"a stage called PyTorch's {function.__name__}, which a launch plan cannot hold. "
                "Launch a kernel, or call it between the stages."
            )
        return function(*args, **kwargs or {})


def _trace(stages: Stages, name: str, own: Iterable[Tensor]) -> list[Launch]:
    with recorded() as launches, _OnlyViews():
        getattr(stages, name)()
    known = {tensor.untyped_storage().data_ptr() for tensor in own}
    for value in leaves(tuple(launch.args for launch in launches)):
        if isinstance(value, Tensor) and value.untyped_storage().data_ptr() not in known:
            raise TypeError(
                f"stage {name} launches a kernel on a {value.dtype} {list(value.shape)} tensor "
                "that may not outlive the launch plan. Put it in the call's arguments, or in "
                "`Transport.tensors`."
            )
    return launches


def _resolve(args: CallArgs, value: Any) -> Any:
    if isinstance(value, Scalar):
        return evaluate(value.term, args)
    return value.resolve(args) if isinstance(value, Arg) else value


def _play_in_python(launches: list[Launch], args: CallArgs, stream: int) -> None:
    for kernel, symbols in launches:
        kernel(*map_leaves(partial(_resolve, args), symbols))


def assemble(extension: Any, launches: Iterable[tuple[Any, list[Any]]]) -> Any:
    """Returns the extension's player for lowered launches. Each distinct term gets a register."""
    registers: dict[Term, int] = {}
    reads: list[tuple[Any, ...]] = []
    operations: list[tuple[int, ...]] = []

    def register(term: Term) -> int:
        if term not in registers and isinstance(term, tuple):
            kind, left, right = term
            if kind in READS:
                reads.append((len(registers), READS.index(kind), left, right))
            else:
                sides = register(left), register(right)
                operations.append((len(registers), OPERATIONS.index(kind), *sides))
        return registers.setdefault(term, len(registers))

    steps = [
        (entry or extension.triton_entry, [register(term_of(value)) for value in values])
        for entry, values in launches
    ]
    constants = [term if isinstance(term, int) else 0 for term in registers]
    return extension.LaunchPlan(constants, reads, operations, steps).play


class LaunchPlan:
    def __init__(
        self,
        stages: Stages,
        limits: DeviceLimits,
        extension: Any,
        own: Collection[Tensor] = (),
        rank: int = 0,
        stream: int | None = None,
    ) -> None:
        """Traces stages that have symbolic arguments. On a GPU it compiles and loads their kernels.

        `own` are the tensors that outlive it, and so may be used beside those arguments. It plays
        on the current stream, unless it is given the handle of a `stream`.
        """
        self.launches = {name: _trace(stages, name, own) for name in stages.names}
        self._ranges, self._extension = stages.RANGES, extension
        self._stream = limits.stream if stream is None else partial(int, stream)
        self._players: dict[tuple[str, ...], Callable[[Any, int], None]] = {}
        # Each rank compiles in an order of its own, and finds the others' work in Triton's cache.
        every = [launch for stage in self.launches.values() for launch in stage if self._extension]
        random.Random(rank).shuffle(every)
        self._lowered = {id(launch): launch.kernel.lower(*launch.args) for launch in every}

    @staticmethod
    def of(
        kind: StagesOf, transport: Transport, args: CallArgs, stream: int | None = None
    ) -> "LaunchPlan":
        with torch.inference_mode(False):  # It keeps views for later calls.
            stages, context = kind(transport, args.symbolic()), transport.context
            own = [context.rows_seen, context.status.words, context.host_counts.words]
            own += transport.tensors()
            extension = transport.extension if context.device.type == "cuda" else None
            return LaunchPlan(stages, context.limits, extension, own, context.config.rank, stream)

    def _player(self, stages: tuple[str, ...]) -> Callable[[Any, int], None]:
        if stages not in self._players:
            launches = [launch for stage in stages for launch in self.launches.get(stage, ())]
            if self._extension is None:
                self._players[stages] = partial(_play_in_python, launches)
            else:
                lowered = (self._lowered[id(launch)] for launch in launches)
                self._players[stages] = assemble(self._extension, lowered)
        return self._players[stages]

    def play(self, stages: tuple[str, ...], args: CallArgs) -> None:
        """The `Player` of this plan."""
        if not private_api.profiler_enabled():
            return (self._players.get(stages) or self._player(stages))(args, self._stream())
        for stage in stages:
            if stage in self.launches:
                with profiler_ranges(*self._ranges[stage]):
                    self._player((stage,))(args, self._stream())
