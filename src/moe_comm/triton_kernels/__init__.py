"""The stages that run on a GPU. `torch_kernels` has a twin of each, with the same signature."""

from moe_comm.triton_kernels.census import census
from moe_comm.triton_kernels.fp8 import quantize
from moe_comm.triton_kernels.parcels import unwrap, wrap
from moe_comm.triton_kernels.permute import announce, permute, spread, zero_gaps
from moe_comm.triton_kernels.place import place, tally
from moe_comm.triton_kernels.reduce import reduce
from moe_comm.triton_kernels.route import route
from moe_comm.triton_kernels.survey import survey
from moe_comm.triton_kernels.weigh import weigh

__all__ = [
    "announce",
    "census",
    "permute",
    "place",
    "quantize",
    "reduce",
    "route",
    "spread",
    "survey",
    "tally",
    "unwrap",
    "weigh",
    "wrap",
    "zero_gaps",
]
