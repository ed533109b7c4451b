"""How fast rows travel between a transport's ranks. These are estimates, for cost models."""

import math
from typing import NamedTuple


class Link(NamedTuple):
    """Each rate is in bytes a microsecond, for one rank.

    Attributes:
        rate: Of the rows that it pulls or pushes, its own included.
        heap_rate: Of its own heap, if that is slower than the GPU's memory.
        network_rate: At which the network carries its own tokens, to all the nodes that they visit.
        relayed: How many more times its kernels copy each of its own tokens, on the way.
        least_sms: That they need at one time.
    """

    rate: float = math.inf
    heap_rate: float = math.inf
    network_rate: float = math.inf
    relayed: float = 0
    least_sms: int = 1
