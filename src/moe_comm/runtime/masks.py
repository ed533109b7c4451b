"""A dispatcher's calls that leave ranks out, and take them back."""

from collections.abc import Sequence

from moe_comm.cluster.group import ALONE, Group
from moe_comm.errors import MoECommError, RankTimeoutError
from moe_comm.runtime.engine import Engine
from moe_comm.utils import checks
from moe_comm.utils.device import on_device, refuse_in_capture


def _require_masks(engine: Engine, call: str) -> None:
    if not engine.context.status.masking:
        raise MoECommError(
            f"{call} needs masks. Create the dispatcher with mask_silent_ranks=True."
        )
    refuse_in_capture(engine.device, call, "Call it between replays.")
    engine.faults.require_usable()
    if any(engine.family.scheduler.queues.values()):
        raise MoECommError(f"{call} was called with a call in flight. Call its wait() first.")


def mask(engine: Engine, ranks: Sequence[int]) -> None:
    _require_masks(engine, "mask()")
    own, last = engine.config.rank, engine.config.ranks - 1
    given = [checks.integer("ranks", rank, 0, last) for rank in ranks]
    if own in given:
        raise ValueError(f"ranks={given} has this rank, {own}. Pass only others.")
    with on_device(engine.device):
        for rank in given:
            engine.faults.mask(range(rank, rank + 1), True)


def unmask(engine: Engine, group: Group) -> None:
    """Collective over the ranks that live."""
    _require_masks(engine, "unmask()")
    if len(engine.nodes or ()) > 1:
        raise MoECommError(
            "unmask() cannot take a rank back between nodes, where it would not learn which "
            "messages it has missed. Close this dispatcher on every rank, and make a new one."
        )
    # A rank learns how many messages it has missed from the others' last kernels.
    engine.family.scheduler.streams.drain()
    present = Group(group.handle or ALONE, group.timeout, "moe_comm_unmask").all_gather_partial(
        None
    )
    if present is None:
        raise RankTimeoutError([group.rank], group.timeout)
    with on_device(engine.device):
        engine.faults.mask(range(group.size), False)
        for rank in {*range(group.size)} - {*present}:
            engine.faults.mask(range(rank, rank + 1), True)
