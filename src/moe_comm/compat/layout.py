"""`get_dispatch_layout`, and routes that follow `is_token_in_rank`."""

import weakref
from functools import cache

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from moe_comm.cluster.topology import Nodes
from moe_comm.formats.config import MAX_TOP_K, EPConfig
from moe_comm.reference_kernels.dispatch_layout import is_token_in_rank, ranks_of
from moe_comm.transports.kernels import kernels_for
from moe_comm.utils import checks, private_api
from moe_comm.utils.device import DeviceLimits, on_device

IDS = torch.int64, torch.int32
_INTEGERS = *IDS, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32, torch.uint64

# For each `is_token_in_rank` that `layout` made: the ids that it is from, and its version then.
_made = WeakTensorKeyDictionary()


def ids_of(value: object, tokens: int | None = None, device: torch.device | None = None) -> Tensor:
    """Checks a `topk_idx` of any integer type. Those that the kernels do not take become int64."""
    ids = checks.tensor("topk_idx", value, (tokens, None), _INTEGERS, device)
    return ids if ids.dtype in IDS else ids.long()


def first_experts(ranks: int, experts: int) -> list[int]:
    return EPConfig(0, ranks, experts, 1, 1, 1, torch.bfloat16).first_experts()


@cache
def _columns(node: tuple[int, ...]) -> slice | list[int]:
    return slice(node[0], node[-1] + 1) if node[-1] - node[0] < len(node) else list(node)


_limits = cache(DeviceLimits.of)


def layout(
    ids: Tensor, ranks: int, experts: int, nodes: Nodes, num_sms: int
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    """Tokens by rank and by node, ids by expert, and the ranks that each token goes to."""
    device, per_node = ids.device, None
    per_expert, per_rank = ids.new_zeros(experts + ranks, dtype=torch.int32).split([experts, ranks])
    in_rank = ids.new_empty(ids.shape[0], ranks, dtype=torch.bool)
    with on_device(device):
        marks, limits = in_rank.view(torch.uint8), _limits(device, num_sms)
        kernels_for(device).dispatch_layout(ids, marks, per_rank, per_expert, limits)
    if len(nodes) > 1:
        in_node = torch.stack([in_rank[:, _columns(node)].any(1) for node in nodes], dim=1)
        per_node = in_node.sum(0, dtype=torch.int32)
    _made[in_rank] = weakref.ref(ids), private_api.version_of(in_rank)
    return per_rank, per_node, per_expert, in_rank


def as_ids(name: str, chosen: Tensor, width: int) -> Tensor:
    """The first `width` columns that are set in each row of a boolean matrix, and then -1."""
    columns = chosen.shape[1]
    if width >= columns:
        return torch.where(chosen, torch.arange(columns, device=chosen.device), -1)
    checks.integer(f"the most entries in a row of {name}", width, 1, MAX_TOP_K)
    order = torch.arange(columns, 0, -1, dtype=torch.int32, device=chosen.device)
    places, ids = (chosen * order).topk(width)
    return ids.where(places > 0, -1)


def kept_ids(ids: Tensor, in_rank: Tensor, experts: int, may_sync: bool) -> Tensor:
    """`ids` without those for ranks that `in_rank` leaves out."""
    source, version = _made.get(in_rank, (lambda: None, None))
    if source() is ids and version == private_api.version_of(in_rank):
        return ids
    ranks = in_rank.shape[1]
    places = ranks_of(ids, ranks, experts)
    if may_sync and len(extra := (in_rank & ~is_token_in_rank(places, ranks)).nonzero()):
        token, rank = extra[0].tolist()
        raise ValueError(
            f"is_token_in_rank[{token}, {rank}] is set, but topk_idx[{token}] has no expert on "
            "that rank. Pass the layout of topk_idx, or leave topk_idx out."
        )
    return ids.where(torch.nn.functional.pad(in_rank, (0, 1), value=True).gather(1, places), -1)
