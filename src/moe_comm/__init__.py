"""Expert-parallel dispatch and combine for PyTorch.

The names in `__all__` are the public API. The modules behind them are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from moe_comm import stored as stored
from moe_comm.dispatcher import Dispatcher, Stats
from moe_comm.errors import CapacityError, MoECommError, RankTimeoutError
from moe_comm.fp8_format import FP8Options, QuantFormat
from moe_comm.plan import Batch, Plan
from moe_comm.quantization import dequantize, dequantize_fp8, quantize, quantize_fp8, tile_scales
from moe_comm.runtime.scheduler import Pending
from moe_comm.transports.meter import Traffic

if TYPE_CHECKING:
    from moe_comm.nn.balance.load import (
        ExpertLoad,
        expert_load,
        frozen_weights,
        rebalance,
        update_router_bias,
    )
    from moe_comm.nn.balance.plot import plot_load
    from moe_comm.nn.data_parallel import data_parallel
    from moe_comm.nn.layer import MoELayer
    from moe_comm.nn.parallelize import parallelize
    from moe_comm.nn.pool import check_layers, close_layers
    from moe_comm.nn.quantize_experts import quantize_experts
    from moe_comm.nn.regroup import regroup
    from moe_comm.nn.routers import SigmoidRouter, SoftmaxRouter
    from moe_comm.nn.state_dict import full_state_dict, named_full_tensors

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "CapacityError",
    "Dispatcher",
    "ExpertLoad",
    "FP8Options",
    "MoECommError",
    "MoELayer",
    "Pending",
    "Plan",
    "QuantFormat",
    "RankTimeoutError",
    "SigmoidRouter",
    "SoftmaxRouter",
    "Stats",
    "Traffic",
    "check_layers",
    "close_layers",
    "data_parallel",
    "dequantize",
    "dequantize_fp8",
    "expert_load",
    "frozen_weights",
    "full_state_dict",
    "named_full_tensors",
    "parallelize",
    "plot_load",
    "quantize",
    "quantize_experts",
    "quantize_fp8",
    "rebalance",
    "regroup",
    "tile_scales",
    "update_router_bias",
]

# These import DTensor and the compiler, which takes seconds, so they are loaded on first use.
_IN_NN = {
    "ExpertLoad": "balance.load",
    "MoELayer": "layer",
    "SigmoidRouter": "routers",
    "SoftmaxRouter": "routers",
    "check_layers": "pool",
    "close_layers": "pool",
    "data_parallel": "data_parallel",
    "expert_load": "balance.load",
    "frozen_weights": "balance.load",
    "full_state_dict": "state_dict",
    "named_full_tensors": "state_dict",
    "parallelize": "parallelize",
    "plot_load": "balance.plot",
    "quantize_experts": "quantize_experts",
    "rebalance": "balance.load",
    "regroup": "regroup",
    "update_router_bias": "balance.load",
}


def __getattr__(name: str) -> Any:
    if name == "compat":
        return import_module("moe_comm.compat")
    if name not in _IN_NN:
        raise AttributeError(f"module 'moe_comm' has no attribute {name!r}")
    return getattr(import_module(f"moe_comm.nn.{_IN_NN[name]}"), name)
