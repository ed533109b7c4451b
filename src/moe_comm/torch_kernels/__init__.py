"""The plain PyTorch twins of `triton_kernels`, which document them. These run on a CPU."""

from moe_comm.torch_kernels.census import census
from moe_comm.torch_kernels.fp8 import quantize
from moe_comm.torch_kernels.parcels import unwrap, wrap
from moe_comm.torch_kernels.permute import announce, permute, spread, zero_gaps
from moe_comm.torch_kernels.place import place, tally
from moe_comm.torch_kernels.reduce import reduce
from moe_comm.torch_kernels.route import route, survey
from moe_comm.torch_kernels.weigh import weigh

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
