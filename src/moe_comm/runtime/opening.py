"""Opens and closes engines. Several may share one heap, each with sizes of its own."""

import itertools
from dataclasses import replace
from typing import Any, NamedTuple

import torch

import moe_comm
from moe_comm.cluster.group import Group
from moe_comm.formats.config import EPConfig
from moe_comm.formats.recv_counts import HostCounts
from moe_comm.formats.status import Status
from moe_comm.runtime import lifetime, validate
from moe_comm.runtime.engine import Engine, Family
from moe_comm.runtime.scheduler import Scheduler
from moe_comm.runtime.streams import Streams
from moe_comm.transports.context import RankContext
from moe_comm.transports.kernels import kernels_for
from moe_comm.transports.select import TransportName, open_transport
from moe_comm.utils.aside import run_waiting
from moe_comm.utils.device import DeviceLimits, on_device, refuse_in_capture

_numbers = itertools.count()


class Settings(NamedTuple):
    """Checked values. `Dispatcher` and `RankContext` describe them."""

    num_sms: int | None = None
    transport: TransportName = "auto"
    ranks_per_node: int | None = None
    zero_copy_rows: int = 0
    count_traffic: bool = False
    mask_silent_ranks: bool = False
    heap_budget: int | None = None
    shared_heap: int | None = None
    placement: object = None  # Only for the ranks to agree on.


def _name(config: EPConfig) -> str:
    return f"{next(_numbers)}: {config}"


def _own(config: EPConfig, device: torch.device) -> dict[str, Any]:
    """The fields of `RankContext` that engines on one heap do not share."""
    with torch.inference_mode(False):
        seen = torch.zeros(config.local_experts, dtype=torch.int64, device=device)
    return {"name": _name(config), "config": config, "rows_seen": seen}


def open_engine(group: Group, config: EPConfig, device: torch.device, settings: Settings) -> Engine:
    """Creates an engine and its heap. Collective."""
    run_waiting()  # Dropped dispatchers' heaps make room.
    # State made under inference mode could not be updated outside it.
    with on_device(device), torch.inference_mode(False):
        shared = {
            "moe_comm's version": moe_comm.__version__,
            "num_experts": config.experts,
            "hidden": config.hidden,
            "top_k": config.top_k,
            "max_tokens": config.max_tokens,
            "dtype": config.dtype,
            "device": device.type,
            **settings._replace(num_sms=None, count_traffic=False)._asdict(),
        }
        validate.agree(group, shared)
        masking = settings.mask_silent_ranks
        context = RankContext(
            **_own(config, device),
            zero_copy_rows=settings.zero_copy_rows,
            count_traffic=settings.count_traffic,
            device=device,
            limits=DeviceLimits.of(device, settings.num_sms),
            kernels=kernels_for(device),
            status=Status(group.rank, group.size, device, group.timeout, masking),
            empty=torch.empty(0, dtype=torch.int32, device=device),
            host_counts=HostCounts(device),
            heap_budget=settings.heap_budget,
            shared_heap=settings.shared_heap,
        )
        opened = open_transport(settings.transport, group, context, settings.ranks_per_node)
    scheduler = Scheduler(Streams(device), opened)
    return Engine(opened, Family(scheduler, lifetime.watch(scheduler, opened)))


def _sibling(engine: Engine, context: RankContext, stream: int | None = None) -> Engine:
    with on_device(engine.device), torch.inference_mode(False):
        return Engine(engine.ready().with_config(context), engine.family, stream)


def with_config(
    engine: Engine, config: EPConfig, num_sms: int | None, zero_copy_rows: int
) -> Engine:
    """Another engine on this one's heap, which must hold the config. No other rank takes part."""
    limits, own = DeviceLimits.of(engine.device, num_sms), _own(config, engine.device)
    context = replace(engine.context, **own, limits=limits, zero_copy_rows=zero_copy_rows)
    return _sibling(engine, context)


def for_config(engine: Engine, config: EPConfig) -> Engine:
    """`with_config` on the same SMs, made once for each config."""
    if config not in engine.siblings:
        engine.siblings[config] = with_config(engine, config, engine.context.limits.sms, 0)
    return engine.siblings[config]


def on_side_stream(engine: Engine, sms: int) -> Engine:
    """An engine whose launch plans run on the communication stream, and on so many SMs."""
    if sms not in engine.siblings:
        context = replace(engine.context, limits=DeviceLimits.of(engine.device, sms))
        side = engine.in_order().communication  # A CPU has none, and ignores the handle.
        engine.siblings[sms] = _sibling(engine, context, -1 if side is None else side.cuda_stream)
        if side is not None and (callers := engine.in_order().current()) is not None:
            side.wait_stream(callers)  # The new transport's tables were made on that stream.
    return engine.siblings[sms]


def with_max_tokens(engine: Engine, max_tokens: int) -> Engine:
    """Another engine on this one's heap, for fewer tokens in fewer rounds, with the same totals."""
    config = replace(engine.config, max_tokens=max_tokens)
    config = config.in_rounds_of(engine.config.round_size, engine.config.pipeline_depth)
    return _sibling(engine, replace(engine.context, name=_name(config), config=config))


def close(engine: Engine, error: BaseException | None = None) -> None:
    """Closes every engine on this one's heap. `error` is one that is on its way to the caller."""
    family, scheduler = engine.family, engine.family.scheduler
    if scheduler.closed:
        return
    refuse_in_capture(engine.device, "close()", "Close the dispatcher after the last replay.")
    if error is not None:
        scheduler.leave(error)
    scheduler.streams.drain()
    scheduler.close()
    family.unwatch()
    engine.transport.close()
    for member in list(family.engines):
        member.drop_heap()
    run_waiting()
    if error is None:
        engine.context.status.raise_unseen(engine.config)
