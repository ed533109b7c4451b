"""Whether a heap fits. NVSHMEM cannot be asked: if it fails to grow, it unmaps every heap."""

import re
from collections import Counter
from collections.abc import Mapping

import torch

from moe_comm.cluster.group import Group
from moe_comm.cluster.host import is_on
from moe_comm.errors import MoECommError
from moe_comm.formats.config import round_up

_ALIGNMENT = 512  # As in runtime.cu.


class NoRoomError(MoECommError):
    """Raised on every rank, and by `transport="auto"` too."""


class SymmetricMemory:
    """What NVSHMEM has mapped. It reuses a freed heap's memory, and never returns it to CUDA."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        """`variables` are those that NVSHMEM started with."""
        step = re.match(r"(?i)([\d.]+)([kmgt]?)", variables.get("NVSHMEM_CUMEM_GRANULARITY", ""))
        self._step = int(float(step[1]) * 1024 ** "_kmgt".find(step[2].lower())) if step else 2**29
        self._grows = not is_on(variables.get("NVSHMEM_DISABLE_CUDA_VMM", ""))
        self._taken: dict[int, int] = {}  # The end of each heap, by its address.
        self._mapped = range(0)

    def take(self, address: int, size: int) -> None:
        self._taken[address], known = address + size, self._mapped or range(address, address)
        self._mapped = range(min(known.start, address), max(known.stop, address + size))

    def release(self, address: int) -> None:
        del self._taken[address]

    def growth(self, size: int) -> int:
        """The most bytes that NVSHMEM would ask CUDA for, to make a heap."""
        starts = self._mapped.start, *sorted(self._taken.values())
        stops = *sorted(self._taken), self._mapped.stop
        gap = max(b - round_up(a, _ALIGNMENT) for a, b in zip(starts, stops, strict=True))
        return round_up(size + _ALIGNMENT, self._step) if self._grows and gap < size else 0

    def require_room(self, group: Group, device: torch.device, size: int) -> None:
        """Collective. PyTorch's cache is emptied only if a GPU is short of memory."""
        if self._shortage(group, device, size):
            torch.cuda.empty_cache()
            group.gather(None)  # Ranks that share a GPU look once all have done so.
            if shortage := self._shortage(group, device, size):
                raise NoRoomError(
                    f"NVSHMEM has no room for a heap of {size / 2**20:.0f} MiB: {shortage}. Lower "
                    "max_tokens or zero_copy_rows, or create the dispatcher earlier."
                )

    def _shortage(self, group: Group, device: torch.device, size: int) -> str | None:
        gpu = str(torch.cuda.get_device_properties(device).uuid)
        said = group.gather((gpu, self.growth(size), torch.cuda.mem_get_info(device)[0]))
        needs = Counter[str]()
        for gpu, growth, _ in said:
            needs[gpu] += growth
        for rank, (gpu, _, free) in enumerate(said):
            if needs[gpu] > free:
                return (
                    f"rank {rank}'s GPU needs {needs[gpu] / 2**20:.0f} MiB and has "
                    f"{free / 2**20:.0f} MiB free"
                )
        return None
