"""Describes a pass to the cost model. The same call always gets the same schedule."""

import math
from collections.abc import Set
from functools import lru_cache
from typing import NamedTuple

from moe_comm.formats.config import EPConfig
from moe_comm.formats.experts import MANY_ROWS
from moe_comm.formats.link import Link
from moe_comm.formats.plan_buffer import PlanView
from moe_comm.formats.quant import row_format
from moe_comm.runtime.dispatch_args import DispatchArgs
from moe_comm.runtime.engine import Engine
from moe_comm.runtime.experts.batch import tokens_come_once
from moe_comm.runtime.experts.gemm import prefers_torch
from moe_comm.runtime.experts.schedule import Machine, Schedule, Work, choose_schedule
from moe_comm.runtime.experts.spec import ExpertsSpec, Weights
from moe_comm.utils.device import DeviceLimits

# 16-bit FLOP a microsecond for one SM. Hopper's is measured, and the others are assumptions.
FLOPS, _OTHER_FLOPS = {80: 1.8e6, 90: 5e6, 100: 6e6, 103: 6e6}, 1e6
_FLOAT32_SLOWER = 10
_TORCH_FASTER = 1.3  # Where PyTorch's GEMMs are preferred. An assumption too.
_FP8_SPEED, _DEQUANTISING_SPEED = 1.7, 0.6  # Over that of GEMMs on 16-bit weights.
_FEWEST_SMS = 16
_REMEMBERED = 1024


def can_overlap(engine: Engine, view: PlanView) -> bool:
    """Whether a call has slow transfers, and is not one for the decode kernels."""
    transport, small = engine.transport, view.num_tokens <= engine.config.most_direct_tokens
    slow = transport.link is not None or engine.context.limits.sm_limited
    return slow and transport.has_launch_plans and not (view.fixed and small)


def fetches_last(config: EPConfig, spec: ExpertsSpec) -> bool:
    """Whether replicas travel after the tokens. Ranks must agree before the first round.

    Where every call has several rounds, the first round's waves could not wait for all of them.
    With `fp8_gemms`, all weights are cast before the first wave.
    """
    return config.fixed_rounds == 1 and not spec.fp8_gemms


def _coarse(number: float) -> int:
    """Its three leading bits, so that similar batches share a schedule."""
    shift = max(int(number).bit_length() - 3, 0)
    return round(number / 2**shift) << shift


def _expected(config: EPConfig, sent: int) -> tuple[float, float]:
    """The rows and tokens that arrive, if each rank sends so many and routes them evenly."""
    here, tokens = config.local_experts / config.experts, config.ranks * sent
    return tokens * config.top_k * here, tokens * (1 - (1 - here) ** config.top_k)


def is_as_expected(view: PlanView) -> bool:
    """Whether a batch whose size the host has learnt keeps the schedule that it was expected to."""
    config, sent = view.plan_layout.config, view.num_tokens
    rows, _ = _expected(config, sent)
    return rows / 2 <= view.rows <= 2 * rows and view.rounds == config.rounds(sent)


class _Case(NamedTuple):
    """All that decides a forward pass's schedule.

    Attributes:
        limits: Those of the transfers.
        itemsize: Of the weights.
        sizes: The batch's rows, tokens and rounds, or None if they are as expected.
        fixed: Whether those rows and tokens are only bounds.
        once: Whether its batch holds each token once.
    """

    config: EPConfig
    gpu: DeviceLimits
    limits: DeviceLimits
    link: Link | None
    spec: ExpertsSpec
    width: int
    itemsize: int
    quantised: bool
    in_fp8: bool
    sent: int
    sizes: tuple[int, int, int] | None
    fixed: bool
    once: bool


def _case(engine: Engine, view: DispatchArgs, weights: Weights, spec: ExpertsSpec) -> _Case:
    """It must be the same from either pass's dispatch, since it decides the order of the rows."""
    usual = not view.fixed and (view.syncs or is_as_expected(view))
    return _Case(
        engine.config,
        DeviceLimits.of(engine.device),
        engine.context.limits,
        engine.transport.link,
        spec,
        spec.width(weights),
        weights.down.itemsize,
        weights.down_scales is not None,
        spec.in_fp8(weights),
        view.num_tokens,
        None if usual else (view.rows, view.room, view.rounds),
        view.fixed,
        tokens_come_once(engine, view, weights, spec),
    )


def _machine(case: _Case, in_fp8: bool) -> Machine:
    gpu, limits, itemsize = case.gpu, case.limits, case.config.dtype.itemsize
    flops = FLOPS.get(gpu.arch, _OTHER_FLOPS) / (_FLOAT32_SLOWER if itemsize == 4 else 1)
    handicap = _TORCH_FASTER if prefers_torch(gpu.arch, itemsize) else 1
    if in_fp8 or case.quantised:
        speed = _FP8_SPEED if in_fp8 and gpu.arch == 90 else _DEQUANTISING_SPEED
        flops, handicap = flops * speed, 1
    transfer_sms = limits.sms if limits.sm_limited else None
    return Machine(gpu.sms, flops, handicap, transfer_sms, case.link or Link())


@lru_cache(_REMEMBERED)
def _forward(case: _Case) -> tuple[Machine, Work]:
    config, spec, sent, width = case.config, case.spec, case.sent, case.width
    (rows, received), rounds = _expected(config, sent), config.rounds(sent)
    if case.sizes is not None and case.fixed:
        most, _, rounds = case.sizes
        rows, received = min(rows, most), min(received, most)
    elif case.sizes is not None:
        rows, received, rounds = case.sizes
    hidden = config.hidden
    row_bytes = hidden * config.dtype.itemsize
    # Most ranks take about one replica.
    replica_bytes = 3 * width * hidden * case.itemsize * bool(spec.redundant)
    return _machine(case, case.in_fp8), Work(
        experts=config.local_experts,
        rows=_coarse(rows),
        received=max(_coarse(received), 1),
        sent=_coarse(sent),
        rounds=rounds,
        filled=min(_coarse(8 * sent / config.round_size) / 8, rounds) or rounds,
        itemsize=1 if spec.fp8_gemms else case.itemsize,
        pulled_bytes=row_bytes if spec.cast is None else row_format(hidden, spec.cast).stride,
        pushed_bytes=row_bytes,
        again_bytes=0,
        fetched_bytes=replica_bytes * fetches_last(config, spec),
        returned_bytes=0,
        in_waves=((hidden, 2 * width), (width, hidden)),
        afterwards=(),
        once=case.once,
        eager=not case.fixed,
    )


@lru_cache(_REMEMBERED)
def _backward(case: _Case, wanted: frozenset[str], again: bool, once: bool) -> tuple[Machine, Work]:
    (_, forward), spec = _forward(case), case.spec
    (gate_up, to_hidden), has_x = forward.in_waves, "x" in wanted
    matrices = {"down": to_hidden, "gate_up": gate_up}
    afterwards = tuple(sizes for name, sizes in matrices.items() if name in wanted)
    return _machine(case, spec.fp8_gemms), forward._replace(
        fetched_bytes=0,
        returned_bytes=sum(map(math.prod, afterwards)) * case.itemsize * bool(spec.redundant),
        pulled_bytes=forward.pulled_bytes if spec.fp8_gemms else forward.pushed_bytes,
        pushed_bytes=forward.pushed_bytes * has_x,
        again_bytes=forward.pulled_bytes * again,
        in_waves=(to_hidden[::-1], gate_up[::-1])[: 1 + has_x],
        afterwards=afterwards,
        activation_bytes=6 * case.width * case.config.dtype.itemsize,
        once=once,
        routes=False,
    )


def _choose(machine: Machine, work: Work, by_round: bool, forced: bool) -> Schedule | None:
    room = machine.sms >= max(_FEWEST_SMS, 2 * (machine.transfer_sms or 0))
    if forced or (room and work.rows > MANY_ROWS * work.experts):
        return choose_schedule(machine, work, by_round, forced)
    return None


def _forward_schedule(case: _Case) -> Schedule | None:
    machine, work = _forward(case)
    return _choose(machine, work, work.rounds > 1, False)


def forward_schedule(
    engine: Engine, view: DispatchArgs, weights: Weights, spec: ExpertsSpec
) -> Schedule | None:
    """None is for a pass without waves. With them, rows are ordered by round first."""
    return _forward_schedule(_case(engine, view, weights, spec))


def backward_schedule(
    engine: Engine,
    view: DispatchArgs,
    weights: Weights,
    spec: ExpertsSpec,
    wanted: Set[str],
    again: bool,
) -> Schedule | None:
    """It keeps the forward pass's order of rows. `again` is whether tokens are dispatched again."""
    case = _case(engine, view, weights, spec)
    by_round = view.rounds > 1 and _forward_schedule(case) is not None
    return _choose(*_backward(case, frozenset(wanted), again, view.once), by_round, by_round)
