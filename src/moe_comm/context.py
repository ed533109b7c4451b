"""What the stages of one dispatcher share on one rank."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from types import ModuleType

import torch

from moe_comm import tags
from moe_comm.shape import Shape, Target
from moe_comm.status import Status
from moe_comm.tally import Tally


@cache
def kernels_for(device: torch.device) -> ModuleType:
    """Triton is imported only where there is a GPU to use it on."""
    return import_module(f"moe_comm.{'triton' if device.type == 'cuda' else 'torch'}_kernels")


def on_device(device: torch.device) -> AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


@dataclass(frozen=True)
class Local:
    name: str  # Tells this process's dispatchers, and so their plans, apart.
    shape: Shape
    zero_copy_rows: int
    count_traffic: bool
    device: torch.device
    target: Target
    kernels: ModuleType
    status: Status
    rows_seen: torch.Tensor  # int64 [L]: a running count for each local expert.
    tallies: tuple[Tally, Tally]  # For a count made as a call receives, and as one sends.
    seats: int | None = None  # With several nodes: G, as the protocol sees it.
    # The bytes that the heap may take. `shape` then gives only its proportions.
    budget: int | None = None

    @property
    def vital(self) -> int:
        """What to add to a tag, unless the call can do without a silent rank."""
        return 0 if self.status.masking else tags.VITAL
