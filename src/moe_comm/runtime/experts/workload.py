"""Describes a pass to the cost model. The same call always gets the same schedule."""

import math
from collections.abc import Set

from moe_comm.formats.config import EPConfig
from moe_comm.formats.experts import MANY_ROWS
from moe_comm.formats.link import Link
from moe_comm.formats.plan_buffer import PlanView
from moe_comm.formats.quant import row_format
from moe_comm.runtime.dispatch_args import DispatchArgs
from moe_comm.runtime.engine import Engine
from moe_comm.runtime.experts.gemm import prefers_torch
from moe_comm.runtime.experts.schedule import Machine, Schedule, Work, choose_schedule
from moe_comm.runtime.experts.spec import ExpertsSpec, Weights
from moe_comm.utils.device import DeviceLimits

# 16-bit FLOP a microsecond for one SM. Hopper's is measured, and the others are assumptions.
FLOPS, _OTHER_FLOPS = {80: 1.8e6, 90: 4.5e6, 100: 6e6, 103: 6e6}, 1e6
_FLOAT32_SLOWER = 10
_TORCH_FASTER = 1.3  # Where PyTorch's GEMMs are preferred. An assumption too.
_FP8_SPEED, _DEQUANTISING_SPEED = 1.7, 0.6  # Over that of GEMMs on 16-bit weights.
_FEWEST_SMS = 16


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


def machine_of(engine: Engine, fp8: bool, quantised: bool) -> Machine:
    """For GEMMs in FP8, on quantised weights alone, or on neither."""
    gpu, limits = DeviceLimits.of(engine.device), engine.context.limits
    itemsize = engine.config.dtype.itemsize
    flops = FLOPS.get(gpu.arch, _OTHER_FLOPS) / (_FLOAT32_SLOWER if itemsize == 4 else 1)
    handicap = _TORCH_FASTER if prefers_torch(gpu.arch, itemsize) else 1
    if fp8 or quantised:
        flops, handicap = flops * (_FP8_SPEED if fp8 and gpu.arch == 90 else _DEQUANTISING_SPEED), 1
    transfer_sms = limits.sms if limits.sm_limited else None
    return Machine(gpu.sms, flops, handicap, transfer_sms, engine.transport.link or Link())


def _expected(config: EPConfig, sent: int) -> tuple[float, float]:
    """The rows and tokens that arrive, if each rank sends so many and routes them evenly."""
    here, tokens = config.local_experts / config.experts, config.ranks * sent
    return tokens * config.top_k * here, tokens * (1 - (1 - here) ** config.top_k)


def is_as_expected(view: PlanView) -> bool:
    """Whether a batch whose size the host has learnt keeps the schedule that it was expected to."""
    config, sent = view.plan_layout.config, view.num_tokens
    rows, _ = _expected(config, sent)
    return rows / 2 <= view.rows <= 2 * rows and view.rounds == config.rounds(sent)


def _forward_work(engine: Engine, view: DispatchArgs, weights: Weights, spec: ExpertsSpec) -> Work:
    config, sent = engine.config, view.num_tokens
    (rows, received), rounds = _expected(config, sent), view.rounds
    if view.fixed:
        rows, received = min(rows, view.rows), min(received, view.rows)
    elif view.syncs:
        rounds = config.rounds(sent)
    elif not is_as_expected(view):
        rows, received = view.rows, view.room
    hidden, width = config.hidden, spec.width(weights)
    row_bytes = hidden * config.dtype.itemsize
    replica_bytes = (
        3 * width * hidden * weights.down.itemsize * bool(spec.redundant)
    )  # Most ranks take about one.
    return Work(
        experts=config.local_experts,
        rows=_coarse(rows),
        received=max(_coarse(received), 1),
        sent=_coarse(sent),
        rounds=rounds,
        filled=min(_coarse(8 * sent / config.round_size) / 8, rounds) or rounds,
        itemsize=1 if spec.fp8_gemms else weights.down.itemsize,
        pulled_bytes=row_bytes if spec.cast is None else row_format(hidden, spec.cast).stride,
        pushed_bytes=row_bytes,
        again_bytes=0,
        fetched_bytes=replica_bytes * fetches_last(config, spec),
        returned_bytes=0,
        in_waves=((hidden, 2 * width), (width, hidden)),
        afterwards=(),
    )


def _choose(machine: Machine, work: Work, by_round: bool, forced: bool) -> Schedule | None:
    room = machine.sms >= max(_FEWEST_SMS, 2 * (machine.transfer_sms or 0))
    if forced or (room and work.rows > MANY_ROWS * work.experts):
        return choose_schedule(machine, work, by_round, forced)
    return None


def forward_schedule(
    engine: Engine, view: DispatchArgs, weights: Weights, spec: ExpertsSpec
) -> Schedule | None:
    """None is for a pass without waves. With them, rows are ordered by round first."""
    work = _forward_work(engine, view, weights, spec)
    machine = machine_of(engine, spec.in_fp8(weights), weights.down_scales is not None)
    return _choose(machine, work, work.rounds > 1, False)


def backward_schedule(
    engine: Engine,
    view: DispatchArgs,
    weights: Weights,
    spec: ExpertsSpec,
    wanted: Set[str],
    again: bool,
) -> Schedule | None:
    """It keeps the forward pass's order of rows. `again` is whether tokens are dispatched again."""
    by_round = view.rounds > 1 and forward_schedule(engine, view, weights, spec) is not None
    forward = _forward_work(engine, view, weights, spec)
    (gate_up, to_hidden), has_x = forward.in_waves, "x" in wanted
    matrices = {"down": to_hidden, "gate_up": gate_up}
    afterwards = tuple(sizes for name, sizes in matrices.items() if name in wanted)
    work = forward._replace(
        fetched_bytes=0,
        returned_bytes=sum(map(math.prod, afterwards))
        * weights.down.itemsize
        * bool(spec.redundant),
        pulled_bytes=forward.pulled_bytes if spec.fp8_gemms else forward.pushed_bytes,
        pushed_bytes=forward.pushed_bytes * has_x,
        again_bytes=forward.pulled_bytes * again,
        in_waves=(to_hidden[::-1], gate_up[::-1])[: 1 + has_x],
        afterwards=afterwards,
    )
    machine = machine_of(engine, spec.fp8_gemms, weights.down_scales is not None)
    return _choose(machine, work, by_round, by_round)
