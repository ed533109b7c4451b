"""Expert-parallel dispatch and combine for PyTorch.

The names in `__all__` are the public API. The modules behind them are private.
"""

from moe_comm.dispatcher import Dispatcher, Stats
from moe_comm.errors import CapacityError, MoECommError, RankTimeoutError
from moe_comm.exchange.scheduler import Pending
from moe_comm.fp8 import dequantize_fp8, quantize_fp8
from moe_comm.fp8_format import FP8Options
from moe_comm.plan import Batch, Plan
from moe_comm.transports.meter import Traffic

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "CapacityError",
    "Dispatcher",
    "FP8Options",
    "MoECommError",
    "Pending",
    "Plan",
    "RankTimeoutError",
    "Stats",
    "Traffic",
    "dequantize_fp8",
    "quantize_fp8",
]
