"""Chooses a batch's replicas, copies their weights, and returns their gradients.

`words` holds a `Fetch` on the device. `known` is its copy on the host, or is empty if the host may
not wait for that. Each rank then sends a message of fixed size, of which only the copies travel.
"""

import torch
from torch import Tensor

from moe_comm.formats.config import power_of_two
from moe_comm.formats.spares import Costs, Fetch, Spares
from moe_comm.runtime import placement
from moe_comm.runtime.all_to_all import Exchange, constant, exchange
from moe_comm.runtime.engine import Engine
from moe_comm.utils.device import on_device

# Both a copy and a row take time in proportion to an expert's size, so only the machine matters.
# For GPUs these are estimates for both passes on Hopper, with NVLink and with a 400 Gb/s NIC.
COSTS = {"cuda": Costs(512, 4096), "cpu": Costs(16, 128)}
_SENDS = 3  # For each of its spare slots, the copies that a rank may send unknown to the host.
_MOST_UNKNOWN = 4  # Spare slots a rank. With more, messages of fixed size cost more than a wait.


def is_quicker_unknown(engine: Engine, spares: Spares) -> bool:
    """Whether a batch that has replicas gains if the host does not wait to learn them.

    After such a wait the GPU is idle until the host has launched the copies and the dispatch.
    """
    return engine.transport_name == "nvshmem" and spares.most <= _MOST_UNKNOWN


def learn_later(words: Tensor) -> Tensor:
    """Returns `known`, which holds its values once the host has waited for a dispatch."""
    return words.to("cpu", non_blocking=True)


def fetch_size(spares: Spares, waits_on_host: bool) -> int:
    sends = spares.total if waits_on_host else min(spares.total, _SENDS * spares.most)
    return Fetch.words(spares.most, sends)


def choose(
    engine: Engine,
    ids: Tensor,
    keep: Tensor | None,
    in_order: Tensor,
    counters: placement.Counters,
    spares: Spares,
    waits_on_host: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Collective. Returns the slot of each id, `words` and `known`.

    `in_order` has the choices of a placement with no replicas.
    """
    context, nodes, ids = engine.context, None, placement.checked_ids(engine, ids)
    everyones = placement.all_counts(engine, ids, keep, in_order)
    choices, words = (
        torch.empty_like(in_order),
        in_order.new_empty(fetch_size(spares, waits_on_host)),
    )
    if engine.nodes is not None and len(engine.nodes) > 1:
        nodes = constant(placement.node_of_ranks(engine), engine.device)
    given = everyones, nodes, choices, words, spares, COSTS[engine.device.type]
    with on_device(engine.device):
        context.kernels.choose_replicas(*given, context.config, context.limits)
    slots = placement.apply(engine, ids, keep, choices, counters)
    return slots, words, words.to("cpu", copy=True) if waits_on_host else words.new_empty(0)


def is_empty(known: Tensor) -> bool:
    """Whether the host knows that no rank has a replica."""
    return bool(known.numel()) and not known[0]


def _used(ranks: Tensor) -> int:
    return sum(rank >= 0 for rank in ranks.tolist())


def fetching(
    engine: Engine, own: Tensor, words: Tensor, known: Tensor, spares: Spares, fill: bool
) -> Exchange:
    """From this rank's experts' rows to those of its first spare slots. Some rank has a replica."""
    plan = Fetch.of(words, spares.most)
    sent = most = len(plan.rows)
    arriving = spares.on(engine.config.rank)
    if known.numel():
        host = Fetch.of(known, spares.most)
        # Each bound makes launch plans of its own.
        sent, arriving, most = _used(host.takers), _used(host.owners), power_of_two(int(known[0]))
    sent = sent if len(own) else 0
    # For a few long rows, `index_select` is slow on a GPU.
    parts = own.detach()[plan.rows[:sent]] if sent else own[:0]
    return exchange(engine, parts, plan.takers[:sent], arriving, most, bool(known.numel()), fill)


def fetch(engine: Engine, own: Tensor, words: Tensor, known: Tensor, spares: Spares) -> Tensor:
    """Collective. Runs `fetching`, if there is anything to fetch."""
    return own[:0] if is_empty(known) else fetching(engine, own, words, known, spares, True).run()


def returning(
    engine: Engine, grad: Tensor, words: Tensor, known: Tensor, spares: Spares
) -> Exchange:
    """From the gradient of this rank's slots to those of its experts' replicas on other ranks."""
    plan, held = Fetch.of(words, spares.most), len(spares.held(engine.config.rank))
    host = Fetch.of(known, spares.most) if known.numel() else None
    sent = len(grad) - held if host is None else _used(host.owners)
    arriving = (len(plan.rows) if held else 0) if host is None else _used(host.takers)
    given = grad[held : held + sent], plan.owners[:sent], arriving, spares.most
    return exchange(engine, *given, host is not None, True)


def add_gradients(
    total: Tensor, arrived: Tensor, words: Tensor, known: Tensor, spares: Spares
) -> None:
    """Adds what `returning` has brought to the rows of this rank's experts."""
    rows = Fetch.of(known if known.numel() else words, spares.most).rows
    for number, part in enumerate(arrived):  # One at a time, so that the order of a sum is fixed.
        if known.numel():
            total[int(rows[number])].add_(part)
        else:
            row = rows[number : number + 1]
            total[row] = total[row].add_(part)


def sum_gradients(
    engine: Engine, grad: Tensor, words: Tensor, known: Tensor, spares: Spares, in_place: bool
) -> Tensor:
    """Collective. From the gradient of this rank's slots, returns that of its own experts."""
    held = len(spares.held(engine.config.rank))
    total = grad[:held] if in_place else grad[:held].clone(memory_format=torch.contiguous_format)
    if not is_empty(known):
        arrived = returning(engine, grad, words, known, spares).run()
        add_gradients(total, arrived, words, known, spares)
    return total
