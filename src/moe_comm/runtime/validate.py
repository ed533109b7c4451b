"""Checks the arguments of a dispatcher's constructor."""

from typing import Any

import torch

from moe_comm.cluster.group import Group
from moe_comm.formats import config as limits
from moe_comm.formats.config import DTYPES, EPConfig
from moe_comm.utils import checks


def config(
    group: Group, num_experts: int, hidden: int, top_k: int, max_tokens: int, dtype: torch.dtype
) -> EPConfig:
    if group.size > limits.MAX_RANKS:
        raise ValueError(f"group has {group.size} ranks. Use at most {limits.MAX_RANKS}.")
    checks.choice("dtype", dtype, DTYPES)
    top_k = checks.integer("top_k", top_k, 1, limits.MAX_TOP_K)
    return EPConfig(
        group.rank,
        group.size,
        checks.integer("num_experts", num_experts, 1, limits.MAX_EXPERTS),
        checks.integer("hidden", hidden, 1, limits.MAX_HIDDEN),
        top_k,
        checks.integer("max_tokens", max_tokens, 1, limits.MAX_ROWS // (group.size * top_k)),
        dtype,
    )


def device(value: torch.device | str | int | None) -> torch.device:
    if value is None:
        value = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(value)
    except (RuntimeError, TypeError):
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise ValueError(f"device={value!r} is not supported. Use 'cpu' or a CUDA device.")
    if chosen.type == "cpu":
        return torch.device("cpu")
    if (chosen.index or 0) >= (gpus := torch.cuda.device_count()):
        raise ValueError(f"device={value!r} is absent: PyTorch sees {gpus} GPUs. Use another.")
    return torch.device("cuda", torch.cuda.current_device()) if chosen.index is None else chosen


def timeout(value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"timeout={value!r} is a {type(value).__name__}. Pass seconds as a number.")
    if not 0 < value <= 1e9:
        raise ValueError(f"timeout={value} is out of range. Pass seconds, above 0 and up to 1e9.")
    return float(value)


def agree(group: Group, settings: dict[str, Any]) -> None:
    """Raises on every rank unless all were given the same settings."""
    everyone = group.gather(settings)
    for name, first in everyone[0].items():
        for rank, other in enumerate(everyone):
            if other.get(name) != first:
                raise ValueError(
                    f"{name} is {first!r} on rank 0 but {other.get(name)!r} on rank {rank}. It "
                    "must be the same on every rank."
                )
