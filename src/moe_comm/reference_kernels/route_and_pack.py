import torch
from torch import Tensor

from moe_comm.formats.config import EPConfig
from moe_comm.formats.maps import Destinations, SendMaps
from moe_comm.formats.routing import SendRouting
from moe_comm.formats.rows import Rows, Span
from moe_comm.fp8_format import ScaleKind
from moe_comm.reference_kernels.permute import permute
from moe_comm.reference_kernels.quant import encode
from moe_comm.reference_kernels.route import route
from moe_comm.utils.device import DeviceLimits


def route_and_pack(
    ids: Tensor,
    weights: Tensor | None,
    block: SendRouting,
    maps: SendMaps,
    status: Tensor,
    src: Rows,
    dst: Rows,
    cast: ScaleKind | None,
    first_row: int | None,
    config: EPConfig,
    limits: DeviceLimits,
) -> None:
    to = Destinations(first_row or 0, torch.full_like(maps.ranks, -1))
    route(ids, weights, None, 0, block, maps, status, config, limits, to)
    if first_row is not None:
        dst = dst._replace(row_map=to.rows, peers=maps.ranks)
    if len(ids):
        rows = Rows(*encode(src.data, cast)) if cast else src
        permute(rows, dst, Span(len(ids)), 1 if first_row is None else config.fanout, limits)
