"""What the stages of one dispatcher share on one rank."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import torch

from moe_comm.formats import tags
from moe_comm.formats.config import EPConfig
from moe_comm.formats.ll import LLLayout
from moe_comm.formats.plan_buffer import PlanLayout
from moe_comm.formats.recv_counts import HostCounts
from moe_comm.formats.rows import row_room
from moe_comm.formats.status import Status
from moe_comm.plan import PlanSpec
from moe_comm.transports.kernels import Kernels
from moe_comm.utils.device import DeviceLimits

# In a decode kernel, a thread polls for each rank and a lane takes each slot.
_DECODE_RANKS, _DECODE_SLOTS = 256, 32


@dataclass(frozen=True)
class RankContext:
    name: str  # Tells this process's dispatchers, and so their plans, apart.
    config: EPConfig
    zero_copy_rows: int
    count_traffic: bool
    device: torch.device
    limits: DeviceLimits
    kernels: Kernels
    status: Status
    rows_seen: torch.Tensor  # int64 [L]: a running count for each local expert.
    empty: torch.Tensor  # int32 [0], for the tensors that a fixed plan does not have.
    host_counts: HostCounts
    own_sms: int | None = None  # This rank's share, if other ranks use the same GPU.
    shares_gpu: bool = False  # Whether any do.
    heap_in_host: bool = False  # Whether even this rank's own heap is across PCIe.
    ll_bytes: float = math.inf  # The most that are worth sending twice over, to save a fence.
    ll_saves_trips: bool = True  # Whether there is a link between the ranks to save them on.
    node_size: int | None = None  # With several nodes: G, or 1 for direct puts.
    # Whether what other nodes put here is sure to be visible to this node's other GPUs.
    peers_see_puts: bool = True
    heap_budget: int | None = (
        None  # The most bytes for the heap. M tokens may then take more rounds.
    )
    # The bytes of a heap that other configs will share. `config` then gives only its proportions.
    shared_heap: int | None = None
    layouts: dict[PlanSpec, PlanLayout] = field(default_factory=dict, init=False)

    @property
    def fatal(self) -> int:
        """The bit of a tag that makes a timeout fatal, or 0 if silent ranks are masked."""
        return 0 if self.status.masking else tags.FATAL_ON_TIMEOUT

    @property
    def decodes(self) -> bool:
        """Whether the decode kernels can serve it. They do not count traffic."""
        config = self.config
        small = config.ranks <= _DECODE_RANKS and config.top_k <= _DECODE_SLOTS
        return small and config.fixed_rounds == 1 and not self.count_traffic

    @cached_property
    def ll_tokens(self) -> int:
        """The most tokens for which this rank offers the LL protocol, or -1 if it never does.

        With masking it does not, since a rank could be lost halfway through a message.
        """
        config = self.config
        worth = self.ll_bytes / (config.fanout * row_room(config))
        usable = self.decodes and self.node_size is None and not self.status.masking
        tokens = int(min(LLLayout.of(config).tokens, worth))
        return tokens if usable and tokens else -1

    def plan_layout(self, spec: PlanSpec) -> PlanLayout:
        if spec not in self.layouts:
            self.layouts[spec] = PlanLayout(self.config, spec, self.node_size)
        return self.layouts[spec]
